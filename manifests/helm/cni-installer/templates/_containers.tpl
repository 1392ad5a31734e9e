{{/* Not empty if the init container runs the trial. */}}
{{- define "cni-installer.tries" -}}
{{- if and .Values.trial.enabled (include "cni-installer.publishes" .) }}true{{ end -}}
{{- end }}

{{/* Not empty if the pod has `cni-watch`. `--reuse-values` from an earlier chart leaves the value out. */}}
{{- define "cni-installer.hasSidecar" -}}
{{- if ne (toString .Values.sidecar) "false" }}true{{ end -}}
{{- end }}

{{/* The file that the first config waits for, if any. Only the sidecar would publish it later. */}}
{{- define "cni-installer.conflistAfter" -}}
{{- if and (include "cni-installer.hasSidecar" .) (include "cni-installer.hasConflist" .) }}{{ .Values.conflistAfter }}{{ end -}}
{{- end }}

{{/* Not empty if the cluster has the field `appArmorProfile`. Before it, there was an annotation. */}}
{{- define "cni-installer.hasAppArmorField" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}true{{ end -}}
{{- end }}

{{/* These are flags, since they have to work when the settings file is refused. */}}
{{- define "cni-installer.flags" -}}
- --config=/etc/cni-installer/config.toml
- --keep-last-good
{{- if not (hasKey .Values.settings "require-pin") }}
- --require-pin
{{- end }}
- {{ print "--bin-dir=" .Values.directories.bin | quote }}
- {{ print "--conf-dir=" .Values.directories.conf | quote }}
- {{ print "--state-dir=" .Values.directories.state | quote }}
{{- end }}

{{/* YAML reads a bare `off` as false. `--reuse-values` from an earlier chart leaves the value out. */}}
{{- define "cni-installer.peerCheck" -}}
{{- if eq (toString .Values.peerCheck) "false" }}off
{{- else if not (include "cni-installer.hasSidecar" .) }}{{ .Values.peerCheck | default "off" }}
{{- else }}{{ .Values.peerCheck | default (ternary "gate" "report" .Values.flanneld.enabled) }}
{{- end }}
{{- end }}

{{/* Not empty if we mount the subnet file's directory. A release that publishes no config may have its own mount. */}}
{{- define "cni-installer.mountsRun" -}}
{{- $isMounted := false }}
{{- range .Values.extraVolumeMounts }}
  {{- $isMounted = or $isMounted (eq (clean .mountPath) "/run/flannel") }}
{{- end }}
{{- if or (include "cni-installer.publishes" .) (not $isMounted) }}true{{ end -}}
{{- end }}

{{- define "cni-installer.env" -}}
{{- with include "cni-installer.conflistAfter" . }}
- {name: CNI_INSTALLER_CONFLIST_AFTER, value: {{ quote . }}}
{{- end }}
{{- /* A variable, so that under liveReload it changes together with the image. */}}
{{- if and .Values.image.minimal (not .Values.settings.only) }}
- {name: CNI_INSTALLER_ONLY, value: "bridge,flannel,host-local,loopback,portmap"}
{{- end }}
{{- if not .Values.trial.enabled }}
- {name: CNI_INSTALLER_TRIAL, value: "off"}
{{- else if .Values.trial.required }}
- {name: CNI_INSTALLER_TRIAL, value: require}
{{- end }}
{{- /* An earlier image would reject these as keys. `--reuse-values` from an earlier chart leaves the value out. */}}
{{- if include "cni-installer.publishes" . }}
- {name: CNI_INSTALLER_REFUSE_REGRESSIONS, value: {{ ne (toString .Values.refuseRegressions) "false" | quote }}}
{{- end }}
- {name: CNI_INSTALLER_PEER_CHECK, value: {{ include "cni-installer.peerCheck" . | quote }}}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- /*
The pod states all its settings, so a value that you remove is unset on the node. This comes last, because patches may
address the variables above by position. It is left out if extraEnv has it, since a name must not appear twice.
*/}}
{{- $reuse := "CNI_INSTALLER_REUSE_SETTINGS" }}
{{- $isGiven := false }}
{{- range .Values.extraEnv }}
  {{- $isGiven = or $isGiven (eq .name $reuse) }}
{{- end }}
{{- if not $isGiven }}
- {name: {{ $reuse }}, value: "false"}
{{- end }}
{{- end }}

