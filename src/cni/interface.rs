//! Says what the entries of a chain do on the node's side: which bridges, address ranges and
//! firewall programs they use.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde_json::Value;

use super::FLANNEL;
use super::config::{NetworkConfig, field, plugin_type};
use super::subnet_file::SubnetFile;

const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";

/// One entry of a chain, as the plugin that does its work sees it. For a `flannel` entry that
/// plugin is the delegate, with the defaults that flannel gives it.
pub struct Interface<'a> {
    /// The type of the plugin that does the work.
    pub plugin: &'a str,
    /// That plugin's fields: the entry itself, or flannel's `delegate`.
    settings: &'a Value,
    /// The entry's `ipam` object, or JSON null if it has none.
    pub ipam: &'a Value,
    pub is_flannel: bool,
    subnet_file: Option<&'a SubnetFile>,
}

/// A range of addresses that host-local hands out, from `first` to `last` inclusive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressRange {
    pub subnet: IpNet,
    pub gateway: IpAddr,
    pub first: IpAddr,
    pub last: IpAddr,
}

/// Returns an `Interface` for each entry of the chain, in order. A flannel entry takes its ranges
/// and some of its defaults from `subnet_file`.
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

/// Returns whether the traffic of pods on `config` is masqueraded when it leaves the cluster, or
/// `None` if that cannot be told. flanneld may do it in the plugin's place, as `subnet_file` says.
pub fn is_masqueraded(config: &NetworkConfig, subnet_file: Option<&SubnetFile>) -> Option<bool> {
    let entries = interfaces(config, subnet_file);
    let first = entries.first()?;
    if entries.iter().any(Interface::masquerades) {
        return Some(true);
    }
    // With `ipMasq` unset, flannel's delegate masquerades whenever flanneld does not.
    if first.is_flannel && subnet_file.is_none() {
        return first.setting("ipMasq").is_none().then_some(true);
    }
    let is_done_by_flanneld = subnet_file.is_some_and(|file| {
        let is_in_cluster =
            |range: &AddressRange| file.networks.iter().any(|all| all.contains(&range.subnet));
        file.masquerades && first.range_sets().concat().iter().any(is_in_cluster)
    });
    first.is_gateway().then_some(is_done_by_flanneld)
}

impl NetworkConfig {
    /// Returns the directory in which host-local records the addresses that it hands out for this
    /// network.
    pub fn lease_dir(&self) -> PathBuf {
        let mut named = self
            .plugins
            .iter()
            .filter_map(|plugin| field(field(plugin, "ipam")?, "dataDir")?.as_str());
        let data_dir = named
            .find(|dir| !dir.is_empty())
            .unwrap_or(DEFAULT_DATA_DIR);
        Path::new(data_dir).join(self.name())
    }

    /// Returns the names of the plugins that the chain's flannel entry calls, if it has one.
    pub fn flannel_delegates(&self) -> Vec<String> {
        let entries = interfaces(self, None).into_iter();
        entries
            .filter(|entry| entry.is_flannel)
            .flat_map(|entry| [entry.plugin.into(), entry.ipam_plugin().into()])
            .collect()
    }

    /// Returns the MTU that pods get, if the config or `subnet_file` says. The last entry that sets
    /// one, such as `tuning`, has the last word.
    pub fn pod_mtu(&self, subnet_file: Option<&SubnetFile>) -> Option<u32> {
        let entries = interfaces(self, subnet_file);
        entries.iter().rev().find_map(Interface::mtu)
    }

    /// Returns the ranges from which host-local gives pods their addresses.
    pub fn ranges(&self, subnet_file: Option<&SubnetFile>) -> Vec<AddressRange> {
        let entries = interfaces(self, subnet_file).into_iter();
        entries
            .flat_map(|entry| entry.range_sets().concat())
            .collect()
    }
}

