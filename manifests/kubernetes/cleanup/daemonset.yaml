apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cni-installer-cleanup
  labels: {app: cni-installer-cleanup}
spec:
  selector:
    matchLabels: {app: cni-installer-cleanup}
  template:
    metadata:
      labels: {app: cni-installer-cleanup}
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # It must reach every node that `flannel`, `patch` or `standalone` did.
      tolerations:
        - {operator: Exists, effect: NoExecute}
        - {operator: Exists, effect: NoSchedule}
      initContainers:
        # It fails, and the kubelet tries it again, for as long as pods are attached to the network.
        - name: cni-uninstall
          image: cni-installer
          args: [uninstall]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 200m, memory: 50Mi}
            limits: {cpu: 200m, memory: 50Mi}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # To write in a directory of another user, and to give that user's files back with their owner.
              add: [CHOWN, DAC_OVERRIDE]
          volumeMounts:
            - {name: cni-plugin, mountPath: /opt/cni/bin}
            - {name: cni, mountPath: /etc/cni/net.d}
            - {name: cni-installer-state, mountPath: /var/lib/cni-installer}
            - {name: cni-runtime-state, mountPath: /var/lib/cni, readOnly: true}
      containers:
        # A DaemonSet's pod may not end. It is Ready once the node is clean.
        - name: done
          image: registry.k8s.io/pause:3.10
          resources:
            requests: {cpu: 50m, memory: 20Mi}
            limits: {cpu: 50m, memory: 20Mi}
          securityContext:
            runAsUser: 65535
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
      volumes:
        - name: cni-plugin
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: cni-installer-state
          hostPath: {path: /var/lib/cni-installer, type: DirectoryOrCreate}
        - name: cni-runtime-state
          hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}
