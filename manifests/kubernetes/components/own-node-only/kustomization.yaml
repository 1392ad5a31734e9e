# Lets each pod change only the Node that it runs on, which a role cannot say. It needs Kubernetes 1.30.
# flanneld shares the pod's account, and patches no other Node either.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - policy.yaml
replacements:
  - source: {kind: DaemonSet, fieldPath: spec.template.spec.serviceAccountName}
    targets:
      - select: {kind: ValidatingAdmissionPolicy, name: cni-installer-own-node-only}
        fieldPaths: ["spec.matchConditions.[name=is-our-account].expression"]
        options: {delimiter: '"', index: 1}
