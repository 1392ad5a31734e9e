# The installer component fills in the two containers.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cni-installer
  labels: {app: cni-installer}
spec:
  selector:
    matchLabels: {app: cni-installer}
  template:
    metadata:
      labels: {app: cni-installer}
    spec:
      serviceAccountName: cni-installer
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # As in flannel's Helm chart, so that it runs wherever that flannel does.
      tolerations:
        - {operator: Exists, effect: NoExecute}
        - {operator: Exists, effect: NoSchedule}
      # The configs are only read, to see which plugins they need. flanneld's subnet file tells which routes are its peers'.
      initContainers:
        - name: cni-install
          volumeMounts:
            - {name: cni, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: run, mountPath: /run/flannel, readOnly: true}
      containers:
        - name: cni-watch
          volumeMounts:
            - {name: cni, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: run, mountPath: /run/flannel, readOnly: true}
      volumes:
        - name: cni-plugin
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
