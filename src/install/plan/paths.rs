//! Decides what happens at one path, once a command has said what it wants there.
//!
//! | wanted | the path is empty | it holds something else |
//! | --- | --- | --- |
//! | Our file | create | replace |
//! | A saved file | restore | restore |
//! | Nothing | no step | remove, or retire |
//!
//! Whatever a step displaces is saved, unless the record itself can give it back. This file also
//! sets the three pointers to saved files, which `state/originals.rs` describes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::builder::PlanBuilder;
use crate::state::{
    Action, Backup, BackupKind, DeclaredFile, Entry, Operation, PathBeforeChange, Record, Role,
    Step, StepCause,
};
use crate::sys::{base_name, parent};

/// What a command wants at a path.
pub enum Want {
    /// A file that the target declares, with its text if it is a config.
    Ours(Entry, Option<Arc<str>>),
    Saved(Entry),
    Nothing,
    /// Nothing, because the config that stands there is stale.
    Retired,
}

impl PlanBuilder<'_> {
    /// Plans for `path`, which holds `found`, to hold what is wanted.
    pub fn plan_path(
        &mut self,
        role: Role,
        path: &Path,
        found: Option<Entry>,
        want: Want,
        cause: StepCause,
    ) {
        let (action, after, text_after) = match want {
            Want::Ours(entry, text) if found.is_none() => (Action::Create, Some(entry), text),
            Want::Ours(entry, text) => (Action::Replace, Some(entry), text),
            Want::Saved(entry) => (Action::Restore, Some(entry), None),
            Want::Nothing => (Action::Remove, None, None),
            Want::Retired => (Action::Retire, None, None),
        };
        let is_declared = matches!(action, Action::Create | Action::Replace);
        let leftover = self.target.leftovers.get(path);
        let becomes_ours = is_declared || leftover.is_some_and(|ours| ours.matches(after.as_ref()));
        if !becomes_ours {
            self.give_up(path, after.as_ref(), action);
        }
        if !is_declared && Entry::satisfies(found.as_ref(), after.as_ref()) {
            return;
        }

        let recorded = self.recorded_file(path, found.as_ref(), action);
        let text_before = recorded.and_then(DeclaredFile::config);
        let text_before = text_before.map(|config| config.text.clone());
        let is_lost_otherwise = found.is_some() && recorded.is_none();
        let is_first = if becomes_ours {
            self.note_displaced(path, found.as_ref())
        } else {
            let has_first = self.input.claims().first(path).is_some();
            let is_from_before_us = found.is_some() && !self.came_after_us(path, action);
            !has_first && (is_from_before_us || self.takes_first_again(path))
        };
        let backup = if is_first {
            Some(BackupKind::First)
        } else {
            is_lost_otherwise.then_some(BackupKind::Later)
        };
        self.change.steps.push(Step {
            text_before,
            text_after,
            backup,
            cause,
            ..Step::new(action, role, path.into(), found, after)
        });
    }

    /// Starts to manage a file that is already as declared. It is saved all the same, so that
    /// undoing the change leaves it there.
    pub fn adopt(&mut self, path: &Path, found: Option<Entry>) {
        let claim = self.input.claims().of(path);
        if claim.is_guarded() || claim.holds_ours(found.as_ref()) || self.is_record_lost_for(path) {
            return;
        }
        let kind = if self.note_displaced(path, found.as_ref()) {
            BackupKind::First
        } else {
            BackupKind::Later
        };
        self.change.adopted.push(Backup {
            path: path.into(),
            found,
            kind,
            reason: "was right already, and is now managed by cni-installer".into(),
        });
    }

    /// Notes what our file displaces at `path`. Returns true if that is the path's first original.
    fn note_displaced(&mut self, path: &Path, found: Option<&Entry>) -> bool {
        let (claims, claim) = (self.input.claims(), self.input.claims().of(path));
        if claims.first(path).is_none() {
            self.target.displaced.remove(path);
            return true;
        }

        // Drift is never given back, and neither is a copy of a shared plugin that cannot run.
        let is_shared = self.target.accepts_other_copy(path);
        let was_ours = claim.ours().is_some() && (found.is_none() || is_shared);
        let is_drift = claim.is_guarded() || was_ours || self.is_record_lost_for(path);
        // When a rollback fills a path that the undone change emptied, the earlier note of what we
        // displaced there still holds.
        let returns =
            self.operation == Operation::Rollback && found.is_none() && self.is_as_left(path, None);
        if !is_drift && !returns && !claim.holds_ours(found) {
            self.target.displaced.insert(path.into(), found.cloned());
        }
        false
    }

    /// Ends our claim to `path`, which will hold `after`. If that is its first original, the path
    /// is no longer our concern at all.
    fn give_up(&mut self, path: &Path, after: Option<&Entry>, action: Action) {
        // Taking out drift is a repair, which must leave the record and the first originals alone.
        let is_by_rule = action == Action::Retire || self.target.removes(path);
        let current = self.input.current();
        if is_by_rule && current.is_some_and(|current| current.declares_the_same(&self.target)) {
            return;
        }
        self.target.leftovers.remove(path);
        if self
            .input
            .claims()
            .first(path)
            .is_some_and(|first| first.is_back(after))
        {
            self.change.released.insert(path.into());
        }
    }

    /// Returns true if this plan undoes a change that gave `path` its first original back.
    pub fn takes_first_again(&self, path: &Path) -> bool {
        let last_change = self.input.record().and_then(|record| record.undo.get(path));
        self.operation == Operation::Rollback
            && last_change.is_some_and(|change| change.gave_first_back)
    }

    /// Returns true if what a rule takes out at `path` appeared while we managed the node. A
    /// restore does not bring such a file back.
    fn came_after_us(&self, path: &Path, action: Action) -> bool {
        let firsts = &self.input.claims().firsts;
        if action != Action::Retire {
            return self.input.keeps_empty(path) && !firsts.still_in_place.contains(path);
        }
        match firsts.config_names.get(parent(path)) {
            Some(names) => !names.contains(&base_name(path)),
            None => !self.is_first_publication(),
        }
    }

    /// Returns true if we have taken `path`, but the record is lost. What stands there is then most
    /// likely ours.
    fn is_record_lost_for(&self, path: &Path) -> bool {
        self.input.record().is_none() && self.input.claims().first(path).is_some()
    }

    /// Returns the current generation's file at `path`, if `found` has its bytes. The record or the
    /// store keeps those for as long as a rollback can ask for them.
    ///
    /// A plugin under `if-missing` does not count if `action` restores another's copy in its place,
    /// because a rollback would accept that copy, and not ask for ours.
    fn recorded_file(
        &self,
        path: &Path,
        found: Option<&Entry>,
        action: Action,
    ) -> Option<&DeclaredFile> {
        let current = self.input.current()?;
        if action == Action::Restore && current.accepts_other_copy(path) {
            return None;
        }
        let mut due = current.due_files();
        let (_, file) = due.find(|(declared, _)| *declared == path)?;
        let is_ours = self.input.claims().of(path).holds_ours(found);
        (is_ours && found?.digest() == Some(file.sha256)).then_some(file)
    }

    /// Returns true if no other program has taken `path` since the last change, now that it holds
    /// `found`. Whatever stands at a guarded path is ours or is drift.
    pub fn is_as_left(&self, path: &Path, found: Option<&Entry>) -> bool {
        let claim = self.input.claims().of(path);
        let last_change = self.input.record().and_then(|record| record.undo.get(path));
        let left = last_change.and_then(|change| change.after.as_ref());
        claim.is_guarded() || claim.holds_ours(found) || Entry::satisfies(found, left)
    }

    /// Returns the plugins that the conf dir's configs need before this plan. A config that cannot
    /// be read needs none.
    fn plugins_required_before(&self) -> BTreeSet<String> {
        let files = self
            .input
            .snapshot
            .load_order(&self.target.conf_dir)
            .unwrap_or_default();
        let configs = files.iter().filter_map(|file| file.valid());
        let required = configs.flat_map(|config| config.required_plugins());
        required.map(|plugin| plugin.name).collect()
    }

    /// Notes in `record` what the plan takes away, for `rollback`. A plan that only completes the
    /// current generation, such as its first publication, adds to what that generation took.
    pub fn note_undo(&self, record: &mut Record) {
        if record.previous.is_none() {
            return;
        }
        let adds_a_plugin = |step: &Step| step.role == Role::Plugin && step.before.is_none();
        let required = if self.steps().iter().any(adds_a_plugin) {
            self.plugins_required_before()
        } else {
            BTreeSet::new()
        };

        let steps = self.steps().iter();
        let replaced = steps
            .filter(|step| {
                self.recorded_file(&step.path, step.before.as_ref(), step.action)
                    .is_none()
            })
            .map(|step| (&step.path, &step.before, &step.after));
        let adopted = self.change.adopted.iter();
        let adopted = adopted.map(|backup| (&backup.path, &backup.found, &backup.found));

        for (path, before, after) in replaced.chain(adopted) {
            if before.as_ref().is_none_or(Entry::can_be_saved) {
                let earlier = record.undo.remove(path);
                let change = PathBeforeChange {
                    before: earlier.map_or(before.clone(), |earlier| earlier.before),
                    after: after.clone(),
                    was_missed: before.is_none() && required.contains(&base_name(path)),
                    gave_first_back: self.change.released.contains(path),
                };
                record.undo.insert(path.clone(), change);
            }
        }
    }
}
