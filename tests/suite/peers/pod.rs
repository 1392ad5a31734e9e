//! Plays flannel's pod on a node of a `Cluster`, and a stand-in for the API server that it reports
//! to.

use serde_json::Value;

use crate::support::cluster::*;
use crate::support::*;

pub const OTHER_PORT: Backend = vxlan(1, 4789);
pub const AWAITS: &str = "waiting for flanneld";
pub const HELD: &str = "the rollout is held";

/// Runs the init container of a pod of this revision.
pub fn run_init_container(node: &Member, revision: &str) -> Ran {
    let wrapper = format!("env POD_REVISION={revision} {AS_SIDECAR}");
    let args = format!("install {SETTINGS} --peer-check gate");
    node.run_as(&wrapper, &args).ok()
}

/// Starts a pod of this revision, whose flanneld has `backend`, and returns its sidecar.
pub fn start_pod(cluster: &Cluster, index: usize, revision: &str, backend: Backend) -> Watcher {
    run_init_container(&cluster[index], revision);
    let watcher = cluster[index].sidecar("--peer-check gate");
    cluster.start_flanneld(index, backend, Iface::Uplink);
    watcher
}

/// Notes on a node that a pod of this revision has passed.
pub fn has_passed(node: &Member, revision: &str) {
    let wrapper = format!("env POD_REVISION={revision} {AS_SIDECAR}");
    node.run_as(&wrapper, &format!("install {SETTINGS} --peer-check report"))
        .ok();
}

/// Waits until `/readyz` gives this reason, and returns its text. The pod must not be ready before.
#[track_caller]
pub fn becomes_unready(watcher: &Watcher, reason: &str) -> String {
    let mut text = String::new();
    eventually(reason, || {
        let status;
        (status, text) = watcher.get("/readyz");
        assert_eq!(status, 503, "it is ready, and should say {reason:?}");
        text.contains(reason)
    });
    text
}

/// A stand-in for the API server, on a node's loopback.
pub struct Api(Server);

impl Api {
    /// Starts a server that answers the creation of an Event with `event_status`.
    pub fn on(node: &Member, event_status: u16) -> Self {
        let ca = Authority::new();
        node.put("run/secrets/kubernetes.io/serviceaccount/ca.crt", &ca.pem);
        node.put("run/secrets/kubernetes.io/serviceaccount/token", "token");
        Self(node.inside(|| {
            Server::on("127.0.0.1", Some(&ca), move |request, out| {
                let is_event = request.target.ends_with("/events");
                reply(out, if is_event { event_status } else { 200 }, "", b"{}")
            })
        }))
    }

    /// Starts a sidecar that reports to this server.
    pub fn sidecar(&self, node: &Member, args: &str) -> Watcher {
        let wrapper = format!(
            "env KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT={} \
             POD_NAME=flannel-a POD_NAMESPACE=kube-flannel POD_UID=1234 {AS_SIDECAR}",
            self.0.port
        );
        let args = format!("{SETTINGS} --node-condition --annotate-node node-0 {args}");
        node.watch(&wrapper, &args)
    }

    fn bodies(&self, target: &str) -> Vec<Value> {
        let mut requests = self.0.requests();
        requests.retain(|request| request.target == target);
        let body = |request: &Request| serde_json::from_str(&request.body).unwrap();
        requests.iter().map(body).collect()
    }

    /// Returns each condition that was set, as "STATUS REASON: MESSAGE".
    pub fn conditions(&self) -> Vec<String> {
        let line = |body: &Value| {
            let field = |name: &str| body["status"]["conditions"][0][name].as_str();
            Some(format!(
                "{} {}: {}",
                field("status")?,
                field("reason")?,
                field("message")?
            ))
        };
        self.bodies("/api/v1/nodes/node-0/status")
            .iter()
            .filter_map(line)
            .collect()
    }

    /// Waits until the condition starts so, and returns all of it.
    #[track_caller]
    pub fn condition_becomes(&self, start: &str) -> String {
        let mut last = String::new();
        eventually(start, || {
            last = self.conditions().pop().unwrap_or_default();
            last.starts_with(start)
        });
        last
    }

    /// Waits for an Event with this reason, and returns it.
    #[track_caller]
    pub fn event(&self, reason: &str) -> Value {
        let mut found = None;
        eventually(reason, || {
            found = self
                .events()
                .into_iter()
                .find(|event| event["reason"] == reason);
            found.is_some()
        });
        found.unwrap()
    }

    pub fn events(&self) -> Vec<Value> {
        self.bodies("/api/v1/namespaces/kube-flannel/events")
    }
}
