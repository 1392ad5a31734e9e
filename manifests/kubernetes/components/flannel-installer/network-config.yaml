apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
spec:
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: kube-flannel
    spec:
      # A config makes the node Ready, so the first one waits until flanneld has a subnet to hand out.
      # refuse-regressions is a variable, since an earlier image would reject it as a key of a ConfigMap that both read.
      initContainers:
        - name: cni-install
          env:
            - {name: CNI_INSTALLER_CONFLIST_AFTER, value: /run/flannel/subnet.env}
            - {name: CNI_INSTALLER_REFUSE_REGRESSIONS, value: "true"}
          volumeMounts:
            - {name: cni, mountPath: /etc/cni/net.d}
            - {name: run, mountPath: /run/flannel, readOnly: true}
            - {name: cni-runtime-state, mountPath: /var/lib/cni, readOnly: true}
      containers:
        - name: cni-watch
          env:
            - {name: CNI_INSTALLER_CONFLIST_AFTER, value: /run/flannel/subnet.env}
            - {name: CNI_INSTALLER_REFUSE_REGRESSIONS, value: "true"}
          volumeMounts:
            - {name: cni, mountPath: /etc/cni/net.d}
            - {name: run, mountPath: /run/flannel, readOnly: true}
            - {name: cni-runtime-state, mountPath: /var/lib/cni, readOnly: true}
      volumes:
        # The leases show whether renaming the network would hand out addresses that are in use.
        - name: cni-runtime-state
          hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}
