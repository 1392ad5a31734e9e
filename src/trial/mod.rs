//! The trial, which runs a config's plugins on a throwaway pod, to learn whether real pods would
//! get a working network. It runs before any change to a config or its plugins, and `doctor` uses
//! it on the live config.
//!
//! A *hand-over* is the trial for the pods that are running: the pod is added with the old files
//! and deleted with the new ones.
//!
//! # How a trial goes
//!
//! 1. `spec.rs` turns the config and a snapshot of the node into a `TrialSpec`, which is all that
//!    the sandbox will know of the node. It leaves out each entry that no sandbox can simulate.
//!    `host_port.rs` adds what portmap needs.
//! 2. The caller looks the resulting `Trial` up in `Trials`, which notes the request.
//!    `Trials::run`, in `verdicts.rs`, later runs each requested trial through `run` below.
//! 3. `sandbox.rs` makes new mount, network and PID namespaces. One network namespace stands in for
//!    the node, and a second is the pod's.
//! 4. `adapt.rs` fits the chain to what the sandbox offers, for example if it has no iptables.
//! 5. `pod.rs` calls the plugins as the runtime would: ADD, perhaps CHECK, and DEL. Before DEL,
//!    `connectivity.rs` examines the pod's addresses, routes and gateway. After a hand-over,
//!    `remains.rs` looks for what DEL has left behind.
//! 6. `verdicts.rs` turns the outcome into a `Verdict`: passed, failed or not tried. It also tries
//!    the present files, to find what the change is to blame for. `stored.rs` keeps the verdict.
//!
//! # Processes
//!
//! A trial takes three processes of this binary. The caller starts an outer process to enter the
//! namespaces, which a process with threads cannot do. The outer process starts the inner one,
//! which is PID 1 in the sandbox and plays the runtime. The spec and the result travel as JSON on
//! stdin and stdout, with the types in `protocol.rs`. Each process dies with its parent, and the
//! kernel ends every plugin when the inner process ends.
//!
//! # Rules
//!
//! - Nothing in the sandbox can write to the node, or reach its sockets or its network.
//! - Whether a sandbox can simulate a config is never decided from what a plugin says. So a broken
//!   config cannot get through as "not tried".
//! - Trouble of the machine, such as a lack of memory, is an error and never an outcome, because it
//!   says nothing about the config.
//! - Verdicts are stored. A process that cannot make a sandbox, such as the sidecar, reuses them.
//!
//! Start with `run` below, then read `pod.rs`.

mod adapt;
mod connectivity;
mod host_port;
mod pod;
mod protocol;
mod remains;
mod sandbox;
mod spec;
mod stored;
mod verdicts;

pub use host_port::portmap_mark_chain;
pub use spec::{TrialCandidate, describe_trial};
pub use stored::StoredAs;
pub use verdicts::{Trial, TrialFiles, TrialQuestion, Trials};

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use crate::cni::NetworkConfig;
use crate::node::{self, ProgramKind};
use crate::sys::any_path::AnyPath;
use crate::sys::process::{self, ProcessEnd, ProcessLimits};
use crate::sys::{Context, Error, ErrorKind, Result, checkpoint};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use pod::TrialPod;
use protocol::{PodLife, TrialError, TrialOutcome, TrialPass, TrialPlugin, TrialSpec};
use sandbox::{Sandbox, SandboxResult, Side, sandbox_step};

/// The time that all plugin calls of one trial may take together.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// The time allowed for making the sandbox, on top of `TIME_LIMIT`.
const SETUP_TIME: Duration = Duration::from_secs(15);
const THIS_BINARY: &str = "/proc/self/exe";
/// The first arguments that select the outer and the inner process. No operator gives these.
const OUTER: &str = "--trial-namespaces";
const INNER: &str = "--trial-pod";

