{{- if .Values.liveReload }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cni-installer.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "cni-installer.labels" . | nindent 4 }}
data:
  {{- range $file, $text := include "cni-installer.files" . | fromJson }}
  {{ quote $file }}: {{ toJson $text }}
  {{- end }}
{{- end }}
{{- if .Values.flanneld.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cni-installer.name" . }}-flanneld
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "cni-installer.labels" . | nindent 4 }}
data:
  net-conf.json: |
    {{- include "cni-installer.netConf" . | nindent 4 }}
{{- end }}
