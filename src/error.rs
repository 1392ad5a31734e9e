//! Failures, each with a stable kind, its cause and a remedy.

use std::fmt;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use strum::{Display, VariantNames};

pub type Result<T> = std::result::Result<T, Error>;

/// The class of a failure. Its name is public, as `error.kind`.
#[derive(Clone, Copy, Debug, Display, Eq, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    Settings,
    Download,
    Unverified,
    DigestMismatch,
    InvalidArchive,
    InvalidConfig,
    InvalidPlugin,
    MissingPlugin,
    UnsupportedCniVersion,
    WrongArchitecture,
    NetworkInUse,
    NoPreviousGeneration,
    NewerFormat,
    StateDamaged,
    Locked,
    Obstructed,
    PermissionDenied,
    ReadOnly,
    Noexec,
    DiskFull,
    StaleMount,
    Io,
}

/// What failed and on what, the state that it left the node in, and what to do.
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    details: Vec<String>,
    aftermath: Option<&'static str>,
    remedy: Option<String>,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), details: Vec::new(), aftermath: None, remedy: None }
    }

    /// A failed `operation` (a verb) on `path`, with the remedy that its errno calls for.
    pub fn io(operation: &str, path: &Path, cause: &io::Error) -> Self {
        let (kind, remedy) = match cause.raw_os_error().map(Errno::from_raw) {
            Some(Errno::ENOSPC | Errno::EDQUOT) => (Kind::DiskFull, "free space on that filesystem"),
            Some(Errno::EROFS) => (Kind::ReadOnly, "mount that filesystem read-write, or choose another directory"),
            Some(Errno::EACCES) => (Kind::PermissionDenied, "run as root, or name a directory of your own with --root"),
            Some(Errno::EPERM) => (
                Kind::PermissionDenied,
                "run as root, and if the file or its directory is immutable, clear that with `chattr -i`",
            ),
            Some(Errno::EBUSY) => (Kind::Obstructed, "unmount what is mounted there"),
            Some(Errno::ENOTDIR | Errno::EISDIR | Errno::ELOOP | Errno::EEXIST) => {
                (Kind::Obstructed, "check the path, and move away what is in its way")
            }
            Some(Errno::ENOENT) => (Kind::Io, "check the path"),
            _ => (Kind::Io, "check the path and the kernel log, then run again"),
        };
        Self::new(kind, format!("cannot {operation} {}: {cause}", path.display())).remedy(remedy)
    }

    pub fn of_kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    pub fn detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(line.into());
        self
    }

    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Says what state the node is in, unless code nearer to the failure already has.
    pub fn aftermath(mut self, state: &'static str) -> Self {
        self.aftermath.get_or_insert(state);
        self
    }

    /// The whole text on one line, for a log.
    pub fn line(&self) -> String {
        self.to_string().replace("\n  ", "; ")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        for line in &self.details {
            write!(f, "\n  {line}")?;
        }
        let last: Vec<&str> = self.aftermath.into_iter().chain(self.remedy.as_deref()).collect();
        if last.is_empty() { Ok(()) } else { write!(f, "\n  {}", last.join("; ")) }
    }
}

impl std::error::Error for Error {}

/// Gives an I/O error its operation and its path.
pub trait Context<T> {
    fn doing(self, operation: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, operation: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(operation, path, &cause.into()))
    }
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