/// Returns `spec` with its plugins, where `files` has the path of each by name. An entry that calls
/// a script is left out. The inner error says why nothing is left to simulate.
fn with_plugins(
    spec: &TrialSpec,
    files: &BTreeMap<String, PathBuf>,
) -> Result<std::result::Result<TrialSpec, String>> {
    let mut spec = spec.clone();
    spec.sysctls
        .retain(|name| Path::new("/proc/sys").join(name).is_file());
    for name in spec.needs.clone() {
        let file = &files[&name];
        let is_dynamic = match node::read_program_header(file).doing("read", file)? {
            Ok(ProgramKind::Static) => false,
            Ok(ProgramKind::Dynamic) => true,
            // A script may talk to a daemon or to the API server.
            _ => match spec::leave_out_callers(&mut spec, &name) {
                Ok(()) => continue,
                Err(reason) => return Ok(Err(reason)),
            },
        };
        let file = AnyPath(file.clone());
        spec.plugins.insert(name, TrialPlugin { file, is_dynamic });
    }
    Ok(Ok(spec))
}

/// Runs the trial that `spec` describes. An error is trouble of the machine, and says nothing about
/// the config. A pass gives `CannotSimulate` if the spec has a `doubt`.
fn run(mut spec: TrialSpec, is_cancelled: &dyn Fn() -> bool) -> Result<TrialOutcome> {
    let doubt = spec.doubt.take();
    Ok(match (run_in_sandbox(spec, is_cancelled)?, doubt) {
        (TrialOutcome::Passed(_), Some(doubt)) => TrialOutcome::CannotSimulate(doubt),
        (outcome, _) => outcome,
    })
}

/// Returns true if this process can make a sandbox at all, which it finds out by an empty trial.
fn can_make_sandbox() -> Result<bool> {
    Ok(matches!(
        run_in_sandbox(TrialSpec::default(), &|| false)?,
        TrialOutcome::Passed(_)
    ))
}

/// Starts the outer process, sends it `spec`, and waits for the outcome. Fails if the trial is
/// cancelled, does not end in time, or meets other trouble of the machine.
fn run_in_sandbox(mut spec: TrialSpec, is_cancelled: &dyn Fn() -> bool) -> Result<TrialOutcome> {
    let machine_error = |what: &str| {
        Error::new(
            ErrorKind::Io,
            format!("the trial could not be finished: {what}"),
        )
        .remedy("run again; if it stays, check the limits on memory and processes")
    };
    if is_cancelled() {
        return Err(machine_error("newer settings have come"));
    }

    spec.limit = checkpoint::period("trial", TIME_LIMIT);
    let limits = ProcessLimits {
        is_cancelled,
        ..ProcessLimits::with_timeout(spec.limit + SETUP_TIME)
    };
    let input = serde_json::to_vec(&spec)
        .map_err(|cause| Error::from_system_call("describe the trial", &cause.into()))?;
    let end = process::run_within(
        Command::new(THIS_BINARY).arg(OUTER).env_clear(),
        &input,
        &limits,
    );
    let report: SandboxResult<TrialPass> = match sandbox_step(&format!("start {THIS_BINARY}"), end)
    {
        Ok(ProcessEnd::Exited { status, stdout, .. }) => {
            serde_json::from_slice(&stdout).unwrap_or_else(|_| Err(ended_early(status)))
        }
        Ok(_) => return Err(machine_error("the sandbox did not end in time")),
        Err(error) => Err(error),
    };
    match report {
        Ok(pass) => Ok(TrialOutcome::Passed(Box::new(pass))),
        Err(TrialError::With(outcome)) => Ok(outcome),
        Err(TrialError::Machine(what)) => Err(machine_error(&what)),
        Err(TrialError::FirewallUnusable) => {
            spec.tests_firewall_first = true;
            run_in_sandbox(spec, is_cancelled)
        }
    }
}

/// Returns the error for a sandbox process that ended with `status` and without a report.
///
/// SIGSYS comes from a seccomp filter, which would end the sandbox every time, so this process
/// cannot run trials. Any other ending may be temporary, and counts as trouble of the machine.
fn ended_early(status: ExitStatus) -> TrialError {
    let reason = format!("the sandbox ended early ({status})");
    if status.signal() == Some(Signal::SIGSYS as i32) {
        TrialError::cannot_try(reason)
    } else {
        TrialError::Machine(reason)
    }
}

