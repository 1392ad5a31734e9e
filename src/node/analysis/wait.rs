//! Why a config of ours is not published yet.

use std::fmt;
use std::path::PathBuf;

use crate::cni::BridgeClash;

#[derive(Clone, Debug, PartialEq)]
pub enum WaitReason {
    /// For the file that `--conflist-after` names.
    After(PathBuf),
    /// For the vars file that its template is filled in from.
    Values(PathBuf),
    /// For a link of the node to be out of its way.
    Clash(BridgeClash),
}

/// It completes the sentence "it is not published ...".
impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(file) | Self::Values(file) => {
                write!(f, "until {} is there and not empty", file.display())
            }
            Self::Clash(clash) => write!(f, "while {clash}; {}", clash.remedy()),
        }
    }
}
