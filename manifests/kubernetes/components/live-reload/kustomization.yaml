# Gives the settings a fixed name, so that an edit reaches every running watcher and no pod restarts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: cni-installer
    behavior: merge
    options:
      disableNameSuffixHash: true
