{{/* Refuses values that are wrong only together, which the schema cannot see. */}}
{{- define "cni-installer.check" -}}
{{- if and .Values.trial.required (not .Values.trial.enabled) }}
  {{- fail "trial.required needs trial.enabled" }}
{{- end }}

{{- /* A probation waits for flanneld to start again, which another pod's would not do. */}}
{{- if and (eq (include "cni-installer.peerCheck" .) "gate") (not .Values.flanneld.enabled) }}
  {{- fail "peerCheck=gate needs flanneld.enabled" }}
{{- end }}

{{- if not (include "cni-installer.hasSidecar" .) }}
  {{- if not .Values.flanneld.enabled }}
    {{- fail "sidecar=false needs flanneld.enabled, or the pod would have no container" }}
  {{- end }}
  {{- $needs := dict "liveReload" .Values.liveReload "peerCheck" (ne (include "cni-installer.peerCheck" .) "off") }}
  {{- $_ := set $needs "podMonitor.enabled" .Values.podMonitor.enabled }}
  {{- $_ := set $needs "prometheusRule.enabled" .Values.prometheusRule.enabled }}
  {{- /* The init container would put the config off until flanneld has run, and nobody would publish it then. */}}
  {{- $_ := set $needs "a settings.vars-file in /run/flannel" (hasPrefix "/run/flannel/" (get .Values.settings "vars-file")) }}
  {{- range $value, $isSet := $needs }}
    {{- if $isSet }}
      {{- fail (printf "%s needs the sidecar, which sidecar=false takes away" $value) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- include "cni-installer.checkNetworkPolicies" . }}

{{- if .Values.flanneld.enabled }}
  {{- if .Values.pluginsOnly }}
    {{- fail "pluginsOnly installs no network, so flanneld.enabled must be false" }}
  {{- end }}
  {{- if eq (int .Values.flanneld.healthzPort) (int .Values.listen.port) }}
    {{- fail "flanneld.healthzPort and listen.port are both on the node's network, so they must differ" }}
  {{- end }}
  {{- if not (or .Values.flanneld.netConf.Network .Values.flanneld.netConf.IPv6Network) }}
    {{- fail "set flanneld.netConf.Network or IPv6Network to the cluster's pod CIDR" }}
  {{- end }}
  {{- if and .Values.flanneld.netConf.IPv6Network (not .Values.flanneld.netConf.EnableIPv6) }}
    {{- fail "flanneld ignores flanneld.netConf.IPv6Network while IPv6 is off; set flanneld.netConf.EnableIPv6=true" }}
  {{- end }}
{{- end }}

{{- $mounted := list }}
{{- $container := include "cni-installer.container" (dict "top" . "tries" false) | fromYaml }}
{{- range $container.volumeMounts }}
  {{- if has (clean .mountPath) $mounted }}
    {{- fail (printf "%s would be mounted twice; change it in directories or extraVolumeMounts" .mountPath) }}
  {{- end }}
  {{- $mounted = append $mounted (clean .mountPath) }}
{{- end }}

{{- /* A config would wait for such a file for ever, in a pod that is Ready. */}}
{{- $awaited := dict "settings.vars-file" (get .Values.settings "vars-file") "conflistAfter" (include "cni-installer.conflistAfter" .) }}
{{- range $key, $file := $awaited }}
  {{- $isSeen := not $file }}
  {{- range $mounted }}
    {{- $isSeen = or $isSeen (hasPrefix (print . "/") (print (clean $file) "/")) }}
  {{- end }}
  {{- if not $isSeen }}
    {{- fail (printf "the pod cannot see %s, which %s names; mount its directory with extraVolumes and extraVolumeMounts" $file $key) }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
flannel's chart can run kube-network-policies beside flanneld, and ours cannot. So a release that is about to take flanneld
over is refused in a cluster that has network policies, until the operator has said that it need not enforce them.
*/}}
{{- define "cni-installer.checkNetworkPolicies" -}}
{{- $choice := toString (.Values.netpol | default dict).enabled }}
{{- $remedy := "keep flannel's chart and leave flanneld.enabled false; or, once another program enforces the policies or none needs to, set netpol.enabled=false" }}
{{- if eq $choice "true" }}
  {{- fail (print "netpol.enabled is a value of flannel's chart, and this chart enforces no network policies; " $remedy) }}
{{- end }}
{{- if and .Values.flanneld.enabled (ne $choice "false") }}
  {{- $runsFlanneld := lookup "v1" "ConfigMap" .Release.Namespace (print (include "cni-installer.name" .) "-flanneld") }}
  {{- if and (not $runsFlanneld) (lookup "networking.k8s.io/v1" "NetworkPolicy" "" "").items }}
    {{- fail (print "the cluster has network policies, which flannel's chart may have enforced, and which this chart would not; " $remedy) }}
  {{- end }}
{{- end }}
{{- end }}
