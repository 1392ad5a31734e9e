//! The reasons why pods on a chain fail or lose traffic, and their words. `problems.rs` finds them.

use std::fmt;
use std::path::PathBuf;

use super::network_conflicts::NetworkConflict;
use crate::cni::{BridgeClash, RequiredPlugin, SubnetFileError};
use crate::node::program::ProgramDefect;
use crate::sys::{base_name, parent, text};

/// libcni names a pod's cache file `NETWORK-CONTAINER-eth0`, and a file's name has at most 255
/// bytes. A container's ID takes 64 of them.
pub const MAX_NETWORK_NAME: usize = 255 - "--eth0".len() - 64;

/// One reason why pods on a chain fail, or lose traffic.
#[derive(Clone, Debug, PartialEq)]
pub enum ChainProblem {
    PluginMissing(RequiredPlugin),
    /// The plugin at this path cannot do its work.
    PluginFault(PathBuf, PluginFault),
    /// The runtime's libcni cannot read results of this CNI version.
    RuntimeTooOld {
        version: String,
        evidence: String,
    },
    BrokenDropIn {
        file: PathBuf,
        reason: String,
    },
    NameTooLong,
    /// `disableCheck` is a string, which libcni takes only from 1.2 on.
    QuotedDisableCheck,
    /// The config names a kubeconfig, or a config for Multus, that is not there.
    ReferenceMissing(PathBuf),
    ResolvConfMissing(PathBuf),
    SubnetFileMissing(PathBuf),
    SubnetFileBroken(PathBuf, SubnetFileError),
    FirewallToolMissing {
        plugin: String,
        tool: &'static str,
    },
    /// Pods get IPv6 addresses, which are switched off for this bridge or for new links.
    Ipv6Off {
        bridge: Option<String>,
    },
    LeaseDirReadOnly(PathBuf),
    /// Every address of these subnets has a lease.
    LeasesExhausted(String),
    BridgeClash(BridgeClash),
    Conflict(NetworkConflict),
}

/// What is wrong with a plugin. The text of each variant completes the sentence "it ...".
#[derive(Clone, Debug, PartialEq)]
pub enum PluginFault {
    Defective(ProgramDefect),
    NotExecutable,
    OnNoexecMount,
    Fails(String),
    LacksVersion {
        version: String,
        supported: Vec<String>,
    },
}

impl ChainProblem {
    /// Returns true if no pod starts with this problem. With any other, pods start and then lose
    /// traffic.
    pub fn stops_pods(&self) -> bool {
        !matches!(
            self,
            Self::Conflict(_) | Self::BridgeClash(BridgeClash::ServedByOther { .. })
        )
    }

    /// Returns true if the node lacks something that is often provided after the config, such as
    /// the file that a daemon writes when it starts.
    pub fn can_be_provided_later(&self) -> bool {
        matches!(
            self,
            Self::ReferenceMissing(_)
                | Self::SubnetFileMissing(_)
                | Self::SubnetFileBroken(..)
                | Self::FirewallToolMissing { .. }
                | Self::LeaseDirReadOnly(_)
        )
    }

    /// Returns the name of the plugin that the problem is about, if it is about one.
    pub fn plugin(&self) -> Option<String> {
        match self {
            Self::PluginMissing(need) => Some(need.name.clone()),
            Self::PluginFault(path, _) => Some(base_name(path)),
            _ => None,
        }
    }

