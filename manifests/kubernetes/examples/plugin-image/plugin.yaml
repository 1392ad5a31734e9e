# The containers are addressed by position, since only this kind of patch can add to `args`. These two steps fail the
# build if the positions are not what the others expect.
- {op: test, path: /spec/template/spec/initContainers/0/name, value: cni-install}
- {op: test, path: /spec/template/spec/containers/0/name, value: cni-watch}

- op: add
  path: /spec/template/spec/volumes/-
  value: {name: extra-plugins, emptyDir: {}}

# Both need the flag. Each container states all the settings, so a watcher without it would give the plugin up.
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --plugin=my-plugin=/extra-plugins/my-plugin}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --plugin=my-plugin=/extra-plugins/my-plugin}
- op: add
  path: /spec/template/spec/initContainers/0/volumeMounts/-
  value: {name: extra-plugins, mountPath: /extra-plugins, readOnly: true}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: extra-plugins, mountPath: /extra-plugins, readOnly: true}

# It runs before `cni-install`, and mounts nothing of the node's. The image needs a `cp`.
- op: add
  path: /spec/template/spec/initContainers/0
  value:
    name: copy-my-plugin
    image: my-plugin
    command: [cp, -f, /my-plugin, /extra-plugins/my-plugin]
    # Limits equal to requests keep the pod Guaranteed.
    resources:
      requests: {cpu: 200m, memory: 50Mi}
      limits: {cpu: 200m, memory: 50Mi}
    securityContext:
      runAsUser: 65535
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      seccompProfile: {type: RuntimeDefault}
      capabilities:
        drop: [ALL]
    volumeMounts:
      - {name: extra-plugins, mountPath: /extra-plugins}
