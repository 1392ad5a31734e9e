# The one place that names the installer's image. Set it to the image that you built and pushed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: cni-installer
    newName: registry.example/cni-installer
    newTag: 0.4.0
