# A pod stays unready while the nodes that answered before it started are silent, or the node has a new error:
# see docs/traffic.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
spec:
  template:
    spec:
      initContainers:
        - name: cni-install
          env:
            - {name: CNI_INSTALLER_PEER_CHECK, value: gate}
            # The label returns with `kubectl rollout undo`, so the node knows an undo, and never holds it.
            - name: POD_REVISION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}
      containers:
        - name: cni-watch
          env:
            - {name: CNI_INSTALLER_PEER_CHECK, value: gate}
