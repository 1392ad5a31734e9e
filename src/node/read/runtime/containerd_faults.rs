//! Finds the settings that are valid TOML, and that containerd is known to refuse all the same.

use std::ops::Range;
use std::path::Path;

use toml::Value;

use super::containerd::{SettingsFiles, cri_sections, imports, is_glob, version_of};
use super::settings::SettingsReader;
use crate::node::snapshot::SettingsFault;

const ANY_LATER: [u32; 3] = [u32::MAX; 3];
/// The keys of the `cni` table, each with its TOML type.
const CNI_KEYS: [(&str, &str); 8] = [
    ("bin_dir", "string"),
    ("bin_dirs", "array"),
    ("conf_dir", "string"),
    ("conf_template", "string"),
    ("ip_pref", "string"),
    ("max_conf_num", "integer"),
    ("setup_serially", "boolean"),
    ("use_internal_loopback", "boolean"),
];

/// Returns the faults of these settings files.
pub fn find(files: &SettingsReader<'_>, tables: &SettingsFiles) -> Vec<SettingsFault> {
    let mut faults = Vec::new();
    let main_version = version_of(&tables[0].1);
    for (file, table) in tables {
        // A glob may match nothing, but a file that is named must be there.
        for import in imports(file, table) {
            if !is_glob(&import) && matches!(files.root.follow(&import).try_exists(), Ok(false)) {
                let reason = format!("imports {}, which is not there", import.display());
                faults.push(fault(file, reason, None));
            }
        }
        let Some(version) = version_of(table) else {
            continue;
        };
        if let Some(main) = main_version.filter(|main| version > *main) {
            let reason = format!("has a higher version than the main file's {main}");
            faults.push(fault(file, reason, Some([2, 3, 0]..ANY_LATER)));
        }
        // containerd 1.x does not check the number, and 2.3 is the first to know version 4.
        let first_that_may_know_it = match version {
            ..=3 => continue,
            4 => [2, 3, 0],
            _ => [2, 5, 0],
        };
        let reason = format!("has version = {version}, which is too new for this containerd");
        faults.push(fault(file, reason, Some([2, 0, 0]..first_that_may_know_it)));
    }
    for (file, _, section) in cri_sections(tables) {
        faults.extend(faults_of_cri_section(file, section));
    }
    faults
}

fn faults_of_cri_section(file: &Path, section: &Value) -> Vec<SettingsFault> {
    let mut faults = Vec::new();
    for (key, wanted) in CNI_KEYS {
        let value = section.get("cni").and_then(|cni| cni.get(key));
        if let Some(found) = value.map(Value::type_str).filter(|found| *found != wanted) {
            let reason = format!("gives {key} the type {found}, where it needs {wanted}");
            faults.push(fault(file, reason, None));
        }
    }

    let default_runtime = || {
        let containerd = section.get("containerd")?;
        let name = containerd
            .get("default_runtime_name")
            .and_then(Value::as_str);
        let named = || containerd.get("runtimes")?.get(name.unwrap_or("runc"));
        named()?.get("runtime_type")?.as_str()
    };
    if section.get("systemd_cgroup") == Some(&Value::Boolean(true))
        && default_runtime() != Some("io.containerd.runtime.v1.linux")
    {
        let reason = "sets systemd_cgroup, where runc's options need SystemdCgroup".into();
        faults.push(fault(file, reason, Some([1, 6, 0]..[2, 0, 0])));
    }
    faults
}

/// Returns the fault of settings that have both `bin_dir` and `bin_dirs`.
pub fn both_bin_dir_keys(file: &Path) -> SettingsFault {
    let reason = "leaves both bin_dir and bin_dirs set".into();
    fault(file, reason, Some([2, 1, 0]..[2, 4, 0]))
}

fn fault(file: &Path, reason: String, releases: Option<Range<[u32; 3]>>) -> SettingsFault {
    SettingsFault {
        file: file.into(),
        reason,
        releases,
    }
}
