image:
  # A released chart names its own image. In a checkout, name the one that you built and pushed.
  repository: registry.example/cni-installer
  # Empty for the chart's appVersion, which a released chart pins by digest.
  tag: ""
  # sha256:…, which wins over the tag.
  digest: ""
  # Adds `-minimal` to the tag, and asks for only the five plugins that this image holds, unless `settings.only` is set.
  minimal: false
imagePullSecrets: []

# The keys of the installer's settings file, under their own names: see docs/interface.md.
settings:
  # Keep the versions spelled out: without them a node stays on what it has, and `helm rollback` would not go back.
  # They are the ones that the image bundles by default.
  plugins-version: v1.9.1
  flannel-version: v1.9.1-flannel3

# Installs just the reference plugins, beside any other network such as Calico, Cilium or Multus. It writes no config, and
# accepts another installer's working copy of each plugin, or of those in `settings.if-missing` if you set that.
pluginsOnly: false

# The text of the pod network's config. `settings.no-conflist: true` leaves that file to others.
conflist: |
  {
    "name": "cbr0",
    "cniVersion": "0.3.1",
    "plugins": [
      {
        "type": "flannel",
        "delegate": {
          "hairpinMode": true,
          "isDefaultGateway": true
        }
      },
      {
        "type": "portmap",
        "capabilities": {
          "portMappings": true
        }
      }
    ]
  }
# A config makes the node Ready, so the first one waits for this file, which flanneld writes. Empty for no wait.
conflistAfter: /run/flannel/subnet.env

# The text of each further config, by file name, such as 20-storage.conflist.
networks: {}
# With no-conflist and no networks, the pod cannot write the conf dir. Set this for the upgrade that drops the last network.
withdrawNetworks: false
# Further plugins, by name. Each has the `url`, `sha256`, `version` and `only` of a [source.NAME] table.
sources: {}

# On the node. The containers see them at the same paths, so the record holds paths that are true on the host.
directories:
  bin: /opt/cni/bin
  conf: /etc/cni/net.d
  state: /var/lib/cni-installer

# A throwaway pod must get a network from a config before it is installed: see docs/trial.md.
trial:
  # Gives the init container SYS_ADMIN and NET_ADMIN, and no AppArmor profile.
  enabled: true
  # Also refuse a config that cannot be tried. Beside flannel's chart, the sidecar then gets those privileges too.
  required: false

# Refuses a config that takes something from pods, such as their default route. With false, that only draws a warning.
refuseRegressions: true

# Probes other nodes: see docs/traffic.md. `report` tells of lost traffic, `gate` also stops a rollout that cuts a node
# off, and `off` sends nothing. Empty for `gate` with flanneld in the pod, and for `report` without.
peerCheck: ""

# With false, which needs flanneld in the pod, only the init container runs. Nothing is repaired or reported between pod
# starts, no rollout stops, and `conflistAfter` has no effect.
sidecar: true

# Applies a change of the settings or configs on every node at once, with no restart and no rollout to stop it.
# The sidecar then gets the trial's privileges too.
liveReload: false

# Runs flanneld in the same pod, in place of flannel's own chart.
flanneld:
  enabled: false
  image:
    repository: ghcr.io/flannel-io/flannel
    tag: v0.28.9
    digest: ""
  args: [--ip-masq, --kube-subnet-mgr]
  healthzPort: 8081
  # flanneld's net-conf.json. `Network` is the cluster's pod CIDR. An `IPv6Network` needs `EnableIPv6: true`.
  netConf:
    Network: 10.244.0.0/16
    EnableNFTables: false
    # For vxlan, the chart adds `Port: 8472` unless you name another.
    Backend:
      Type: vxlan

# This chart enforces no network policies, unlike flannel's with `netpol.enabled`. In a cluster that has policies, it takes
# flanneld over only if you set this to false. It refuses true.
netpol:
  enabled: null

# Limits equal to requests, in every container, make the pod Guaranteed.
resources:
  # Its `cpu` defaults to 200m, or with flanneld, which waits for it, to 300m: what the pod reserves anyway.
  # One that you give counts for both. `limits: {cpu: null}` lifts the limit.
  install:
    requests: {memory: 50Mi}
    limits: {memory: 50Mi}
  watch:
    requests: {cpu: 100m, memory: 50Mi}
    limits: {cpu: 100m, memory: 50Mi}
  # flanneld's needs grow with the cluster. `limits: null` lifts them.
  flanneld:
    requests: {cpu: 200m, memory: 200Mi}
    limits: {cpu: 200m, memory: 200Mi}

# For the installer's two containers. A host that enforces SELinux needs {type: spc_t}.
seLinuxOptions: {}

# The probes and metrics, on the node's network.
listen:
  # Empty for every IPv4 address, "[::]" for IPv6 too, or 127.0.0.1.
  address: ""
  port: 9740

# Keeps the annotations and the condition CNIProblem on each Node, with a role that may patch nodes/status.
# It also shows a refusal or a hold as an Event on the pod, with a role that may create Events.
reportToNode: true
# An admission policy lets each pod, flanneld included, change only the Node that it runs on. It needs Kubernetes 1.30.
ownNodeOnly: false

rollout:
  # With OnDelete, a node takes a change only when its pod is deleted.
  type: RollingUpdate
  # A refused change stops after this many nodes. For the gate, keep it at 4 or less, and at most a third of the cluster.
  maxUnavailable: 1
  minReadySeconds: 5

# As in flannel's chart, so that it runs wherever that flannel does.
tolerations:
  - {operator: Exists, effect: NoExecute}
  - {operator: Exists, effect: NoSchedule}
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
priorityClassName: system-node-critical
podAnnotations: {}
podLabels: {}

# They run before the installer's, as one that copies a plugin out of its image must.
extraInitContainers: []
extraVolumes: []
# For both of the installer's containers.
extraVolumeMounts: []
extraEnv: []

# These two need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
  # Empty for Prometheus's own.
  interval: ""
prometheusRule:
  enabled: false
  labels: {}
  # Names of alerts to leave out.
  without: []
