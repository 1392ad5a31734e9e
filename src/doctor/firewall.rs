//! Whether the chain finds its firewall tools, and the firewall lets the pods' traffic through.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ipnet::IpNet;

use super::exam::Exam;
use super::finding::Code;
use crate::cni::config::NetworkConfig;
use crate::cni::interface::Interface;
use crate::observe::probe::SEARCH_PATH;
use crate::observe::surroundings::Surroundings;
use crate::sys::process::{self, Ending};

pub fn check(exam: &mut Exam<'_>, config: &NetworkConfig, interface: &Interface<'_>, surroundings: &Surroundings) {
    check_tools(exam, interface);
    // The firewall plugin lets each pod through by itself.
    if !exam.is_full()
        || surroundings.network.is_err()
        || !interface.is_gateway()
        || config.types().any(|name| name == "firewall")
    {
        return;
    }

    for range in interface.range_sets().concat() {
        let networks = surroundings.subnet_file(config).into_iter().flat_map(|file| &file.networks);
        let pods = networks.copied().find(|network| network.contains(&range.subnet)).unwrap_or(range.subnet);
        for tool in tools_with_rules(range.subnet) {
            check_policy(exam, &tool, range.subnet, pods, interface.bridge());
        }
    }
}

fn check_tools(exam: &mut Exam<'_>, interface: &Interface<'_>) {
    // An image has no shell, and is not the node.
    let sees_the_node = exam.exists("/bin/sh") || exam.exists("/usr/bin/env");
    for tool in interface.firewall_tools() {
        if !sees_the_node || exam.runtime.is_embedded {
            exam.skipped(format!("whether the node has {tool}"));
            continue;
        }
        exam.examined("the firewall's tools");
        let dirs = SEARCH_PATH.split(':').chain(["/run/current-system/sw/bin"]);
        if !dirs.into_iter().any(|dir| exam.exists(Path::new(dir).join(tool))) {
            let package = if tool == "nft" { "nftables" } else { "iptables" };
            let evidence = format!("{} needs {tool} for every pod, and the node has none", interface.plugin);
            exam.find(
                Code::FirewallToolMissing,
                evidence,
                format!("apt-get install -y {package} || dnf install -y {package}"),
            );
        }
    }
}

/// The older kind is asked only if it has a table, since asking would make one.
fn tools_with_rules(subnet: IpNet) -> Vec<String> {
    let family = if subnet.addr().is_ipv4() { "ip" } else { "ip6" };
    let has_legacy =
        std::fs::read_to_string(format!("/proc/net/{family}_tables_names")).is_ok_and(|names| names.contains("filter"));
    let kinds = ["nft"].into_iter().chain(has_legacy.then_some("legacy"));
    kinds.map(|kind| format!("{family}tables-{kind}")).collect()
}

fn check_policy(exam: &mut Exam<'_>, tool: &str, subnet: IpNet, pods: IpNet, bridge: Option<&str>) {
    let Some(rules) = rules(tool) else {
        return exam.skipped(format!("the firewall's FORWARD policy, since {tool} cannot be run here"));
    };
    exam.examined("the firewall's FORWARD policy");
    if let Some(rule) = Rules::parse(&rules).drops(subnet, bridge) {
        let evidence =
            format!("`{rule}` in {tool} drops what the pods in {subnet} send, and no rule before it accepts that");
        let remedy = format!(
            "{tool} -I FORWARD -s {pods} -j ACCEPT && {tool} -I FORWARD -d {pods} -j ACCEPT  # and keep that in your firewall"
        );
        exam.find(Code::ForwardDropped, evidence, remedy);
    }
}

/// The whole filter table or, if that is too long to take in, FORWARD alone.
fn rules(tool: &str) -> Option<String> {
    for arguments in [&["-S"][..], &["-S", "FORWARD"]] {
        let mut command = Command::new(tool);
        command.args(arguments).env_clear().env("PATH", SEARCH_PATH);
        match process::run(&mut command, b"", Duration::from_secs(10)).ok()? {
            Ending::Exited { status, stdout, .. } if status.success() => {
                return Some(String::from_utf8_lossy(&stdout).into());
            }
            Ending::PrintsWithoutEnd => {}
            _ => return None,
        }
    }
    None
}

/// The lines of `iptables -S`, by chain.
struct Rules<'a> {
    chains: BTreeMap<&'a str, Vec<&'a str>>,
    drops_by_default: bool,
}

enum Fate<'a> {
    /// Or it may be, which is no reason for an alarm.
    Accepted,
    Dropped(&'a str),
    Undecided,
}

impl<'a> Rules<'a> {
    const POLICY: &'static str = "-P FORWARD DROP";

