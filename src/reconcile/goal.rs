//! What a run is asked for, and the generation that this comes to.

use super::Run;
use crate::error::{Error, Kind, Result};
use crate::state::intent::Operation;
use crate::state::record::{Generation, Record, Rules};

pub enum Goal {
    /// What the settings declare.
    Declare {
        generation: Generation,
        prune: bool,
    },
    /// Whatever the record says. The generation stands in if the record has been lost.
    Keep(Option<Generation>),
    Rollback,
    Uninstall {
        restore: bool,
    },
}

impl Goal {
    /// Whether there is work to do even on a node with no state dir.
    pub(super) fn has_generation(&self) -> bool {
        matches!(self, Self::Declare { .. } | Self::Keep(Some(_)))
    }

    /// The generation to bring the node to, if any. Its `leftovers` are those that may stay.
    pub(super) fn target(&self, run: &Run<'_>, record: Option<&Record>) -> Result<Option<(Generation, Operation)>> {
        let current = record.map(|record| &record.current);
        let (mut target, operation) = match self {
            Self::Declare { generation, prune } => {
                let mut leftovers = current.map(Generation::owned).unwrap_or_default();
                leftovers.retain(|_, owned| !prune || owned.role == crate::state::record::Role::Config);
                (Generation { leftovers, number: 0, ..generation.clone() }, Operation::Install)
            }
            Self::Keep(fallback) => match current.or(fallback.as_ref()) {
                Some(generation) => (generation.clone(), Operation::Install),
                None => return Ok(None),
            },
            Self::Rollback => {
                let previous = record.and_then(|record| record.previous.clone()).ok_or_else(|| {
                    Error::new(Kind::NoPreviousGeneration, "there is no previous generation to roll back to")
                        .remedy("name a version with `install`, or undo the first install with `uninstall --restore`")
                })?;
                (previous, Operation::Rollback)
            }
            Self::Uninstall { restore } => {
                let Some(current) = current else { return Ok(None) };
                let empty = Generation {
                    bin_dir: current.bin_dir.clone(),
                    conf_dir: current.conf_dir.clone(),
                    uid: current.uid,
                    rules: Rules { skip: current.rules.skip.clone(), ..Rules::default() },
                    ..Generation::default()
                };
                (empty, if *restore { Operation::Restore } else { Operation::Uninstall })
            }
        };
        // Only the first publication waits.
        let is_held = target.config_path().is_some_and(|path| run.held.contains(&path));
        if let Some(config) = &mut target.config {
            let is_there = |file: &std::path::Path| {
                !is_held && run.node.root.follow(file).metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
            };
            config.after.take_if(|file| current.and_then(Generation::published).is_some() || is_there(file));
        }
        Ok(Some((target, operation)))
    }
}