    /// Returns a short text that is equal for two problems with the same cause. It holds nothing
    /// from a config but names of plugins and links.
    pub fn key(&self) -> String {
        match self {
            Self::PluginMissing(need) => format!("plugin {}", need.name),
            Self::PluginFault(path, _) => format!("plugin {}", base_name(path)),
            Self::RuntimeTooOld { .. } => "libcni".into(),
            Self::BrokenDropIn { file, .. } => format!("drop-in {}", base_name(file)),
            Self::NameTooLong => "name".into(),
            Self::QuotedDisableCheck => "disable-check".into(),
            Self::ReferenceMissing(_) => "reference".into(),
            Self::ResolvConfMissing(_) => "resolv-conf".into(),
            Self::SubnetFileMissing(_) | Self::SubnetFileBroken(..) => "subnet-file".into(),
            Self::FirewallToolMissing { tool, .. } => format!("tool {tool}"),
            Self::Ipv6Off { .. } => "ipv6".into(),
            Self::LeaseDirReadOnly(_) => "lease-dir".into(),
            Self::LeasesExhausted(_) => "leases".into(),
            Self::BridgeClash(clash) => format!("bridge {}", clash.obstacle()),
            Self::Conflict(NetworkConflict::MtuTooLarge { .. }) => "mtu".into(),
            Self::Conflict(NetworkConflict::UplinkTaken(_)) => "uplink".into(),
            Self::Conflict(NetworkConflict::RangeOverlap { taken, .. }) => format!("range {taken}"),
        }
    }

    /// Returns true if a node that has the problem `earlier` is no worse off with this one.
    pub fn is_no_worse_than(&self, earlier: &Self) -> bool {
        use NetworkConflict::MtuTooLarge;

        match (self, earlier) {
            (
                Self::Conflict(MtuTooLarge { mtu, .. }),
                Self::Conflict(MtuTooLarge { mtu: before, .. }),
            ) => mtu <= before,
            (Self::BridgeClash(clash), Self::BridgeClash(before)) => clash == before,
            _ => self.key() == earlier.key(),
        }
    }
}

impl fmt::Display for PluginFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Defective(defect) => defect.fmt(f),
            Self::NotExecutable => f.write_str("has no execute permission"),
            Self::OnNoexecMount => f.write_str("is on a noexec mount"),
            Self::Fails(reason) => f.write_str(reason),
            Self::LacksVersion { version, supported } => write!(
                f,
                "does not support CNI {version}, which the config asks for; it supports {}",
                text::list(supported)
            ),
        }
    }
}

impl fmt::Display for ChainProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PluginMissing(need) => write!(f, "{} ({}) is missing", need.name, need.reason),
            Self::PluginFault(path, fault) => write!(f, "{} {fault}", path.display()),
            Self::RuntimeTooOld { version, evidence } => write!(
                f,
                "CNI {version} fails every pod before libcni 1.2, and {evidence}"
            ),
            Self::BrokenDropIn { file, reason } => write!(
                f,
                "{} {reason}, which fails the config in libcni 1.3 and later",
                file.display()
            ),
            Self::QuotedDisableCheck => f.write_str(
                "the value of \"disableCheck\" is in quotes; a runtime with libcni before 1.2, such as containerd 1.x, then loads no network",
            ),
            Self::NameTooLong => write!(
                f,
                "the network's name has more than {MAX_NETWORK_NAME} characters, so the runtime cannot save a pod's result, and fails every pod"
            ),
            Self::ReferenceMissing(path) | Self::ResolvConfMissing(path) => write!(
                f,
                "the config names {}, which is not there, so every ADD fails",
                path.display()
            ),
            Self::SubnetFileMissing(path) => write!(
                f,
                "{} is missing, so flannel fails every new pod",
                path.display()
            ),
            Self::SubnetFileBroken(path, SubnetFileError::Lacks(keys)) => {
                write!(f, "{} lacks {keys}", path.display())
            }
            Self::SubnetFileBroken(path, SubnetFileError::Invalid(reason)) => {
                write!(f, "{} {reason}", path.display())
            }
            Self::FirewallToolMissing { plugin, tool } => write!(
                f,
                "{plugin} needs {tool} for every pod, and the node has none"
            ),
            Self::Ipv6Off { .. } => f.write_str(
                "pods get IPv6 addresses, which this node has switched off, so ADD fails with \"permission denied\"",
            ),
            Self::LeaseDirReadOnly(dir) => write!(
                f,
                "the filesystem of {} is read-only, so ADD fails",
                parent(dir).display()
            ),
            Self::LeasesExhausted(subnets) => {
                write!(f, "every address that pods may get in {subnets} has a lease")
            }
            Self::BridgeClash(clash) => clash.fmt(f),
            Self::Conflict(conflict) => conflict.fmt(f),
        }
    }
}
