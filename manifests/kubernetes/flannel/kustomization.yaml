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
patches:
  # flanneld waits for the init container, which may have the CPU of both other containers at no cost to scheduling.
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kube-flannel-ds
      spec:
        template:
          spec:
            initContainers:
              - name: cni-install
                resources:
                  requests: {cpu: 300m}
                  limits: {cpu: 300m}
    target:
      kind: DaemonSet
configMapGenerator:
  - name: cni-installer
    files: [config.toml, cni-conf.json]
    options:
      labels: {app.kubernetes.io/name: cni-installer}
  - name: kube-flannel-cfg
    files: [net-conf.json]
