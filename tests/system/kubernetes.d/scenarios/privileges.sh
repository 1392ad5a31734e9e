# shellcheck shell=bash
# What the pod holds under each mix of components, and that it works with less.
: "${old:?}" "${shipped:?}"

# mix BASE COMPONENT...: makes the directory `mixed`.
mix() {
  mkdir -p manifests/mixed
  jq -n '{resources: ["../" + $ARGS.positional[0]], components: $ARGS.positional[1:] | map("../components/" + .)}' \
    --args "$@" >manifests/mixed/kustomization.yaml
}

# privileges BASE COMPONENT...: what each of our containers has beyond CHOWN and DAC_OVERRIDE.
privileges() {
  mix "$@"
  # shellcheck disable=SC2016 # The variable is jq's.
  kubectl create -k manifests/mixed --dry-run=client -o json | jq -r 'select(.kind == "DaemonSet").spec.template
    | (.metadata.annotations // {}) as $annotations
    | [.spec | .initContainers[], .containers[] | select(.name | startswith("cni-"))
      | [.name + ":", (.securityContext | (.capabilities.add - ["CHOWN", "DAC_OVERRIDE"])[], .appArmorProfile.type),
        $annotations["container.apparmor.security.beta.kubernetes.io/" + .name],
        (.env[]? | select(.name == "CNI_INSTALLER_TRIAL").value) | values] | join(" ")] | join(" ")'
}

only_containers_that_try_have_the_privileges() {
  local field='NET_ADMIN SYS_ADMIN Unconfined' annotation='NET_ADMIN SYS_ADMIN unconfined' components
  equal "in flannel, the init container" "cni-install: $field cni-watch:" "$(privileges flannel)"
  equal "with live-reload, the sidecar too" "cni-install: $field cni-watch: $field" "$(privileges flannel live-reload)"
  equal "in standalone, neither" "cni-install: cni-watch:" "$(privileges standalone live-reload)"
  equal "before-1.30 has an annotation for the field" "cni-install: $annotation cni-watch:" \
    "$(privileges flannel before-1.30)"
  equal "with live-reload too" "cni-install: $annotation cni-watch: $annotation" \
    "$(privileges flannel live-reload before-1.30)"
  for components in no-trial 'no-trial live-reload' 'live-reload no-trial' 'live-reload no-trial before-1.30'; do
    # shellcheck disable=SC2086 # It is a list.
    equal "with $components, neither" "cni-install: off cni-watch: off" "$(privileges flannel $components)"
  done
  equal "no-sidecar follows every other component" "cni-install: $annotation" "$(privileges flannel allow-regressions \
    large-cluster live-reload loopback-only minimal-image no-gate on-delete own-node-only no-sidecar before-1.30)"
}

# The config is one that no earlier pod has tried, since a stored verdict would be reused.
a_pod_without_the_privileges_installs_and_says_not_tried() {
  local config=manifests/flannel/cni-conf.json
  # This component takes the privileges away as no-trial does, and leaves the trial on.
  mkdir manifests/components/unprivileged
  sed 's/value: "off"/value: auto/' "$shipped/components/no-trial/kustomization.yaml" \
    >manifests/components/unprivileged/kustomization.yaml
  jq '.plugins[0].delegate.mtu = 1400' "$shipped/flannel/cni-conf.json" >"$config"
  mix flannel unprivileged
  leads_to "a pod that cannot run the trial publishes its config" "$config" apply mixed
  check "with the warning not-tried, for want of the capabilities" prints '*SYS_ADMIN*kind=not-tried*' log_of cni-install
  eventually "which is the verdict in the metrics" prints not-tried verdict
  cp "$shipped/flannel/cni-conf.json" "$config"
}

no_trial_installs_without_a_trial() {
  local uid
  uid=$(pod flannel .metadata.uid)
  use_plugins flannel "$old"
  mix flannel live-reload no-trial
  apply mixed
  eventually "the pod is Ready" is_ready flannel "$uid"
  check "it has changed the plugins" has_plugins "$old"
  equal "with no word of a trial" 0 "$(log_of cni-install | grep -cE 'trial|not-tried' || true)"
}

a_bare_node_needs_only_the_minimal_image_and_no_sidecar() {
  remove_daemonset kube-flannel kube-flannel-ds
  find /opt/cni/bin /etc/cni/net.d /var/lib/cni-installer /run/flannel -mindepth 1 -delete
  eventually "the emptied node is NotReady" prints False node_readiness
  use_image "${new:?}"
  use_plugins flannel "$new"
  mix flannel minimal-image no-sidecar
  apply mixed
  eventually "the pod is Ready" is_ready flannel
  equal "it has no sidecar" "cni-install kube-flannel" "$(container_names)"
  equal "it runs the minimal image" "localhost/cni-installer:$new-minimal" "$(pod flannel '.spec.initContainers[0].image')"
  equal "the node has five plugins" "bridge flannel host-local loopback portmap" "$(cd /opt/cni/bin && echo *)"
  check "the config passed the trial before flanneld ran" prints '*trial: passed*' log_of cni-install
  eventually "the node is Ready" prints True node_readiness
  a_pod_gets_a_network without-sidecar
}

listens_on_loopback_only() {
  equal "the sidecar listens on loopback only" 127.0.0.1:9740 "$(inside ss -Hltn 'sport = 9740' | awk '{ print $4 }')"
}

# patches_like_flanneld APP NODE: what flanneld writes, and its stand-in does not. The token is bound to this node's
# pod, like the one that the kubelet mounts. kubectl would first read the status, which the role does not allow.
patches_like_flanneld() {
  local token
  token=$(kubectl -n kube-flannel create token "$(pod "$1" .spec.serviceAccountName)" \
    --bound-object-kind Pod --bound-object-name "$(pod "$1" .metadata.name)") || return
  curl -sS --fail-with-body --cacert pki/apiserver.crt -H "Authorization: Bearer $token" -X PATCH \
    -H 'Content-Type: application/strategic-merge-patch+json' "https://${host_ip:?}/api/v1/nodes/$2/status" -d '{
    "metadata": {"annotations": {"flannel.alpha.coreos.com/backend-type": "vxlan"}},
    "status": {"conditions": [{"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"}]}}'
}

# changes_only_its_own_node APP, on node-1.
changes_only_its_own_node() {
  eventually "the pod's account cannot patch another Node" \
    ends_with 22 '*may change only the Node that its pod runs on*' patches_like_flanneld "$1" node-2
  check "it can patch its own, as flanneld does" patches_like_flanneld "$1" node-1
  check "others can patch any" kubectl annotate node node-2 --overwrite "tested-with=$1"
}
