//! Runs a plugin to ask it about itself, and tells the plugin's faults from the machine's.

use std::io;
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::RwLock;
use std::time::Duration;
use std::{fs, thread};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::binary;
use crate::cni::{SEARCH_PATH, Version};
use crate::node::program::{Program, VersionReply};
use crate::sys::process::{self, ProcessEnd};
use crate::sys::{
    Context, Error, ErrorKind, Result, Root, TEMP_PREFIX, base_name, durable, parallel, parent,
    text,
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The threads and the address space that the Go runtime takes before it runs a line of a plugin.
const THREADS_NEEDED: usize = 6;
const ADDRESS_SPACE_NEEDED: u64 = 1 << 30;

/// The real paths by which this process calls a plugin as the runtime would.
#[derive(Clone, Debug)]
pub struct Executable {
    /// The plugin's name in the bin dir, which may be a symlink. k3s and Weave pick their role by
    /// that name.
    pub entry: PathBuf,
    /// The file that `entry` leads to on the node.
    pub file: PathBuf,
}

impl Executable {
    /// Returns the paths of a plugin that is installed on the node.
    pub fn on_node(root: &Root, program: &Program) -> Self {
        Self {
            entry: root.entry_path(&program.path),
            file: root.follow(&program.file),
        }
    }

    /// Returns a plugin that is called by the real path `file`.
    pub fn at(file: &Path) -> Self {
        Self {
            entry: file.into(),
            file: file.into(),
        }
    }
}

/// Checks a plugin's headers, and runs it with the CNI command `VERSION`. A fault of the plugin
/// comes back as a `VersionReply`. An error is the machine's, and says nothing about the plugin.
pub fn ask_versions(plugin: &Executable) -> Result<VersionReply> {
    if let Some(defect) = binary::program_defect(&plugin.file).doing("read", &plugin.file)? {
        return Ok(VersionReply::Defective(defect));
    }
    let name = base_name(&plugin.entry);
    let (status, output, stderr) = match run(plugin, Some("VERSION")) {
        Ok(ProcessEnd::Exited {
            status,
            stdout,
            stderr,
        }) => (status, stdout, stderr),
        Ok(ProcessEnd::TimedOut) => {
            return Ok(VersionReply::Failed(format!(
                "gives no answer to VERSION within {TIMEOUT:?}"
            )));
        }
        Ok(ProcessEnd::Paused | ProcessEnd::Cancelled) => {
            return Err(Error::new(
                ErrorKind::Io,
                "a plugin was paused while it was asked for its versions",
            )
            .remedy("run again"));
        }
        Ok(ProcessEnd::PrintsWithoutEnd) => {
            return Ok(VersionReply::Failed("prints without end".into()));
        }
        Err(cause) => return explain_start_failure(plugin, &cause),
    };

    let reply: Value = serde_json::from_slice(&output).unwrap_or_default();
    if !status.success() {
        if let Some(message) = reply["msg"].as_str() {
            return Ok(VersionReply::Failed(format!(
                "fails the VERSION command ({status}): {}",
                text::excerpt(message)
            )));
        }
        check_resources(&name, status)?;
        // The loader's complaint comes on stderr. VERSION gets no config, so that holds no secret.
        let stderr = String::from_utf8_lossy(&stderr);
        let first_line = stderr.trim().lines().next();
        let words = first_line.map(|line| format!(": {}", text::excerpt(line)));
        return Ok(VersionReply::Failed(format!(
            "fails the VERSION command ({status}){}",
            words.unwrap_or_default()
        )));
    }
    let Some(list) = reply["supportedVersions"].as_array() else {
        return Ok(VersionReply::Failed(
            "does not answer the VERSION command as a CNI plugin does".into(),
        ));
    };
    Ok(VersionReply::Supports(
        list.iter()
            .filter_map(Value::as_str)
            .map(str::to_owned)
            .collect(),
    ))
}

/// Runs a plugin with no command, and returns the release that its banner names, if it prints one.
pub fn ask_release(plugin: &Executable) -> Option<Version> {
    let Ok(ProcessEnd::Exited { stderr, .. }) = run(plugin, None) else {
        return None;
    };
    let banner = String::from_utf8_lossy(&stderr);
    banner
        .lines()
        .next()?
        .split_whitespace()
        .find_map(|word| word.parse().ok())
}

/// Decides whose fault it is that a plugin could not be started. Returns a reply if the plugin's
/// file is the cause, and an error if the machine or another writer is.
fn explain_start_failure(plugin: &Executable, cause: &io::Error) -> Result<VersionReply> {
    match cause.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT) if plugin.file.is_file() => Ok(VersionReply::NoInterpreter),
        Some(Errno::ENOEXEC | Errno::EACCES | Errno::ELIBBAD | Errno::ELOOP | Errno::ENOTDIR) => {
            Ok(VersionReply::Failed(format!("cannot be run: {cause}")))
        }
        Some(Errno::ENOENT | Errno::ETXTBSY) => Err(Error::io("run", &plugin.entry, cause)
            .remedy("another program is changing it; run again")),
        _ => Err(Error::from_system_call(
            &format!("start the plugin {}", base_name(&plugin.entry)),
            cause,
        )),
    }
}

