//! The plugins and configs that other programs put on a random node.

use serde_json::{Value, json};

use crate::support::*;

/// The name of the network in most foreign configs.
pub const THEIR_NETWORK: &str = "theirs";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Plugin,
    /// A plugin that supports only CNI 0.3.1.
    OutdatedPlugin,
    /// A plugin with the very bytes of the old release.
    ReleasedPlugin,
    /// Another network, with this plugin type.
    Network(&'static str),
    /// Somebody's flannel config with our network's name.
    Flannel,
    /// A network that is named as its file is, like our further networks.
    Namesake,
    /// Multus, with our conflist as its cluster network.
    Multus,
    /// Multus, with a copy of a config that is not ours.
    OutdatedMultus,
    /// Text that is neither a program nor JSON.
    Garbage,
}

impl Content {
    /// Returns the text for a file called `name`. The serial number makes each file recognisable
    /// wherever it ends up.
    pub fn text(self, name: &str, serial: usize) -> String {
        let config = |network: &str, mut entry: Value| {
            entry["serial"] = serial.into();
            let body = if name.ends_with(".conflist") {
                json!({"plugins": [entry]})
            } else {
                entry
            };
            live::with(json!({"name": network, "cniVersion": "0.3.1"}), body).to_string()
        };
        match self {
            Self::Plugin => plugin(name, &format!("v9.0.{serial}")),
            Self::OutdatedPlugin => {
                plugin(name, &format!("v9.0.{serial}")).replace(r#","1.0.0","1.1.0""#, "")
            }
            Self::ReleasedPlugin => plugin(name, OLD),
            Self::Network(plugin) => config(THEIR_NETWORK, json!({"type": plugin})),
            Self::Flannel => config("cbr0", json!({"type": "flannel"})),
            Self::Namesake => config(name, json!({"type": "bridge"})),
            Self::Multus => {
                let ours = format!("/{CONF}/{OURS}");
                config(
                    THEIR_NETWORK,
                    json!({"type": "multus", "clusterNetwork": ours}),
                )
            }
            Self::OutdatedMultus => {
                let copy = json!({"name": "before", "cniVersion": "0.3.1", "type": "vendor"});
                config(
                    THEIR_NETWORK,
                    json!({"type": "multus", "delegates": [copy]}),
                )
            }
            Self::Garbage => format!("garbage number {serial}\n"),
        }
    }
}
