//! The steps for the setting `remove`: plugins that must not be in the bin dir, whoever wrote them.
//!
//! - A plugin of ours is not saved. The store has it for as long as a rollback can ask for it.
//! - Another's is saved. Only a rollback of the change that took it out, or a restore, brings it
//!   back. Dropping the setting and a plain uninstall do not: it may well be vulnerable.
//! - One that comes while the rule is in force is drift.
//!
//! `needed.rs` objects to these steps.

use std::path::Path;

use super::builder::{PathChange, PlanBuilder};
use super::ownership::{FoundAtPath, Want};
use super::withdraw::{warn_of_discarded, withdraw};
use crate::install::drift::FileState;
use crate::state::{BackupKind, Claim, Entry, Operation, Original, Role, StepCause};
use crate::sys::Result;

/// A file that could not be looked at gets no step.
pub fn take_out(draft: &mut PlanBuilder<'_>) {
    for (path, found) in draft.drift.unwanted.clone() {
        if let Ok(entry) = found {
            clear(draft, &path, Some(entry));
        }
    }

    // A plugin of ours that is missing already is given up all the same.
    for (path, _) in draft.input.claims().owned() {
        if draft.target.removes(path) && !draft.drift.unwanted.contains_key(path) {
            clear(draft, path, None);
        }
    }
}

fn clear(draft: &mut PlanBuilder<'_>, path: &Path, before: Option<Entry>) {
    let claim = draft.input.claims().of(path);
    let found = FoundAtPath::of(claim, before.as_ref(), false);
    let owes_nothing = claim.ours().is_some()
        && claim.latest() == Some((BackupKind::First, &Original::Vacant))
        && found != FoundAtPath::Other;
    let want = if owes_nothing {
        Want::Back(BackupKind::First)
    } else {
        Want::Absent {
            is_drift: draft.input.keeps_empty(path) && !draft.input.claims().has_given_back(path),
        }
    };

    draft.target.leftovers.remove(path);
    let wish = PathChange {
        want,
        role: Role::Plugin,
        path,
        before,
        after: None,
        text: None,
        cause: StepCause::Other(FileState::Unwanted.to_string()),
    };
    draft.settle(wish, found);
}

/// Notes in the target what a rollback of it brings back, and which originals it keeps away.
pub fn note(draft: &mut PlanBuilder<'_>) {
    let removals = draft.steps().iter().filter(|step| draft.is_removal(step));
    draft.target.removed = removals
        .filter(|step| step.backup.is_some_and(BackupKind::is_owed))
        .filter_map(|step| Some((step.path.clone(), step.before.clone()?)))
        .collect();

    let (given, target) = (draft.input, &draft.target);
    let has_original = |claim: &Claim| matches!(claim.first(), Some(Original::Saved(_)));
    let saved = given
        .claims()
        .iter()
        .filter(|(_, claim)| has_original(claim));
    let earlier = given.current().into_iter().flat_map(|it| &it.kept_away);
    let paths = saved
        .map(|(path, _)| path)
        .chain(earlier)
        .chain(target.removed.keys());
    let named = paths.filter(|path| target.removes(path));

    // An original stays away when the setting is dropped, until it is given back. A generation that
    // returns by rollback has its own list.
    let inherited = match given.current() {
        Some(current) if draft.operation != Operation::Rollback => &current.kept_away,
        _ => &target.kept_away,
    };
    let still_away = inherited.iter().filter(|path| {
        let is_given_back = draft.change.released.get(*path) == Some(&BackupKind::First);
        has_original(given.claims().of(path)) && !is_given_back && !retakes_original(draft, path)
    });
    draft.target.kept_away = named.chain(still_away).cloned().collect();
}

/// Somebody has put the original back, and the plan takes it again. It is not saved twice, so the
/// first copy is now what our plugin displaced.
fn retakes_original(draft: &PlanBuilder<'_>, path: &Path) -> bool {
    let Some(Original::Saved(original)) = draft.input.claims().of(path).first() else {
        return false;
    };
    let replaced = draft.step_at(path).map(|it| (it.backup, &it.before));
    let adopted = draft.change.adopted.iter().find(|it| it.path == path);
    let taken = replaced.or(adopted.map(|it| (Some(it.backup), &it.found)));
    matches!(taken, Some((Some(BackupKind::Retaken), Some(found))) if found == original)
}

/// In a rollback, gives back the plugins of others that the undone generation took out.
pub fn bring_back(draft: &mut PlanBuilder<'_>) -> Result<()> {
    let given = draft.input;
    if draft.operation != Operation::Rollback || draft.target.is_restored {
        return Ok(());
    }
    let Some(current) = given.current() else {
        return Ok(());
    };

    for (path, entry) in &current.removed {
        if !has_room_for_theirs(draft, path)? {
            continue;
        }
        let theirs = Original::Saved(entry.clone());
        match given.claims().of(path).latest() {
            Some((backup, original))
                if *original == theirs || matches!(original, Original::Damaged(_)) =>
            {
                if let Some(shared) = draft.drift.files.get_mut(path) {
                    shared.state = FileState::Kept;
                }
                withdraw(draft, Role::Plugin, path, Want::Back(backup), original)?;
            }
            _ => warn_of_discarded(draft, path),
        }
    }
    Ok(())
}

fn has_room_for_theirs(draft: &PlanBuilder<'_>, path: &Path) -> Result<bool> {
    let target = &draft.target;
    let is_ours_alone = target.files.contains_key(path) && !target.shares(path);
    Ok(!is_ours_alone && !target.removes(path) && draft.input.snapshot.entry(path)?.is_none())
}
