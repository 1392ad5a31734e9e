# shellcheck shell=bash
# The clean-up and standalone DaemonSets, the patch, and the example.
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
}

leftovers() {
  ip -o link | grep -oE ' (cni0|flannel\.1)\b' | tr -d ' '
  # `other` is a network that an earlier scenario put there.
  find /run/flannel /var/lib/cni/{networks,flannel} /var/lib/cni-installer -mindepth 1 -maxdepth 1 ! -name other 2>/dev/null || true
}

the_documented_commands_clear_what_is_left() {
  local commands name
  for name in cni0 flannel.1 /run/flannel/subnet.env /var/lib/cni/networks/cbr0 /var/lib/cni-installer/record.json; do
    check "$name is left" grep -Fx "$name" <(leftovers)
  done
  commands=$(sed -n '/^ip link delete cni0/,/^```/p' "${repo:?}/docs/removal.md" | sed '$d')
  check "the commands run" sh -ec "$commands"
  check "and leave nothing" prints "" leftovers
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

# The copy stands in for Calico's, and says that it is a vulnerable release.
plugins_only_accepts_another_installers_copy() {
  local theirs
  use_plugins plugins-only "$old"
  apply plugins-only
  eventually "the plugins-only pod is Ready" is_ready cni-installer
  { cat /opt/cni/bin/portmap && printf 'BuildVersion=v1.6.2 '; } >/opt/cni/bin/.portmap
  chmod 755 /opt/cni/bin/.portmap
  theirs=$(sha256sum </opt/cni/bin/.portmap)
  mv /opt/cni/bin/{.,}portmap
  rm /opt/cni/bin/bridge
  eventually "a deleted plugin comes back" test -x /opt/cni/bin/bridge
  equal "the other copy stays" "$theirs" "$(sha256sum </opt/cni/bin/portmap)"
  a_pod_gets_a_network beside-another
  equal "the sidecar lists it as vulnerable" "false CVE-2025-67499" \
    "$(kubectl -n cni-installer exec daemonset/cni-installer -c cni-watch -- cni-installer status -o json --config /dev/null |
      jq -r '.plugins[] | select(.path | endswith("/portmap")) | "\(.managed) \(.advisories[0])"')"
  rm /opt/cni/bin/portmap
  eventually "ours is back once theirs has gone" has_plugins "$old"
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
  equal "our containers replace the two that copy" "cni-install cni-watch kube-flannel" "$(container_names)"
  check "flannel's account may now create Events" \
    kubectl -n kube-flannel auth can-i create events --as system:serviceaccount:kube-flannel:flannel
  equal "no CPU limit holds the install back" '{"memory":"50Mi"}' "$(pod flannel '.spec.initContainers[0].resources.limits | tojson')"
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
}

container_names() {
  pod flannel '[.spec | .initContainers[], .containers[] | .name] | sort | join(" ")'
}

flanneld_image() {
  pod flannel '.spec.containers[] | select(.name == "kube-flannel").image'
}

# Both ways of docs/manifests.md.
flanneld_is_upgraded_after_the_patch() {
  local uid network files
  files=$(fingerprint /opt/cni/bin /etc/cni/net.d)
  uid=$(pod flannel .metadata.uid)
  sed -i 's/stand-in-flannel/stand-in-later-flannel/' manifests/patch/daemonset.yaml
  apply patch
  eventually "an image that is edited in the export rolls out" is_ready flannel "$uid"
  equal "flanneld runs it" localhost/stand-in-later-flannel:test "$(flanneld_image)"
  equal "beside our containers" "cni-install cni-watch kube-flannel" "$(container_names)"

  uid=$(pod flannel .metadata.uid)
  network=$(kubectl -n kube-flannel get configmap kube-flannel-cfg -o jsonpath='{.data}')
  sed 's|10.244.0.0/16|10.1.0.0/16|; s|cpu: 130m|cpu: 140m|' "$here/stand-ins/stock-flannel.yaml" >manifests/patch/daemonset.yaml
  apply patch
  eventually "flannel's whole manifest in place of the export rolls out" is_ready flannel "$uid"
  equal "flanneld runs its image" localhost/stand-in-flannel:test "$(flanneld_image)"
  equal "with its other changes" 140m "$(pod flannel '.spec.containers[] | select(.name == "kube-flannel").resources.requests.cpu')"
  equal "beside our containers" "cni-install cni-watch kube-flannel" "$(container_names)"
  equal "the cluster keeps its net-conf.json" "$network" \
    "$(kubectl -n kube-flannel get configmap kube-flannel-cfg -o jsonpath='{.data}')"
  equal "no file changed" "$files" "$(fingerprint /opt/cni/bin /etc/cni/net.d)"
  check "a pod from before still answers" answers_ping patched
}

# containers_after KUBECTL-APPLY-FLAG...: those that the DaemonSet would have.
containers_after() {
  kubectl apply --dry-run=server -o json "$@" |
    jq -r '[.items[] | select(.kind == "DaemonSet").spec.template.spec | .initContainers[], .containers[] | .name] | sort | join(" ")'
}

the_patch_is_undone() {
  local uid stock=$here/stand-ins/stock-flannel.yaml
  equal "applying flannel's manifest itself would remove our containers" "install-cni install-cni-plugin kube-flannel" \
    "$(containers_after -f "$stock" 2>/dev/null)"

  uid=$(pod flannel .metadata.uid)
  kubectl -n kube-flannel rollout undo daemonset/kube-flannel-ds --to-revision 1 >/dev/null
  eventually "the patch can be undone" is_ready flannel "$uid"
  equal "to the stock pod" "install-cni install-cni-plugin kube-flannel" "$(container_names)"
  kubectl apply -f "$stock" &>/dev/null
  equal "after flannel's manifest, the patch would bring ours back" "cni-install cni-watch kube-flannel" \
    "$(containers_after -k manifests/patch)"
  remove_daemonset kube-flannel kube-flannel-ds
}

a_plugin_comes_from_an_image() {
  local uid installed=/opt/cni/bin/my-plugin
  use_plugins flannel "$old"
  use_plugin_image 1
  apply examples/plugin-image
  eventually "the example's pod is Ready" is_ready flannel
  check "the image's plugin is installed" cmp "$(my_plugin 1)" "$installed"
  equal "the pod is still Guaranteed" Guaranteed "$(pod flannel .status.qosClass)"
  rm "$installed"
  eventually "it is repaired" cmp "$(my_plugin 1)" "$installed"

  uid=$(pod flannel .metadata.uid)
  use_plugin_image 2
  apply examples/plugin-image
  eventually "a new image rolls out" is_ready flannel "$uid"
  check "and upgrades the plugin" cmp "$(my_plugin 2)" "$installed"
  equal "no container was restarted" 0 "$(restarts flannel)"
  remove_daemonset kube-flannel kube-flannel-ds
}
