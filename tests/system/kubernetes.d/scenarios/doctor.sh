# shellcheck shell=bash
# What `doctor` predicts, against what containerd does. No watcher runs, since it would repair these faults.
: "${binary:?}"

# doctor_says CONFIG CODE: containerd's choice in JSON, and a finding.
doctor_says() {
  local report status=0
  report=$("$binary" doctor --output json) || status=$?
  echo "$report"
  # shellcheck disable=SC2016 # The variables are jq's.
  ((status == 3)) && json_holds '(.healthy | not) and any(.findings[]; .code == $code)
    and [.runtimes[] | select(.name == "containerd").config] == [$config]' \
    --argjson config "$1" --arg code "$2" <<<"$report"
}

# The lack of a default route would be a finding. Nobody has this gateway's address on the test's bridge.
doctor_finds_nothing() {
  ip route add default via 192.0.2.1 dev lan
  check "doctor finds nothing" "$binary" doctor
  ip route delete default
}

# The node's return to Ready afterwards is also the only sign that containerd has read the next config.
break_the_first_config() {
  echo '{' | put_config "$1"
  check "doctor says that containerd has no config" doctor_says null broken-config
  eventually "and the node is NotReady" prints False node_readiness
}

doctor_predicts_a_stale_config() {
  doctor_finds_nothing
  break_the_first_config 10-flannel.conf
  other_network bridge | put_config 10-flannel.conf
  check "doctor says that the stale config wins" doctor_says '"10-flannel.conf"' shadowed-config
  eventually "the node is Ready" prints True node_readiness
  a_pod_gets_a_network stray '10.99.0.*'

  mv /etc/cni/net.d/10-flannel.conf stale.conf
  check "with the file gone, doctor names the pod that joined its network" \
    prints '*default/stray*' doctor_says '"10-flannel.conflist"' pods-on-other-network
  put_config 10-flannel.conf <stale.conf
  delete_pods stray
  rm /etc/cni/net.d/10-flannel.conf
}

doctor_predicts_a_missing_plugin() {
  break_the_first_config 05-other.conf
  other_network absent | put_config 05-other.conf
  check "doctor says that containerd takes a config whose plugin is missing" doctor_says '"05-other.conf"' plugin-missing
  eventually "the node is Ready" prints True node_readiness
  start_pod stranded
  eventually "and a pod fails for want of that plugin" prints '*failed to find plugin "absent"*' \
    kubectl get events --field-selector involvedObject.name=stranded,reason=FailedCreatePodSandBox
  check "it has no address" prints "" address stranded

  rm /etc/cni/net.d/05-other.conf
  delete_pods stranded
  doctor_finds_nothing
}
