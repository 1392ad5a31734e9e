# Guards the reference plugins beside a flannel that Helm or kubespray manages.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cni-installer
resources:
  - access.yaml
  - daemonset.yaml
components:
  - ../components/installer
  - ../components/image
configMapGenerator:
  - name: cni-installer
    files: [config.toml]
    options:
      labels: {app.kubernetes.io/name: cni-installer}
