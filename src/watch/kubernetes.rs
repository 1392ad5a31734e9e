//! Patches this node's Node object in Kubernetes, with annotations that say what is applied and
//! with a condition that says whether anything is wrong. `send` makes each request to the API
//! server.

use std::path::Path;
use std::time::{Duration, SystemTime};

use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::cni::Origin;
use crate::download;
use crate::state::Generation;
use crate::sys::{file, text};

pub const PLUGINS_VERSION: &str = "cni-installer/plugins-version";
pub const CONFIG_SHA256: &str = "cni-installer/config-sha256";
pub const CONDITION: &str = "CNIProblem";
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// How long a request to the API server may stall.
const STALL: Duration = Duration::from_secs(10);

/// Something that is kept on the Node by a patch of its status.
pub trait NodePatch: Clone {
    /// The request's content type, which chooses the kind of patch.
    const MEDIA_TYPE: &'static str;
    /// The words that complete "cannot ... the Node" in the log.
    const VERB: &'static str;
    fn body(&self) -> Value;
}

/// The annotations that describe the applied generation. `None` removes an annotation.
#[derive(Clone, Default, PartialEq)]
pub struct NodeAnnotations {
    pub plugins_version: Option<String>,
    pub config_sha256: Option<String>,
}

/// The Node's `CNIProblem` condition.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeCondition {
    pub status: ConditionStatus,
    pub reason: String,
    pub message: String,
    /// When `status` last changed.
    pub since: SystemTime,
}

/// Whether the node has a problem. The variants' names are those of Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

/// Why a request to the API server has failed.
#[derive(PartialEq)]
pub struct ApiFailure {
    /// The server's answer, if it gave one.
    pub status: Option<StatusCode>,
    /// The words for the log.
    pub reason: String,
}

impl From<String> for ApiFailure {
    fn from(reason: String) -> Self {
        Self {
            status: None,
            reason,
        }
    }
}

impl NodeAnnotations {
    pub fn for_generation(generation: &Generation) -> Self {
        // An archive that has no version is known by its digest.
        let unversioned = || {
            generation
                .sources
                .get(&Origin::PLUGINS)
                .map(|source| format!("sha256:{}", source.sha256.short()))
        };
        Self {
            plugins_version: generation
                .plugins_version()
                .map(str::to_owned)
                .or_else(unversioned),
            config_sha256: generation
                .conflist_digest()
                .map(|digest| digest.to_string()),
        }
    }
}

impl NodePatch for NodeAnnotations {
    const MEDIA_TYPE: &'static str = "application/merge-patch+json";
    const VERB: &'static str = "annotate";

    /// Builds a patch of the annotations. It is sent to the Node's status, because flannel's role
    /// may patch that, and annotations come along with it.
    fn body(&self) -> Value {
        json!({"metadata": {"annotations": {PLUGINS_VERSION: self.plugins_version, CONFIG_SHA256: self.config_sha256}}})
    }
}

impl NodePatch for NodeCondition {
    /// A strategic merge joins conditions by their type, and so leaves the kubelet's alone.
    const MEDIA_TYPE: &'static str = "application/strategic-merge-patch+json";
    const VERB: &'static str = "set the condition on";

    fn body(&self) -> Value {
        let time = |time| humantime::format_rfc3339_seconds(time).to_string();
        json!({"status": {"conditions": [{
            "type": CONDITION,
            "status": self.status.to_string(),
            "reason": self.reason,
            "message": self.message,
            "lastTransitionTime": time(self.since),
            "lastHeartbeatTime": time(SystemTime::now()),
        }]}})
    }
}

/// Patches the Node each time that `wanted` changes. A failed patch is retried until it works or a
/// newer value comes, and the same failure is not logged twice in a row.
pub async fn keep_patched<P: NodePatch>(node_name: String, mut wanted: watch::Receiver<Option<P>>) {
    let path = ["nodes", &node_name, "status"];
    let (mut backoff, mut last_failure) = (retry_pauses(), None);
    loop {
        let latest = wanted.borrow_and_update().as_ref().map(P::body);
        let failure = match latest {
            Some(body) => send(Method::PATCH, &path, P::MEDIA_TYPE, body).await.err(),
            None => None,
        };
        if let Some(ApiFailure { reason, .. }) = &failure
            && failure != last_failure
        {
            tracing::warn!(
                node = node_name,
                "cannot {} the Node, and will keep trying: {}",
                P::VERB,
                text::printable(reason)
            );
        }

        if failure.is_some() {
            // Whichever comes first: the end of the wait, or a newer change.
            let _ = tokio::time::timeout(backoff.next().unwrap_or(STALL), wanted.changed()).await;
        } else if wanted.changed().await.is_ok() {
            backoff = retry_pauses();
        } else {
            return;
        }
        last_failure = failure;
    }
}

/// Returns the growing pauses between the tries of a request that fails.
pub fn retry_pauses() -> backon::ExponentialBackoff {
    download::backoff(Duration::from_millis(500), Duration::from_secs(60))
}

/// Sends one request with the pod's service account. `path` holds the segments after `/api/v1`.
pub async fn send(
    method: Method,
    path: &[&str],
    media_type: &str,
    body: Value,
) -> Result<(), ApiFailure> {
    let variable = |name: &str| {
        std::env::var(name).map_err(|_| format!("{name} is not set, so this is not a pod"))
    };
    let (host, port) = (
        variable("KUBERNETES_SERVICE_HOST")?,
        variable("KUBERNETES_SERVICE_PORT")?,
    );
    let host = if host.contains(':') {
        format!("[{host}]")
    } else {
        host
    };

    // The kubelet rotates the token, so it is read for each call.
    let token_file = Path::new(SERVICE_ACCOUNT).join("token");
    let token = file::read(&token_file)
        .map_err(|error| format!("cannot read {}: {error}", token_file.display()))?;
    let roots = download::read_roots(&token_file.with_file_name("ca.crt"));
    let client = roots
        .and_then(|roots| download::build_client(roots, STALL, false))
        .map_err(|error| error.message)?;

    let mut url = Url::parse(&format!("https://{host}:{port}/api/v1"))
        .map_err(|cause| format!("the API server's address is not valid: {cause}"))?;
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.extend(path);
    }
    let request = client
        .request(method.clone(), url)
        .bearer_auth(String::from_utf8_lossy(&token).trim())
        .header(CONTENT_TYPE, media_type)
        .body(body.to_string());
    let mut response = request
        .send()
        .await
        .map_err(download::describe_http_error)?;
    // The API server logs an error for each answer that is not read to its end.
    while let Ok(Some(_)) = response.chunk().await {}
    let status = response.status();
    if status.is_success() {
        Ok(())
    } else {
        Err(ApiFailure {
            status: Some(status),
            reason: format!(
                "the API server answered {status} to {method} {}",
                path.join("/")
            ),
        })
    }
}
