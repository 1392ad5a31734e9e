# Adds `install` and `watch` to a DaemonSet whose volume `cni-plugin` is the bin dir.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - events.yaml
patches:
  - path: containers.yaml
    target:
      kind: DaemonSet
      name: kube-flannel-ds|cni-installer
replacements:
  - source: {kind: DaemonSet, fieldPath: spec.template.spec.serviceAccountName}
    targets:
      - select: {kind: RoleBinding, name: cni-installer-events}
        fieldPaths: [subjects.0.name]
