{{/* The name of every object of the release. */}}
{{- define "cni-installer.name" -}}
{{- if contains "cni-installer" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "%s-cni-installer" .Release.Name | trunc 63 | trimSuffix "-" }}
{{- end -}}
{{- end }}

{{- define "cni-installer.selector" -}}
app.kubernetes.io/name: cni-installer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Not for pods, which a new version of the chart would then restart. */}}
{{- define "cni-installer.labels" -}}
{{ include "cni-installer.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | trimAll "-_." }}
{{- end }}

{{/* Takes a repository, a tag and a digest. */}}
{{- define "cni-installer.image" -}}
{{- if .digest -}}
{{ printf "%s@%s" .repository .digest | quote }}
{{- else -}}
{{ printf "%s:%s" .repository .tag | quote }}
{{- end -}}
{{- end }}
