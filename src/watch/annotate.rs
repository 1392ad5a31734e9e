//! Puts what is applied on the Kubernetes Node, so that a rollout can be followed with kubectl.

use std::path::Path;
use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use tokio::sync::watch;

use crate::model::generation::Generation;
use crate::source::client;
use crate::sys::file;
use crate::text;

pub const PLUGINS_VERSION: &str = "cni-installer/plugins-version";
pub const CONFIG_SHA256: &str = "cni-installer/config-sha256";
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const STALL: Duration = Duration::from_secs(10);

/// What the fleet is told about a generation. `None` removes an annotation.
#[derive(Clone, Default, PartialEq)]
pub struct Applied {
    pub plugins_version: Option<String>,
    pub config_sha256: Option<String>,
}

impl Applied {
    pub fn of(generation: &Generation) -> Self {
        // An archive that has no version is known by its digest.
        let unversioned =
            || generation.sources.get("plugins").map(|source| format!("sha256:{}", source.sha256.short()));
        Self {
            plugins_version: generation.plugins_version().map(str::to_owned).or_else(unversioned),
            config_sha256: generation.conflist_digest().map(|digest| digest.to_string()),
        }
    }
}

/// Patches the Node at each change, and retries until that works or a newer change comes.
pub async fn follow(node: String, mut applied: watch::Receiver<Option<Applied>>) {
    let waits = || client::backoff(Duration::from_millis(500), Duration::from_secs(60));
    let (mut backoff, mut last_failure) = (waits(), None);
    loop {
        let latest = applied.borrow_and_update().clone();
        let failure = match &latest {
            Some(latest) => patch(&node, latest).await.err(),
            None => None,
        };
        if let Some(reason) = &failure
            && failure != last_failure
        {
            tracing::warn!(node, "cannot annotate the Node, and will keep trying: {}", text::printable(reason));
        }
        if failure.is_some() {
            // Whichever comes first: the end of the wait, or a newer change.
            let _ = tokio::time::timeout(backoff.next().unwrap_or(STALL), applied.changed()).await;
        } else if applied.changed().await.is_ok() {
            backoff = waits();
        } else {
            return;
        }
        last_failure = failure;
    }
}

async fn patch(node: &str, applied: &Applied) -> Result<(), String> {
    let variable = |name: &str| std::env::var(name).map_err(|_| format!("{name} is not set, so this is not a pod"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    // The kubelet rotates the token, so it is read for each call.
    let token_file = Path::new(SERVICE_ACCOUNT).join("token");
    let token = file::read(&token_file).map_err(|error| format!("cannot read {}: {error}", token_file.display()))?;
    let client =
        client::read_roots(&token_file.with_file_name("ca.crt")).and_then(|roots| client::build(roots, STALL, false));
    let body = json!({"metadata": {"annotations": {PLUGINS_VERSION: applied.plugins_version, CONFIG_SHA256: applied.config_sha256}}});
    // flannel's role may patch the status, and annotations come along with that.
    let request =
        client.map_err(|error| error.message)?.patch(format!("https://{host}:{port}/api/v1/nodes/{node}/status"));
    let request = request
        .bearer_auth(String::from_utf8_lossy(&token).trim())
        .header(CONTENT_TYPE, "application/merge-patch+json");
    let mut response = request.body(body.to_string()).send().await.map_err(client::describe)?;
    // The API server logs an error for each answer that is not read to its end.
    while let Ok(Some(_)) = response.chunk().await {}
    let status = response.status();
    if status.is_success() {
        Ok(())
    } else {
        Err(format!("the API server answered {status} to a patch of nodes/status"))
    }
}
