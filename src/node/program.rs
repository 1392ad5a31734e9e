//! A plugin as a program: which build it is, whether it can run, and what it says of itself.

use std::path::PathBuf;

use crate::sys::{Arch, Digest};

/// One build of a plugin, at one path. What is found out about a plugin is stored under this key,
/// so an answer about one build is never taken for another.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Program {
    /// The path by which a runtime calls the plugin. k3s and Weave pick their role by this name.
    pub path: PathBuf,
    /// The path that leads to the plugin's bytes. It equals `path`, unless a planned change affects
    /// the links between the two.
    pub file: PathBuf,
    pub build: Build,
}

/// Tells one build of a plugin from any other.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Build {
    /// The file that is on the node. The digest is of the file's `Stamp`, not of its bytes.
    Installed(Digest),
    /// The file that a planned step will write. The digest is of its bytes.
    Planned(Digest),
}

/// Why a file cannot run. The text of each variant completes the sentence "it ...".
#[derive(Clone, Debug, PartialEq)]
pub enum ProgramDefect {
    Empty,
    Truncated,
    NotAProgram,
    /// It is built for another architecture, which is named if upstream builds for it.
    WrongArch(Option<Arch>),
}

impl std::fmt::Display for ProgramDefect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Empty => f.write_str("is empty"),
            Self::Truncated => {
                f.write_str("is truncated: its headers describe more bytes than it has")
            }
            Self::NotAProgram => f.write_str("is neither an ELF binary nor a #! script"),
            Self::WrongArch(Some(arch)) => {
                write!(
                    f,
                    "is built for {arch}, but this node's architecture is {}",
                    Arch::HOST
                )
            }
            Self::WrongArch(None) => write!(
                f,
                "is built for another architecture than this node's {}",
                Arch::HOST
            ),
        }
    }
}

/// The kind of program that a file's headers show it to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProgramKind {
    Script,
    Static,
    /// A dynamically linked binary, which needs the libraries of a host.
    Dynamic,
}

/// The outcome of running a plugin with the CNI command `VERSION`.
#[derive(Clone, Debug, PartialEq)]
pub enum VersionReply {
    /// The CNI versions that the plugin lists.
    Supports(Vec<String>),
    /// The file is there but its ELF or script interpreter is not, as in a scratch image.
    NoInterpreter,
    /// Its headers show that it cannot run here.
    Defective(ProgramDefect),
    /// The plugin gave no usable answer. The text completes the sentence "it ...".
    Failed(String),
}

impl VersionReply {
    /// Returns true if the plugin is known not to run at all. A missing interpreter does not count,
    /// because the node may have one that this process cannot see.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Defective(_))
    }

    /// Returns the first of `versions` that the plugin does not list. Returns `None` if it lists
    /// them all, or gave no list.
    pub fn first_unsupported<'a>(&self, versions: &'a [String]) -> Option<&'a String> {
        let Self::Supports(supported) = self else {
            return None;
        };
        versions.iter().find(|version| !supported.contains(version))
    }
}
