//! The CNI version that a config's plugins are called with.

use serde_json::Value;

use super::config::{NetworkConfig, field, plugin_type};
use super::release_tag::Version;
use super::{FLANNEL, LOOPBACK};
use crate::sys::is_file_name;

/// The highest version that libcni takes from `cniVersions`.
const HIGHEST_CNI_VERSION: [u32; 3] = [1, 1, 0];

/// A plugin that must be in a bin dir.
#[derive(Clone, Debug, PartialEq)]
pub struct RequiredPlugin {
    pub name: String,
    /// How it comes to be called.
    pub reason: String,
    /// The CNI versions that it is called with.
    pub versions: Vec<String>,
}

impl NetworkConfig {
    /// Every plugin that a pod's set-up runs, named in the config or not.
    pub fn needs(&self) -> Vec<RequiredPlugin> {
        let mut needs = Vec::new();
        for plugin in &self.plugins {
            collect_needs(plugin, "named in the config", &self.versions(), &mut needs);
        }
        // containerd calls it with a config, and so a version, of its own.
        add_need(
            &mut needs,
            LOOPBACK,
            "most runtimes run it for every pod",
            &[],
        );
        needs
    }

    /// The versions that plugins are called with: `cniVersion` by containerd 1.x, and the highest
    /// of that and `cniVersions` by newer runtimes.
    pub fn versions(&self) -> Vec<String> {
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

    /// The `cniVersion` that a current runtime passes to each plugin. It is empty if the config has
    /// none.
    pub fn called_with(&self) -> String {
        let has_none = ["cniVersion", "cniVersions"]
            .iter()
            .all(|key| !self.header.contains_key(*key));
        if has_none {
            String::new()
        } else {
            self.versions().pop().unwrap_or_default()
        }
    }

    pub fn has_version_list(&self) -> bool {
        self.header.contains_key("cniVersions")
    }

    /// As a libcni before 1.2 reads it.
    pub fn ignoring_version_list(&self) -> Self {
        let mut config = self.clone();
        config.header.shift_remove("cniVersions");
        config
    }

    /// As a later one does: with the version that it picks from the list as the only one.
    pub fn following_version_list(&self) -> Self {
        let mut config = self.ignoring_version_list();
        config
            .header
            .insert("cniVersion".into(), self.called_with().into());
        config
    }

    /// Whether a current runtime calls its plugins with this version or a later one.
    pub fn is_at_least(&self, numbers: [u32; 3]) -> bool {
        let version = self.called_with().parse::<Version>();
        version.is_ok_and(|version| version.numbers >= numbers)
    }
}

fn collect_needs(
    plugin: &Value,
    reason: &str,
    versions: &[String],
    needs: &mut Vec<RequiredPlugin>,
) {
    let name = plugin_type(plugin);
    add_need(needs, name, reason, versions);
    let inner_type = |key| {
        field(plugin, key)
            .map(plugin_type)
            .filter(|name| !name.is_empty())
    };
    let is_flannel = name == FLANNEL;
    if is_flannel {
        add_need(
            needs,
            inner_type("delegate").unwrap_or("bridge"),
            "flannel's delegate",
            versions,
        );
    }
    if let Some(ipam) = inner_type("ipam").or(is_flannel.then_some("host-local")) {
        add_need(needs, ipam, &format!("{name}'s IPAM"), versions);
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
            collect_needs(plugin, &format!("{name}'s delegate"), &version, needs);
        }
    }
}

fn add_need(needs: &mut Vec<RequiredPlugin>, name: &str, reason: &str, versions: &[String]) {
    if is_file_name(name) && !needs.iter().any(|need| need.name == name) {
        needs.push(RequiredPlugin {
            name: name.into(),
            reason: reason.into(),
            versions: versions.to_vec(),
        });
    }
}
