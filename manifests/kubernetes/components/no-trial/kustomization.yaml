# Turns the trial off, and takes its privileges away. A valid config that fails every pod then reaches every node.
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
        # Keeps a later component from giving them back.
        annotations: {cni-installer/trial-in: none}
      spec:
        template:
          spec:
            initContainers:
              - name: cni-install
                env:
                  - {name: CNI_INSTALLER_TRIAL, value: "off"}
                securityContext:
                  appArmorProfile: null
                  capabilities:
                    add: [CHOWN, DAC_OVERRIDE]
            containers:
              - name: cni-watch
                env:
                  - {name: CNI_INSTALLER_TRIAL, value: "off"}
                securityContext:
                  appArmorProfile: null
                  capabilities:
                    add: [CHOWN, DAC_OVERRIDE]
