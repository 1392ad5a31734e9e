//! Puts on a node the settings and caches by which a container runtime is recognised.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::*;

pub const UUID: &str = "0b5f1c2e-7a41-4c0d-9e63-5d2f8a1b3c4e";

impl Node {
    /// Installs containerd's settings, and a stand-in program that reports this release.
    pub fn use_containerd(&self, release: &str, settings: &str) {
        put(self.root.join("etc/containerd/config.toml"), settings);
        let program = format!("#!/bin/sh\necho containerd example.org/containerd {release} 1a2b\n");
        put(self.root.join("usr/bin/containerd"), program);
    }

    /// Installs CRI-O's settings. `network` is the body of its `crio.network` table.
    pub fn use_crio(&self, network: &str) {
        put(
            self.root.join("etc/crio/crio.conf"),
            format!("[crio.network]\n{network}"),
        );
    }

    /// Notes a pod on `cbr0` in libcni's cache below `var/lib/cni`. Before libcni 1.2, an entry
    /// names no namespace.
    pub fn cache_pod(&self, dir: &str, namespace: Option<&str>) {
        let pod = json!([["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "cart"]]);
        let mut result = json!({"kind": "cniCacheV1", "networkName": "cbr0", "cniArgs": pod});
        if let Some(name) = namespace {
            result["netns"] = format!("/var/run/netns/{name}").into();
        }
        let file = self
            .root
            .join("var/lib/cni")
            .join(dir)
            .join("cbr0-cart-eth0");
        put(file, result.to_string());
    }

    /// Returns the command that installs `NEW` with a flannel config of this CNI version, and with
    /// no trial.
    pub fn install_at(&self, cni_version: &str) -> String {
        let config = self.with_config(conflist("cbr0", cni_version, &["flannel"]));
        format!("install {} --trial off {config}", release(NEW))
    }

    pub fn start_flanneld(&self) {
        let values = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.0.1/24\n\
            FLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";
        put(self.root.join("run/flannel/subnet.env"), values);
    }
}

/// Notes a pod in libcni's cache, with the `config` that it was set up with and any further
/// `fields`. Returns the path of its file.
pub fn cache_pod_with(node: &Node, pod: &str, config: &str, fields: Value) -> PathBuf {
    let network = serde_json::from_str::<Value>(config).unwrap()["name"].take();
    let name = format!("{}-{pod}-eth0", network.as_str().unwrap());
    let result = json!({
        "networkName": network,
        "config": BASE64_STANDARD.encode(config),
        "cniArgs": [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", pod]],
    });
    let file = node.root.join("var/lib/cni/results").join(name);
    put(&file, live::with(result, fields).to_string());
    file
}

impl Ran {
    #[track_caller]
    pub fn warns_of_nothing(self) -> Self {
        assert_eq!(self.each("warnings", "message"), [""; 0]);
        self.ok()
    }
}
