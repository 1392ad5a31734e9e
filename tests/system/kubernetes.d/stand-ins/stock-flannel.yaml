# A stand-in for a cluster's existing flannel: the stock names and copy containers, the release's two-label selector,
# and a network config and resources of its own, which the patch has to keep.
apiVersion: v1
kind: ConfigMap
metadata: {name: kube-flannel-cfg, namespace: kube-flannel}
data:
  cni-conf.json: |
    {"name": "cbr0", "cniVersion": "0.4.0", "plugins": [{"type": "flannel", "delegate": {"isDefaultGateway": true}}]}
  net-conf.json: |
    {"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-flannel-ds, namespace: kube-flannel}
spec:
  selector:
    matchLabels: {app: flannel, k8s-app: flannel}
  template:
    metadata:
      labels: {app: flannel, k8s-app: flannel, tier: node}
    spec:
      serviceAccountName: flannel
      hostNetwork: true
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      initContainers:
        - name: install-cni-plugin
          image: localhost/stand-in-flannel:test
          command: [cp, -f, /flannel, /opt/cni/bin/flannel]
          volumeMounts:
            - {name: cni-plugin, mountPath: /opt/cni/bin}
        - name: install-cni
          image: localhost/stand-in-flannel:test
          command: [cp, -f, /etc/kube-flannel/cni-conf.json, /etc/cni/net.d/10-flannel.conflist]
          volumeMounts:
            - {name: cni, mountPath: /etc/cni/net.d}
            - {name: flannel-cfg, mountPath: /etc/kube-flannel/}
      containers:
        - name: kube-flannel
          image: localhost/stand-in-flannel:test
          command: [/opt/bin/flanneld]
          resources:
            requests: {cpu: 130m, memory: 70Mi}
          securityContext:
            capabilities:
              add: [NET_ADMIN, NET_RAW]
          volumeMounts:
            - {name: run, mountPath: /run/flannel}
            - {name: flannel-cfg, mountPath: /etc/kube-flannel/}
      volumes:
        - {name: run, hostPath: {path: /run/flannel}}
        - {name: cni-plugin, hostPath: {path: /opt/cni/bin}}
        - {name: cni, hostPath: {path: /etc/cni/net.d}}
        - {name: flannel-cfg, configMap: {name: kube-flannel-cfg}}
