//! The planner: a pure function from a goal, the claims and an observation to steps in their final
//! order. Nothing here reads or writes.

pub mod carry;
pub mod difference;
mod draft;
pub mod goal;
mod order;
mod place;
mod pods;
pub mod proof;
pub mod questions;
mod remarks;
pub mod runnable;
#[cfg(test)]
mod tests;
mod withdraw;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::analysis::survey::FileState;
use draft::Draft;
pub use draft::Situation;
use goal::Goal;
use questions::Questions;
use runnable::Ask;

use crate::cni::chain::Chained;
use crate::error::{Error, Kind, Result};
use crate::model::claim::BackupKind;
use crate::model::generation::{Generation, Role};
use crate::model::intent::{Intent, Operation};
use crate::model::names::base_name;
use crate::model::record::Record;
use crate::model::step::{Action, Step};
use crate::model::verdict::Verdict;
use crate::model::warning::Warning;
use crate::state::originals::Taking;

#[derive(Debug)]
pub struct Plan {
    pub operation: Operation,
    /// The record stays, and each step stands alone. Otherwise the steps happen whole or not at
    /// all.
    pub is_repair: bool,
    /// The record afterwards.
    pub record: Record,
    /// The steps of each phase are durable before the next begins.
    pub phases: Vec<Vec<Step>>,
    /// Files that are right already, and are taken as they stand.
    pub adopted: Vec<Taking>,
    /// The originals that the steps put back.
    pub released: BTreeMap<PathBuf, BackupKind>,
    /// The configs in the conf dir, if we have yet to note them.
    pub listing: Option<BTreeSet<String>>,
    /// The mesh entries to remember, if the plan knows them.
    pub chained: Option<Vec<Chained>>,
    /// Files that a repair cannot put right.
    pub refusals: BTreeMap<PathBuf, Error>,
    /// Until these are answered a change is only provisional, and a repair leaves out the configs.
    pub questions: Questions,
    /// Of the trials that it called for.
    pub verdict: Option<Verdict>,
    /// A first publication is due, and waits for a clash with the node's links to end.
    pub is_put_off: bool,
    /// The files that are not as the target has them.
    pub drift: BTreeMap<PathBuf, FileState>,
    /// A config that we do not retire wins over ours.
    pub is_shadowed: bool,
    pub warnings: Vec<Warning>,
}

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.phases.iter().flatten()
    }

    pub fn target(&self) -> &Generation {
        &self.record.current
    }
}

/// Plans the way to `target`, which is what `goal` has come to.
pub fn make(goal: &Goal, mut target: Generation, given: Situation<'_>) -> Result<Plan> {
    if matches!(goal, Goal::Declare(_)) {
        carry::needed_plugins(&mut target, &given);
    }
    let after = target.waits_for.clone();
    let mut put_off_by = None;
    if after.is_some() && has_waited_enough(goal, &target, &given) {
        // Refusing would keep flanneld from starting, and the node may yet be put right.
        if !given.force && !given.current().is_some_and(Generation::publishes) {
            put_off_by = proof::new_clash(&given, &target);
        }
        if put_off_by.is_none() {
            target.waits_for = None;
        }
    }
    let only_guards =
        matches!(goal, Goal::Keep(_) | Goal::Repair) && given.current() == Some(&target);

    let mut draft = Draft::new(given, goal.operation(), target);
    draft.put_off_by = put_off_by;
    place::yield_again(&mut draft)?;
    place::plugins(&mut draft);
    place::configs(
        &mut draft,
        matches!(goal, Goal::Declare(declaration) if declaration.sets_mode),
    );
    place::retirements(&mut draft);
    if !only_guards {
        withdraw_the_rest(&mut draft)?;
    }

    let record = next_record(&draft);
    let withdraws = draft
        .steps
        .iter()
        .any(|step| matches!(step.action, Action::Remove | Action::Restore));
    let is_same = given.record == Some(&record) && !withdraws && draft.released.is_empty();
    let has_notes_to_drop =
        draft.operation == Operation::Restore && !given.claims.listings.is_empty();
    if is_same && !has_notes_to_drop {
        Ok(as_repair(draft, record))
    } else {
        as_change(draft, record, after.as_deref())
    }
}

/// Only the first publication waits.
fn has_waited_enough(goal: &Goal, target: &Generation, given: &Situation<'_>) -> bool {
    let is_held = target.configs().any(|(path, _)| given.held.contains(path));
    let is_due = given.seen.is_due && !is_held && !matches!(goal, Goal::Repair);
    is_due || !target.has_configs() || given.current().is_some_and(Generation::publishes)
}

fn withdraw_the_rest(draft: &mut Draft<'_>) -> Result<()> {
    place::remember_entries(draft);
    if draft.operation == Operation::Restore || draft.target.is_restored {
        withdraw::restore(draft)?;
        // A restore that finds nothing to do does not change the record to say so.
        draft.target.is_restored |= !draft.released.is_empty();
    } else {
        withdraw::dropped_files(draft)?;
    }

    if draft.is_first_publication() {
        let replaced = draft
            .steps
            .iter()
            .filter(|step| step.before.is_some())
            .map(|step| (&step.path, step.backup));
        let adopted = draft
            .adopted
            .iter()
            .map(|taking| (&taking.path, Some(taking.backup)));
        let saved = replaced
            .chain(adopted)
            .filter(|(_, backup)| matches!(backup, Some(BackupKind::First | BackupKind::Retaken)));
        let configs = saved.filter(|(path, _)| draft.given.seen.configs.contains_key(*path));
        draft.target.displaced = configs.map(|(path, _)| path.clone()).collect();
    }
    Ok(())
}

