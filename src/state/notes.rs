//! The notes, which are small JSON files beside the record. A damaged note counts as empty.
//!
//! - `chained.json` has the entries that a service mesh was last seen to add to our conflist.
//! - `contests.json` has the files that another program keeps reverting, for `status` to show.
//! - `refusal.json` says why the latest settings were refused, for `status` and `doctor` to show.
//! - `undone.json` identifies the changes that were undone because the runtime did not take them.
//! - `trials.json` has the latest verdicts, for a process that cannot run a trial itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, VariantNames};

use super::StateDir;
use super::json::{self, unless_damaged};
use crate::cni::MeshEntry;
use crate::sys::{Digest, Error, ErrorKind, Result, clock};

const CHAINED: &str = "chained.json";
const CONTESTS: &str = "contests.json";
const REFUSAL: &str = "refusal.json";
const UNDONE: &str = "undone.json";
const VERDICTS: &str = "trials.json";
/// How many verdicts are kept besides those of the latest run.
const MAX_VERDICTS: usize = 128;
/// The most seconds for which a watcher notes a contest.
pub const MAX_CONTEST_SECONDS: u64 = 120;

/// A file of ours that another program keeps reverting, as noted by a watcher.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Contest {
    pub path: String,
    /// How the reverted file differs from ours, in words.
    pub difference: String,
    /// How often and how fast the file was reverted, and with what. It may be empty.
    #[serde(default)]
    pub observed: String,
    /// Who the other writer may be, in words.
    pub rival: String,
    /// When the note lapses, in Unix seconds. It lapses even if its watcher has died.
    pub until: u64,
}

impl Contest {
    /// Returns true if the note has not lapsed at the Unix time `now`.
    ///
    /// A note that ends more than `MAX_CONTEST_SECONDS` ahead counts as lapsed too. It was written
    /// before the clock was set back, and would outlive its watcher by as much. If the contest goes
    /// on, the next repair writes the note again.
    pub fn is_current(&self, now: u64) -> bool {
        now < self.until && self.until - now <= MAX_CONTEST_SECONDS
    }

    /// Returns true if `path` is the contested file.
    pub fn is_about(&self, path: &Path) -> bool {
        self.path == path.to_string_lossy()
    }
}

/// The note that the latest settings were refused. It stays until some settings are applied.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Refusal {
    /// The number of the generation that stayed in force. It shows when the note is out of date: a
    /// release that does not know this note leaves it behind when it makes another generation.
    pub generation: Option<u64>,
    /// The error's kind and message as the history has them, without the value of any variable.
    pub summary: String,
}

/// The result of a trial, as it is stored and reported.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// Why the trial failed or was not run. If it passed, the parts that it could not examine.
    pub remarks: Vec<String>,
    /// What pods would lose if the config replaced the live one. Each completes the sentence "with
    /// it, ...".
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<String>,
    /// How a pod fares with the files that the node has now, if that could be tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<VerdictKind>,
    /// For a pod that was added with the old files: what only the new ones leave behind at DEL.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub remains: BTreeSet<PodRemains>,
}

/// What may stay on the node of a pod that has been deleted.
#[derive(Clone, Copy, Debug, Deserialize, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodRemains {
    #[strum(to_string = "leases")]
    Leases,
    #[strum(to_string = "firewall rules")]
    Rules,
    #[strum(to_string = "traffic-shaping links")]
    Links,
}

/// How a trial ended. The variants' names are public, as `trial`.
#[derive(
    Clone, Copy, Debug, Deserialize, Display, EnumIter, Eq, PartialEq, Serialize, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum VerdictKind {
    Passed,
    NotTried,
    Failed,
}

impl Verdict {
    pub fn new(kind: VerdictKind, remarks: Vec<String>) -> Self {
        Self {
            kind,
            remarks,
            losses: Vec::new(),
            before: None,
            remains: BTreeSet::new(),
        }
    }

    pub fn failed(reason: impl Into<String>) -> Self {
        Self::new(VerdictKind::Failed, vec![reason.into()])
    }

    pub fn not_tried(reason: impl Into<String>) -> Self {
        Self::new(VerdictKind::NotTried, vec![reason.into()])
    }

    /// Returns true if the verdict is a reason to refuse the config: the trial failed, or pods
    /// would lose something or leave something behind.
    pub fn is_reason_to_refuse(&self) -> bool {
        self.kind == VerdictKind::Failed || !self.losses.is_empty() || !self.remains.is_empty()
    }

    /// Returns the verdict that `error` reports, if it is about a trial that failed or was not run.
    pub fn from_error(error: &Error) -> Option<Self> {
        match error.kind {
            ErrorKind::TrialFailed => Some(Self::failed(&error.message)),
            ErrorKind::NotTried => Some(Self::not_tried(&error.message)),
            _ => None,
        }
    }

    /// Returns all remarks as one line.
    pub fn reason(&self) -> String {
        self.remarks.join("; ")
    }

