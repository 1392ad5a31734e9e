# shellcheck shell=bash
# What the gate does to a rollout.
: "${shipped:?}"
hold='the rollout is held: peers that answered before this pod started are silent'

# peers STATE: how many the watcher's metrics count.
peers() {
  metric "cni_installer_peers{state=\"$1\"}"
}

is_held() {
  prints "*$hold: *503" inside curl -sS -w '%{http_code}' http://127.0.0.1:9740/readyz
}

# Whether the pod is Ready because its peers answered, and was never held.
passed_the_gate() {
  is_ready flannel && prints '*probation is closed: the peers answer*' log_of cni-watch && ! prints "*$hold*" log_of cni-watch
}

tunnel_port() {
  inside ip -json -details link show flannel.1 | jq -e '.[0].linkinfo.info_data.port'
}

# use_net_conf FILTER
use_net_conf() {
  jq "$1" "$shipped/flannel/net-conf.json" >manifests/flannel/net-conf.json
}

# The Events that `kubectl describe pod` shows for flannel's pod.
described_events() {
  kubectl -n kube-flannel describe pod "$(pod flannel .metadata.name)" | sed -n '/^Events:/,$p' | tr -s ' '
}

a_changed_port_stops_at_the_first_node() {
  local first spared pods uid
  use_net_conf '.Backend.Port = 4789'
  pods=$(on_each incarnation flannel)
  apply flannel
  the_rollout_reaches_a_node
  mapfile -t spared < <(printf '%s\n' "${residents[@]:?}" | grep -Fxv "${first:?}")
  eventually "$first is held" on "$first" is_held
  equal "its tunnel has the new port" 4789 "$(on "$first" tunnel_port)"
  eventually "kubectl describe node names the silent peers" on "$first" \
    prints " CNIProblem True * PeerUnreachable $hold: *$(node_address "${spared[0]}")*" described_condition
  eventually "so does kubectl describe pod" on "$first" prints "*Warning RolloutHeld * cni-installer $hold: *" described_events

  uid=$(on "$first" pod flannel .metadata.uid)
  delete_pods -n kube-flannel -l app=flannel --field-selector "spec.nodeName=$first"
  await "its pod is replaced" on "$first" pod flannel "select(.metadata.uid != \"$uid\").status.containerStatuses | all(.state.running)"
  eventually "deleting the held pod gains nothing" on "$first" is_held

  eventually "the rollout has used up its budget there" flannel_daemonset \
    '.status | .updatedNumberScheduled == 1 and .numberUnavailable == 1'
  equal "the other two nodes have their old pods" 2 "$(on_each incarnation flannel | grep -cFx "$pods")"
  check "which are Ready" on_all_but "$first" is_ready flannel
  check "and their pods reach each other" on "${spared[0]}" reaches "resident-${spared[1]}"

  undo_recovers
  cp "$shipped/flannel/net-conf.json" manifests/flannel
  check "$first knew the undo" on "$first" prints '*goes back to a revision that has passed*' log_of cni-install
  equal "its tunnel has the old port" 8472 "$(on "$first" tunnel_port)"
  eventually "every node's pod reaches the one there" on_each reaches "resident-$first"
}

an_mtu_of_9000_for_flanneld_stops_at_the_first_node() {
  local first
  use_net_conf '.Backend.MTU = 9000'
  apply flannel
  the_rollout_reaches_a_node
  eventually "kubectl describe node on $first names the new error" on "$first" \
    prints ' CNIProblem True * MtuTooLarge the rollout is held: *undo the rollout' described_condition
  eventually "the rollout has used up its budget there" flannel_daemonset \
    '.status | .updatedNumberScheduled == 1 and .numberUnavailable == 1'
  undo_recovers
  cp "$shipped/flannel/net-conf.json" manifests/flannel
}

# allow_unavailable COUNT
allow_unavailable() {
  kubectl -n kube-flannel patch daemonset kube-flannel-ds >/dev/null \
    -p "{\"spec\": {\"updateStrategy\": {\"rollingUpdate\": {\"maxUnavailable\": $1}}}}"
}

a_node_that_is_off_holds_no_other() {
  power_off node-3
  allow_unavailable 2
  kubectl -n kube-flannel rollout restart daemonset/kube-flannel-ds >/dev/null
  await "the controller sees the restart" flannel_daemonset '.status.observedGeneration == .metadata.generation'
  eventually "both running nodes are updated" prints $'node-1\nnode-2*' updated_nodes
  eventually "and pass the gate" on_all_but node-3 passed_the_gate

  power_on node-3
  allow_unavailable 1
  rolls_out "the third follows once it is back"
  eventually "every node's pod reaches the one there" on_each reaches resident-node-3
}
