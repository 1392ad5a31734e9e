//! What `doctor` can find.

use serde::Serialize;
use strum::{Display, EnumIter, VariantNames};

/// In the order in which their remedies must be applied. Its name is public, as `findings[].code`.
#[derive(
    Clone, Copy, Debug, Display, EnumIter, Eq, Ord, PartialEq, PartialOrd, Serialize, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    DiskFull,
    RuntimeSettings,
    RuntimeDirectories,
    NoConfig,
    ListUnderConfName,
    BrokenConfig,
    ShadowedConfig,
    BrokenSubdirectory,
    MissingReference,
    PluginMissing,
    PluginEmpty,
    PluginTruncated,
    PluginWrongArchitecture,
    PluginNotExecutable,
    PluginNoexec,
    PluginFails,
    PluginCniVersion,
    SubnetFileMissing,
    SubnetFileIncomplete,
    SubnetFileInvalid,
    TrialFailed,
    FirewallToolMissing,
    AddressFamilyOff,
    BridgeClash,
    BridgeDown,
    LeasesExhausted,
    ForwardingOff,
    ForwardDropped,
    BridgeNetfilterOff,
    TunnelDown,
    TunnelRange,
    MtuTooLarge,
    // From here on, new pods still get a working network.
    UnfinishedRun,
    Contested,
    Drift,
    EmptyStateFile,
    NoCniVersion,
    LeasesLow,
    PodsOnOtherNetwork,
    PluginHidden,
    PluginAdvisory,
    FallbackConfig,
}

#[derive(Clone, Copy, Debug, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// New pods fail, join the wrong network, or lose traffic.
    Error,
    Warning,
}

#[derive(PartialEq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub evidence: String,
    /// A command for the node's plain `sh`, with any explanation as a comment.
    pub remedy: String,
}

/// Advice that is no fault.
#[derive(PartialEq, Serialize)]
pub struct Note {
    pub code: Code,
    pub text: String,
}

impl Finding {
    pub fn new(code: Code, evidence: String, remedy: String) -> Self {
        let severity = if code < Code::UnfinishedRun {
            Severity::Error
        } else {
            Severity::Warning
        };
        Self {
            code,
            severity,
            evidence,
            remedy,
        }
    }
}
