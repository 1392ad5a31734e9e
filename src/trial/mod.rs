//! The trial: the calls that the runtime would make to a config's plugins, in throwaway namespaces.
//!
//! It takes three processes of this binary. The caller starts one that enters the namespaces, which
//! a process with threads cannot. That starts their first process, which plays the runtime. Each
//! dies with its parent, and the kernel ends every plugin when the last does.
//!
//! Whether a sandbox can be fair to a config is decided beforehand, in `analysis/fairness.rs`, and
//! never from what a plugin says. Trouble of the machine is an error, and never an outcome. Start
//! with `run`, then `pod.rs`.

mod adapt;
mod connectivity;
mod host_port;
mod pod;
mod protocol;
mod sandbox;
mod spec;
mod verdicts;

pub use host_port::portmap_mark_chain;
pub use spec::{TrialCandidate, describe_trial};
pub use verdicts::{DeclaredTrial, Trial, Trials};

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::cni::NetworkConfig;
use crate::node::{self, ProgramKind};
use crate::sys::any_path::AnyPath;
use crate::sys::process::{self, ProcessEnd, ProcessLimits};
use crate::sys::{Context, Error, ErrorKind, Result, checkpoint};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use pod::TrialPod;
use protocol::{TrialError, TrialOutcome, TrialPass, TrialPlugin, TrialSpec};
use sandbox::{Made, Sandbox, doing};

const LIMIT: Duration = Duration::from_secs(20);
/// For making the sandbox, beyond the pod's own limit.
const MARGIN: Duration = Duration::from_secs(15);
const THIS_BINARY: &str = "/proc/self/exe";
/// The first argument of the two inner processes. No operator gives these.
const OUTER: &str = "--trial-namespaces";
const INNER: &str = "--trial-pod";

/// Trials run one at a time, since the pod's memory limit has room for no more.
static TURN: Mutex<()> = Mutex::new(());

/// `files` has each plugin's bytes. An error is the machine's, and says nothing about the config.
pub fn run(
    job: &TrialSpec,
    files: &BTreeMap<String, PathBuf>,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<TrialOutcome> {
    let mut job = job.clone();
    job.sysctls
        .retain(|name| Path::new("/proc/sys").join(name).is_file());
    for name in &job.needs {
        let file = &files[name];
        let is_dynamic = match node::read_program_header(file).doing("read", file)? {
            Ok(ProgramKind::Static) => false,
            Ok(ProgramKind::Dynamic) => true,
            // A script may talk to a daemon or to the API server.
            _ => {
                let reason =
                    format!("{name} is not an ELF program, so it may need more than a sandbox has");
                return Ok(TrialOutcome::CannotSimulate(reason));
            }
        };
        job.plugins.insert(
            name.clone(),
            TrialPlugin {
                file: AnyPath(file.clone()),
                is_dynamic,
            },
        );
    }

    let doubt = job.doubt.take();
    Ok(match (in_sandbox(job, is_cancelled)?, doubt) {
        (TrialOutcome::Passed(_), Some(doubt)) => TrialOutcome::CannotSimulate(doubt),
        (outcome, _) => outcome,
    })
}

/// Whether this process can make a sandbox at all.
pub fn is_possible() -> Result<bool> {
    Ok(matches!(
        in_sandbox(TrialSpec::default(), &|| false)?,
        TrialOutcome::Passed(_)
    ))
}

fn in_sandbox(mut job: TrialSpec, is_cancelled: &dyn Fn() -> bool) -> Result<TrialOutcome> {
    let trouble = |what: &str| {
        Error::new(
            ErrorKind::Io,
            format!("the trial could not be finished: {what}"),
        )
        .remedy("run again; if it stays, check the limits on memory and processes")
    };
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if is_cancelled() {
        return Err(trouble("newer settings have come"));
    }

    job.limit = checkpoint::period("trial", LIMIT);
    let limits = ProcessLimits {
        is_cancelled,
        ..ProcessLimits::of_time(job.limit + MARGIN)
    };
    let input = serde_json::to_vec(&job)
        .map_err(|cause| Error::of_process("describe the trial", &cause.into()))?;
    let ending = process::run_within(
        Command::new(THIS_BINARY).arg(OUTER).env_clear(),
        &input,
        &limits,
    );
    let told: Made<TrialPass> = match doing(&format!("start {THIS_BINARY}"), ending) {
        Ok(ProcessEnd::Exited { status, stdout, .. }) => {
            serde_json::from_slice(&stdout).unwrap_or_else(|_| Err(ended_early(status)))
        }
        Ok(_) => return Err(trouble("the sandbox did not end in time")),
        Err(stop) => Err(stop),
    };
    match told {
        Ok(pass) => Ok(TrialOutcome::Passed(pass)),
        Err(TrialError::With(outcome)) => Ok(outcome),
        Err(TrialError::Machine(what)) => Err(trouble(&what)),
    }
}

/// A filter of system calls ends the sandbox each time. Anything else may pass.
fn ended_early(status: ExitStatus) -> TrialError {
    let reason = format!("the sandbox ended early ({status})");
    if status.signal() == Some(Signal::SIGSYS as i32) {
        TrialError::cannot_try(reason)
    } else {
        TrialError::Machine(reason)
    }
}

/// Plays this process's part, if it is one of the two inner ones.
pub fn serve_if_asked() -> Option<ExitCode> {
    let argument = std::env::args_os().nth(1)?;
    let to_tell = match argument.to_str()? {
        OUTER => start_in_namespaces().err().map(Err),
        INNER => Some(play_runtime()),
        _ => return None,
    };
    let is_told =
        to_tell.is_none_or(|it| writeln!(std::io::stdout(), "{}", serde_json::json!(it)).is_ok());
    Some(if is_told {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn die_with_parent() -> Made<()> {
    doing(
        "tie the sandbox to this run",
        set_pdeathsig(Signal::SIGKILL),
    )
}

fn start_in_namespaces() -> Made<()> {
    sandbox::enter_namespaces()?;
    die_with_parent()?;
    let status = doing(
        "start the sandbox",
        Command::new(THIS_BINARY).arg(INNER).status(),
    )?;
    if status.success() {
        Ok(())
    } else {
        Err(ended_early(status))
    }
}

fn play_runtime() -> Made<TrialPass> {
    // Anywhere else, setting up the sandbox would cover the node's own directories.
    if std::process::id() != 1 {
        return Err(TrialError::cannot_try("this is not a sandbox".into()));
    }
    die_with_parent()?;
    let mut job: TrialSpec = doing(
        "read the trial",
        serde_json::from_reader(std::io::stdin().lock()),
    )?;
    let sandbox = Sandbox::set_up(&job)?;
    if job.config.is_empty() {
        return Ok(TrialPass::default());
    }

    let config = NetworkConfig::load(job.config.as_bytes(), true)
        .map_err(|fault| TrialError::cannot_try(fault.into()))?;
    let entries = adapt::chain(&config, &mut job, &sandbox)?;
    TrialPod::new(&job, &sandbox).live(&config, &entries)
}
