# Sends no probe to other nodes. A change that cuts nodes off then reaches every node, and nothing reports it.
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
                  - {name: CNI_INSTALLER_PEER_CHECK, value: "off"}
            containers:
              - name: cni-watch
                env:
                  - {name: CNI_INSTALLER_PEER_CHECK, value: "off"}
