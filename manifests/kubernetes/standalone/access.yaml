apiVersion: v1
kind: Namespace
metadata:
  name: cni-installer
  labels:
    # No lower level admits host paths or the host's network.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cni-installer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cni-installer
rules:
  # For --annotate-node and --node-condition.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cni-installer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cni-installer}
subjects:
  - {kind: ServiceAccount, name: cni-installer, namespace: cni-installer}
