//! A node on a real LAN, with a stand-in for its runtime that calls real libcni through `cnitool`.
//!
//! As their sources say, containerd deletes a pod with the config that it has loaded by then, and
//! CRI-O and podman with the config in the pod's cache. A further network is looked up by its name,
//! as Nomad does.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::support::live::*;
use crate::support::*;

/// The file name of the further network.
pub const FURTHER: &str = "50-side.conflist";
/// Where the config lies that is built into podman.
pub const BUILT_IN: &str = "input/podman.conflist";

/// `runtime add|del POD NETWORK` does what the runtime would. `del` prints what went wrong.
const RUNTIME: &str = r#"#!/bin/sh -e
verb=$1 pod=$2 network=$3
dir=$(mktemp -d); trap 'rm -r "$dir"' EXIT
export NETCONFPATH=$dir CNI_PATH=/opt/cni/bin CNI_ARGS=IgnoreUnknown=1
id=cnitool-$(printf %s "/run/netns/$pod" | sha512sum | cut -c1-20)
is_crio() { [ -e /etc/crio/crio.conf ]; }
case $network in
  Default)
    file=$(ls /etc/cni/net.d/* | head -n 1)
    CNI_ARGS="$CNI_ARGS;K8S_POD_NAMESPACE=default;K8S_POD_NAME=$pod"
    is_crio || [ -x /opt/cni/bin/loopback ] ;;
  Further) file=/etc/cni/net.d/50-side.conflist ;;
  BuiltIn) file=/input/podman.conflist ;;
esac
if [ "$verb" = del ] && [ "$network" = Default ] && is_crio; then
  jq -r .config /var/lib/cni/results/*-"$id"-eth0 | base64 -d >"$dir/net.conflist"
else
  cp "$file" "$dir/"
fi
if [ -n "${PORT:-}" ] && ! is_crio; then
  export CAP_ARGS="{\"portMappings\":[{\"hostPort\":$PORT,\"containerPort\":80,\"protocol\":\"tcp\"}]}"
fi
name=$(jq -r .name "$dir"/*)
call() { /lab/conda/bin/cnitool "$1" "$name" "/run/netns/$pod"; }

if [ "$verb" = add ]; then
  call add || { call del || true; exit 1; }
else
  addresses=$(nsenter --net="/run/netns/$pod" ip -o address show eth0 scope global | awk '{sub("/.*", "", $4); print $4}')
  call del || echo "DEL failed"
  grep -rqs "$id" /var/lib/cni/networks /var/lib/leases && echo "a lease stays"
  { iptables-save; ip6tables-save; } | grep -qwF -e "$id" $(printf -- '-e %s ' ${addresses:-none}) && echo "a rule stays"
  ip -o link show type ifb | grep -qw "$(cat "/run/ifb-$pod" 2>/dev/null || echo none)" && echo "a link stays"
  rm -f /var/lib/cni/results/*-"$id"-eth0
fi
"#;

/// `start POD NETWORK` starts a pod, and notes the link that bandwidth has made for it.
const START: &str = r#"#!/bin/sh -e
links() { ip -o link show type ifb | awk -F': ' '{print $2}'; }
old=$(links)
runtime add "$1" "$2"
links | grep -vxF "${old:-none}" >"/run/ifb-$1" || rm "/run/ifb-$1"
"#;

/// `probe NETWORK` prints what a new pod can do, a line each.
const PROBE: &str = r#"#!/bin/sh
pod=probe-$1
touch "/run/netns/$pod"; unshare --net="/run/netns/$pod" sh -c 'ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad'
in_pod() { nsenter --net="/run/netns/$pod" "$@"; }
reaches() { in_pod ping -q -c 1 -i 0.2 -w 2 "$@" >/dev/null 2>&1; }
result=$(PORT=9999 runtime add "$pod" "$1") || exit 0
trap 'PORT=9999 runtime del "$pod" "$1" >/dev/null' EXIT
in_pod ip -o address show eth0 scope global | grep -q inet || exit 0
echo starts
mtu=$(in_pod ip -o link show eth0 | sed 's/.* mtu \([0-9]*\) .*/\1/')
for pair in $(echo "$result" | jq -r '.ips[]? | "\(.address),\(.gateway)"'); do
  address=${pair%%/*} gateway=${pair#*,}
  case $address in
    *:*) family=IPv6 size=$((mtu - 48)) node=2001:db8:f::1 ;;
    *) family=IPv4 size=$((mtu - 28)) node=203.0.113.1 ;;
  esac
  echo "$family address"
  ip -o address | grep -q " $gateway/" && reaches "$gateway" || continue
  echo "$family gateway"
  reaches -M do -s $size "$gateway" && echo "$family full-size packet"
  reaches "$node" && echo "$family default route"
  [ $family = IPv4 ] || continue
  in_pod ip route get 10.96.0.1 >/dev/null 2>&1 && echo "route to the Services"
  reaches 192.0.2.254 && echo masquerading
  case $address in 10.244.*) reaches -M do -s $size 10.244.2.1 ;; esac && echo "full-size packets through flannel's tunnel, if it uses that"

  # host-local hands out any address of the pod's subnet that has no lease beside the pod's own.
  leases=$(dirname "$(grep -rls "$(printf %s "/run/netns/$pod" | sha512sum | cut -c1-20)" /var/lib/cni/networks /var/lib/leases | head -n 1)")
  is_unique=yes
  for other in $(cat /run/address-* 2>/dev/null); do
    [ "${other%.*}" != "${address%.*}" ] || [ -e "$leases/$other" ] || is_unique=
  done
  [ -z "$is_unique" ] || echo "an address of its own"
done
"#;

/// The LAN has a router that knows no route to pods, and a DNS server behind it. Another node's pod
/// is behind a link as wide as flannel's tunnel.
const LAN: &str = "
    for name in all default; do echo 0 >/proc/sys/net/ipv6/conf/$name/accept_dad; done
    ip link set wire netns /run/router
    ip route replace default via 192.0.2.254
    ip address add 203.0.113.1/32 dev lo; ip address add 2001:db8:f::1/128 dev lo
    nsenter --net=/run/router sh -ec 'ip link set wire up; ip address add 192.0.2.254/24 dev wire; ip address add 198.51.100.53/32 dev lo'
    ip link add tunnel mtu 1450 up type veth peer name far mtu 1450 netns /run/far
    ip address add 10.244.2.2/32 dev tunnel; ip route add 10.244.2.0/24 dev tunnel
    nsenter --net=/run/far sh -ec 'ip link set far up; ip address add 10.244.2.1/24 dev far; ip route add default via 10.244.2.2'
    echo 'nameserver 198.51.100.53' >/etc/resolv.conf
    mkdir -p /run/netns /var/lib/kubelet";

/// What a reboot does to the pods' network. The last rule stands in for flanneld's masquerading.
const REBOOT: &str = "
    for kind in bridge ifb veth; do
      ip -o link show type $kind | awk -F'[:@ ]+' '$2 != \"up0\" && $2 != \"tunnel\" {print $2}' | while read -r link; do ip link delete $link || true; done
    done
    for tool in iptables ip6tables; do printf '*nat\\nCOMMIT\\n*filter\\nCOMMIT\\n' | $tool-restore; done
    rm -rf /var/lib/cni/networks /var/lib/cni/results/* /var/lib/cni/flannel /var/lib/leases /run/address-* /run/ifb-*
    iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE";

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Network {
    Default,
    Further,
    BuiltIn,
    /// Not a pod's network, but the node's own.
    Node,
}

/// What new pods on each network can do, and what the node can.
pub type Abilities = BTreeSet<(Network, String)>;

/// Pods that were started together, on one network.
struct Cohort {
    network: Network,
    /// Each pod's name, and the variable that gives it its host port.
    pods: Vec<(String, String)>,
    /// True if an undo has been allowed to leave the rules of these pods behind.
    may_leave_rules: bool,
}

pub struct Machine {
    pub live: Live,
    is_crio: bool,
    cohorts: Vec<Cohort>,
    pods_started: usize,
}

impl Machine {
    pub fn new(is_crio: bool) -> Self {
        let live = Live::new();
        for (name, script) in [("runtime", RUNTIME), ("start", START), ("probe", PROBE)] {
            live.put(&format!("tools/{name}"), script);
        }
        live.put(
            if is_crio {
                "etc/crio/crio.conf"
            } else {
                "etc/containerd/config.toml"
            },
            "",
        );
        live.keep_namespace("run/router");
        live.keep_namespace("run/far");
        live.sh(LAN);
        live.sh(REBOOT);
        Self {
            live,
            is_crio,
            cohorts: Vec::new(),
            pods_started: 0,
        }
    }

    pub fn runtime(&self) -> &'static str {
        if self.is_crio { "CRI-O" } else { "containerd" }
    }

    /// Returns the text of each config, by its file's name.
    pub fn configs(&self) -> BTreeMap<String, String> {
        let files = walk(&self.live.node.root.join(CONF)).into_iter();
        files
            .map(|(path, _)| {
                (
                    path.file_name().unwrap().to_string_lossy().into(),
                    read(&path),
                )
            })
            .collect()
    }

    /// Returns a stamp of each plugin and config, which changes with any write.
    pub fn file_stamps(&self) -> BTreeMap<PathBuf, (u64, i64, i64)> {
        let node = &self.live.node;
        let mut stamps = node.stamps();
        stamps.retain(|path, _| {
            [node.bin(""), node.conf("")]
                .iter()
                .any(|dir| path.parent() == Some(dir))
        });
        stamps
    }

    /// Returns the networks that have one of these `configs`, or have one built in.
    fn networks(&self, configs: &BTreeMap<String, String>) -> Vec<Network> {
        let candidates = [
            (Network::Default, !configs.is_empty()),
            (Network::Further, configs.contains_key(FURTHER)),
            (Network::BuiltIn, self.has_pods_on(Network::BuiltIn)),
        ];
        candidates
            .into_iter()
            .filter(|(_, is_there)| *is_there)
            .map(|(network, _)| network)
            .collect()
    }

    /// Returns what any working node can do with these `configs`.
    pub fn basic_abilities(&self, configs: &BTreeMap<String, String>) -> Abilities {
        let pods = self
            .networks(configs)
            .into_iter()
            .map(|network| (network, "starts"));
        let node = [(Network::Node, "gateway"), (Network::Node, "DNS server")];
        pods.chain(node)
            .map(|(network, ability)| (network, ability.into()))
            .collect()
    }

    pub fn has_pods_on(&self, network: Network) -> bool {
        self.cohorts.iter().any(|cohort| cohort.network == network)
    }

    /// Starts a pod on each network and deletes it again. The node is probed last, since a pod's
    /// range takes effect with the first pod.
    pub fn abilities_of_new_pods(&self) -> Abilities {
        let mut abilities = Abilities::new();
        for network in self.networks(&self.configs()) {
            let lines = self.live.sh(&format!("probe {network:?} || true"));
            abilities.extend(lines.lines().map(|line| (network, line.to_owned())));
        }
        let reached = self
            .live
            .sh("ping -q -c 1 -w 2 192.0.2.254 >/dev/null && echo gateway
             ping -q -c 1 -w 2 198.51.100.53 >/dev/null && echo DNS server; true");
        abilities.extend(reached.lines().map(|line| (Network::Node, line.to_owned())));
        abilities
    }

    /// Starts two pods on each network that lets them start, so that one outlives the next command.
    pub fn start_pods(&mut self, has_host_port: bool) {
        let mut networks = self.networks(&self.configs());
        networks.retain(|network| *network != Network::BuiltIn);
        if self.live.node.root.join(BUILT_IN).exists() {
            networks.push(Network::BuiltIn);
        }
        for network in networks {
            let pods = Vec::from_iter((0..2).map_while(|_| self.start_pod(network, has_host_port)));
            if !pods.is_empty() {
                self.cohorts.push(Cohort {
                    network,
                    pods,
                    may_leave_rules: false,
                });
            }
        }
    }

    fn start_pod(&mut self, network: Network, has_host_port: bool) -> Option<(String, String)> {
        self.pods_started += 1;
        let name = format!("pod{}", self.pods_started);
        let port = if has_host_port {
            format!("PORT={}", 8000 + self.pods_started)
        } else {
            String::new()
        };
        self.live.keep_namespace(&format!("run/netns/{name}"));
        let start = format!(
            "in_pod() {{ nsenter --net=/run/netns/{name} \"$@\"; }}
             in_pod sh -c 'echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad'
             {port} start {name} {network:?}
             in_pod ip -4 -o address show eth0 | awk '{{sub(\"/.*\", \"\", $4); print $4}}' >/run/address-{name}"
        );
        self.live.succeeds(&start).then_some((name, port))
    }

    /// Deletes one pod of each cohort, and returns what went wrong. After an undo, the rules and
    /// links of the pods that run now may stay.
    pub fn delete_a_pod_of_each_age(&mut self, is_undo: bool) -> Vec<String> {
        let mut faults = Vec::new();
        for cohort in &mut self.cohorts {
            cohort.may_leave_rules |= is_undo;
            let ((name, port), network) = (cohort.pods.remove(0), cohort.network);
            let output = self.live.sh(&format!(
                "{port} runtime del {name} {network:?} || echo 'DEL failed'; rm /run/address-{name}"
            ));
            let is_allowed = |line: &&str| {
                cohort.may_leave_rules && ["a rule stays", "a link stays"].contains(line)
            };
            let lines = output.lines().filter(|line| !is_allowed(line));
            faults.extend(lines.map(|line| format!("{name} on {network:?}: {line}")));
        }
        self.cohorts.retain(|cohort| !cohort.pods.is_empty());
        faults
    }

    pub fn reboot(&mut self) {
        self.cohorts.clear();
        self.live.sh(REBOOT);
    }
}
