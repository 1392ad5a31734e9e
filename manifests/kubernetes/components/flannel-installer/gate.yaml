# A pod stays unready while the nodes that answered before it started are silent: see docs/traffic.md.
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
      containers:
        - name: cni-watch
          env:
            - {name: CNI_INSTALLER_PEER_CHECK, value: gate}
