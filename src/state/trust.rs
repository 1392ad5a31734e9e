//! What vouched for an archive's digest.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Trust {
    /// A digest in the settings.
    Pin,
    /// The digests built into this binary.
    Catalog,
    /// A `.sha256` beside a local archive.
    LocalChecksum,
    /// A `.sha256` from the server. It proves that the transfer was whole, not who made the archive.
    NetworkChecksum,
    /// What a later release recorded. It is carried along as it is.
    #[serde(untagged)]
    #[strum(to_string = "{0}")]
    Unknown(String),
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_is_stored_as_it_is_shown_even_if_unknown() {
        for (text, trust) in [
            ("network-checksum", Trust::NetworkChecksum),
            ("signature", Trust::Unknown("signature".into())),
        ] {
            assert_eq!(Trust::deserialize(json!(text)).unwrap(), trust);
            assert_eq!(json!(trust), text);
            assert_eq!(trust.to_string(), text);
        }
    }
}
