//! Deals with what an interrupted run has left, without the network. This is step 2 of the commit
//! protocol in `mod.rs`.
//!
//! A dry run takes the same decisions, and goes on as if it had acted on them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::finish::{self, HALF_DONE};
use super::run::{Run, RunOutcome};
use super::{confirm, preflight, stage};
use crate::install::plan::{self, Goal, PlanInput};
use crate::node::{NodeChange, Observer, ProgramResults, StoredState};
use crate::settings::TrialMode;
use crate::state::{
    self, BackupKind, Entry, INTENT, Intent, LEDGER, Operation, RECORD, Record, Role, Step,
};
use crate::sys::{Error, ErrorKind, Result, WarningKind, durable, parent};
use crate::trial::Trials;

/// The state after recovery, from which the run's own goal starts.
#[derive(Default)]
pub struct RecoveredState {
    pub record: Option<Record>,
    /// In a dry run, what recovery would have done to the node.
    pub pretended: Option<NodeChange>,
    /// The intent of the interrupted change, if recovery finished that change.
    finished: Option<Intent>,
    /// True if the intent was damaged. Its change may have been carried out in part, so the backups
    /// that it made count.
    has_lost_intent: bool,
}

impl RecoveredState {
    /// Returns the operation of the interrupted change, if recovery finished one.
    pub fn finished_operation(&self) -> Option<Operation> {
        self.finished.as_ref().map(|intent| intent.operation)
    }

    /// Returns how the intent described the interrupted change, if recovery finished one.
    pub fn finished_description(&self) -> Option<&str> {
        self.finished.as_ref()?.description.as_deref()
    }

    /// Returns the record together with the backups as they are on disk. In a dry run, those are
    /// the backups from before recovery.
    pub fn stored_state(&self, run: Run<'_>) -> Result<StoredState> {
        let change_stands = self.finished.is_some() || self.has_lost_intent;
        let firsts = run
            .node
            .state
            .originals()
            .firsts(self.record.as_ref(), change_stands)?;
        Ok(StoredState::new(self.record.clone(), firsts))
    }
}

/// Sets damaged state files aside, removes the temporary files of dead runs, and finishes or undoes
/// an interrupted change. The caller holds the lock.
pub fn recover(run: Run<'_>, goal: &Goal, outcome: &mut RunOutcome) -> Result<RecoveredState> {
    let (recovered_state, intent) = read_state(run, goal, outcome)?;
    if !run.options.dry_run {
        sweep(run, recovered_state.record.as_ref(), intent.as_ref());
        // If the disk refuses, the next run does it.
        let _ = run.node.state.originals().finish_discarding();
    }
    let Some(intent) = intent else {
        if !run.options.dry_run {
            run.node.state.originals().disclaim()?;
        }
        return Ok(recovered_state);
    };

    let operation = intent.operation;
    let unfinished =
        format!("an interrupted {operation} is still unfinished, and the next run deals with it");
    finish_or_undo(run, recovered_state, intent, outcome)
        .map_err(|error| error.aftermath(unfinished))
}

/// Reads the record and the intent, and sets aside the state files that are damaged. It also
/// rebuilds the ledger of backups if that is missing or damaged.
fn read_state(
    run: Run<'_>,
    goal: &Goal,
    outcome: &mut RunOutcome,
) -> Result<(RecoveredState, Option<Intent>)> {
    let state = &run.node.state;
    let (record, intent) = (state.record(), state.intent());
    let is_damage = |error: &Error| error.kind == ErrorKind::StateDamaged;

    // A rollback and a plain uninstall need the record, unless an intent supplies one. They fail,
    // and leave the damaged record for `install` to rebuild. A restore needs only the backups.
    let needs_record =
        matches!(goal, Goal::Rollback | Goal::Uninstall) && !matches!(intent, Ok(Some(_)));
    if let Err(error) = &record
        && is_damage(error)
        && needs_record
    {
        return Err(error
            .clone()
            .remedy("run `install` with the node's settings first, which rebuilds it"));
    }

    let has_lost_intent = intent.as_ref().is_err_and(is_damage);
    let record = set_aside_if_damaged(run, RECORD, record, outcome)?;
    let recovered_state = RecoveredState {
        record,
        has_lost_intent,
        ..RecoveredState::default()
    };

    let ledger = state.originals().check_ledger();
    let has_lost_ledger = ledger.as_ref().is_err_and(is_damage);
    let is_missing = set_aside_if_damaged(run, LEDGER, ledger, outcome)?.is_none();
    if is_missing && !run.options.dry_run {
        let rebuilt = state
            .originals()
            .rebuild_ledger(&recovered_state.stored_state(run)?.claims.firsts);
        // A failed rebuild is an error only if we have just set the ledger aside. If it was missing
        // before, a full disk must not stop a repair.
        if has_lost_ledger {
            rebuilt?;
        }
    }

    if has_lost_intent && !run.options.dry_run {
        state.originals().confirm()?;
    }
    Ok((
        recovered_state,
        set_aside_if_damaged(run, INTENT, intent, outcome)?,
    ))
}

