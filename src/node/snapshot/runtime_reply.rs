//! What a running container runtime says of itself over its socket.

use std::path::PathBuf;
use std::sync::Arc;

use super::runtime::RuntimeKind;
use crate::sys::Digest;

/// What came of asking a runtime's socket. Each text completes the sentence "the socket ...".
#[derive(Clone, Debug, PartialEq)]
pub enum SocketState {
    Absent,
    /// The socket takes no connection, as after its runtime was killed.
    Closed(String),
    /// Something listens, but has given no usable answer.
    NoUsableAnswer(String),
    /// containerd runs, with its CRI plugin off. It then runs no pods.
    WithoutCri,
    Answers(Arc<RuntimeReply>),
}

/// The answer of a running runtime.
#[derive(Debug, PartialEq)]
pub struct RuntimeReply {
    pub kind: RuntimeKind,
    /// The release as the runtime spells it, such as `1.6.20~ds1`.
    pub version: String,
    /// Why the runtime's network is not ready, or `None` if it is. These are the runtime's own
    /// words, and may quote a config.
    pub complaint: Option<String>,
    /// Only containerd tells these.
    pub cni: Option<CniSettings>,
}

/// The CNI settings with which containerd runs, and the configs that it has loaded.
#[derive(Debug, PartialEq)]
pub struct CniSettings {
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    pub max_conf_num: i64,
    pub conf_template: Option<PathBuf>,
    pub has_internal_loopback: bool,
    pub loaded: Vec<LoadedNetwork>,
}

/// A config that containerd has loaded.
#[derive(Debug, PartialEq)]
pub struct LoadedNetwork {
    pub name: String,
    /// The digest of the config's text. For a `.conflist` that is the file's digest. containerd
    /// rewrites any other file as a list.
    pub digest: Option<Digest>,
}

impl SocketState {
    /// Returns why the socket has given no answer, in words that complete "the socket ...".
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Absent => Some("is not there"),
            Self::Closed(problem) | Self::NoUsableAnswer(problem) => Some(problem),
            Self::WithoutCri => Some("does not offer CRI"),
            Self::Answers(_) => None,
        }
    }
}
