# shellcheck shell=bash
# Which container has the trial's privileges, under each mix of components.
: "${old:?}"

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
