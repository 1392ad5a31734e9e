{{- if .Values.prometheusRule.enabled }}
{{- /* manifests/prometheus/alerts.yaml is a link to files/alerts.yaml. */}}
{{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $unknown := .Values.prometheusRule.without }}
{{- range $group := $groups }}
  {{- $kept := list }}
  {{- range $group.rules }}
    {{- $unknown = without $unknown .alert }}
    {{- if not (has .alert $.Values.prometheusRule.without) }}
      {{- $kept = append $kept . }}
    {{- end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
{{- end }}
{{- with $unknown }}
  {{- fail (printf "prometheusRule.without: there is no alert named %s" (join " or " .)) }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "cni-installer.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge dict .Values.prometheusRule.labels (include "cni-installer.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
