# shellcheck shell=bash
# The clean-up and standalone DaemonSets, and the patch.
: "${here:?}" "${old:?}" "${new:?}"

the_cleanup_waits_for_pods_and_uninstalls() {
  local left
  echo "another installer's" >/opt/cni/bin/foreign
  chown 1001:1001 /opt/cni/bin
  apply cleanup
  eventually "it refuses while a pod is attached" prints '*are attached*' \
    pod cni-installer-cleanup '.status.initContainerStatuses[0] | (.state, .lastState).terminated.message // empty'
  check "and removes nothing" has_plugins "$new"
  equal "it tolerates what flannel's chart does" "NoExecute NoSchedule" "$(tolerated_effects cni-installer-cleanup)"

  delete_pods first
  eventually "it finishes once the pod is gone" is_ready cni-installer-cleanup
  left=$(find /opt/cni/bin /etc/cni/net.d -mindepth 1 | sort)
  equal "only other installers' files are left" $'/opt/cni/bin/foreign\n/opt/cni/bin/tuning' "$left"
  equal "the one that we had replaced is back as it was" "1001:1001 700 another installer's" \
    "$(stat -c '%u:%g %a' /opt/cni/bin/tuning) $(cat /opt/cni/bin/tuning)"
  remove_daemonset kube-system cni-installer-cleanup
  find /var/lib/cni-installer -mindepth 1 -delete
}

the_standalone_guards_beside_stock_flannel() {
  local flannels=(/opt/cni/bin/flannel /etc/cni/net.d) before
  kubectl create -f "$here/stand-ins/stock-flannel.yaml" >/dev/null
  eventually "stock flannel's pod is Ready" is_ready flannel
  before=$(fingerprint "${flannels[@]}")

  use_image "$old"
  use_plugins standalone "$old"
  kubectl annotate node node cni-installer/plugins-version- >/dev/null
  apply standalone
  eventually "the standalone pod is Ready" is_ready cni-installer
  check "the reference plugins are installed" has_plugins "$old"
  equal "it is Guaranteed" Guaranteed "$(pod cni-installer .status.qosClass)"
  equal "it tolerates what flannel's chart does" "NoExecute NoSchedule" "$(tolerated_effects cni-installer)"
  eventually "its own role may annotate the Node" prints "$old" annotation plugins-version
  equal "flannel's files are untouched" "$before" "$(fingerprint "${flannels[@]}")"

  # As a new release of flannel's copy containers would. The repair of `bridge` shows that the watcher has looked since.
  echo >>/opt/cni/bin/flannel
  jq '.plugins[0].delegate.hairpinMode = false' /etc/cni/net.d/10-flannel.conflist >changed.conflist
  put_config 10-flannel.conflist <changed.conflist
  before=$(fingerprint "${flannels[@]}")
  rm /opt/cni/bin/bridge
  eventually "a deleted plugin comes back" has_plugins "$old"
  a_pod_gets_a_network beside-stock
  equal "changes to flannel's files are not fought" "$before" "$(fingerprint "${flannels[@]}")"
  remove_daemonset cni-installer cni-installer
}

# The commands are those of docs/kubernetes.md.
the_patch_takes_over_stock_flannel() {
  local kept='.spec | [.selector, (.template.spec.containers[] | select(.name == "kube-flannel"))]' before uid
  before=$(flannel_daemonset "$kept")
  uid=$(pod flannel .metadata.uid)
  use_plugins patch "$old"
  kubectl -n kube-flannel get daemonset kube-flannel-ds -o yaml >manifests/patch/daemonset.yaml
  kubectl -n kube-flannel get configmap kube-flannel-cfg -o jsonpath='{.data.cni-conf\.json}' >manifests/patch/cni-conf.json
  kubectl apply -k manifests/patch -l app.kubernetes.io/name=cni-installer >/dev/null
  kubectl replace -k manifests/patch --save-config >/dev/null

  eventually "the patched pod is Ready" is_ready flannel "$uid"
  equal "our containers replace the two that copy" "cni-install cni-watch kube-flannel" \
    "$(pod flannel '[.spec | .initContainers[], .containers[] | .name] | sort | join(" ")')"
  equal "the selector and flanneld's container are kept" "$before" "$(flannel_daemonset "$kept")"
  equal "so is the cluster's own network config" "$(jq -S . manifests/patch/cni-conf.json)" \
    "$(jq -S . /etc/cni/net.d/10-flannel.conflist)"
  check "a pod from before still answers" answers_ping beside-stock
  rm /opt/cni/bin/flannel
  eventually "the flannel plugin is now guarded" cmp "${flannel_plugin:?}" /opt/cni/bin/flannel
  a_pod_gets_a_network patched

  before=$(flannel_daemonset .metadata.generation)
  apply patch
  equal "a later apply starts no rollout" "$before" "$(flannel_daemonset .metadata.generation)"

  uid=$(pod flannel .metadata.uid)
  kubectl -n kube-flannel rollout undo daemonset/kube-flannel-ds >/dev/null
  eventually "the patch can be undone" is_ready flannel "$uid"
  equal "to the stock pod" "install-cni-plugin install-cni" "$(pod flannel '[.spec.initContainers[].name] | join(" ")')"
  remove_daemonset kube-flannel kube-flannel-ds
}
