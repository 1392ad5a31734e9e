# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # It shares its variables with scripts/benchmark.
# The part `doctor` of scripts/benchmark: a node with 250 pods, 5,000 Services and 5,000 peers, of which ten are there.
# The real kube-proxy writes the rules, in each of its modes.
# Pods and peers are stand-ins: network namespaces with what the plugins and flanneld would leave.

# It has namespaces of its own, so that no other part meets its links.
doctor() { unshare --net --mount "$repo/scripts/benchmark" --inside "$(mktemp -d -p "$work")" doctor_on_a_full_node; }

doctor_on_a_full_node() {
  archive=doctor
  mount -t tmpfs tmpfs /run
  doctor_links
  doctor_peers
  doctor_pods
  doctor_root
  doctor_servers

  local mode
  for mode in iptables nftables; do
    doctor_services "$mode"
    time_doctor "healthy-$mode" 0 "the cluster's DNS\"\$"
    row "doctor, healthy, with 250 pods, 5,000 peers and 5,000 Services ($mode)" \
      "$(against "$(median "doctor-healthy-$mode.ms" 1)" 2000 ms)"
    command time -f %M -o peak "$binary" doctor --root node --config /dev/null >/dev/null
    row "its peak memory, or that of a program that it runs" "$(against "$(($(<peak) / 1024))" 50 MiB)"

    # The gateway still answers the node, so that the pods wait for it too.
    iptables -I INPUT -p udp --dport 8472 -j DROP
    iptables -t raw -A PREROUTING -i cni0 -j DROP
    time_doctor "silent-$mode" 3 pod-unreachable
    row "doctor there, with every probe silent" "$(against "$(median "doctor-silent-$mode.ms" 1)" 10000 ms)"
    iptables -D INPUT 1 && iptables -t raw -F
  done
  jobs -rp | xargs -r kill
}

# Usage: time_doctor SERIES EXIT-STATUS TEXT
time_doctor() {
  for ((round = 0; round < rounds; round++)); do
    timed "$1" doctor_exits "$2"
    grep -q "$3" output || { cat output >&2 && exit 1; }
    # A peer's kernel answers about once a second for long.
    sleep 1
  done
}

doctor_exits() {
  local status=0
  "$binary" doctor --root node --config /dev/null --output json || status=$?
  ((status == $1))
}

doctor_links() {
  sysctl -qw net.ipv4.ip_forward=1
  ip netns add gateway
  ip -batch - <<END
link add lan address 02:00:00:00:00:10 up type bridge
address add 192.0.2.10/24 dev lan
link add gateway up master lan type veth peer name eth0 netns gateway
route add default via 192.0.2.1
link add flannel.1 address 02:f2:00:00:00:00 up type vxlan id 1 dstport 8472 dev lan nolearning
address add 10.128.0.0/32 dev flannel.1
link add cni0 address 02:00:00:00:00:11 mtu 1450 up type bridge
address add 10.128.0.1/24 dev cni0
END
  ip -netns gateway -batch - <<<$'address add 192.0.2.1/24 dev eth0\nlink set eth0 up'
  iptables -t nat -A POSTROUTING -s 10.128.0.0/9 ! -d 10.128.0.0/9 -j MASQUERADE
}

doctor_peers() {
  local number range address mac
  for ((number = 1; number <= 5000; number++)); do
    range=10.$((128 + number / 256)).$((number % 256)).0 address=198.18.$((number / 256)).$((number % 256))
    printf -v mac '02:f2:00:00:%02x:%02x' $((number / 256)) $((number % 256))
    if ((number <= 10)); then
      address=192.0.2.$((100 + number))
      ip netns add "peer$number"
      ip link add "peer$number" up master lan type veth peer name eth0 netns "peer$number"
      ip -netns "peer$number" -batch - <<END
address add $address/24 dev eth0
link set eth0 up
route add default via 192.0.2.1
link add flannel.1 address $mac up type vxlan id 1 dstport 8472 dev eth0 remote 192.0.2.10 nolearning
address add $range/32 dev flannel.1
neighbour add 10.128.0.0 lladdr 02:f2:00:00:00:00 dev flannel.1 nud permanent
route add 10.128.0.0/24 via 10.128.0.0 dev flannel.1 onlink
END
      nsenter --net="/run/netns/peer$number" sysctl -qw net.ipv4.ip_forward=1
    fi
    echo "neighbour add $range lladdr $mac dev flannel.1 nud permanent" >>ip.batch
    echo "route add $range/24 via $range dev flannel.1 onlink" >>ip.batch
    echo "fdb add $mac dev flannel.1 dst $address self permanent" >>bridge.batch
  done
  ip -batch ip.batch && bridge -batch bridge.batch
}

