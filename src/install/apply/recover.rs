//! Step 2 of the commit protocol: deals with what an interrupted run left, offline. A dry run takes
//! the same decisions, and goes on as if it had acted on them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::finish::{self, HALF_DONE};
use super::run::{Run, RunOutcome};
use super::{preflight, stage};
use crate::install::plan::{self, Goal, PlanInput, UNFORESEEN};
use crate::node::{NodeChange, Observer, ProgramResults, StoredState};
use crate::settings::TrialMode;
use crate::state::{self, Entry, INTENT, Intent, LEDGER, Operation, RECORD, Record, Role, Step};
use crate::sys::{Error, ErrorKind, Result, WarningKind, durable, parent};
use crate::trial::Trials;

/// The state that the run's own goal starts from.
#[derive(Default)]
pub struct RecoveredState {
    pub record: Option<Record>,
    /// In a dry run: what recovery would have done.
    pub pretended: Option<NodeChange>,
    finished: Option<Intent>,
    /// An intent was damaged. It may have been carried out in part, so the originals that it saved
    /// count.
    has_lost_intent: bool,
}

impl RecoveredState {
    pub fn finished(&self) -> Option<Operation> {
        self.finished.as_ref().map(|intent| intent.operation)
    }

    pub fn description(&self) -> Option<&str> {
        self.finished.as_ref()?.description.as_deref()
    }

    /// As they are on the disk, which in a dry run is before recovery.
    pub fn books(&self, run: Run<'_>) -> Result<StoredState> {
        let stands = self.finished.is_some() || self.has_lost_intent;
        let backups = run
            .node
            .state
            .originals()
            .backups(self.record.as_ref(), stands)?;
        Ok(StoredState::new(self.record.clone(), backups))
    }
}

/// The caller holds the lock.
pub fn recover(run: Run<'_>, goal: &Goal, outcome: &mut RunOutcome) -> Result<RecoveredState> {
    let (start, intent) = read_state(run, goal, outcome)?;
    if !run.options.dry_run {
        sweep(run, start.record.as_ref(), intent.as_ref());
        // If the disk refuses, the next run does it.
        let _ = run.node.state.originals().finish_discarding();
    }
    let Some(intent) = intent else {
        if !run.options.dry_run {
            run.node.state.originals().disclaim()?;
        }
        return Ok(start);
    };

    let operation = intent.operation;
    let unfinished =
        format!("an interrupted {operation} is still unfinished, and the next run deals with it");
    settle(run, start, intent, outcome).map_err(|error| error.aftermath(unfinished))
}

/// Reads the record and the intent, and sets aside whatever is damaged.
fn read_state(
    run: Run<'_>,
    goal: &Goal,
    outcome: &mut RunOutcome,
) -> Result<(RecoveredState, Option<Intent>)> {
    let state = &run.node.state;
    let (record, intent) = (state.record(), state.intent());
    let is_damage = |error: &Error| error.kind == ErrorKind::StateDamaged;

    // Only the originals serve without a record. Otherwise a damaged one is left for `install`.
    if let (Err(error), Goal::Rollback | Goal::Uninstall) = (&record, goal)
        && is_damage(error)
        && !matches!(intent, Ok(Some(_)))
    {
        return Err(error
            .clone()
            .remedy("run `install` with the node's settings first, which rebuilds it"));
    }

    let has_lost_intent = intent.as_ref().is_err_and(is_damage);
    let record = set_aside_if_damaged(run, RECORD, record, outcome)?;
    let start = RecoveredState {
        record,
        has_lost_intent,
        ..RecoveredState::default()
    };

    let ledger = state.originals().check_ledger();
    let has_lost_ledger = ledger.as_ref().is_err_and(is_damage);
    let is_missing = set_aside_if_damaged(run, LEDGER, ledger, outcome)?.is_none();
    if is_missing && !run.options.dry_run {
        let rebuilt = state.originals().rebuild_ledger(&start.books(run)?.claims);
        // A full disk must not stop a repair over a ledger that was missing before.
        if has_lost_ledger {
            rebuilt?;
        }
    }

    if has_lost_intent && !run.options.dry_run {
        state.originals().confirm()?;
    }
    Ok((start, set_aside_if_damaged(run, INTENT, intent, outcome)?))
}

