//! Several nodes around a switch, each a `Live` with a network namespace of its own.
//!
//! The calling thread ends up in the switch's namespace, which is also the nodes' default gateway.
//! There, plain `sh` reaches the bridge `switch` and its ports `port0`, `port1` and so on.
//!
//! | node | address | pods |
//! | --- | --- | --- |
//! | 0 | 192.0.2.10, 2001:db8::10 | 10.244.1.0/24, fd00:10:244:1::/64 |
//! | 1 | 192.0.2.11, 2001:db8::11 | 10.244.2.0/24, fd00:10:244:2::/64 |
//!
//! No flanneld runs. `start_flanneld` is a stand-in, which leaves in the kernel what flanneld
//! v0.28.9 would.

use std::fs::{self, File};
use std::ops::{Deref, Index};
use std::os::unix::fs::symlink;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::json;

use super::live::{Live, flannel, net, path_of_namespace};
use super::*;

/// Turns off duplicate address detection, so that IPv6 addresses work at once.
const AT_ONCE: &str =
    "sysctl -qw net.ipv6.conf.all.accept_dad=0 net.ipv6.conf.default.accept_dad=0";
const FORWARD: &str = "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1";

/// A quick install of flannel's config. Its plugins are stand-ins, so no pod can start afterwards.
pub const SETTINGS: &str = "--conflist /input/net.conflist --plugins-archive /input/plugins.tgz \
    --plugin flannel=/input/flannel --trial off";

/// Runs a command with the sidecar's two capabilities.
pub const AS_SIDECAR: &str = "setpriv --bounding-set -all,+chown,+dac_override";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

pub const IPV4: &[Family] = &[Family::V4];
pub const IPV6: &[Family] = &[Family::V6];
pub const DUAL_STACK: &[Family] = &[Family::V4, Family::V6];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    /// A `port` or `mtu` of 0 stands for a key that net-conf.json lacks.
    Vxlan {
        vni: u32,
        port: u16,
        mtu: u32,
    },
    HostGw,
}

/// flannel's default.
pub const VXLAN: Backend = vxlan(1, 0);

pub const fn vxlan(vni: u32, port: u16) -> Backend {
    Backend::Vxlan { vni, port, mtu: 0 }
}

/// The link that flanneld's `--iface` names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Iface {
    /// `up0`, which leads to the switch.
    Uplink,
    /// `side0`, which leads nowhere.
    Side,
}

pub struct Cluster {
    pub nodes: Vec<Member>,
    families: &'static [Family],
}

pub struct Member {
    live: Live,
    index: usize,
    /// The backend and link with which the node's flanneld last started.
    flanneld: Mutex<(Backend, Iface)>,
    has_left: AtomicBool,
}

impl Cluster {
    /// Builds nodes as stock flannel leaves them: with real plugins and its config, and without a
    /// state dir or pods.
    pub fn new(size: usize, backend: Backend, families: &'static [Family]) -> Self {
        mounts::isolate();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let switch = File::open("/proc/thread-self/ns/net").unwrap();
        sh(&format!(
            "{AT_ONCE}; {FORWARD}; ip link set lo up
             sysctl -qw net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
             ip link add switch address 02:00:00:00:00:01 up type bridge mcast_snooping 0
             ip address add 192.0.2.1/24 dev switch; ip address add 2001:db8::1/64 dev switch"
        ));

        let nodes = (0..size)
            .map(|index| Member::new(index, backend, &switch))
            .collect();
        setns(&switch, CloneFlags::CLONE_NEWNET).unwrap();
        sh(&format!(
            "for port in $(seq 0 {}); do ip link set port$port master switch up; done",
            size - 1
        ));

        let cluster = Self { nodes, families };
        for index in 0..size {
            // The kernel takes a link into use a while after it is set up, later on a busy machine.
            cluster[index].net("ping -qc 1 -i 0.1 -w 60 192.0.2.1");
            cluster.start_flanneld(index, backend, Iface::Uplink);
            for &family in families {
                cluster[index].net(masquerade(family));
            }
        }
        cluster
    }

    /// The stand-in for flanneld. It keeps a tunnel that fits, writes the subnet file anew, and adds
    /// each peer that has the same kind of back end. If the node's lease changes, those peers learn
    /// of that. Routes to and from the other peers stay as they were.
    pub fn start_flanneld(&self, index: usize, backend: Backend, iface: Iface) {
        let node = &self[index];
        let lease_before = node.lease();
        *node.flanneld.lock().unwrap() = (backend, iface);
        let is_peer = |other: &&Member| {
            other.index != index && other.is_host_gw() == node.is_host_gw() && !other.has_left()
        };
        let peers = Vec::from_iter(self.nodes.iter().filter(is_peer));

        self.make_tunnels(index);
        node.put("run/flannel/subnet.env", node.subnet_file(self.families));
        for &family in self.families {
            let entries = peers.iter().map(|peer| node.entries_for(peer, family));
            node.net(&String::from_iter(entries));
            if node.lease() != lease_before {
                for peer in &peers {
                    peer.net(&peer.entries_for(node, family));
                }
            }
        }
    }

