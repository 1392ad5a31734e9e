//! Reads containerd's settings, also where a distribution such as k3s embeds it.
//!
//! The files are read as current releases read them. Older ones differ in a few corners, which
//! matter only while the runtime's socket does not answer.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::containerd_faults;
use super::settings::{CommandLine, SettingsReader, paths};
use crate::node::snapshot::{CriSwitch, Libcni, LibcniRange, Runtime, RuntimeKind};
use crate::sys::parent;

/// The settings and the socket of the plain containerd, which is the one that no distribution
/// embeds.
const PLAIN_FILE: &str = "/etc/containerd/config.toml";
const PLAIN_SOCKET: &str = "/run/containerd/containerd.sock";
/// k3s and RKE2 use one socket. For their settings files, see `rancher_settings_file`.
const RANCHER_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const MICROK8S_SOCKET: &str = "/var/snap/microk8s/common/run/containerd.sock";
const K0S_SOCKET: &str = "/run/k0s/containerd.sock";
pub const EMBEDDED_SOCKETS: [&str; 3] = [RANCHER_SOCKET, MICROK8S_SOCKET, K0S_SOCKET];

/// The names of the CRI plugin's table in the three versions of the settings' format.
const CRI_1: &str = "cri";
const CRI_2: &str = "io.containerd.grpc.v1.cri";
const CRI_3: &str = "io.containerd.cri.v1.runtime";
/// From 2.0 on, the CRI plugin also needs this plugin in order to load.
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";

const MAX_FILES: usize = 256;

/// Each settings file of one containerd with its content, in the order in which they are merged.
pub type SettingsFiles = [(PathBuf, Table)];

/// Returns each containerd that has settings on the node, and the entries that switch CRI off in
/// the plain one. A plain containerd with a socket and no settings runs with its defaults.
pub fn read(files: &mut SettingsReader<'_>) -> (Vec<Runtime>, Vec<CriSwitch>) {
    let embedded = [
        (rancher_settings_file(files, "k3s"), RANCHER_SOCKET),
        (rancher_settings_file(files, "rke2"), RANCHER_SOCKET),
        (
            "/var/snap/microk8s/current/args/containerd.toml".into(),
            MICROK8S_SOCKET,
        ),
        ("/etc/k0s/containerd.toml".into(), K0S_SOCKET),
    ];
    let mut runtimes = Vec::new();
    for (file, socket) in embedded {
        if let Some(main) = files.table(&file) {
            let tables = with_imports(files, &file, main);
            runtimes.push(Runtime {
                is_embedded: true,
                ..interpret(files, &tables, socket)
            });
        }
    }

    let file = Path::new(PLAIN_FILE);
    let defaults = files.exists(PLAIN_SOCKET).then(Table::new);
    let Some(main) = files.table(file).or(defaults) else {
        return (runtimes, Vec::new());
    };
    let tables = with_imports(files, file, main);
    let mut plain = interpret(files, &tables, PLAIN_SOCKET);
    let named_socket = |(_, table): &(_, Table)| paths(table.get("grpc")?.get("address")).pop();
    if let Some(socket) = tables.iter().rev().find_map(named_socket) {
        plain.socket = socket;
    }
    runtimes.push(plain);
    (runtimes, switches_in(&tables))
}

/// Returns the runtime that the settings files in `tables` describe. They are merged key by key.
fn interpret(files: &SettingsReader<'_>, tables: &SettingsFiles, socket: &str) -> Runtime {
    let mut runtime =
        Runtime::with_defaults(RuntimeKind::Containerd, &tables[0].0, Path::new(socket));
    if format_version(tables) >= 3 {
        runtime.libcni = LibcniRange::since(Libcni::V1_2);
    }

    let mut cni = Table::new();
    for (file, name, section) in cri_sections(tables) {
        let Some(keys) = section.get("cni").and_then(Value::as_table) else {
            continue;
        };
        let directory_keys = ["bin_dir", "bin_dirs", "conf_dir"];
        if directory_keys.iter().any(|key| keys.contains_key(*key)) {
            runtime.file.clone_from(file);
        }
        cni.extend(keys.clone());
        // As it migrates an old table, containerd turns `bin_dir` into the list.
        if name != CRI_3 && keys.contains_key("bin_dir") {
            let dir = cni.remove("bin_dir");
            cni.extend(dir.map(|dir| ("bin_dirs".to_owned(), dir)));
        }
    }
    if format_version(tables) >= 3 && cni.contains_key("bin_dirs") {
        // That key came with 2.1, and so with the libcni that reads drop-ins.
        runtime.libcni = LibcniRange::since(Libcni::V1_3);
    }
    runtime.faults = containerd_faults::find(files, tables);
    apply_cni_table(&mut runtime, &cni);
    runtime
}

