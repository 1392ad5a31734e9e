{{/* Not empty if the installer writes the pod network's config. */}}
{{- define "cni-installer.hasConflist" -}}
{{- if not (or .Values.pluginsOnly (get .Values.settings "no-conflist")) }}true{{ end -}}
{{- end }}

{{/* Not empty if the installer writes to the conf dir. */}}
{{- define "cni-installer.publishes" -}}
{{- if or .Values.networks .Values.withdrawNetworks (include "cni-installer.hasConflist" .) }}true{{ end -}}
{{- end }}

{{/* The settings file. JSON's strings, booleans and lists are valid TOML, and `range` sorts by key. */}}
{{- define "cni-installer.toml" -}}
{{- $settings := deepCopy .Values.settings -}}
{{- if .Values.pluginsOnly -}}
  {{- $_ := set $settings "no-conflist" true -}}
  {{- $_ := set $settings "if-missing" (get $settings "if-missing" | default (list "*")) -}}
{{- end -}}
{{- if include "cni-installer.hasConflist" . -}}
  {{- $_ := set $settings "conflist" "cni-conf.json" -}}
{{- end -}}
{{- with .Values.networks -}}
  {{- $_ := set $settings "network" (keys . | sortAlpha) -}}
{{- end -}}

{{- /* flannel's chart copies its plugin at each pod start, whatever its values, so we must not insist on our bytes. */ -}}
{{- if not .Values.flanneld.enabled -}}
  {{- $skip := get $settings "skip" | default list -}}
  {{- if not (include "cni-installer.publishes" .) -}}
    {{- $_ := set $settings "skip" (append $skip "flannel" | uniq) -}}
    {{- $_ := unset $settings "flannel-version" -}}
  {{- else if not (has "flannel" $skip) -}}
    {{- $_ := set $settings "if-missing" (append (get $settings "if-missing" | default list) "flannel" | uniq) -}}
  {{- end -}}
{{- end -}}

{{- range $key, $value := $settings -}}
{{ $key }} = {{ toRawJson $value }}
{{ end -}}
{{- range $name, $source := .Values.sources }}
[source.{{ toRawJson $name }}]
{{ range $key, $value := $source -}}
{{ $key }} = {{ toRawJson $value }}
{{ end -}}
{{- end -}}
{{- end }}

{{/* The text of each file in /etc/cni-installer, by name, as JSON. */}}
{{- define "cni-installer.files" -}}
{{- $files := deepCopy .Values.networks -}}
{{- $_ := set $files "config.toml" (include "cni-installer.toml" .) -}}
{{- if include "cni-installer.hasConflist" . -}}
  {{- $_ := set $files "cni-conf.json" .Values.conflist -}}
{{- end -}}
{{- toJson $files -}}
{{- end }}

{{/*
flanneld's net-conf.json. It always names VXLAN's port, because flanneld otherwise keeps whatever port its link has, and a
rollback of a new port would change nothing. The values cannot hold that default, since other back ends have other ports.
*/}}
{{- define "cni-installer.netConf" -}}
{{- $netConf := deepCopy .Values.flanneld.netConf -}}
{{- $backend := $netConf.Backend | default dict -}}
{{- /* flanneld reads a key in any case. */ -}}
{{- if and (eq (toString $backend.Type) "vxlan") (not (or $backend.Port $backend.port $backend.PORT)) -}}
  {{- $_ := set (unset (unset $backend "port") "PORT") "Port" 8472 -}}
{{- end -}}
{{- toPrettyJson $netConf -}}
{{- end }}