{{/* What the installer's two containers share. Takes the chart's context as `top`, and whether this one `tries`. */}}
{{- define "cni-installer.container" -}}
{{- $values := .top.Values -}}
{{- $tag := $values.image.tag | default .top.Chart.AppVersion -}}
{{- $annotation := "cni-installer/image" -}}
{{- if $values.image.minimal -}}
  {{- $tag = print (trimSuffix "-minimal" $tag) "-minimal" -}}
  {{- $annotation = "cni-installer/minimal-image" -}}
{{- end -}}
{{- $image := merge (dict "tag" $tag) $values.image -}}
{{- /* A released chart knows its own image's digest, which says nothing of another tag or repository. */ -}}
{{- $released := get (.top.Chart.Annotations | toJson | fromJson | default dict) $annotation | splitList "@" -}}
{{- if and (not $values.image.tag) (not $values.image.digest) (eq (first $released) $values.image.repository) -}}
  {{- $_ := set $image "digest" (last $released) -}}
{{- end -}}
image: {{ include "cni-installer.image" $image }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsUser: 0
  runAsGroup: 0
  privileged: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  {{- with $values.seLinuxOptions }}
  seLinuxOptions: {{ toJson . }}
  {{- end }}
  {{- /* containerd's profile denies `mount`. */}}
  {{- if and .tries (include "cni-installer.hasAppArmorField" .top) }}
  appArmorProfile: {type: Unconfined}
  {{- end }}
  capabilities:
    drop: [ALL]
    {{- /* Two to write in another user's directory and give its files back, and two for the trial's namespaces and links. */}}
    add: [CHOWN, DAC_OVERRIDE{{ if .tries }}, NET_ADMIN, SYS_ADMIN{{ end }}]
volumeMounts:
  - {name: cni-plugin, mountPath: {{ quote $values.directories.bin }}}
  - {name: cni-installer-state, mountPath: {{ quote $values.directories.state }}}
  - {name: cni-installer-settings, mountPath: /etc/cni-installer, readOnly: true}
  {{- if include "cni-installer.publishes" .top }}
  - {name: cni, mountPath: {{ quote $values.directories.conf }}}
  - {name: cni-runtime-state, mountPath: /var/lib/cni, readOnly: true}
  {{- else }}
  - {name: cni, mountPath: {{ quote $values.directories.conf }}, readOnly: true}
  {{- end }}
  {{- if include "cni-installer.mountsRun" .top }}
  - {name: run, mountPath: /run/flannel, readOnly: true}
  {{- end }}
  {{- with $values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "cni-installer.flanneld" -}}
name: kube-flannel
image: {{ include "cni-installer.image" .Values.flanneld.image }}
command: [/opt/bin/flanneld]
args: {{ append .Values.flanneld.args (printf "--healthz-port=%d" (int .Values.flanneld.healthzPort)) | toJson }}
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
  - {name: healthz, containerPort: {{ int .Values.flanneld.healthzPort }}}
livenessProbe:
  httpGet: {path: /healthz, port: healthz}
  initialDelaySeconds: 10
  periodSeconds: 30
readinessProbe:
  httpGet: {path: /readyz, port: healthz}
  initialDelaySeconds: 5
  periodSeconds: 10
resources: {{ .Values.resources.flanneld | default dict | toJson }}
securityContext:
  privileged: false
  capabilities:
    add: [NET_ADMIN, NET_RAW]
volumeMounts:
  - {name: run, mountPath: /run/flannel}
  - {name: flannel-cfg, mountPath: /etc/kube-flannel, readOnly: true}
  - {name: xtables-lock, mountPath: /run/xtables.lock}
{{- end }}

{{/* The init container's resources. A `cpu` that is left out is like the other one, or else the default. Null means none. */}}
{{- define "cni-installer.installResources" -}}
{{- $given := .Values.resources.install | default dict }}
{{- $cpu := coalesce ($given.requests).cpu ($given.limits).cpu (ternary "300m" "200m" .Values.flanneld.enabled) }}
{{- $resources := dict }}
{{- range $kind, $amounts := $given }}
  {{- $amounts = deepCopy ($amounts | default dict) }}
  {{- if and $amounts (not (hasKey $amounts "cpu")) }}
    {{- $_ := set $amounts "cpu" $cpu }}
  {{- else if kindIs "invalid" $amounts.cpu }}
    {{- $_ := unset $amounts "cpu" }}
  {{- end }}
  {{- $_ := set $resources $kind $amounts }}
{{- end }}
{{- toJson $resources }}
{{- end }}