/// Passes on the result of reading the state file `file`, unless the file is damaged. In that case
/// it moves the file aside, warns, and returns `None`. A dry run only warns.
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
    let aside = run.node.state.set_aside_path(file);
    outcome.warn(
        WarningKind::RecordDamaged,
        format!("{}; it is set aside as {}", damage.message, aside.display()),
    );
    Ok(None)
}

/// Removes the temporary files of dead runs, from the state dir and from each directory in which
/// they may have staged files.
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

/// Finishes the interrupted change that `intent` describes or, if that cannot be done, undoes it.
fn finish_or_undo(
    run: Run<'_>,
    mut recovered_state: RecoveredState,
    intent: Intent,
    outcome: &mut RunOutcome,
) -> Result<RecoveredState> {
    let (operation, is_real) = (intent.operation, !run.options.dry_run);
    outcome.record_changed = true;

    // A change whose record is committed has no steps left. Whatever differs from it is drift.
    let finished = if intent.is_committed_in(recovered_state.record.as_ref()) {
        Ok(Vec::new())
    } else {
        finish_steps(
            run,
            &intent,
            &recovered_state,
            remaining_steps(run, &intent)?,
        )
    };
    // If the change cannot be finished but may be committed already, it is concluded rather than
    // undone. That is safe either way, since a backup is dropped only if its file is seen in place.
    let may_be_committed = state::may_be_committed(&intent, recovered_state.record.as_ref());

    let (steps, done) = match finished {
        Ok(steps) => (steps, format!("finished an interrupted {operation}")),
        Err(cause) if may_be_committed => {
            if is_real {
                finish::conclude(run, &intent, outcome)?;
            }
            report_recovery(
                run,
                outcome,
                format!("gave up an interrupted {operation}: {}", cause.public()),
            );
            return Ok(recovered_state);
        }
        Err(cause) => {
            let steps =
                undo(run, &intent, recovered_state.record.as_ref()).map_err(|undo_error| {
                    let detail = format!(
                        "while undoing an interrupted {operation}: {}",
                        undo_error.message
                    );
                    cause.clone().detail(detail).aftermath(HALF_DONE)
                })?;
            outcome.steps.extend(steps.iter().cloned());
            report_recovery(
                run,
                outcome,
                format!(
                    "undid an interrupted {operation}, which cannot be finished: {}",
                    cause.public()
                ),
            );
            let record = recovered_state.record.clone();
            recovered_state.pretended = (!is_real).then(|| NodeChange {
                steps,
                record,
                ..NodeChange::default()
            });
            return Ok(recovered_state);
        }
    };

    outcome.steps.extend(steps.iter().cloned());
    report_recovery(run, outcome, done);
    if is_real {
        finish::conclude(run, &intent, outcome)
            .map_err(|error| error.aftermath("the next run tidies up"))?;
    }
    let pretended = (!is_real).then(|| NodeChange {
        steps,
        record: Some(intent.record.clone()),
        released: intent.released.clone(),
        operation: Some(intent.operation),
        ..NodeChange::default()
    });
    Ok(RecoveredState {
        record: Some(intent.record.clone()),
        pretended,
        finished: Some(intent),
        ..recovered_state
    })
}