fn set_aside_if_damaged<T>(
    run: Run<'_>,
    file: &str,
    read: Result<Option<T>>,
    outcome: &mut RunOutcome,
) -> Result<Option<T>> {
    let damage = match read {
        Err(error) if error.kind == ErrorKind::StateDamaged => error,
        other => return other,
    };
    if !run.options.dry_run {
        run.node.state.set_aside(file)?;
        outcome
            .recovered
            .push(format!("set the damaged {file} aside"));
    }
    let aside = run.node.state.aside(file);
    outcome.warn(
        WarningKind::RecordDamaged,
        format!("{}; it is set aside as {}", damage.message, aside.display()),
    );
    Ok(None)
}

/// Removes what dead runs left, in the state dir and in each directory that they may have staged
/// in.
fn sweep(run: Run<'_>, record: Option<&Record>, intent: Option<&Intent>) {
    let mut dirs: BTreeSet<&Path> = intent
        .iter()
        .flat_map(|intent| &intent.steps)
        .map(|step| parent(&step.path))
        .collect();
    for generation in record.iter().flat_map(|record| record.generations()) {
        dirs.extend([generation.bin_dir.as_path(), &generation.conf_dir]);
    }
    if record.is_none() {
        dirs.extend(run.node.declared_dirs.iter().map(PathBuf::as_path));
    }

    run.node.state.sweep(&run.node.root);
    for dir in dirs {
        state::sweep_staging_dirs(&run.node.root.follow(dir));
    }
}

/// Finishes the intent or, if that cannot be done, undoes it.
fn settle(
    run: Run<'_>,
    mut start: RecoveredState,
    intent: Intent,
    outcome: &mut RunOutcome,
) -> Result<RecoveredState> {
    let (operation, is_real) = (intent.operation, !run.options.dry_run);
    outcome.record_changed = true;

    // Once its record is committed a change stands, and whatever differs from it is drift.
    let finished = if intent.is_committed_in(start.record.as_ref()) {
        Ok(Vec::new())
    } else {
        finish(run, &intent, &start, remaining_steps(run, &intent)?)
    };
    // An intent that may be committed already is concluded rather than undone. That is safe either
    // way, since only the originals that are seen in place are let go.
    let may_be_committed = state::may_be_committed(&intent, start.record.as_ref());

    let (steps, done) = match finished {
        Ok(steps) => (steps, format!("finished an interrupted {operation}")),
        Err(cause) if may_be_committed => {
            if is_real {
                finish::conclude(run, &intent, outcome)?;
            }
            report(
                run,
                outcome,
                format!("gave up an interrupted {operation}: {}", cause.public()),
            );
            return Ok(start);
        }
        Err(cause) => {
            let steps = undo(run, &intent, start.record.as_ref()).map_err(|second| {
                let detail = format!(
                    "while undoing an interrupted {operation}: {}",
                    second.message
                );
                cause.clone().detail(detail).aftermath(HALF_DONE)
            })?;
            outcome.steps.extend(steps.iter().cloned());
            report(
                run,
                outcome,
                format!(
                    "undid an interrupted {operation}, which cannot be finished: {}",
                    cause.public()
                ),
            );
            let record = start.record.clone();
            start.pretended = (!is_real).then(|| NodeChange {
                steps,
                record,
                ..NodeChange::default()
            });
            return Ok(start);
        }
    };

    outcome.steps.extend(steps.iter().cloned());
    report(run, outcome, done);
    if is_real {
        finish::conclude(run, &intent, outcome)
            .map_err(|error| error.aftermath("the next run tidies up"))?;
    }
    let pretended = (!is_real).then(|| NodeChange {
        steps,
        record: Some(intent.record.clone()),
        released: intent.released.clone(),
        forgets_listings: intent.restores(),
        ..NodeChange::default()
    });
    Ok(RecoveredState {
        record: Some(intent.record.clone()),
        pretended,
        finished: Some(intent),
        ..start
    })
}

