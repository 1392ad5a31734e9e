//! Harmless things that working nodes have, and that `doctor` might take for a fault. Each is a
//! name and a script.

/// k3s's network policy controller, which gives each pod a chain. `case.rs` starts the pods `api1`
/// to `api3` first, and a policy denies them everything (k3s-io/k3s#5611, #10010).
pub const POLICY: &str = "a network policy";

pub const KEPT_OFF_LAN: &str = "pods that are kept off the LAN";

#[rustfmt::skip]
pub const ALL: &[(&str, &str)] = &[
    (POLICY, r#"
        { echo '*filter'
          for chain in ROUTER-INPUT ROUTER-FORWARD NWPLCY-DEFAULT NWPLCY-7QK2DENY; do echo ":KUBE-$chain -"; done
          echo '-I INPUT -j KUBE-ROUTER-INPUT'; echo '-I FORWARD -j KUBE-ROUTER-FORWARD'
          echo '-A KUBE-NWPLCY-DEFAULT -j MARK --set-xmark 0x10000/0x10000'
          for last in 2 3 4 5 6; do
            pod=$pods.$last chain=KUBE-POD-FW-$last policy=KUBE-NWPLCY-DEFAULT
            [ $last -lt 4 ] || policy=KUBE-NWPLCY-7QK2DENY
            echo ":$chain -"
            echo "-A $chain -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
            echo "-A $chain -d $pod -m addrtype --src-type LOCAL -j ACCEPT"
            echo "-A $chain -s $pod -j $policy"; echo "-A $chain -d $pod -j $policy"
            echo "-A $chain -m mark ! --mark 0x10000/0x10000 -j REJECT"
            echo "-A $chain -j MARK --set-xmark 0x0/0x10000"
            echo "-A KUBE-ROUTER-INPUT -s $pod -j $chain"
            echo "-A KUBE-ROUTER-FORWARD -s $pod -j $chain"; echo "-A KUBE-ROUTER-FORWARD -d $pod -j $chain"
          done
          echo COMMIT; } | iptables-restore --noflush"#),
    // flannel-io/flannel#872
    ("Docker, and flanneld's own rules", "
        ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
        iptables -P FORWARD DROP; iptables -N DOCKER-USER; iptables -A DOCKER-USER -j RETURN
        iptables -A FORWARD -j DOCKER-USER; iptables -A FORWARD -i docker0 -j ACCEPT
        iptables -N FLANNEL-FWD; iptables -A FORWARD -j FLANNEL-FWD
        iptables -A FLANNEL-FWD -s $cluster -j ACCEPT; iptables -A FLANNEL-FWD -d $cluster -j ACCEPT"),
    ("kube-proxy", "
        iptables -N KUBE-FORWARD; iptables -A FORWARD -j KUBE-FORWARD
        iptables -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
        iptables -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
        iptables -A INPUT -m mark --mark 0x8000/0x8000 -j DROP
        iptables -A INPUT ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"),
    // k3s-io/k3s#24
    ("INPUT with just enough holes", "
        iptables -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        iptables -A INPUT -p udp -m multiport --dports 8285,8472 -j ACCEPT
        iptables -A INPUT -p tcp --dport 6443 -j ACCEPT; iptables -A INPUT -i lo -j ACCEPT
        iptables -A INPUT -i cni0 -s $cluster -j ACCEPT; iptables -P INPUT DROP"),
    // kubernetes/kubernetes#39658
    ("FORWARD is open by link", "
        iptables -A FORWARD -i cni+ -j ACCEPT; iptables -A FORWARD -o cni+ -j ACCEPT
        iptables -P FORWARD DROP"),
    ("FORWARD is open by mark", "
        iptables -t mangle -A PREROUTING -s $cluster -j MARK --set-xmark 0x40/0x40
        iptables -A FORWARD -m mark --mark 0x40/0x40 -j ACCEPT
        iptables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT
        iptables -A FORWARD -m state --state ESTABLISHED,RELATED -j ACCEPT; iptables -P FORWARD DROP"),
    ("nftables with a set and a map", "
        nft add table ip site; nft add set ip site pods '{ type ipv4_addr; flags interval; }'
        nft add element ip site pods { $cluster }
        nft add chain ip site through '{ type filter hook forward priority 10; policy drop; }'
        nft add rule ip site through ct state vmap '{ established : accept, related : accept, invalid : drop }'
        nft add rule ip site through ct status dnat accept
        nft add rule ip site through ip saddr @pods accept"),
    ("fail2ban, and a closed mail port", "
        iptables -N f2b-sshd; iptables -A f2b-sshd -s 198.51.100.77 -j REJECT
        iptables -I INPUT -p tcp --dport 22 -j f2b-sshd; iptables -I FORWARD -p tcp --dport 25 -j REJECT"),
    ("libvirt, in the other iptables", "
        ip link add virbr0 type bridge; ip address add 192.168.122.1/24 dev virbr0
        iptables-legacy -A FORWARD -o virbr0 -j REJECT; iptables-legacy -A FORWARD -i virbr0 -j REJECT"),
    ("ICMP errors are not let in", "iptables -I INPUT -p icmp --icmp-type time-exceeded -j DROP"),
    ("the node hides from traceroute", "iptables -I OUTPUT -p icmp --icmp-type time-exceeded -j DROP"),
    // flannel-io/flannel#1243
    ("the tunnel is not tracked", "
        iptables -t raw -A PREROUTING -p udp --dport 8472 -j NOTRACK
        iptables -t raw -A OUTPUT -p udp --dport 8472 -j NOTRACK"),
    ("the MSS is clamped", "
        iptables -t mangle -A FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu"),
    // projectcalico/calico#12920
    ("traffic between nodes is masqueraded", "iptables -t nat -A POSTROUTING -s $pods.0/24 -o flannel.1 -j MASQUERADE"),
    ("strict rp_filter", "sysctl -qw net.ipv4.conf.all.rp_filter=1"),
    // k3s-io/k3s#8372
    ("Tailscale", "
        ip tuntap add tailscale0 mode tun; ip link set tailscale0 up mtu 1280
        ip address add 100.64.0.19/32 dev tailscale0
        ip route add 100.64.0.0/10 dev tailscale0 table 52; ip rule add priority 5270 table 52"),
    // rancher/rke2-charts#732
    ("a black hole behind the peers' routes", "ip route add blackhole $cluster"),
    // k3s-io/k3s#1103
    ("an air gap", "ip route flush exact 0/0; ip -6 route flush exact ::/0"),
    // k3s-io/k3s#1144
    ("a default route to nowhere", "
        ip link add dummy0 up type bridge; ip address add 169.254.255.254/31 dev dummy0
        ip route add default via 169.254.255.255 metric 1000"),
    ("a virtual address", "ip address add 192.0.2.2$number/32 dev up0"),
    ("a former VNI's tunnel", "ip link add flannel.7 type vxlan id 7 dev up0 dstport 8472"),
    ("a jumbo uplink", "ip link set up0 mtu 9000"),
    ("a wider port", "ip link set $port mtu 9000"),
    ("a pod with a VPN", "$in_pod ip tuntap add tun0 mode tun; $in_pod ip link set tun0 up"),
    ("a few leaked leases", "for last in 200 201; do echo gone >/var/lib/cni/networks/net/$pods.$last; done"),
    ("podman's config", r#"
        echo '{"name": "podman", "cniVersion": "0.4.0", "plugins": [{"type": "bridge", "bridge": "cni-podman0",
          "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}' >/etc/cni/net.d/87-podman.conflist"#),
    (KEPT_OFF_LAN, "
        iptables -t mangle -A FORWARD -p tcp --dport 6443 -j ACCEPT
        iptables -t mangle -A FORWARD -s $cluster -d 192.0.2.0/24 -m conntrack --ctstate NEW -j DROP"),
    ("a closed metadata address", "iptables -I FORWARD -i cni0 -d 169.254.169.254 -j REJECT"),
];
