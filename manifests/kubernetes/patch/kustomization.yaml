# Changes the flannel DaemonSet that a cluster already has.
# daemonset.yaml and cni-conf.json are exported from that cluster: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-flannel
resources:
  - daemonset.yaml
components:
  - ../components/flannel-installer
  - ../components/image
patches:
  - path: remove.yaml
    target:
      kind: DaemonSet
  - patch: |
      - {op: remove, path: /metadata/annotations/deprecated.daemonset.template.generation}
    target:
      kind: DaemonSet
configMapGenerator:
  - name: cni-installer
    files: [config.toml, cni-conf.json]
    options:
      labels: {app.kubernetes.io/name: cni-installer}
