# Takes `cni-watch` out of flannel's pod. Nothing is repaired or reported between pod starts, and no rollout stops.
# List it after the other components, which would patch the sidecar back in. Only before-1.30 comes later.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The API server refuses `standalone` with this, since that pod has no other container.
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
                  # It is the sidecar that publishes a config that was put off, and that ends a probation.
                  - {name: CNI_INSTALLER_CONFLIST_AFTER, $patch: delete}
                  - {name: CNI_INSTALLER_PEER_CHECK, value: "off"}
            containers:
              - {name: cni-watch, $patch: delete}
  # Only the sidecar creates Events.
  - target:
      name: cni-installer-events
    patch: |
      {apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: cni-installer-events}, $patch: delete}
  # After live-reload, this keeps before-1.30 from looking for the sidecar.
  - target:
      kind: DaemonSet
      annotationSelector: cni-installer/trial-in=sidecar
    patch: |
      - {op: remove, path: /metadata/annotations/cni-installer~1trial-in}
