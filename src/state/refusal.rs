//! The note that the latest settings were refused. It stays until some settings are applied.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Refusal {
    /// The one that stayed in force. A release that knows no such note leaves it behind when it
    /// makes another generation.
    pub generation: Option<u64>,
    /// The error's kind and message, as the history has them: with no value of a variable.
    pub summary: String,
}
