# shellcheck shell=bash
# What the chart renders, and what it refuses. Nothing here needs a node.
: "${repo:?}" "${here:?}" "${chart:?}" "${shipped:?}" "${binary:?}"
every_value=$here/every-value.yaml

the_chart_is_valid() {
  local version
  version=$("$binary" --version | cut -d' ' -f2)
  check "helm lint passes" helm lint --strict "$chart"
  check "with every value too" helm lint --strict "$chart" --values "$every_value"
  equal "the chart has the binary's version" "appVersion: $version"$'\n'"version: $version" \
    "$(helm show chart "$chart" | grep -i '^[a-z]*version: [0-9]')"

  rendered --values "$every_value" >every.json
  jq '.[] | select(.apiVersion | startswith("monitoring.") | not) | del(.metadata.namespace)' every.json >built-in.json
  check "the API server takes what they render" kubectl create --dry-run=server --validate=strict -f built-in.json

  local file
  mkdir -p settings
  for file in config.toml cni-conf.json 20-storage.conflist; do
    of_kind DaemonSet ".spec.template.metadata.annotations[\"files.cni-installer/$file\"]" <every.json >"settings/$file"
  done
  check "the installer takes their settings" "$binary" check --offline --config settings/config.toml
}

# mixed BASE COMPONENT...: the objects.
mixed() {
  [[ -d manifests ]] || cp -r "$shipped" manifests
  mix "$@"
  kubectl kustomize manifests/mixed | as_json
}

# kustomized BASE COMPONENT...
kustomized() {
  mixed "$@" | described
}

the_chart_agrees_with_the_kustomize_manifests() {
  local standalone flannel tolerations with_flanneld=(--set flanneld.enabled=true)
  standalone=$(kustomized standalone)
  equal "with no conflist, it is standalone" "$standalone" "$(rendered --set settings.no-conflist=true | described)"
  equal "with pluginsOnly, it is plugins-only" "$(kubectl kustomize manifests/plugins-only | as_json | described)" \
    "$(rendered --set pluginsOnly=true | described)"
  equal "with peerCheck=off too, it is standalone with no-peer-check" "$(kustomized standalone no-peer-check)" \
    "$(rendered --set settings.no-conflist=true,peerCheck=off | described)"

  # `flannel` has the tolerations of flannel's manifest. The chart has those of flannel's chart, as `standalone` does.
  tolerations=".tolerations = $(jq -c .tolerations <<<"$standalone")"
  flannel=$(kustomized flannel | jq -S "$tolerations")
  equal "with flanneld, it is flannel" "$flannel" "$(rendered "${with_flanneld[@]}" | described)"
  equal "by default, it is flannel less flanneld, with standalone's role and peer check, and yields flannel's plugin" \
    "$(jq -S --argjson standalone "$standalone" '
      del(.containers["kube-flannel"], .volumes["flannel-cfg", "xtables-lock"], .annotations["kubectl.kubernetes.io/default-container"])
      | del(.initContainers[0].env.POD_REVISION)
      | .rules = $standalone.rules
      | (.initContainers[0], .containers["cni-watch"]).env.CNI_INSTALLER_PEER_CHECK.value = "report"
      | .initContainers[0].resources = $standalone.initContainers[0].resources
      | .volumes["cni-installer-settings"]["config.toml"] |= (. + ["if-missing = [\"flannel\"]"] | sort)' <<<"$flannel")" \
    "$(rendered | described)"

  local components flags alerts=$repo/manifests/prometheus/alerts.yaml
  # shellcheck disable=SC2086 # They are lists.
  while IFS=: read -r components flags; do
    equal "$flags is $components" "$(kustomized flannel $components | jq -S "$tolerations")" \
      "$(rendered "${with_flanneld[@]}" $flags | described)"
  done <<'END'
no-trial:--set trial.enabled=false
allow-regressions:--set refuseRegressions=false
no-gate:--set peerCheck=report
no-peer-check:--set peerCheck=off
minimal-image:--set image.minimal=true
loopback-only:--set listen.address=127.0.0.1
no-sidecar:--set sidecar=false
minimal-image no-trial no-sidecar:--set image.minimal=true,trial.enabled=false,sidecar=false
live-reload:--set liveReload=true
on-delete:--set rollout.type=OnDelete
large-cluster:--set resources.flanneld.limits=null
live-reload before-1.30:--set liveReload=true --kube-version 1.29.0
END

  equal "the alert rules are rendered as they are" \
    "$(printf 'apiVersion: v1\nkind: Rules\n' | cat - "$alerts" | as_json | of_kind Rules .groups)" \
    "$(rendered --set prometheusRule.enabled=true | of_kind PrometheusRule .spec.groups)"
}