    /// Combines the verdicts on two configs into one, which has the losses of both.
    ///
    /// The worse verdict gives the kind and the remarks: failed is worse than not tried, which is
    /// worse than passed. Verdicts of the same kind pool their remarks.
    pub fn combine(mut self, mut other: Self) -> Self {
        self.losses.append(&mut other.losses);
        match (self.kind, other.kind) {
            (one, another) if one == another => {}
            (VerdictKind::Failed, _) | (_, VerdictKind::Passed) => return self,
            _ => {
                return Self {
                    losses: self.losses,
                    ..other
                };
            }
        }
        for remark in other.remarks {
            if !self.remarks.contains(&remark) {
                self.remarks.push(remark);
            }
        }
        self
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            VerdictKind::Passed if self.remarks.is_empty() => f.write_str("passed"),
            VerdictKind::Passed => write!(f, "passed; not examined: {}", self.remarks.join(", ")),
            kind => write!(f, "{kind}: {}", self.reason()),
        }
    }
}

impl StateDir {
    /// Returns the service mesh entries that were last seen in our conflist. A damaged note gives
    /// none, since the live file still has them.
    pub fn mesh_entries(&self) -> Result<Vec<MeshEntry>> {
        Ok(unless_damaged(json::read(&self.dir.join(CHAINED)))?.unwrap_or_default())
    }

    /// Stores the service mesh entries of our conflist, unless they are stored already.
    pub fn store_mesh_entries(&self, chained: &[MeshEntry]) -> Result<()> {
        if self.mesh_entries()? == chained {
            Ok(())
        } else {
            self.write_list(CHAINED, chained)
        }
    }

    /// Returns the contests that have not lapsed. A damaged note gives none, and is replaced when
    /// the contests next change.
    pub fn contests(&self) -> Result<Vec<Contest>> {
        let mut contests: Vec<Contest> =
            unless_damaged(json::read(&self.dir.join(CONTESTS)))?.unwrap_or_default();
        contests.retain(|contest| contest.is_current(clock::unix_time()));
        Ok(contests)
    }

    /// Replaces the stored contests with these.
    pub fn store_contests(&self, contests: &[Contest]) -> Result<()> {
        self.write_list(CONTESTS, contests)
    }

    /// Returns why the latest settings were refused, or `None` if the note is missing or damaged.
    pub fn refusal(&self) -> Result<Option<Refusal>> {
        unless_damaged(json::read(&self.dir.join(REFUSAL)))
    }

    /// Stores why the latest settings were refused.
    pub fn store_refusal(&self, refusal: &Refusal) -> Result<()> {
        json::write(&self.dir.join(REFUSAL), refusal)
    }

    /// Removes the note of a refusal. If there is no note, it writes nothing.
    pub fn forget_refusal(&self) -> Result<()> {
        match self.dir.join(REFUSAL).symlink_metadata() {
            Ok(_) => self.remove(REFUSAL),
            Err(_) => Ok(()),
        }
    }

    /// Returns the digests of the changes that the runtime did not take, oldest first. A damaged
    /// note gives none.
    pub fn undone_changes(&self) -> Result<Vec<Digest>> {
        Ok(unless_damaged(json::read(&self.dir.join(UNDONE)))?.unwrap_or_default())
    }

    /// Notes that the runtime has rejected the change with this digest. Only the latest few are
    /// kept.
    pub fn note_undone_change(&self, change: Digest) -> Result<()> {
        const MAX_KEPT: usize = 16;
        let mut changes = self.undone_changes()?;
        changes.retain(|other| *other != change);
        changes.push(change);
        self.write_list(UNDONE, &changes[changes.len().saturating_sub(MAX_KEPT)..])
    }

    /// Removes that note. It writes nothing if there is none.
    pub fn forget_undone_change(&self, change: Digest) -> Result<()> {
        let mut changes = self.undone_changes()?;
        if !changes.contains(&change) {
            return Ok(());
        }
        changes.retain(|other| *other != change);
        self.write_list(UNDONE, &changes)
    }

    /// Returns the stored verdicts, oldest first, each with the digest of what was tried. A damaged
    /// note gives none.
    pub fn verdicts(&self) -> Result<Vec<(Digest, Verdict)>> {
        Ok(unless_damaged(json::read(&self.dir.join(VERDICTS)))?.unwrap_or_default())
    }

    /// Stores the `new` verdicts as the latest, and drops the oldest beyond `MAX_VERDICTS`. Writes
    /// nothing if all are stored already. The caller holds the node's lock.
    pub fn store_verdicts(&self, new: &BTreeMap<Digest, Verdict>) -> Result<()> {
        if new.is_empty() {
            return Ok(());
        }
        let mut verdicts = self.verdicts()?;
        let are_all_stored = new
            .iter()
            .all(|(key, verdict)| verdicts.contains(&(*key, verdict.clone())));
        if are_all_stored {
            return Ok(());
        }
        verdicts.retain(|(key, _)| !new.contains_key(key));
        verdicts.extend(new.clone());
        self.write_list(
            VERDICTS,
            &verdicts[verdicts.len().saturating_sub(MAX_VERDICTS + new.len())..],
        )
    }

    /// Replaces the note `file` with `items`, or removes it if there are none.
    fn write_list<T: Serialize>(&self, file: &str, items: &[T]) -> Result<()> {
        if items.is_empty() {
            self.remove(file)
        } else {
            json::write(&self.dir.join(file), &items)
        }
    }
}
