//! The subnet file that flanneld writes, read as the `flannel` plugin reads it.

use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde_json::Value;

use super::config::{NetworkConfig, field};
use crate::sys::text;

pub const DEFAULT_SUBNET_FILE: &str = "/run/flannel/subnet.env";

/// The parsed content of flanneld's `subnet.env`.
#[derive(Clone, Debug, PartialEq)]
pub struct SubnetFile {
    /// The cluster's pod ranges.
    pub networks: Vec<IpNet>,
    /// This node's pod ranges, one for each address family.
    pub subnets: Vec<IpNet>,
    pub mtu: u32,
    /// Whether flanneld masquerades, so that the bridge plugin need not.
    pub masquerades: bool,
    /// The file as it was read.
    pub text: String,
}

/// Why a subnet file cannot be used.
#[derive(Clone, Debug, PartialEq)]
pub enum SubnetFileError {
    /// These required keys, joined by commas, are missing or empty.
    Lacks(String),
    /// A value does not parse. The text completes the sentence "it ...".
    Invalid(String),
}

/// The IPv4 lines of a typical subnet file, to fill templates with where there is no node.
pub const MADE_UP_IPV4: &str = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.0.1/24\nFLANNEL_MTU=1280\nFLANNEL_IPMASQ=true\n";
/// The IPv6 lines that go with `MADE_UP_IPV4`.
pub const MADE_UP_IPV6: &str =
    "FLANNEL_IPV6_NETWORK=fd00:10:244::/56\nFLANNEL_IPV6_SUBNET=fd00:10:244::1/64\n";

/// Returns the text of a subnet file for a trial, with ranges that the text `config` does not name.
/// They come from the address blocks that are set aside for tests.
pub fn made_up_subnet_file(config: &str, has_ipv6: bool) -> String {
    let is_free = |number: &u8| {
        !config.contains(&format!("198.19.{number}."))
            && !config.contains(&format!("2001:db8:{number}:"))
    };
    let number = (1..=u8::MAX).find(is_free).unwrap_or(0);
    let mut text = format!(
        "FLANNEL_NETWORK=198.19.{number}.0/24\nFLANNEL_SUBNET=198.19.{number}.1/25\n\
         FLANNEL_MTU=1280\nFLANNEL_IPMASQ=true\n"
    );
    if has_ipv6 {
        text += &format!(
            "FLANNEL_IPV6_NETWORK=2001:db8:{number}::/56\nFLANNEL_IPV6_SUBNET=2001:db8:{number}::1/64\n"
        );
    }
    text
}

/// Returns the path at which the config's `flannel` entry looks for the subnet file, or `None` if
/// there is no such entry.
pub fn subnet_file_path(config: &NetworkConfig) -> Option<PathBuf> {
    let named = field(config.flannel()?, "subnetFile").and_then(Value::as_str);
    Some(Path::new(named.unwrap_or(DEFAULT_SUBNET_FILE)).into())
}

impl SubnetFile {
    /// Parses the text of a subnet file. It must give a network and a subnet, in either address
    /// family, and also the MTU and whether flanneld masquerades.
    pub fn parse(text: &str) -> Result<Self, SubnetFileError> {
        // Of a repeated key the last counts.
        let value = |key: &str| {
            text.lines()
                .rev()
                .find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
        };
        let is_set = |key: &str| value(key).is_some_and(|value| !value.trim().is_empty());
        let lacking = ["NETWORK", "SUBNET", "MTU", "IPMASQ"]
            .into_iter()
            .filter(|key| {
                !is_set(&format!("FLANNEL_{key}")) && !is_set(&format!("FLANNEL_IPV6_{key}"))
            });
        let lacking = text::list(lacking.map(|key| format!("FLANNEL_{key}")));
        if !lacking.is_empty() {
            return Err(SubnetFileError::Lacks(lacking));
        }

        let invalid = |key: &str, expected: &str| {
            SubnetFileError::Invalid(format!(
                "has {key}={}, which is not {expected}",
                text::excerpt(value(key).unwrap_or_default())
            ))
        };
        let ranges = |keys: [&str; 2]| {
            let mut ranges = Vec::new();
            for key in keys {
                for range in value(key).into_iter().flat_map(|list| list.split(',')) {
                    ranges.push(
                        range
                            .parse::<IpNet>()
                            .map_err(|_| invalid(key, "an address range"))?
                            .trunc(),
                    );
                }
            }
            Ok(ranges)
        };
        let mtu = value("FLANNEL_MTU")
            .and_then(|mtu| mtu.parse().ok())
            .filter(|mtu| matches!(mtu, 0 | 68..=65535));
        Ok(Self {
            networks: ranges(["FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK"])?,
            subnets: ranges(["FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"])?,
            mtu: mtu.ok_or_else(|| invalid("FLANNEL_MTU", "a number from 68 to 65535"))?,
            masquerades: value("FLANNEL_IPMASQ") == Some("true"),
            text: text.into(),
        })
    }

    /// Returns a subnet of this node that lies in none of the cluster's networks. The plugin
    /// accepts such a subnet, but no other node routes to it.
    pub fn stray_subnet(&self) -> Option<IpNet> {
        self.subnets
            .iter()
            .copied()
            .find(|subnet| !self.networks.iter().any(|network| network.contains(subnet)))
    }
}
