//! Reads containerd's settings, also where a distribution such as k3s embeds it.
//!
//! Each series of containerd's releases reads the same files in its own way, and the files do not
//! say which release is installed. So they are interpreted once for each series.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use toml::{Table, Value};

use super::settings::{CommandLine, SettingsReader, paths};
use crate::cni::Version;
use crate::node::snapshot::{CriSwitch, Libcni, LibcniRange, Runtime, RuntimeKind};
use crate::sys::process::{self, ProcessEnd};
use crate::sys::{Root, parent};

/// The settings of the plain containerd, which is the one that no distribution embeds.
const PLAIN_FILE: &str = "/etc/containerd/config.toml";
/// The settings file and the socket of each containerd that has them at fixed paths. An embedded
/// containerd runs the pods, even beside a plain one. For k3s and RKE2, see
/// `rancher_settings_file`.
pub const INSTALLATIONS: &[(&str, &str)] = &[
    (
        "/var/snap/microk8s/current/args/containerd.toml",
        "/var/snap/microk8s/common/run/containerd.sock",
    ),
    ("/etc/k0s/containerd.toml", "/run/k0s/containerd.sock"),
    (PLAIN_FILE, "/run/containerd/containerd.sock"),
];

/// The names of the CRI plugin's table in the three versions of the settings' format.
const CRI_1: &str = "cri";
const CRI_2: &str = "io.containerd.grpc.v1.cri";
const CRI_3: &str = "io.containerd.cri.v1.runtime";
/// From 2.0 on, the CRI plugin also needs this plugin in order to load.
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";

/// The first release of each series that reads the settings differently.
const SERIES: [[u32; 3]; 4] = [[1, 0, 0], [2, 0, 0], [2, 1, 0], [2, 3, 0]];
const MAX_FILES: usize = 256;

/// Reads the containerd whose main settings are in `file`. Returns what they mean to each series
/// that would run pods with them, oldest first.
///
/// The result is empty if the file cannot be read, except that a plain containerd whose socket
/// exists is taken to run with its defaults.
pub fn readings(
    files: &mut SettingsReader<'_>,
    file: &Path,
    socket: &'static str,
) -> Vec<([u32; 3], Runtime)> {
    let main = match files.table(file) {
        Some(main) => main,
        None if file == Path::new(PLAIN_FILE) && files.root.follow(Path::new(socket)).exists() => {
            Table::new()
        }
        None => return Vec::new(),
    };
    let tables = with_imports(files, file, main);
    let defaults = Runtime {
        is_embedded: file != Path::new(PLAIN_FILE),
        faults: missing_imports(files, &tables),
        ..Runtime::with_defaults(RuntimeKind::Containerd, file, socket)
    };
    let mut readings: Vec<_> = SERIES
        .into_iter()
        .filter_map(|series| Some((series, interpret_for_series(&tables, &defaults, series)?)))
        .collect();

    // Settings that the older series would not start with show a newer libcni.
    if let Some(&(oldest, _)) = readings.first() {
        for (_, runtime) in &mut readings {
            runtime.libcni = LibcniRange::since(Libcni::of_containerd(oldest));
        }
    }
    readings
}

/// Interprets the settings files in `tables` as one series of containerd does. Returns `None` if
/// that series would run no pods with them.
fn interpret_for_series(
    tables: &[(PathBuf, Table)],
    defaults: &Runtime,
    series: [u32; 3],
) -> Option<Runtime> {
    let version = tables.iter().rev().find_map(|(_, table)| version_of(table));
    let sections = cri_table_names(version.unwrap_or(1), series)?;
    // Docker's own containerd has its CRI plugin switched off.
    if !switches_in(tables).is_empty() {
        return None;
    }

    let mut runtime = defaults.clone();
    let mut cni = Table::new();
    for (file, table) in tables {
        for name in sections {
            let Some(section) = table.get("plugins").and_then(|plugins| plugins.get(name)) else {
                continue;
            };
            // Before 2.0, a file that touches the plugin replaces its whole section.
            if series[0] == 1 && !cni.is_empty() {
                cni.clear();
                runtime.file.clone_from(file);
            }
            let Some(keys) = section.get("cni").and_then(Value::as_table) else {
                continue;
            };
            if ["bin_dir", "bin_dirs", "conf_dir"]
                .iter()
                .any(|key| keys.contains_key(*key))
            {
                runtime.file.clone_from(file);
            }
            cni.extend(keys.clone());
            // As it migrates an old table, 2.1 turns `bin_dir` into the list.
            let is_migrated = series >= [2, 1, 0] && *name != CRI_3;
            if is_migrated && keys.contains_key("bin_dir") {
                let dir = cni.remove("bin_dir");
                cni.extend(dir.map(|dir| ("bin_dirs".to_owned(), dir)));
            }
        }
    }

    apply_cni_table(&mut runtime, &cni, series);
    if series >= [2, 3, 0] {
        runtime.faults.extend(newer_imports(tables));
    }
    Some(runtime)
}