/// Adds a warning that says what recovery has `done`. A real run also keeps it for the history.
fn report_recovery(run: Run<'_>, outcome: &mut RunOutcome, done: String) {
    outcome.warn(WarningKind::Recovered, &done);
    if !run.options.dry_run {
        outcome.recovered.push(done);
    }
}

/// Returns the steps of `intent` that are not done yet, each updated to what its path holds now.
fn remaining_steps(run: Run<'_>, intent: &Intent) -> Result<Vec<Step>> {
    let mut remaining = Vec::new();
    for step in &intent.steps {
        let found = run.node.entry(&step.path)?;
        let is_untouched = Entry::satisfies(found.as_ref(), step.before.as_ref());
        // A file that someone has put there since is backed up before it is replaced, and is never
        // simply removed.
        let would_remove_new_file = !is_untouched && step.after.is_none();
        let is_done = Entry::satisfies(found.as_ref(), step.after.as_ref());
        if !is_done && !would_remove_new_file {
            let backup = if is_untouched {
                step.backup
            } else {
                Some(BackupKind::Later)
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

/// Checks and performs the `remaining` steps of an interrupted change, commits its record, and
/// returns those steps. A dry run only checks them.
fn finish_steps(
    run: Run<'_>,
    intent: &Intent,
    recovered_state: &RecoveredState,
    remaining: Vec<Step>,
) -> Result<Vec<Step>> {
    check_pods(run, intent, recovered_state, &remaining)?;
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
    confirm::confirm(run, intent)?;
    run.node.state.write_record(&intent.record)?;
    Ok(remaining)
}

/// Fails if the `remaining` steps would harm running pods, which may have started since the change
/// was planned. `--force`, on the interrupted run or on this one, skips the check.
fn check_pods(
    run: Run<'_>,
    intent: &Intent,
    recovered_state: &RecoveredState,
    remaining: &[Step],
) -> Result<()> {
    let may_harm = |step: &Step| step.role == Role::Config || step.removes_a_plugin();
    let is_forced = intent.is_forced || run.options.force;
    if is_forced || !remaining.iter().any(may_harm) {
        return Ok(());
    }
    let firsts = run
        .node
        .state
        .originals()
        .firsts(recovered_state.record.as_ref(), true)?;
    let stored_state = StoredState::new(recovered_state.record.clone(), firsts);
    let mut observer = Observer::new(run.node, stored_state, ProgramResults::default());
    observer.treat_as_ours(&intent.record.current);
    let objection = observer.run_until_read(|snapshot| {
        let input = PlanInput {
            refuses_regressions: run.options.refuses_regressions,
            snapshot,
            trials: &Trials::default(),
            held_paths: &BTreeSet::new(),
            force: false,
            trial: TrialMode::Off,
        };
        plan::objection_to_finishing(intent, remaining, input)
    });
    objection?.map_or(Ok(()), Err)
}

/// Reverses the steps of `intent` that were done, last first, and puts the old record back. Returns
/// the reversing steps, which a dry run only checks.
fn undo(run: Run<'_>, intent: &Intent, old: Option<&Record>) -> Result<Vec<Step>> {
    let mut reversed = Vec::new();
    for step in intent.steps.iter().rev() {
        if !Entry::satisfies(run.node.entry(&step.path)?.as_ref(), step.after.as_ref()) {
            continue;
        }
        let reverse_step = step.reversed();
        match preflight::check_content(run, &reverse_step) {
            // Skip a plugin of ours of which no copy is left. Either it was a leftover, or a repair
            // will fetch it again.
            Err(error) if error.kind == ErrorKind::StateDamaged && step.role == Role::Plugin => {
                continue;
            }
            checked => checked.and_then(|()| preflight::check_path(run, &reverse_step))?,
        }
        reversed.push(reverse_step);
    }

    if !run.options.dry_run {
        finish::restore_old_record(run, old)?;
        for step in &reversed {
            stage::perform(run, step.clone())?;
        }
        finish::abandon(run, old)?;
    }
    Ok(reversed)
}
