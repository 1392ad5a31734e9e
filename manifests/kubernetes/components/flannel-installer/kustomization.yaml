# Puts the installer in flannel's pod, in charge of the network config as well as the plugins.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../installer
patches:
  - path: network-config.yaml
    target:
      kind: DaemonSet
      name: kube-flannel-ds
  - path: gate.yaml
    target:
      kind: DaemonSet
      name: kube-flannel-ds
  - path: trial.yaml
    target:
      kind: DaemonSet
      name: kube-flannel-ds