the_components_fit_every_directory() {
  local base account policy='.spec | del(.matchConditions)'
  equal "ownNodeOnly has the rules of own-node-only" "$(mixed flannel own-node-only | of_kind ValidatingAdmissionPolicy "$policy")" \
    "$(rendered --set ownNodeOnly=true | of_kind ValidatingAdmissionPolicy "$policy")"
  for account in flannel:flannel standalone:cni-installer; do
    check "in ${account%:*}, the policy is for the pod's account" prints "*\"${account#*:}\")" \
      of_kind ValidatingAdmissionPolicy '.spec.matchConditions[0].expression' < <(mixed "${account%:*}" own-node-only)
  done

  cp "$here/stand-ins/stock-flannel.yaml" manifests/patch/daemonset.yaml
  cp "$shipped/flannel/cni-conf.json" manifests/patch
  for base in patch standalone prepull cleanup; do
    equal "in $base, minimal-image changes the tag of each container of ours" "$("$binary" --version | cut -d' ' -f2)-minimal" \
      "$(mixed "$base" minimal-image loopback-only | of_kind DaemonSet '[.. | .image? | strings | select(test("cni-installer"))
        | split(":")[1]] | unique[]')"
  done
}

# declarations <OBJECTS: what each container that runs `install` or `watch` is told, as a JSON list. It leaves out the
# command, and the settings that only a watcher has. The mounts count, since they decide what a path leads to.
declarations() {
  of_kind DaemonSet '[.spec.template.spec | .initContainers[], .containers[] | select(.args[0] | IN("install", "watch")) | {
    flags: .args[1:] | map(select(test("^--(listen|annotate-node|node-condition)(=|$)") | not)),
    variables: INDEX(.env[] | select(.name | test("^(NODE|POD)_") | not); .name),
    mounts: INDEX(.volumeMounts[]; .mountPath)}]'
}

# containers_agree <OBJECTS. If they did not, each start of the pod would use up the generation that `rollback` needs.
containers_agree() {
  declarations | json_holds 'unique | length == 1'
}

# states_all_its_settings <OBJECTS: whether the containers agree, and reuse no setting that the node remembers.
states_all_its_settings() {
  declarations | json_holds 'unique | length == 1 and .[0].variables.CNI_INSTALLER_REUSE_SETTINGS.value == "false"'
}

# The step before this one has put flannel's DaemonSet in `patch`.
every_pod_states_all_its_settings() {
  local path name values
  for path in manifests/{flannel,patch,standalone,plugins-only,overlays/*,examples/*}; do
    check "both containers of ${path#*/} state the same settings, and reuse none" \
      states_all_its_settings < <(kubectl kustomize "$path" | as_json)
  done
  for path in manifests/components/*; do
    name=${path##*/}
    # `flannel` is built from these three.
    [[ $name != @(installer|flannel-installer|image) ]] || continue
    check "so do those of flannel with $name" states_all_its_settings < <(mixed flannel "$name")
  done
  for values in flanneld.enabled={false,true} settings.no-conflist=true liveReload=true flanneld.enabled=true,sidecar=false; do
    check "so do the chart's with $values" states_all_its_settings < <(rendered --set "$values")
  done
  check "and with every value" states_all_its_settings < <(rendered --values "$every_value")
  equal "extraEnv can turn the reuse back on" "true true" \
    "$(pod_template --set-json 'extraEnv=[{"name": "CNI_INSTALLER_REUSE_SETTINGS", "value": "true"}]' |
      jq -r '[.spec | .initContainers[], .containers[] | .env[] | select(.name | endswith("_REUSE_SETTINGS")).value] | join(" ")')"

  for name in flannel standalone examples/plugin-image; do
    check "in the latest release, both containers of $name state the same settings" \
      containers_agree < <(kubectl kustomize "${work:?}/released/$name" | as_json)
  done
}

a_fault_between_nodes_pages_once() {
  check "the alert rules pass their cases" promtool test rules "$here/alert-cases.yaml"
}

# peer_checks HELM-FLAG...: that of the init container, and of the sidecar.
peer_checks() {
  pod_template "$@" | jq -r '[.spec | .initContainers[], .containers[] | .env[]? | select(.name | endswith("_PEER_CHECK")).value] | join(" ")'
}

# renders WHAT EXPECTED KIND FILTER, with every value.
renders() {
  equal "$1" "$2" "$(of_kind "$3" "$4" <every.json)"
}

