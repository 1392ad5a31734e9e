//! The fields that we read of CRI's messages, and of the JSON that containerd puts inside them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::node::snapshot::{CniSettings, LoadedNetwork, RuntimeKind, RuntimeReply};
use crate::sys::Digest;

#[derive(Message)]
pub struct VersionResponse {
    #[prost(string, tag = "2")]
    runtime_name: String,
    #[prost(string, tag = "3")]
    runtime_version: String,
}

#[derive(Message)]
pub struct StatusRequest {
    #[prost(bool, tag = "1")]
    pub verbose: bool,
}

#[derive(Message)]
pub struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    status: Option<RuntimeStatus>,
    #[prost(btree_map = "string, string", tag = "2")]
    info: BTreeMap<String, String>,
}

#[derive(Message)]
struct RuntimeStatus {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<Condition>,
}

#[derive(Message)]
struct Condition {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bool, tag = "2")]
    holds: bool,
    #[prost(string, tag = "4")]
    message: String,
}

/// containerd's `info["cniconfig"]`: the directories that it uses, and what it has loaded.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CniInfo {
    plugin_dirs: Vec<PathBuf>,
    plugin_conf_dir: PathBuf,
    plugin_max_conf_num: i64,
    networks: Option<Vec<NetworkInfo>>,
}

#[derive(Deserialize)]
struct NetworkInfo {
    #[serde(rename = "Config")]
    config: NetworkSource,
    #[serde(rename = "IFName")]
    interface: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSource {
    name: String,
    source: String,
}

/// containerd's `info["config"]`: the settings in force.
#[derive(Default, Deserialize)]
struct SettingsInfo {
    cni: CniTable,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CniTable {
    conf_template: String,
    use_internal_loopback: bool,
}

/// Joins the two responses. Returns `None` unless they come from containerd or CRI-O, and say
/// whether the network is ready.
pub fn to_reply(version: VersionResponse, status: StatusResponse) -> Option<RuntimeReply> {
    const MAX_VERSION_LENGTH: usize = 64;
    let kind = match version.runtime_name.as_str() {
        "containerd" => RuntimeKind::Containerd,
        "cri-o" => RuntimeKind::CriO,
        _ => return None,
    };
    let mut conditions = status.status?.conditions.into_iter();
    let network = conditions.find(|condition| condition.name == "NetworkReady")?;
    // containerd's condition only says that nothing is loaded, and its last error says why.
    let load_error = status.info.get("lastCNILoadStatus");
    let complaint = load_error.filter(|text| *text != "OK").cloned();
    let printable = version
        .runtime_version
        .chars()
        .filter(char::is_ascii_graphic);
    Some(RuntimeReply {
        kind,
        version: printable.take(MAX_VERSION_LENGTH).collect(),
        complaint: (!network.holds).then(|| complaint.unwrap_or(network.message)),
        cni: cni_settings(&status.info),
    })
}

/// Returns what containerd says of its directories and configs. CRI-O says nothing of them.
fn cni_settings(info: &BTreeMap<String, String>) -> Option<CniSettings> {
    let cni: CniInfo = parse_entry(info, "cniconfig")?;
    let are_absolute =
        cni.plugin_conf_dir.is_absolute() && cni.plugin_dirs.iter().all(|dir| dir.is_absolute());
    if cni.plugin_dirs.is_empty() || !are_absolute {
        return None;
    }
    let settings: SettingsInfo = parse_entry(info, "config").unwrap_or_default();
    let networks = cni.networks.into_iter().flatten();
    let loaded = networks.filter(|network| network.interface != "lo").map(
        |NetworkInfo { config, .. }| LoadedNetwork {
            // JSON cannot carry bytes that are not UTF-8, so such a text differs from its file.
            digest: (!config.source.contains(char::REPLACEMENT_CHARACTER))
                .then(|| Digest::of(config.source.as_bytes())),
            name: config.name,
        },
    );
    let template = Some(settings.cni.conf_template).filter(|path| !path.is_empty());
    Some(CniSettings {
        bin_dirs: cni.plugin_dirs,
        conf_dir: cni.plugin_conf_dir,
        max_conf_num: cni.plugin_max_conf_num,
        conf_template: template.map(PathBuf::from),
        has_internal_loopback: settings.cni.use_internal_loopback,
        loaded: loaded.collect(),
    })
}

fn parse_entry<T: DeserializeOwned>(info: &BTreeMap<String, String>, key: &str) -> Option<T> {
    serde_json::from_str(info.get(key)?).ok()
}
