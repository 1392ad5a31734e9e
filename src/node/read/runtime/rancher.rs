//! Where k3s and RKE2 write the settings of the containerd that they embed.

use std::path::{Path, PathBuf};

use super::files::SettingsReader;
use super::unit::CommandLine;

pub const DISTRIBUTIONS: [&str; 2] = ["k3s", "rke2"];
pub const SOCKET: &str = "/run/k3s/containerd/containerd.sock";

pub fn containerd_file(files: &mut SettingsReader<'_>, name: &str) -> PathBuf {
    let data_dir = data_dir_by_flag(files, name)
        .or_else(|| data_dir_by_settings(files, name))
        .unwrap_or_else(|| Path::new("/var/lib/rancher").join(name));
    data_dir.join("agent/etc/containerd/config.toml")
}

fn data_dir_by_flag(files: &mut SettingsReader<'_>, name: &str) -> Option<PathBuf> {
    ["", "-server", "-agent"].into_iter().find_map(|role| {
        let command = CommandLine::of(files, &format!("{name}{role}.service"))?;
        command
            .flag("--data-dir")
            .or(command.flag("-d"))
            .map(PathBuf::from)
    })
}

/// The key is a plain one at the top level of a YAML file, and the last file wins.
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
