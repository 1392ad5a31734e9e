//! What a run is asked for, and the generation that this comes to.

use crate::state::{Claims, Generation, Operation, PendingTemplates, Record, Role, Rules};
use crate::sys::{Error, ErrorKind, Result, base_name, default_directories};

#[derive(Clone, Debug)]
pub enum Goal {
    /// What the settings declare.
    Declare(Declaration),
    /// Whatever the record says, with its first publication if that is due. The generation stands
    /// in if the record has been lost.
    Keep(Option<Generation>),
    /// Like `Keep`, but it publishes nothing new, so nothing can be refused.
    Repair,
    /// Only to finish or undo an interrupted change.
    Recover,
    Rollback,
    Uninstall,
    Restore,
}

#[derive(Clone, Debug, Default)]
pub struct Declaration {
    pub generation: Generation,
    pub prune: bool,
    /// `--conflist-mode` is given, so a mode that would otherwise be let be is set.
    pub sets_mode: bool,
    /// The parts that the settings leave to the record, which may change during the download.
    pub inherits_plugins: bool,
    pub inherits_conflist: bool,
}

impl Goal {
    pub fn operation(&self) -> Operation {
        match self {
            Self::Declare(_) | Self::Keep(_) | Self::Repair | Self::Recover => Operation::Install,
            Self::Rollback => Operation::Rollback,
            Self::Uninstall => Operation::Uninstall,
            Self::Restore => Operation::Restore,
        }
    }

    /// Whether there is work to do even on a node with no state dir.
    pub fn has_generation(&self) -> bool {
        matches!(self, Self::Declare(_) | Self::Keep(Some(_)))
    }

    /// The generation to bring the node to, or `None` if there is nothing to do anywhere.
    /// Its `leftovers` are those that may stay.
    pub fn target(&self, record: Option<&Record>, claims: &Claims) -> Result<Option<Generation>> {
        let current = record.map(|record| &record.current);
        match self {
            Self::Declare(declaration) => Ok(Some(declaration.target(record, claims))),
            Self::Keep(fallback) => Ok(current.or(fallback.as_ref()).cloned()),
            Self::Repair => Ok(current.cloned()),
            Self::Recover => Ok(None),
            Self::Rollback => match record.and_then(|record| record.previous.clone()) {
                Some(previous) => Ok(Some(rolled_back(previous, current))),
                None => Err(Error::new(ErrorKind::NoPreviousGeneration, "there is no previous generation to roll back to")
                    .remedy("name a version with `install`, or undo the first install with `uninstall --restore`")),
            },
            Self::Uninstall | Self::Restore if current.is_none() && claims.is_empty() => Ok(None),
            Self::Uninstall if current.is_none() => {
                Err(Error::new(ErrorKind::StateDamaged, "the record is lost, so our files cannot be told from others")
                    .remedy(
                        "run `install` with the node's settings first, which rebuilds it, or use `uninstall --restore`",
                    ))
            }
            Self::Uninstall | Self::Restore => Ok(Some(emptied(current))),
        }
    }
}

impl Declaration {
    fn target(&self, record: Option<&Record>, claims: &Claims) -> Generation {
        let mut target = Generation {
            number: 0,
            ..self.generation.clone()
        };
        if let Some(installed) = record.and_then(Record::installed) {
            self.inherit(&mut target, installed);
        }

        let may_stay = claims
            .owned()
            .filter(|(_, ours)| !self.prune || ours.role == Role::Config);
        target.leftovers = may_stay
            .map(|(path, ours)| (path.clone(), ours.clone()))
            .collect();
        target.displaced.clear();
        target.retired_earlier.clear();
        target
    }

    fn inherit(&self, target: &mut Generation, installed: &Generation) {
        if self.inherits_plugins {
            target.take_plugins_of(installed);
        }
        if self.inherits_conflist
            && let (Some((stale, _)), Some((path, _))) =
                (self.generation.conflist(), installed.conflist())
        {
            target.files.remove(stale);
            target.add(&base_name(path), installed.files[path].clone());
        }
    }
}

/// A change that waited and has since been published must not wait again, or the next `install`
/// would undo the rollback. But a node's first conflist does, or the node would pass for one that
/// was installed without any, and a further network could become every pod's.
fn rolled_back(mut previous: Generation, current: Option<&Generation>) -> Generation {
    let is_wait_over = current.is_some_and(|it| it.publishes() && it.unfilled.is_none());
    let may_await_conflist = previous
        .unfilled
        .as_ref()
        .is_some_and(PendingTemplates::may_have_conflist);
    if is_wait_over && (previous.publishes() || !may_await_conflist) {
        previous.unfilled = None;
    }
    previous
}

/// What `uninstall` commits. It still spares the plugins that we were told never to touch.
fn emptied(current: Option<&Generation>) -> Generation {
    let (bin_dir, conf_dir) = current.map_or(default_directories(), Generation::directories);
    let skip = current
        .map(|current| current.rules.skip.clone())
        .unwrap_or_default();
    Generation {
        bin_dir: bin_dir.into(),
        conf_dir: conf_dir.into(),
        rules: Rules {
            skip,
            ..Rules::default()
        },
        ..Generation::default()
    }
}
