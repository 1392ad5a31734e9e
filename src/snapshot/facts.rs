//! All that can be read of the node without starting a program. Paths carry no `--root`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

use ipnet::IpNet;

use super::config_file::{ConfigFile, DropIn};
use super::part::Part;
use super::runtime::{RuntimeKind, Runtimes};
use crate::cni::chain::Chained;
use crate::model::claim::BackupKind;
use crate::model::contest::Contest;
use crate::model::digest::Digest;
use crate::model::entry::Entry;
use crate::model::network::{Network, PeerTables};
use crate::model::program::{Defect, Make, Program};
use crate::model::refusal::Refusal;

/// Where libcni keeps the result of each ADD, until the DEL.
pub const RESULTS_DIR: &str = "/var/lib/cni/results";

#[derive(Clone, Default)]
pub struct Facts {
    /// Where a directory is, with every link followed.
    pub real_paths: Part<PathBuf, PathBuf>,
    /// What the link at a path says, if one is there.
    pub link_targets: Part<PathBuf, Option<PathBuf>>,
    /// What stands at a path itself. A file is hashed.
    pub entries: Part<PathBuf, Option<Entry>>,
    /// What a program finds at a path, with links followed.
    pub stats: Part<PathBuf, Option<Stat>>,
    /// A regular file of a sensible size.
    pub contents: Part<PathBuf, Option<Rc<[u8]>>>,
    /// The names in a directory, and those of its empty files.
    pub names: Part<PathBuf, Vec<OsString>>,
    pub empty_files: Part<PathBuf, Vec<OsString>>,
    /// When a directory or a socket was made, in Unix seconds, if its filesystem tells.
    pub births: Part<PathBuf, Option<u64>>,
    /// The filesystem that holds a path, or would.
    pub disks: Part<PathBuf, Disk>,

    /// By conf dir, the paths of its configs.
    pub listings: Part<PathBuf, Vec<PathBuf>>,
    pub configs: Part<PathBuf, Rc<ConfigFile>>,
    /// By `<conf dir>/<network name>`.
    pub drop_ins: Part<PathBuf, Vec<DropIn>>,
    pub headers: Part<Program, Result<Make, Defect>>,

    pub runtimes: Part<(), Runtimes>,
    pub attachments: Part<(), Vec<Attachment>>,
    /// The inner error says why this process's network is not the node's.
    pub network: Part<(), Result<Network, String>>,
    /// By the cluster's pod ranges, and the indexes of flannel's VXLAN links.
    pub peer_tables: Part<(Vec<IpNet>, Vec<u32>), PeerTables>,

    /// From the state dir: the bytes of an original, if they are whole and of a sensible size.
    pub saved: Part<(PathBuf, Digest), Option<Rc<[u8]>>>,
    /// The file that should hold an original's bytes, if it does not.
    pub damage: Part<(PathBuf, BackupKind, Digest), Option<PathBuf>>,
    /// The mesh entries that our conflist had when it was last seen.
    pub chained: Part<(), Vec<Chained>>,
    pub contests: Part<(), Vec<Contest>>,
    pub refusal: Part<(), Option<Refusal>>,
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

impl Facts {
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