/// Returns each table of the CRI plugin that counts, with its file and its name. The last wins.
pub fn cri_sections(tables: &SettingsFiles) -> Vec<(&PathBuf, &'static str, &Value)> {
    let names: &[&str] = match format_version(tables) {
        ..=1 => &[CRI_1, CRI_2, CRI_3],
        2 | 3 => &[CRI_2, CRI_3],
        _ => &[CRI_3],
    };
    let mut sections = Vec::new();
    for (file, table) in tables {
        for name in names {
            let section = table.get("plugins").and_then(|plugins| plugins.get(name));
            sections.extend(section.map(|section| (file, *name, section)));
        }
    }
    sections
}

/// Returns the entries of `disabled_plugins` that name a part of CRI. The lists of all the files
/// add up. From version 2 of the settings on, the short name `cri` keeps containerd from starting
/// at all.
fn switches_in(tables: &SettingsFiles) -> Vec<CriSwitch> {
    let mut switches = Vec::new();
    for (file, table) in tables {
        let disabled = table.get("disabled_plugins").and_then(Value::as_array);
        for plugin in disabled.into_iter().flatten().filter_map(Value::as_str) {
            let needs_containerd_2 = match plugin {
                CRI_1 => false,
                CRI_2 => format_version(tables) < 2,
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
pub fn version_of(table: &Table) -> Option<i64> {
    table.get("version")?.as_integer()
}

/// Returns the version of the settings' format: the last that a file declares, or else 1.
fn format_version(tables: &SettingsFiles) -> i64 {
    let declared = tables.iter().rev().find_map(|(_, table)| version_of(table));
    declared.unwrap_or(1)
}

/// Copies the settings in `cni` into `runtime`. `cni` is the table of that name, merged from all
/// the files.
fn apply_cni_table(runtime: &mut Runtime, cni: &Table) {
    let (single, listed) = (paths(cni.get("bin_dir")), paths(cni.get("bin_dirs")));
    // A list that only repeats the default gives way to `bin_dir`.
    if !listed.is_empty() && listed != runtime.bin_dirs {
        runtime.bin_dirs = listed;
        if !single.is_empty() {
            let fault = containerd_faults::both_bin_dir_keys(&runtime.file);
            runtime.faults.push(fault);
        }
    } else if !single.is_empty() && single != runtime.bin_dirs {
        runtime.bin_dirs_from_2_4 = Some(std::mem::replace(&mut runtime.bin_dirs, single));
    }

    if let Some(dir) = paths(cni.get("conf_dir")).pop() {
        runtime.conf_dir = dir;
    }
    runtime.conf_template = paths(cni.get("conf_template")).pop();
    if let Some(max) = cni.get("max_conf_num").and_then(Value::as_integer) {
        runtime.set_max_conf_num(max);
    }
    runtime.calls_loopback = cni.get("use_internal_loopback") != Some(&Value::Boolean(true));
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
pub fn imports(file: &Path, table: &Table) -> Vec<PathBuf> {
    let listed = paths(table.get("imports"));
    listed.iter().map(|path| parent(file).join(path)).collect()
}

pub fn is_glob(import: &Path) -> bool {
    import.to_string_lossy().contains('*')
}

/// Returns the file in which the distribution `name`, k3s or RKE2, writes the settings of its
/// containerd. The file is in the data dir, which a flag or the distribution's settings may move.
fn rancher_settings_file(files: &mut SettingsReader<'_>, name: &str) -> PathBuf {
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
