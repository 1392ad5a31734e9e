//! The container runtimes that a node has settings for, and the rules in which they differ.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::runtime_reply::{RuntimeReply, SocketState};
use crate::cni::Version;
use crate::sys::default_directories;

/// All that the node's container runtimes have said, or their settings files.
#[derive(Clone, Debug, Default)]
pub struct Runtimes {
    /// The runtimes that may run the node's pods.
    pub installations: Vec<Runtime>,
    /// The runtime's socket as the kubelet's settings name it, with symlinks followed.
    pub kubelet_socket: Option<PathBuf>,
    /// Nomad runs beside the other runtimes, so it is not among `installations`.
    pub nomad: NomadSettings,
    /// A message for each settings file or directory that could not be read.
    pub unreadable: Vec<String>,
    /// Settings files with which a runtime will not start, and what is wrong in each.
    pub invalid: Vec<(PathBuf, String)>,
    /// The settings that keep the plain containerd from running pods, and so out of
    /// `installations`.
    pub cri_switches: Vec<CriSwitch>,
}

/// An entry of containerd's `disabled_plugins` that names a part of its CRI.
#[derive(Clone, Debug)]
pub struct CriSwitch {
    pub file: PathBuf,
    pub plugin: String,
    /// True if the entry takes effect only from containerd 2.0 on, because 1.x has no plugin of
    /// that name under this version of the settings.
    pub needs_containerd_2: bool,
}

/// The CNI directories that Nomad's settings name. `None` means that they name none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NomadSettings {
    /// The last settings file that names a directory.
    pub file: Option<PathBuf>,
    pub bin_dirs: Option<Vec<PathBuf>>,
    pub conf_dir: Option<PathBuf>,
}

/// A setting that is valid TOML, and that the runtime refuses all the same.
#[derive(Clone, Debug, PartialEq)]
pub struct SettingsFault {
    pub file: PathBuf,
    /// What is wrong, in words that complete the sentence "the file ...".
    pub reason: String,
    /// The releases that refuse it, or `None` if all do.
    pub releases: Option<Range<[u32; 3]>>,
}

/// The container runtimes that we know. The tour in `node/mod.rs` tells how to add one.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display)]
pub enum RuntimeKind {
    #[strum(to_string = "containerd")]
    Containerd,
    #[strum(to_string = "CRI-O")]
    CriO,
    #[strum(to_string = "cri-dockerd")]
    CriDockerd,
    Nomad,
    /// Something else that picks networks by name, such as podman.
    #[strum(to_string = "the runtime")]
    Other,
}

/// The versions of libcni that differ in how they run a config.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Libcni {
    /// libcni 1.1 and older cannot read a result of CNI 1.1.0, and ignore `cniVersions`.
    V1_1,
    /// libcni 1.2 knows both, and stores each pod's network namespace in its cache.
    V1_2,
    /// libcni 1.3 also appends the drop-ins in `<conf dir>/<network name>/` to a list.
    V1_3,
}

/// The oldest and the newest version that a runtime's libcni may have, as far as we can tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LibcniRange {
    pub oldest: Libcni,
    pub newest: Libcni,
}

impl LibcniRange {
    pub const ANY: Self = Self::since(Libcni::V1_1);

    pub const fn since(oldest: Libcni) -> Self {
        Self {
            oldest,
            newest: Libcni::V1_3,
        }
    }

    pub const fn exactly(version: Libcni) -> Self {
        Self {
            oldest: version,
            newest: version,
        }
    }

    /// Returns whether the runtime's libcni is `version` or later, or `None` if the range allows
    /// both.
    pub fn is_at_least(self, version: Libcni) -> Option<bool> {
        let (surely, possibly) = (self.oldest >= version, self.newest >= version);
        (surely == possibly).then_some(surely)
    }
}

impl Libcni {
    /// Returns the libcni that this release of containerd or CRI-O is built with.
    pub fn of_release(kind: RuntimeKind, release: [u32; 3]) -> Self {
        match (kind, release) {
            (RuntimeKind::CriO, [1, ..=30, _]) => Self::V1_1,
            (RuntimeKind::CriO, [1, 31 | 32, _]) => Self::V1_2,
            (RuntimeKind::CriO, _) => Self::V1_3,
            (_, [..=1, _, _]) => Self::V1_1,
            (_, [2, 0, _]) => Self::V1_2,
            _ => Self::V1_3,
        }
    }
}

impl RuntimeKind {
    /// Returns true if the runtime goes on to the next config when one is invalid, or cannot be run
    /// by its plugins.
    pub fn skips_unusable_configs(self) -> bool {
        match self {
            Self::CriO | Self::CriDockerd => true,
            Self::Containerd | Self::Nomad | Self::Other => false,
        }
    }

