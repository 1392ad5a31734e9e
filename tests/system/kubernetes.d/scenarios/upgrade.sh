# shellcheck shell=bash
# Nodes that the latest release has set up, with its own binary and manifests, get this one and go back.
: "${work:?}" "${new:?}" "${binary:?}"

# The image of the new plugins, with the released binary in place of ours. That build is linked dynamically.
build_the_released_image() {
  local container root file
  strip -o released-binary "${releases:?}"/*/cni-installer
  container=$(buildah from -q --signature-policy policy.json "docker-archive:$work/images/$new.tar")
  root=$(buildah mount "$container")
  for file in $(with_libraries "$work/released-binary" | grep -v released-binary); do
    install -D "${file%:*}" "$root${file##*:}"
  done
  install released-binary "$root/usr/bin/cni-installer"
  buildah commit -q --rm --signature-policy policy.json "$container" \
    "docker-archive:$work/released.tar:localhost/cni-installer:released" >/dev/null
  rm -rf /etc/cni/net.d
}

the_nodes_get_the_released_image() {
  on_each inside ctr -n k8s.io images import "$work/released.tar" >/dev/null
}

# watcher_version APP: what the binary in the running sidecar says.
watcher_version() {
  kubectl -n kube-flannel exec "$(pod "$1" .metadata.name)" -c cni-watch -- cni-installer --version
}

# runs_and_repairs APP BINARY. Each node runs that release, with the files that it had, and repairs them.
runs_and_repairs() {
  check "the nodes run $("$2" --version)" on_each prints "$("$2" --version)" watcher_version "$1"
  equal "no file changed" "$files" "$(on_each cni_files)"
  on_each inside rm /opt/cni/bin/vlan
  eventually "a deleted plugin comes back" on_each has_plugins "$new"
  files=$(on_each cni_files)
  eventually "the pods reach each other" on node-1 reaches resident-node-2
}

kustomize_upgrades_the_release_and_goes_back() {
  local files name
  cp -r released manifests
  shipped=$work/released use_image released
  shipped=$work/released use_plugins flannel "$new"
  apply flannel
  rolls_out "the release rolls out"
  eventually "it makes the nodes Ready" on_each prints True node_readiness
  for name in "${residents[@]:?}"; do on "$name" a_pod_gets_a_network "resident-$name"; done
  files=$(on_each cni_files)
  runs_and_repairs flannel ./released-binary

  start_pings
  rm -r manifests
  use_image "$new"
  use_plugins flannel "$new"
  apply flannel
  rolls_out "the upgrade rolls out"
  runs_and_repairs flannel "$binary"

  check "rollout undo succeeds" kubectl -n kube-flannel rollout undo daemonset/kube-flannel-ds
  rolls_out "the way back rolls out"
  runs_and_repairs flannel ./released-binary
  no_ping_was_lost
}

the_nodes_start_afresh() {
  kubectl kustomize manifests/flannel | as_json | jq '.[] | select(.kind != "Namespace")' | kubectl delete -f - >/dev/null
  eventually "the pods are gone" prints "" kubectl -n kube-flannel get pods -o name
  on_each inside find /var/lib/cni-installer /opt/cni/bin /etc/cni/net.d -mindepth 1 -delete
}

helm_upgrades_the_release_and_goes_back() {
  local files
  use_release "$new"
  chart=released-charts/cni-installer check "the released chart is installed" \
    release install --set flanneld.enabled=true,image.tag=released
  release_rolls_out "it rolls out"
  eventually "the config is written" on_each inside test -f /etc/cni/net.d/10-flannel.conflist
  files=$(on_each cni_files)
  runs_and_repairs cni-installer ./released-binary

  start_pings
  check "helm upgrade succeeds" release upgrade --set flanneld.enabled=true
  release_rolls_out "the upgrade rolls out"
  runs_and_repairs cni-installer "$binary"

  check "helm rollback succeeds" helm rollback cni-installer --namespace kube-flannel
  release_rolls_out "the way back rolls out"
  runs_and_repairs cni-installer ./released-binary
  no_ping_was_lost
}
