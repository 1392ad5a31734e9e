# shellcheck shell=bash
# What the scenarios ask of several nodes. The pod `resident-NODE` runs on each of these, unless a suite has fewer.
: "${work:?}"
residents=(node-1 node-2 node-3)

# on_each COMMAND...: on every node, until it fails on one.
on_each() {
  local name
  for name in "${nodes[@]:?}"; do on "$name" "$@" || return; done
}

# on_all_but NODE COMMAND...
on_all_but() {
  local name
  for name in "${residents[@]}"; do [[ $name == "$1" ]] || on "$name" "${@:2}" || return; done
}

# The counts are those of the nodes that the test knows, since the controller's may lag behind a join.
is_rolled_out() {
  flannel_daemonset ".status.observedGeneration == .metadata.generation and
    ([.status | .desiredNumberScheduled, .updatedNumberScheduled, .numberAvailable] | unique == [${#nodes[@]}])"
}

# rolls_out WHAT. It gets the patience of one wait for each node.
rolls_out() {
  local patience=$((patience * ${#nodes[@]}))
  eventually "$1" is_rolled_out
}

# The nodes whose pod is of the DaemonSet's latest template.
updated_nodes() {
  local hash
  hash=$(kubectl -n kube-flannel get controllerrevisions -o json |
    jq -er '.items | max_by(.revision).metadata.labels["controller-revision-hash"]') || return
  kubectl -n kube-flannel get pods -l "controller-revision-hash=$hash" -o json | jq -r '.items[].spec.nodeName // empty' | sort
}

# pod_namespace POD: the path of the network namespace of a pod on this node.
pod_namespace() {
  local path ip
  ip=$(address "$1") && [[ -n $ip ]] || return
  for path in "/proc/${holders[${node:?}]:?}/root/run/netns"/*; do
    [[ $(nsenter --net="$path" ip -o address 2>/dev/null) == *" $ip/"* ]] && echo "$path" && return
  done
  return 1
}

# reaches POD: whether this node's resident does, with a packet that fills the tunnel's MTU of 1450.
reaches() {
  nsenter --net="$(pod_namespace "resident-$node")" ping -c 1 -W 1 -M 'do' -s 1422 "$(address "$1")"
}

default_route() {
  nsenter --net="$(pod_namespace "$1")" ip route show default
}

# starts_pods NAME: a new pod on this node, which the other nodes' pods reach.
starts_pods() {
  a_pod_gets_a_network "$1"
  eventually "pods on the other nodes reach it" on_all_but "$node" reaches "$1"
  check "it has a default route" prints 'default via *' default_route "$1"
  delete_pods "$1"
}

# Each resident pings the next, ten times a second.
start_pings() {
  local i from namespace target
  pingers=()
  for i in "${!residents[@]}"; do
    from=${residents[i]}
    namespace=$(on "$from" pod_namespace "resident-$from")
    target=$(address "resident-${residents[(i + 1) % ${#residents[@]}]}")
    nsenter --net="$namespace" ping -n -i 0.1 "$target" >"pings-$from" &
    pingers+=("$!")
    await "a first answer to $from" has_more_answers "$from" 0
  done
}

# answers NODE: the sequence numbers of the pings that came back.
answers() {
  sed -n 's/.* bytes from .*icmp_seq=\([0-9]*\) .*/\1/p' "pings-$1" | sort -nu
}

has_more_answers() {
  (($(answers "$1" | wc -l) > $2))
}

# A later answer shows that the pings lasted until now, so any loss is a gap in the numbers.
no_ping_was_lost() {
  local from count
  for from in "${residents[@]}"; do
    await "a last answer to $from" has_more_answers "$from" "$(answers "$from" | wc -l)"
  done
  kill "${pingers[@]}"
  wait "${pingers[@]}" || true
  for from in "${residents[@]}"; do
    count=$(answers "$from" | tail -n 1)
    equal "none of $count pings from $from was lost" "$(seq "$count")" "$(answers "$from")"
  done
}
