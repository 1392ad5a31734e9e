//! The CNI version that a config's plugins are called with.

use serde_json::Value;

use super::config::NetworkConfig;
use super::release_tag::Version;

/// The highest version that libcni takes from `cniVersions`.
const HIGHEST_CNI_VERSION: [u32; 3] = [1, 1, 0];

impl NetworkConfig {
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
