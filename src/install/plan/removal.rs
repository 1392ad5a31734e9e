//! The steps for the setting `remove`: plugins that must not be in the bin dir, whoever wrote them.
//!
//! - A plugin of ours is not saved. The store has it for as long as a rollback can ask for it.
//! - Another's is saved. Only a rollback of the change that took it out, or a restore, brings it
//!   back. Dropping the setting and a plain uninstall do not: it may well be vulnerable.
//! - One that comes while the rule is in force is drift.
//!
//! `removal_check.rs` objects to these steps.

use std::path::Path;

use super::builder::{PathChange, PlanBuilder};
use super::ownership::{FoundAtPath, Want};
use super::withdraw::{warn_of_discarded, withdraw};
use crate::install::drift::FileState;
use crate::state::{BackupKind, Claim, Entry, Operation, Original, Role, StepCause};
use crate::sys::Result;

/// A file that could not be looked at gets no step.
pub fn take_out(builder: &mut PlanBuilder<'_>) {
    for (path, found) in builder.drift.unwanted.clone() {
        if let Ok(entry) = found {
            clear(builder, &path, Some(entry));
        }
    }

    // A plugin of ours that is missing already is given up all the same.
    for (path, _) in builder.input.claims().owned() {
        if builder.target.removes(path) && !builder.drift.unwanted.contains_key(path) {
            clear(builder, path, None);
        }
    }
}

fn clear(builder: &mut PlanBuilder<'_>, path: &Path, before: Option<Entry>) {
    let claim = builder.input.claims().of(path);
    let found = FoundAtPath::of(claim, before.as_ref(), false);
    let owes_nothing = claim.ours().is_some()
        && claim.latest() == Some((BackupKind::First, &Original::Vacant))
        && found != FoundAtPath::Other;
    let want = if owes_nothing {
        Want::Back(BackupKind::First)
    } else {
        Want::Absent {
            is_drift: builder.input.keeps_empty(path)
                && !builder.input.claims().has_given_back(path),
        }
    };

    builder.target.leftovers.remove(path);
    let path_change = PathChange {
        want,
        role: Role::Plugin,
        path,
        before,
        after: None,
        text: None,
        cause: StepCause::Other(FileState::Unwanted.to_string()),
    };
    builder.plan_path(path_change, found);
}

/// Notes in the target what a rollback of it brings back, and which originals it keeps away.
pub fn note(builder: &mut PlanBuilder<'_>) {
    let removals = builder
        .steps()
        .iter()
        .filter(|step| builder.is_removal(step));
    builder.target.removed = removals
        .filter(|step| step.backup.is_some_and(BackupKind::is_owed))
        .filter_map(|step| Some((step.path.clone(), step.before.clone()?)))
        .collect();

    let (input, target) = (builder.input, &builder.target);
    let has_original = |claim: &Claim| matches!(claim.first(), Some(Original::Saved(_)));
    let saved = input
        .claims()
        .iter()
        .filter(|(_, claim)| has_original(claim));
    let earlier = input
        .current()
        .into_iter()
        .flat_map(|current| &current.kept_away);
    let paths = saved
        .map(|(path, _)| path)
        .chain(earlier)
        .chain(target.removed.keys());
    let named = paths.filter(|path| target.removes(path));

    // An original stays away when the setting is dropped, until it is given back. A generation that
    // returns by rollback has its own list.
    let inherited = match input.current() {
        Some(current) if builder.operation != Operation::Rollback => &current.kept_away,
        _ => &target.kept_away,
    };
    let still_away = inherited.iter().filter(|path| {
        let is_given_back = builder.change.released.get(*path) == Some(&BackupKind::First);
        has_original(input.claims().of(path)) && !is_given_back && !retakes_original(builder, path)
    });
    builder.target.kept_away = named.chain(still_away).cloned().collect();
}

/// Somebody has put the original back, and the plan takes it again. It is not saved twice, so the
/// first copy is now what our plugin displaced.
fn retakes_original(builder: &PlanBuilder<'_>, path: &Path) -> bool {
    let Some(Original::Saved(original)) = builder.input.claims().of(path).first() else {
        return false;
    };
    let replaced = builder
        .step_at(path)
        .map(|step| (step.backup, &step.before));
    let adopted = builder
        .change
        .adopted
        .iter()
        .find(|taking| taking.path == path);
    let taken = replaced.or(adopted.map(|taking| (Some(taking.backup), &taking.found)));
    matches!(taken, Some((Some(BackupKind::Retaken), Some(found))) if found == original)
}

/// In a rollback, gives back the plugins of others that the undone generation took out.
pub fn bring_back(builder: &mut PlanBuilder<'_>) -> Result<()> {
    let input = builder.input;
    if builder.operation != Operation::Rollback || builder.target.is_restored {
        return Ok(());
    }
    let Some(current) = input.current() else {
        return Ok(());
    };

    for (path, entry) in &current.removed {
        if !has_room_for_theirs(builder, path)? {
            continue;
        }
        let theirs = Original::Saved(entry.clone());
        match input.claims().of(path).latest() {
            Some((backup, original))
                if *original == theirs || matches!(original, Original::Damaged(_)) =>
            {
                if let Some(shared) = builder.drift.files.get_mut(path) {
                    shared.state = FileState::Kept;
                }
                withdraw(builder, Role::Plugin, path, Want::Back(backup), original)?;
            }
            _ => warn_of_discarded(builder, path),
        }
    }
    Ok(())
}

fn has_room_for_theirs(builder: &PlanBuilder<'_>, path: &Path) -> Result<bool> {
    let target = &builder.target;
    let is_ours_alone = target.files.contains_key(path) && !target.accepts_other_copy(path);
    Ok(!is_ours_alone && !target.removes(path) && builder.input.snapshot.entry(path)?.is_none())
}