fn next_record(draft: &Draft<'_>) -> Record {
    let given = draft.given;
    let mut record = Record::advance(given.record, draft.target.clone());

    // A rollback will need to know which copies of another installer the outgoing generation ran
    // with.
    if given
        .current()
        .is_some_and(|current| !current.declares_the_same(&draft.target))
        && let Some(outgoing) = &mut record.previous
    {
        let is_ours = |path| {
            given
                .seen
                .entry(path)
                .is_ok_and(|found| given.claims.of(path).holds_ours(found.as_ref()))
        };
        outgoing.yielded = outgoing
            .files
            .keys()
            .filter(|path| outgoing.shares(path) && !is_ours(path))
            .cloned()
            .collect();
    }
    record
}

fn as_change(mut draft: Draft<'_>, mut record: Record, after: Option<&Path>) -> Result<Plan> {
    for file in draft.survey.files.values() {
        file.found.clone()?;
    }
    for step in &draft.steps {
        check_can_be_saved(step)?;
    }
    if let Some(objection) = pods::objection(&draft)? {
        draft.object(objection)?;
    }

    // A config that waits is checked now too, since nobody may be watching when its time comes.
    let target = draft.target.clone();
    for (path, config) in target.configs() {
        draft
            .published
            .entry(path.clone())
            .or_insert(config.network.clone());
        runnable::check_config(&mut draft, path, config, Ask::All)?;
    }
    let publish_early = runnable::check_live_config(&mut draft)?;

    let given = draft.given;
    if draft.operation == Operation::Install {
        let is_altered = proof::check(&mut draft, after)?;
        let earlier = given.current().and_then(|current| current.trial.clone());
        record.current.trial = if is_altered || !target.has_configs() {
            draft.verdict.clone()
        } else {
            earlier
        };
    }

    let must_list =
        draft.is_first_publication() && !given.claims.listings.contains_key(&target.conf_dir);
    let listing = must_list.then(|| {
        given
            .seen
            .load_order(&target.conf_dir)
            .map(|file| base_name(&file.path))
            .collect()
    });
    Ok(Plan {
        listing,
        ..finish(draft, record, publish_early)
    })
}

fn as_repair(mut draft: Draft<'_>, record: Record) -> Plan {
    let held = draft.given.held;
    let mut refusals = BTreeMap::new();
    for (path, file) in draft
        .survey
        .files
        .iter()
        .filter(|(_, file)| file.state.is_drift())
    {
        refusals.extend(file.found.clone().err().map(|error| (path.clone(), error)));
    }
    for step in &draft.steps {
        refusals.extend(
            check_can_be_saved(step)
                .err()
                .map(|error| (step.path.clone(), error)),
        );
    }
    refusals.retain(|path, _| !held.contains(path));
    draft
        .steps
        .retain(|step| !held.contains(&step.path) && !refusals.contains_key(&step.path));

    for (path, config) in draft.target.clone().configs() {
        if draft.step_at(path).is_none() {
            continue;
        }
        let checked = runnable::check_config(&mut draft, path, config, Ask::OnlyForeign);
        if checked.is_err() || !draft.questions.is_empty() {
            draft.steps.retain(|step| step.path != *path);
        }
        refusals.extend(checked.err().map(|error| (path.clone(), error)));
    }

    // A stale config is better than none, so it stays until ours is back. Nor may a further network
    // come back while it would be the first.
    let is_away =
        |path: &PathBuf| draft.survey.files[path].state.is_drift() && draft.step_at(path).is_none();
    if draft
        .target
        .conflist()
        .is_some_and(|(path, _)| is_away(path))
    {
        draft.steps.retain(|step| step.role == Role::Plugin);
    }
    Plan {
        is_repair: true,
        refusals,
        adopted: Vec::new(),
        ..finish(draft, record, false)
    }
}

/// Drift may go unsaved, since the network comes first. What is owed back to the node may not.
fn check_can_be_saved(step: &Step) -> Result<()> {
    let is_owed = step.action == Action::Retire
        || matches!(step.backup, Some(BackupKind::First | BackupKind::Retaken));
    match &step.before {
        Some(before) if is_owed && !before.can_be_saved() => {
            let message = format!("{} is a {}", step.path.display(), before.form);
            Err(Error::new(Kind::Obstructed, message).remedy("move it away"))
        }
        _ => Ok(()),
    }
}

fn finish(draft: Draft<'_>, record: Record, publish_early: bool) -> Plan {
    let remarks = remarks::about(&draft);
    Plan {
        operation: draft.operation,
        is_repair: false,
        phases: order::phases(draft.steps, draft.target.is_empty(), publish_early),
        adopted: draft.adopted,
        released: draft.released,
        listing: None,
        chained: draft.chained,
        refusals: BTreeMap::new(),
        questions: draft.questions,
        verdict: draft.verdict,
        is_put_off: draft.put_off_by.is_some(),
        drift: draft.survey.drift(),
        is_shadowed: draft.survey.shadow().is_some(),
        warnings: [draft.warnings, remarks].concat(),
        record,
    }
}

/// Why finishing an interrupted change, of which `remaining` is still to do, would harm the pods
/// that have started since.
pub fn objection_to_finishing(
    intent: &Intent,
    remaining: &[Step],
    given: Situation<'_>,
) -> Result<Option<Error>> {
    let mut draft = Draft::new(given, intent.operation, intent.record.current.clone());
    draft.steps = remaining.to_vec();
    if draft.target.publishes() {
        draft.published = draft
            .target
            .configs()
            .map(|(path, config)| (path.clone(), config.network.clone()))
            .collect();
    }
    pods::objection(&draft)
}
