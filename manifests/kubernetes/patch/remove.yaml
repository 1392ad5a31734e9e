# Removes flannel's two copy containers, a limit that they did not have, and what the API server added to the export.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
  # The next patch removes this, and would fail on flannel's manifest, which lacks it. Null does not remove an annotation.
  annotations: {deprecated.daemonset.template.generation: "0"}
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
        # flanneld waits for it, and has no limit that would make the pod Guaranteed.
        - name: cni-install
          resources:
            limits: {cpu: null}
status: null
