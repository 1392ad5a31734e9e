//! Remedies. Each runs in any POSIX shell, and overwrites no file.
//!
//! A command is made only by `sh!`, from a literal and named words, and the words are quoted. So no
//! name from the node can become a command.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use crate::sys::text::printable;

/// Shell code, in which all that came from outside is quoted.
#[derive(Clone, Debug, PartialEq)]
pub struct ShellCommand(String);

/// A command for the node's plain `sh`, with any explanation as a comment.
#[derive(Clone, Debug, PartialEq)]
pub struct Remedy {
    command: ShellCommand,
    comment: Option<String>,
}

/// What may fill a gap in `sh!`.
pub trait ShellWord {
    fn word(&self) -> String;
}

/// Like `format!` with named arguments. A name that is not passed is not captured either.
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
    /// Only for `sh!`.
    pub fn from_template(code: String) -> Self {
        Self(code)
    }

    pub fn join(parts: impl IntoIterator<Item = Self>, separator: &'static str) -> Self {
        let parts: Vec<String> = parts.into_iter().map(|part| part.0).collect();
        Self(parts.join(separator))
    }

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

macro_rules! words {
    ($to_word:path: $($kind:ty),*) => {$(
        impl ShellWord for $kind {
            fn word(&self) -> String {
                $to_word(self)
            }
        }
    )*};
}
words!(quote: str, String, Path, PathBuf);
words!(ToString::to_string: ShellCommand, u32, IpAddr, IpNet);

/// One shell word, whatever a file is called.
fn quote(word: impl AsRef<Path>) -> String {
    let bytes = word.as_ref().as_os_str().as_encoded_bytes();
    let text = word.as_ref().to_string_lossy();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    if !bytes.is_empty() && bytes.iter().all(is_plain) {
        return text.into();
    }
    if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let escape = |byte: &u8| {
        if is_plain(byte) {
            char::from(*byte).into()
        } else {
            format!("\\{byte:03o}")
        }
    };
    format!(
        "\"$(printf '{}')\"",
        bytes.iter().map(escape).collect::<String>()
    )
}

pub fn restart_flanneld() -> ShellCommand {
    sh!(
        r#"kubectl -n kube-flannel delete pod -l app=flannel --field-selector spec.nodeName="$(hostname)""#
    )
}

pub fn show_flanneld_logs() -> Remedy {
    sh!("kubectl -n kube-flannel logs -l app=flannel -c kube-flannel --prefix")
        .comment("flanneld writes the file once it runs")
}

/// For a loss whose causes are findings of their own.
pub fn measure_again() -> Remedy {
    sh!("cni-installer doctor").comment("to measure again, once the causes above are cured")
}

pub fn install() -> ShellCommand {
    sh!("cni-installer install")
}

/// Makes a runtime pass over a file.
pub fn disable_file(path: &Path) -> ShellCommand {
    sh!(r#"mv {path} "$(mktemp {path}.disabled.XXXXXX)""#, path)
}

/// Passes a file through `filter`, and keeps a copy of it as it was.
pub fn rewrite_file(path: &Path, filter: ShellCommand) -> ShellCommand {
    sh!(
        r#"old="$(mktemp {path}.old.XXXXXX)" && cp -p {path} "$old" && {filter} "$old" >{path}"#,
        path,
        filter
    )
}

pub fn set_sysctl(name: &str, value: u32) -> ShellCommand {
    sh!(
        "echo {value} >{file}",
        value,
        file = Path::new("/proc/sys").join(name)
    )
}
