//! What a config requires of the bin dir: which plugins are run, and with which CNI versions.

use serde_json::Value;

use super::config::{NetworkConfig, field, plugin_type};
use super::release_tag::Version;
use super::{FLANNEL, LOOPBACK};
use crate::sys::is_file_name;

/// The highest version that libcni takes from `cniVersions`.
const HIGHEST_CNI_VERSION: [u32; 3] = [1, 1, 0];

/// A plugin that must be in a bin dir for a config to work.
#[derive(Clone, Debug, PartialEq)]
pub struct RequiredPlugin {
    pub name: String,
    /// Why the plugin is run, in words for a message, such as "flannel's delegate".
    pub reason: String,
    /// The CNI versions that the plugin is called with. It is empty if the config does not decide
    /// that.
    pub versions: Vec<String>,
}

impl NetworkConfig {
    /// Returns every plugin that a pod's set-up runs, each once. That includes those which the
    /// config does not name: default delegates, default IPAM plugins and `loopback`.
    pub fn required_plugins(&self) -> Vec<RequiredPlugin> {
        let mut required = Vec::new();
        for plugin in &self.plugins {
            collect_required(
                plugin,
                "named in the config",
                &self.cni_versions(),
                &mut required,
            );
        }
        // No version is required of `loopback`, since containerd calls it with a config of its own.
        add_required(
            &mut required,
            LOOPBACK,
            "most runtimes run it for every pod",
            &[],
        );
        required
    }

    /// Returns the one or two CNI versions that runtimes call the plugins with. The first is
    /// `cniVersion` (or 0.1.0), which containerd 1.x uses. The last is what newer runtimes use: the
    /// highest of `cniVersion` and `cniVersions` that libcni knows.
    pub fn cni_versions(&self) -> Vec<String> {
        let single = self
            .header
            .get("cniVersion")
            .and_then(Value::as_str)
            .filter(|version| !version.is_empty());
        let listed = self
            .header
            .get("cniVersions")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let numbered = listed
            .chain(single)
            .filter_map(|text| Some((text.parse::<Version>().ok()?.numbers, text)));
        let highest = numbered
            .filter(|(numbers, _)| *numbers <= HIGHEST_CNI_VERSION)
            .max()
            .map(|(_, text)| text);
        let mut versions: Vec<String> = [single.unwrap_or("0.1.0")]
            .into_iter()
            .chain(highest)
            .map(str::to_owned)
            .collect();
        versions.dedup();
        versions
    }

    /// Returns the `cniVersion` that a current runtime passes to each plugin. It is empty if the
    /// config gives no version.
    pub fn effective_cni_version(&self) -> String {
        let has_none = ["cniVersion", "cniVersions"]
            .iter()
            .all(|key| !self.header.contains_key(*key));
        if has_none {
            String::new()
        } else {
            self.cni_versions().pop().unwrap_or_default()
        }
    }

    /// Returns true if the config has the key `cniVersions`.
    pub fn has_version_list(&self) -> bool {
        self.header.contains_key("cniVersions")
    }

    /// Returns the config as a libcni before 1.2 reads it, which is without `cniVersions`.
    pub fn ignoring_version_list(&self) -> Self {
        let mut config = self.clone();
        config.header.shift_remove("cniVersions");
        config
    }

    /// Returns the config as libcni 1.2 and later read it: the version that they pick from
    /// `cniVersions` becomes `cniVersion`, and the list is dropped.
    pub fn following_version_list(&self) -> Self {
        let mut config = self.ignoring_version_list();
        config
            .header
            .insert("cniVersion".into(), self.effective_cni_version().into());
        config
    }

    /// Returns true if a current runtime calls the plugins with this CNI version or a later one.
    pub fn has_cni_version_at_least(&self, numbers: [u32; 3]) -> bool {
        let version = self.effective_cni_version().parse::<Version>();
        version.is_ok_and(|version| version.numbers >= numbers)
    }
}

/// Adds to `required` the plugin of one entry, and the plugins that it runs in turn: its IPAM
/// plugin, flannel's delegate, and the delegates of Multus.
fn collect_required(
    plugin: &Value,
    reason: &str,
    versions: &[String],
    required: &mut Vec<RequiredPlugin>,
) {
    let name = plugin_type(plugin);
    add_required(required, name, reason, versions);
    let inner_type = |key| {
        field(plugin, key)
            .map(plugin_type)
            .filter(|name| !name.is_empty())
    };
    let is_flannel = name == FLANNEL;
    if is_flannel {
        add_required(
            required,
            inner_type("delegate").unwrap_or("bridge"),
            "flannel's delegate",
            versions,
        );
    }
    if let Some(ipam) = inner_type("ipam").or(is_flannel.then_some("host-local")) {
        add_required(required, ipam, &format!("{name}'s IPAM"), versions);
    }
    // Multus carries whole configs, each with its own version.
    for delegate in field(plugin, "delegates")
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
    {
        let version: Vec<String> = field(delegate, "cniVersion")
            .and_then(Value::as_str)
            .map(str::to_owned)
            .into_iter()
            .collect();
        let inner = delegate
            .get("plugins")
            .and_then(Value::as_array)
            .map_or(std::slice::from_ref(delegate), Vec::as_slice);
        for plugin in inner {
            collect_required(plugin, &format!("{name}'s delegate"), &version, required);
        }
    }
}

/// Adds one plugin to `required`, unless it is listed already or its name is no valid file name.
fn add_required(required: &mut Vec<RequiredPlugin>, name: &str, reason: &str, versions: &[String]) {
    if is_file_name(name) && !required.iter().any(|plugin| plugin.name == name) {
        required.push(RequiredPlugin {
            name: name.into(),
            reason: reason.into(),
            versions: versions.to_vec(),
        });
    }
}
