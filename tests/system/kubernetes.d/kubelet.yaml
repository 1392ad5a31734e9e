apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
# Fail rather than change the machine's kernel.
protectKernelDefaults: true
volumePluginDir: /var/lib/kubelet/volume-plugins
# A full disk on the machine must not evict pods or collect images that cannot be pulled again.
evictionHard: {memory.available: 50Mi}
imageGCHighThresholdPercent: 100
# The test waits on these two.
nodeStatusUpdateFrequency: 1s
syncFrequency: 3s
