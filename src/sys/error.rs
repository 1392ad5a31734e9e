//! Failures, each with a stable kind, its cause and a remedy.

use std::fmt;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use strum::{Display, VariantNames};

use super::text::{PublicText, printable};

pub type Result<T> = std::result::Result<T, Error>;

/// The remedy for a system call that a filter seems to have blocked.
const REFUSED_CALL: &str = "a system call was refused; check the seccomp profile, the unit's SystemCallFilter and the audit log";

/// The class of a failure. Its name is public, as `error.kind`.
#[derive(Clone, Copy, Debug, Display, Eq, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum ErrorKind {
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
    TrialFailed,
    Regression,
    NotTried,
    RuntimeNotReady,
    NoPreviousGeneration,
    NoOriginal,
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

/// A failure as the operator reads it: what failed and on what, the state that it left the node in,
/// and what to do. Each part is one line, whatever a file or a plugin has put into it.
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: ErrorKind,
    /// What failed, and on what.
    pub message: String,
    /// Further lines, shown under the message.
    details: Vec<String>,
    /// The state that the node is in, such as "nothing was changed".
    aftermath: Option<String>,
    /// What the operator should do.
    remedy: Option<String>,
    /// A way past the error, such as "pass --force". It is kept apart from the remedy because not
    /// every command offers it.
    bypass: Option<&'static str>,
    /// Whether the machine is to blame, and not the file, server or plugin at hand.
    is_resource_error: bool,
    secrecy: Secrecy,
}

/// How much of an error may be shown to those who are not root.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Secrecy {
    /// The whole error may be shown.
    Open,
    /// From this byte offset on, the message quotes a plugin or the runtime, and must not be shown.
    QuotesFrom(u16),
    /// Any part may hold a variable's value.
    MayHoldValues,
}

