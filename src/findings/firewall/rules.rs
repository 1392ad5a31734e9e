//! What the FORWARD chain, as `iptables -S` prints it, does to the pods' traffic with another host.

use std::collections::BTreeMap;

use ipnet::IpNet;

const POLICY: &str = "-P FORWARD DROP";
/// kube-proxy puts it on traffic to a Service, and on no other.
const KUBE_MARK: &str = "0x4000/0x4000";

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The first packet of a pod's connection.
    Out,
    /// The answer to it.
    Back,
}

/// It stands for every pod of the node, and for any port.
pub struct Packet<'a> {
    pub direction: Direction,
    pub subnet: IpNet,
    /// The whole cluster's range.
    pub pods: IpNet,
    pub bridge: Option<&'a str>,
}

/// The rules, by chain.
pub struct Rules<'a> {
    chains: BTreeMap<&'a str, Vec<&'a str>>,
    drops_by_default: bool,
}

enum Fate<'a> {
    /// Or it may be, which is no reason for an alarm.
    Accepted,
    Dropped(&'a str),
    Undecided,
}

/// Whether a condition holds for a packet. A rule is as sure as the least of its conditions.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Match {
    No,
    Maybe,
    Yes,
}

impl<'a> Rules<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut chains = BTreeMap::<&str, Vec<&str>>::new();
        for line in text.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["-N", chain] => drop(chains.entry(chain).or_default()),
                ["-A", chain, ..] => chains.entry(chain).or_default().push(line),
                _ => {}
            }
        }
        Self {
            chains,
            drops_by_default: text.lines().any(|line| line == POLICY),
        }
    }

    /// The rule that is sure to drop the packet.
    pub fn drops(&self, packet: &Packet<'_>) -> Option<&'a str> {
        match self.walk("FORWARD", packet, 0) {
            Fate::Accepted => None,
            Fate::Dropped(rule) => Some(rule),
            Fate::Undecided => self.drops_by_default.then_some(POLICY),
        }
    }

    fn walk(&self, chain: &str, packet: &Packet<'_>, depth: usize) -> Fate<'a> {
        let mut may_have_left = false;
        for rule in self.chains.get(chain).into_iter().flatten() {
            // A comment is the only text in quotes.
            let words: Vec<&str> = rule
                .split('"')
                .step_by(2)
                .flat_map(str::split_whitespace)
                .skip(2)
                .collect();
            let Some(jump) = words
                .windows(2)
                .position(|pair| matches!(pair[0], "-j" | "-g"))
            else {
                continue;
            };
            let (matched, target) = (packet.meets(&words[..jump]), words[jump + 1]);
            if matched == Match::No {
                continue;
            }

            let fate = match target {
                "ACCEPT" => Fate::Accepted,
                "DROP" | "REJECT" => Fate::Dropped(rule),
                "RETURN" | "LOG" | "NFLOG" | "MARK" | "TCPMSS" => Fate::Undecided,
                _ if !self.chains.contains_key(target) || depth > 8 => Fate::Accepted,
                _ => self.walk(target, packet, depth + 1),
            };
            let leaves = target == "RETURN" || words[jump] == "-g";
            match fate {
                Fate::Accepted => return fate,
                Fate::Dropped(_) if matched == Match::Yes => {
                    return if may_have_left { Fate::Undecided } else { fate };
                }
                Fate::Undecided if leaves && matched == Match::Yes => return fate,
                Fate::Undecided => may_have_left |= leaves,
                Fate::Dropped(_) => {}
            }
        }
        Fate::Undecided
    }
}

impl Packet<'_> {
    fn meets(&self, conditions: &[&str]) -> Match {
        let mut least = Match::Yes;
        for (at, flag) in conditions
            .iter()
            .enumerate()
            .filter(|(_, word)| word.starts_with('-'))
        {
            let matched = self.meets_one(flag, conditions.get(at + 1).unwrap_or(&""));
            let is_negated = at > 0 && conditions[at - 1] == "!";
            least = least.min(if is_negated {
                matched.negated()
            } else {
                matched
            });
        }
        least
    }

    fn meets_one(&self, flag: &str, value: &str) -> Match {
        let (pods_address, pods_link, state) = match self.direction {
            Direction::Out => ("-s", "-i", "NEW"),
            Direction::Back => ("-d", "-o", "ESTABLISHED"),
        };
        match flag {
            "-s" | "-d" => match value.parse() {
                Ok(net) if flag == pods_address => self.has_pods_in(net),
                Ok(net) => self.has_peer_in(net),
                Err(_) => Match::Maybe,
            },
            "-i" | "-o" if flag == pods_link => Match::of(self.is_pods_link(value)),
            "-i" | "-o" if self.is_pods_link(value) || is_local_bridge(value) => Match::No,
            "--ctstate" | "--state" => Match::of(value.contains(state)),
            "--mark" if value == KUBE_MARK => Match::No,
            "--icmp-type" | "--icmpv6-type" | "--dport" | "--dports" | "--sport" | "--sports"
            | "--ports" => Match::No,
            "--comment" => Match::Yes,
            "-m" if matches!(value, "comment" | "conntrack" | "state") => Match::Yes,
            _ => Match::Maybe,
        }
    }

    fn has_pods_in(&self, net: IpNet) -> Match {
        if net.contains(&self.subnet) {
            Match::Yes
        } else if self.subnet.contains(&net) {
            Match::Maybe
        } else {
            Match::No
        }
    }

    /// A rule for the other nodes' pods counts. One for some unrelated network does not.
    fn has_peer_in(&self, net: IpNet) -> Match {
        let is_related = net.contains(&self.pods) || self.pods.contains(&net);
        if is_related && !self.subnet.contains(&net) {
            Match::Maybe
        } else {
            Match::No
        }
    }

    fn is_pods_link(&self, pattern: &str) -> bool {
        let link = self.bridge.unwrap_or("veth");
        pattern
            .strip_suffix('+')
            .map_or(link == pattern, |prefix| link.starts_with(prefix))
    }
}

