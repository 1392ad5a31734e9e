# shellcheck shell=bash
# What the trial does to a rollout over several nodes.
: "${work:?}" "${old:?}" "${new:?}" "${shipped:?}"
refusal='*gave a trial pod no network*'
# Only a log has the plugin's own words.
logged_refusal='*gave a trial pod no network: ADD failed in entry 1 (flannel)*invalid argument*'

three_nodes_join() {
  join "${residents[@]:?}"
}

# The tag names the plugins that an image bundles. Both images hold the binary under test.
the_released_manifests_work_with_the_new_image() {
  local shipped=$work/released name
  use_image "$old"
  use_plugins flannel "$old"
  apply flannel
  rm -r manifests
  rolls_out "the released manifests roll out"
  check "the plugins are installed" on_each has_plugins "$old"
  check "with the warning not-tried, since these plugins need a loader that the image lacks" \
    on_each prints '*trial: not-tried: bridge is linked dynamically*' log_of cni-install
  check "which is the verdict in the metrics" on_each prints not-tried verdict

  for name in "${residents[@]}"; do on "$name" start_pod "resident-$name"; done
  for name in "${residents[@]}"; do
    eventually "every node's pod reaches the one on $name" on_each reaches "resident-$name"
  done
  check "through the tunnel" on node-1 prints '* dev flannel.1 *' inside ip route get "$(address resident-node-2)"
}

a_rolling_upgrade_passes_the_trial_and_loses_no_ping() {
  start_pings
  use_image "$new"
  use_plugins flannel "$new"
  apply flannel
  rolls_out "the upgrade rolls out"
  no_ping_was_lost
  check "the new plugins are installed" on_each has_plugins "$new"
  check "the trial passed in each init container" on_each prints '*trial: passed*' log_of cni-install
  check "each sidecar reports that" on_each prints passed verdict
  check "each node passed the gate" on_each passed_the_gate
  eventually "and counts the two others" on_each prints 2 peers reachable
  check "no container was restarted" on_each prints 0 restarts flannel
}

# use_mtu MTU
use_mtu() {
  jq ".plugins[0].delegate.mtu = $1" "$shipped/flannel/cni-conf.json" >manifests/flannel/cni-conf.json
}

# Differs after any change to a node's plugins or config.
cni_files() {
  fingerprint "$work/${node:?}"/{opt/cni/bin,etc/cni/net.d}
}

# refuses GLOB: whether the watcher is not ready for that reason, beside a flanneld that is.
refuses() {
  prints "*the settings are not applied$1*503" inside curl -sS -w '%{http_code}' http://127.0.0.1:9740/readyz &&
    inside curl -fsS http://127.0.0.1:8081/readyz
}

# Sets `first` to the one node that has the DaemonSet's latest template.
the_rollout_reaches_a_node() {
  eventually "the rollout reaches a node" flannel_daemonset \
    '.status.observedGeneration == .metadata.generation and .status.updatedNumberScheduled == 1'
  await "its pod is placed" prints 'node-?' updated_nodes
  first=$(updated_nodes)
}

# stops_at_the_first_node GLOB [STEP]: applies `flannel`, which is refused for that reason. Sets `first` to the node.
# The step gets the glob, and runs while the rollout is stopped.
stops_at_the_first_node() {
  local files name
  local -A pods
  files=$(on_each cni_files)
  for name in "${residents[@]}"; do pods[$name]=$(on "$name" incarnation flannel); done
  apply flannel
  the_rollout_reaches_a_node
  eventually "on $first flanneld starts, and the watcher refuses" on "$first" refuses "$1"
  on "$first" starts_pods refused
  (($# == 1)) || "$2" "$1"

  eventually "the rollout has used up its budget there" flannel_daemonset \
    '.status | .updatedNumberScheduled == 1 and .numberUnavailable == 1'
  for name in "${residents[@]}"; do
    [[ $name == "$first" ]] || equal "$name has its old pod" "${pods[$name]}" "$(on "$name" incarnation flannel)"
  done
  equal "no file changed on any node" "$files" "$(on_each cni_files)"
}

refuses_after_a_reboot() {
  reboot_node "$first"
  eventually "after a reboot too" on "$first" refuses "$1"
  on "$first" starts_pods rebooted
  eventually "its old pod is back on the network" on "$first" reaches "resident-$first"
}

# undo_recovers [KUBECTL-FLAG]...
# shellcheck disable=SC2120 # The caller with flags is in another file.
undo_recovers() {
  kubectl -n kube-flannel rollout undo daemonset/kube-flannel-ds "$@" >/dev/null
  rolls_out "rollout undo recovers"
  check "every watcher reports a config that passed" on_each prints passed verdict
  cp "$shipped/flannel/cni-conf.json" manifests/flannel
  use_plugins flannel "$new"
}

a_bad_conflist_stops_at_the_first_node_and_keeps_a_new_one_out() {
  local first
  use_mtu 70000
  stops_at_the_first_node "$refusal" refuses_after_a_reboot
  equal "its metrics have the verdict" failed "$(on "$first" verdict)"
  # The first request may go over the connection from before the reboot.
  eventually "its log has the plugin's words" on "$first" prints "$logged_refusal" log_of cni-watch

  join node-4
  eventually "the new node's init container refuses, and again when it is restarted" on node-4 prints "$logged_refusal" \
    pod flannel '.status.initContainerStatuses[0] | select(.restartCount > 0).lastState.terminated.message'
  check "it has no config" prints "" find node-4/etc/cni -type f
  equal "it is NotReady" False "$(on node-4 node_readiness)"
  check "and never was Ready" prints "" on node-4 ready_events
  equal "the other two nodes are still spared" "$first"$'\n'node-4 "$(updated_nodes)"

  undo_recovers
  eventually "the new node is Ready" on node-4 prints True node_readiness
  eventually "and only now has an event that says so" prints '?*' on node-4 ready_events
  check "its first install had no peers to lose" on node-4 prints '*no peer answered before*' log_of cni-watch
  on node-4 starts_pods newcomer
  leave node-4
  rolls_out "it leaves again"
}

broken_settings_stop_at_the_first_node() {
  local first
  echo 'plugins-version = "' >manifests/flannel/config.toml
  stops_at_the_first_node '*not valid TOML' refuses_after_a_reboot
  undo_recovers
}

has_mtu() {
  json_holds ".plugins[0].delegate.mtu == $1" <"$work/$node/etc/cni/net.d/10-flannel.conflist"
}

under_live_reload_every_node_refuses_a_bad_conflist() {
  local files running
  apply overlays/live-reload
  await "the controller sees the overlay" flannel_daemonset '.status.observedGeneration == .metadata.generation'
  # All at once, which is quicker than the rollout.
  delete_pods -n kube-flannel -l app=flannel
  rolls_out "the overlay rolls out"
  files=$(on_each cni_files)
  running=$(on_each incarnation flannel)

  use_mtu 70000
  apply overlays/live-reload
  eventually "every sidecar refuses the edit" on_each prints "$logged_refusal" log_of cni-watch
  eventually "and has the verdict in its metrics" on_each prints failed verdict
  check "each stays ready, so that no rollout could replace them all at once" \
    on_each inside curl -fsS http://127.0.0.1:9740/readyz
  equal "no file changed on any node" "$files" "$(on_each cni_files)"
  on node-1 starts_pods unharmed

  use_mtu 1400
  apply overlays/live-reload
  eventually "a good edit is published everywhere" on_each has_mtu 1400
  eventually "after a trial in the sidecar" on_each prints passed verdict
  equal "nothing was restarted" "$running" "$(on_each incarnation flannel)"
}
