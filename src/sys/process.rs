//! Runs a plugin within limits of time and output, and ends every process that it started.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{Pid, getpid};

const MAX_OUTPUT: usize = 64 * 1024;
/// Asks whether a child has ended, without waiting for it or reaping it.
const PEEK: WaitPidFlag = WaitPidFlag::WEXITED
    .union(WaitPidFlag::WNOHANG)
    .union(WaitPidFlag::WNOWAIT);

pub enum Ending {
    Exited {
        status: ExitStatus,
        stdout: Vec<u8>,
        stderr: Vec<u8>,
    },
    TimedOut,
    PrintsWithoutEnd,
}

/// Runs `command` with `input`, which must fit in a pipe. Only the start of its stderr is kept.
pub fn run(command: &mut Command, input: &[u8], limit: Duration) -> io::Result<Ending> {
    let _reaper = Reaper::start();
    // Pipes throughout, since a container may have no /dev/null.
    let mut child = spawn(
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()),
    )?;
    if let Some(mut stdin) = child.stdin.take() {
        // Most plugins exit without reading it.
        let _ = stdin.write_all(input);
    }

    let output = read_until_exit(&mut child, Instant::now() + limit);

    // It has not been reaped, so its id still names its own group. Either may be gone already.
    let _ = killpg(id_of(&child), Signal::SIGKILL);
    let _ = child.kill();
    let status = child.wait()?;
    Ok(match output? {
        Some([stdout, _]) if stdout.len() > MAX_OUTPUT => Ending::PrintsWithoutEnd,
        Some([stdout, stderr]) => Ending::Exited {
            status,
            stdout,
            stderr,
        },
        None => Ending::TimedOut,
    })
}

/// A child of another thread holds our descriptors until its own exec, which can make a file that
/// we have just written and closed look busy.
fn spawn(command: &mut Command) -> io::Result<Child> {
    command.process_group(0);
    for _ in 0..20 {
        match command.spawn() {
            Err(cause) if cause.kind() == io::ErrorKind::ExecutableFileBusy => {}
            spawned => return spawned,
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    command.spawn()
}

fn id_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

/// Returns stdout and stderr, or `None` at the deadline.
fn read_until_exit(child: &mut Child, deadline: Instant) -> io::Result<Option<[Vec<u8>; 2]>> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while Instant::now() < deadline {
        let has_exited = waitid(Id::Pid(id_of(child)), PEEK)? != WaitStatus::StillAlive;
        let has_more = read_ready(&mut child.stdout, &mut stdout)?;
        let has_more_errors = read_ready(&mut child.stderr, &mut stderr)?;
        // A process that it left behind may keep the pipes open, so their end is not waited for.
        let is_drained = !has_more && (!has_more_errors || stderr.len() > MAX_OUTPUT);
        if (has_exited && is_drained) || stdout.len() > MAX_OUTPUT {
            return Ok(Some([stdout, stderr]));
        }
        if is_drained {
            std::thread::sleep(Duration::from_micros(500));
        }
    }
    Ok(None)
}

/// Reads what a pipe holds now, and returns whether there was anything.
fn read_ready(pipe: &mut Option<impl Read + AsFd>, into: &mut Vec<u8>) -> io::Result<bool> {
    let Some(pipe) = pipe else { return Ok(false) };
    match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], 0u8) {
        Ok(0) => return Ok(false),
        Err(Errno::EINTR) => return Ok(true),
        ready => ready?,
    };

    let mut buffer = [0; 8192];
    let count = pipe.read(&mut buffer)?;
    if into.len() <= MAX_OUTPUT {
        into.extend(&buffer[..count]);
    }
    Ok(count > 0)
}

/// While any plugin runs, a process that leaves its group and its parent becomes our child. The
/// last reaper to be dropped ends those.
struct Reaper;

struct Reaping {
    running: usize,
    /// Children that are no plugin's, such as a logger that a shell started before it became us.
    spared: BTreeSet<Pid>,
}

static REAPING: Mutex<Reaping> = Mutex::new(Reaping {
    running: 0,
    spared: BTreeSet::new(),
});

impl Reaper {
    fn start() -> Self {
        let mut reaping = REAPING.lock().unwrap_or_else(PoisonError::into_inner);
        if reaping.running == 0 {
            reaping.spared = children();
            // If this is refused, the plugin's process group is still ended.
            let _ = set_child_subreaper(true);
        }
        reaping.running += 1;
        Self
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let mut reaping = REAPING.lock().unwrap_or_else(PoisonError::into_inner);
        reaping.running -= 1;
        if reaping.running > 0 {
            return;
        }

        // The children of each one that ends become ours in turn.
        loop {
            let mut has_ended_any = false;
            for &orphan in children().difference(&reaping.spared) {
                has_ended_any |=
                    kill(orphan, Signal::SIGKILL).is_ok() && waitpid(orphan, None).is_ok();
            }
            if !has_ended_any {
                break;
            }
        }
        // As above.
        let _ = set_child_subreaper(false);
    }
}

/// Our children, as far as `/proc` shows them.
fn children() -> BTreeSet<Pid> {
    let us = getpid().to_string();
    // The ids in a /proc of another PID namespace would name other processes.
    let is_our_proc =
        || fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == us.as_str());
    if waitid(Id::All, PEEK) == Err(Errno::ECHILD) || !is_our_proc() {
        return BTreeSet::new();
    }

    let as_child = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (_, after_name) = stat.rsplit_once(')')?;
        let parent = after_name.split_whitespace().nth(1)?;
        (parent == us).then_some(Pid::from_raw(id))
    };
    // A process may end while it is being listed.
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(as_child)
        .collect()
}
