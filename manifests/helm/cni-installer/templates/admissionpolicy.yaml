{{- if .Values.ownNodeOnly }}
{{- $name := include "cni-installer.name" . }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail "ownNodeOnly needs Kubernetes 1.30" }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-own-node-only
  labels:
    {{- include "cni-installer.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-our-account
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  validations:
    {{- /* The API server writes the node's name into each token that is bound to a pod. */}}
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [request.name]
      message: this account may change only the Node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-own-node-only
  labels:
    {{- include "cni-installer.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-own-node-only
  validationActions: [Deny]
{{- end }}
