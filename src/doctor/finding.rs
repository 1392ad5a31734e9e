//! What `doctor` can find.

use std::path::Path;

use serde::Serialize;
use strum::{Display, VariantNames};

/// In order of gravity. Its name is public, as `findings[].code`.
#[derive(Clone, Copy, Debug, Display, Eq, Ord, PartialEq, PartialOrd, Serialize, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    RuntimeDirectories,
    NoConfig,
    ListUnderConfName,
    BrokenConfig,
    ShadowedConfig,
    BrokenSubdirectory,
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
    PodsOnOtherNetwork,
    EmptyStateFile,
    UnfinishedRun,
    Contested,
    Drift,
    PluginHidden,
    PluginAdvisory,
    FallbackConfig,
}

#[derive(Clone, Copy, Debug, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// New pods fail, or join the wrong network.
    Error,
    Warning,
}

#[derive(PartialEq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub evidence: String,
    /// A shell command for the node, with any explanation as a comment.
    pub remedy: String,
}

impl Finding {
    pub fn new(code: Code, evidence: String, remedy: String) -> Self {
        let severity = if code < Code::PodsOnOtherNetwork { Severity::Error } else { Severity::Warning };
        Self { code, severity, evidence, remedy }
    }
}

/// One shell word, whatever a file is called.
pub fn quoted(word: impl AsRef<Path>) -> String {
    let bytes = word.as_ref().as_os_str().as_encoded_bytes();
    let text = word.as_ref().to_string_lossy();
    if !bytes.is_empty() && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte)) {
        text.into()
    } else if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        format!("'{}'", text.replace('\'', r"'\''"))
    } else {
        format!("$'{}'", bytes.escape_ascii())
    }
}

/// The command that makes a runtime pass over a file, and loses nothing.
pub fn disable(path: &Path) -> String {
    format!("mv {} {}", quoted(path), quoted(path.with_added_extension("disabled")))
}
