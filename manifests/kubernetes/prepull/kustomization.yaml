# Pulls the image to every node ahead of a rollout, so that flanneld is not down for the length of a pull.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources:
  - daemonset.yaml
components:
  - ../components/image
