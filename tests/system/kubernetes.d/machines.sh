# shellcheck shell=bash
# Nodes that join, reboot and leave. `node-N` has namespaces of its own, and its disk in $work/node-N.
: "${work:?}" "${here:?}" "${host_ip:?}"
# The process that holds each node's namespaces, while it is on.
declare -A holders=()
# The nodes of the cluster.
nodes=()

this_machine_joins() {
  make_cgroups node
  start_the_nodes_daemons node "$host_ip"
  admit node
}

# join NODE...
join() {
  local name
  for name; do
    echo "$(node_address "$name") $name" >>/etc/hosts
    power_on "$name"
  done
  for name; do admit "$name"; done
}

# leave NODE. Its disk stays, so it may join again.
leave() {
  power_off "$1"
  kubectl delete node "$1" >/dev/null
  kubectl delete pods -A --field-selector "spec.nodeName=$1" --force >/dev/null 2>&1
  mapfile -t nodes < <(printf '%s\n' "${nodes[@]}" | grep -Fxv "$1")
  publish_nodes
}

# rejoin NODE: it gets a new Node object, and so a new pod range. With no reboot, its links stay.
rejoin() {
  local object
  object=$(kubectl get node "$1" -o json | jq '{apiVersion, kind, metadata: .metadata | {name, labels}}')
  kubectl delete node "$1" >/dev/null
  kubectl create -f - <<<"$object" >/dev/null
  await "$1 gets a pod range" prints '?*' on "$1" pod_range
  await "$1 reports its address" prints '?*' kubectl get node "$1" -o jsonpath='{.status.addresses}'
  publish_nodes
  delete_pods -A --ignore-not-found --field-selector "spec.nodeName=$1"
}

# reboot_node NODE: a power cut, which takes its processes, links, mounts and /run.
reboot_node() {
  power_off "$1"
  power_on "$1"
}

node_address() {
  echo "${host_ip%.*}.$((${host_ip##*.} + ${1#node-}))"
}

power_on() {
  make_cgroups "$1"
  unshare --mount --net --pid --uts --ipc --fork --kill-child \
    bash "$here/boot.sh" "$1" "$(node_address "$1")" >>"logs/$1-boot.log" 2>&1 &
  holders[$1]=$!
  # From here on, `inside` enters the node and not the test's own namespaces.
  await "$1 boots" test "/proc/${holders[$1]}/root/etc/cni" -ef "$1/etc/cni"
}

power_off() {
  ip link delete "$1"
  kill -KILL "${holders[$1]}"
  wait "${holders[$1]}" 2>/dev/null || true
  unset "holders[$1]"
  await "the processes of $1 end" remove_cgroups "$1"
}

admit() {
  eventually "$1 registers, and gets a pod range" prints '?*' on "$1" pod_range
  nodes+=("$1")
  publish_nodes
}

# What the stand-in flanneld reads in place of the API.
publish_nodes() {
  kubectl get nodes -o json | jq -r '.items[] | select(.spec.podCIDR) | "\(.metadata.name) \(.spec.podCIDR)"' >leases/next
  mv leases/next leases/nodes
}
