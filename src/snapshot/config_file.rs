//! What a look at the node has found, as a plain value. An error stays an error in it, and is
//! raised only if a plan depends on that part.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::chain::Chained;
use crate::cni::config::{Fault, NetworkConfig};
use crate::error::{Error, Kind, Result};
use crate::model::digest::Digest;
use crate::model::entry::Entry;
use crate::model::names::{base_name, is_list_name, parent};

#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// What stands at each path that a plan could touch.
    pub entries: BTreeMap<PathBuf, Result<Option<Entry>>>,
    /// The conf dir's configs, and any of ours in an earlier conf dir.
    pub configs: BTreeMap<PathBuf, ConfigFile>,
    /// The bytes of the configs that we wrote and no longer declare, for an undo.
    pub leftover_texts: BTreeMap<Digest, Arc<str>>,
    /// Why the conf dir could not be listed.
    pub unlisted: Option<Error>,
    /// By path in the bin dir, each plugin that one of the configs names.
    pub programs: BTreeMap<PathBuf, Result<Option<Program>>>,
    /// Whether another installer's copy of a shared plugin is a whole program for this machine.
    pub working: BTreeMap<PathBuf, Result<bool>>,
    /// Where each directory really is. An earlier one may have become a link to the present one.
    pub real_dirs: BTreeMap<PathBuf, PathBuf>,
    /// The file that a first publication waits for has come.
    pub is_due: bool,
    /// The mesh entries that our conflist had when it was last seen.
    pub chained: Vec<Chained>,
    /// The rest is looked at only before a change.
    pub saved_configs: Vec<SavedConfig>,
    /// By network, the plugins that libcni appends from its subdirectory.
    pub appended: BTreeMap<String, Result<Vec<String>>>,
    pub pods: Pods,
}

/// A file that a runtime would try to load.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    /// On the node.
    pub path: PathBuf,
    pub reading: Reading,
    /// The name of the file in the same directory that it is a link to.
    pub links_to: Option<OsString>,
    /// A program has it open for writing, although it is valid as it stands.
    pub has_writer: bool,
}

#[derive(Clone, Debug)]
pub enum Reading {
    Absent,
    /// This says nothing about what the runtime sees.
    Unreadable(Error),
    /// It is no config yet, but a program has it open for writing.
    BeingWritten,
    /// It is too large to be judged, or comes after too many others.
    Skipped,
    Invalid(Fault),
    Valid(Arc<NetworkConfig>),
}

/// An original that is a valid config once it is back at its path.
#[derive(Clone, Debug)]
pub struct SavedConfig {
    pub path: PathBuf,
    pub entry: Entry,
    pub network: Arc<NetworkConfig>,
}

/// One build of a plugin, under the name that it is called by.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Program {
    pub path: PathBuf,
    pub build: Build,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Build {
    /// What is there now, told from any other by a digest of its stamp.
    InPlace(Digest),
    /// The bytes that a step will put there.
    Coming(Digest),
}

#[derive(Clone, Debug, Default)]
pub struct Pods {
    /// By network, from libcni's cache of results.
    pub attached: BTreeMap<String, usize>,
    pub unreadable: Option<Error>,
    /// By host-local's directory for the network.
    pub leases: BTreeMap<PathBuf, Result<usize>>,
}

impl Observation {
    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        self.entries
            .get(path)
            .cloned()
            .unwrap_or_else(|| Err(unobserved(path)))
    }

    pub fn program(&self, path: &Path) -> Result<Option<Program>> {
        self.programs
            .get(path)
            .cloned()
            .unwrap_or_else(|| Err(unobserved(path)))
    }

    pub fn config(&self, path: &Path) -> Option<&NetworkConfig> {
        self.configs.get(path)?.valid()
    }

    /// The configs of a conf dir, as a runtime sorts them.
    pub fn load_order<'a>(&'a self, conf_dir: &'a Path) -> impl Iterator<Item = &'a ConfigFile> {
        let files = self
            .configs
            .values()
            .filter(move |file| parent(&file.path) == conf_dir);
        files.filter(|file| !matches!(file.reading, Reading::Absent))
    }

    /// The one name of a file that may have several.
    pub fn real(&self, path: &Path) -> PathBuf {
        match (self.real_dirs.get(parent(path)), path.file_name()) {
            (Some(dir), Some(name)) => dir.join(name),
            _ => path.into(),
        }
    }
}

impl ConfigFile {
    pub fn new(path: &Path, reading: Reading) -> Self {
        Self {
            path: path.into(),
            reading,
            links_to: None,
            has_writer: false,
        }
    }

    pub fn name(&self) -> String {
        base_name(&self.path)
    }

    pub fn is_list(&self) -> bool {
        is_list_name(&self.name())
    }

    pub fn valid(&self) -> Option<&NetworkConfig> {
        match &self.reading {
            Reading::Valid(config) => Some(config),
            _ => None,
        }
    }

    /// Why it is not known to be valid. This completes the sentence "it ...".
    pub fn fault(&self) -> Option<String> {
        match &self.reading {
            Reading::Valid(_) => None,
            Reading::Absent => Some("is not there".into()),
            Reading::Unreadable(error) => Some(format!("cannot be read ({})", error.message)),
            Reading::BeingWritten => Some("is still being written".into()),
            Reading::Skipped => Some("was not read, being too large or one of too many".into()),
            Reading::Invalid(reason) => Some(reason.to_string()),
        }
    }
}

impl Pods {
    pub fn leases(&self, network: &NetworkConfig) -> Result<usize> {
        let dir = network.lease_dir();
        self.leases
            .get(&dir)
            .cloned()
            .unwrap_or_else(|| Err(unobserved(&dir)))
    }

    /// How many pods are on a network, by whichever trace shows more.
    pub fn on(&self, network: &NetworkConfig) -> Result<usize> {
        if let Some(error) = &self.unreadable {
            return Err(error.clone());
        }
        Ok(self
            .leases(network)?
            .max(self.attached.get(network.name()).copied().unwrap_or(0)))
    }
}

/// A plan never takes what was not looked at for absent.
fn unobserved(path: &Path) -> Error {
    Error::new(Kind::Io, format!("{} was not looked at", path.display()))
        .remedy("run again, and report this if it stays")
}
