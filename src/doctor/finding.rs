//! Findings and notes, with their codes and severities.

use serde::Serialize;
use strum::{Display, EnumIter, VariantNames};

use super::remedy::Remedy;
use crate::sys::Family;

/// The kind of a finding. A variant's name is public, as `findings[].code`.
///
/// The variants are in the order in which their remedies must be applied, and the report lists
/// findings of one severity in that order.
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
    RuntimeNotReady,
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
    DuplicateAddress,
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
    ServiceUnreachable,
    DnsUnreachable,
    HostPortBroken,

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

/// How much a finding harms pods. Errors sort ahead of warnings.
#[derive(Clone, Copy, Debug, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// New pods fail, join the wrong network, or lose traffic.
    Error,
    /// New pods still get a working network.
    Warning,
}

/// A fault of the node, with the command that fixes it.
#[derive(Clone, PartialEq, Serialize)]
pub struct Finding {
    pub code: FindingCode,
    pub severity: Severity,
    /// What was seen, and what that does to pods.
    pub evidence: String,
    pub remedy: Remedy,
    /// The address family of the lost peers, so that a later check can add the cause of their loss.
    #[serde(skip)]
    pub peer_family: Option<Family>,
    /// True if the finding only predicts that pods' packets to other nodes are lost, so that peers
    /// which answer at full size disprove it.
    #[serde(skip)]
    pub is_disproved_by_peers: bool,
}

/// Advice that is no fault, and leaves the node healthy.
#[derive(PartialEq, Serialize)]
pub struct Note {
    pub code: FindingCode,
    pub text: String,
}

impl FindingCode {
    /// Returns the usual severity of this code. A check may lower it for one finding.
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
            | RuntimeNotReady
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
            | DuplicateAddress
            | ServiceUnreachable
            | DnsUnreachable
            | HostPortBroken
            | NoEgress => Severity::Error,
            UnfinishedRun | Contested | Drift | EmptyStateFile | NoCniVersion | LeasesLow
            | PodsOnOtherNetwork | PluginHidden | PluginAdvisory | FallbackConfig => {
                Severity::Warning
            }
        }
    }

    /// Returns true if this fault alone would fail a trial pod, so that a trial would show nothing
    /// new.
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
    /// Makes a finding with the usual severity of its code.
    pub fn new(code: FindingCode, evidence: String, remedy: Remedy) -> Self {
        Self {
            code,
            severity: code.severity(),
            evidence,
            remedy,
            peer_family: None,
            is_disproved_by_peers: matches!(
                code,
                FindingCode::TunnelDown | FindingCode::TunnelRange
            ),
        }
    }
}
