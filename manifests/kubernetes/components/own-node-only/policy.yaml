apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cni-installer-own-node-only
  labels: {app.kubernetes.io/name: cni-installer}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    # In any namespace, since kustomize sets that only after a component has run.
    - name: is-our-account
      expression: request.userInfo.username.startsWith('system:serviceaccount:') && request.userInfo.username.endsWith(':' + "ACCOUNT")
  validations:
    # The API server writes the node's name into each token that is bound to a pod.
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [request.name]
      message: this account may change only the Node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cni-installer-own-node-only
  labels: {app.kubernetes.io/name: cni-installer}
spec:
  policyName: cni-installer-own-node-only
  validationActions: [Deny]
