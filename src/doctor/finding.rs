//! What `doctor` can find.

use serde::Serialize;
use strum::{Display, EnumIter, VariantNames};

use super::remedy::Remedy;

/// In the order in which their remedies must be applied. Its name is public, as `findings[].code`.
#[derive(
    Clone, Copy, Debug, Display, EnumIter, Eq, Ord, PartialEq, PartialOrd, Serialize, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FindingCode {
    DiskFull,
    RuntimeSettings,
    RuntimeDirectories,
    NoConfig,
    ListUnderConfName,
    BrokenConfig,
    ShadowedConfig,
    BrokenSubdirectory,
    MissingReference,
    RuntimeCniVersion,
    RuntimeNotWatching,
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
    InputDropped,
    MasqueradeMissing,
    BridgeNetfilterOff,
    TunnelDown,
    TunnelRange,
    MtuTooLarge,
    RangeOverlap,
    PeerRouteMissing,
    PeerUnreachable,
    PathMtu,
    PodUnreachable,
    NoEgress,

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
    /// New pods still get a working network.
    Warning,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Finding {
    pub code: FindingCode,
    pub severity: Severity,
    pub evidence: String,
    pub remedy: Remedy,
}

/// Advice that is no fault.
#[derive(PartialEq, Serialize)]
pub struct Note {
    pub code: FindingCode,
    pub text: String,
}

impl FindingCode {
    pub fn severity(self) -> Severity {
        use FindingCode::*;

        match self {
            DiskFull
            | RuntimeSettings
            | RuntimeDirectories
            | NoConfig
            | ListUnderConfName
            | BrokenConfig
            | ShadowedConfig
            | BrokenSubdirectory
            | MissingReference
            | RuntimeCniVersion
            | RuntimeNotWatching
            | PluginMissing
            | PluginEmpty
            | PluginTruncated
            | PluginWrongArchitecture
            | PluginNotExecutable
            | PluginNoexec
            | PluginFails
            | PluginCniVersion
            | SubnetFileMissing
            | SubnetFileIncomplete
            | SubnetFileInvalid
            | TrialFailed
            | FirewallToolMissing
            | AddressFamilyOff
            | BridgeClash
            | BridgeDown
            | LeasesExhausted
            | ForwardingOff
            | ForwardDropped
            | InputDropped
            | MasqueradeMissing
            | BridgeNetfilterOff
            | TunnelDown
            | TunnelRange
            | MtuTooLarge
            | RangeOverlap
            | PeerRouteMissing
            | PeerUnreachable
            | PathMtu
            | PodUnreachable
            | NoEgress => Severity::Error,
            UnfinishedRun | Contested | Drift | EmptyStateFile | NoCniVersion | LeasesLow
            | PodsOnOtherNetwork | PluginHidden | PluginAdvisory | FallbackConfig => {
                Severity::Warning
            }
        }
    }

    /// Whether a trial pod would only fail for it.
    pub fn would_fail_trial(self) -> bool {
        use FindingCode::*;

        matches!(
            self,
            PluginMissing
                | PluginEmpty
                | PluginTruncated
                | PluginWrongArchitecture
                | PluginNotExecutable
                | PluginNoexec
                | PluginFails
                | PluginCniVersion
                | SubnetFileMissing
                | SubnetFileIncomplete
                | SubnetFileInvalid
                | AddressFamilyOff
        )
    }
}

impl Finding {
    pub fn new(code: FindingCode, evidence: String, remedy: Remedy) -> Self {
        Self {
            code,
            severity: code.severity(),
            evidence,
            remedy,
        }
    }
}