/// Fails if the machine may be to blame for a plugin that ended without giving a reason: it was
/// killed by SIGKILL or SIGSYS, or there is too little address space, or too few threads can start.
pub fn check_resources(name: &str, status: ExitStatus) -> Result<()> {
    let operation = format!("run the plugin {name}");
    if status.signal() == Some(Signal::SIGKILL as i32) {
        let killed = io::Error::new(
            io::ErrorKind::OutOfMemory,
            "it was killed, as when memory runs out",
        );
        return Err(Error::from_system_call(&operation, &killed));
    }
    if status.signal() == Some(Signal::SIGSYS as i32) {
        return Err(Error::from_system_call(
            &operation,
            &io::Error::other("it was killed by SIGSYS"),
        ));
    }
    if getrlimit(Resource::RLIMIT_AS).is_ok_and(|(limit, _)| limit < ADDRESS_SPACE_NEEDED) {
        return Err(Error::new(
            ErrorKind::Io,
            format!("cannot {operation} in less than 1 GiB of address space"),
        )
        .remedy("raise that limit (`ulimit -v`, LimitAS)"));
    }

    // Test whether as many threads can run at once as a plugin needs.
    let gate = RwLock::new(());
    thread::scope(|scope| {
        // The threads all stay until this is dropped.
        let _closed = gate.write();
        for _ in 0..THREADS_NEEDED {
            parallel::spawn(scope, || drop(gate.read()))?;
        }
        Ok(())
    })
}

/// Runs a plugin with a clean environment and a timeout, and with `CNI_COMMAND` if one is given.
fn run(plugin: &Executable, cni_command: Option<&str>) -> io::Result<ProcessEnd> {
    // The plugin must be called by its name in the bin dir, because a script knows itself only by
    // the path that was executed. Under --root, the kernel follows an absolute symlink to the wrong
    // file, so a temporary link of that name is used. If it cannot be made, the file is run
    // directly, and argv[0] still gives a binary its name.
    let entry_leads_to_file = plugin.entry == plugin.file
        || fs::canonicalize(&plugin.entry).is_ok_and(|file| file == plugin.file);
    let link = if entry_leads_to_file {
        None
    } else {
        temporary_link(plugin).ok()
    };
    let path = if entry_leads_to_file {
        &plugin.entry
    } else {
        link.as_ref().unwrap_or(&plugin.file)
    };

    let mut command = Command::new(path);
    command
        .arg0(&plugin.entry)
        .env_clear()
        .env("PATH", SEARCH_PATH)
        .envs(cni_command.map(|command| ("CNI_COMMAND", command)));
    let ending = process::run(&mut command, br#"{"cniVersion":"1.1.0"}"#, TIMEOUT);

    if let Some(link) = link {
        durable::discard(parent(&link));
    }
    ending
}

/// Links to the plugin's file, under the plugin's name, from a new temporary folder. The caller
/// removes that folder.
fn temporary_link(plugin: &Executable) -> io::Result<PathBuf> {
    let (folder, created) = durable::create_unique_dir(&std::env::temp_dir(), TEMP_PREFIX);
    created?;
    let link = folder.join(base_name(&plugin.entry));
    symlink(&plugin.file, &link).inspect_err(|_| durable::discard(&folder))?;
    Ok(link)
}
