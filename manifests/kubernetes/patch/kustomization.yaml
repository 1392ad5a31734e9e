# Changes the flannel DaemonSet that a cluster already has.
# daemonset.yaml and cni-conf.json are exported from that cluster: see docs/kubernetes.md.
# To upgrade flanneld, edit its image in daemonset.yaml, or put the new release's manifest in that file.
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
  # Only flannel's manifest has this. It would put the default net-conf.json in place of the cluster's.
  - patch: |
      {apiVersion: v1, kind: ConfigMap, metadata: {name: kube-flannel-cfg}, $patch: delete}
    target:
      kind: ConfigMap
      name: kube-flannel-cfg
configMapGenerator:
  - name: cni-installer
    files: [config.toml, cni-conf.json]
    options:
      labels: {app.kubernetes.io/name: cni-installer}
