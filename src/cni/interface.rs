//! What the entries of a chain do on the node's side: the bridges, ranges and links that they use.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::FLANNEL;
use super::config::{NetworkConfig, field, plugin_type};
use super::subnet_file::SubnetFile;

/// One entry as the plugin that does its work sees it: for `flannel`, that is its delegate.
pub struct Interface<'a> {
    pub plugin: &'a str,
    settings: &'a Value,
    pub ipam: &'a Value,
    pub is_flannel: bool,
    subnet_file: Option<&'a SubnetFile>,
}

/// Addresses that host-local hands out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressRange {
    pub subnet: IpNet,
    pub gateway: IpAddr,
    pub first: IpAddr,
    pub last: IpAddr,
}

pub fn interfaces<'a>(
    config: &'a NetworkConfig,
    subnet_file: Option<&'a SubnetFile>,
) -> Vec<Interface<'a>> {
    let interface = |entry: &'a Value| {
        let is_flannel = plugin_type(entry) == FLANNEL;
        let settings = if is_flannel {
            field(entry, "delegate").unwrap_or(&Value::Null)
        } else {
            entry
        };
        let plugin = if plugin_type(settings).is_empty() {
            "bridge"
        } else {
            plugin_type(settings)
        };
        Interface {
            plugin,
            settings,
            ipam: field(entry, "ipam").unwrap_or(&Value::Null),
            is_flannel,
            subnet_file,
        }
    };
    config.plugins.iter().map(interface).collect()
}

impl<'a> Interface<'a> {
    pub fn setting(&self, key: &str) -> Option<&'a Value> {
        field(self.settings, key).filter(|value| !value.is_null())
    }

    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.setting(key)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.setting(key) == Some(&Value::Bool(true))
    }

    pub fn ipam_plugin(&self) -> &'a str {
        if self.is_flannel && plugin_type(self.ipam).is_empty() {
            "host-local"
        } else {
            plugin_type(self.ipam)
        }
    }

    pub fn bridge(&self) -> Option<&'a str> {
        (self.plugin == "bridge").then(|| self.text("bridge").unwrap_or("cni0"))
    }

    /// Whether the node takes the pods' gateway address, and so routes for them.
    pub fn is_gateway(&self) -> bool {
        let by_default = self.is_flannel && self.setting("isGateway").is_none();
        self.plugin == "ptp"
            || (self.plugin == "bridge"
                && (by_default || self.is_on("isGateway") || self.is_on("isDefaultGateway")))
    }

    /// The bridge, if it gets the gateway's address itself. With a VLAN, that goes on a link of its
    /// own.
    pub fn gateway_bridge(&self) -> Option<&'a str> {
        let has_vlan = self.setting("vlan").is_some_and(|vlan| *vlan != 0);
        if self.is_gateway() && !has_vlan {
            self.bridge()
        } else {
            None
        }
    }

    pub fn masquerades(&self) -> bool {
        let by_default = self.is_flannel && self.subnet_file.is_some_and(|file| !file.masquerades);
        matches!(self.plugin, "bridge" | "ptp")
            && self
                .setting("ipMasq")
                .map_or(by_default, |_| self.is_on("ipMasq"))
    }

    pub fn mtu(&self) -> Option<u32> {
        let from_flanneld = if self.is_flannel {
            self.subnet_file.map(|file| file.mtu)
        } else {
            None
        };
        self.setting("mtu")
            .and_then(|mtu| mtu.as_u64()?.try_into().ok())
            .or(from_flanneld)
            .filter(|mtu| *mtu > 0)
    }

    /// The firewall plugin does that with iptables, whichever its back end.
    pub fn isolates_bridges(&self) -> bool {
        self.text("ingressPolicy").is_some_and(|it| it != "open")
    }

    /// The programs that it runs for every pod, to write firewall rules.
    pub fn firewall_tools(&self) -> Vec<&'static str> {
        let mut tools = Vec::new();
        let has_ipv6 = self
            .range_sets()
            .concat()
            .iter()
            .any(|range| range.gateway.is_ipv6());
        let uses_nft = self.text("ipMasqBackend") == Some("nftables");
        let filters = self.plugin == "firewall"
            && (self.text("backend") != Some("firewalld") || self.isolates_bridges());
        if (self.masquerades() && !uses_nft) || filters {
            tools.push("iptables");
            tools.extend((has_ipv6 || filters).then_some("ip6tables"));
        }
        if (self.masquerades() && uses_nft)
            || (self.plugin == "bridge" && self.is_on("macspoofchk"))
        {
            tools.push("nft");
        }
        tools
    }

    /// A pod gets one address from each set. Ranges that do not parse are left out: the plugin
    /// refuses those.
    pub fn range_sets(&self) -> Vec<Vec<AddressRange>> {
        if self.ipam_plugin() != "host-local" {
            return Vec::new();
        }
        let mut sets: Vec<Vec<AddressRange>> =
            vec![AddressRange::parse(self.ipam).into_iter().collect()];
        if self.is_flannel {
            let subnets = self.subnet_file.iter().flat_map(|file| &file.subnets);
            sets.extend(subnets.map(|subnet| AddressRange::whole(*subnet).into_iter().collect()));
        } else {
            for set in field(self.ipam, "ranges")
                .and_then(Value::as_array)
                .into_iter()
                .flatten()
            {
                sets.push(
                    set.as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(AddressRange::parse)
                        .collect(),
                );
            }
        }
        sets.retain(|set| !set.is_empty());
        sets
    }
}

impl AddressRange {
    fn whole(subnet: IpNet) -> Option<Self> {
        let mut hosts = subnet
            .hosts()
            .filter(|address| *address != subnet.network());
        let first = hosts.next()?;
        Some(Self {
            subnet: subnet.trunc(),
            gateway: first,
            first,
            last: hosts.next_back()?,
        })
    }

    fn parse(range: &Value) -> Option<Self> {
        let whole = Self::whole(field(range, "subnet")?.as_str()?.parse().ok()?)?;
        let address = |key| field(range, key)?.as_str()?.parse().ok();
        Some(Self {
            gateway: address("gateway").unwrap_or(whole.gateway),
            first: address("rangeStart").unwrap_or(whole.first),
            last: address("rangeEnd").unwrap_or(whole.last),
            ..whole
        })
    }

    /// The address that the bridge gets.
    pub fn gateway_address(&self) -> IpNet {
        IpNet::new(self.gateway, self.subnet.prefix_len()).unwrap_or(self.subnet)
    }
}
