//! Reads libcni's cache of results, which is what the runtime remembers about its pods.

use std::io;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde_json::Value;

use super::{files, runtime};
use crate::node::snapshot::{Attachment, RESULTS_DIR, RuntimeKind};
use crate::sys::{Result, Root, base_name};

/// Reads every attachment that the runtime may yet tear down, from libcni's usual cache and from
/// that of cri-dockerd.
pub fn attachments(root: &Root) -> Result<Vec<Attachment>> {
    let mut attachments = read_cache_dir(root, Path::new(RESULTS_DIR))?;

    let cri_dockerd_dir = runtime::cache_dir(root).join("results");
    if cri_dockerd_dir != Path::new(RESULTS_DIR) {
        for attachment in read_cache_dir(root, &cri_dockerd_dir)? {
            attachments.push(Attachment {
                made_by: Some(RuntimeKind::CriDockerd),
                ..attachment
            });
        }
    }
    Ok(attachments)
}

/// Reads the attachments in one cache directory, and notes whether each one's namespace is missing.
fn read_cache_dir(root: &Root, dir: &Path) -> Result<Vec<Attachment>> {
    // A namespace's link under /proc leads to no path, so it is not followed.
    let is_missing = |namespace: &Path| {
        let found = root.entry_path(namespace).symlink_metadata();
        found.is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound)
    };

    let mut attachments = Vec::new();
    for name in root.list_dir(dir)? {
        let bytes = files::content(&root.follow(&dir.join(name)))?;
        if let Some(mut attachment) = bytes.and_then(|bytes| parse_cache_file(&bytes)) {
            attachment.is_namespace_missing =
                attachment.namespace.as_deref().is_some_and(is_missing);
            attachments.push(attachment);
        }
    }
    Ok(attachments)
}

/// Parses one cache file. Returns `None` if it is not JSON or names no network, as when a crash has
/// left it empty or cut short.
fn parse_cache_file(bytes: &[u8]) -> Option<Attachment> {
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
    // podman 3 passes a container's name as both the pod's namespace and its name, and no UID.
    let has_uid = argument("K8S_POD_UID").is_some_and(|uid| !uid.is_empty());
    let pod = argument("K8S_POD_NAMESPACE")
        .zip(argument("K8S_POD_NAME"))
        .filter(|(namespace, name)| has_uid || namespace != name);
    let namespace = result["netns"]
        .as_str()
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let maker = match (&pod, &namespace) {
        (Some(_), Some(namespace)) => runtime_of_namespace(namespace),
        _ => None,
    };

    let network = result["networkName"].as_str()?;
    Some(Attachment {
        network: network.into(),
        interface: result["ifName"].as_str().unwrap_or("eth0").into(),
        container: result["containerId"].as_str().unwrap_or_default().into(),
        addresses: addresses_in(&result["result"]),
        made_by: maker,
        is_of_old_libcni: result["kind"] == "cniCacheV1" && result.get("netns").is_none(),
        namespace,
        sandbox: sandbox_in(&result["result"]),
        is_namespace_missing: false,
        pod,
    })
}

/// Returns the network namespace of the first interface in a CNI result that names one.
fn sandbox_in(result: &Value) -> Option<PathBuf> {
    let mut interfaces = result["interfaces"].as_array()?.iter();
    interfaces.find_map(|interface| interface["sandbox"].as_str().map(PathBuf::from))
}

/// Returns the addresses in a CNI result. They are listed in `ips`, except before CNI 0.3.0, where
/// a result has one field for each family.
fn addresses_in(result: &Value) -> Vec<IpNet> {
    let listed = result["ips"].as_array().into_iter().flatten();
    let older = [&result["ip4"]["ip"], &result["ip6"]["ip"]];
    let all = listed.map(|ip| &ip["address"]).chain(older);
    all.filter_map(|address| address.as_str()?.parse().ok())
        .collect()
}

/// Tells the runtime from the name of a pod's network namespace. CRI-O names it by a UUID, and
/// containerd puts `cni-` in front of a UUID.
fn runtime_of_namespace(namespace: &Path) -> Option<RuntimeKind> {
    let is_uuid = |text: &str| text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    let name = base_name(namespace);
    match name.strip_prefix("cni-") {
        Some(rest) => is_uuid(rest).then_some(RuntimeKind::Containerd),
        None => is_uuid(&name).then_some(RuntimeKind::CriO),
    }
}