impl Error {
    /// Makes an error with no remedy yet. Control characters in `message` are escaped.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: printable(&message.into()),
            details: Vec::new(),
            aftermath: None,
            remedy: None,
            bypass: None,
            is_resource_error: false,
            secrecy: Secrecy::Open,
        }
    }

    /// Makes the error for a failed `operation` (a verb, such as "read") on `path`. The errno
    /// decides its kind and its remedy.
    pub fn io(operation: &str, path: &Path, cause: &io::Error) -> Self {
        if let Some(error) =
            Self::from_resource_failure(&format!("{operation} {}", path.display()), cause)
        {
            return error;
        }
        let (kind, remedy) = match cause.raw_os_error().map(Errno::from_raw) {
            Some(Errno::ENOSPC | Errno::EDQUOT) => {
                (ErrorKind::DiskFull, "free space on that filesystem")
            }
            Some(Errno::EROFS) => (
                ErrorKind::ReadOnly,
                "mount that filesystem read-write, or choose another directory",
            ),
            Some(Errno::EACCES) => (
                ErrorKind::PermissionDenied,
                "run as root, or name a directory of your own with --root",
            ),
            Some(Errno::EPERM) => (
                ErrorKind::PermissionDenied,
                "run as root, and if the file or its directory is immutable, clear that with `chattr -i`",
            ),
            Some(Errno::EBUSY) => (ErrorKind::Obstructed, "unmount what is mounted there"),
            Some(Errno::ENOTDIR | Errno::EISDIR | Errno::ELOOP | Errno::EEXIST) => (
                ErrorKind::Obstructed,
                "check the path, and move away what is in its way",
            ),
            Some(Errno::ENOLCK) => (
                ErrorKind::Io,
                "mount that filesystem with locking, or choose another --state-dir",
            ),
            Some(Errno::ENOENT) => (ErrorKind::Io, "check the path"),
            _ => (
                ErrorKind::Io,
                "check the path and the kernel log, then run again",
            ),
        };
        Self::new(
            kind,
            format!("cannot {operation} {}: {cause}", path.display()),
        )
        .remedy(remedy)
    }

    /// Makes the error for a failed `operation` (a verb and its object) if the machine is to blame,
    /// as when it is out of memory or file handles. Returns `None` for any other cause.
    pub fn from_resource_failure(operation: &str, cause: &io::Error) -> Option<Self> {
        let remedy = resource_remedy(cause)?;
        let error = Self::new(ErrorKind::Io, format!("cannot {operation}: {cause}")).remedy(remedy);
        Some(Self {
            is_resource_error: true,
            ..error
        })
    }

    /// Makes the error for a failed `operation` that involves no file, such as starting a thread.
    /// It always counts as a resource error.
    pub fn from_system_call(operation: &str, cause: &io::Error) -> Self {
        Self::from_resource_failure(operation, cause).unwrap_or_else(|| {
            let error = Self::new(ErrorKind::Io, format!("cannot {operation}: {cause}"))
                .remedy(REFUSED_CALL);
            Self {
                is_resource_error: true,
                ..error
            }
        })
    }

    /// Blames a failure to read an input on that input, by giving the error this kind and remedy. A
    /// resource error stays as it is, since the input is not at fault.
    pub fn blame_input(self, kind: ErrorKind, remedy: &str) -> Self {
        if self.is_resource_error {
            self
        } else {
            self.with_kind(kind).remedy(remedy)
        }
    }

    /// Appends a plugin's or the runtime's own words to the message. They may quote a config, so
    /// `public` leaves them out.
    pub fn quoting(mut self, words: &str) -> Self {
        self.secrecy =
            u16::try_from(self.message.len()).map_or(Secrecy::MayHoldValues, Secrecy::QuotesFrom);
        self.message += &format!(": {}", printable(words));
        self
    }

    /// Hides the whole message from `public` if `may_hold_values` is true. That suits an error
    /// about configs, any part of which may have come from a variable.
    pub fn private_if(mut self, may_hold_values: bool) -> Self {
        if may_hold_values {
            self.secrecy = Secrecy::MayHoldValues;
        }
        self
    }

    /// Returns as much of the message as those who are not root may read.
    pub fn public(&self) -> PublicText {
        PublicText::vetted(match self.secrecy {
            Secrecy::Open => &self.message,
            Secrecy::QuotesFrom(end) => &self.message[..end.into()],
            Secrecy::MayHoldValues => {
                "the cause may quote a variable's value, so only the log has it"
            }
        })
    }

    /// Returns the public text for a reader who has no other source. An error without secrets is
    /// given whole, with its remedy. Otherwise the text points to the log, and names the error's
    /// kind if the whole message is hidden.
    pub fn public_line(&self) -> PublicText {
        match self.secrecy {
            Secrecy::Open => PublicText::vetted(self.one_line()),
            Secrecy::QuotesFrom(_) => {
                let speaker = match self.kind {
                    ErrorKind::RuntimeNotReady => "runtime",
                    _ => "plugin",
                };
                PublicText::vetted(format!(
                    "{}; the log has the {speaker}'s words",
                    self.public()
                ))
            }
            Secrecy::MayHoldValues => self.public().with_prefix(self.kind),
        }
    }

    /// Replaces the error's kind.
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.kind = kind;
        self
    }

    /// Adds a line under the message.
    pub fn detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(printable(&line.into()));
        self
    }

    /// Sets what the operator should do, in place of any earlier remedy.
    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(printable(&remedy.into()));
        self
    }

    /// Sets a way past the error, such as "pass --force". It is shown after the remedy.
    pub fn bypass(self, bypass: &'static str) -> Self {
        Self {
            bypass: Some(bypass),
            ..self
        }
    }

    /// Drops the way past the error, for a command that does not offer it.
    pub fn without_bypass(self) -> Self {
        Self {
            bypass: None,
            ..self
        }
    }

    /// Says what state the node is in, unless code nearer to the failure already has.
    pub fn aftermath(mut self, state: impl Into<String>) -> Self {
        self.aftermath.get_or_insert(state.into());
        self
    }

    /// Puts what the run had already `done` in front of the node's state. If no state was set, the
    /// error says that nothing else was changed.
    pub fn with_work_done(mut self, done: &str) -> Self {
        let rest = self.aftermath.unwrap_or("nothing else was changed".into());
        self.aftermath = Some(format!("{done}; {rest}"));
        self
    }

    /// Returns true if the machine is to blame, as when it is out of memory. Such an error says
    /// nothing about the file, server or plugin at hand.
    pub fn is_resource_error(&self) -> bool {
        self.is_resource_error
    }

    /// Returns the whole text on one line, for a log.
    pub fn one_line(&self) -> String {
        self.to_string().replace("\n  ", "; ")
    }
}

/// Returns the remedy if `cause` lies with the machine: a lack of resources, a failing disk or a
/// blocked system call. Returns `None` if it may lie with the file or server at hand.
fn resource_remedy(cause: &io::Error) -> Option<&'static str> {
    if cause.kind() == io::ErrorKind::OutOfMemory {
        return Some("free memory, or raise this process's memory limit");
    }
    match Errno::from_raw(cause.raw_os_error()?) {
        Errno::EMFILE => {
            Some("raise this process's limit on open files (`ulimit -n`, LimitNOFILE)")
        }
        Errno::ENFILE => {
            Some("the machine is out of file handles; find the leak, or raise fs.file-max")
        }
        Errno::EAGAIN => {
            Some("raise the limit on processes (`ulimit -u`, TasksMax, the kubelet's podPidsLimit)")
        }
        Errno::ENOBUFS => Some("the kernel is out of buffers; free memory"),
        Errno::EIO => Some("check the disk and the kernel log, then run again"),
        Errno::ENOSYS => Some(REFUSED_CALL),
        _ => None,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        for line in &self.details {
            write!(f, "\n  {line}")?;
        }
        let last: Vec<&str> = self
            .aftermath
            .iter()
            .chain(&self.remedy)
            .map(String::as_str)
            .collect();
        if !last.is_empty() {
            write!(f, "\n  {}", last.join("; "))?;
        }
        self.bypass
            .map_or(Ok(()), |bypass| write!(f, ", or {bypass}"))
    }
}

impl std::error::Error for Error {}

/// Gives an I/O error its operation and its path.
pub trait Context<T> {
    /// Turns a failure into an `Error` that reads "cannot OPERATION PATH: CAUSE".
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
