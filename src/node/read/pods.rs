//! Reads libcni's cache of results, which is what the runtime remembers about its pods.
//!
//! Each file holds a whole config and a whole result, and a node may have thousands. So only the
//! fields that we use are parsed, and pods that have the same config share one copy of it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::{files, runtime};
use crate::cni::{self, NetworkConfig};
use crate::node::snapshot::{Attachment, PortMapping, RESULTS_DIR, RuntimeKind};
use crate::sys::{Digest, Result, Root, base_name};

/// Where Multus has libcni keep the results of its delegates. Most of those networks are defined in
/// the cluster, and this is their only trace on the node.
const MULTUS_RESULTS_DIR: &str = "/var/lib/cni/multus/results";
/// How many configs of one network are told apart exactly. Multus writes a pod's own values into
/// its config, so past this number it is enough that two configs need the same plugins.
const MAX_EXACT_CONFIGS: usize = 4;

/// The fields that we use of one file in the cache.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CacheFile<'a> {
    kind: Option<String>,
    network_name: String,
    if_name: Option<String>,
    container_id: Option<String>,
    netns: Option<String>,
    /// The config, in Base64.
    #[serde(borrow, default)]
    config: Cow<'a, str>,
    cni_args: Option<Vec<(String, String)>>,
    capability_args: Option<Capabilities>,
    result: Option<CniResult>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Capabilities {
    port_mappings: Option<Vec<PortMapping>>,
}

/// Addresses are listed in `ips`, except before CNI 0.3.0, where each family has a field.
#[derive(Default, Deserialize)]
struct CniResult {
    interfaces: Option<Vec<ResultInterface>>,
    ips: Option<Vec<ResultAddress>>,
    ip4: Option<ResultAddress>,
    ip6: Option<ResultAddress>,
}

#[derive(Deserialize)]
struct ResultInterface {
    sandbox: Option<PathBuf>,
}

#[derive(Deserialize)]
struct ResultAddress {
    #[serde(alias = "ip")]
    address: Option<String>,
}

/// The configs that have been met in the cache so far.
#[derive(Default)]
struct SeenConfigs {
    by_digest: BTreeMap<Digest, Option<Arc<NetworkConfig>>>,
    distinct: Vec<Arc<NetworkConfig>>,
}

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

/// Reads the attachments that Multus has made for its pods.
pub fn multus_attachments(root: &Root) -> Result<Vec<Attachment>> {
    read_cache_dir(root, Path::new(MULTUS_RESULTS_DIR))
}

/// Reads the attachments in one cache directory, and notes whether each one's namespace is missing.
/// It skips a file that is not JSON or names no network, as when a crash has left it cut short.
fn read_cache_dir(root: &Root, dir: &Path) -> Result<Vec<Attachment>> {
    // A namespace's link under /proc leads to no path, so it is not followed.
    let is_missing = |namespace: &Path| {
        let found = root.entry_path(namespace).symlink_metadata();
        found.is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound)
    };

    let (mut attachments, mut configs) = (Vec::new(), SeenConfigs::default());
    for name in root.list_dir(dir)? {
        let bytes = files::content(&root.follow(&dir.join(name)))?.unwrap_or_default();
        if let Ok(file) = serde_json::from_slice::<CacheFile<'_>>(&bytes) {
            let mut attachment = file.into_attachment(&mut configs);
            attachment.is_namespace_missing =
                attachment.namespace.as_deref().is_some_and(is_missing);
            attachments.push(attachment);
        }
    }
    Ok(attachments)
}

impl CacheFile<'_> {
    fn into_attachment(self, configs: &mut SeenConfigs) -> Attachment {
        let arguments = BTreeMap::from_iter(self.cni_args.unwrap_or_default());
        let argument = |key: &str| arguments.get(key).cloned();
        // podman 3 passes a container's name as both the pod's namespace and its name, and no UID.
        let has_uid = argument("K8S_POD_UID").is_some_and(|uid| !uid.is_empty());
        let pod = argument("K8S_POD_NAMESPACE")
            .zip(argument("K8S_POD_NAME"))
            .filter(|(namespace, name)| has_uid || namespace != name);

        let is_of_old_libcni = self.kind.as_deref() == Some("cniCacheV1") && self.netns.is_none();
        let namespace = self.netns.map(PathBuf::from);
        let namespace = namespace.filter(|path| path.is_absolute());
        let made_by = match (&pod, &namespace) {
            (Some(_), Some(namespace)) => runtime_of_namespace(namespace),
            _ => None,
        };

        let result = self.result.unwrap_or_default();
        let listed = result.ips.into_iter().flatten();
        let addresses = listed.chain(result.ip4).chain(result.ip6);
        let mut interfaces = result.interfaces.into_iter().flatten();
        let ports = self.capability_args.and_then(|given| given.port_mappings);
        Attachment {
            network: self.network_name,
            config: configs.parse(&self.config),
            interface: self.if_name.unwrap_or("eth0".into()),
            container: self.container_id.unwrap_or_default(),
            addresses: addresses
                .filter_map(|ip| ip.address?.parse().ok())
                .collect(),
            host_ports: ports.unwrap_or_default(),
            made_by,
            is_of_old_libcni,
            namespace,
            sandbox: interfaces.find_map(|interface| interface.sandbox),
            is_namespace_missing: false,
            pod,
        }
    }
}

impl SeenConfigs {
    /// Returns the config that `encoded` holds in Base64, or `None` if it holds no valid one.
    fn parse(&mut self, encoded: &str) -> Option<Arc<NetworkConfig>> {
        let digest = Digest::of(encoded.as_bytes());
        if let Some(known) = self.by_digest.get(&digest) {
            return known.clone();
        }
        let config = decode_config(encoded).map(|config| self.share(config));
        self.by_digest.insert(digest, config.clone());
        config
    }

    /// Returns an earlier config that can stand for `config`, or else keeps this one.
    fn share(&mut self, config: NetworkConfig) -> Arc<NetworkConfig> {
        let distinct = self.distinct.iter();
        let namesakes = Vec::from_iter(distinct.filter(|seen| seen.name() == config.name()));
        let is_crowded = namesakes.len() >= MAX_EXACT_CONFIGS;
        let earlier = namesakes.into_iter().find(|seen| {
            ***seen == config
                || (is_crowded && seen.required_plugins() == config.required_plugins())
        });
        earlier.cloned().unwrap_or_else(|| {
            let config = Arc::new(config);
            self.distinct.push(config.clone());
            config
        })
    }
}

fn decode_config(encoded: &str) -> Option<NetworkConfig> {
    let text = BASE64_STANDARD.decode(encoded).ok()?;
    let value = cni::parse_json_within(&text, cni::MAX_FOREIGN_VALUES).ok()?;
    NetworkConfig::from_list_or_single(value).ok()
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
