//! Runs a program, such as a plugin, within limits of time and output, and ends every process that
//! it started.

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

/// The limit on stderr, and the default limit on stdout, in bytes.
const MAX_OUTPUT: usize = 64 * 1024;
/// How long to sleep between looks at a silent process. Each look costs CPU, of which a pod has
/// little.
const TURN_MILLIS: u8 = 20;
/// A gap this long between two looks means that we were stopped or frozen, since the loop otherwise
/// looks every `TURN_MILLIS`.
const PAUSE: Duration = Duration::from_secs(2);
/// Asks whether a child has ended, without waiting for it or reaping it.
const PEEK: WaitPidFlag = WaitPidFlag::WEXITED
    .union(WaitPidFlag::WNOHANG)
    .union(WaitPidFlag::WNOWAIT);

/// How the run of a program ended.
pub enum ProcessEnd {
    Exited {
        status: ExitStatus,
        stdout: Vec<u8>,
        stderr: Vec<u8>,
    },
    TimedOut,
    /// The time ran out, but the program or this process had been stopped or frozen meanwhile.
    Paused,
    /// `ProcessLimits::is_cancelled` returned true.
    Cancelled,
    /// The program's stdout passed its limit.
    PrintsWithoutEnd,
}

/// The conditions on which a running program is killed.
pub struct ProcessLimits<'a> {
    pub time: Duration,
    /// The most that the program may print to stdout, in bytes.
    pub output: usize,
    /// Is called at each look at the program, and ends the run by returning true.
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl ProcessLimits<'_> {
    /// Returns limits with this timeout, the default limit on output, and no way to cancel.
    pub fn with_timeout(time: Duration) -> Self {
        Self {
            time,
            output: MAX_OUTPUT,
            is_cancelled: &|| false,
        }
    }
}

/// How the wait for a process ended.
enum WaitResult {
    /// The process exited. These are its stdout and stderr.
    Exited([Vec<u8>; 2]),
    CutShort(ProcessEnd),
}

/// Runs `command` as `run_within` does, with `limit` as its timeout and the default limit on
/// output.
pub fn run(command: &mut Command, input: &[u8], limit: Duration) -> io::Result<ProcessEnd> {
    run_within(command, input, &ProcessLimits::with_timeout(limit))
}

/// Runs `command` with `input` on stdin until it exits or passes a limit, and then kills whatever
/// it left running. Only the start of its stderr is kept.
///
/// The program must read `input` unless that fits in a pipe, because the write has no timeout.
pub fn run_within(
    command: &mut Command,
    input: &[u8],
    limits: &ProcessLimits<'_>,
) -> io::Result<ProcessEnd> {
    let _reaper = Reaper::start();
    // All three streams are pipes, since a container may have no /dev/null.
    let mut child = spawn(
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()),
    )?;
    if let Some(mut stdin) = child.stdin.take() {
        // The write may fail, since most plugins exit without reading their input.
        let _ = stdin.write_all(input);
    }

    let output = read_until_exit(&mut child, limits);

    // The child has not been reaped, so its id still names its own process group. Errors are
    // ignored, since the group or the child may be gone already.
    let _ = killpg(id_of(&child), Signal::SIGKILL);
    let _ = child.kill();
    let status = child.wait()?;
    Ok(match output? {
        WaitResult::Exited([stdout, stderr]) => ProcessEnd::Exited {
            status,
            stdout,
            stderr,
        },
        WaitResult::CutShort(end) => end,
    })
}

/// Starts `command` in a process group of its own, and retries briefly on "text file busy".
///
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

/// Collects the child's stdout and stderr until it exits or passes one of `limits`. The child is
/// neither killed nor reaped here.
fn read_until_exit(child: &mut Child, limits: &ProcessLimits<'_>) -> io::Result<WaitResult> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let start = Instant::now();
    let (mut last_turn, mut was_paused) = (start, false);
    loop {
        was_paused |= last_turn.elapsed() > PAUSE;
        last_turn = Instant::now();
        if (limits.is_cancelled)() {
            return Ok(WaitResult::CutShort(ProcessEnd::Cancelled));
        }

        let has_exited = waitid(Id::Pid(id_of(child)), PEEK)? != WaitStatus::StillAlive;
        let has_more = read_ready(&mut child.stdout, &mut stdout, limits.output)?;
        let has_more_errors = read_ready(&mut child.stderr, &mut stderr, MAX_OUTPUT)?;
        if stdout.len() > limits.output {
            return Ok(WaitResult::CutShort(ProcessEnd::PrintsWithoutEnd));
        }
        // Do not wait for the pipes to close, since a process that the child left behind may keep
        // them open.
        let is_drained = !has_more && (!has_more_errors || stderr.len() > MAX_OUTPUT);
        if has_exited && is_drained {
            return Ok(WaitResult::Exited([stdout, stderr]));
        }

        if !has_exited && last_turn - start >= limits.time {
            let is_stopped =
                |process: &ProcessInfo| process.group == id_of(child) && process.is_stopped;
            was_paused |= processes().iter().any(is_stopped);
            return Ok(WaitResult::CutShort(if was_paused {
                ProcessEnd::Paused
            } else {
                ProcessEnd::TimedOut
            }));
        }
        if is_drained {
            await_output(child)?;
        }
    }
}

