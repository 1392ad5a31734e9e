//! Reads the two CNI directories in Nomad's settings.

use std::path::{Path, PathBuf};

use super::settings::SettingsReader;
use crate::node::snapshot::NomadSettings;

/// Reads `cni_path` and `cni_config_dir` from the files in `/etc/nomad.d`. A later file wins.
pub fn read(files: &mut SettingsReader<'_>) -> NomadSettings {
    let mut settings = NomadSettings::default();
    for file in files.expand(Path::new("/etc/nomad.d/*.{hcl,json}")) {
        let text = files.text(&file).unwrap_or_default();
        if let Some(list) = string_at(&text, "cni_path") {
            settings.bin_dirs = Some(list.split(':').map(PathBuf::from).collect());
            settings.file = Some(file.clone());
        }
        if let Some(dir) = string_at(&text, "cni_config_dir") {
            settings.conf_dir = Some(dir.into());
            settings.file = Some(file);
        }
    }
    settings
}

/// Returns the value of the last `key = "value"` or `"key": "value"` that is neither commented out
/// nor empty. Blocks are ignored, because no block but `client` has the keys that we look for.
fn string_at<'t>(text: &'t str, key: &str) -> Option<&'t str> {
    text.lines().rev().find_map(|line| {
        let (before, after) = line.split_once(key)?;
        if before.contains('#') || before.trim_start().starts_with("//") {
            return None;
        }
        let value = after
            .trim_start_matches(['"', ' ', '\t'])
            .strip_prefix(['=', ':'])?;
        let (value, _) = value.trim_start().strip_prefix('"')?.split_once('"')?;
        (!value.is_empty()).then_some(value)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_in_hcl_and_in_json() {
        for (text, value) in [
            ("client {\n  cni_path = \"/a:/b\" # why\n}", Some("/a:/b")),
            (r#"{"client": {"cni_path": "/a"}}"#, Some("/a")),
            ("# cni_path = \"/a\"\n  // cni_path = \"/b\"", None),
            ("cni_path = \"\"", None),
        ] {
            assert_eq!(string_at(text, "cni_path"), value, "{text}");
        }
    }
}
