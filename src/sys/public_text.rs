//! Text for those who are not root on the node: the history, the probes, systemd's status line and
//! the Node's condition. Those take only this type.
//!
//! A variable's value may be a secret, and so may a config that a plugin quotes. No escaping makes
//! such text harmless, so it is left out. The log, which only root reads, has all of it.

use std::fmt;

use super::text;

/// One line of bounded length, with no value and no words of a plugin in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PublicText(String);

impl PublicText {
    /// For our own words, with names of files and figures. Nothing from inside a config may be
    /// passed here unless it is known to hold no value.
    pub fn vetted(words: impl AsRef<str>) -> Self {
        Self(text::excerpt(&text::printable(words.as_ref())))
    }

    /// With a few words of our own in front.
    pub fn after(&self, lead: impl fmt::Display) -> Self {
        Self::vetted(format!("{lead}: {self}"))
    }
}

impl fmt::Display for PublicText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
