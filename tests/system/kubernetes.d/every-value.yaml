# A value other than the default for every key of the chart, but for those that turn another off.
image:
  repository: registry.test:5000/team/cni-installer
  tag: ignored
  digest: sha256:1111111111111111111111111111111111111111111111111111111111111111
  minimal: true
imagePullSecrets: [{name: registry}]
settings:
  plugins-version: v1.3.0
  plugins-sha256: ["2222222222222222222222222222222222222222222222222222222222222222"]
  flannel-sha256: ["3333333333333333333333333333333333333333333333333333333333333333"]
  skip: [dhcp]
  if-missing: [portmap]
  prune: true
  conflist-name: 05-pods.conflist
  conflist-mode: "0644"
  var: ['LINK=a "quoted" \ <name> é']
  exclusive: true
  keep-config: ["99-*"]
  keep-chained: [my-mesh]
  mirror: [https://mirror.test/github]
  require-pin: false
  retry-for: 1m 30s
  resync: 5m
  log-format: json
conflistAfter: /run/flannel/other.env
networks:
  20-storage.conflist: |
    {"name": "storage", "cniVersion": "1.0.0", "plugins": [{"type": "macvlan", "master": "eth1", "comment": "${LINK}"}]}
withdrawNetworks: true
sources:
  whereabouts:
    url: ["https://mirror.test/{version}/whereabouts-{arch}.tgz"]
    version: v0.9.2
    sha256: "4444444444444444444444444444444444444444444444444444444444444444"
    only: [whereabouts]
directories: {bin: /usr/lib/cni, conf: /etc/kubernetes/cni/net.d, state: /var/lib/other}
trial: {required: true}
refuseRegressions: false
peerCheck: off
ownNodeOnly: true
flanneld:
  enabled: true
  image: {repository: registry.test/flannel, tag: v1}
  args: [--kube-subnet-mgr, --iface=eth1]
  healthzPort: 8082
  netConf: {Network: 10.0.0.0/8, EnableIPv6: true, IPv6Network: "fd00::/56", Backend: {Type: vxlan, VNI: 4000000}}
resources:
  install: {requests: {cpu: 1}, limits: {cpu: 1}}
  watch: {limits: {memory: 60Mi}}
  flanneld: {limits: null}
seLinuxOptions: {type: spc_t}
listen: {address: "[::]", port: 9741}
rollout: {maxUnavailable: 10%, minReadySeconds: 30}
tolerations: [{key: dedicated, operator: Equal, value: storage}]
nodeSelector: {pool: storage}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: edge, operator: DoesNotExist}]}]
priorityClassName: system-cluster-critical
podAnnotations: {team: network}
podLabels: {tier: node}
extraInitContainers: [{name: first, image: registry.test/first:1}]
extraVolumes: [{name: credentials, secret: {secretName: mirror}}]
extraVolumeMounts: [{name: credentials, mountPath: /credentials, readOnly: true}]
extraEnv: [{name: HTTPS_PROXY, value: "http://proxy.test:3128"}]
podMonitor: {enabled: true, labels: {release: prometheus}, interval: 1m}
prometheusRule: {enabled: true, labels: {release: prometheus}, without: [CniInstallerPolling]}
