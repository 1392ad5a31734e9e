apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: chosen-by-the-target
spec:
  # `watch` is not ready until its settings are applied. So a rollout stops at the first node if they are broken, cannot
  # be met, or hold a config that fails the trial. What the trial cannot see, or does not try, rolls on: see docs/trial.md.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # In flannel's pod this follows the few seconds for which the gate waits: see docs/traffic.md.
  minReadySeconds: 5
  template:
    spec:
      # The cluster's DNS needs the pod network, which needs us.
      dnsPolicy: Default
      initContainers:
        - name: cni-install
          image: cni-installer
          # --keep-last-good is a flag, since it has to work when the settings file is broken.
          args:
            - install
            - --config=/etc/cni-installer/config.toml
            - --keep-last-good
            - --require-pin
          env:
            # A variable, since an earlier image would reject it as a key of a ConfigMap that both read.
            - {name: CNI_INSTALLER_PEER_CHECK, value: report}
            # The pod states all its settings, so one that you remove is unset on the node. Give both containers the
            # same ones, or each start of the pod counts as a change, and `rollback` has nothing useful to return to.
            - {name: CNI_INSTALLER_REUSE_SETTINGS, value: "false"}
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
            - {name: cni-installer-state, mountPath: /var/lib/cni-installer}
            - {name: cni-installer-settings, mountPath: /etc/cni-installer, readOnly: true}
      containers:
        - name: cni-watch
          image: cni-installer
          args:
            - watch
            - --config=/etc/cni-installer/config.toml
            - --keep-last-good
            - --require-pin
            - --listen=:9740
            - --annotate-node=$(NODE_NAME)
            - --node-condition
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: CNI_INSTALLER_PEER_CHECK, value: report}
            - {name: CNI_INSTALLER_REUSE_SETTINGS, value: "false"}
            # They name the pod on which a refusal or a hold is shown as an Event.
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
          ports:
            - {name: cni-installer, containerPort: 9740}
          # By loopback, since `:9740` is IPv4 and the node's address may not be.
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: cni-installer}
            # Quick to see a probation close, and slow to call a ready pod unready.
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 8
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: cni-installer}
            periodSeconds: 30
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 100m, memory: 50Mi}
            limits: {cpu: 100m, memory: 50Mi}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE]
          volumeMounts:
            - {name: cni-plugin, mountPath: /opt/cni/bin}
            - {name: cni-installer-state, mountPath: /var/lib/cni-installer}
            - {name: cni-installer-settings, mountPath: /etc/cni-installer, readOnly: true}
      volumes:
        - name: cni-installer-state
          hostPath: {path: /var/lib/cni-installer, type: DirectoryOrCreate}
        - name: cni-installer-settings
          configMap: {name: cni-installer}
