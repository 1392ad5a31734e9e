//! Creates Kubernetes Events on our own pod, so that `kubectl describe pod` says why it is not
//! ready. Without the right to create Events, that is logged once and nothing else changes.

use std::time::{Duration, SystemTime};

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::kubernetes::{self, retry_pauses};
use crate::sys::{PublicText, text};

/// How often a warning that still holds is created again. The API server drops an Event after an
/// hour, and a held rollout may not be looked at for much longer.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);

/// What an Event says.
#[derive(Clone, PartialEq)]
pub struct PodEvent {
    pub reason: EventReason,
    pub message: PublicText,
}

/// The reason of an Event. The variants' names are public.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum EventReason {
    ChangeRefused,
    FlanneldNotStarted,
    RolloutHeld,
    HoldEnded,
}

/// The pod that we run in.
#[derive(Clone)]
pub struct OwnPod {
    name: String,
    namespace: String,
    /// `kubectl describe pod` shows only the Events that have this.
    uid: String,
    node_name: String,
}

impl OwnPod {
    /// Reads the variables that the manifests fill from the pod's metadata. Returns `None` if one
    /// is not set.
    pub fn from_environment(node_name: &str) -> Option<Self> {
        Some(Self {
            name: std::env::var("POD_NAME").ok()?,
            namespace: std::env::var("POD_NAMESPACE").ok()?,
            uid: std::env::var("POD_UID").ok()?,
            node_name: node_name.into(),
        })
    }
}

impl PodEvent {
    pub fn is_warning(&self) -> bool {
        self.reason != EventReason::HoldEnded
    }

    fn body(&self, pod: &OwnPod) -> Value {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        json!({
            "metadata": {"generateName": format!("{}.", pod.name)},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
            "type": if self.is_warning() { "Warning" } else { "Normal" },
            "reason": self.reason.to_string(),
            "message": self.message.to_string(),
            "source": {"component": "cni-installer", "host": pod.node_name},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        })
    }
}

/// Creates an Event each time that `wanted` changes to one. A request that fails is tried again
/// until a newer value comes, unless we lack the right.
pub async fn keep_announced(pod: OwnPod, mut wanted: watch::Receiver<Option<PodEvent>>) {
    let path = ["namespaces", &pod.namespace, "events"];
    let (mut pauses, mut last_failure) = (retry_pauses(), None);
    loop {
        let event = wanted.borrow_and_update().clone();
        let mut pause = Duration::MAX;
        if let Some(event) = event {
            if event.is_warning() {
                pause = REPEAT_AFTER;
            }
            let sent = kubernetes::send(Method::POST, &path, "application/json", event.body(&pod));
            if let Err(failure) = sent.await {
                if failure.status != Some(StatusCode::FORBIDDEN) {
                    pause = pauses.next().unwrap_or(REPEAT_AFTER);
                }
                if last_failure.as_ref() != Some(&failure) {
                    let reason = text::printable(&failure.reason);
                    tracing::warn!("cannot create an Event on the pod: {reason}");
                }
                last_failure = Some(failure);
            }
        }
        match tokio::time::timeout(pause, wanted.changed()).await {
            Ok(Ok(())) => pauses = retry_pauses(),
            Ok(Err(_closed)) => return,
            Err(_elapsed) => {}
        }
    }
}
