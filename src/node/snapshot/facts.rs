//! All that can be read of the node without starting a program. Paths carry no `--root`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

use ipnet::IpNet;

use super::config_file::{ConfigFile, DropIn};
use super::lookup::Lookup;
use super::runtime::{RuntimeKind, Runtimes};
use crate::cni::{MeshEntry, Version};
use crate::node::program::{Build, Program, ProgramDefect, ProgramKind, VersionReply};
use crate::state::{BackupKind, Contest, Entry, Refusal};
use crate::sys::{Digest, NetworkState, RouteTables};

/// Where libcni keeps the result of each ADD, until the DEL.
pub const RESULTS_DIR: &str = "/var/lib/cni/results";

#[derive(Clone, Default)]
pub struct FileReads {
    /// Where a directory is, with every link followed.
    pub real_paths: Lookup<PathBuf, PathBuf>,
    /// What the link at a path says, if one is there.
    pub link_targets: Lookup<PathBuf, Option<PathBuf>>,
    /// What stands at a path itself. A file is hashed.
    pub entries: Lookup<PathBuf, Option<Entry>>,
    /// What a program finds at a path, with links followed.
    pub stats: Lookup<PathBuf, Option<Stat>>,
    /// A regular file of a sensible size.
    pub contents: Lookup<PathBuf, Option<Rc<[u8]>>>,
    /// The names in a directory, and those of its empty files.
    pub names: Lookup<PathBuf, Vec<OsString>>,
    pub empty_files: Lookup<PathBuf, Vec<OsString>>,
    /// When a directory or a socket was made, in Unix seconds, if its filesystem tells.
    pub births: Lookup<PathBuf, Option<u64>>,
    /// The filesystem that holds a path, or would.
    pub disks: Lookup<PathBuf, Disk>,

    /// By conf dir, the paths of its configs.
    pub listings: Lookup<PathBuf, Vec<PathBuf>>,
    pub configs: Lookup<PathBuf, Rc<ConfigFile>>,
    /// By `<conf dir>/<network name>`.
    pub drop_ins: Lookup<PathBuf, Vec<DropIn>>,
    pub headers: Lookup<Program, Result<ProgramKind, ProgramDefect>>,

    pub runtimes: Lookup<(), Runtimes>,
    pub attachments: Lookup<(), Vec<Attachment>>,
    /// The inner error says why this process's network is not the node's.
    pub network: Lookup<(), Result<NetworkState, String>>,
    /// By the cluster's pod ranges, and the indexes of flannel's VXLAN links.
    pub peer_tables: Lookup<(Vec<IpNet>, Vec<u32>), RouteTables>,

    /// From the state dir: the bytes of an original, if they are whole and of a sensible size.
    pub saved: Lookup<(PathBuf, Digest), Option<Rc<[u8]>>>,
    /// The file that should hold an original's bytes, if it does not.
    pub damage: Lookup<(PathBuf, BackupKind, Digest), Option<PathBuf>>,
    /// The mesh entries that our conflist had when it was last seen.
    pub chained: Lookup<(), Vec<MeshEntry>>,
    pub contests: Lookup<(), Vec<Contest>>,
    pub refusal: Lookup<(), Option<Refusal>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub is_file: bool,
    pub is_empty: bool,
    pub mode: u32,
    /// It changes whenever the file does.
    pub stamp: Digest,
}

#[derive(Clone, Debug, Default)]
pub struct Disk {
    /// The nearest path that exists, with links followed.
    pub place: PathBuf,
    pub is_read_only: bool,
    pub is_noexec: bool,
    pub is_out_of_space: bool,
    pub is_out_of_inodes: bool,
}

/// One interface of one pod, from libcni's cache of results.
#[derive(Clone, Debug, Default)]
pub struct Attachment {
    pub network: String,
    pub interface: String,
    pub container: String,
    pub addresses: Vec<IpNet>,
    /// Newer versions of libcni note it.
    pub namespace: Option<PathBuf>,
    /// The same, as the plugins' result names it. An old libcni notes no other.
    pub sandbox: Option<PathBuf>,
    /// Its namespace is not at that path, from where this process looks.
    pub is_namespace_missing: bool,
    /// `namespace/name`, where the runtime passed them.
    pub pod: Option<(String, String)>,
    /// The runtime that made it, if the file or its place shows that.
    pub maker: Option<RuntimeKind>,
    /// The file is in libcni's own format and lacks the namespace, as before libcni 1.2.
    pub is_of_old_libcni: bool,
}

impl FileReads {
    pub fn has_questions(&self) -> bool {
        self.real_paths.is_asked()
            || self.link_targets.is_asked()
            || self.entries.is_asked()
            || self.stats.is_asked()
            || self.contents.is_asked()
            || self.names.is_asked()
            || self.empty_files.is_asked()
            || self.births.is_asked()
            || self.disks.is_asked()
            || self.listings.is_asked()
            || self.configs.is_asked()
            || self.drop_ins.is_asked()
            || self.headers.is_asked()
            || self.runtimes.is_asked()
            || self.attachments.is_asked()
            || self.network.is_asked()
            || self.peer_tables.is_asked()
            || self.refusal.is_asked()
            || self.saved.is_asked()
            || self.damage.is_asked()
            || self.chained.is_asked()
            || self.contests.is_asked()
    }
}

#[derive(Clone, Debug, Default)]
pub struct ProgramResults {
    pub versions: Lookup<Program, VersionReply>,
    /// The release that a plugin names when it is run with no command.
    pub releases: Lookup<Program, Option<Version>>,
    pub containerd_release: Lookup<(), Option<Version>>,
}

impl ProgramResults {
    pub fn has_questions(&self) -> bool {
        self.versions.is_asked() || self.releases.is_asked() || self.containerd_release.is_asked()
    }

    /// Leaves open only what the choice of a runtime and of its config may depend on.
    pub fn narrow_to_runtime(&self) {
        self.versions
            .retain_asked(|program| matches!(program.build, Build::InPlace(_)));
    }

    pub fn forget_questions(&self) {
        self.versions.take_asked();
        self.releases.take_asked();
        self.containerd_release.take_asked();
    }
}
