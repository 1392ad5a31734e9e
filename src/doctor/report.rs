//! What `doctor` reports.

use serde::Serialize;

use super::finding::{Finding, Note};
use crate::peers::GateStatus;

/// Everything that `doctor` reports. The fields are the public JSON, unless serde skips them.
#[derive(Default, Serialize)]
pub struct DoctorReport {
    /// True if there is no finding, not even a warning.
    pub healthy: bool,
    /// Why the latest settings are not in force, if they were refused.
    pub refused: Option<String>,
    #[serde(flatten)]
    pub gate: GateStatus,
    /// The directory from which the runtime loads configs.
    pub conf_dir: String,
    /// The directories in which the runtime looks for plugins.
    pub bin_dirs: Vec<String>,
    pub configs: Vec<ConfigView>,
    pub runtimes: Vec<RuntimeView>,
    /// The plugins that the active networks need, each listed once.
    pub chain: Vec<PluginView>,
    pub findings: Vec<Finding>,
    pub notes: Vec<Note>,
    pub checked: Vec<&'static str>,
    /// What could not be checked, each with the reason.
    pub not_checked: Vec<String>,
    pub measured: MeasuredTraffic,
    /// Whether the configs could be read and judged.
    #[serde(skip)]
    pub has_checked_configs: bool,
    /// The parts of the firewall that could not be read for some address family.
    #[serde(skip)]
    pub unread_firewall_parts: Vec<FirewallPart>,
}

/// A part of the firewall, as the lists of what was and was not checked name it.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum FirewallPart {
    #[strum(serialize = "the firewall's INPUT and OUTPUT rules")]
    InputAndOutput,
    #[strum(serialize = "the firewall's FORWARD policy")]
    Forward,
    #[strum(serialize = "masquerading")]
    Masquerading,
}

/// What real packets showed.
#[derive(Default, Serialize)]
pub struct MeasuredTraffic {
    /// Whether packets were sent from a running pod, and not only from the node.
    pub from_pod: bool,
    /// What the packets reached, in short phrases such as "2 of 2 peers at 1450 bytes".
    pub passed: Vec<String>,
}

/// One file in the runtime's conf dir: its network and plugin types, or why it is not valid.
#[derive(Serialize)]
pub struct ConfigView {
    pub name: String,
    pub network: Option<String>,
    pub types: Vec<String>,
    pub error: Option<String>,
}

/// The config that one runtime would use.
#[derive(Serialize)]
pub struct RuntimeView {
    pub name: String,
    /// The file's name, or `None` if the runtime would load no config.
    pub config: Option<String>,
    /// Why the runtime chooses that config, or none.
    pub reason: String,
    /// Whether this runtime is known to run the node's pods.
    #[serde(skip)]
    pub is_live: bool,
}

/// One plugin that a network needs, as the runtime would find it.
#[derive(Serialize)]
pub struct PluginView {
    pub name: String,
    /// Why the plugin is needed, such as "named in the config".
    pub reason: String,
    /// `None` if the plugin was not found.
    pub path: Option<String>,
    pub version: Option<String>,
    /// The CNI versions that the plugin supports. `None` if it was not asked, or gave no answer.
    pub cni_versions: Option<Vec<String>>,
}
