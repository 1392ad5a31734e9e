# shellcheck shell=bash
# The life of a release on two nodes: beside a stand-in for flannel's chart, and then with flanneld in the pod.
: "${work:?}" "${here:?}" "${chart:?}" "${shipped:?}" "${old:?}" "${new:?}" "${flannel_plugin:?}"

two_nodes_join() {
  join "${residents[@]:?}"
  kubectl create namespace kube-flannel >/dev/null
  kubectl label namespace kube-flannel pod-security.kubernetes.io/enforce=privileged >/dev/null
}

release_daemonset() {
  kubectl -n kube-flannel get daemonset cni-installer -o json | jq -ecS "$1"
}

# release_rolls_out WHAT
release_rolls_out() {
  local patience=$((patience * ${#residents[@]}))
  eventually "$1" release_daemonset ".status.observedGeneration == .metadata.generation and
    ([.status | .desiredNumberScheduled, .updatedNumberScheduled, .numberAvailable] | unique == [${#residents[@]}])"
}

# has_plugin NAME FILE
has_plugin() {
  cmp "$2" "$work/${node:?}/opt/cni/bin/$1"
}

has_conflist() {
  cmp "$shipped/flannel/cni-conf.json" "$work/$node/etc/cni/net.d/10-flannel.conflist"
}

metric() {
  inside curl -fsS http://127.0.0.1:9740/metrics | awk -v name="$1" 'index($1, name) == 1 { sum += $2 } END { print sum }'
}

# flannel_release install|upgrade HELM-FLAG...
flannel_release() {
  helm "$1" flannel "$here/stand-ins/flannel-chart" --namespace kube-flannel "${@:2}"
}

# node-1 is a node that already runs flannel's chart. node-2 is a new one, on which our pod happens to start first.
helm_installs_beside_flannels_chart() {
  local uid
  check "flannel's chart is installed" flannel_release install --set 'flannel.nodeSelector.kubernetes\.io/hostname=node-1'
  eventually "it makes node-1 Ready" on node-1 prints True node_readiness
  eventually "its pod is Ready" on node-1 is_ready flannel
  uid=$(on node-1 pod flannel .metadata.uid)
  check "its switch is turned on" flannel_release upgrade --reuse-values --set flannel.skipCNIConfigInstallation=true

  use_release "$old"
  check "helm install succeeds, and its notes name that switch" prints '*skipCNIConfigInstallation=true*' release install
  release_rolls_out "the pods are Ready"
  check "they are Guaranteed" on_each prints Guaranteed pod cni-installer .status.qosClass
  check "the plugins are installed" on_each has_plugins "$old"
  eventually "on node-1 our conflist has replaced flannel's" on node-1 has_conflist
  check "node-2 has the bundled flannel plugin" on node-2 has_plugin flannel "$flannel_plugin"
  check "and no config yet" prints "" find node-2/etc/cni -type f

  await "flannel's pod is replaced" on node-1 is_ready flannel "$uid"
  uid=$(on node-1 pod flannel .metadata.uid)
  check "flannel reaches node-2" flannel_release upgrade --set flannel.skipCNIConfigInstallation=true
  eventually "its pod on node-1 restarts, and copies its plugin again" on node-1 is_ready flannel "$uid"
  eventually "the config follows flanneld" on node-2 has_conflist
  eventually "the nodes are Ready" on_each prints True node_readiness
  eventually "each Node has the version" on_each prints "$old" annotation plugins-version
  on node-1 a_pod_gets_a_network resident-node-1
  on node-2 a_pod_gets_a_network resident-node-2
  eventually "the pods reach each other" on node-1 reaches resident-node-2
}

the_release_guards_the_conflist_and_yields_flannels_plugin() {
  local node=node-1
  # The repair shows that the watcher has looked since flannel's copy.
  rm "$node/etc/cni/net.d/10-flannel.conflist"
  eventually "a deleted conflist comes back" has_conflist
  check "flannel's own build of its plugin stays" on_each has_plugin flannel later-flannel
  check "nothing is contested" on_each prints 0 metric cni_installer_contested_files

  rm "$node/opt/cni/bin/flannel"
  eventually "the bundled build takes the place of a deleted one" has_plugin flannel "$flannel_plugin"
}

a_new_version_of_the_chart_restarts_nothing() {
  local generation running
  generation=$(release_daemonset .metadata.generation)
  running=$(on_each incarnation cni-installer)
  bump_the_chart
  chart=bumped check "helm upgrade succeeds" release upgrade
  equal "it starts no rollout" "$generation" "$(release_daemonset .metadata.generation)"
  equal "and restarts nothing" "$running" "$(on_each incarnation cni-installer)"
}

# The values that docs/manifests.md gives for a plugin from an image, and the source that the new image bundles.
use_further_plugins() {
  # shellcheck disable=SC2016 # The backticks are Markdown's.
  sed -n '/^# plugin.yaml/,/^```/p' "${repo:?}/docs/manifests.md" | sed '$d; s|image: .*|image: localhost/stand-in-plugin-1:test|' >plugin.yaml
  jq -n --arg url "${mirror:?}/from-source" --arg sha256 "$(digest <mirror/from-source)" \
    '{sources: {"from-source": {$url, $sha256}}}' >source.json
}

helm_upgrades() {
  local running
  running=$(on_each incarnation flannel)
  use_release "$new"
  use_further_plugins
  start_pings
  check "helm upgrade succeeds" release upgrade --values plugin.yaml --values source.json
  release_rolls_out "the upgrade rolls out"
  no_ping_was_lost
  check "the new plugins are installed" on_each has_plugins "$new"
  check "after a trial" on_each prints passed verdict
  eventually "each watcher reports that the other node answers" on_each prints 1 peers reachable
  check "so is the plugin from an image" on_each has_plugin my-plugin "$(my_plugin 1)"
  check "and the source that SETTINGS bundled, whose URL no node can reach" on_each has_plugin from-source mirror/from-source
  check "flannel's own build of its plugin still stays" on node-2 has_plugin flannel later-flannel
  equal "flanneld was not restarted" "$running" "$(on_each incarnation flannel)"
}

release_refuses() {
  prints "*the settings are not applied${refusal:?}*503" inside curl -sS -w '%{http_code}' http://127.0.0.1:9740/readyz
}

# Prints the first node whose watcher refuses.
refusing_node() {
  local name
  for name in "${residents[@]}"; do on "$name" release_refuses &>/dev/null && echo "$name" && return; done
  return 1
}

a_bad_helm_upgrade_stops_at_one_node_and_is_rolled_back() {
  local files first spared name
  local -A pods
  for name in "${residents[@]}"; do pods[$name]=$(on "$name" incarnation cni-installer); done
  files=$(on_each cni_files)
  jq '.plugins[0].delegate.mtu = 70000' "$shipped/flannel/cni-conf.json" >bad.json
  check "helm upgrade succeeds" release upgrade --values plugin.yaml --values source.json --set-file conflist=bad.json
  eventually "a node refuses the config" refusing_node
  first=$(refusing_node)
  spared=$(printf '%s\n' "${residents[@]}" | grep -Fxv "$first")
  on "$first" starts_pods refused
  eventually "the rollout has used up its budget there" release_daemonset \
    '.status | .updatedNumberScheduled == 1 and .numberUnavailable == 1'
  equal "$spared has its old pod" "${pods[$spared]}" "$(on "$spared" incarnation cni-installer)"
  check "which still has the old config to read" cmp "$shipped/flannel/cni-conf.json" \
    "/proc/${holders[$spared]:?}/root/var/lib/kubelet/pods/${pods[$spared]%% *}"/volumes/*/cni-installer-settings/cni-conf.json
  equal "no file changed on any node" "$files" "$(on_each cni_files)"

  check "helm rollback succeeds" helm rollback cni-installer --namespace kube-flannel
  release_rolls_out "it recovers"
  check "with the good config" on_each has_conflist
}

helm_rolls_back_to_the_first_revision() {
  check "helm rollback succeeds" helm rollback cni-installer 1 --namespace kube-flannel
  release_rolls_out "it rolls out"
  check "the old bytes are back" on_each has_plugins "$old"
}

release_objects() {
  kubectl get -A -o name -l app.kubernetes.io/name=cni-installer \
    daemonsets,pods,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings
}

helm_uninstalls_and_leaves_the_network() {
  local files
  files=$(on_each cni_files)
  check "helm uninstall succeeds" helm uninstall cni-installer --namespace kube-flannel
  eventually "every object is gone" prints "" release_objects
  equal "no file changed" "$files" "$(on_each cni_files)"
  eventually "the pods still reach each other" on node-1 reaches resident-node-2
}

release_log() {
  kubectl -n kube-flannel logs "$(pod cni-installer .metadata.name)" -c cni-watch
}

helm_installs_with_flanneld_in_the_pod() {
  helm uninstall flannel --namespace kube-flannel >/dev/null
  eventually "flannel's own pods are gone" prints "" kubectl -n kube-flannel get pods -o name
  on_each inside rm /run/flannel/subnet.env /etc/cni/net.d/10-flannel.conflist
  use_release "$new"
  kubectl create -f - >/dev/null <<<'{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
    "metadata": {"name": "closed"}, "spec": {"podSelector": {}}}'
  check "in a cluster with network policies, helm install is refused" \
    ends_with 1 '*has network policies*netpol.enabled=false*' release install --set flanneld.enabled=true
  check "it succeeds once they need no enforcing" release install \
    --set netpol.enabled=false,flanneld.enabled=true,image.minimal=true,ownNodeOnly=true,listen.address=127.0.0.1
  release_rolls_out "the pods are Ready, although no node had a tunnel"
  check "since the gate had nothing to compare" on_each prints '*no peer answered before*' release_log
  check "and Guaranteed" on_each prints Guaranteed pod cni-installer .status.qosClass
  check "the flannel plugin is now ours" on_each has_plugin flannel "$flannel_plugin"
  eventually "the config follows flanneld" on_each has_conflist
  on node-1 starts_pods with-flanneld
  check "no container was restarted" on_each prints 0 restarts cni-installer

  check "the minimal image has upgraded a plugin that it holds" on_each has_plugin bridge "plugins/$new/bridge"
  check "and left the others" on_each has_plugin tuning "plugins/$old/tuning"
  eventually "each pod has annotated its own Node" on_each prints "$new" annotation plugins-version
  on node-1 changes_only_its_own_node cni-installer
  on node-1 listens_on_loopback_only
}

helm_drops_the_sidecar() {
  use_release "$old"
  check "helm upgrade succeeds" release upgrade --set flanneld.enabled=true,sidecar=false,rollout.maxUnavailable=2
  release_rolls_out "it rolls out"
  check "flanneld runs alone" on_each prints kube-flannel pod cni-installer '.spec.containers[].name'
  check "the init container has changed the plugins" on_each has_plugins "$old"
}