impl<'a> Interface<'a> {
    /// Returns the plugin's field `key`. A JSON null counts as not set.
    pub fn setting(&self, key: &str) -> Option<&'a Value> {
        field(self.settings, key).filter(|value| !value.is_null())
    }

    /// Returns the plugin's field `key` if it is a string that is not empty.
    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.setting(key)?.as_str().filter(|text| !text.is_empty())
    }

    /// Returns true if the plugin's field `key` is set to `true`.
    pub fn is_on(&self, key: &str) -> bool {
        self.setting(key) == Some(&Value::Bool(true))
    }

    /// Returns the type of the IPAM plugin, or an empty string if there is none. Flannel's default
    /// is `host-local`.
    pub fn ipam_plugin(&self) -> &'a str {
        if self.is_flannel && plugin_type(self.ipam).is_empty() {
            "host-local"
        } else {
            plugin_type(self.ipam)
        }
    }

    /// Returns the name of the bridge that pods join, or `None` if the plugin is not `bridge`.
    pub fn bridge(&self) -> Option<&'a str> {
        (self.plugin == "bridge").then(|| self.text("bridge").unwrap_or("cni0"))
    }

    /// Returns true if the node takes the pods' gateway address, and so routes for them.
    pub fn is_gateway(&self) -> bool {
        let by_default = self.is_flannel && self.setting("isGateway").is_none();
        let wants_gateway = by_default || self.is_on("isGateway") || self.is_on("isDefaultGateway");
        self.plugin == "ptp" || (self.plugin == "bridge" && wants_gateway)
    }

    /// Returns the name of the bridge if the bridge itself gets the gateway address. With a VLAN it
    /// does not, since the address then goes on a link of its own.
    pub fn gateway_bridge(&self) -> Option<&'a str> {
        let has_vlan = self.setting("vlan").is_some_and(|vlan| *vlan != 0);
        if self.is_gateway() && !has_vlan {
            self.bridge()
        } else {
            None
        }
    }

    /// Returns true if the plugin writes rules to masquerade the pods' traffic. Unless `ipMasq` is
    /// set, flannel's delegate does so exactly when the subnet file says that flanneld does not.
    pub fn masquerades(&self) -> bool {
        let by_default = self.is_flannel && self.subnet_file.is_some_and(|file| !file.masquerades);
        matches!(self.plugin, "bridge" | "ptp")
            && self
                .setting("ipMasq")
                .map_or(by_default, |_| self.is_on("ipMasq"))
    }

    /// Returns the MTU that the entry sets or, for flannel, that the subnet file gives. `None`
    /// leaves the choice to the plugin.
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

    /// Returns true if the entry sets an `ingressPolicy` other than `open`. The firewall plugin
    /// enforces such a policy with iptables, whichever back end it uses otherwise.
    pub fn isolates_bridges(&self) -> bool {
        self.text("ingressPolicy")
            .is_some_and(|policy| policy != "open")
    }

    /// Returns the programs that the plugin runs for every pod to write firewall rules.
    pub fn firewall_tools(&self) -> Vec<&'static str> {
        let mut tools = Vec::new();
        let has_ipv6 = self
            .range_sets()
            .concat()
            .iter()
            .any(|range| range.gateway.is_ipv6());
        let uses_nft = self.text("ipMasqBackend") == Some("nftables");
        let masquerades_with_iptables = self.masquerades() && !uses_nft;
        let masquerades_with_nft = self.masquerades() && uses_nft;
        let filters_with_iptables = self.plugin == "firewall"
            && (self.text("backend") != Some("firewalld") || self.isolates_bridges());
        if masquerades_with_iptables || filters_with_iptables {
            tools.push("iptables");
            tools.extend((has_ipv6 || filters_with_iptables).then_some("ip6tables"));
        }
        let checks_mac_spoofing = self.plugin == "bridge" && self.is_on("macspoofchk");
        if masquerades_with_nft || checks_mac_spoofing {
            tools.push("nft");
        }
        tools
    }

    /// Returns the subnets of the addresses that the `static` IPAM plugin gives every pod.
    pub fn static_subnets(&self) -> impl Iterator<Item = IpNet> {
        let addresses = field(self.ipam, "addresses").and_then(Value::as_array);
        let subnet = |entry| {
            Some(
                field(entry, "address")?
                    .as_str()?
                    .parse::<IpNet>()
                    .ok()?
                    .trunc(),
            )
        };
        addresses.into_iter().flatten().filter_map(subnet)
    }

    /// Returns host-local's sets of ranges, or none for another IPAM plugin. A pod gets one address
    /// from each set, and no set is empty. Ranges that do not parse are left out, since the plugin
    /// refuses them.
    pub fn range_sets(&self) -> Vec<Vec<AddressRange>> {
        if self.ipam_plugin() != "host-local" {
            return Vec::new();
        }
        let mut sets: Vec<Vec<AddressRange>> =
            vec![AddressRange::parse(self.ipam).into_iter().collect()];
        if self.is_flannel {
            let subnets = self.subnet_file.iter().flat_map(|file| &file.subnets);
            sets.extend(
                subnets.map(|subnet| AddressRange::whole_subnet(*subnet).into_iter().collect()),
            );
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
    /// Returns the range of all host addresses in `subnet`, with the first as the gateway. Returns
    /// `None` if the subnet has fewer than two.
    fn whole_subnet(subnet: IpNet) -> Option<Self> {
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

    /// Reads one of host-local's ranges. A missing `gateway`, `rangeStart` or `rangeEnd` takes its
    /// default from the subnet.
    fn parse(range: &Value) -> Option<Self> {
        let whole_subnet = Self::whole_subnet(field(range, "subnet")?.as_str()?.parse().ok()?)?;
        let address = |key| field(range, key)?.as_str()?.parse().ok();
        Some(Self {
            gateway: address("gateway").unwrap_or(whole_subnet.gateway),
            first: address("rangeStart").unwrap_or(whole_subnet.first),
            last: address("rangeEnd").unwrap_or(whole_subnet.last),
            ..whole_subnet
        })
    }

    /// Returns true if host-local may give `address` to a pod. It never hands out the gateway.
    pub fn hands_out(&self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address) && address != self.gateway
    }

    /// Returns how many addresses host-local can hand out.
    pub fn size(&self) -> u128 {
        let number = |address: IpAddr| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let has_gateway = (self.first..=self.last).contains(&self.gateway);
        number(self.last)
            .saturating_add(1)
            .saturating_sub(number(self.first))
            .saturating_sub(has_gateway.into())
    }

    /// Returns the address that the bridge gets: the gateway, with the subnet's prefix length.
    pub fn gateway_address(&self) -> IpNet {
        IpNet::new(self.gateway, self.subnet.prefix_len()).unwrap_or(self.subnet)
    }
}
