//! What a run is asked for, and the generation that this comes to.

use super::Run;
use crate::error::{Error, Kind, Result};
use crate::model::names::default_directories;
use crate::state::intent::Operation;
use crate::state::record::{Config, Generation, Record, Role, Rules};

pub enum Goal {
    /// What the settings declare.
    Declare {
        generation: Generation,
        prune: bool,
        inherited: Inherited,
    },
    /// Whatever the record says. The generation stands in if the record has been lost.
    Keep(Option<Generation>),
    Rollback,
    Uninstall {
        restore: bool,
    },
}

/// The parts that the settings leave to the record, which may have changed during the download.
#[derive(Clone, Copy)]
pub struct Inherited {
    pub plugins: bool,
    pub config: bool,
}

impl Inherited {
    fn refresh(self, generation: &mut Generation, installed: &Generation) {
        if self.plugins {
            generation.take_plugins_of(installed);
        }
        if let Some((config, recorded)) =
            generation.config.as_mut().zip(installed.config.as_ref()).filter(|_| self.config)
        {
            *config = Config { after: config.after.take(), ..recorded.clone() };
        }
    }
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
            Self::Declare { generation, prune, inherited } => {
                let mut generation = generation.clone();
                record
                    .and_then(Record::installed)
                    .into_iter()
                    .for_each(|installed| inherited.refresh(&mut generation, installed));
                let mut leftovers = run.node.owned(current);
                leftovers.retain(|_, owned| !prune || owned.role == Role::Config);
                (Generation { leftovers, number: 0, ..generation }, Operation::Install)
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
                if current.is_none() && run.node.state.originals().before_us()?.is_empty() {
                    return Ok(None);
                }
                if current.is_none() && !restore {
                    return Err(Error::new(
                        Kind::StateDamaged,
                        "the record is lost, so our files cannot be told from others",
                    )
                    .remedy(
                        "run `install` with the node's settings first, which rebuilds it, or use `uninstall --restore`",
                    ));
                }
                let (bin_dir, conf_dir) = current.map_or(default_directories(), Generation::directories);
                let empty = Generation {
                    bin_dir: bin_dir.into(),
                    conf_dir: conf_dir.into(),
                    rules: Rules {
                        skip: current.map(|current| current.rules.skip.clone()).unwrap_or_default(),
                        ..Rules::default()
                    },
                    ..Generation::default()
                };
                (empty, if *restore { Operation::Restore } else { Operation::Uninstall })
            }
        };
        // Only the first publication waits.
        let is_held = target.config_path().is_some_and(|path| run.held.contains(&path));
        if let Some(config) = &mut target.config
            && (current.and_then(Generation::published).is_some() || (!is_held && config.is_due(&run.node.root)))
        {
            config.after = None;
        }
        Ok(Some((target, operation)))
    }
}
