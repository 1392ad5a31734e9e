# shellcheck shell=bash
# Changes of the settings: good, undone, broken and live.
: "${old:?}" "${new:?}"

flannel_daemonset() {
  kubectl -n kube-flannel get daemonset kube-flannel-ds -o json | jq -ecS "$1"
}

an_upgrade_rolls_out_and_is_undone() {
  local uid generation running
  generation=$(flannel_daemonset .metadata.generation)
  running=$(incarnation flannel)
  apply flannel
  equal "the same manifests start no rollout" "$generation" "$(flannel_daemonset .metadata.generation)"
  equal "and restart nothing" "$running" "$(incarnation flannel)"

  uid=$(pod flannel .metadata.uid)
  use_image "$new"
  use_plugins flannel "$new"
  apply flannel
  check "the upgrade rolls out" kubectl -n kube-flannel rollout status daemonset/kube-flannel-ds --timeout 120s
  check "in a new pod" is_ready flannel "$uid"
  check "the new plugins are installed" has_plugins "$new"
  check "the Node's annotation follows" kubectl wait nodes -l kubernetes.io/os=linux --timeout 120s \
    --for jsonpath='{.metadata.annotations.cni-installer/plugins-version}'="$new"
  equal "no container was restarted" 0 "$(restarts flannel)"
  check "a pod from before still answers" answers_ping first
  a_pod_gets_a_network upgraded

  uid=$(pod flannel .metadata.uid)
  kubectl -n kube-flannel rollout undo daemonset/kube-flannel-ds >/dev/null
  eventually "the undo rolls out" is_ready flannel "$uid"
  check "the old bytes are back" has_plugins "$old"
  eventually "the annotation follows again" prints "$old" annotation plugins-version
}

an_upgrade_can_be_tried_on_one_node() {
  local uid
  apply prepull
  eventually "the pre-pull DaemonSet runs the new image" is_ready cni-installer-prepull
  equal "it tolerates what flannel's chart does" "NoExecute NoSchedule" "$(tolerated_effects cni-installer-prepull)"
  remove_daemonset kube-system cni-installer-prepull

  uid=$(pod flannel .metadata.uid)
  apply overlays/on-delete
  eventually "the upgrade is pending" flannel_daemonset \
    '.status.observedGeneration == .metadata.generation and (.status.updatedNumberScheduled // 0) == 0'
  equal "and the pod stays" "$uid" "$(pod flannel '.metadata | select(.deletionTimestamp == null).uid')"
  delete_pods -n kube-flannel -l app=flannel --field-selector spec.nodeName=node
  eventually "until it is deleted" is_ready flannel "$uid"
  check "which installs the new plugins" has_plugins "$new"
}

# Whether a pod other than $1 runs flanneld, beside a watcher that refuses its settings.
runs_unready() {
  pod flannel "select(.metadata.uid != \"$1\") | .status.containerStatuses
    | all(.state.running) and map(select(.ready).name) == [\"kube-flannel\"]" &&
    prints '*the settings are not applied*503' curl -sS -w '%{http_code}' http://127.0.0.1:9740/readyz
}

broken_settings_survive_a_reboot() {
  local uid
  uid=$(pod flannel .metadata.uid)
  echo 'plugins-version = "' >manifests/flannel/config.toml
  apply flannel
  eventually "with broken settings flanneld starts, and the watcher is not ready" runs_unready "$uid"
  eventually "that uses up the rollout's budget of unavailable nodes" flannel_daemonset \
    '.status.updatedNumberScheduled == 1 and .status.numberUnavailable == .spec.updateStrategy.rollingUpdate.maxUnavailable'

  uid=$(pod flannel .metadata.uid)
  rm /run/flannel/subnet.env
  delete_pods -n kube-flannel -l app=flannel
  eventually "flanneld starts again after the subnet file is wiped" runs_unready "$uid"
  check "the last good plugins are kept" has_plugins "$new"
  a_pod_gets_a_network rebooted
  equal "no container was restarted" 0 "$(restarts flannel)"

  delete_pods upgraded rebooted
  remove_daemonset kube-flannel kube-flannel-ds
}

live_reload_upgrades_with_no_restart() {
  local running
  use_plugins flannel "$old"
  apply overlays/live-reload
  eventually "the overlay's pod is Ready" is_ready flannel
  check "with the old plugins" has_plugins "$old"
  running=$(incarnation flannel)
  # The pod of the step before this one had `--plugin=my-plugin=...`, and this one does not.
  check "a plugin whose flag was removed from the manifest is left in place" rm /opt/cni/bin/my-plugin

  use_plugins flannel "$new"
  use_mirror flannel
  apply overlays/live-reload
  eventually "a ConfigMap edit reaches the Node's annotation" prints "$new" annotation plugins-version
  check "the new plugins are installed" has_plugins "$new"
  check "the plugin whose flag was removed is no longer put back" test ! -e /opt/cni/bin/my-plugin
  check "the new ones were downloaded within the watcher's limits" grep -rqF "\"${mirror:?}/" /var/lib/cni-installer --include '*.json'
  equal "nothing was restarted" "$running" "$(incarnation flannel)"
  a_pod_gets_a_network reloaded
}

the_large_cluster_overlay_lifts_the_limits() {
  local uid
  uid=$(pod flannel .metadata.uid)
  apply overlays/large-cluster
  eventually "the overlay's pod is Ready" is_ready flannel "$uid"
  equal "only our containers have limits" "cni-install=50Mi cni-watch=50Mi" "$(pod flannel \
    '[.spec | .initContainers[], .containers[] | select(.resources.limits) | "\(.name)=\(.resources.limits.memory)"] | join(" ")')"
}
