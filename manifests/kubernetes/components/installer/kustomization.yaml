# Adds `install` and `watch` to a DaemonSet whose volume `cni-plugin` is the bin dir.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: containers.yaml
    target:
      kind: DaemonSet
      name: kube-flannel-ds|cni-installer
