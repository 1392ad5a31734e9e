//! Builds the cluster for one seed, with its oddities, faults and pods, and finds which pings are
//! lost.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Value, json};

use super::faults::{self, Action, Fault, Needs, Site};
use super::workloads::{self, Workloads};
use super::{at_once, oddities, ping};
use crate::support::cluster::Family::V4;
use crate::support::cluster::*;
use crate::support::live::{flannel, net, portmap};
use crate::support::*;

pub const NODES: [usize; 3] = [0, 1, 2];
pub const NEW_POD: &str = "young";
pub const NO_START: &str = "a new pod does not start";
/// On the switch, for a host beyond the default gateway.
const OUTSIDE: [&str; 2] = ["203.0.113.1", "2001:db8:ffff::1"];
const SMALL: usize = 84;

/// flanneld keeps its masquerading in a chain of its own.
const AS_FLANNELD_HAS_IT: &str = "iptables-save -t nat | sed 's/^-A POSTROUTING/:FLANNEL-POSTRTG -\\n\
    -A POSTROUTING -j FLANNEL-POSTRTG\\n-A FLANNEL-POSTRTG/' | iptables-restore";

/// The stand-in for kubectl. `Case::follow` acts on what it notes.
const KUBECTL: &str = "#!/bin/sh\necho \"$@\" >>/tmp/kubectl\n";

pub struct Case {
    workloads: Option<Workloads>,
    has_services: bool,
    pub cluster: Cluster,
    /// The node that has the faults, if there are any.
    pub culprit: usize,
    pub faults: Vec<&'static Fault>,
    pub story: String,
    backend: Backend,
    /// Those that have started, and that no policy holds.
    pods: Vec<Pod>,
    with_policy: Vec<usize>,
    with_way_out: Vec<usize>,
    kept_off_lan: Vec<usize>,
}

struct Pod {
    node: usize,
    name: &'static str,
    addresses: Vec<IpAddr>,
    gateways: Vec<IpAddr>,
}

/// A ping without an answer, or a pod that does not start.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Loss {
    /// The nodes at its two ends.
    pub ends: [usize; 2],
    pub what: String,
}

impl Case {
    /// The seeds take the first fault in turn, so each is tried equally often. One in six has none.
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let first = faults::ALL.get(seed as usize % (faults::ALL.len() * 6 / 5));
        let (backend, families) = network_for(first, random);
        let needs_services = first.is_some_and(|fault| fault.needs == Needs::Services);
        let mode = Rng::with_seed(!seed).choice(services::MODES);
        let mode = mode.filter(|_mode| needs_services || (seed / 2).is_multiple_of(2));
        let mut case = Self {
            workloads: None,
            has_services: mode.is_some(),
            cluster: Cluster::new(NODES.len(), backend, families),
            culprit: random.usize(..NODES.len()),
            faults: Vec::from_iter(first),
            story: format!("seed {seed}: {backend:?}, {families:?}, kube-proxy: {mode:?}"),
            backend,
            pods: Vec::new(),
            with_policy: Vec::new(),
            with_way_out: Vec::new(),
            kept_off_lan: Vec::new(),
        };

        for address in OUTSIDE {
            sh(&format!("ip address add {address} dev lo"));
        }
        if random.u8(..6) == 0 {
            case.story += "; the gateway is silent";
            sh("iptables -A INPUT -d 192.0.2.1 -m conntrack --ctstate NEW -j DROP");
        }
        for node in NODES {
            case.prepare(node, random);
        }
        case.workloads = mode.map(|mode| Workloads::start(&case.cluster, mode));
        case.write_service_rules();
        let losses = case.losses_once_settled(&BTreeSet::new());
        assert!(losses.is_empty(), "{}: {losses:?}", case.story);

