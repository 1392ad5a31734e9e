apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cni-installer-prepull
  labels: {app: cni-installer-prepull}
spec:
  selector:
    matchLabels: {app: cni-installer-prepull}
  template:
    metadata:
      labels: {app: cni-installer-prepull}
    spec:
      automountServiceAccountToken: false
      # So that it also runs on a node whose pod network is down.
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux}
      # It must reach every node that `flannel`, `patch` or `standalone` does.
      tolerations:
        - {operator: Exists, effect: NoExecute}
        - {operator: Exists, effect: NoSchedule}
      securityContext:
        runAsUser: 65535
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: pull
          image: cni-installer
          args: [--version]
          resources:
            requests: {cpu: 50m, memory: 20Mi}
            limits: {cpu: 50m, memory: 20Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      containers:
        # A DaemonSet's pod may not end. It is Ready once the image has run on the node.
        - name: done
          image: registry.k8s.io/pause:3.10
          resources:
            requests: {cpu: 50m, memory: 20Mi}
            limits: {cpu: 50m, memory: 20Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
