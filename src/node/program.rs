//! A plugin as a program: which build it is, whether it can run, and what it says of itself.

use std::path::PathBuf;

use crate::sys::{Arch, Digest};

/// One build of a plugin.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Program {
    /// Where a runtime calls it. k3s and Weave pick their role by this name.
    pub path: PathBuf,
    /// Where its bytes are, if a change makes `path` a link to that, and else `path` again.
    pub file: PathBuf,
    pub build: Build,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Build {
    /// What is there now, told from any other by a digest of its stamp.
    InPlace(Digest),
    /// The bytes that a step will put there.
    Coming(Digest),
}

/// Why a file cannot run. Each completes the sentence "it ...".
#[derive(Clone, Debug, PartialEq)]
pub enum ProgramDefect {
    Empty,
    Truncated,
    NotAProgram,
    /// Its architecture, if it is one that upstream builds for.
    Foreign(Option<Arch>),
}

impl std::fmt::Display for ProgramDefect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Empty => f.write_str("is empty"),
            Self::Truncated => {
                f.write_str("is truncated: its headers describe more bytes than it has")
            }
            Self::NotAProgram => f.write_str("is neither an ELF binary nor a #! script"),
            Self::Foreign(Some(arch)) => {
                write!(
                    f,
                    "is built for {arch}, but this node's architecture is {}",
                    Arch::HOST
                )
            }
            Self::Foreign(None) => write!(
                f,
                "is built for another architecture than this node's {}",
                Arch::HOST
            ),
        }
    }
}

/// What the headers of a program tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProgramKind {
    Script,
    Static,
    /// It needs the libraries of a host.
    Dynamic,
}

/// What a plugin says to `VERSION`.
#[derive(Clone, Debug, PartialEq)]
pub enum VersionReply {
    Supports(Vec<String>),
    /// The file is there but its ELF or script interpreter is not, as in a scratch image.
    NoInterpreter,
    /// Its headers show that it cannot run here.
    Defective(ProgramDefect),
    /// Completes the sentence "it ...".
    Failed(String),
}

impl VersionReply {
    /// Whether it is known not to run at all.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Defective(_))
    }

    /// The first of `versions` that the plugin is known not to support.
    pub fn lacks<'a>(&self, versions: &'a [String]) -> Option<&'a String> {
        let Self::Supports(supported) = self else {
            return None;
        };
        versions.iter().find(|version| !supported.contains(version))
    }
}
