# Lifts flanneld's limits, since its needs grow with the number of nodes. The pod becomes Burstable.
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
            containers:
              - name: kube-flannel
                resources:
                  limits: null
