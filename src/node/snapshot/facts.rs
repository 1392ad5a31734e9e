//! Every kind of fact that a snapshot can hold, each in a `Lookup` of its own. Paths are as the
//! node sees them, without `--root`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;

use super::config_file::{ConfigFile, DropIn};
use super::lookup::Lookup;
use super::runtime::{RuntimeKind, Runtimes};
use crate::cni::{MeshEntry, NetworkConfig, Version};
use crate::node::program::{Build, Program, ProgramDefect, ProgramKind, VersionReply};
use crate::state::{Availability, Contest, Entry, Refusal};
use crate::sys::{Digest, NetworkState, RouteTables};

/// Where libcni keeps the result of each ADD, until the matching DEL.
pub const RESULTS_DIR: &str = "/var/lib/cni/results";

/// The facts that can be read without starting a program. `Observer::read_asked` supplies them. A
/// fact of which the node has only one has the key `()`.
#[derive(Clone, Default)]
pub struct FileReads {
    /// Where a directory is, with every symlink followed.
    pub real_paths: Lookup<PathBuf, PathBuf>,
    /// The target of the symlink at a path, or `None` if no symlink is there.
    pub link_targets: Lookup<PathBuf, Option<PathBuf>>,
    /// The directory entry at a path, with a symlink not followed. A regular file is hashed.
    pub entries: Lookup<PathBuf, Option<Entry>>,
    /// What a program finds at a path, with symlinks followed.
    pub stats: Lookup<PathBuf, Option<Stat>>,
    /// The bytes at a path, or `None` unless that is a regular file which is small enough to read.
    pub contents: Lookup<PathBuf, Option<Rc<[u8]>>>,
    /// The names in a directory.
    pub names: Lookup<PathBuf, Vec<OsString>>,
    /// The names of the empty files in a directory.
    pub empty_files: Lookup<PathBuf, Vec<OsString>>,
    /// When a directory or a socket was made, in Unix seconds, if its filesystem tells.
    pub creation_times: Lookup<PathBuf, Option<u64>>,
    /// Whether a daemon listens on the Unix socket at a path.
    pub listeners: Lookup<PathBuf, bool>,
    /// The filesystem that holds a path, or would.
    pub disks: Lookup<PathBuf, Disk>,

    /// The paths of the configs in a conf dir, in load order.
    pub config_paths: Lookup<PathBuf, Vec<PathBuf>>,
    /// The config at a path, parsed.
    pub configs: Lookup<PathBuf, Rc<ConfigFile>>,
    /// The drop-ins in a directory `<conf dir>/<network name>`.
    pub drop_ins: Lookup<PathBuf, Vec<DropIn>>,
    /// What a plugin's headers show: its kind, or why it cannot run.
    pub headers: Lookup<Program, Result<ProgramKind, ProgramDefect>>,
    /// The release that a plugin's bytes name, as Go notes it when it builds the plugin.
    pub built_releases: Lookup<Program, Option<Version>>,
    /// Whether a plugin is at a path, or was there until a moment ago.
    pub recent_plugins: Lookup<PathBuf, bool>,

    /// Each container runtime on the node, by its socket's answer or else by its settings.
    pub runtimes: Lookup<(), Runtimes>,
    /// The entries of libcni's cache of results.
    pub attachments: Lookup<(), Vec<Attachment>>,
    /// The entries of the cache that Multus keeps for its delegates.
    pub multus_attachments: Lookup<(), Vec<Attachment>>,
    /// The node's links, addresses and routes. The inner error says why this process cannot see
    /// them.
    pub network: Lookup<(), Result<NetworkState, String>>,
    /// The routes and VXLAN entries that lead to other nodes. The key is the cluster's pod ranges,
    /// and the indexes of flannel's VXLAN links.
    pub peer_tables: Lookup<(Vec<IpNet>, Vec<u32>), RouteTables>,

    /// From the state dir: the bytes of a backup, if they are intact and small enough to read.
    pub backup_contents: Lookup<(PathBuf, Digest), Option<Rc<[u8]>>>,
    /// Whether a version of a path can be put back from the saved files.
    pub saved_files: Lookup<(PathBuf, Entry), Availability>,
    /// From the state dir: the entries that a service mesh had added to our conflist when it was
    /// last seen.
    pub mesh_entries: Lookup<(), Vec<MeshEntry>>,
    /// From the state dir: the files that another writer keeps reverting.
    pub contests: Lookup<(), Vec<Contest>>,
    /// From the state dir: the note that the latest settings were refused.
    pub refusal: Lookup<(), Option<Refusal>>,
}

