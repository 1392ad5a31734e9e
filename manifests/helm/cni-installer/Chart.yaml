apiVersion: v2
name: cni-installer
description: Installs each node's CNI plugins and network config safely, and keeps them repaired
type: application
version: 0.4.0
appVersion: 0.4.0
keywords: [cni, flannel, network]
