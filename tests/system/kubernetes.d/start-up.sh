# shellcheck shell=bash disable=SC2034 # main.sh runs the steps.
# Measures the time from the creation of flannel's pod to the start of flanneld, which is a stand-in: with our init
# container, and with the two of stock flannel. scripts/benchmark puts an archive of the default release's size in the lab.
: "${lab:?}" "${here:?}" "${mirror:?}" "${new:?}"
steps=(build_the_default_size_image this_machine_joins write_the_pods measure_the_start_up)
default_size=v1.3.99
measured=("$new" "$default_size")
rounds=11

build_the_default_size_image() {
  local name=containernetworking/plugins/releases/download/$default_size/cni-plugins-linux-amd64-$default_size.tgz
  need_files "$lab/cni-plugins-$default_size.tgz"{,.sha256}
  install -D "$lab/cni-plugins-$default_size.tgz" "mirror/${name/amd64/$(dpkg --print-architecture)}"
  build "$default_size" --build-arg MIRROR="$mirror" --build-arg FLANNEL_SHA256="$(cat flannel.sha256)" \
    --build-arg PLUGINS_VERSION="$default_size" --build-arg PLUGINS_SHA256="$(archive_digest "$default_size")"
}

# From a stream of objects: the DaemonSet's pod, with a flanneld that notes its start.
as_pod() {
  jq 'select(.kind == "DaemonSet").spec.template
    | .spec.containers |= map(select(.name == "kube-flannel").command =
        ["sh", "-c", "touch /run/flannel/started; exec /opt/bin/flanneld"])
    | {apiVersion: "v1", kind: "Pod", metadata: {name: "measured", namespace: "kube-flannel"},
       spec: (.spec + {nodeName: "node", terminationGracePeriodSeconds: 1})}'
}

write_the_pods() {
  write_our_pod "$new"
  write_our_pod "$default_size"
  write_the_stock_pod
}

# write_our_pod VERSION
write_our_pod() {
  use_image "$1"
  use_plugins flannel "$1"
  write_the_manifests_pod "$1"
}

# write_the_manifests_pod NAME
write_the_manifests_pod() {
  kubectl create -k manifests/flannel --dry-run=client -o json >objects.json
  jq 'select(.kind != "DaemonSet")' objects.json | kubectl apply -f - >/dev/null
  as_pod <objects.json >"$1.json"
}

write_the_stock_pod() {
  kubectl create -f "$here/stand-ins/stock-flannel.yaml" --dry-run=client -o json >objects.json
  jq 'select(.kind == "ConfigMap")' objects.json | kubectl apply -f - >/dev/null
  as_pod <objects.json >stock.json
}

# time_start POD SERIES [STEP]: adds the milliseconds of this round to the series. The step gets POD, while that runs.
time_start() {
  local created after
  rm -f /run/flannel/started
  # The kubelet notices that a container has ended once a second, and each round must meet another phase of that.
  sleep "$(jq -n "$round / $rounds")"
  created=$EPOCHREALTIME
  kubectl create -f "$1.json" --validate=false >/dev/null
  # Polling would take CPU from what is measured.
  sleep 4
  await "flanneld starts" test -e /run/flannel/started
  after=$(stat -c %.6Y /run/flannel/started)
  echo $(((${after/./} - ${created/./}) / 1000)) >>"$1-$2.ms"
  await "the config is published" test -e /etc/cni/net.d/10-flannel.conflist
  (($# == 2)) || "$3" "$1"
  delete_pods -n kube-flannel measured
}

# median_of POD-SERIES
median_of() {
  sort -n "$1.ms" | sed -n "$((rounds / 2 + 1))p"
}

measure_the_start_up() {
  local round pod series ours stock
  for ((round = 0; round < rounds; round++)); do
    for pod in stock "${measured[@]}"; do
      rm -rf /opt/cni/bin/* /etc/cni/net.d/* /var/lib/cni-installer/* /run/flannel/*
      mkdir -p /opt/cni/bin /etc/cni/net.d /run/flannel && sync
      time_start "$pod" first-install
      time_start "$pod" restart
    done
  done

  for series in first-install restart; do
    stock=$(median_of "stock-$series")
    for pod in "${measured[@]}"; do
      ours=$(median_of "$pod-$series")
      echo "$series, $pod: $ours ms, stock $stock ms, $(jq -n "$ours / $stock * 100 | round / 100") of stock"
    done
    for pod in stock "${measured[@]}"; do echo "# $pod: $(sort -n "$pod-$series.ms" | xargs)"; done
  done
}
