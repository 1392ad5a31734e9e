//! The settings whose value is one of a few words.

use strum::EnumString;

/// `--trial`.
#[derive(Clone, Copy, Debug, Default, PartialEq, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum TrialMode {
    #[default]
    Auto,
    Require,
    Off,
}

/// `--peer-check`.
#[derive(Clone, Copy, Debug, EnumString, PartialEq)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum PeerCheck {
    Off,
    Report,
    Gate,
}
