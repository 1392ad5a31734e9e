# The init container gives a throwaway pod a network before it publishes a config: see docs/trial.md.
# The sidecar, which listens on a port, needs none of this: it honours the verdict that is kept in the state dir.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
spec:
  template:
    spec:
      initContainers:
        - name: cni-install
          securityContext:
            # containerd's profile denies `mount`. Kubernetes before 1.30 lacks the field: add the before-1.30 component.
            appArmorProfile: {type: Unconfined}
            capabilities:
              # SYS_ADMIN makes the namespaces and their mounts, and NET_ADMIN the links in them.
              add: [CHOWN, DAC_OVERRIDE, NET_ADMIN, SYS_ADMIN]
