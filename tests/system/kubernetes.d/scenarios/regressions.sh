# shellcheck shell=bash
# Configs that give a pod an address, and take something else from it.
: "${work:?}" "${shipped:?}"

drop_the_default_route() {
  jq '.plugins[0].delegate.isDefaultGateway = false' "$shipped/flannel/cni-conf.json" >manifests/flannel/cni-conf.json
}

# The line of the condition, with single spaces.
described_condition() {
  kubectl describe node "${node:?}" | grep '^ *CNIProblem ' | tr -s ' '
}

# stops_as_a_regression GLOB
stops_as_a_regression() {
  stops_at_the_first_node "$1"
  eventually "kubectl describe node says why" on "$first" prints " CNIProblem True *$1*" described_condition
  eventually "so does kubectl describe pod" on "$first" prints "*Warning ChangeRefused *$1*" described_events
  eventually "the other nodes have no problem" on_all_but "$first" prints ' CNIProblem False *' described_condition
}

# The second comes as an attempt to mend the first would, and so goes to the same node.
an_mtu_of_9000_and_then_a_lost_default_route_stop_at_the_first_node() {
  local first good
  good=$(kubectl -n kube-flannel get controllerrevisions -o json | jq -e '[.items[].revision] | max')
  use_mtu 9000
  stops_as_a_regression '*MTU of 9000*carries only 1450'
  drop_the_default_route
  stops_as_a_regression '*default route'
  undo_recovers --to-revision "$good"
  eventually "the condition clears" on "$first" prints ' CNIProblem False *' described_condition
}

# has_applied CONFLIST UID: whether a pod other than that one has a ready watcher, and the node has that config.
has_applied() {
  pod flannel "select(.metadata.uid != \"$2\").status.containerStatuses | all(.state.running)" &&
    inside curl -fsS http://127.0.0.1:9740/readyz &&
    cmp "$1" "$work/$node/etc/cni/net.d/10-flannel.conflist"
}

# leads_to WHAT CONFLIST COMMAND...
leads_to() {
  local uid
  uid=$(pod flannel .metadata.uid)
  "${@:3}" >/dev/null
  eventually "$1" has_applied "$2" "$uid"
}

a_regression_can_be_allowed_and_an_undo_is_never_one() {
  local routeless=manifests/routeless.json
  drop_the_default_route
  cp manifests/flannel/cni-conf.json "$routeless"
  mix flannel allow-regressions
  leads_to "with allow-regressions, a config with no default route is published" "$routeless" apply mixed
  check "with a warning" prints '*default route*kind=regression*' log_of cni-install
  leads_to "it stays when the component is taken out" "$routeless" apply flannel

  cp "$shipped/flannel/cni-conf.json" manifests/flannel
  leads_to "a later config brings the route back" "$shipped/flannel/cni-conf.json" apply flannel
  leads_to "rollout undo is let through, although it takes the route away" "$routeless" \
    kubectl -n kube-flannel rollout undo daemonset/kube-flannel-ds
}
