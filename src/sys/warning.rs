//! Things an operator should know that do not fail a run.

use serde::Serialize;
use strum::{Display, VariantNames};

/// The class of a warning. Its name is public, as `warnings[].kind`, and is listed in
/// docs/interface.md.
#[derive(Clone, Copy, Debug, Display, Eq, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum WarningKind {
    Unpinned,
    Downgrade,
    NotProbed,
    Shadowed,
    ConfigsBehind,
    ConfigWaiting,
    ChainedPluginMissing,
    PluginLeft,
    OddFile,
    Discarded,
    NotSaved,
    Forced,
    KeptLastGood,
    RecordDamaged,
    Recovered,
    RuntimeDirectories,
    SettingsWillReturn,
    SelinuxLabel,
    SettingsDropped,
    EmptySettingsFile,
    SourceChanged,
    ConflistLeft,
    NotTried,
    NetworkInUse,
    Regression,
    RecreatePods,
    OtherNetwork,
    PluginHidden,
    NoCniVersion,
    RuntimeCniVersion,
    RuntimeUnknown,
    OtherDefaultNetwork,
    RuntimeNotWatching,
}

/// Something that the operator should know, although the run goes on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Warning {
    pub kind: WarningKind,
    pub message: String,
}

impl Warning {
    pub fn new(kind: WarningKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// Writes the warning to the log, with control characters escaped.
    pub fn log(&self) {
        tracing::warn!(kind = %self.kind, "{}", crate::sys::text::printable(&self.message));
    }
}
