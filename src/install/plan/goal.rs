//! The goal that a run is asked for, and the target generation that it comes to.

use crate::state::{Claims, Generation, Operation, PendingTemplates, Record, Role, Rules};
use crate::sys::{Error, ErrorKind, Result, default_directories};

/// What a run is asked to do.
#[derive(Clone, Debug)]
pub enum Goal {
    /// Install what the settings declare.
    Declare(Declaration),
    /// Keep the node as the record says, and publish waiting configs if their time has come. The
    /// given generation stands in if the record has been lost.
    Keep(Option<Generation>),
    /// Like `Keep`, but never publish waiting configs, so that there is no change to be refused.
    Repair,
    /// Only finish or undo an interrupted change.
    Recover,
    /// Go back to the previous generation.
    Rollback,
    /// Take our files off the node.
    Uninstall,
    /// Uninstall, and put back what was there before the first install.
    Restore,
}

/// The generation that the settings declare, and how to install it.
#[derive(Clone, Debug, Default)]
pub struct Declaration {
    pub generation: Generation,
    /// Removes the plugins that we wrote and no longer declare, rather than keeping them as
    /// leftovers.
    pub prune: bool,
    /// True if `--conflist-mode` is given. The mode is then set even where another mode is no
    /// drift.
    pub sets_mode: bool,
    /// The generation that the settings were merged with, or an empty one if there was no record.
    /// Another run may replace it while this one downloads.
    pub merged_with: Option<Box<Generation>>,
}

impl Goal {
    /// Returns the operation under which this goal is planned and recorded.
    pub fn operation(&self) -> Operation {
        match self {
            Self::Declare(_) | Self::Keep(_) | Self::Repair | Self::Recover => Operation::Install,
            Self::Rollback => Operation::Rollback,
            Self::Uninstall => Operation::Uninstall,
            Self::Restore => Operation::Restore,
        }
    }

    /// Returns true if the goal brings its own generation, so that there is work to do even on a
    /// node with no state dir.
    pub fn has_generation(&self) -> bool {
        matches!(self, Self::Declare(_) | Self::Keep(Some(_)))
    }

    /// Returns true if another run has changed the node since the settings were merged with its
    /// record. They must then be merged again, or this run would undo that change.
    pub fn is_outdated(&self, record: Option<&Record>) -> bool {
        let (
            Self::Declare(Declaration {
                merged_with: Some(seen),
                ..
            }),
            Some(Record { current, .. }),
        ) = (self, record)
        else {
            return false;
        };
        seen.number != current.number
            || seen.declaration != current.declaration
            || !seen.has_same_files(current)
    }

    /// Returns the generation to bring the node to, or `None` if there is nothing to do. Its
    /// `leftovers` are the files that may stay, which the planner narrows down.
    ///
    /// Fails for an outdated goal, for a rollback without a previous generation, and for a plain
    /// uninstall whose record is lost.
    pub fn target(&self, record: Option<&Record>, claims: &Claims) -> Result<Option<Generation>> {
        let current = record.map(|record| &record.current);
        match self {
            Self::Declare(_) if self.is_outdated(record) => {
                Err(Error::new(ErrorKind::Locked, "other runs keep changing the node").remedy("run again when they are done"))
            }
            Self::Declare(declaration) => Ok(Some(declaration.target(claims))),
            Self::Keep(fallback) => Ok(current.or(fallback.as_ref()).cloned()),
            Self::Repair => Ok(current.cloned()),
            Self::Recover => Ok(None),
            Self::Rollback => match record.and_then(|record| record.previous.clone()) {
                Some(previous) => Ok(Some(rollback_target(previous, current))),
                None => Err(Error::new(ErrorKind::NoPreviousGeneration, "there is no previous generation to roll back to")
                    .remedy("name a version with `install`, or undo the first install with `uninstall --restore`")),
            },
            Self::Uninstall | Self::Restore if current.is_none() && claims.firsts.is_empty() => Ok(None),
            Self::Uninstall if current.is_none() => {
                Err(Error::new(ErrorKind::StateDamaged, "the list of installed files is lost, so they cannot be told from other files")
                    .remedy(
                        "run `install` with the node's settings first, which rebuilds it, or use `uninstall --restore`",
                    ))
            }
            Self::Uninstall | Self::Restore => Ok(Some(uninstall_target(current))),
        }
    }
}

impl Declaration {
    /// Returns the declared generation. Every file that we wrote may stay as a leftover, except for
    /// plugins under `--prune`.
    fn target(&self, claims: &Claims) -> Generation {
        let mut target = self.generation.clone();
        let may_stay = claims
            .owned()
            .filter(|(_, ours)| !self.prune || ours.role == Role::Config);
        target.leftovers = may_stay
            .map(|(path, ours)| (path.clone(), ours.clone()))
            .collect();
        target
    }
}

/// Returns the previous generation as the target of a rollback.
///
/// An earlier release, which wrote no declaration, made a new generation when a wait for values
/// ended. Its waiting templates are dropped if they have been published since, or the next
/// `install` would publish them again and undo the rollback. The exception is a node's first
/// conflist, which waits again. Otherwise the node would seem to have been installed without a
/// conflist, and a further network could become every pod's.
fn rollback_target(mut previous: Generation, current: Option<&Generation>) -> Generation {
    let is_wait_over = current.is_some_and(|current| {
        current.has_published_configs() && current.pending_templates.is_none()
    });
    let may_await_conflist = previous
        .pending_templates
        .as_ref()
        .is_some_and(PendingTemplates::may_have_conflist);
    let awaits_first_conflist = !previous.has_published_configs() && may_await_conflist;
    if previous.declaration.is_none() && is_wait_over && !awaits_first_conflist {
        previous.pending_templates = None;
    }
    previous
}

/// Returns the empty generation that `uninstall` commits. It keeps the directories and the rules
/// `skip` and `if-missing`, so that the plugins that we were told to leave alone are still spared.
fn uninstall_target(current: Option<&Generation>) -> Generation {
    let (bin_dir, conf_dir) = current.map_or(default_directories(), Generation::directories);
    let rules = current
        .map(|current| current.rules.clone())
        .unwrap_or_default();
    Generation {
        bin_dir: bin_dir.into(),
        conf_dir: conf_dir.into(),
        rules: Rules {
            skip: rules.skip,
            if_missing: rules.if_missing,
            ..Rules::default()
        },
        ..Generation::default()
    }
}
