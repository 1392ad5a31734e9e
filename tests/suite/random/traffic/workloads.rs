//! The Services and host ports of a random cluster, and the real requests that try them.
//!
//! The API runs on node 0, and the DNS in the pod `db` of node 1. On each node the pod `web` has a
//! host port, and is the only endpoint of a Service of its own.

use std::net::IpAddr;

use super::case::{Loss, NODES};
use crate::support::cluster::Cluster;
use crate::support::cluster::Family::V4;
use crate::support::services::*;

const API_NODE: usize = 0;
const DNS_NODE: usize = 1;

pub struct Workloads {
    mode: Mode,
    _servers: Vec<Daemon>,
}

/// A request from a network namespace to a server, and what it means if that is lost.
pub type Request = (String, String, Loss);

impl Workloads {
    pub fn start(cluster: &Cluster, mode: Mode) -> Self {
        let mut servers = vec![
            serve_http(&cluster[API_NODE].network_path(), 6443),
            serve_dns(&pod(&cluster[DNS_NODE], "db"), Some(API)),
        ];
        for node in &cluster.nodes {
            tell_kubelet(node, "10.96.0.10");
            servers.push(serve_http(&pod(node, "web"), 80));
        }
        Self {
            mode,
            _servers: servers,
        }
    }

    /// Has kube-proxy write each node's rules. `address_of` gives a pod's address by its node and
    /// name, if it runs.
    pub fn write_rules(
        &self,
        cluster: &Cluster,
        address_of: impl Fn(usize, &str) -> Option<IpAddr>,
    ) {
        let with_endpoint = |name: &str, address: &str, pod: Option<IpAddr>, port: u16| {
            let endpoint = pod.map(|pod| format!("{pod}:{port}"));
            service(name, address, endpoint.as_deref().as_slice())
        };
        let mut services = vec![
            api(&[&format!("{}:6443", cluster[API_NODE].address(V4))]),
            with_endpoint("kube-system/kube-dns", DNS, address_of(DNS_NODE, "db"), 53),
        ];
        for node in NODES {
            let name = format!("default/web{node}");
            services.push(with_endpoint(
                &name,
                &own_service(node),
                address_of(node, "web"),
                80,
            ));
        }
        super::at_once(&NODES, |node| {
            run_kube_proxy(&cluster[*node], self.mode, &services)
        });
    }
}

/// Returns the requests that concern one pod. The calling thread must be on the switch.
pub fn requests_of(cluster: &Cluster, node: usize, name: &str) -> Vec<Request> {
    let from_pod = pod(&cluster[node], name);
    let request = |from: &str, server: &str, other: usize, what: &str| {
        let what = format!("{name} and {what}");
        (
            from.into(),
            server.into(),
            Loss {
                ends: [node, other],
                what,
            },
        )
    };
    let mut requests = vec![
        request(&from_pod, API, API_NODE, "the API"),
        request(&from_pod, DNS, DNS_NODE, "the DNS"),
    ];
    if name == "web" {
        let host_port = format!("{}:8080", cluster[node].address(V4));
        requests.push(request(
            &from_pod,
            &own_service(node),
            node,
            "its own Service",
        ));
        requests.push(request(
            "/proc/thread-self/ns/net",
            &host_port,
            node,
            "its host port",
        ));
    }
    requests
}

fn own_service(node: usize) -> String {
    format!("10.96.1.{}:80", node + 1)
}
