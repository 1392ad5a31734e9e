//! A healthy node to break, and the check of what `doctor` finds on it.

use serde_json::json;

use super::*;

pub const SUBNET: &str = "run/flannel/subnet.env";

/// Returns a healthy node as stock flannel leaves it, with no record of ours.
pub fn stock() -> Node {
    let node = Node::new();
    for name in plugin_names(NEW).iter().chain(&["flannel"]) {
        put(node.bin(name), plugin(name, "v1.9.1"));
    }
    put(
        node.conf(OURS),
        conflist("cbr0", "0.3.1", &["flannel", "portmap"]),
    );
    put(
        node.root.join(SUBNET),
        "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.0.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n",
    );
    attach(&node, "web", "cbr0", "eth0");
    attach(&node, "web", "cni-loopback", "lo");
    node
}

/// Notes a pod in libcni's cache, as a runtime does.
pub fn attach(node: &Node, pod: &str, network: &str, interface: &str) {
    let result = json!({"networkName": network, "ifName": interface, "cniArgs": [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", pod]]});
    put(
        node.root
            .join(format!("var/lib/cni/results/{network}-{pod}-{interface}")),
        result.to_string(),
    );
}

/// Writes containerd's settings to `file`, with `cni` as the body of its CNI table.
pub fn containerd(node: &Node, file: &str, cni: &str) {
    put(
        node.root.join(file),
        format!("version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\n{cni}"),
    );
}

/// Runs `doctor`. Asserts that it reports exactly these codes, that it writes nothing, and that each
/// remedy is valid shell.
#[track_caller]
pub fn finds(node: &Node, codes: &[&str]) -> Ran {
    let before = node.stamps();
    let ran = node.run("doctor");
    assert_eq!(ran.each("findings", "code"), codes, "{}", ran.stdout);
    assert_eq!(
        (node.stamps(), &ran.json["healthy"]),
        (before, &codes.is_empty().into())
    );
    for remedy in ran.each("findings", "remedy") {
        assert!(
            std::process::Command::new("dash")
                .args(["-nc", remedy])
                .status()
                .unwrap()
                .success(),
            "{remedy}"
        );
    }
    ran.exits(if codes.is_empty() { 0 } else { 3 })
}
