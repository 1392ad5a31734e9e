# A complete flannel deployment.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-flannel
resources:
  - access.yaml
  - daemonset.yaml
components:
  - ../components/flannel-installer
  - ../components/image
configMapGenerator:
  - name: cni-installer
    files: [config.toml, cni-conf.json]
    options:
      labels: {app.kubernetes.io/name: cni-installer}
  - name: kube-flannel-cfg
    files: [net-conf.json]
