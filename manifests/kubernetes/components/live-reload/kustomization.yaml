# Gives the settings a fixed name, so that an edit reaches every running watcher and no pod restarts.
# No rollout holds an edit back: each node tries it for itself, and keeps its config if the trial fails.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: cni-installer
    behavior: merge
    options:
      disableNameSuffixHash: true
patches:
  # An edit passes no init container, so the sidecar has to run the trial. `standalone` has no config to try.
  - target:
      kind: DaemonSet
      name: kube-flannel-ds
      annotationSelector: cni-installer/trial-in!=none
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kube-flannel-ds
        annotations: {cni-installer/trial-in: sidecar}
      spec:
        template:
          spec:
            containers:
              - name: cni-watch
                securityContext:
                  appArmorProfile: {type: Unconfined}
                  capabilities:
                    add: [CHOWN, DAC_OVERRIDE, NET_ADMIN, SYS_ADMIN]