/// Sleeps for one turn, or until the child prints or closes a pipe, as it does when it exits.
fn await_output(child: &Child) -> io::Result<()> {
    let stdout = child.stdout.as_ref().map(AsFd::as_fd);
    let stderr = child.stderr.as_ref().map(AsFd::as_fd);
    let open = stdout.into_iter().chain(stderr);
    let mut pipes: Vec<_> = open.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    if pipes.is_empty() {
        // The child has closed both pipes, so its exit most likely follows at once.
        std::thread::sleep(Duration::from_micros(500));
        return Ok(());
    }

    match poll(&mut pipes, TURN_MILLIS) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(cause) => Err(cause.into()),
    }
}

/// Reads once from a pipe without waiting, and returns true if there may be more to read.
///
/// The bytes are added to `into`, unless that already holds more than `max`. At the end of the
/// stream the pipe is closed, and `open` becomes `None`.
fn read_ready(
    open: &mut Option<impl Read + AsFd>,
    into: &mut Vec<u8>,
    max: usize,
) -> io::Result<bool> {
    let Some(pipe) = open else { return Ok(false) };
    match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], 0u8) {
        Ok(0) => return Ok(false),
        Err(Errno::EINTR) => return Ok(true),
        ready => ready?,
    };

    let mut buffer = [0; 8192];
    let count = pipe.read(&mut buffer)?;
    if count == 0 {
        *open = None;
    }
    if into.len() <= max {
        into.extend(&buffer[..count]);
    }
    Ok(count > 0)
}

/// A guard that kills the processes which a program leaves behind.
///
/// While any guard lives, this process is a subreaper, so a descendant that has left its group and
/// lost its parent becomes our child. Dropping the last guard kills those children.
struct Reaper;

/// What all `Reaper` guards share.
struct ReaperState {
    /// How many guards exist.
    running: usize,
    /// The children that we had before the first guard, which are not killed. An example is a
    /// logger that a shell started before it executed this program.
    spared: BTreeSet<Pid>,
}

static REAPER_STATE: Mutex<ReaperState> = Mutex::new(ReaperState {
    running: 0,
    spared: BTreeSet::new(),
});

impl Reaper {
    /// Makes a guard. The first one notes the present children, and makes this process a subreaper.
    fn start() -> Self {
        let mut state = REAPER_STATE.lock().unwrap_or_else(PoisonError::into_inner);
        if state.running == 0 {
            state.spared = children();
            // If this is refused, the plugin's process group is still ended.
            let _ = set_child_subreaper(true);
        }
        state.running += 1;
        Self
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let mut state = REAPER_STATE.lock().unwrap_or_else(PoisonError::into_inner);
        state.running -= 1;
        if state.running > 0 {
            return;
        }

        // Repeat until none is left, since the children of each killed process become ours in turn.
        loop {
            let mut has_ended_any = false;
            for &orphan in children().difference(&state.spared) {
                has_ended_any |=
                    kill(orphan, Signal::SIGKILL).is_ok() && waitpid(orphan, None).is_ok();
            }
            if !has_ended_any {
                break;
            }
        }
        // A refusal is harmless here, as it is in `start`.
        let _ = set_child_subreaper(false);
    }
}

/// Returns the ids of this process's children.
fn children() -> BTreeSet<Pid> {
    if waitid(Id::All, PEEK) == Err(Errno::ECHILD) {
        return BTreeSet::new();
    }
    let ours = processes()
        .into_iter()
        .filter(|process| process.parent == getpid());
    ours.map(|process| process.id).collect()
}

/// What `/proc/PID/stat` says about one process.
struct ProcessInfo {
    id: Pid,
    parent: Pid,
    group: Pid,
    is_stopped: bool,
}

/// Lists the processes that `/proc` shows. The list is empty if `/proc` is missing or belongs to
/// another PID namespace.
fn processes() -> Vec<ProcessInfo> {
    // The ids in a /proc of another PID namespace would name other processes.
    let us = getpid().to_string();
    if !fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == us.as_str()) {
        return Vec::new();
    }

    let describe = |entry: fs::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let is_stopped = fields.next()? == "T";
        let parent = Pid::from_raw(fields.next()?.parse().ok()?);
        let group = Pid::from_raw(fields.next()?.parse().ok()?);
        Some(ProcessInfo {
            id,
            parent,
            group,
            is_stopped,
        })
    };
    // A process may end while it is being listed.
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(describe).collect()
}