# shellcheck disable=SC2016 # The variables are jq's.
the_values_take_effect() {
  local ours='[.spec.template.spec | .initContainers[], .containers[] | select(.name | startswith("cni-"))]' pod values
  renders "a digest wins over the tag" "registry.test:5000/team/cni-installer@sha256:$(printf '1%.0s' {1..64})" \
    DaemonSet "$ours | map(.image) | unique[]"
  renders "both containers get the SELinux type" "spc_t spc_t" DaemonSet "$ours"' | map(.securityContext.seLinuxOptions.type) | join(" ")'
  renders "and the directories as flags" "--bin-dir=/usr/lib/cni --conf-dir=/etc/kubernetes/cni/net.d --state-dir=/var/lib/other" \
    DaemonSet "$ours"' | map(.args | map(select(test("-dir=|require-pin"))) | join(" ")) | unique[]'
  renders "each host path is mounted at that path" true DaemonSet 'INDEX(.spec.template.spec.volumes[]; .name) as $volumes
    | '"$ours"' | all(.[].volumeMounts[]; ($volumes[.name].hostPath.path // .mountPath) == .mountPath)'
  renders "an extra init container runs first" "first cni-install" DaemonSet '[.spec.template.spec.initContainers[].name] | join(" ")'
  renders "an alert can be left out" true PrometheusRule '[.spec.groups[].rules[].alert] | length > 0 and all(. != "CniInstallerPolling")'

  pod=$(of_kind DaemonSet .spec.template <every.json)
  renders "the PodMonitor finds the pod and its port, under the job that the alerts name" "true 9741 cni-installer" PodMonitor \
    "$pod"' as $pod | .spec | (.selector.matchLabels | inside($pod.metadata.labels)) as $selects
    | INDEX($pod.spec.containers[].ports[]; .name)[.podMetricsEndpoints[0].port].containerPort as $port
    | "\($selects) \($port) \($pod.metadata.labels[.jobLabel])"'
  equal "beside flannel's chart, a required trial gives the sidecar its privileges" true \
    "$(rendered --set trial.required=true | described | jq '.containers["cni-watch"].securityContext == .initContainers[0].securityContext')"
  equal "with no report to the Node, there is no role and no token" "DaemonSet false ServiceAccount" \
    "$(rendered --set reportToNode=false |
      jq -r 'sort_by(.kind) | map(.kind, (.spec.template.spec.automountServiceAccountToken | values | tostring)) | join(" ")')"
  for values in Type=vxlan:8472 Port=4789:4789 port=4789:4789 Type=udp:none; do
    equal "with Backend.${values%:*}, the port in net-conf.json is ${values#*:}" "${values#*:}" \
      "$(rendered --set "flanneld.enabled=true,flanneld.netConf.Backend.${values%:*}" |
        of_kind ConfigMap '.data["net-conf.json"] | fromjson.Backend | .Port // .port // "none"')"
  done
  equal "the last network can be withdrawn from a conf dir that stays writable" false \
    "$(pod_template --set settings.no-conflist=true,withdrawNetworks=true |
      jq '.spec.initContainers[0].volumeMounts[] | select(.name == "cni") | .readOnly // false')"

  equal "values from a chart that had no refuseRegressions turn it on" "true true" \
    "$(pod_template --set refuseRegressions=null |
      jq -r '[.spec | .initContainers[], .containers[] | .env[] | select(.name | endswith("_REGRESSIONS")).value] | join(" ")')"
  equal "those with no peerCheck get the gate with flanneld" "gate gate" "$(peer_checks --set peerCheck=null,flanneld.enabled=true)"
  equal "and the report without" "report report" "$(peer_checks --set peerCheck=null)"
  equal "those with no sidecar value keep it" "report report" "$(peer_checks --set sidecar=null)"
  equal "a bare off, which YAML reads as false, is off" "off off" "$(peer_checks --values "$every_value")"
  equal "a release with no config keeps its own mount of /run/flannel" own \
    "$(pod_template --set 'settings.no-conflist=true,extraVolumeMounts[0].name=own,extraVolumeMounts[0].mountPath=/run/flannel' |
      jq -r '.spec.containers[0].volumeMounts[] | select(.mountPath == "/run/flannel").name')"

  local expected
  while read -r values expected; do
    equal "$values gives the init container a CPU request and limit that fit" "$expected" \
      "$(pod_template --set "resources.install.$values" | jq -r '.spec.initContainers[0].resources | "\(.requests.cpu) \(.limits.cpu)"')"
  done <<'END'
requests.cpu=500m 500m 500m
limits.cpu=100m 100m 100m
limits.cpu=null 200m null
limits=null 200m null
END
}

