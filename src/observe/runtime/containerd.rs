//! containerd's settings, which each series of its releases reads in its own way.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use toml::{Table, Value};

use super::files::{Files, paths, take_directories};
use crate::model::version::Version;
use crate::snapshot::runtime::{Runtime, RuntimeKind};
use crate::sys::process::{self, Ending};
use crate::sys::root::Root;

const PLAIN_FILE: &str = "/etc/containerd/config.toml";
/// Each distribution that embeds containerd has its settings and its socket elsewhere. One that is
/// embedded runs the pods, even beside a plain one.
pub const INSTALLATIONS: &[(&str, &str)] = &[
    (
        "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        "/run/k3s/containerd/containerd.sock",
    ),
    (
        "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
        "/run/k3s/containerd/containerd.sock",
    ),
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

/// The first release of each series that reads the settings differently.
const SERIES: [[u32; 3]; 4] = [[1, 0, 0], [2, 0, 0], [2, 1, 0], [2, 2, 0]];
const MAX_FILES: usize = 256;

/// What this installation's settings mean to each series that would run pods with them.
pub fn readings(
    files: &mut Files<'_>,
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
    SERIES
        .into_iter()
        .filter_map(|series| Some((series, read(files, file, socket, &main, series)?)))
        .collect()
}

/// `None` if this series would run no pods with these settings.
fn read(
    files: &mut Files<'_>,
    file: &Path,
    socket: &'static str,
    main: &Table,
    series: [u32; 3],
) -> Option<Runtime> {
    let tables = with_imports(files, file, main, series);
    let version = tables
        .iter()
        .rev()
        .find_map(|(_, table)| table.get("version")?.as_integer())
        .unwrap_or(1);
    let is_first_series = series[0] == 1;
    let sections: &[&str] = match (version, is_first_series) {
        (..=1, true) => &[CRI_1],
        (2, true) => &[CRI_2],
        (_, true) => return None,
        (..=1, false) => &[CRI_1, CRI_2, CRI_3],
        (2, false) => &[CRI_2, CRI_3],
        (_, false) => &[CRI_3],
    };
    // Docker's own containerd has its CRI plugin switched off.
    let mut disabled = tables
        .iter()
        .flat_map(|(_, table)| paths(table.get("disabled_plugins")));
    if disabled.any(|name| {
        [CRI_1, CRI_2, CRI_3]
            .iter()
            .any(|cri| name == Path::new(cri))
    }) {
        return None;
    }

    let defaults = Runtime {
        is_embedded: file != Path::new(PLAIN_FILE),
        ..Runtime::with_defaults(RuntimeKind::Containerd, file, socket)
    };
    let mut runtime = defaults.clone();
    for (file, table) in &tables {
        for section in sections
            .iter()
            .filter_map(|name| table.get("plugins")?.get(name))
        {
            // Before 2.0, a file that touches the plugin replaces its whole section.
            if is_first_series && runtime != defaults {
                runtime = Runtime {
                    file: file.clone(),
                    ..defaults.clone()
                };
            }
            if let Some(cni) = section.get("cni") {
                apply(&mut runtime, file, cni, series);
            }
        }
    }
    Some(runtime)
}

fn apply(runtime: &mut Runtime, file: &Path, cni: &Value, series: [u32; 3]) {
    let bin_keys: &[&str] = if series >= [2, 1, 0] {
        &["bin_dir", "bin_dirs"]
    } else {
        &["bin_dir"]
    };
    take_directories(runtime, file, cni, bin_keys, "conf_dir");
    if let Some(max) = cni.get("max_conf_num").and_then(Value::as_integer) {
        runtime.max_configs = usize::try_from(max)
            .ok()
            .filter(|max| *max > 0)
            .unwrap_or(usize::MAX);
    }
    if let (Some(is_internal), 2..) = (
        cni.get("use_internal_loopback").and_then(Value::as_bool),
        series[0],
    ) {
        runtime.calls_loopback = !is_internal;
    }
}

/// The main file, then what it imports, then what those import.
fn with_imports(
    files: &mut Files<'_>,
    file: &Path,
    main: &Table,
    series: [u32; 3],
) -> Vec<(PathBuf, Table)> {
    let mut main = main.clone();
    if series >= [2, 2, 0] && file == Path::new(PLAIN_FILE) {
        main.entry("imports")
            .or_insert("/etc/containerd/conf.d/*.toml".into());
    }

    let mut tables = Vec::<(PathBuf, Table)>::new();
    let mut pending = VecDeque::from([(file.to_path_buf(), main)]);
    while let Some((file, table)) = pending.pop_front() {
        if tables.len() >= MAX_FILES || tables.iter().any(|(seen, _)| *seen == file) {
            continue;
        }
        for pattern in paths(table.get("imports")) {
            for import in files.expand(&file.with_file_name("").join(pattern)) {
                pending.extend(files.table(&import).map(|table| (import, table)));
            }
        }
        tables.push((file, table));
    }
    tables
}

/// What the node's containerd says that it is, if it can be found and run from here.
pub fn release(root: &Root) -> Option<Version> {
    let programs = ["/usr/local/bin", "/usr/bin", "/opt/bin"]
        .map(|dir| root.follow(&Path::new(dir).join("containerd")));
    let mut command = Command::new(programs.iter().find(|program| program.is_file())?);
    let Ok(Ending::Exited { stdout, .. }) = process::run(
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
