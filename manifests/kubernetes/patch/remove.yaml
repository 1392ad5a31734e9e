# Removes flannel's two copy containers, and what the API server added to the export.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
  creationTimestamp: null
  generation: null
  resourceVersion: null
  uid: null
spec:
  template:
    spec:
      initContainers:
        - name: install-cni-plugin
          $patch: delete
        - name: install-cni
          $patch: delete
status: null
