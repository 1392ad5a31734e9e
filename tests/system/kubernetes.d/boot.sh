# shellcheck shell=bash source-path=SCRIPTDIR
# The first process of a node's own namespaces, which machines.sh makes. Usage: boot.sh NAME ADDRESS
set -euo pipefail
: "${repo:?}" "${work:?}"
[[ $$ == 1 ]] || { echo "error: run tests/system/kubernetes, which makes the namespaces" >&2 && exit 1; }
here=$repo/tests/system/kubernetes.d
source "$here/../lib.sh"
source "$here/sandbox.sh"
node=$1

# Until /proc is mounted again, its process 1 is the test's, which has the bridge.
nsenter --net=/proc/1/ns/net ip link add "$node" up master lan type veth peer name eth0 netns "$$"
mount -t proc proc /proc
mount -t tmpfs tmpfs /run
mount_the_nodes_own "$node"

hostname "$node"
ip link set lo up
ip address add "$2/24" dev eth0
ip link set eth0 up
ip route add default via "$host_ip"
echo 1 >/proc/sys/net/ipv4/ip_forward

start_the_nodes_daemons "$node" "$2"
wait