/// Returns the entries of `disabled_plugins` that switch CRI off in the plain containerd.
pub fn cri_switches(files: &mut SettingsReader<'_>) -> Vec<CriSwitch> {
    let file = Path::new(PLAIN_FILE);
    let main = files.table(file).unwrap_or_default();
    switches_in(&with_imports(files, file, main))
}

/// Returns the entries of `disabled_plugins` that name a part of CRI. The lists of all the files
/// add up. From version 2 of the settings on, the short name `cri` keeps containerd from starting
/// at all.
fn switches_in(tables: &[(PathBuf, Table)]) -> Vec<CriSwitch> {
    let version = tables.iter().rev().find_map(|(_, table)| version_of(table));
    let mut switches = Vec::new();
    for (file, table) in tables {
        let disabled = table.get("disabled_plugins").and_then(Value::as_array);
        for plugin in disabled.into_iter().flatten().filter_map(Value::as_str) {
            let needs_containerd_2 = match plugin {
                CRI_1 => false,
                CRI_2 => version < Some(2),
                CRI_3 | CRI_IMAGES => true,
                _ => continue,
            };
            switches.push(CriSwitch {
                file: file.clone(),
                plugin: plugin.into(),
                needs_containerd_2,
            });
        }
    }
    switches
}

/// Returns the version of the settings' format that a file declares.
fn version_of(table: &Table) -> Option<i64> {
    table.get("version")?.as_integer()
}

/// Returns the names of the plugin tables from which `series` takes CNI settings, in a file of this
/// format `version`. The last table wins. Returns `None` if the series does not know the version.
fn cri_table_names(version: i64, series: [u32; 3]) -> Option<&'static [&'static str]> {
    match (version, series) {
        (..=1, [1, ..]) => Some(&[CRI_1]),
        (2, [1, ..]) => Some(&[CRI_2]),
        (_, [1, ..]) => None,
        (..=1, _) => Some(&[CRI_1, CRI_2, CRI_3]),
        (2, _) | (3, [2, 3, _]) => Some(&[CRI_2, CRI_3]),
        (3, _) | (_, [2, 3, _]) => Some(&[CRI_3]),
        _ => None,
    }
}

/// Copies the settings in `cni` into `runtime`, as `series` understands them. `cni` is the table of
/// that name, merged from all the files.
fn apply_cni_table(runtime: &mut Runtime, cni: &Table, series: [u32; 3]) {
    let (single, listed) = (paths(cni.get("bin_dir")), paths(cni.get("bin_dirs")));
    // A list that only repeats the default gives way to `bin_dir`.
    let has_list = series >= [2, 1, 0] && !listed.is_empty() && listed != runtime.bin_dirs;
    if has_list && !single.is_empty() {
        let fault = "leaves both bin_dir and bin_dirs set".into();
        runtime.faults.push((runtime.file.clone(), fault));
    }
    if has_list {
        runtime.bin_dirs = listed;
    } else if !single.is_empty() {
        runtime.bin_dirs = single;
    }

    if let Some(dir) = paths(cni.get("conf_dir")).pop() {
        runtime.conf_dir = dir;
    }
    if let Some(max) = cni.get("max_conf_num").and_then(Value::as_integer) {
        runtime.max_configs = usize::try_from(max)
            .ok()
            .filter(|max| *max > 0)
            .unwrap_or(usize::MAX);
    }
    if series[0] >= 2 && cni.get("use_internal_loopback") == Some(&Value::Boolean(true)) {
        runtime.calls_loopback = false;
    }
}

/// Returns each settings file with its content: the main file, then what it imports, then what
/// those import. No file is listed twice.
fn with_imports(files: &mut SettingsReader<'_>, file: &Path, main: Table) -> Vec<(PathBuf, Table)> {
    let mut tables = Vec::<(PathBuf, Table)>::new();
    let mut pending = VecDeque::from([(file.to_path_buf(), main)]);
    while let Some((file, table)) = pending.pop_front() {
        if tables.len() >= MAX_FILES || tables.iter().any(|(seen, _)| *seen == file) {
            continue;
        }
        for pattern in imports(&file, &table) {
            let named = if is_glob(&pattern) {
                files.expand(&pattern)
            } else {
                vec![pattern]
            };
            for import in named {
                pending.extend(files.table(&import).map(|table| (import, table)));
            }
        }
        tables.push((file, table));
    }
    tables
}

