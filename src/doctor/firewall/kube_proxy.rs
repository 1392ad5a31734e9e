//! Finds the API's Service and the DNS Services in kube-proxy's rules, in its iptables and its
//! nftables mode. A cluster may have thousands of other Services, which are left out early.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::ruleset::{Firewall, UDP, unquoted_words};
use crate::node::Netlink;
use crate::sys::Family;

pub const API_SERVICE: &str = "default/kubernetes";
pub const DNS_PORT: u16 = 53;
/// The table of the nftables mode.
pub const TABLE: &str = "kube-proxy";
/// The chain of the iptables mode that has a rule for each Service: in `nat` if the Service has
/// endpoints, and else in `filter`.
pub const SERVICES_CHAIN: &str = "KUBE-SERVICES";

/// One port of a Service.
#[derive(Clone, Debug)]
pub struct Service {
    /// `namespace/name`.
    pub name: String,
    pub address: SocketAddr,
    pub has_endpoints: bool,
    /// The endpoints, in the nftables mode. In the other mode, `find_redirections` finds them.
    pub endpoints: Vec<SocketAddr>,
}

/// What the nftables mode's table says.
#[derive(Clone, Debug, Default)]
pub struct KubeProxyTable {
    services: Vec<Service>,
    /// The address of every endpoint of every Service.
    pub endpoint_addresses: BTreeSet<IpAddr>,
}

/// Returns the API's Service, and each Service that has the UDP port of DNS.
pub fn find_services(firewall: &Firewall) -> Vec<Service> {
    let chains = firewall
        .tables
        .iter()
        .filter_map(|table| table.chains.get(SERVICES_CHAIN));
    let lines = chains.flat_map(|chain| &chain.rules).map(|rule| &rule.name);
    let of_nftables = firewall
        .kube_proxy_table
        .iter()
        .flat_map(|table| &table.services);
    let of_iptables = lines
        .filter(|line| is_needed(line))
        .filter_map(|line| parse_service(line));
    of_nftables.cloned().chain(of_iptables).collect()
}

/// Returns false for a line of iptables that concerns only a Service which `doctor` does not call.
pub fn is_needed(line: &str) -> bool {
    let is_of_service = line.contains(" cluster IP\"") || line.contains(" endpoints\"");
    !is_of_service
        || line.contains("\"default/kubernetes:")
        || (line.contains("-p udp") && line.contains("--dport 53 "))
}

/// Returns true if the chain of this name has only rules for Services' node ports and outside
/// addresses. There may be thousands, so they are not read.
pub fn is_for_outside_addresses(chain: &str) -> bool {
    ["KUBE-EXT-", "KUBE-FW-", "KUBE-XLB-"]
        .iter()
        .any(|start| chain.starts_with(start))
}

/// Parses a rule whose comment is `NAME:PORT cluster IP`, or `NAME:PORT has no endpoints`.
fn parse_service(line: &str) -> Option<Service> {
    let words = unquoted_words(line);
    let value = |flag: &str| words.iter().skip_while(|word| *word != flag).nth(1);
    let (name, remark) = value("--comment")?.split_once(' ')?;
    let address = value("-d")?.split('/').next()?.parse().ok()?;
    let service = Service {
        name: name.split(':').next()?.into(),
        address: SocketAddr::new(address, value("--dport")?.parse().ok()?),
        has_endpoints: remark == "cluster IP",
        endpoints: Vec::new(),
    };
    (service.has_endpoints || remark.starts_with("has no")).then_some(service)
}

/// Reads the nftables mode's table from the kernel, given the names of its `chains`. `nft` would
/// take a second for each question on a large cluster, and the node may not have it.
///
/// A Service's chain is called `service-HASH-NAMESPACE/NAME/PROTOCOL/PORT`. Each endpoint's is
/// called `endpoint-HASH-`, followed by the same words and `__ADDRESS/PORT`.
pub fn read_table(family: Family, chains: &[String]) -> io::Result<KubeProxyTable> {
    let endpoints = Vec::from_iter(
        chains
            .iter()
            .filter_map(|chain| parse_endpoint(chain, family)),
    );
    let mut services = Vec::new();
    for map in ["service-ips", "no-endpoint-services"] {
        for entry in Netlink::nft_map(family, TABLE, map)? {
            let port_name = words_after_hash(&entry.chain, "service-");
            let name = match port_name {
                Some(words) => words.rsplitn(3, '/').last().unwrap_or_default(),
                None => entry.comment.split(':').next().unwrap_or_default(),
            };
            if name == API_SERVICE || (entry.protocol, entry.address.port()) == (UDP, DNS_PORT) {
                let own = endpoints
                    .iter()
                    .filter(|(words, _)| Some(*words) == port_name);
                services.push(Service {
                    name: name.into(),
                    address: entry.address,
                    has_endpoints: map == "service-ips",
                    endpoints: own.map(|(_, endpoint)| *endpoint).collect(),
                });
            }
        }
    }
    Ok(KubeProxyTable {
        services,
        endpoint_addresses: endpoints
            .iter()
            .map(|(_, endpoint)| endpoint.ip())
            .collect(),
    })
}

/// Parses the name of an endpoint's chain, in which an IPv6 address has dots for its colons.
fn parse_endpoint(chain: &str, family: Family) -> Option<(&str, SocketAddr)> {
    let (service, endpoint) = words_after_hash(chain, "endpoint-")?.rsplit_once("__")?;
    let (address, port) = endpoint.split_once('/')?;
    let address = match family {
        Family::Ipv4 => address.parse(),
        Family::Ipv6 => address.replace('.', ":").parse(),
    };
    Some((service, SocketAddr::new(address.ok()?, port.parse().ok()?)))
}

fn words_after_hash<'a>(chain: &'a str, kind: &str) -> Option<&'a str> {
    Some(chain.strip_prefix(kind)?.split_once('-')?.1)
}

/// Returns the address of each endpoint in a listing of the iptables mode's `nat` table.
pub fn endpoint_addresses(listing: &str) -> BTreeSet<IpAddr> {
    let address = |line: &str| {
        let (_, rest) = line
            .strip_prefix("-A KUBE-SEP-")?
            .split_once("--to-destination ")?;
        Some(rest.split(' ').next()?.parse::<SocketAddr>().ok()?.ip())
    };
    listing.lines().filter_map(address).collect()
}
