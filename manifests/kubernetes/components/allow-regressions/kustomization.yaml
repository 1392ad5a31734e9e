# Publishes a config that takes something from pods, such as their default route, with a warning in place of a refusal.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: DaemonSet
      name: kube-flannel-ds
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kube-flannel-ds
      spec:
        template:
          spec:
            initContainers:
              - name: cni-install
                env:
                  - {name: CNI_INSTALLER_REFUSE_REGRESSIONS, value: "false"}
            containers:
              - name: cni-watch
                env:
                  - {name: CNI_INSTALLER_REFUSE_REGRESSIONS, value: "false"}