    /// Makes the tunnels that a node lacks, with no peers. A running flanneld does just that when
    /// its tunnel is deleted.
    pub fn make_tunnels(&self, index: usize) {
        for &family in self.families {
            self[index].net(&self[index].tunnel(family));
        }
    }

    /// Deletes a Node object. The flanneld of each of the nodes `running` removes its entries.
    pub fn delete_node(&self, index: usize, running: &[usize]) {
        self[index].has_left.store(true, Ordering::Relaxed);
        for node in running.iter().map(|running| &self[*running]) {
            for &family in self.families {
                let entries = node.entries_for(&self[index], family);
                node.net(&entries.replace(" replace ", " delete "));
            }
        }
    }

    pub fn restart_flanneld(&self, index: usize) {
        let (backend, iface) = self[index].flanneld();
        self.start_flanneld(index, backend, iface);
    }

    /// Cuts a node off from the switch. To the other nodes, it looks switched off.
    pub fn unplug(&self, index: usize) {
        sh(&format!("ip link set port{index} nomaster"));
    }
}

impl Index<usize> for Cluster {
    type Output = Member;

    fn index(&self, index: usize) -> &Member {
        &self.nodes[index]
    }
}

impl Deref for Member {
    type Target = Live;

    fn deref(&self) -> &Live {
        &self.live
    }
}

impl Member {
    fn new(index: usize, backend: Backend, switch: &File) -> Self {
        let node = Self {
            live: Live::new().pinned(),
            index,
            flanneld: Mutex::new((backend, Iface::Uplink)),
            has_left: AtomicBool::new(false),
        };
        node.net(&format!(
            "{AT_ONCE}; {FORWARD}; ip link del up0
             ip link add up0 up type veth peer name port{index} netns {}
             ip address add {}/24 dev up0; ip route add default via 192.0.2.1
             ip address add {}/64 dev up0; ip route add default via 2001:db8::1",
            path_of_namespace(switch),
            node.address(Family::V4),
            node.address(Family::V6)
        ));

        fs::create_dir_all(node.node.root.join(BIN)).unwrap();
        for name in ["bridge", "host-local", "loopback", "portmap"] {
            symlink(format!("/lab/conda/lib/cni/{name}"), node.node.bin(name)).unwrap();
        }
        symlink("/lab/flannel", node.node.bin("flannel")).unwrap();
        let config = net(&[flannel(json!({}))]);
        put(node.node.conf(OURS), &config);
        node.with_config(&config);
        node.put("input/plugins.tgz", archive(OLD));
        node.put("input/plugins.tgz.sha256", sha256(archive(OLD)));
        node.put("input/flannel", plugin("flannel", OLD));
        node
    }

    /// Runs a script in the node's network, with this machine's files. It is quicker than `sh`.
    #[track_caller]
    pub fn net(&self, script: &str) -> String {
        let script = script.replace('\'', r"'\''");
        sh(&format!(
            "nsenter --net={} sh -ec '{script}'",
            self.network_path()
        ))
    }

