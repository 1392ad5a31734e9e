//! The trial: a real ADD and DEL of a config's plugins, in throwaway namespaces.
//!
//! It takes three processes of this binary. The caller starts one that enters the namespaces, which
//! a process with threads cannot. That starts their first process, which plays the runtime. Each
//! dies with its parent, and the kernel ends every plugin when the last does.
//!
//! Whether a sandbox can be fair to a config is decided beforehand, in `analysis/fairness.rs`, and
//! never from what a plugin says. Start with `run`, then `pod.rs`.

mod adapt;
mod pod;
mod sandbox;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use crate::error::Context;
use crate::model::any_path::AnyPath;
use crate::model::program::Make;
use crate::observe::binary;
use crate::snapshot::trial::{Job, Plugin};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use pod::Pod;
use sandbox::Sandbox;

use crate::cni::config::NetworkConfig;
use crate::error::{Error, Result};
use crate::model::verdict::Verdict;
use crate::sys::checkpoint;
use crate::sys::process::{self, Ending};

const LIMIT: Duration = Duration::from_secs(20);
/// For making the sandbox, beyond the pod's own limit.
const MARGIN: Duration = Duration::from_secs(15);
const THIS_BINARY: &str = "/proc/self/exe";
/// The first argument of the two inner processes. No operator gives these.
const OUTER: &str = "--trial-namespaces";
const INNER: &str = "--trial-pod";

/// `files` has each plugin's bytes. An error is the machine's, and says nothing about the config.
pub fn run(job: &Job, files: &BTreeMap<String, PathBuf>) -> Result<Verdict> {
    let mut job = Job {
        limit: checkpoint::period("trial", LIMIT),
        ..job.clone()
    };
    job.sysctls
        .retain(|name| Path::new("/proc/sys").join(name).is_file());
    for name in &job.needs {
        let file = &files[name];
        let is_dynamic = match binary::inspect(file).doing("read", file)? {
            Ok(Make::Static) => false,
            Ok(Make::Dynamic) => true,
            // A script may talk to a daemon or to the API server.
            _ => {
                let reason =
                    format!("{name} is not an ELF program, so it may need more than a sandbox has");
                return Ok(Verdict::not_tried(reason));
            }
        };
        job.plugins.insert(
            name.clone(),
            Plugin {
                file: AnyPath(file.clone()),
                is_dynamic,
            },
        );
    }
    let input = serde_json::to_vec(&job)
        .map_err(|cause| Error::of_process("describe the trial", &cause.into()))?;

    match process::run(
        Command::new(THIS_BINARY).arg(OUTER).env_clear(),
        &input,
        job.limit + MARGIN,
    ) {
        Ok(Ending::Exited { status, stdout, .. }) => {
            let ended_early = || Verdict::not_tried(format!("the sandbox ended early ({status})"));
            Ok(serde_json::from_slice(&stdout).unwrap_or_else(|_| ended_early()))
        }
        Ok(_) => Ok(Verdict::not_tried("the sandbox could not be made in time")),
        Err(cause) => match Error::of_machine("start the trial", &cause) {
            Some(error) => Err(error),
            None => Ok(Verdict::not_tried(format!(
                "cannot start {THIS_BINARY}: {cause}"
            ))),
        },
    }
}

/// Plays this process's part, if it is one of the two inner ones.
pub fn serve_if_asked() -> Option<ExitCode> {
    let argument = std::env::args_os().nth(1)?;
    let verdict = match argument.to_str()? {
        OUTER => start_in_namespaces().err().map(Verdict::not_tried),
        INNER => Some(play_runtime().unwrap_or_else(Verdict::not_tried)),
        _ => return None,
    };
    let is_told = verdict.is_none_or(|verdict| {
        writeln!(std::io::stdout(), "{}", serde_json::json!(verdict)).is_ok()
    });
    Some(if is_told {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn die_with_parent() -> sandbox::Made<()> {
    set_pdeathsig(Signal::SIGKILL)
        .map_err(|cause| format!("cannot tie the sandbox to this run: {cause}"))
}

fn start_in_namespaces() -> sandbox::Made<()> {
    sandbox::enter_namespaces()?;
    die_with_parent()?;
    match Command::new(THIS_BINARY).arg(INNER).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("the sandbox ended early ({status})")),
        Err(cause) => Err(format!("cannot start the sandbox: {cause}")),
    }
}

fn play_runtime() -> sandbox::Made<Verdict> {
    // Anywhere else, setting up the sandbox would cover the node's own directories.
    if std::process::id() != 1 {
        return Err("this is not a sandbox".into());
    }
    die_with_parent()?;
    let mut job: Job =
        serde_json::from_reader(std::io::stdin().lock()).map_err(|cause| cause.to_string())?;
    let config = NetworkConfig::load(job.config.as_bytes(), true)?;

    let sandbox = Sandbox::set_up(&job)?;
    let entries = adapt::chain(&config, &mut job, &sandbox)?;
    Ok(Pod::new(&job, &sandbox)
        .live(&config, &entries)
        .unwrap_or_else(|verdict| verdict))
}
