apiVersion: v2
name: cni-installer
description: Keeps each node's CNI plugins and network config exactly as declared
type: application
version: 0.3.0
appVersion: 0.3.0
keywords: [cni, flannel, network]