/// Docker's and libvirt's bridges lead to no other host.
fn is_local_bridge(name: &str) -> bool {
    let is_dockers_own = name
        .strip_prefix("br-")
        .is_some_and(|id| id.len() == 12 || id == "+");
    is_dockers_own || name.starts_with("docker") || name.starts_with("virbr")
}

impl Match {
    fn of(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }

    fn negated(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCKER: &str = "-P FORWARD DROP\n-N DOCKER-USER\n-A FORWARD -j DOCKER-USER\n-A DOCKER-USER -j RETURN\n\
        -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-A FORWARD -i docker0 ! -o docker0 -j ACCEPT";

    /// The rule that drops each direction.
    fn drops(rules: &str) -> [Option<&str>; 2] {
        let (subnet, pods) = (
            "10.244.1.0/24".parse().unwrap(),
            "10.244.0.0/16".parse().unwrap(),
        );
        [Direction::Out, Direction::Back].map(|direction| {
            Rules::parse(rules).drops(&Packet {
                direction,
                subnet,
                pods,
                bridge: Some("cni0"),
            })
        })
    }

    #[test]
    fn only_a_certain_drop_is_one() {
        for rules in [
            "-P FORWARD ACCEPT",
            "-A FORWARD -p tcp -m tcp --dport 25 -j DROP",
            "-A FORWARD -s 10.244.1.200/32 -j DROP",
            "-A FORWARD -d 10.244.1.128/25 -j DROP",
            "-A FORWARD -d 198.51.100.0/24 -j DROP",
            "-A FORWARD -m conntrack --ctstate INVALID -j DROP",
            "-A FORWARD -m mark --mark 0x8000/0x8000 -j DROP",
            "-N X\n-A FORWARD -j X\n-A X -p tcp -j RETURN\n-A X -j DROP",
        ] {
            assert_eq!(drops(rules), [None, None], "{rules}");
        }
        for rule in [
            "-A FORWARD -s 10.244.0.0/16 -j DROP",
            "-A FORWARD -i cni0 ! -o cni0 -j DROP",
        ] {
            assert_eq!(drops(rule), [Some(rule), None]);
        }
        let reject = "-A FORWARD -j REJECT --reject-with icmp-host-prohibited";
        assert_eq!(
            drops(&format!("{reject}\n-A FORWARD -j ACCEPT")),
            [Some(reject); 2]
        );
    }

    #[test]
    fn only_a_rule_for_the_pods_ordinary_traffic_accepts_it() {
        for (conditions, accepts) in [
            (
                "-m comment --comment \"flanneld -s forward\" -s 10.244.0.0/16",
                [true, true],
            ),
            ("-m mark --mark 0x20000/0x20000", [true, true]),
            ("-i cni+", [true, false]),
            ("-s 10.244.1.0/24", [true, false]),
            ("-i cni0 -o br-ex", [true, false]),
            ("-m conntrack --ctstate RELATED,ESTABLISHED", [false, true]),
            ("-m mark --mark 0x4000/0x4000", [false, false]),
            ("-s 10.9.0.0/16", [false, false]),
            ("-d 192.168.122.0/24", [false, false]),
            ("-o virbr0", [false, false]),
            ("-p icmp -m icmp --icmp-type 3", [false, false]),
            ("-p tcp -m multiport --dports 80,443", [false, false]),
        ] {
            let rules = format!("{DOCKER}\n-N X\n-A FORWARD -j X\n-A X {conditions} -j ACCEPT");
            assert_eq!(
                drops(&rules).map(|rule| rule.is_none()),
                accepts,
                "{conditions}"
            );
        }
    }
}
