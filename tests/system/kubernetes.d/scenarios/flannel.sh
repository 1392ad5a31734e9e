# shellcheck shell=bash
# The complete flannel deployment: installing and repairing.
: "${binary:?}" "${shipped:?}" "${old:?}" "${flannel_plugin:?}"

a_bare_node_becomes_ready() {
  local base config_digest
  for base in flannel patch standalone plugins-only; do
    check "$base names the plugins that the image bundles by default" \
      grep -Fx "plugins-version = \"$(default_version plugins)\"" "$shipped/$base/config.toml"
  done

  mkdir -p /opt/cni/bin /etc/cni/net.d
  echo "another installer's" | tee /opt/cni/bin/tuning >/opt/cni/bin/foreign
  chmod 0700 /opt/cni/bin/tuning
  chown -R 1001:1001 /opt/cni/bin
  echo '{"name": "cbr0", "type": "flan' | put_config 10-flannel.conf
  eventually "the node is NotReady" prints False node_readiness

  use_image "$old"
  use_plugins flannel "$old"
  apply flannel
  eventually "flannel's pod is Ready" is_ready flannel
  eventually "the node is Ready" prints True node_readiness
  check "the bundled plugins are installed" has_plugins "$old"
  check "so is the flannel plugin" cmp "$flannel_plugin" /opt/cni/bin/flannel
  check "the config was put off until flanneld ran" \
    prints '*config-waiting*' kubectl -n kube-flannel logs -l app=flannel -c cni-install --tail -1
  equal "the stale config is retired" 10-flannel.conflist "$(ls -A /etc/cni/net.d)"
  equal "the bin dir keeps its owner" 1001:1001 "$(stat -c %u:%g /opt/cni/bin)"
  equal "the pod is Guaranteed" Guaranteed "$(pod flannel .status.qosClass)"
  equal "flanneld is probed as in flannel's own manifest" "/readyz 8081, /healthz 8081" "$(flanneld_probes)"
  equal "no container was restarted" 0 "$(restarts flannel)"
  eventually "the Node has the version" prints "$old" annotation plugins-version
  config_digest=$(digest </etc/cni/net.d/10-flannel.conflist)
  eventually "and the config's digest" prints "$config_digest" annotation config-sha256
  check "status on the host agrees" "$binary" status
  a_pod_gets_a_network first

  other_network bridge | put_config 10-flannel.conf
  eventually "a stale config that appears later is retired too" prints 10-flannel.conflist ls -A /etc/cni/net.d
}

deleted_plugins_come_back() {
  rm /opt/cni/bin/bridge
  eventually "a deleted plugin comes back" has_plugins "$old"
  equal "with no restart" 0 "$(restarts flannel)"
  a_pod_gets_a_network after-plugin

  check "the watcher lets rm -r of the bin dir finish" rm -r /opt/cni/bin
  eventually "the bin dir comes back" has_plugins "$old"
  eventually "the watcher was restarted for a fresh mount" prints '[1-9]*' restarts flannel
  eventually "flannel's pod is Ready" is_ready flannel
  a_pod_gets_a_network after-bin-dir
  delete_pods after-plugin after-bin-dir
}

a_new_pod_changes_no_file() {
  local before uid
  before=$(fingerprint /opt/cni/bin /etc/cni/net.d)
  uid=$(pod flannel .metadata.uid)
  delete_pods -n kube-flannel -l app=flannel
  eventually "the deleted pod is replaced" is_ready flannel "$uid"
  equal "no file changed" "$before" "$(fingerprint /opt/cni/bin /etc/cni/net.d)"
}
