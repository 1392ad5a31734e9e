//! Asks a running container runtime about itself, over its CRI socket.
//!
//! # Rules
//!
//! - Only the read-only calls `Version` and `Status` are made.
//! - All sockets together get `TIME_LIMIT`. One that does not answer is no error: the caller then
//!   goes by the runtime's settings files.
//! - An answer holds registry credentials and whole configs. Only what `RuntimeReply` names is
//!   kept.
//!
//! `grpc.rs` makes the calls, and `messages.rs` turns the answers into a `RuntimeReply`. Start with
//! `RuntimeSockets::ask`, below.

mod grpc;
mod messages;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::snapshot::SocketState;
use grpc::{CallError, Client};

/// How long the sockets have to answer. A healthy runtime takes a few milliseconds.
const TIME_LIMIT: Duration = Duration::from_millis(800);
/// How long an answer is used again, so that the steps of one run share it.
const KEEP_ANSWER: Duration = Duration::from_secs(1);
/// How long a socket is left alone once it has kept us waiting in vain, so that a run waits only
/// once.
const KEEP_SILENCE: Duration = Duration::from_secs(60);
/// A failure that comes later than this counts as having kept us waiting.
const NOTICEABLE_WAIT: Duration = Duration::from_millis(100);

/// Asks the runtimes' sockets, and remembers for a short while what each has said.
#[derive(Default)]
pub struct RuntimeSockets {
    /// The state of each socket by its real path, and until when that may be used.
    recent: Mutex<BTreeMap<PathBuf, (SocketState, Instant)>>,
}

impl RuntimeSockets {
    /// Returns the state of each socket among the real paths `sockets`, asking them side by side.
    /// A path where nothing is gets no entry.
    pub fn ask(&self, mut sockets: BTreeSet<PathBuf>) -> BTreeMap<PathBuf, SocketState> {
        sockets.retain(|path| !matches!(path.try_exists(), Ok(false)));
        let mut recent = self.recent();
        let now = Instant::now();
        recent.retain(|path, (_, until)| now < *until && sockets.contains(path));
        sockets.retain(|path| !recent.contains_key(path));

        for (path, state, waited) in ask_side_by_side(sockets) {
            let keep = match state {
                SocketState::Answers(_) => KEEP_ANSWER,
                _ if waited > NOTICEABLE_WAIT => KEEP_SILENCE,
                _ => Duration::ZERO,
            };
            recent.insert(path, (state, Instant::now() + keep));
        }
        let states = recent.iter();
        states
            .map(|(path, (state, _))| (path.clone(), state.clone()))
            .collect()
    }

    /// Makes the next `ask` get a new answer from each runtime that has given one.
    pub fn forget_answers(&self) {
        self.recent()
            .retain(|_, (state, _)| !matches!(state, SocketState::Answers(_)));
    }

    fn recent(&self) -> MutexGuard<'_, BTreeMap<PathBuf, (SocketState, Instant)>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Asks each socket, and returns its state with the time that it took.
fn ask_side_by_side(sockets: BTreeSet<PathBuf>) -> Vec<(PathBuf, SocketState, Duration)> {
    if sockets.is_empty() {
        return Vec::new();
    }
    let built = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let executor = match built {
        Ok(executor) => executor,
        Err(cause) => {
            let failed = |path| (path, cannot_connect(&cause), Duration::ZERO);
            return sockets.into_iter().map(failed).collect();
        }
    };
    let start = Instant::now();
    let ask_in_time = |path: PathBuf| async move {
        let asked = tokio::time::timeout(TIME_LIMIT, ask_one(&path)).await;
        let state = asked.unwrap_or_else(|_| SocketState::NoUsableAnswer("gives no answer".into()));
        (path, state, start.elapsed())
    };
    executor.block_on(async {
        let tasks = JoinSet::from_iter(sockets.into_iter().map(ask_in_time));
        tasks.join_all().await
    })
}

async fn ask_one(real: &Path) -> SocketState {
    let connected = async { UnixStream::connect(&SocketAddress::of(real)?.path).await };
    let stream = match connected.await {
        Ok(stream) => stream,
        Err(cause) => return cannot_connect(&cause),
    };
    let asked = async {
        let client = Client::over(stream).await?;
        let (version, status) = tokio::try_join!(
            client.call("Version", ()),
            client.call("Status", messages::StatusRequest { verbose: true }),
        )?;
        messages::to_reply(version, status).ok_or(CallError::Nonsense)
    };
    match asked.await {
        Ok(reply) => SocketState::Answers(Arc::new(reply)),
        Err(CallError::NoSuchService) => SocketState::WithoutCri,
        Err(CallError::Failed) => SocketState::NoUsableAnswer("answers with an error".into()),
        Err(CallError::Nonsense) => {
            SocketState::NoUsableAnswer("does not answer as containerd or CRI-O does".into())
        }
    }
}

fn cannot_connect(cause: &io::Error) -> SocketState {
    SocketState::Closed(format!("takes no connection: {}", cause.kind()))
}

/// Returns false if nothing listens on the Unix socket at the real path `real`. The test sends
/// nothing, and does not wait for a server that hangs.
pub fn is_listening(real: &Path) -> io::Result<bool> {
    let connect_to = |address: SocketAddress| {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let client = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        Ok(connect(client.as_raw_fd(), &UnixAddr::new(&address.path)?)?)
    };
    let connected: io::Result<()> = SocketAddress::of(real).and_then(connect_to);
    match connected
        .as_ref()
        .map_err(|cause| cause.raw_os_error().map(Errno::from_raw))
    {
        Ok(()) | Err(Some(Errno::EAGAIN)) => Ok(true),
        Err(Some(Errno::ENOENT | Errno::ECONNREFUSED)) => Ok(false),
        Err(_) => connected.map(|()| false),
    }
}

/// A path by which a Unix socket can be reached. The kernel takes at most 107 bytes, which a path
/// under `--root` may exceed. Such a socket is reached through an open file descriptor.
struct SocketAddress {
    path: PathBuf,
    _descriptor: Option<File>,
}

impl SocketAddress {
    fn of(real: &Path) -> io::Result<Self> {
        const MAX_LENGTH: usize = 107;
        let open = || {
            let mut options = File::options();
            options.read(true).custom_flags(OFlag::O_PATH.bits());
            options.open(real)
        };
        let descriptor = (real.as_os_str().len() > MAX_LENGTH)
            .then(open)
            .transpose()?;
        let path = match &descriptor {
            Some(file) => format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            None => real.into(),
        };
        Ok(Self {
            path,
            _descriptor: descriptor,
        })
    }
}
