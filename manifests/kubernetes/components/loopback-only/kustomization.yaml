# Serves the sidecar's endpoints on 127.0.0.1 only. The kubelet's probes still pass, and Prometheus cannot scrape.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: DaemonSet
      name: kube-flannel-ds|cni-installer
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: chosen-by-the-target
      spec:
        template:
          spec:
            containers:
              - name: cni-watch
                # A patch replaces the whole list. The rest is as in ../installer/containers.yaml.
                args:
                  - watch
                  - --config=/etc/cni-installer/config.toml
                  - --keep-last-good
                  - --require-pin
                  - --listen=127.0.0.1:9740
                  - --annotate-node=$(NODE_NAME)
                  - --node-condition
