# `flannel`, with a plugin that ships only in a container image. Change the image here, and its paths in plugin.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../flannel
patches:
  - path: plugin.yaml
    target:
      kind: DaemonSet
      name: kube-flannel-ds
images:
  # Pin it by digest: nothing else vouches for the program. A new digest rolls the new plugin out.
  - name: my-plugin
    newName: registry.example/my-plugin
    digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