    /// Does `work` on a thread in the node's network.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        mounts::in_network(&self.network_path(), work)
    }

    /// Starts a watcher with `SETTINGS` and the sidecar's capabilities.
    pub fn sidecar(&self, args: &str) -> Watcher {
        self.watch(AS_SIDECAR, &format!("{SETTINGS} {args}"))
    }

    pub fn address(&self, family: Family) -> String {
        self.address_on(Iface::Uplink, family)
    }

    /// Returns the address by which the node's peers know it.
    pub fn announced_address(&self, family: Family) -> String {
        self.address_on(self.flanneld().1, family)
    }

    /// Returns the address in the node's pod range that ends in `last`. The tunnel has 0, and the
    /// bridge 1.
    pub fn in_range(&self, family: Family, last: u8) -> String {
        match (family, self.index + 1) {
            (Family::V4, number) => format!("10.244.{number}.{last}"),
            (Family::V6, number) if last == 0 => format!("fd00:10:244:{number}::"),
            (Family::V6, number) => format!("fd00:10:244:{number}::{last}"),
        }
    }

    pub fn range(&self, family: Family) -> String {
        let length = if family == Family::V4 { 24 } else { 64 };
        format!("{}/{length}", self.in_range(family, 0))
    }

    /// Returns the hardware address of the node's tunnels.
    pub fn mac(&self) -> String {
        format!("02:00:00:00:01:{:02x}", self.index)
    }

    /// Starts a real pod, whose namespace is `/run/netns/NAME`. The first has `in_range(_, 2)`.
    pub fn add_pod(&self, name: &str) {
        self.keep_namespace(&format!("run/netns/{name}"));
        self.sh(&format!("pod add {name}"));
    }

    fn flanneld(&self) -> (Backend, Iface) {
        *self.flanneld.lock().unwrap()
    }

    fn is_host_gw(&self) -> bool {
        self.flanneld().0 == Backend::HostGw
    }

    fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }

    /// Returns what flanneld tells its peers: its VNI, if it has a tunnel, and its address.
    fn lease(&self) -> (Option<u32>, Iface) {
        match self.flanneld() {
            (Backend::Vxlan { vni, .. }, iface) => (Some(vni), iface),
            (Backend::HostGw, iface) => (None, iface),
        }
    }

    /// Returns the MTU that flanneld gives pods. It takes that of net-conf.json unchecked.
    fn mtu(&self) -> u32 {
        match self.flanneld().0 {
            Backend::Vxlan { mtu: 0, .. } => 1450,
            Backend::Vxlan { mtu, .. } => mtu - 50,
            Backend::HostGw => 1500,
        }
    }

    fn address_on(&self, iface: Iface, family: Family) -> String {
        let prefix = match (iface, family) {
            (Iface::Uplink, Family::V4) => "192.0.2.",
            (Iface::Uplink, Family::V6) => "2001:db8::",
            (Iface::Side, Family::V4) => "198.51.100.",
            (Iface::Side, Family::V6) => "2001:db8:1::",
        };
        format!("{prefix}{}", self.index + 10)
    }

    /// Returns the commands that make the tunnel, unless it fits. Any MTU fits, and so does any port
    /// if none is named.
    fn tunnel(&self, family: Family) -> String {
        let (Backend::Vxlan { vni, port, .. }, iface) = self.flanneld() else {
            return String::new();
        };
        let (name, local) = (tunnel_name(family, vni), self.address_on(iface, family));
        let (device, prepare) = match iface {
            Iface::Uplink => ("up0", String::new()),
            Iface::Side => {
                let length = if family == Family::V4 { 24 } else { 64 };
                let prepare = format!(
                    "ip link show side0 || ip link add side0 up type veth peer name nowhere
                     ip link set nowhere up; ip address replace {local}/{length} dev side0"
                );
                ("side0", prepare)
            }
        };
        let (fitting, port) = match port {
            0 => (String::new(), 8472),
            port => (format!("{port} "), port),
        };
        format!(
            "{prepare}
             if ! ip -d link show {name} | grep -q 'dev {device} .*dstport {fitting}'; then
               ip link del {name} || true
               ip link add {name} address {} type vxlan id {vni} local {local} dev {device} dstport {port} nolearning
             fi
             ip link set {name} up; ip address replace {} dev {name}",
            self.mac(),
            self.in_range(family, 0)
        )
    }

    fn entries_for(&self, peer: &Self, family: Family) -> String {
        let (range, gateway) = (peer.range(family), peer.in_range(family, 0));
        let address = peer.announced_address(family);
        let Backend::Vxlan { vni, .. } = self.flanneld().0 else {
            return format!("ip route replace {range} via {address}\n");
        };
        let (name, mac) = (tunnel_name(family, vni), peer.mac());
        format!(
            "ip neighbour replace {gateway} lladdr {mac} dev {name} nud permanent
             bridge fdb replace {mac} dev {name} dst {address} self permanent
             ip route replace {range} via {gateway} dev {name} onlink\n"
        )
    }

    fn subnet_file(&self, families: &[Family]) -> String {
        let mut text = String::new();
        for &family in families {
            let bridge = self.in_range(family, 1);
            text += &match family {
                Family::V4 => {
                    format!("FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET={bridge}/24\n")
                }
                Family::V6 => format!(
                    "FLANNEL_IPV6_NETWORK=fd00:10:244::/56\nFLANNEL_IPV6_SUBNET={bridge}/64\n"
                ),
            };
        }
        format!("{text}FLANNEL_MTU={}\nFLANNEL_IPMASQ=true\n", self.mtu())
    }
}

/// Returns the firewall rules that flanneld's `--ip-masq` adds.
fn masquerade(family: Family) -> &'static str {
    match family {
        Family::V4 => {
            "iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE"
        }
        Family::V6 => {
            "ip6tables -t nat -A POSTROUTING -s fd00:10:244::/56 ! -d fd00:10:244::/56 -j MASQUERADE"
        }
    }
}

fn tunnel_name(family: Family, vni: u32) -> String {
    match family {
        Family::V4 => format!("flannel.{vni}"),
        Family::V6 => format!("flannel-v6.{vni}"),
    }
}
