//! What the runtime and host-local remember about running pods.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::cni::config::{NetworkConfig, field};
use crate::error::Result;
use crate::sys::file;
use crate::sys::root::Root;

pub const RESULTS_DIR: &str = "/var/lib/cni/results";
pub const FLANNEL_DIR: &str = "/var/lib/cni/flannel";

/// One interface of one pod, from libcni's cache of results.
pub struct Attachment {
    pub network: String,
    pub interface: String,
    /// `namespace/name`, where the runtime passed them.
    pub pod: Option<(String, String)>,
}

pub fn attachments(root: &Root) -> Result<Vec<Attachment>> {
    let read = |name| {
        let result: Value =
            serde_json::from_slice(&file::read(&root.follow(&Path::new(RESULTS_DIR).join(name))).ok()?).ok()?;
        let argument =
            |key: &str| Some(result["cniArgs"].as_array()?.iter().find(|pair| pair[0] == key)?[1].as_str()?.to_owned());
        Some(Attachment {
            network: result["networkName"].as_str()?.into(),
            interface: result["ifName"].as_str().unwrap_or("eth0").into(),
            pod: argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME")),
        })
    };
    Ok(root.names(Path::new(RESULTS_DIR))?.into_iter().filter_map(read).collect())
}

/// Where host-local keeps the leases of this network.
pub fn lease_dir(config: &NetworkConfig) -> PathBuf {
    let data_dir = config.plugins.iter().find_map(|plugin| field(field(plugin, "ipam")?, "dataDir")?.as_str());
    Path::new(data_dir.unwrap_or("/var/lib/cni/networks")).join(config.name())
}

/// How many addresses host-local has handed out on this network.
pub fn leases(root: &Root, config: &NetworkConfig) -> Result<usize> {
    let names = root.names(&lease_dir(config))?;
    Ok(names.iter().filter(|name| name.to_str().is_some_and(|name| name.parse::<IpAddr>().is_ok())).count())
}
