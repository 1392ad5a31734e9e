# shellcheck shell=bash
# What the scenarios ask of a node and its pods.
: "${work:?}"
# The node that is meant: the one in the test's own namespaces, unless `on` names another.
node=node

# on NODE COMMAND...
on() {
  local node=$1
  "${@:2}"
}

# inside PROGRAM...: runs it among the node's files and links.
inside() {
  if [[ $node == node ]]; then "$@"; else nsenter -t "${holders[$node]:?}" --mount --net --uts "$@"; fi
}

pod_range() {
  kubectl get node "$node" -o jsonpath='{.spec.podCIDR}'
}

# log_of CONTAINER, in flannel's pod.
log_of() {
  kubectl -n kube-flannel logs "$(pod flannel .metadata.name)" -c "$1"
}

# The trial's verdict, from the watcher's metrics.
verdict() {
  inside curl -fsS http://127.0.0.1:9740/metrics | sed -n 's/^cni_installer_trial{verdict="\(.*\)"} 1$/\1/p'
}

node_readiness() {
  kubectl get node "$node" -o jsonpath='{.status.conditions[?(@.type == "Ready")].status}'
}

ready_events() {
  kubectl get events -o name --field-selector "involvedObject.name=$node,reason=NodeReady"
}

annotation() {
  kubectl get node "$node" -o jsonpath="{.metadata.annotations.cni-installer/$1}"
}

# pod APP FILTER: the filter's output for the node's one pod of a DaemonSet. Fails on false and on null.
pod() {
  kubectl get pods -A -l "app=$1" --field-selector "spec.nodeName=$node" -o json | jq -er ".items | select(length == 1)[0] | $2"
}

# is_ready APP [UID]: whether the pod is Ready, and not the one with that uid.
is_ready() {
  pod "$1" "select(.metadata | .uid != \"${2-}\" and .deletionTimestamp == null)
    | .status.conditions | any(.type == \"Ready\" and .status == \"True\")"
}

# Differs once the pod or any container of it has been restarted.
incarnation() {
  pod "$1" '[.metadata.uid, .status.containerStatuses[].containerID] | join(" ")'
}

restarts() {
  pod "$1" '[.status | .initContainerStatuses[], .containerStatuses[] | .restartCount] | add'
}

# The path and port number of flanneld's readiness probe, and of its liveness probe.
flanneld_probes() {
  # shellcheck disable=SC2016 # The variable is jq's.
  pod flannel '.spec.containers[] | select(.name == "kube-flannel") | INDEX(.ports[]; .name) as $ports
    | [(.readinessProbe, .livenessProbe).httpGet | "\(.path) \($ports[.port].containerPort)"] | join(", ")'
}

# tolerated_effects APP: those that the pod tolerates whatever the taint's key, and for ever.
tolerated_effects() {
  pod "$1" '[.spec.tolerations[] | select(keys == ["effect", "operator"] and .operator == "Exists").effect] | sort | join(" ")'
}

# has_plugins VERSION: whether every plugin of that release is in the bin dir, byte for byte.
has_plugins() {
  local plugin bin=$work/$node/opt/cni/bin
  for plugin in "plugins/$1"/*; do
    cmp "$plugin" "$bin/${plugin##*/}" && [[ -x $bin/${plugin##*/} ]] || return
  done
}

# fingerprint PATH...: differs after any write, rename or chmod there.
fingerprint() {
  find "$@" -printf '%p %i %C@ %s\n' | sort
}

start_pod() {
  kubectl run "$1" --image localhost/stand-in-pause:test --overrides "{\"spec\": {\"nodeName\": \"$node\"}}" >/dev/null
}

address() {
  kubectl get pod "$1" -o jsonpath='{.status.podIP}'
}

answers_ping() {
  inside ping -c 1 -W 1 "$(address "$1")"
}

# a_pod_gets_a_network NAME [GLOB]
a_pod_gets_a_network() {
  local range
  range=$(pod_range)
  start_pod "$1"
  eventually "the pod $1 gets an address" prints '?*' address "$1"
  check "it is in ${2:-$range}" prints "${2:-${range%.*}.*}" address "$1"
  eventually "it answers a ping" answers_ping "$1"
}

delete_pods() {
  kubectl delete pod --timeout 120s "$@" >/dev/null
}

# put_config NAME: from stdin, by the rename within the conf dir that makes containerd reload.
put_config() {
  cat >/etc/cni/net.d/incoming
  mv /etc/cni/net.d/incoming "/etc/cni/net.d/$1"
}

# other_network TYPE: a valid config of a network that is not flannel's.
other_network() {
  jq -n --arg type "$1" \
    '{cniVersion: "0.3.1", name: "other", $type, bridge: "other0", isGateway: true,
      ipam: {type: "host-local", subnet: "10.99.0.0/24"}}'
}