doctor_pods() {
  local number address
  mkdir -p node/var/lib/cni/results
  for ((number = 2; number < 252; number++)); do
    address=10.128.0.$number/24
    ip netns add "pod$number"
    # Without IPv6, whose greetings from 250 new links would flood the bridge.
    nsenter --net="/run/netns/pod$number" sysctl -qw net.ipv6.conf.default.disable_ipv6=1
    ip link add "veth$number" mtu 1450 up master cni0 type veth peer name eth0 mtu 1450 netns "pod$number"
    ip -netns "pod$number" -batch - <<<"address add $address dev eth0"$'\nlink set eth0 up\nroute add default via 10.128.0.1'
    printf '{"kind": "cniCacheV1", "networkName": "cbr0", "netns": "%s", "result": {"ips": [{"address": "%s"}]}}' \
      "/run/netns/pod$number" "$address" >"node/var/lib/cni/results/cbr0-$number-eth0"
  done
}

# The API is a web server on the gateway. The DNS runs in the last pod.
doctor_servers() {
  nsenter --net=/run/netns/gateway busybox httpd -f -p 6443 &
  nsenter --net=/run/netns/pod251 dnsmasq -k -u root --conf-file=/dev/null --pid-file= --no-resolv --no-hosts \
    --log-facility=/dev/null --host-record=kubernetes.default.svc.cluster.local,10.96.0.1 &
  install -D <(printf 'clusterDNS: [10.96.0.10]\nclusterDomain: cluster.local\n') node/var/lib/kubelet/config.yaml
  for port in $(seq 2 251); do bridge link set dev "veth$port" hairpin on; done

  # The mirror stands in for the API server, and lists what kube-proxy asks for.
  mkdir -p www/api/v1 www/apis/{discovery,networking}.k8s.io/v1
  jq -n -f "$repo/scripts/benchmark-services.jq" >lists.json
  for list in $(jq -r 'keys[]' lists.json); do jq -c --arg list "$list" '.[$list]' lists.json >"www/$list"; done
}

# Usage: doctor_services MODE
doctor_services() {
  local proxy=(env PATH="$PATH:$lab/firewalls/usr/sbin" "$lab/conda/bin/kube-proxy")
  "${proxy[@]}" -v 2 --master http://127.0.0.1:8080 --hostname-override node --proxy-mode "$1" --cluster-cidr 10.128.0.0/9 \
    --kube-api-content-type application/json --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
    --conntrack-tcp-timeout-close-wait=0 2>proxy.log &
  until grep -q 'SyncProxyRules complete.*IPv4' proxy.log; do kill -0 $! && sleep 0.2; done
  kill $!
}

# The node's files, with this machine's tools in them.
doctor_root() {
  mkdir -p node/{proc,run,usr,etc/alternatives,etc/cni/net.d,opt/cni/bin}
  cp "$lab"/conda/lib/cni/{bridge,host-local,loopback} "$lab/flannel" node/opt/cni/bin
  echo '{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [{"type": "flannel", "delegate": {"isDefaultGateway": true}}]}' \
    >node/etc/cni/net.d/10-flannel.conflist
  install -D <(printf 'FLANNEL_%s\n' NETWORK=10.128.0.0/9 SUBNET=10.128.0.1/24 MTU=1450 IPMASQ=true) /run/flannel/subnet.env
  ln -s usr/{bin,sbin,lib,lib64} node
  mount -t proc proc node/proc
  mount --rbind /run node/run
  mount -o bind,ro /usr node/usr
  mount -o bind,ro /etc/alternatives node/etc/alternatives
}
