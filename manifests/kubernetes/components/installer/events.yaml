# Lets `cni-watch` show a refusal or a hold in `kubectl describe pod`. Everything else works without this.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cni-installer-events
  labels: {app.kubernetes.io/name: cni-installer}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cni-installer-events
  labels: {app.kubernetes.io/name: cni-installer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cni-installer-events}
subjects:
  # The account is that of the DaemonSet, in the binding's own namespace.
  - {kind: ServiceAccount, name: ACCOUNT}
