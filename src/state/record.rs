//! The record, which says what is installed now and what was installed before.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::generation::{Generation, UnknownFields};
use crate::sys::Digest;

/// The current generation of a node, and the previous one that a rollback returns to.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub current: Generation,
    pub previous: Option<Generation>,
    /// The id of the intent that committed this record.
    pub intent_id: Option<String>,
    /// When the current generation became current, if that is known.
    pub arrival: Option<Arrival>,
    pub unknown: UnknownFields,
}

/// When the generation with this number became current.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Arrival {
    pub generation: u64,
    /// In Unix seconds.
    pub time: u64,
}

impl Record {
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

        // A generation that returns by rollback keeps its number.
        if next.number == 0 {
            let highest = record
                .generations()
                .map(|generation| generation.number)
                .max();
            next.number = highest.unwrap_or(0).saturating_add(1);
        }
        Self {
            current: next,
            previous: Some(record.current.clone()),
            ..record.clone()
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

    /// Returns the digests of the plugins of both generations, which the store must hold.
    pub fn plugin_digests(&self) -> BTreeSet<Digest> {
        self.generations()
            .flat_map(Generation::plugins)
            .map(|(_, file)| file.sha256)
            .collect()
    }
}

/// Copies the number, the verdict, the rollback data and the unknown fields of `from` into `to`,
/// which declares the same files and replaces it.
fn carry_over(from: &Generation, to: &mut Generation) {
    to.number = from.number;
    to.displaced.extend(from.displaced.iter().cloned());
    to.retired_earlier.extend(from.retired_earlier.clone());
    to.removed.extend(from.removed.clone());
    to.is_restored |= from.is_restored;
    to.trial.clone_from(&from.trial);
    to.unknown.clone_from(&from.unknown);
    to.rules.unknown.clone_from(&from.rules.unknown);
    for (file, old) in to.files.values_mut().zip(from.files.values()) {
        file.unknown.clone_from(&old.unknown);
    }
}
