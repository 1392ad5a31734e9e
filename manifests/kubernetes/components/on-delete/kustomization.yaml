# Holds a rollout back: a node takes the change only when its pod is deleted.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: DaemonSet
      name: kube-flannel-ds|cni-installer
    patch: |
      - {op: replace, path: /spec/updateStrategy, value: {type: OnDelete}}
