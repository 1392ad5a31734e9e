//! Runs the node's own firewall tools. Our image has none, and another release may misread rules.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chdir, chroot};

use crate::cni::SEARCH_PATH;
use crate::sys::process::{self, ProcessEnd, ProcessLimits};
use crate::sys::text::excerpt;
use crate::sys::{Root, parallel};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes that a tool may print.
const MAX_LISTING: usize = 4 << 20;

/// Why a firewall tool gave no output to use. The text completes the sentence "the tool ...".
#[derive(Debug, PartialEq, strum::Display)]
pub enum ToolError {
    #[strum(to_string = "is not on the node")]
    Missing,
    #[strum(to_string = "prints too much")]
    TooLong,
    #[strum(to_string = "says: {0}")]
    Refused(String),
    /// iptables does not have the chain that it was asked to list.
    #[strum(to_string = "says: {0}")]
    NoSuchChain(String),
    #[strum(to_string = "cannot be run here: {0}")]
    CannotRun(String),
}

impl ToolError {
    /// Classifies a tool's complaint by its words, since one exit status covers many causes.
    fn from_stderr(stderr: &[u8]) -> Self {
        let words = excerpt(String::from_utf8_lossy(stderr).trim());
        // Some releases of the nft back end call a chain that is absent "incompatible".
        if words.contains("No chain") || words.contains("incompatible") {
            Self::NoSuchChain(words)
        } else {
            Self::Refused(words)
        }
    }
}

/// Runs `work` on a thread whose root directory is the node's, so that it starts the node's own
/// tools. The rest of the process keeps its root.
pub fn with_node_root<T: Send>(root: &Root, work: impl FnOnce() -> T + Send) -> Result<T, String> {
    if root.is_host() {
        return Ok(work());
    }
    let enter_and_work = || {
        unshare(CloneFlags::CLONE_FS)
            .and_then(|()| chroot(&root.follow(Path::new("/"))))
            .and_then(|()| chdir("/"))
            .map_err(|cause| format!("the node's tools cannot be run under --root: {cause}"))?;
        Ok(work())
    };
    std::thread::scope(|scope| {
        parallel::join(parallel::spawn(scope, enter_and_work).map_err(|error| error.message)?)
    })
}

/// Runs a firewall tool in a clean environment, within limits of time and output, and returns what
/// it prints.
pub fn run_tool(program: &str, arguments: &[&str]) -> Result<String, ToolError> {
    let mut command = Command::new(program);
    let path = format!("{SEARCH_PATH}:/run/current-system/sw/bin");
    command.args(arguments).env_clear().env("PATH", path);
    let limits = ProcessLimits {
        output: MAX_LISTING,
        ..ProcessLimits::of_time(TIMEOUT)
    };

    match process::run_within(&mut command, b"", &limits) {
        Ok(ProcessEnd::Exited { status, stdout, .. }) if status.success() => {
            Ok(String::from_utf8_lossy(&stdout).into())
        }
        Ok(ProcessEnd::Exited { stderr, .. }) => Err(ToolError::from_stderr(&stderr)),
        Ok(ProcessEnd::PrintsWithoutEnd) => Err(ToolError::TooLong),
        Ok(ProcessEnd::TimedOut | ProcessEnd::Paused | ProcessEnd::Cancelled) => {
            Err(ToolError::CannotRun("it does not end".into()))
        }
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Err(ToolError::Missing),
        Err(cause) => Err(ToolError::CannotRun(cause.to_string())),
    }
}
