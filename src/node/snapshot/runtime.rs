//! The container runtimes that a node has settings for, and the rules in which they differ.

use std::path::{Path, PathBuf};

use crate::sys::default_directories;

#[derive(Clone, Debug, Default)]
pub struct Runtimes {
    pub installations: Vec<InstalledRuntime>,
    /// It runs beside the others, so it is no rival of theirs.
    pub nomad: NomadSettings,
    pub unreadable: Vec<String>,
    /// Settings files with which a runtime will not start, and what is wrong in each.
    pub invalid: Vec<(PathBuf, String)>,
    /// What keeps the plain containerd from running pods, and so out of `installations`.
    pub cri_switches: Vec<CriSwitch>,
}

/// An entry of containerd's `disabled_plugins` that names a part of its CRI.
#[derive(Clone, Debug)]
pub struct CriSwitch {
    pub file: PathBuf,
    pub plugin: String,
    /// containerd 1.x has no plugin of that name, under this version of the settings.
    pub needs_containerd_2: bool,
}

/// The directories that Nomad's settings name, if they do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NomadSettings {
    pub file: Option<PathBuf>,
    pub bin_dirs: Option<Vec<PathBuf>>,
    pub conf_dir: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct InstalledRuntime {
    pub socket: SocketState,
    /// What its settings mean, from each release on that reads them in its own way.
    pub readings: Vec<([u32; 3], Runtime)>,
}

/// A runtime that has been removed leaves its settings, but its socket goes with the next boot.
/// Until then, the socket of one that was killed is there too.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum SocketState {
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
    #[strum(to_string = "cri-dockerd")]
    CriDockerd,
    Nomad,
    /// Something else that picks networks by name, such as podman.
    #[strum(to_string = "the runtime")]
    Other,
}

/// The generations of libcni that run a config differently.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Libcni {
    /// And older. It cannot read a result of CNI 1.1.0, and ignores `cniVersions`.
    V1_1,
    /// It knows both, and notes each pod's network namespace in its cache.
    V1_2,
    /// It also appends the drop-ins in `<conf dir>/<network name>/` to a list.
    V1_3,
}

/// The generations that a runtime's libcni may be of.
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

    pub const fn exactly(generation: Libcni) -> Self {
        Self {
            oldest: generation,
            newest: generation,
        }
    }

    /// Whether it is `generation` or later. `None` if it may be either.
    pub fn is_at_least(self, generation: Libcni) -> Option<bool> {
        let (surely, possibly) = (self.oldest >= generation, self.newest >= generation);
        (surely == possibly).then_some(surely)
    }
}

impl Libcni {
    pub fn of_containerd(release: [u32; 3]) -> Self {
        match release {
            [..=1, _, _] => Self::V1_1,
            [2, 0, _] => Self::V1_2,
            _ => Self::V1_3,
        }
    }
}

impl RuntimeKind {
    /// Whether it goes on to the next config if one is invalid, or its plugins cannot run it.
    pub fn skips_unusable_configs(self) -> bool {
        match self {
            Self::CriO | Self::CriDockerd => true,
            Self::Containerd | Self::Nomad | Self::Other => false,
        }
    }

    /// The service to restart once its conf dir has been replaced, if it watches that directory.
    /// cri-dockerd polls, and the others read a config when they need it or as they start.
    pub fn watching_service(self) -> Option<&'static str> {
        match self {
            Self::Containerd => Some("containerd"),
            Self::CriO => Some("crio"),
            Self::CriDockerd | Self::Nomad | Self::Other => None,
        }
    }

    /// Where its own TOML files are.
    pub fn settings_dir(self) -> Option<&'static str> {
        match self {
            Self::Containerd => Some("/etc/containerd"),
            Self::CriO => Some("/etc/crio"),
            Self::CriDockerd | Self::Nomad | Self::Other => None,
        }
    }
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
    /// As far as the settings tell. `analysis/libcni.rs` weighs the other evidence.
    pub libcni: LibcniRange,
    /// Files that are valid TOML and still keep it from starting, and what is wrong in each.
    pub faults: Vec<(PathBuf, String)>,
}

impl Runtimes {
    /// Every reading of every installation, whichever of them runs the pods.
    pub fn readings(&self) -> impl Iterator<Item = &Runtime> {
        let readings = self.installations.iter().flat_map(|it| &it.readings);
        readings.map(|(_, runtime)| runtime)
    }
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
            calls_loopback: kind != RuntimeKind::CriO,
            default_network: None,
            picks_by_name: matches!(kind, RuntimeKind::Nomad | RuntimeKind::Other),
            libcni: LibcniRange::ANY,
            faults: Vec::new(),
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

    /// Whether it was found, and is no part of a distribution, so that it has a program and a
    /// service of its own name.
    pub fn is_installed_plainly(&self) -> bool {
        !self.socket.is_empty() && !self.is_embedded
    }

    /// For a node on which no runtime's settings can be found.
    pub fn assumed(kind: RuntimeKind, bin_dir: &Path, conf_dir: &Path) -> Self {
        Self {
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            ..Self::with_defaults(kind, Path::new(""), "")
        }
    }
}