    fn parse(text: &'a str) -> Self {
        let mut chains = BTreeMap::<&str, Vec<&str>>::new();
        for line in text.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["-N", chain] => drop(chains.entry(chain).or_default()),
                ["-A", chain, ..] => chains.entry(chain).or_default().push(line),
                _ => {}
            }
        }
        Self { chains, drops_by_default: text.lines().any(|line| line == Self::POLICY) }
    }

    /// The rule that is sure to drop a pod's first packet to another host.
    fn drops(&self, subnet: IpNet, bridge: Option<&str>) -> Option<&'a str> {
        match self.walk("FORWARD", subnet, bridge, 0) {
            Fate::Accepted => None,
            Fate::Dropped(rule) => Some(rule),
            Fate::Undecided => self.drops_by_default.then_some(Self::POLICY),
        }
    }

    fn walk(&self, chain: &str, subnet: IpNet, bridge: Option<&str>, depth: usize) -> Fate<'a> {
        for rule in self.chains.get(chain).into_iter().flatten() {
            // A comment is the only text in quotes.
            let words: Vec<&str> = rule.split('"').step_by(2).flat_map(str::split_whitespace).skip(2).collect();
            let value = |flag: &str| {
                words
                    .windows(2)
                    .position(|pair| pair[0] == flag)
                    .map(|at| (words[at + 1], at > 0 && words[at - 1] == "!"))
            };
            let is_from_pods = value("-s").is_none_or(|(net, is_negated)| {
                net.parse::<IpNet>().is_ok_and(|net| net.contains(&subnet) || subnet.contains(&net)) != is_negated
            });
            let is_from_bridge = value("-i").is_none_or(|(name, is_negated)| {
                let matches =
                    |link: &str| name.strip_suffix('+').map_or(link == name, |prefix| link.starts_with(prefix));
                matches(bridge.unwrap_or("veth")) != is_negated
            });
            let is_for_others = ["--ctstate", "--state"]
                .iter()
                .any(|flag| value(flag).is_some_and(|(states, _)| !states.contains("NEW")))
                || value("--mark").is_some()
                || value("-o").is_some_and(|(name, is_negated)| {
                    !is_negated && (name.starts_with("docker") || name.starts_with("br-"))
                });
            if !is_from_pods || !is_from_bridge || is_for_others {
                continue;
            }

            let is_certain = words.iter().all(|word| {
                !word.starts_with('-') || ["-s", "-i", "-j", "-m", "--comment", "--reject-with"].contains(word)
            });
            match value("-j").or(value("-g")).map(|(target, _)| target) {
                Some("ACCEPT") => return Fate::Accepted,
                Some("DROP" | "REJECT") if is_certain => return Fate::Dropped(rule),
                Some("RETURN") if is_certain => return Fate::Undecided,
                Some("DROP" | "REJECT" | "RETURN" | "LOG" | "NFLOG" | "MARK" | "TCPMSS") | None => {}
                Some(target) if !self.chains.contains_key(target) || depth > 8 => return Fate::Accepted,
                Some(target) => match self.walk(target, subnet, bridge, depth + 1) {
                    Fate::Accepted => return Fate::Accepted,
                    Fate::Dropped(rule) if is_certain => return Fate::Dropped(rule),
                    _ => {}
                },
            }
        }
        Fate::Undecided
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_certain_drop_is_one() {
        let docker = "-P FORWARD DROP\n-N DOCKER-USER\n-A FORWARD -j DOCKER-USER\n-A DOCKER-USER -j RETURN\n\
                      -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-A FORWARD -i docker0 ! -o docker0 -j ACCEPT";
        let flannel = "\n-N FLANNEL-FWD\n-A FORWARD -m comment --comment \"flanneld -s forward\" -j FLANNEL-FWD\n-A FLANNEL-FWD -s 10.244.0.0/16 -j ACCEPT";
        for (rules, dropped_by) in [
            ("-P FORWARD ACCEPT".to_owned(), None),
            (docker.into(), Some("-P FORWARD DROP")),
            (format!("{docker}{flannel}"), None),
            (format!("{docker}\n-A FORWARD -i cni+ -j ACCEPT"), None),
            (format!("{docker}\n-A FORWARD -s 10.9.0.0/16 -j ACCEPT"), Some("-P FORWARD DROP")),
            (format!("-A FORWARD -j REJECT{flannel}"), Some("-A FORWARD -j REJECT")),
            ("-A FORWARD -p tcp -m tcp --dport 25 -j DROP".into(), None),
        ] {
            assert_eq!(
                Rules::parse(&rules).drops("10.244.1.0/24".parse().unwrap(), Some("cni0")),
                dropped_by,
                "{rules}"
            );
        }
    }
}
