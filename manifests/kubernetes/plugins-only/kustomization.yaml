# Gives every node the reference plugins, beside any network such as Calico, Cilium or Multus.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cni-installer
resources:
  - ../standalone
components: []
configMapGenerator:
  - name: cni-installer
    behavior: replace
    files: [config.toml]
