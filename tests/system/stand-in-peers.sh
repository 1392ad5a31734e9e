# shellcheck shell=bash
# Stand-ins for other nodes, for measurements: network namespaces with the VXLAN tunnel that flanneld would make.
# The caller has private network and mount namespaces, a /run of its own, and the bridge `lan` with 192.0.2.10.

# Usage: peer_address N
peer_address() {
  echo "192.0.2.$((100 + $1))"
}

# Usage: tunnel_mac RANGE
tunnel_mac() {
  # shellcheck disable=SC2086 # The four numbers are four arguments.
  printf '02:f1:%02x:%02x:%02x:%02x' ${1//./ }
}

# Usage: start_peer N OWN-RANGE CALLERS-RANGE [CALLERS-MAC]. Each range is a /24, given by its first address.
start_peer() {
  local name=peer-$1 address callers_mac
  address=$(peer_address "$1")
  callers_mac=${4:-$(tunnel_mac "$3")}
  ip netns add "$name"
  ip link add "$name" up master lan type veth peer name eth0 netns "$name"
  ip -netns "$name" -batch - <<END
address add $address/24 dev eth0
link set eth0 up
link add flannel.1 address $(tunnel_mac "$2") up type vxlan id 1 dstport 8472 local $address dev eth0 nolearning
address add $2/32 dev flannel.1
link add cni0 up type bridge
address add ${2%.*}.1/24 dev cni0
neighbour add $3 lladdr $callers_mac dev flannel.1 nud permanent
route add $3/24 via $3 dev flannel.1 onlink
END
  bridge -netns "$name" fdb add "$callers_mac" dev flannel.1 dst 192.0.2.10 self permanent
  nsenter --net="/run/netns/$name" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
}
