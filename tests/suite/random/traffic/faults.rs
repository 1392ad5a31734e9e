//! What goes wrong on real nodes. A comment names a public report of it, where one was at hand.
//!
//! None is sure to do harm: a new pod mends some, and an oddity hides others. The pings decide.
//! `case.rs` sets the variables of the scripts.

use self::Action::*;
use self::Needs::*;
use self::Site::*;

pub struct Fault {
    pub name: &'static str,
    pub site: Site,
    pub needs: Needs,
    pub action: Action,
}

/// Whose fault it is.
#[derive(Clone, Copy, PartialEq)]
pub enum Site {
    /// A peer could see it only by calling the node's pods, whose addresses it does not know: the
    /// node's forwarding, bridge, pods or files, or a filter on its pods' addresses.
    Node,
    /// It stops packets between the nodes themselves, so it is on the peers' paths too.
    Path,
    /// `Path` under VXLAN, whose packets pass INPUT. Else `Node`.
    Input,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    Vxlan,
    HostGw,
    DualStack,
    Services,
}

pub enum Action {
    OnNode(&'static str),
    OnSwitch(&'static str),
    Ufw,
    WrongIface,
    OtherPort,
    NewTunnelMac,
}

const fn fault(name: &'static str, site: Site, needs: Needs, action: Action) -> Fault {
    Fault {
        name,
        site,
        needs,
        action,
    }
}

#[rustfmt::skip]
pub const ALL: &[Fault] = &[
    // flannel-io/flannel#872
    fault("Docker's FORWARD policy", Node, Nothing, OnNode("iptables -P FORWARD DROP")),
    fault("a policy in the other iptables", Node, Nothing, OnNode("iptables-legacy -P FORWARD DROP")),
    fault("an IPv6 FORWARD policy", Node, DualStack, OnNode("ip6tables -P FORWARD DROP")),
    // k3s-io/k3s#977
    fault("Red Hat's stock rules", Input, Nothing, OnNode("
        iptables -A INPUT -m state --state RELATED,ESTABLISHED -j ACCEPT
        iptables -A INPUT -p icmp -j ACCEPT; iptables -A INPUT -i lo -j ACCEPT
        iptables -A INPUT -j REJECT --reject-with icmp-host-prohibited
        iptables -A FORWARD -j REJECT --reject-with icmp-host-prohibited")),
    // flannel-io/flannel#2116
    fault("INPUT drops the pods", Node, Nothing, OnNode("iptables -I INPUT -i cni0 -j DROP")),
    // flannel-io/flannel#731
    fault("FORWARD lets only answers in", Node, Nothing, OnNode("
        iptables -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        iptables -A FORWARD -i cni0 -j ACCEPT; iptables -A FORWARD -j DROP")),
    fault("nftables.conf drops forwarded packets", Node, Nothing, OnNode("
        nft add table inet host
        nft add chain inet host through '{ type filter hook forward priority 0; policy drop; }'")),
    fault("nftables.conf lets only ssh in", Input, Nothing, OnNode("
        nft add table inet host
        nft add chain inet host in '{ type filter hook input priority 0; policy drop; }'
        nft add rule inet host in ct state established,related accept
        nft add rule inet host in meta l4proto ipv6-icmp accept
        nft add rule inet host in tcp dport 22 accept")),
    fault("ufw", Input, Nothing, Ufw),
    fault("INPUT drops the tunnel", Path, Vxlan, OnNode("iptables -I INPUT -p udp --dport 8472 -j DROP")),
    fault("OUTPUT drops the tunnel", Path, Vxlan, OnNode("iptables -I OUTPUT -p udp --dport 8472 -j DROP")),
    fault("a ban of one peer", Path, Vxlan, OnNode("iptables -I INPUT -s $peer -j REJECT")),
    fault("ebtables drops on the bridge", Node, Nothing, OnNode("ebtables -A FORWARD -j DROP")),
    // flannel-io/flannel#1085
    fault("nat was flushed", Node, Nothing, OnNode("iptables -t nat -F")),
    fault("SNAT to a former address", Node, Nothing, OnNode("
        iptables -t nat -I POSTROUTING -s $pods.0/24 ! -d $cluster -j SNAT --to-source 192.0.2.99")),

    // The new pod switches it on again, so no path stays hit.
    fault("forwarding is off", Node, Nothing, OnNode("sysctl -qw net.ipv4.ip_forward=0")),
    fault("the bridge does not forward", Node, Nothing, OnNode("sysctl -qw net.ipv4.conf.cni0.forwarding=0")),
    fault("the uplink does not forward", Node, HostGw, OnNode("sysctl -qw net.ipv4.conf.up0.forwarding=0")),
    // Its losses come and go as neighbour entries expire. Beside another fault, as in seed 2005,
    // they can set in after the remedies, and then look like their harm.
    fault("the bridge answers no ARP", Node, Nothing, OnNode("
        sysctl -qw net.ipv4.conf.cni0.arp_ignore=8; $in_pod ip neighbour flush all")),
    // kubernetes/kubernetes#67183
    fault("the bridge lost its address", Node, Nothing, OnNode("ip -4 address flush dev cni0")),
    fault("the bridge has a former range", Node, Nothing, OnNode("
        ip -4 address flush dev cni0; ip address add 10.244.9.1/24 dev cni0")),
    fault("the bridge was deleted", Node, Nothing, OnNode("ip link del cni0")),
    fault("the bridge lost its route", Node, Nothing, OnNode("ip route del $pods.0/24")),
    // containers/podman#11123
    fault("a port left the bridge", Node, Nothing, OnNode("ip link set $port nomaster")),
    // containernetworking/cni#64
    fault("a port is down", Node, Nothing, OnNode("ip link set $port down")),
    // kubernetes/kubernetes#69925
    fault("a pod lost its address", Node, Nothing, OnNode("$in_pod ip -4 address flush dev eth0")),
    fault("a pod lost its default route", Node, Nothing, OnNode("$in_pod ip route del default")),
    fault("a pod from the days of jumbo frames", Node, Nothing, OnNode("
        ip link set $port mtu 8950; $in_pod ip link set eth0 mtu 8950")),
    fault("a pod with a lower MTU", Node, Nothing, OnNode("$in_pod ip link set eth0 mtu 1300")),
    // flannel-io/flannel#841
    fault("flanneld hands out a jumbo MTU", Node, Nothing, OnNode("
        sed -i 's/MTU=.*/MTU=8951/' /run/flannel/subnet.env")),

    fault("the subnet file is empty", Node, Nothing, OnNode(": >/run/flannel/subnet.env")),
    fault("Calico's config was left", Node, Nothing, OnNode(r#"
        echo '{"name": "k8s-pod-network", "cniVersion": "0.3.1", "plugins": [{"type": "calico"}]}' \
          >/etc/cni/net.d/10-calico.conflist"#)),
    fault("leaked leases fill the range", Node, Nothing, OnNode("
        cd /var/lib/cni/networks/net
        for last in $(seq 2 254); do [ -e $pods.$last ] || echo gone$last >$pods.$last; done")),

    // k3s-io/k3s#7772
    fault("a VPN's table has the node's pods", Node, Nothing, OnNode("
        ip tuntap add vpn0 mode tun; ip link set vpn0 up
        ip route add $pods.0/24 dev vpn0 table 53; ip rule add priority 5271 table 53")),
    fault("a VPN's table has the cluster", Path, Nothing, OnNode("
        ip tuntap add vpn1 mode tun; ip link set vpn1 up
        ip route add $cluster dev vpn1 table 54; ip rule add priority 5272 table 54")),
    fault("Calico left a black hole in the node's range", Node, Nothing, OnNode("ip route add blackhole $pods.0/26")),
    fault("Calico left a black hole in a peer's range", Node, Nothing, OnNode("ip route add blackhole $peers_pods.0/26")),
    fault("a LAN inside a peer's range", Node, Nothing, OnNode("ip address add $peers_pods.100/25 dev up0")),
    fault("the default route is lost", Node, Nothing, OnNode("ip route flush exact 0/0")),
    fault("a peer's route is lost", Path, Nothing, OnNode("ip route del $peers_pods.0/24")),

    fault("the tunnel is down", Path, Vxlan, OnNode("ip link set flannel.1 down")),
    fault("the tunnel was down", Path, Vxlan, OnNode("ip link set flannel.1 down; ip link set flannel.1 up")),
    // tailscale/tailscale#297
    fault("the tunnel went with its carrier", Path, Vxlan, OnNode("ip link del flannel.1")),
    // flannel-io/flannel#844
    fault("the tunnel lost its address", Path, Vxlan, OnNode("ip -4 address flush dev flannel.1")),
    fault("a neighbour entry is lost", Path, Vxlan, OnNode("ip neighbour del $peers_pods.0 dev flannel.1")),
    // flannel-io/flannel#1788
    fault("a peer's former hardware address", Path, Vxlan, OnNode("
        bridge fdb replace 02:00:00:00:66:66 dev flannel.1 dst $peer self permanent
        ip neighbour replace $peers_pods.0 lladdr 02:00:00:00:66:66 dev flannel.1 nud permanent")),
    fault("a peer's former node address", Path, Vxlan, OnNode("
        bridge fdb replace $peers_mac dev flannel.1 dst 192.0.2.98 self permanent")),
    // flannel-io/flannel#1155, #1330, #1795
    fault("udev changed the tunnel's hardware address", Path, Vxlan, NewTunnelMac),
    // flannel-io/flannel#871
    fault("flanneld has the wrong --iface", Path, Vxlan, WrongIface),
    // kubernetes/kubernetes#121530
    fault("flanneld has another port", Path, Vxlan, OtherPort),

    // flannel-io/flannel#871, #2388
    fault("a security group drops UDP", Path, Vxlan, OnSwitch("
        ebtables -A FORWARD -o $port -p IPv4 --ip-protocol udp -j DROP")),
    fault("a cloud checks source addresses", Node, HostGw, OnSwitch("
        ebtables -A FORWARD -i $port -p IPv4 --ip-source $cluster -j DROP")),
    fault("two nodes cannot talk", Path, Nothing, OnSwitch("ebtables -A FORWARD -i $port -o $peers_port -j DROP")),
    // flannel-io/flannel#1011
    fault("a narrow switch port", Path, Nothing, OnSwitch("ip link set $port mtu 1400")),
    fault("the uplink was narrowed", Path, Nothing, OnNode("ip link set up0 mtu 1400")),
    fault("a DHCP client routes a peer into the tunnel", Path, Vxlan, OnNode("ip route add $peer dev flannel.1")),

    fault("the leases were lost", Node, Nothing, OnNode("rm -r /var/lib/cni/networks")),
    fault("kube-proxy's rules are gone", Node, Services, OnNode("
        nft delete table ip kube-proxy || iptables -t nat -F KUBE-SERVICES")),
    fault("hairpin mode is off", Node, Services, OnNode("bridge link set dev $port hairpin off")),
    fault("FORWARD drops DNS", Node, Services, OnNode("iptables -I FORWARD -p udp --dport 53 -j DROP")),
    fault("the API's port is closed", Node, Services, OnNode("
        for chain in INPUT FORWARD; do iptables -I $chain -p tcp --dport 6443 -j REJECT; done")),
    fault("DNS is not tracked", Node, Services, OnNode("
        iptables -t raw -A PREROUTING -i cni0 -p udp --dport 53 -j NOTRACK")),
    fault("a stale rule has the host port", Node, Services, OnNode("
        iptables -t nat -I CNI-HOSTPORT-DNAT -p tcp --dport 8080 -j DNAT --to $pods.99:80")),
    fault("portmap's rules were flushed", Node, Services, OnNode("iptables -t nat -F CNI-HOSTPORT-DNAT")),
    fault("nothing new is forwarded in", Node, Services, OnNode("
        iptables -I FORWARD -i up0 ! -s $cluster -m conntrack --ctstate NEW -j DROP")),
];
