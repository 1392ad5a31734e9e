//! The container runtimes that a node has settings for, and the rules in which they differ.

use std::path::{Path, PathBuf};

use crate::sys::default_directories;

/// All that was found in the settings of the node's container runtimes.
#[derive(Clone, Debug, Default)]
pub struct Runtimes {
    /// The runtimes that may run the node's pods. An earlier one wins a tie.
    pub installations: Vec<InstalledRuntime>,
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

/// One runtime whose settings or socket were found on the node.
#[derive(Clone, Debug)]
pub struct InstalledRuntime {
    pub socket: SocketState,
    /// What the settings mean to each series of releases that reads them in its own way, oldest
    /// first. The numbers are the first release of the series.
    pub readings: Vec<([u32; 3], Runtime)>,
}

/// The state of a runtime's socket, from the weakest sign that it runs to the strongest.
///
/// The socket tells more than the settings do. A runtime that has been removed leaves its settings
/// behind, but its socket goes with the next boot.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum SocketState {
    Absent,
    /// The socket exists. That is also so for a runtime that was killed since the last boot.
    Present,
    /// The socket accepts connections. This is tested only where a node has several runtimes.
    Listening,
}

/// The container runtimes that we know. The tour in `node/mod.rs` tells how to add one.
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
    /// Returns the libcni that this release of containerd is built with.
    pub fn of_containerd(release: [u32; 3]) -> Self {
        match release {
            [..=1, _, _] => Self::V1_1,
            [2, 0, _] => Self::V1_2,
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

    /// Returns the runtime's service, if the runtime watches its conf dir and so needs a restart
    /// once that directory has been replaced. cri-dockerd polls, and the others read a config when
    /// they need it or as they start.
    pub fn watching_service(self) -> Option<&'static str> {
        match self {
            Self::Containerd => Some("containerd"),
            Self::CriO => Some("crio"),
            Self::CriDockerd | Self::Nomad | Self::Other => None,
        }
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

/// How one runtime uses CNI, once all of its settings files are merged with its defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub kind: RuntimeKind,
    /// The settings file that has the last word on the directories.
    pub file: PathBuf,
    /// The path of the runtime's socket. It is empty if the runtime is only assumed.
    pub socket: &'static str,
    /// True if the runtime is part of a distribution such as k3s, which brings its own iptables.
    pub is_embedded: bool,
    /// The directories in which it looks for a plugin, in order.
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    /// How many configs each pod joins.
    pub max_configs: usize,
    /// True if it runs the `loopback` plugin for each pod.
    pub calls_loopback: bool,
    /// The only network that it uses, whatever the order: CRI-O's `cni_default_network`.
    pub default_network: Option<String>,
    /// True if it picks a config by the network's name, as Nomad and podman do, so that the order
    /// of the files means nothing.
    pub picks_by_name: bool,
    /// Its libcni, as far as the settings tell. `analysis/libcni.rs` weighs the other evidence.
    pub libcni: LibcniRange,
    /// Files that are valid TOML and still keep the runtime from starting, and what is wrong in
    /// each.
    pub faults: Vec<(PathBuf, String)>,
}

impl Runtimes {
    /// Returns every way to read the settings of every installed runtime, whichever of them runs
    /// the pods.
    pub fn readings(&self) -> impl Iterator<Item = &Runtime> {
        let readings = self
            .installations
            .iter()
            .flat_map(|installed| &installed.readings);
        readings.map(|(_, runtime)| runtime)
    }
}

impl Runtime {
    /// Returns the runtime as it behaves when its settings say nothing about CNI.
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
        !self.socket.is_empty() && !self.is_embedded
    }

    /// Makes up a runtime that uses these directories, for a node on which no runtime's settings
    /// can be found.
    pub fn assumed(kind: RuntimeKind, bin_dir: &Path, conf_dir: &Path) -> Self {
        Self {
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            ..Self::with_defaults(kind, Path::new(""), "")
        }
    }
}