        // A second fault is of the node itself, so the first one decides whose paths are hit.
        let is_fit = |fault: &&Fault| fault.site == Site::Node && fault.needs == Needs::Nothing;
        let seconds = Vec::from_iter(faults::ALL.iter().filter(is_fit));
        if first.is_some() && random.u8(..4) == 0 {
            case.faults.extend(random.choice(seconds));
        }
        for fault in case.faults.clone() {
            case.apply(fault);
        }
        case
    }

    fn prepare(&mut self, node: usize, random: &mut Rng) {
        let member = &self.cluster[node];
        member.net(AS_FLANNELD_HAS_IT);
        firewalls::install(member);
        put(
            member.node.conf(OURS),
            net(&[flannel(json!({})), portmap(json!({}))]),
        );
        member.put("tools/kubectl", KUBECTL);
        chmod(member.node.root.join("tools/kubectl"), 0o755);
        member.keep_namespace(&format!("run/netns/{NEW_POD}"));
        for name in ["web", "db"] {
            self.cluster[node].keep_namespace(&format!("run/netns/{name}"));
            assert!(self.start(node, name), "{}", self.story);
        }

        let mut chosen = Vec::from_iter(oddities::ALL);
        random.shuffle(&mut chosen);
        for (name, script) in &chosen[..random.usize(..=3)] {
            self.story += &format!("; {node} has {name}");
            if *name == oddities::POLICY {
                for pod in ["api1", "api2", "api3"] {
                    self.cluster[node].add_pod(pod);
                }
                self.with_policy.push(node);
            }
            if *name == oddities::KEPT_OFF_LAN {
                self.kept_off_lan.push(node);
            }
            self.cluster[node].sh(&self.with_variables(node, script));
        }
        if self.cluster[node]
            .net("ip route")
            .contains("default via 192.0.2.1")
        {
            self.with_way_out.push(node);
        }
    }

    fn write_service_rules(&self) {
        let address_of = |node, name: &str| {
            let pod = self
                .pods
                .iter()
                .find(|pod| (pod.node, pod.name) == (node, name));
            pod.map(|pod| pod.addresses[0])
        };
        if let Some(workloads) = &self.workloads {
            workloads.write_rules(&self.cluster, address_of);
        }
    }

    /// `$in_pod` enters the pod `web`, and `$port` is its port. The peer is the next node.
    fn with_variables(&self, node: usize, script: &str) -> String {
        let next = (node + 1) % NODES.len();
        let peer = &self.cluster[next];
        format!(
            "cluster=10.244.0.0/16 number={node} pods=10.244.{} peers_pods=10.244.{}
             peer={} peers_mac={} in_pod='nsenter --net=/run/netns/web'
             index=$($in_pod ip -o link show eth0 | sed 's/.*@if//; s/:.*//')
             port=$(ip -o link | sed -n \"s/^$index: \\([^@]*\\).*/\\1/p\")
             {script}",
            node + 1,
            next + 1,
            peer.address(V4),
            peer.mac()
        )
    }

    fn apply(&mut self, fault: &Fault) {
        let (cluster, node) = (&self.cluster, self.culprit);
        self.story += &format!("; FAULT on {node}: {}", fault.name);
        if fault.site == Site::Input {
            // A new firewall knows nothing of the hole that an oddity has made for the tunnel.
            cluster[node]
                .net("iptables -D INPUT -p udp -m multiport --dports 8285,8472 -j ACCEPT || true");
        }
        match fault.action {
            Action::OnNode(script) => {
                // What one of two faults would break may be gone already.
                let has_run = cluster[node].succeeds(&self.with_variables(node, script));
                assert!(has_run || self.faults.len() > 1, "{}", self.story);
            }
            Action::OnSwitch(script) => {
                let next = (node + 1) % NODES.len();
                sh(&format!(
                    "cluster=10.244.0.0/16 port=port{node} peers_port=port{next}; {script}"
                ));
            }
            Action::Ufw => firewalls::enable_ufw(&cluster[node]),
            Action::WrongIface => cluster.start_flanneld(node, VXLAN, Iface::Side),
            Action::OtherPort => cluster.start_flanneld(node, vxlan(1, 8285), Iface::Uplink),
            Action::NewTunnelMac => {
                cluster[node].net("ip link set flannel.1 address 02:00:00:00:77:77");
                cluster.restart_flanneld(node);
            }
        }
    }

    /// Whether two pods share an address. Their losses come and go, whatever a remedy does.
    pub fn has_twins(&self) -> bool {
        BTreeSet::from_iter(self.pods.iter().map(|pod| pod.addresses[0])).len() < self.pods.len()
    }

    pub fn has_fault_on_paths(&self) -> bool {
        let is_on_paths = |fault: &&Fault| match fault.site {
            Site::Node => false,
            Site::Path => true,
            Site::Input => self.backend != Backend::HostGw,
        };
        self.faults.iter().any(is_on_paths)
    }

    /// Whether each loss is to another node that does not answer this one's ping, at the address
    /// that its flanneld announces.
    pub fn loses_only_the_silent(&self, node: usize, losses: &[&Loss]) -> bool {
        let other_end = |loss: &&Loss| loss.ends.into_iter().find(|end| *end != node);
        let others: Option<BTreeSet<usize>> = losses.iter().map(other_end).collect();
        others.is_some_and(|others| {
            let address = |other: usize| self.cluster[other].announced_address(V4).parse().unwrap();
            let calls = Vec::from_iter(others.into_iter().map(|other| (address(other), SMALL)));
            !self.cluster[node]
                .inside(|| ping::answered(&calls))
                .contains(&true)
        })
    }

    /// A runtime cleans up after an ADD that fails.
    fn start(&mut self, node: usize, name: &'static str) -> bool {
        let add = match name {
            "web" if self.has_services => services::add_with_host_port(name),
            _ => format!("pod add {name}"),
        };
        let script = format!("{add} || {{ pod del {name}; false; }}");
        let output = self.cluster[node].command(&script).output().unwrap();
        if !output.status.success() {
            return false;
        }

        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        let each = |field: &str| {
            let texts = result["ips"].as_array().unwrap().iter();
            let texts =
                texts.map(|entry| entry[field].as_str().unwrap().split('/').next().unwrap());
            texts.map(|address| address.parse().unwrap()).collect()
        };
        self.pods.push(Pod {
            node,
            name,
            addresses: each("address"),
            gateways: each("gateway"),
        });
        true
    }

    /// On each node that has none yet.
    pub fn start_new_pods(&mut self) -> BTreeSet<Loss> {
        let mut losses = BTreeSet::new();
        for node in NODES {
            let runs = self
                .pods
                .iter()
                .any(|pod| (pod.node, pod.name) == (node, NEW_POD));
            if !runs && !self.start(node, NEW_POD) {
                losses.insert(Loss {
                    ends: [node; 2],
                    what: NO_START.into(),
                });
            }
        }
        losses
    }

    /// Each pod pings each other pod, its gateway and the outside: small, and at its own MTU.
    pub fn losses(&self) -> BTreeSet<Loss> {
        let of_each = at_once(&self.pods, |pod| {
            let root = &self.cluster[pod.node].node.root;
            let namespace = root.join("run/netns").join(pod.name);
            let (targets, name) = (self.targets_of(pod), pod.name);
            mounts::in_network(namespace.to_str().unwrap(), || {
                let link: Value = serde_json::from_str(&sh("ip -j link show eth0")).unwrap();
                let mtu = link[0]["mtu"].as_u64().unwrap() as usize;

                let (mut calls, mut losses) = (Vec::new(), Vec::new());
                for (node, target, address) in &targets {
                    for (size, adjective) in [(SMALL, "small"), (mtu, "large")] {
                        let version = if address.is_ipv4() { 4 } else { 6 };
                        calls.push((*address, size));
                        losses.push(Loss {
                            ends: [pod.node, *node],
                            what: format!("{name} to {target}, {adjective}, IPv{version}"),
                        });
                    }
                }
                let results = losses.into_iter().zip(ping::answered(&calls));
                Vec::from_iter(results.filter_map(|(loss, passed)| (!passed).then_some(loss)))
            })
        });
        of_each
            .into_iter()
            .flatten()
            .chain(self.lost_requests())
            .collect()
    }

    fn lost_requests(&self) -> Vec<Loss> {
        if self.workloads.is_none() {
            return Vec::new();
        }
        let all = self
            .pods
            .iter()
            .flat_map(|pod| workloads::requests_of(&self.cluster, pod.node, pod.name));
        let lost = at_once(&Vec::from_iter(all), |(from, server, loss)| {
            (!services::answers(from, server)).then(|| loss.clone())
        });
        lost.into_iter().flatten().collect()
    }

    fn targets_of(&self, pod: &Pod) -> Vec<(usize, &'static str, IpAddr)> {
        let mut targets = Vec::new();
        for other in self
            .pods
            .iter()
            .filter(|other| other.addresses != pod.addresses)
        {
            targets.extend(
                other
                    .addresses
                    .iter()
                    .map(|address| (other.node, other.name, *address)),
            );
        }
        for gateway in &pod.gateways {
            targets.push((pod.node, "its gateway", *gateway));
            if self.with_way_out.contains(&pod.node) {
                let outside = OUTSIDE[usize::from(gateway.is_ipv6())];
                targets.push((pod.node, "the outside", outside.parse().unwrap()));
            }
        }
        targets
    }

    /// A link takes a moment to come up, so it tries a few times to have no more than `expected`.
    pub fn losses_once_settled(&self, expected: &BTreeSet<Loss>) -> BTreeSet<Loss> {
        let settled = (0..3)
            .map(|_| self.losses())
            .find(|losses| losses.is_subset(expected));
        settled.unwrap_or_else(|| self.losses())
    }

    /// Whether each pod that a network policy holds is still cut off from its gateway, and those that
    /// are kept off the LAN from that.
    pub fn policies_hold(&self) -> bool {
        let to_lan = "nsenter --net=/run/netns/db ping -c 1 -W 0.2 192.0.2.1";
        let is_lan_open = |node: &usize| self.cluster[*node].succeeds(to_lan);
        !self.kept_off_lan.iter().any(is_lan_open)
            && self.with_policy.iter().all(|&node| {
                let ping = "nsenter --net=/run/netns/api1 ping -c 1 -W 0.2";
                let (gateway, pod) = [1, 3]
                    .map(|last| self.cluster[node].in_range(V4, last))
                    .into();
                !self.cluster[node].succeeds(&format!("{ping} {gateway} || {ping} {pod}"))
            })
    }

    /// Runs a remedy as printed, and then does what its comment asks for. Returns whether it ran.
    pub fn follow(&mut self, node: usize, remedy: &str) -> bool {
        let member = &self.cluster[node];
        let mut has_run = member.succeeds(remedy);
        let comment = remedy.split_once("  # ").map_or("", |(_, comment)| comment);
        if let Some((_, arguments)) = comment.split_once(": kubectl ") {
            has_run &= member.succeeds(&format!("kubectl {arguments}"));
        }

        let notes = member.node.root.join("tmp/kubectl");
        if read_if_there(&notes).is_some_and(|notes| notes.contains("delete pod -l app=flannel")) {
            fs::remove_file(notes).unwrap();
            // flanneld would tell its peers the tunnel's hardware address. This comes to the same.
            member.succeeds(&format!("ip link set flannel.1 address {}", member.mac()));
            self.cluster.restart_flanneld(node);
        }
        if comment.starts_with("then recreate the pods") {
            let range = comment.split_once("that have addresses in ");
            let range = range.and_then(|(_, range)| range.parse::<ipnet::IpNet>().ok());
            let is_meant = |pod: &Pod| {
                range.is_none_or(|range| pod.addresses.iter().any(|own| range.contains(own)))
            };
            let names = self
                .pods
                .extract_if(.., |pod| pod.node == node && is_meant(pod))
                .map(|pod| pod.name);
            for name in Vec::from_iter(names) {
                self.cluster[node].sh(&format!("pod del {name}"));
                has_run &= self.start(node, name);
            }
            self.write_service_rules();
        }
        has_run
    }
}

fn network_for(fault: Option<&Fault>, random: &mut Rng) -> (Backend, &'static [Family]) {
    let needs = fault.map_or(Needs::Nothing, |fault| fault.needs);
    let is_host_gw = needs == Needs::HostGw || (needs != Needs::Vxlan && random.u8(..3) == 0);
    let is_dual_stack = needs == Needs::DualStack || random.u8(..4) == 0;
    (
        if is_host_gw { Backend::HostGw } else { VXLAN },
        if is_dual_stack { DUAL_STACK } else { IPV4 },
    )
}