    /// Returns the name of the runtime's service and program, if the runtime watches its conf dir
    /// and so needs a restart once that directory has been replaced. cri-dockerd polls, and the
    /// others read a config when they need it or as they start.
    pub fn watching_service(self) -> Option<&'static str> {
        match self {
            Self::Containerd => Some("containerd"),
            Self::CriO => Some("crio"),
            Self::CriDockerd | Self::Nomad | Self::Other => None,
        }
    }

    /// Finds the release in a runtime's own spelling of it, or in the output of its `--version`.
    /// What distributions add to the number, as in `1.6.20~ds1`, is dropped.
    pub fn parse_release(text: &str) -> Option<Version> {
        let mut words = text.split_whitespace();
        words.find_map(|word| word.split(['~', '+', '-']).next()?.parse().ok())
    }

    /// Returns the directory of the runtime's own TOML files, if it has any.
    pub fn settings_dir(self) -> Option<&'static str> {
        match self {
            Self::Containerd => Some("/etc/containerd"),
            Self::CriO => Some("/etc/crio"),
            Self::CriDockerd | Self::Nomad | Self::Other => None,
        }
    }
}

/// How one runtime uses CNI. What its socket has told wins over its settings files and defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub kind: RuntimeKind,
    /// The settings file that has the last word on the directories.
    pub file: PathBuf,
    /// The path of the runtime's socket. It is empty if the runtime is only assumed.
    pub socket: PathBuf,
    pub socket_state: SocketState,
    /// True if the runtime is part of a distribution such as k3s, which brings its own iptables.
    pub is_embedded: bool,
    /// The directories in which it looks for a plugin, in order.
    pub bin_dirs: Vec<PathBuf>,
    /// The directories that containerd 2.4 and later use instead, if the settings have a `bin_dir`
    /// that those releases ignore.
    pub bin_dirs_from_2_4: Option<Vec<PathBuf>>,
    pub conf_dir: PathBuf,
    /// The file from which containerd writes a config of its own, if it finds none.
    pub conf_template: Option<PathBuf>,
    /// How many configs each pod joins.
    pub max_configs: usize,
    /// True if it runs the `loopback` plugin for each pod.
    pub calls_loopback: bool,
    /// The only network that it uses, whatever the order: CRI-O's `cni_default_network`.
    pub default_network: Option<String>,
    /// The settings file that names `default_network`.
    pub default_network_file: PathBuf,
    /// True if it picks a config by the network's name, as Nomad and podman do, so that the order
    /// of the files means nothing.
    pub picks_by_name: bool,
    /// Its libcni, as far as the settings tell. `analysis/libcni.rs` weighs the other evidence.
    pub libcni: LibcniRange,
    pub faults: Vec<SettingsFault>,
}

impl Runtime {
    /// Returns the runtime as it behaves when its settings say nothing about CNI.
    pub fn with_defaults(kind: RuntimeKind, file: &Path, socket: &Path) -> Self {
        let (bin_dir, conf_dir) = default_directories();
        Self {
            kind,
            file: file.into(),
            socket: socket.into(),
            socket_state: SocketState::Absent,
            is_embedded: false,
            bin_dirs: vec![bin_dir.into()],
            bin_dirs_from_2_4: None,
            conf_dir: conf_dir.into(),
            conf_template: None,
            max_configs: 1,
            calls_loopback: kind != RuntimeKind::CriO,
            default_network: None,
            default_network_file: file.into(),
            picks_by_name: matches!(kind, RuntimeKind::Nomad | RuntimeKind::Other),
            libcni: LibcniRange::ANY,
            faults: Vec::new(),
        }
    }

    /// Returns what the runtime has said over its socket, if it has answered.
    pub fn reply(&self) -> Option<&RuntimeReply> {
        match &self.socket_state {
            SocketState::Answers(reply) => Some(reply),
            _ => None,
        }
    }

    /// Sets how many configs each pod joins, from containerd's `max_conf_num`. A number below one
    /// means all of them.
    pub fn set_max_conf_num(&mut self, max: i64) {
        let limit = usize::try_from(max).ok().filter(|max| *max > 0);
        self.max_configs = limit.unwrap_or(usize::MAX);
    }

    /// Returns true if the runtime calls CHECK as it creates a pod, and fails the pod if that
    /// fails.
    pub fn calls_check(&self) -> bool {
        self.kind == RuntimeKind::CriO
    }

    /// Returns true if the runtime tells the plugins of a pod's host ports. CRI-O forwards those
    /// itself, and tells portmap nothing.
    pub fn passes_host_ports(&self) -> bool {
        self.kind != RuntimeKind::CriO
    }

    /// Returns true if the runtime was found on the node and is no part of a distribution, so that
    /// it has a program and a service of its own name.
    pub fn is_installed_plainly(&self) -> bool {
        !self.socket.as_os_str().is_empty() && !self.is_embedded
    }

    /// Makes up a runtime that uses these directories, for a node on which no runtime's settings
    /// can be found.
    pub fn assumed(kind: RuntimeKind, bin_dir: &Path, conf_dir: &Path) -> Self {
        Self {
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            ..Self::with_defaults(kind, Path::new(""), Path::new(""))
        }
    }
}
