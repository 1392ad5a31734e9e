//! Limits on the configs that the settings name, which keep a run within its pod's memory.
//!
//! A parsed value takes up to a hundred times the room of its text, and a change holds several
//! generations at once. A recorded config is not held to these limits, so every record opens.

use super::abridge;
use super::config::NetworkConfig;

const MAX_BYTES: usize = 512 << 10;
const MAX_VALUES: usize = 10_000;
const MAX_PLUGINS: usize = 64;

/// How many bytes and JSON values the configs of one run have used so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigBudget {
    bytes: usize,
    values: usize,
}

impl ConfigBudget {
    /// Adds one more config to the totals, and fails if they pass a limit. Call it before the
    /// config is parsed. The error completes the sentence "it ...".
    pub fn spend(&mut self, text: &str) -> Result<(), String> {
        self.bytes += text.len();
        self.values += abridge::count_values(text.as_bytes());
        if self.bytes > MAX_BYTES {
            return Err("is past the limit of 512 KiB for all configs together".into());
        }
        if self.values > MAX_VALUES {
            return Err("is past the limit of 10,000 JSON values for all configs together".into());
        }
        Ok(())
    }
}

/// Returns true if this file alone is past the limit on JSON values, so that it must not be parsed
/// whole.
pub fn has_too_many_values(bytes: &[u8]) -> bool {
    abridge::count_values(bytes) > MAX_VALUES
}

/// Fails if the chain has more entries than the limit. The error completes the sentence "it ...".
pub fn check_chain_length(network: &NetworkConfig) -> Result<(), String> {
    if network.plugins.len() > MAX_PLUGINS {
        return Err(format!("has more than the limit of {MAX_PLUGINS} plugins"));
    }
    Ok(())
}
