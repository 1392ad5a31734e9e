# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR # main.sh runs the steps.
# Measures what the gate adds to a restart of flannel's pod: to flanneld's wait, and to the time until the pod is Ready.
# Of the ten peers one is off, so that the baseline takes its longest.
: "${here:?}"
source "$here/start-up.sh"
source "$here/../stand-in-peers.sh"
steps=(this_machine_joins ten_peers_join write_the_restarted_pods measure_the_restarts)
rounds=7

ten_peers_join() {
  local number range mac
  range=$(pod_range)
  mac=$(hostname | md5sum | sed -E 's/(..)(..)(..)(..).*/02:f1:\1:\2:\3:\4/')
  for number in {1..10}; do
    ((number == 10)) || start_peer "$number" "10.244.$((100 + number)).0" "${range%/*}" "$mac"
    echo "peer-$number 10.244.$((100 + number)).0/24" >>leases/nodes
    echo "peer-$number 10.244.$((100 + number)).0/24 vxlan $(peer_address "$number") $(tunnel_mac "10.244.$((100 + number)).0")" \
      >>leases/published
  done
}

write_the_restarted_pods() {
  write_our_pod "$new"
  write_the_stock_pod
  mv "$new.json" gate.json
  jq '(.. | objects | select(.name == "CNI_INSTALLER_PEER_CHECK")).value = "off"' gate.json >off.json
}

# time_readiness POD, while time_start's pod runs.
time_readiness() {
  kubectl -n kube-flannel wait pod/measured --for condition=Ready --timeout 120s >/dev/null
  echo $(((${EPOCHREALTIME/./} - ${created/./}) / 1000)) >>"$1-ready.ms"
  [[ $1 != gate ]] || await "nine peers were in the baseline" prints '*probation: 9 peers*' \
    kubectl -n kube-flannel logs measured -c cni-install
}

measure_the_restarts() {
  local round=0 pod
  # Stock's rounds come first, since its copies would make our next start a repair.
  time_start stock first-install
  for ((round = 0; round < rounds; round++)); do time_start stock restart; done
  time_start off first-install
  for ((round = 0; round < rounds; round++)); do
    time_start off restart time_readiness
    time_start gate restart time_readiness
  done
  for pod in stock off gate; do echo "flanneld's wait, $pod: $(median_of "$pod-restart") ms ($(sort -n "$pod-restart.ms" | xargs))"; done
  for pod in off gate; do echo "until Ready, $pod: $(median_of "$pod-ready") ms ($(sort -n "$pod-ready.ms" | xargs))"; done
}