/// Returns the paths and globs that `file` imports, with relative ones joined to its directory.
fn imports(file: &Path, table: &Table) -> Vec<PathBuf> {
    let listed = paths(table.get("imports"));
    listed.iter().map(|path| parent(file).join(path)).collect()
}

fn is_glob(import: &Path) -> bool {
    import.to_string_lossy().contains('*')
}

/// Returns a fault for each import that is missing. A glob may match nothing, but a file that is
/// named must be there.
fn missing_imports(
    files: &SettingsReader<'_>,
    tables: &[(PathBuf, Table)],
) -> Vec<(PathBuf, String)> {
    let mut faults = Vec::new();
    for (file, table) in tables {
        for import in imports(file, table) {
            if !is_glob(&import) && matches!(files.root.follow(&import).try_exists(), Ok(false)) {
                let fault = format!("imports {}, which is not there", import.display());
                faults.push((file.clone(), fault));
            }
        }
    }
    faults
}

/// Returns a fault for each import that declares a higher format version than the main file, which
/// containerd rejects from 2.3 on.
fn newer_imports(tables: &[(PathBuf, Table)]) -> Vec<(PathBuf, String)> {
    let Some(main) = version_of(&tables[0].1) else {
        return Vec::new();
    };
    let newer = tables
        .iter()
        .filter(|(_, table)| version_of(table) > Some(main));
    let fault = format!("has a higher version than the main file's {main}");
    newer
        .map(|(file, _)| (file.clone(), fault.clone()))
        .collect()
}

/// Runs `containerd --version`, and returns the release that it names. Returns `None` if the node's
/// containerd cannot be found or run from here.
pub fn ask_containerd_release(root: &Root) -> Option<Version> {
    let programs = ["/usr/local/bin", "/usr/bin", "/opt/bin"]
        .map(|dir| root.follow(&Path::new(dir).join("containerd")));
    let mut command = Command::new(programs.iter().find(|program| program.is_file())?);
    let Ok(ProcessEnd::Exited { stdout, .. }) = process::run(
        command.arg("--version").env_clear(),
        b"",
        Duration::from_secs(5),
    ) else {
        return None;
    };
    // Distributions add to the number, as in 1.6.20~ds1.
    String::from_utf8_lossy(&stdout)
        .split_whitespace()
        .find_map(|word| word.split(['~', '+', '-']).next()?.parse().ok())
}

/// The distributions that keep containerd's settings in their data dir. Both use one socket.
pub const RANCHER_DISTRIBUTIONS: [&str; 2] = ["k3s", "rke2"];
pub const RANCHER_SOCKET: &str = "/run/k3s/containerd/containerd.sock";

/// Returns the file in which the distribution `name`, k3s or RKE2, writes the settings of its
/// containerd. The file is in the data dir, which a flag or the distribution's settings may move.
pub fn rancher_settings_file(files: &mut SettingsReader<'_>, name: &str) -> PathBuf {
    let data_dir = data_dir_by_flag(files, name)
        .or_else(|| data_dir_by_settings(files, name))
        .unwrap_or_else(|| Path::new("/var/lib/rancher").join(name));
    data_dir.join("agent/etc/containerd/config.toml")
}

/// Returns the data dir that the command line of one of the distribution's services names.
fn data_dir_by_flag(files: &mut SettingsReader<'_>, name: &str) -> Option<PathBuf> {
    ["", "-server", "-agent"].into_iter().find_map(|role| {
        let command = CommandLine::of_service(files, &format!("{name}{role}.service"))?;
        command
            .flag("--data-dir")
            .or(command.flag("-d"))
            .map(PathBuf::from)
    })
}

/// Returns the `data-dir` in the distribution's `config.yaml` or its drop-ins, of which the last
/// file wins. The key is a plain one at the top level, so no YAML parser is needed.
fn data_dir_by_settings(files: &mut SettingsReader<'_>, name: &str) -> Option<PathBuf> {
    let main = Path::new("/etc/rancher").join(name).join("config.yaml");
    let drop_ins = files.expand(&main.with_added_extension("d").join("*.{yaml,yml}"));
    drop_ins.iter().rev().chain([&main]).find_map(|file| {
        let text = files.text(file)?;
        let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
        let (_, value) =
            pairs.rfind(|(key, _)| key.trim_end().trim_matches(['"', '\'']) == "data-dir")?;
        let dir = value.split(" #").next()?.trim().trim_matches(['"', '\'']);
        dir.starts_with('/').then(|| dir.into())
    })
}
