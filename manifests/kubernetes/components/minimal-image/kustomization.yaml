# Runs the image whose tag ends in `-minimal`, and asks for only the five plugins that it holds.
# It adds to the tag in components/image, so it cannot follow a digest there.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: DaemonSet
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: chosen-by-the-target
        annotations: {cni-installer/image-variant: minimal}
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
                  - {name: CNI_INSTALLER_ONLY, value: "bridge,flannel,host-local,loopback,portmap"}
            containers:
              - name: cni-watch
                env:
                  - {name: CNI_INSTALLER_ONLY, value: "bridge,flannel,host-local,loopback,portmap"}
# An index past the end appends. Unlike `images:`, this need not know what you have named the image.
replacements:
  - source: {kind: DaemonSet, fieldPath: metadata.annotations.cni-installer/image-variant}
    targets:
      - select: {kind: DaemonSet}
        reject: [{name: cni-installer-prepull}, {name: cni-installer-cleanup}]
        fieldPaths:
          - spec.template.spec.initContainers.[name=cni-install].image
          - spec.template.spec.containers.[name=cni-watch].image
        options: {delimiter: "-", index: 99}
      - select: {kind: DaemonSet}
        reject: [{name: kube-flannel-ds}, {name: cni-installer}]
        fieldPaths: [spec.template.spec.initContainers.0.image]
        options: {delimiter: "-", index: 99}
