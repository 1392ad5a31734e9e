# shellcheck shell=bash disable=SC2154
# The parts of scripts/benchmark that run under pods: an upgrade, and every command on a crowded node.
# A pod is its entry in libcni's cache and its lease, which is all that cni-installer reads of it.

# Usage: add_pods COUNT CONFIG [ROUTES]. Every tenth pod has a host port. ROUTES is a JSON list.
add_pods() {
  local results=root/var/lib/cni/results leases=root/var/lib/cni/networks/cbr0 config number id address ports
  config=$(base64 -w0 "$2")
  mkdir -p $results $leases
  for ((number = 2; number < $1 + 2; number++)); do
    printf -v id %064x "$number"
    address=10.244.$((number / 256)).$((number % 256)) ports=''
    ((number % 10)) || ports="{\"hostPort\":$((8000 + number)),\"containerPort\":80,\"protocol\":\"tcp\"}"
    printf '%s\r\neth0' "$id" >"$leases/$address"
    printf '%s' '{"kind":"cniCacheV1","networkName":"cbr0","ifName":"eth0",' \
      "\"containerId\":\"$id\",\"config\":\"$config\",\"capabilityArgs\":{\"portMappings\":[$ports]}," \
      "\"cniArgs\":[[\"K8S_POD_NAMESPACE\",\"default\"],[\"K8S_POD_NAME\",\"pod-$number\"]]," \
      "\"result\":{\"ips\":[{\"address\":\"$address/20\"}],\"routes\":${3:-[]}}}" >"$results/cbr0-$id-eth0"
  done
}

# The same plugins with other digests, as an earlier release has. Sets `older` to the flags that install them.
pack_older() {
  local plugin
  mkdir -p "older-$archive"
  for plugin in "$archive"/*; do { cat "$plugin"; echo older; } >"older-$archive/${plugin##*/}"; done
  chmod +x "older-$archive"/*
  tar -C "older-$archive" -cf - . | gzip -1 >older.tgz
  older=("${stock[@]}" --plugins-archive older.tgz --plugins-sha256 "$(sha256sum <older.tgz | cut -c1-64)" --trial off)
}

upgrade() {
  local name round series
  for name in real default-size; do
    use $name && pack_older
    for ((round = 0; round < rounds; round++)); do
      for series in $(shuf -e usual fastest off tried); do
        fresh && "$binary" install "${older[@]}" >/dev/null && add_pods 110 "$repo/data/flannel.conflist" && sync
        case $series in
          usual | fastest) timed "$series-upgrade" "$series" ;;
          off) timed off-upgrade ours --trial off ;;
          tried) timed tried-upgrade ours --trial require ;;
        esac
      done
    done
    report usual-upgrade "upgrade by the usual recipe"
    report fastest-upgrade "upgrade by the fastest recipe" usual-upgrade
    report off-upgrade "upgrade under 110 pods, --trial off" usual-upgrade
    report tried-upgrade "upgrade under 110 pods, with the trials" usual-upgrade
  done
}

# Usage: peak LABEL ARGUMENT... Runs one command, whatever its exit code. The peak is that of its largest process.
peak() {
  /usr/bin/time -f '%M %e' -o peak "$binary" "${@:2}" >output 2>&1 || true
  read -r kibibytes seconds < <(tail -n 1 peak)
  row "$1" "$(against "$(ratio "$kibibytes" 1024)" 50 MiB), $seconds s"
}

# Usage: every_command LABEL
every_command() {
  local node=(--root root --config /dev/null)
  peak "$1: upgrade" install "${settings[@]}"
  peak "$1: rollback" rollback "${node[@]}"
  peak "$1: install --remove" install "${node[@]}" --remove dhcp
  rm "$bin/bridge" && peak "$1: repair" install "${node[@]}"
  peak "$1: status" status "${node[@]}"
  peak "$1: doctor" doctor "${node[@]}"
  peak "$1: uninstall, refused" uninstall "${node[@]}"
}

crowded() {
  local routes
  use real && pack_older
  fresh && sed -i 's|0.1/24|0.1/20|' root/run/flannel/subnet.env
  "$binary" install "${older[@]}" >/dev/null && add_pods 2500 "$repo/data/flannel.conflist"
  every_command "2,500 pods"

  routes=$(jq -cn '[range(3300) | {dst: "172.\(16 + (. / 256 | floor)).\(. % 256).0/24"}]')
  jq -c --argjson routes "$routes" '.plugins[0].ipam.routes = $routes' "$repo/data/flannel.conflist" >routes.conflist
  fresh && "$binary" install "${older[@]}" --conflist routes.conflist >/dev/null && add_pods 250 routes.conflist "$routes"
  every_command "250 pods with 3,300 routes"
}