/// Acts as a trial's outer or inner process, if the first argument asks for that, and returns the
/// exit code. Returns `None` for an ordinary command line.
pub fn serve_if_asked() -> Option<ExitCode> {
    let argument = std::env::args_os().nth(1)?;
    let report = match argument.to_str()? {
        OUTER => start_in_namespaces().err().map(Err),
        INNER => Some(play_runtime()),
        _ => return None,
    };
    let is_reported = report
        .is_none_or(|report| writeln!(std::io::stdout(), "{}", serde_json::json!(report)).is_ok());
    Some(if is_reported {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Asks the kernel to kill this process when its parent ends, so that no sandbox outlives its run.
fn die_with_parent() -> SandboxResult<()> {
    sandbox_step(
        "tie the sandbox to this run",
        set_pdeathsig(Signal::SIGKILL),
    )
}

/// Does the work of the outer process: enters new namespaces, starts the inner process in them, and
/// waits for it. The inner process inherits stdin and stdout, and prints the report itself.
fn start_in_namespaces() -> SandboxResult<()> {
    sandbox::enter_namespaces()?;
    die_with_parent()?;
    let status = sandbox_step(
        "start the sandbox",
        Command::new(THIS_BINARY).arg(INNER).status(),
    )?;
    if status.success() {
        Ok(())
    } else {
        Err(ended_early(status))
    }
}

/// Does the work of the inner process: reads the spec from stdin, sets up the sandbox, and calls
/// the plugins. A spec without a config only tests that the sandbox can be set up.
fn play_runtime() -> SandboxResult<TrialPass> {
    // Outside new namespaces, setting up the sandbox would cover the node's own directories.
    if std::process::id() != 1 {
        return Err(TrialError::cannot_try("this is not a sandbox".into()));
    }
    die_with_parent()?;
    let mut spec: TrialSpec = sandbox_step(
        "read the trial",
        serde_json::from_reader(std::io::stdin().lock()),
    )?;
    let sandbox = Sandbox::set_up(&spec)?;
    if spec.config.is_empty() {
        return Ok(TrialPass::default());
    }

    match run_pod(&mut spec, &sandbox) {
        Err(TrialError::With(TrialOutcome::Failed(_))) if adapt::is_firewall_unusable(&spec) => {
            Err(TrialError::FirewallUnusable)
        }
        result => result,
    }
}

/// Takes the pod through the life that `spec` gives it, and returns what its network offered.
fn run_pod(spec: &mut TrialSpec, sandbox: &Sandbox) -> SandboxResult<TrialPass> {
    let load = |spec: &TrialSpec| {
        NetworkConfig::load(spec.config.as_bytes(), true)
            .map_err(|fault| TrialError::cannot_try(fault.into()))
    };
    let config = load(spec)?;
    let entries = adapt::adapt_chain(&config, spec, sandbox, Side::Adding)?;
    let pod = TrialPod::new(spec, sandbox);
    let (result, mut pass) = pod.add(&config, &entries)?;
    adapt::hide_needless_ip6tables(spec, &pass.addresses);

    match &spec.life {
        PodLife::AddOnly => {}
        PodLife::AddAndDelete => pod.delete(&config, &entries, Some(&result))?,
        PodLife::HandedOverTo(new) => {
            let mut new = TrialSpec {
                tests_firewall_first: spec.tests_firewall_first,
                ..(**new).clone()
            };
            let new_config = load(&new)?;
            let new_entries = adapt::adapt_chain(&new_config, &mut new, sandbox, Side::Deleting)?;
            // libcni finds the result of ADD by the network's name.
            let cached = (new_config.name() == config.name()).then_some(&result);
            pass.teardown = match pod.delete(&new_config, &new_entries, cached) {
                Ok(()) => Ok(remains::find(spec, &config, &entries, &pass.addresses)),
                Err(TrialError::With(TrialOutcome::Failed(reason))) => Err(reason),
                Err(error) => return Err(error),
            };
        }
    }
    Ok(pass)
}
