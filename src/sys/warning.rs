//! Things an operator should know that do not fail a run.

use serde::Serialize;
use strum::{Display, VariantNames};

/// The class of a warning. Its name is public, as `warnings[].kind`.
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
    NotTried,
    NetworkInUse,
    Regression,
    PluginHidden,
    NoCniVersion,
    RuntimeCniVersion,
    RuntimeUnknown,
    OtherDefaultNetwork,
    RuntimeNotWatching,
}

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

    pub fn log(&self) {
        tracing::warn!(kind = %self.kind, "{}", crate::sys::text::printable(&self.message));
    }
}
