# For Kubernetes before 1.30, which has an annotation in place of the field `appArmorProfile`. List it last.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: DaemonSet
      name: kube-flannel-ds
      annotationSelector: cni-installer/trial-in!=none
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kube-flannel-ds
      spec:
        template:
          metadata:
            annotations: {container.apparmor.security.beta.kubernetes.io/cni-install: unconfined}
          spec:
            initContainers:
              - name: cni-install
                securityContext: {appArmorProfile: null}
  - target:
      kind: DaemonSet
      name: kube-flannel-ds
      annotationSelector: cni-installer/trial-in=sidecar
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kube-flannel-ds
      spec:
        template:
          metadata:
            annotations: {container.apparmor.security.beta.kubernetes.io/cni-watch: unconfined}
          spec:
            containers:
              - name: cni-watch
                securityContext: {appArmorProfile: null}
