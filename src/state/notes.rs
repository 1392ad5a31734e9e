//! The notes: small JSON files beside the record.

use std::collections::BTreeMap;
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
const VERDICTS: &str = "trials.json";
/// Besides those of the latest run.
const MAX_VERDICTS: usize = 128;
/// No watcher notes a contest for longer than this many seconds.
pub const LONGEST_NOTE: u64 = 120;

/// A file that another writer keeps reverting.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Contest {
    pub path: String,
    pub difference: String,
    /// How often and how fast the file was reverted, and with what. It may be empty.
    #[serde(default)]
    pub observed: String,
    pub rival: String,
    /// In Unix seconds. The note lapses then, even if its watcher has died.
    pub until: u64,
}

impl Contest {
    /// A note that reaches too far ahead is from before the clock was set back, and would outlive
    /// its watcher by as much. If the fight goes on, the next repair writes it anew.
    pub fn is_current(&self, now: u64) -> bool {
        now < self.until && self.until - now <= LONGEST_NOTE
    }

    pub fn is_about(&self, path: &Path) -> bool {
        self.path == path.to_string_lossy()
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Refusal {
    /// The one that stayed in force. A release that knows no such note leaves it behind when it
    /// makes another generation.
    pub generation: Option<u64>,
    /// The error's kind and message, as the history has them: with no value of a variable.
    pub summary: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// Why it failed or was not tried. If it passed, the parts that it could not examine.
    pub remarks: Vec<String>,
    /// What pods would lose by the config. Each completes the sentence "with it, ...".
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<String>,
}

/// Its name is public, as `trial`.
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
        }
    }

    pub fn failed(reason: impl Into<String>) -> Self {
        Self::new(VerdictKind::Failed, vec![reason.into()])
    }

    pub fn not_tried(reason: impl Into<String>) -> Self {
        Self::new(VerdictKind::NotTried, vec![reason.into()])
    }

    /// Whether it is a reason to refuse the config.
    pub fn objects(&self) -> bool {
        self.kind == VerdictKind::Failed || !self.losses.is_empty()
    }

    /// The verdict that an error reports, if it reports one.
    pub fn of_refusal(error: &Error) -> Option<Self> {
        match error.kind {
            ErrorKind::TrialFailed => Some(Self::failed(&error.message)),
            ErrorKind::NotTried => Some(Self::not_tried(&error.message)),
            _ => None,
        }
    }

    pub fn reason(&self) -> String {
        self.remarks.join("; ")
    }

    /// The verdict on two configs together: the worse one.
    pub fn and(mut self, mut other: Self) -> Self {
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
    /// The mesh entries last seen in our conflist. If the note is damaged, the live file has them.
    pub fn chained(&self) -> Result<Vec<MeshEntry>> {
        Ok(unless_damaged(json::read(&self.dir.join(CHAINED)))?.unwrap_or_default())
    }

    pub fn remember_chained(&self, chained: &[MeshEntry]) -> Result<()> {
        if self.chained()? == chained {
            Ok(())
        } else {
            self.write_note(CHAINED, chained)
        }
    }

    /// The contests that have not lapsed. A damaged note is written anew at the next change in
    /// them.
    pub fn contests(&self) -> Result<Vec<Contest>> {
        let mut contests: Vec<Contest> =
            unless_damaged(json::read(&self.dir.join(CONTESTS)))?.unwrap_or_default();
        contests.retain(|contest| contest.is_current(clock::unix_time()));
        Ok(contests)
    }

    pub fn report_contests(&self, contests: &[Contest]) -> Result<()> {
        self.write_note(CONTESTS, contests)
    }

    /// A damaged note is none.
    pub fn refusal(&self) -> Result<Option<Refusal>> {
        unless_damaged(json::read(&self.dir.join(REFUSAL)))
    }

    pub fn keep_refusal(&self, refusal: &Refusal) -> Result<()> {
        json::write(&self.dir.join(REFUSAL), refusal)
    }

    /// Without a note, it touches nothing.
    pub fn forget_refusal(&self) -> Result<()> {
        match self.dir.join(REFUSAL).symlink_metadata() {
            Ok(_) => self.remove(REFUSAL),
            Err(_) => Ok(()),
        }
    }

    /// The latest verdicts, oldest first, each by the digest of what was tried. A damaged note has
    /// none.
    pub fn verdicts(&self) -> Result<Vec<(Digest, Verdict)>> {
        Ok(unless_damaged(json::read(&self.dir.join(VERDICTS)))?.unwrap_or_default())
    }

    /// The caller holds the lock.
    pub fn keep_verdicts(&self, new: &BTreeMap<Digest, Verdict>) -> Result<()> {
        if new.is_empty() {
            return Ok(());
        }
        let mut verdicts = self.verdicts()?;
        if new
            .iter()
            .all(|(tried, verdict)| verdicts.contains(&(*tried, verdict.clone())))
        {
            return Ok(());
        }
        verdicts.retain(|(tried, _)| !new.contains_key(tried));
        verdicts.extend(new.clone());
        self.write_note(
            VERDICTS,
            &verdicts[verdicts.len().saturating_sub(MAX_VERDICTS + new.len())..],
        )
    }

    fn write_note<T: Serialize>(&self, file: &str, items: &[T]) -> Result<()> {
        if items.is_empty() {
            self.remove(file)
        } else {
            json::write(&self.dir.join(file), &items)
        }
    }
}