pod_template() {
  rendered "$@" | of_kind DaemonSet .spec.template
}

only_a_real_change_alters_the_pod() {
  local pod change
  equal "two renderings are the same, on install and on upgrade" \
    "$(helm template "$chart" --values "$every_value")" "$(helm template "$chart" --values "$every_value" --is-upgrade)"
  pod=$(pod_template --set flanneld.enabled=true)
  bump_the_chart
  equal "a new version of the chart leaves the pod" "$pod" "$(chart=bumped pod_template --set flanneld.enabled=true)"
  equal "so does monitoring" "$pod" "$(pod_template --set flanneld.enabled=true,podMonitor.enabled=true,prometheusRule.enabled=true)"
  for change in settings.prune=true flanneld.netConf.Backend.Type=host-gw; do
    pod_template --set "flanneld.enabled=true,$change" >changed.json
    check "$change alters it" test "$pod" != "$(<changed.json)"
  done
  equal "under liveReload, a setting does not" "$(pod_template --set liveReload=true)" \
    "$(pod_template --set liveReload=true,settings.prune=true)"
}

# is_refused VALUES GLOB
is_refused() {
  local message
  ! message=$(helm template "$chart" --set "$1" 2>&1) && prints "$2" echo "$message"
}

mistyped_values_are_refused() {
  local values word
  while read -r values word; do
    check "$values is refused" is_refused "$values" "*$word*"
  done <<'END'
tolerance=1 tolerance
image.tags=x tags
image.tag=1 tag
image.digest=abc digest
settings.plugin-version=v1.9.1 plugin-version
settings.plugins-version=1.9.1 plugins-version
settings.plugins-version=null plugins-version
settings.skip=dhcp skip
settings.conflist-mode=644 conflist-mode
settings.bin-dir=/bin bin-dir
conflist=cni-conf.json conflist
networks.storage=x storage
sources.a.url=x sha256
directories.bin=relative bin
trial.enabled=off enabled
trial.enabled=false,trial.required=true trial.required
refuseRegressions=off refuseRegressions
settings.refuse-regressions=true refuse-regressions
peerCheck=true peerCheck
peerCheck=gate flanneld.enabled
netpol.enabled=true policies
settings.peer-check=report peer-check
settings.reuse-settings=true reuse-settings
flanneld.netConf.network=10.0.0.0/8 network
flanneld.netConf.Backend.Type=vxlam Type
resources.watch.limit.cpu=1 limit
resources.watch.limits.memory=50MB memory
tolerations[0].efect=NoSchedule efect
rollout.maxUnavailable=0 maxUnavailable
listen.port=70000 port
flanneld.netConf.Network=10.244.0.300/16 Network
flanneld.netConf.Network=10.244.0.0/99 Network
flanneld.enabled=true,flanneld.netConf.Network=null Network
flanneld.enabled=true,flanneld.netConf.IPv6Network=fd00::/56 EnableIPv6
flanneld.enabled=true,flanneld.netConf.IPv6Network=fd00::/56,flanneld.netConf.EnableIPv6=false EnableIPv6
sidecar=false flanneld.enabled
flanneld.enabled=true,sidecar=false,liveReload=true liveReload
flanneld.enabled=true,sidecar=false,peerCheck=gate peerCheck
flanneld.enabled=true,sidecar=false,podMonitor.enabled=true podMonitor
flanneld.enabled=true,sidecar=false,settings.vars-file=/run/flannel/subnet.env vars-file
flanneld.enabled=true,flanneld.healthzPort=9740 differ
directories.state=/var/lib/cni/ twice
conflistAfter=/run/flannel-other/ready conflistAfter
settings.vars-file=/etc/node.env vars-file
listen.address=127.0.0.1,podMonitor.enabled=true listen.address
prometheusRule.enabled=true,prometheusRule.without={CniDown} CniDown
END

  equal "every object with keys of its own is closed, but flanneld's Backend" Backend \
    "$(jq -r 'paths(objects | has("properties") and .additionalProperties != false) | last' "$chart/values.schema.json")"
  # The chart sets these itself, from other values.
  equal "the schema has every other setting of watch" \
    "$("$binary" watch --help | grep -oP '^ +--\K[a-z0-9-]+' | sort | grep -vxE \
      'root|(bin|conf|state)-dir|conflist|conflist-after|network|trial|refuse-regressions|peer-check|keep-last-good|reuse-settings|listen|annotate-node|node-condition|config|output')" \
    "$(jq -r '.properties.settings.properties | keys[]' "$chart/values.schema.json" | sort)"
}
