//! What `doctor` reports.

use serde::Serialize;

use super::finding::{Finding, Note};
use crate::peers::GateStatus;

/// Its fields are the public JSON, unless they are marked as skipped.
#[derive(Default, Serialize)]
pub struct DoctorReport {
    pub healthy: bool,
    /// Why the latest settings are not in force, if they were refused.
    pub refused: Option<String>,
    #[serde(flatten)]
    pub gate: GateStatus,
    pub conf_dir: String,
    pub bin_dirs: Vec<String>,
    pub configs: Vec<ConfigView>,
    pub runtimes: Vec<RuntimeView>,
    pub chain: Vec<PluginView>,
    pub findings: Vec<Finding>,
    pub notes: Vec<Note>,
    pub checked: Vec<&'static str>,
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
    /// What they reached, in short phrases such as "2 of 2 peers at 1450 bytes".
    pub passed: Vec<String>,
}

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
    pub config: Option<String>,
    pub reason: String,
    /// Whether this one is known to run the pods.
    #[serde(skip)]
    pub is_live: bool,
}

#[derive(Serialize)]
pub struct PluginView {
    pub name: String,
    pub reason: String,
    pub path: Option<String>,
    pub version: Option<String>,
    pub cni_versions: Option<Vec<String>>,
}