fn report(run: Run<'_>, outcome: &mut RunOutcome, done: String) {
    outcome.warn(WarningKind::Recovered, &done);
    if !run.options.dry_run {
        outcome.recovered.push(done);
    }
}

fn remaining_steps(run: Run<'_>, intent: &Intent) -> Result<Vec<Step>> {
    let mut remaining = Vec::new();
    for step in &intent.steps {
        let found = run.node.entry(&step.path)?;
        let is_untouched = Entry::satisfies(found.as_ref(), step.before.as_ref());
        // What someone has put there since is saved before it is replaced, and is never removed.
        if !Entry::satisfies(found.as_ref(), step.after.as_ref())
            && (is_untouched || step.after.is_some())
        {
            let backup = if is_untouched {
                step.backup
            } else {
                Some(UNFORESEEN)
            };
            remaining.push(Step {
                before: found,
                backup,
                ..step.clone()
            });
        }
    }
    Ok(remaining)
}

/// Does the remaining steps and commits the record. Returns those steps.
fn finish(
    run: Run<'_>,
    intent: &Intent,
    start: &RecoveredState,
    remaining: Vec<Step>,
) -> Result<Vec<Step>> {
    check_pods(run, intent, start, &remaining)?;
    for step in &remaining {
        preflight::check_path(run, step)?;
        preflight::check_content(run, step)?;
    }
    if run.options.dry_run {
        return Ok(remaining);
    }

    // The killed run's renames may not be on the disk yet.
    let done = intent
        .steps
        .iter()
        .filter(|step| remaining.iter().all(|other| other.path != step.path));
    let dirs: BTreeSet<PathBuf> = done
        .map(|step| run.node.root.follow(parent(&step.path)))
        .collect();
    for dir in dirs {
        durable::sync(durable::nearest_existing(&dir))?;
    }
    for step in &remaining {
        stage::perform(run, step.clone())?;
    }
    run.node.state.commit(&intent.record)?;
    Ok(remaining)
}

/// Pods may have started since the change was planned.
fn check_pods(
    run: Run<'_>,
    intent: &Intent,
    start: &RecoveredState,
    remaining: &[Step],
) -> Result<()> {
    let may_harm = |step: &Step| step.role == Role::Config || step.removes_a_plugin();
    if intent.is_forced || run.options.force || !remaining.iter().any(may_harm) {
        return Ok(());
    }
    let backups = run
        .node
        .state
        .originals()
        .backups(start.record.as_ref(), true)?;
    let books = StoredState::new(start.record.clone(), backups);
    let mut observer = Observer::new(run.node, books, ProgramResults::default());
    observer.expect(&intent.record.current);
    let objection = observer.run_until_read(|snapshot| {
        let given = PlanInput {
            refuses_regressions: false,
            snapshot,
            trials: &Trials::default(),
            held: &BTreeSet::new(),
            force: false,
            trial: TrialMode::Off,
        };
        plan::objection_to_finishing(intent, remaining, given)
    });
    objection?.map_or(Ok(()), Err)
}

/// Reverses the steps that were done, and returns the reversed steps.
fn undo(run: Run<'_>, intent: &Intent, old: Option<&Record>) -> Result<Vec<Step>> {
    let mut reversed = Vec::new();
    for step in intent.steps.iter().rev() {
        if !Entry::satisfies(run.node.entry(&step.path)?.as_ref(), step.after.as_ref()) {
            continue;
        }
        let back = step.reversed();
        match preflight::check_content(run, &back) {
            // Our own plugin has no copy left: it was a leftover, or a repair fetches it again.
            Err(error) if error.kind == ErrorKind::StateDamaged && step.role == Role::Plugin => {
                continue;
            }
            checked => checked.and_then(|()| preflight::check_path(run, &back))?,
        }
        reversed.push(back);
    }

    if !run.options.dry_run {
        finish::revoke(run, old)?;
        for step in &reversed {
            stage::perform(run, step.clone())?;
        }
        finish::abandon(run, old)?;
    }
    Ok(reversed)
}
