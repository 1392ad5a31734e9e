flannel:
  skipCNIConfigInstallation: false
  nodeSelector: {}
