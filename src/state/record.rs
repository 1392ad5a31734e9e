//! The record, which says what is installed now and what was installed before.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::generation::{Generation, UnknownFields};
use crate::sys::Digest;

/// The current generation of a node, and the previous one that a rollback returns to.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub current: Generation,
    pub previous: Option<Generation>,
    /// What the change from the previous generation to the current one did, for `rollback`. It
    /// leaves out the paths that held the previous generation's own files.
    pub undo: BTreeMap<PathBuf, PathBeforeChange>,
    /// What was wrong with the node before that change, by the name of the config. An undo may
    /// bring these faults back without `--force`.
    pub earlier_faults: BTreeSet<(String, EarlierFault)>,
    /// The id of the intent that committed this record.
    pub intent_id: Option<String>,
    /// When the current generation became current, if that is known.
    pub arrival: Option<Arrival>,
    pub unknown: UnknownFields,
}

/// What one path held before a change, and what the change left there. `None` is an empty path.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PathBeforeChange {
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    /// True if `after` was the path's first original, which the change gave back.
    pub gave_first_back: bool,
    /// True if the path was empty although a config needed a plugin there.
    pub was_missed: bool,
}

/// What a config did wrong before the last change.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EarlierFault {
    PodsFailed,
    /// Pods failed for want of something that the node may have got since, such as a subnet file.
    PodsWaited,
    /// A kind that a later release recorded.
    #[serde(other)]
    Unknown,
}

/// When the generation with this number became current.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Arrival {
    pub generation: u64,
    /// In Unix seconds.
    pub time: u64,
}

impl Record {
    /// Returns the generation that the last change undid, if that was a rollback. A generation
    /// keeps its number, so only a rollback puts a lower one in front.
    pub fn undone_by_rollback(&self) -> Option<&Generation> {
        let previous = self.previous.as_ref()?;
        (previous.number > self.current.number && !previous.is_empty()).then_some(previous)
    }

    /// Returns the record in which `next` is the current generation, and gives `next` its number.
    ///
    /// The current generation of `record` becomes the previous one. If `next` declares the same
    /// files, it replaces the current generation in place instead, so that the previous one is
    /// kept.
    pub fn advance(record: Option<&Self>, mut next: Generation) -> Self {
        let Some(record) = record else {
            next.number = 1;
            return Self {
                current: next,
                previous: None,
                undo: BTreeMap::new(),
                earlier_faults: BTreeSet::new(),
                intent_id: None,
                arrival: None,
                unknown: UnknownFields::new(),
            };
        };
        if next.declares_the_same(&record.current) {
            carry_over(&record.current, &mut next);
            return Self {
                current: next,
                ..record.clone()
            };
        }
        record.followed_by(next)
    }

    /// Returns the record in which `next` is a new generation, and the current one is the previous.
    pub fn followed_by(&self, mut next: Generation) -> Self {
        // A generation that returns by rollback keeps its number.
        if next.number == 0 {
            let highest = self.generations().map(|generation| generation.number).max();
            next.number = highest.unwrap_or(0).saturating_add(1);
        }
        Self {
            current: next,
            previous: Some(self.current.clone()),
            undo: BTreeMap::new(),
            earlier_faults: BTreeSet::new(),
            ..self.clone()
        }
    }

    /// Returns when the current generation became current, in Unix seconds, if that is known.
    pub fn current_since(&self) -> Option<u64> {
        self.arrival.map(|arrival| arrival.time)
    }

    /// Returns the current generation, and then the previous one if there is any.
    pub fn generations(&self) -> impl Iterator<Item = &Generation> {
        std::iter::once(&self.current).chain(&self.previous)
    }

    /// Returns the current generation, unless it is the empty one that `uninstall` leaves.
    pub fn installed(&self) -> Option<&Generation> {
        if self.current.is_empty() {
            None
        } else {
            Some(&self.current)
        }
    }

    /// Returns true if `uninstall`, `--prune` or `rollback` may put this version of `path` back.
    pub fn points_to(&self, path: &Path, version: &Entry) -> bool {
        let displaced = self
            .generations()
            .filter_map(|generation| generation.displaced.get(path));
        let taken_away = self.undo.get(path).map(|change| &change.before);
        let mut pointers = displaced.chain(taken_away).flatten();
        pointers.any(|entry| entry.form == version.form)
    }

    /// Returns the digests of the plugins of both generations, which the store must hold.
    pub fn plugin_digests(&self) -> BTreeSet<Digest> {
        self.generations()
            .flat_map(Generation::plugins)
            .map(|(_, file)| file.sha256)
            .collect()
    }
}

/// Copies the number, the verdict and the unknown fields of `from` into `to`,
/// which declares the same files and replaces it.
fn carry_over(from: &Generation, to: &mut Generation) {
    to.number = from.number;
    to.trial.clone_from(&from.trial);
    to.unknown.clone_from(&from.unknown);
    to.rules.unknown.clone_from(&from.rules.unknown);
    for (path, file) in &mut to.files {
        if let Some(old) = from.files.get(path) {
            file.unknown.clone_from(&old.unknown);
        }
    }
}
