//! The ledger: what the originals know that has no file to describe it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::generation::UnknownFields;
use super::json;
use crate::sys::any_path::AnyPath;
use crate::sys::{Result, durable, parent};

/// From the state dir.
pub const LEDGER: &str = "originals/ledger.json";

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Ledger {
    /// Paths where nothing stood when we first took them.
    pub vacant: BTreeSet<PathBuf>,
    /// The names of the configs in each conf dir before our first publication there.
    pub listings: BTreeMap<PathBuf, BTreeSet<String>>,
    /// The paths and conf dirs that a change has taken for the first time, until it is committed.
    /// Should it fail, they go on changing without us, and what we noted about them would be false.
    pub provisional: Vec<AnyPath>,
    /// The paths whose first original an operator has deleted. They count as vacant.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub discarded: Vec<AnyPath>,
    /// The files, from the state dir, that a discard has yet to delete.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub discarding: BTreeSet<PathBuf>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl Ledger {
    pub fn read(state_dir: &Path) -> Result<Option<Self>> {
        json::read(&state_dir.join(LEDGER))
    }

    /// Writes the ledger, if `edit` changes it.
    pub fn update(state_dir: &Path, edit: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let old = Self::read(state_dir)?.unwrap_or_default();
        let mut new = old.clone();
        edit(&mut new)?;
        if new == old {
            return Ok(());
        }

        let path = state_dir.join(LEDGER);
        durable::create_dir(parent(&path), 0o700)?;
        json::write(&path, &new)
    }
}
