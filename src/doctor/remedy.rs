//! Builds remedies. A remedy runs in any POSIX shell, and loses no file's content.
//!
//! A command is made only by `sh!`, from a literal template and named words, and the words are
//! quoted. So no name that was read from the node can become a command.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::firewall::Protocol;
use crate::sys::text::{printable, shell_quote};

/// Shell code in which every word that came from outside is quoted.
#[derive(Clone, Debug, PartialEq)]
pub struct ShellCommand(String);

/// A command for the node's plain `sh`, with any explanation as a comment.
#[derive(Clone, Debug, PartialEq)]
pub struct Remedy {
    command: ShellCommand,
    comment: Option<String>,
}

/// A value that may fill a placeholder in `sh!`.
pub trait ShellWord {
    /// Returns the value as shell code, quoted if it needs to be.
    fn word(&self) -> String;
}

/// Builds a `ShellCommand`, like `format!` with named arguments that are quoted for the shell.
///
/// Unlike `format!`, it does not capture a variable that is not passed, which would escape the
/// quoting.
macro_rules! sh {
    ($template:literal $(, $name:ident $(= $value:expr)?)* $(,)?) => {{
        $($(let $name = &$value;)?)*
        $crate::doctor::remedy::ShellCommand::from_template(format!(
            concat!($template) $(, $name = $crate::doctor::remedy::ShellWord::word(&$name))*
        ))
    }};
}
pub(super) use sh;

impl ShellCommand {
    /// Wraps code that is already quoted. Only `sh!` may call this.
    pub fn from_template(code: String) -> Self {
        Self(code)
    }

    pub fn join(parts: impl IntoIterator<Item = Self>, separator: &'static str) -> Self {
        let parts: Vec<String> = parts.into_iter().map(|part| part.0).collect();
        Self(parts.join(separator))
    }

    /// Makes a remedy of this command, with `comment` printed after a `#`.
    pub fn comment(self, comment: impl Into<String>) -> Remedy {
        Remedy {
            command: self,
            comment: Some(comment.into()),
        }
    }
}

impl From<ShellCommand> for Remedy {
    fn from(command: ShellCommand) -> Self {
        Self {
            command,
            comment: None,
        }
    }
}

impl Remedy {
    /// Appends `more` to the remedy's comment, after a semicolon if there already is a comment.
    pub fn and_comment(self, more: &str) -> Self {
        let comment = match self.comment {
            Some(comment) => format!("{comment}; {more}"),
            None => more.into(),
        };
        self.command.comment(comment)
    }
}

impl fmt::Display for ShellCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A comment ends with its line, so no line break may be left in it.
impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.comment {
            Some(comment) => write!(f, "{}  # {}", self.command, printable(comment)),
            None => self.command.fmt(f),
        }
    }
}

impl serde::Serialize for Remedy {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<T: ShellWord + ?Sized> ShellWord for &T {
    fn word(&self) -> String {
        T::word(self)
    }
}

/// Implements `ShellWord` for each listed type, by the given function.
macro_rules! words {
    ($to_word:path: $($kind:ty),*) => {$(
        impl ShellWord for $kind {
            fn word(&self) -> String {
                $to_word(self)
            }
        }
    )*};
}
words!(shell_quote: str, String, Path, PathBuf);
words!(ToString::to_string: ShellCommand, u16, u32, IpAddr, IpNet, Protocol);

/// Returns the remedy for lost traffic whose causes are findings of their own: run `doctor` again.
pub fn measure_again() -> Remedy {
    sh!("cni-installer doctor").comment("to measure again, once the causes above are cured")
}

pub fn install() -> ShellCommand {
    sh!("cni-installer install")
}

/// Returns the command that renames a file to an unused name, so that the runtime ignores it.
pub fn disable_file(path: &Path) -> ShellCommand {
    sh!(r#"mv {path} "$(mktemp {path}.disabled.XXXXXX)""#, path)
}

/// Returns the command that passes a file through `filter`, and keeps a copy of the old content.
pub fn rewrite_file(path: &Path, filter: ShellCommand) -> ShellCommand {
    sh!(
        r#"old="$(mktemp {path}.old.XXXXXX)" && cp -p {path} "$old" && {filter} "$old" >{path}"#,
        path,
        filter
    )
}

/// Returns the command that sets a sysctl until the next reboot. `name` is its path in /proc/sys.
pub fn set_sysctl(name: &str, value: u32) -> ShellCommand {
    sh!(
        "echo {value} >{file}",
        value,
        file = Path::new("/proc/sys").join(name)
    )
}
