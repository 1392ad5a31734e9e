//! What the runtime and host-local remember about running pods.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::surroundings::is_whole_node;
use crate::cni::config::NetworkConfig;
use crate::error::{Context, Result};
use crate::model::names::parent;
use crate::snapshot::config_file::Pods;
use crate::sys::file;
use crate::sys::root::Root;

pub const RESULTS_DIR: &str = "/var/lib/cni/results";
pub const FLANNEL_DIR: &str = "/var/lib/cni/flannel";

/// One interface of one pod, from libcni's cache of results.
pub struct Attachment {
    pub network: String,
    pub interface: String,
    pub container: String,
    /// Newer versions of libcni note it.
    pub namespace: Option<PathBuf>,
    /// `namespace/name`, where the runtime passed them.
    pub pod: Option<(String, String)>,
}

/// Without those whose network namespace is gone, as after a crash. One that is out of sight is not
/// gone.
pub fn live_attachments(root: &Root) -> Result<Vec<Attachment>> {
    let sees_all = is_whole_node(root);
    let is_gone = |namespace: &Path| {
        // The link under /proc leads to no path, so it is not followed.
        let is_missing = root
            .entry(namespace)
            .symlink_metadata()
            .is_err_and(|it| it.kind() == ErrorKind::NotFound);
        is_missing && (sees_all || root.follow(parent(namespace)).exists())
    };
    let mut all = attachments(root)?;
    all.retain(|attachment| !attachment.namespace.as_deref().is_some_and(is_gone));
    Ok(all)
}

/// All that the runtime may yet tear down.
fn attachments(root: &Root) -> Result<Vec<Attachment>> {
    let mut attachments = Vec::new();
    for name in root.names(Path::new(RESULTS_DIR))? {
        let real = root.follow(&Path::new(RESULTS_DIR).join(name));
        match file::read(&real) {
            Ok(bytes) => attachments.extend(parse(&bytes)),
            // Its pod has just gone, or it is not the kind of file that libcni writes.
            Err(cause) if cause.kind() == ErrorKind::NotFound || cause.raw_os_error().is_none() => {
            }
            Err(cause) => return Err(cause).doing("read", &real),
        }
    }
    Ok(attachments)
}

/// `None` for a file that a crash has left empty or cut short.
fn parse(bytes: &[u8]) -> Option<Attachment> {
    let result: Value = serde_json::from_slice(bytes).ok()?;
    let argument = |key: &str| {
        Some(
            result["cniArgs"]
                .as_array()?
                .iter()
                .find(|pair| pair[0] == key)?[1]
                .as_str()?
                .to_owned(),
        )
    };
    Some(Attachment {
        network: result["networkName"].as_str()?.into(),
        interface: result["ifName"].as_str().unwrap_or("eth0").into(),
        container: result["containerId"].as_str().unwrap_or_default().into(),
        namespace: result["netns"]
            .as_str()
            .map(PathBuf::from)
            .filter(|path| path.is_absolute()),
        pod: argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME")),
    })
}

/// The addresses that host-local has handed out from this directory.
pub fn leases(root: &Root, dir: &Path) -> Result<Vec<IpAddr>> {
    Ok(root
        .names(dir)?
        .iter()
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect())
}

pub fn count<'a>(root: &Root, networks: impl Iterator<Item = &'a NetworkConfig>) -> Pods {
    let mut pods = Pods::default();
    match attachments(root) {
        Ok(attachments) => {
            for attachment in attachments {
                *pods.attached.entry(attachment.network).or_default() += 1;
            }
        }
        Err(error) => pods.unreadable = Some(error),
    }
    for network in networks {
        pods.leases
            .entry(network.lease_dir())
            .or_insert_with_key(|dir| Ok(leases(root, dir)?.len()));
    }
    pods
}
