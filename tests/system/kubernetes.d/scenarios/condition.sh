# shellcheck shell=bash
# How the fleet hears of a fault that is in no file.
: "${repo:?}" "${new:?}"

condition() {
  kubectl get node "${node:?}" -o json |
    jq -r '.status.conditions[] | select(.type == "CNIProblem") | "\(.status) \(.reason): \(.message)"'
}

# documented PAGE START: runs the command of the docs that starts so, for this node.
documented() {
  local command
  command=$(grep -m 1 "^$2" "$repo/docs/$1") || return
  command=${command/NODE/$node}
  bash -c "${command/IMAGE/localhost/cni-installer:$new}" </dev/null
}

a_node_that_rejoins_with_a_new_range_shows_the_condition() {
  local range debugger remedy
  eventually "no node has a problem" on_each prints 'False NoProblemFound*' condition
  range=$(on node-3 pod_range)
  rejoin node-3
  check "node-3 has a new pod range" test "$(on node-3 pod_range)" != "$range"
  eventually "its condition names the bridge" on node-3 prints 'True BridgeClash: *cni0*' condition
  rolls_out "its watcher is ready all the same"
  eventually "the other nodes have no problem" on_all_but node-3 prints 'False *' condition

  # It ends with doctor's status. What it shows depends on when it attaches, so the pod's log is read.
  on node-3 documented troubleshooting.md 'kubectl debug' >logs/debug.log 2>&1 || true
  debugger=$(kubectl get pods -o name | grep node-debugger) || fail "kubectl debug made no pod" "$(<logs/debug.log)"
  eventually "the documented kubectl debug names cni0" \
    prints '*\[bridge-clash\] the bridge cni0*' kubectl logs "$debugger"
  remedy=$(kubectl logs "$debugger" | tr -d '\r' | sed -n '/\[bridge-clash\]/{n;p}')
  kubectl delete "$debugger" >/dev/null
  check "its remedy runs" on node-3 inside sh -ec "$remedy"

  on node-3 a_pod_gets_a_network resident-node-3
  eventually "every node's pod reaches it" on_each reaches resident-node-3
  eventually "the condition clears" on node-3 prints 'False NoProblemFound*' condition
  check "the documented command removes the condition" on node-3 documented watch.md 'kubectl patch node'
  check "and it is gone" on node-3 prints "" condition
}
