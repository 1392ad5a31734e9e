apiVersion: v2
name: flannel
description: A stand-in for flannel's own chart, with its names, its copy containers and its switch for the config
version: 0.0.0
