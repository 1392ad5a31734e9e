//! Asks the running runtime whether it has taken a change, before the change is committed.
//!
//! If the runtime was ready and then is not, the change fails, and its caller undoes it. Such a
//! change is noted. It is tried again only when an operator asks for that and the runtime can be
//! asked, so that neither the watcher's retries nor the next boot bring it in.

use std::thread;
use std::time::{Duration, Instant};

use super::run::Run;
use crate::node::{Analysis, Observer, ProgramResults, Readiness, RuntimeSummary, StoredState};
use crate::state::{FirstOriginals, Generation, Intent, Operation, Record, Role};
use crate::sys::{Digest, Error, ErrorKind, Result, Warning, WarningKind};

/// How long the runtime may stay unready. It reloads at each rename, so it may briefly have seen
/// only a part of the change.
const UNREADY_LIMIT: Duration = Duration::from_millis(500);
/// How long the runtime may take to load new configs. It usually takes a few milliseconds.
const RELOAD_LIMIT: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What the runtime says at one moment.
struct RuntimeState {
    readiness: Readiness,
    summary: RuntimeSummary,
    has_configs: bool,
}

/// How a change that may be committed has fared with the runtime.
pub enum Confirmation {
    NotNeeded,
    Confirmed(RuntimeSummary),
    Doubtful(Warning),
}

/// Returns true if the runtime must confirm the change that leads to `record`, as it must if it is
/// ready now. Fails if the runtime has rejected that change before, and it is not to be tried
/// again.
pub fn refuse_or_require_confirmation(
    run: Run<'_>,
    operation: Operation,
    record: &Record,
) -> Result<bool> {
    // These are meant to take the network away.
    if matches!(operation, Operation::Uninstall | Operation::Restore) {
        return Ok(false);
    }
    let readiness = ask(run, record)?.readiness;
    let undone = run.node.state.undone_changes()?;
    if run.options.force || !undone.contains(&digest_of(&record.current)) {
        return Ok(matches!(readiness, Readiness::Ready | Readiness::OutOfDate));
    }
    if run.options.retries_undone_change && readiness != Readiness::Unknown {
        return Ok(true);
    }
    let message = "this change has been undone before, because the runtime was not ready with it; the runtime's log has its reason";
    Err(Error::new(ErrorKind::RuntimeNotReady, message)
        .aftermath("nothing was changed")
        .remedy("correct it, or try it again while the runtime runs, with `install` on the node or a SIGHUP to the service"))
}

/// Waits for the runtime's word on a change whose files are in place. Fails if the runtime is not
/// ready with it, unless the change is forced.
pub fn confirm(run: Run<'_>, intent: &Intent) -> Result<Confirmation> {
    let change = digest_of(&intent.record.current);
    let state = &run.node.state;
    if !intent.needs_ready_runtime {
        state.forget_undone_change(change)?;
        return Ok(Confirmation::NotNeeded);
    }
    let has_new_configs = intent.steps.iter().any(|step| step.role == Role::Config);
    let runtime = wait_until_settled(run, &intent.record, has_new_configs)?;
    let name = runtime.summary.name.as_deref().unwrap_or("the runtime");
    let doubt = |kind, message| Confirmation::Doubtful(Warning::new(kind, message));
    let confirmation = match &runtime.readiness {
        // The change has withdrawn the last config, as the rollback of a first install does.
        Readiness::NotReady(_) if !runtime.has_configs => Confirmation::NotNeeded,
        Readiness::NotReady(words) => {
            let message = format!("{name} is not ready with this change");
            let error = Error::new(ErrorKind::RuntimeNotReady, message).quoting(words);
            if !intent.is_forced && !run.options.force {
                // The undo matters more than the note.
                let _ = state.note_undone_change(change);
                return Err(error
                    .remedy("correct what the runtime names")
                    .bypass("pass --force to keep the change all the same"));
            }
            doubt(WarningKind::Forced, error.message)
        }
        Readiness::Ready => Confirmation::Confirmed(runtime.summary.clone()),
        Readiness::OutOfDate => doubt(
            WarningKind::RuntimeNotWatching,
            format!("{name} has not loaded the configs as they are now; restart it"),
        ),
        Readiness::Unknown => doubt(
            WarningKind::RuntimeUnknown,
            format!("{name} has stopped answering, so it has not confirmed the change"),
        ),
    };
    state.forget_undone_change(change)?;
    Ok(confirmation)
}

/// Adds to the `error` of a change that has been undone whether the runtime is ready again.
pub fn add_state_after_undo(run: Run<'_>, record: &Record, error: Error) -> Error {
    match wait_until_settled(run, record, true).map(|runtime| runtime.readiness) {
        Ok(Readiness::Ready | Readiness::OutOfDate) => error.detail("it is ready again"),
        Ok(Readiness::NotReady(_)) => error
            .detail("it is still not ready without the change")
            .remedy("run `cni-installer doctor`"),
        _ => error,
    }
}

/// Asks the runtime until it is ready, or has had its time, and returns its last word. With
/// `must_reload` it must also have loaded the configs as they are now.
fn wait_until_settled(run: Run<'_>, record: &Record, must_reload: bool) -> Result<RuntimeState> {
    let start = Instant::now();
    let mut unready_since = None;
    let mut pause = Duration::from_millis(2);
    loop {
        let runtime = ask(run, record)?;
        let is_settled = match runtime.readiness {
            Readiness::Unknown | Readiness::Ready => true,
            Readiness::OutOfDate => !must_reload || start.elapsed() > RELOAD_LIMIT,
            Readiness::NotReady(_) => {
                let since = unready_since.get_or_insert_with(Instant::now);
                !runtime.has_configs || since.elapsed() > UNREADY_LIMIT
            }
        };
        if is_settled {
            return Ok(runtime);
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Asks the runtime anew, and compares its answer with the conf dir as it is now.
fn ask(run: Run<'_>, record: &Record) -> Result<RuntimeState> {
    run.node.sockets.forget_answers();
    // The runtime's words may quote the configs of either generation, and the values of both must
    // be hidden. So the node is read with the record from before the change, and compared with the
    // new generation.
    let mut before = record.clone();
    before.current = before.previous.take().unwrap_or_default();
    let stored = StoredState::new(Some(before), FirstOriginals::default());
    let mut observer = Observer::new(run.node, stored, ProgramResults::default());
    observer.treat_as_ours(&record.current);
    observer.run_until_read(|snapshot| {
        let installed = &snapshot.reads.runtimes.get(&())?.installations;
        // With no answer, the pods need not be read to find out which runtime made them.
        if installed.iter().all(|runtime| runtime.reply().is_none()) {
            return Ok(RuntimeState {
                readiness: Readiness::Unknown,
                summary: RuntimeSummary::default(),
                has_configs: true,
            });
        }
        let analysis = Analysis::against(snapshot, &record.current);
        Ok(RuntimeState {
            readiness: analysis.readiness()?,
            summary: analysis.runtime_summary()?,
            has_configs: !analysis.loaded_configs()?.files.is_empty(),
        })
    })
}

/// Returns a digest that is equal for two generations which put the same files on the node.
fn digest_of(generation: &Generation) -> Digest {
    let files = generation.files.iter();
    let digests = Vec::from_iter(files.map(|(path, file)| (path, file.sha256.to_string())));
    let is_published = generation.has_published_configs();
    Digest::of(format!("{digests:?} {is_published}").as_bytes())
}
