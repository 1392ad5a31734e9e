//! What a plan needs to know that is too slow to find out under the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::model::digest::Digest;
use crate::model::verdict::Verdict;
use crate::observe::probe::Answer;
use crate::observe::surroundings::Surroundings;
use crate::snapshot::config_file::Program;

#[derive(Clone, Debug, Default)]
pub struct Questions {
    /// The plugins to ask for their CNI versions.
    pub versions: BTreeSet<Program>,
    /// Set if the live network is to be read, with these subnet files.
    pub surroundings: Option<BTreeSet<PathBuf>>,
    pub trials: BTreeSet<Trial>,
}

/// One config of the target, with the plugins that it will meet.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trial {
    pub path: PathBuf,
    pub sha256: Digest,
    pub programs: BTreeMap<String, Program>,
    /// Where flanneld will write its subnet file, if anything but the config itself says so.
    pub flanneld_writes: Option<PathBuf>,
}

#[derive(Clone, Default)]
pub struct Answers {
    pub versions: BTreeMap<Program, Answer>,
    pub surroundings: Option<Surroundings>,
    pub verdicts: BTreeMap<Trial, Verdict>,
    /// The verdicts that this process reached itself, by the digest of what it tried.
    pub to_keep: BTreeMap<Digest, Verdict>,
}

impl Questions {
    pub fn is_empty(&self) -> bool {
        self.versions.is_empty() && self.surroundings.is_none() && self.trials.is_empty()
    }
}
