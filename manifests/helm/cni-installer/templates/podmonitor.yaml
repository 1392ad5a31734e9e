{{- if .Values.podMonitor.enabled }}
{{- if eq .Values.listen.address "127.0.0.1" }}
  {{- fail "podMonitor.enabled needs a listen.address that Prometheus can reach, which 127.0.0.1 is not" }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "cni-installer.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge dict .Values.podMonitor.labels (include "cni-installer.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- /* The value of this pod label names the job, which the alert rules expect to be cni-installer. */}}
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "cni-installer.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: cni-installer
      path: /metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      {{- /* So that an alert names the node. */}}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
