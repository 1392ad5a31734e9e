//! Finds the DNS server and the cluster's domain that pods are given.

use std::net::IpAddr;
use std::path::Path;

use crate::doctor::traffic::pods::RunningPod;
use crate::node::Snapshot;

/// Where runtimes keep a pod's resolv.conf: a directory, in it one named for the sandbox, and the
/// file's path in that.
const POD_FILES: [(&str, &str); 4] = [
    (
        "/var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes",
        "resolv.conf",
    ),
    (
        "/var/lib/rancher/k3s/agent/containerd/io.containerd.grpc.v1.cri/sandboxes",
        "resolv.conf",
    ),
    (
        "/var/lib/rancher/rke2/agent/containerd/io.containerd.grpc.v1.cri/sandboxes",
        "resolv.conf",
    ),
    (
        "/run/containers/storage/overlay-containers",
        "userdata/resolv.conf",
    ),
];
/// The kubelet's settings. Files with flags come first, since a flag wins.
const KUBELET_FILES: [&str; 6] = [
    "/var/lib/kubelet/kubeadm-flags.env",
    "/var/snap/microk8s/current/args/kubelet",
    "/var/lib/kubelet/config.yaml",
    "/etc/kubernetes/kubelet-config.yaml",
    "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf",
    "/var/lib/rancher/rke2/agent/etc/kubelet.conf.d/00-rke2-defaults.conf",
];
/// How many pods' files are read. Nearly all pods have the cluster's DNS.
const MAX_PODS: usize = 3;

/// What is known of the cluster's DNS. `None` means that no file tells.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterDns {
    pub address: Option<IpAddr>,
    pub domain: Option<String>,
}

impl ClusterDns {
    /// Returns the name of the API's Service, in the usual domain if none is known.
    pub fn api_name(&self) -> String {
        let domain = self.domain.as_deref().unwrap_or("cluster.local");
        format!("kubernetes.default.svc.{domain}")
    }
}

/// Goes by the resolv.conf of a running pod, which is what that pod really uses, and else by the
/// kubelet's settings.
pub fn find_cluster_dns(snapshot: &Snapshot, pods: &[&RunningPod<'_>]) -> ClusterDns {
    let text = |path: &Path| snapshot.text(path).ok().flatten();
    let sandboxes = pods.iter().filter_map(|pod| pod.attachment).take(MAX_PODS);
    let pod_files = sandboxes.flat_map(|attachment| {
        POD_FILES.map(|(dir, file)| Path::new(dir).join(&attachment.container).join(file))
    });
    let pod_texts = Vec::from_iter(pod_files.filter_map(|path| text(&path)));
    let kubelet_texts = KUBELET_FILES.map(|path| text(Path::new(path)).unwrap_or_default());
    let of_pod = pod_texts.iter().find_map(|text| parse_resolv_conf(text));
    of_pod.unwrap_or_else(|| parse_kubelet_settings(&kubelet_texts.join("\n")))
}

/// Returns `None` for a pod that does not use the cluster's DNS, and so searches no `svc.` domain.
fn parse_resolv_conf(text: &str) -> Option<ClusterDns> {
    let values = |key: &'static str| {
        let lines = text.lines().filter_map(move |line| line.strip_prefix(key));
        lines.flat_map(str::split_whitespace)
    };
    let domain = values("search").find_map(|name| name.strip_prefix("svc."))?;
    Some(ClusterDns {
        address: Some(values("nameserver").next()?.parse().ok()?),
        domain: Some(domain.into()),
    })
}

/// Reads the first value of each of the two settings, from flags, YAML or JSON.
fn parse_kubelet_settings(text: &str) -> ClusterDns {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    let words = lines.flat_map(|line| {
        line.split(|letter: char| letter.is_whitespace() || "[]{},=\"'".contains(letter))
    });
    let words = Vec::from_iter(words.filter(|word| !matches!(*word, "" | "-" | ":")));
    let value = |keys: [&str; 2]| {
        let pair = words
            .windows(2)
            .find(|pair| keys.contains(&pair[0].trim_end_matches(':')))?;
        // After an empty value comes the next key.
        Some(pair[1]).filter(|value| !value.ends_with(':') && !value.starts_with('-'))
    };
    ClusterDns {
        address: value(["clusterDNS", "--cluster-dns"]).and_then(|text| text.parse().ok()),
        domain: value(["clusterDomain", "--cluster-domain"]).map(String::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_server_and_domain() {
        let expected = ClusterDns {
            address: "fd00::a".parse().ok(),
            domain: Some("k8s.example".into()),
        };
        for text in [
            "# clusterDNS: [10.0.0.1]\r\nclusterDNS:\r\n- fd00::a\r\n- 10.96.0.10\r\nclusterDomain: k8s.example # ours",
            "clusterDomain: 'k8s.example'\nclusterDNS: [\"fd00::a\"]",
            r#"{"clusterDNS":["fd00::a"], "clusterDomain" : "k8s.example"}"#,
            r#"ARGS="--cluster-dns=fd00::a,10.96.0.10 --cluster-domain k8s.example""#,
        ] {
            assert_eq!(parse_kubelet_settings(text), expected, "{text}");
        }
        let pods = "search shop.svc.k8s.example svc.k8s.example k8s.example\nnameserver fd00::a";
        assert_eq!(parse_resolv_conf(pods), Some(expected));
    }

    #[test]
    fn empty_settings_and_the_nodes_own_resolver_give_nothing() {
        let empty = "clusterDNS: []\nclusterDomain: \"\"\nkind: KubeletConfiguration";
        assert_eq!(parse_kubelet_settings(empty), ClusterDns::default());
        assert_eq!(parse_resolv_conf("search lan\nnameserver 192.0.2.1"), None);
    }
}
