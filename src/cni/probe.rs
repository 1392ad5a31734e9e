//! Asks a plugin about itself, with a time-out and a bound on its output.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use crate::version::Version;

const TIMEOUT: Duration = Duration::from_secs(10);
const MOST_OUTPUT: usize = 64 * 1024;

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Supports(Vec<String>),
    /// The file is there but its ELF or script interpreter is not, as in a scratch image.
    NoInterpreter,
    /// Completes the sentence "it ...".
    Failed(String),
}

impl Answer {
    /// The first of `versions` that the plugin is known not to support.
    pub fn lacks<'a>(&self, versions: &'a [String]) -> Option<&'a String> {
        let Self::Supports(supported) = self else { return None };
        versions.iter().find(|version| !supported.contains(version))
    }
}

/// Runs `VERSION`.
pub fn versions(plugin: &Path) -> Answer {
    let (status, output) = match run(plugin, Some("VERSION")) {
        Ok(finished) => finished,
        Err(error) if error.kind() == io::ErrorKind::NotFound && plugin.is_file() => return Answer::NoInterpreter,
        Err(error) => return Answer::Failed(format!("cannot be run: {error}")),
    };
    let reply: Value = serde_json::from_slice(&output).unwrap_or_default();
    if !status.success() {
        let said = reply["msg"].as_str().map(|message| format!(": {message}")).unwrap_or_default();
        return Answer::Failed(format!("fails the VERSION command ({status}){said}"));
    }
    match reply["supportedVersions"].as_array() {
        Some(list) => Answer::Supports(list.iter().filter_map(Value::as_str).map(str::to_owned).collect()),
        None => Answer::Failed("does not answer the VERSION command as a CNI plugin does".into()),
    }
}

/// The release named in the banner that a plugin prints when run with no command.
pub fn release(plugin: &Path) -> Option<Version> {
    let (_, banner) = run(plugin, None).ok()?;
    let banner = String::from_utf8_lossy(&banner);
    banner.lines().next()?.split_whitespace().find_map(|word| word.parse().ok())
}

/// Returns stdout for a command, and stderr without one.
fn run(plugin: &Path, cni_command: Option<&str>) -> io::Result<(ExitStatus, Vec<u8>)> {
    let (mut reader, writer) = io::pipe()?;
    // A pipe that nobody reads would block, and a container may have no /dev/null.
    let (mut noise_reader, noise_writer) = io::pipe()?;
    let (stdout, stderr) = if cni_command.is_some() { (writer, noise_writer) } else { (noise_writer, writer) };
    let mut child = Command::new(plugin)
        .env_clear()
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .envs(cni_command.map(|command| ("CNI_COMMAND", command)))
        .stdin(Stdio::piped())
        .stdout(stdout)
        .stderr(stderr)
        .process_group(0)
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // Most plugins exit without reading it.
        let _ = stdin.write_all(br#"{"cniVersion":"1.1.0"}"#);
    }
    let deadline = Instant::now() + TIMEOUT;
    let mut output = Vec::new();
    loop {
        let status = child.try_wait()?;
        let was_read = read_ready(&mut reader, &mut output)? | read_ready(&mut noise_reader, &mut Vec::new())?;
        if let Some(status) = status.filter(|_| !was_read) {
            return Ok((status, output));
        }
        if Instant::now() > deadline || output.len() > MOST_OUTPUT {
            let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
            let _ = child.kill();
            child.wait()?;
            let reason = if output.len() > MOST_OUTPUT {
                "it prints without end".into()
            } else {
                format!("no answer within {TIMEOUT:?}")
            };
            return Err(io::Error::other(reason));
        }
        if !was_read {
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}

/// Reads what a pipe holds now, and returns whether there was anything.
fn read_ready(pipe: &mut io::PipeReader, into: &mut Vec<u8>) -> io::Result<bool> {
    match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) {
        Ok(0) => return Ok(false),
        Err(Errno::EINTR) => return Ok(true),
        ready => ready?,
    };
    let mut buffer = [0; 4096];
    let count = pipe.read(&mut buffer)?;
    into.extend(&buffer[..count]);
    Ok(count > 0)
}
