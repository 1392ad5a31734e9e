# Reports lost traffic between nodes, and holds no rollout for it. A change of the tunnel's port or VNI needs this.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: DaemonSet
      name: kube-flannel-ds|cni-installer
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: chosen-by-the-target
      spec:
        template:
          spec:
            initContainers:
              - name: cni-install
                env:
                  - {name: CNI_INSTALLER_PEER_CHECK, value: report}
            containers:
              - name: cni-watch
                env:
                  - {name: CNI_INSTALLER_PEER_CHECK, value: report}
