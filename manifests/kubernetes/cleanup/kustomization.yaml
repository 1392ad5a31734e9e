# Runs `uninstall` on every node. Delete the DaemonSet that installs first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources:
  - daemonset.yaml
components:
  - ../components/image
