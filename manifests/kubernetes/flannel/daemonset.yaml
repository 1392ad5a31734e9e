# flanneld alone. The flannel-installer component adds our two containers.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
  labels: {app: flannel, tier: node}
spec:
  selector:
    matchLabels: {app: flannel}
  template:
    metadata:
      labels: {app: flannel, tier: node}
    spec:
      serviceAccountName: flannel
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: kube-flannel
          image: ghcr.io/flannel-io/flannel:v0.28.9
          command: [/opt/bin/flanneld]
          args: [--ip-masq, --kube-subnet-mgr, --healthz-port=8081]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: EVENT_QUEUE_DEPTH, value: "5000"}
            - {name: CONT_WHEN_CACHE_NOT_READY, value: "false"}
          ports:
            - {name: healthz, containerPort: 8081}
          # As in flannel's own manifest. /healthz answers from the start, and /readyz once the subnet file is written.
          livenessProbe:
            httpGet: {path: /healthz, port: healthz}
            initialDelaySeconds: 10
            periodSeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: healthz}
            initialDelaySeconds: 5
            periodSeconds: 10
          # Limits equal to requests, in every container, make the pod Guaranteed.
          resources:
            requests: {cpu: 200m, memory: 200Mi}
            limits: {cpu: 200m, memory: 200Mi}
          securityContext:
            privileged: false
            capabilities:
              add: [NET_ADMIN, NET_RAW]
          volumeMounts:
            - {name: run, mountPath: /run/flannel}
            - {name: flannel-cfg, mountPath: /etc/kube-flannel, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: run
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
        - name: cni-plugin
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: flannel-cfg
          configMap: {name: kube-flannel-cfg}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
