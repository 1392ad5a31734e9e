{{- $name := include "cni-installer.name" . }}
{{- $files := include "cni-installer.files" . | fromJson }}
{{- $publishes := include "cni-installer.publishes" . }}
{{- $installTries := include "cni-installer.tries" . }}
{{- /* The sidecar can honour the init container's verdict only until a config or a plugin changes, as flannel's copy may. */}}
{{- $watchNeedsVerdicts := or .Values.liveReload (and .Values.trial.required (not .Values.flanneld.enabled)) }}
{{- $watchTries := and $installTries $watchNeedsVerdicts }}
{{- include "cni-installer.check" . }}

{{- /*
Each pod carries its settings in annotations, which a downwardAPI volume turns into files. A ConfigMap cannot stage a
change. Under a fixed name, every running watcher would apply an edit at once, untried. Under a hashed name, Helm would
delete the one that the pods not yet replaced still mount, and that `kubectl rollout undo` needs.
*/}}
{{- $annotations := dict }}
{{- if not .Values.liveReload }}
  {{- $_ := set $annotations "checksum/settings" (toJson $files | sha256sum) }}
  {{- range $file, $text := $files }}
    {{- $_ := set $annotations (print "files.cni-installer/" $file) $text }}
  {{- end }}
{{- end }}
{{- if .Values.flanneld.enabled }}
  {{- $_ := set $annotations "checksum/net-conf" (include "cni-installer.netConf" . | sha256sum) }}
  {{- $_ := set $annotations "kubectl.kubernetes.io/default-container" "kube-flannel" }}
{{- end }}
{{- if not (include "cni-installer.hasAppArmorField" .) }}
  {{- range $container, $tries := dict "cni-install" $installTries "cni-watch" $watchTries }}
    {{- if $tries }}
      {{- $_ := set $annotations (print "container.apparmor.security.beta.kubernetes.io/" $container) "unconfined" }}
    {{- end }}
  {{- end }}
{{- end -}}

apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "cni-installer.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cni-installer.selector" . | nindent 6 }}
  {{- /* `watch` is not ready until its settings are applied, so a rollout stops at the first node that refuses them. */}}
  updateStrategy:
    type: {{ .Values.rollout.type }}
    {{- if eq .Values.rollout.type "RollingUpdate" }}
    rollingUpdate: {maxUnavailable: {{ toJson .Values.rollout.maxUnavailable }}, maxSurge: 0}
    {{- end }}
  {{- /* The API server drops a zero, which would then look like drift. */}}
  {{- with int .Values.rollout.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "cni-installer.selector" . | fromYaml) .Values.podLabels (dict "app" "cni-installer") | toYaml | nindent 8 }}
      {{- with merge $annotations .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- if not (or .Values.reportToNode .Values.flanneld.enabled) }}
      automountServiceAccountToken: false
      {{- end }}
      hostNetwork: true
      {{- /* The cluster's DNS needs the pod network, which needs us. */}}
      dnsPolicy: Default
      {{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      initContainers:
        {{- with .Values.extraInitContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        - name: cni-install
          args:
            - install
            {{- include "cni-installer.flags" . | nindent 12 }}
          env:
            {{- include "cni-installer.env" . | trim | nindent 12 }}
            {{- if .Values.flanneld.enabled }}
            - name: POD_REVISION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}
            {{- end }}
          resources: {{ include "cni-installer.installResources" . }}
          {{- include "cni-installer.container" (dict "top" . "tries" $installTries) | nindent 10 }}
      containers:
        {{- if include "cni-installer.hasSidecar" . }}
        - name: cni-watch
          args:
            - watch
            {{- include "cni-installer.flags" . | nindent 12 }}
            - "--listen={{ .Values.listen.address }}:{{ int .Values.listen.port }}"
            {{- if .Values.reportToNode }}
            - --annotate-node=$(NODE_NAME)
            - --node-condition
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- include "cni-installer.env" . | trim | nindent 12 }}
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
            - {name: cni-installer, containerPort: {{ int .Values.listen.port }}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: cni-installer}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 8
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: cni-installer}
            periodSeconds: 30
            timeoutSeconds: 5
          resources: {{ .Values.resources.watch | default dict | toJson }}
          {{- include "cni-installer.container" (dict "top" . "tries" $watchTries) | nindent 10 }}
        {{- end }}
        {{- if .Values.flanneld.enabled }}
        - {{ include "cni-installer.flanneld" . | indent 10 | trim }}
        {{- end }}
      volumes:
        - name: cni-plugin
          hostPath: {path: {{ quote .Values.directories.bin }}, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: {{ quote .Values.directories.conf }}, type: DirectoryOrCreate}
        - name: cni-installer-state
          hostPath: {path: {{ quote .Values.directories.state }}, type: DirectoryOrCreate}
        - name: cni-installer-settings
          {{- if .Values.liveReload }}
          configMap: {name: {{ $name }}}
          {{- else }}
          downwardAPI:
            items:
              {{- range $file, $_ := $files }}
              - path: {{ quote $file }}
                fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['files.cni-installer/{{ $file }}']"}
              {{- end }}
          {{- end }}
        {{- if $publishes }}
        {{- /* The leases show whether renaming the network would hand out addresses that are in use. */}}
        - name: cni-runtime-state
          hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}
        {{- end }}
        {{- if or (include "cni-installer.mountsRun" .) .Values.flanneld.enabled }}
        - name: run
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
        {{- end }}
        {{- if .Values.flanneld.enabled }}
        - name: flannel-cfg
          configMap: {name: {{ $name }}-flanneld}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
