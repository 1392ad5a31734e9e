//! The container runtimes that a node has settings for.

use std::path::{Path, PathBuf};

use crate::model::names::default_directories;

#[derive(Clone, Debug, Default)]
pub struct Runtimes {
    pub installations: Vec<Installation>,
    pub unreadable: Vec<String>,
    /// Settings files with which a runtime will not start, and what is wrong in each.
    pub invalid: Vec<(PathBuf, String)>,
}

#[derive(Clone, Debug)]
pub struct Installation {
    pub socket: Socket,
    /// What its settings mean, from each release on that reads them in its own way.
    pub readings: Vec<([u32; 3], Runtime)>,
}

/// A runtime that has been removed leaves its settings, but its socket goes with the next boot.
/// Until then, the socket of one that was killed is there too.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Socket {
    Absent,
    Present,
    /// This is found out only where a node has several runtimes.
    Listening,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum RuntimeKind {
    #[strum(to_string = "containerd")]
    Containerd,
    #[strum(to_string = "CRI-O")]
    CriO,
}

/// What a runtime's settings come to.
#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub kind: RuntimeKind,
    /// The settings file that has the last word on the directories.
    pub file: PathBuf,
    pub socket: &'static str,
    /// Part of a distribution such as k3s, which brings its own iptables.
    pub is_embedded: bool,
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    /// How many configs each pod joins.
    pub max_configs: usize,
    pub calls_loopback: bool,
    /// The only network that it uses, whatever the order.
    pub default_network: Option<String>,
    /// Nomad and podman pick a config by its network's name, so order means nothing.
    pub picks_by_name: bool,
}

impl Runtime {
    pub fn with_defaults(kind: RuntimeKind, file: &Path, socket: &'static str) -> Self {
        let (bin_dir, conf_dir) = default_directories();
        Self {
            kind,
            file: file.into(),
            socket,
            is_embedded: false,
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            max_configs: 1,
            calls_loopback: kind == RuntimeKind::Containerd,
            default_network: None,
            picks_by_name: false,
        }
    }

    /// Whether it calls CHECK as it creates a pod, and fails the pod if that fails.
    pub fn calls_check(&self) -> bool {
        self.kind == RuntimeKind::CriO
    }

    /// CRI-O forwards host ports itself, and tells portmap nothing of them.
    pub fn passes_host_ports(&self) -> bool {
        self.kind != RuntimeKind::CriO
    }

    /// For a node on which no runtime's settings can be found.
    pub fn assumed(bin_dir: &Path, conf_dir: &Path) -> Self {
        Self {
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            ..Self::with_defaults(RuntimeKind::Containerd, Path::new(""), "")
        }
    }
}