/// The metadata of whatever a path leads to.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub is_file: bool,
    pub is_empty: bool,
    pub mode: u32,
    /// The owner's user ID.
    pub owner: u32,
    /// When the file was last written, as the time since 1970.
    pub modified: Duration,
    /// A digest of the file's `Stamp`, which changes whenever the file does.
    pub stamp: Digest,
}

/// The state of the filesystem that holds a path.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    /// The path itself or its nearest ancestor that exists, with symlinks followed.
    pub existing_path: PathBuf,
    pub is_read_only: bool,
    pub is_noexec: bool,
    pub is_out_of_space: bool,
    pub is_out_of_inodes: bool,
}

/// One interface of one pod, from libcni's cache of results.
#[derive(Clone, Debug, Default)]
pub struct Attachment {
    /// The name of the CNI network.
    pub network: String,
    /// The config that the pod was set up with, if the cache holds a valid one.
    pub config: Option<Arc<NetworkConfig>>,
    pub interface: String,
    /// The container's ID.
    pub container: String,
    pub addresses: Vec<IpNet>,
    /// The host ports that the runtime passed for the pod.
    pub host_ports: Vec<PortMapping>,
    /// The path of the pod's network namespace, which libcni stores from 1.2 on.
    pub namespace: Option<PathBuf>,
    /// The same path as the plugins' result gives it. With an older libcni there is only this one.
    pub sandbox: Option<PathBuf>,
    /// True if this process finds nothing at `namespace`. It may only lack the mount.
    pub is_namespace_missing: bool,
    /// The pod's Kubernetes namespace and name. `None` if the runtime passed none, as for a
    /// container outside Kubernetes.
    pub pod: Option<(String, String)>,
    /// The runtime that set the pod up, if the cache file or its directory shows that.
    pub made_by: Option<RuntimeKind>,
    /// True if the file is in libcni's own format and lacks the namespace, as before libcni 1.2.
    pub is_of_old_libcni: bool,
}

/// A port of the node that should lead to a pod. containerd starts the keys with a capital.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct PortMapping {
    #[serde(alias = "HostPort")]
    pub host_port: i32,
    #[serde(alias = "ContainerPort")]
    pub container_port: i32,
    #[serde(alias = "Protocol")]
    pub protocol: String,
    /// The node's address that has the port. It is empty if every address has.
    #[serde(rename = "hostIP", alias = "HostIP")]
    pub host_address: String,
}

impl FileReads {
    /// Returns true if any fact has been asked for and not yet read. Every field must be listed
    /// here, or a question about it alone would go unanswered.
    pub fn has_questions(&self) -> bool {
        self.real_paths.is_asked()
            || self.link_targets.is_asked()
            || self.entries.is_asked()
            || self.stats.is_asked()
            || self.contents.is_asked()
            || self.names.is_asked()
            || self.empty_files.is_asked()
            || self.creation_times.is_asked()
            || self.listeners.is_asked()
            || self.disks.is_asked()
            || self.config_paths.is_asked()
            || self.configs.is_asked()
            || self.drop_ins.is_asked()
            || self.headers.is_asked()
            || self.built_releases.is_asked()
            || self.recent_plugins.is_asked()
            || self.runtimes.is_asked()
            || self.attachments.is_asked()
            || self.multus_attachments.is_asked()
            || self.network.is_asked()
            || self.peer_tables.is_asked()
            || self.refusal.is_asked()
            || self.backup_contents.is_asked()
            || self.saved_files.is_asked()
            || self.mesh_entries.is_asked()
            || self.contests.is_asked()
    }
}

/// The facts that only a running program can tell. They are too slow to find out under the lock, so
/// a judgement goes on without them, and is repeated once `ask_programs` has supplied them.
#[derive(Clone, Debug, Default)]
pub struct ProgramResults {
    /// What a plugin replies to the CNI command `VERSION`.
    pub versions: Lookup<Program, VersionReply>,
    /// The release that a plugin names when it is run with no command.
    pub releases: Lookup<Program, Option<Version>>,
    /// The release that a runtime's program names for `--version`.
    pub runtime_releases: Lookup<RuntimeKind, Option<Version>>,
}

impl ProgramResults {
    /// Returns true if a program has yet to be run for an answer.
    pub fn has_questions(&self) -> bool {
        self.versions.is_asked() || self.releases.is_asked() || self.runtime_releases.is_asked()
    }

    /// Drops the questions about the CNI versions of plugins that are not installed yet. That
    /// leaves open only what the choice of a runtime and of its config may depend on.
    pub fn narrow_to_runtime(&self) {
        self.versions
            .retain_asked(|program| matches!(program.build, Build::Installed(_)));
    }

    /// Drops all open questions. The next judgement asks again for what it still needs.
    pub fn forget_questions(&self) {
        self.versions.take_asked();
        self.releases.take_asked();
        self.runtime_releases.take_asked();
    }
}
