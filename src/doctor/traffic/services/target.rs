//! `ServiceTarget`: the address of a Service that `doctor` calls, and what the node does with it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use super::Caller;
use super::dns_settings::ClusterDns;
use super::send::ServiceCalls;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{
    self, API_SERVICE, Firewall, FlowDirection, Protocol, Service, TrafficFlow,
};
use crate::doctor::traffic::pod_network::PodNetwork;
use crate::sys::packets::USUAL_TTL;
use crate::sys::{Call, Family};

/// The name that nearly all clusters give the Service of their DNS.
pub const DNS_SERVICE: &str = "kube-system/kube-dns";
/// The links of programs that do kube-proxy's job without rules that we read.
const OTHER_PROXIES: [&str; 5] = [
    "cilium_host",
    "kube-ipvs0",
    "kube-dummy-if",
    "bpfin.cali",
    "antrea-gw0",
];
/// A call with this TTL gets no further than the node's gateway.
const TTL_TO_GATEWAY: u8 = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    Api,
    Dns(ClusterDns),
}

/// What the node does with a pod's call to an address.
#[derive(Clone, Debug, PartialEq)]
pub enum Handling {
    /// Its rules send the call on to an endpoint.
    Redirected,
    /// This rule keeps the call from getting to kube-proxy's.
    Obstructed(String),
    /// The address is the node's own or a pod's, as with IPVS or a DNS cache on each node.
    Direct,
    /// kube-proxy rejects the call, since the Service of this name has no ready endpoint.
    NoEndpoints(String),
    /// Another program does kube-proxy's job, as the link of this name shows.
    OtherProxy(&'static str),
    /// The call may meet rules that were not read.
    Unknown,
    /// No rule is for that address, so the node would route the call out of the cluster.
    NoRule,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// The table whose rule leads there, in words for a message. `None` if no rule is needed.
    pub table: Option<String>,
}

pub struct ServiceTarget {
    pub purpose: Purpose,
    pub address: SocketAddr,
    pub handling: Handling,
    /// Where calls may end up. It is empty if that is not known.
    pub endpoints: Vec<Endpoint>,
    /// The API's and the DNS Services that kube-proxy has rules for.
    pub known_services: Vec<Service>,
}

impl ServiceTarget {
    /// Follows a call from the pod of `flow` to `address` through the node's rules.
    pub fn new(
        purpose: Purpose,
        address: SocketAddr,
        network: &PodNetwork<'_>,
        firewall: &Firewall,
        flow: &TrafficFlow,
    ) -> Self {
        let known_services = firewall::find_services(firewall);
        let service = known_services
            .iter()
            .find(|service| service.address == address);
        let found = firewall::redirections_from_pod(firewall, flow, address, purpose.protocol());

        let gateway = network.subnet.gateway_of(flow.subnet);
        let mut endpoints = Vec::from_iter(found.all.iter().map(|redirection| Endpoint {
            address: SocketAddr::new(redirection.address.unwrap_or(gateway), redirection.port),
            table: Some(redirection.describe_table()),
        }));
        endpoints.extend(
            service
                .iter()
                .flat_map(|service| &service.endpoints)
                .map(|address| Endpoint {
                    address: *address,
                    table: Some("nft's table kube-proxy".into()),
                }),
        );

        // A link that is down and has no address is only left over.
        let is_in_use = |name: &&str| {
            network
                .live
                .link(name)
                .is_some_and(|link| link.is_up || !link.addresses.is_empty())
        };
        let other_proxy = OTHER_PROXIES.into_iter().find(is_in_use);
        let handling = if let Some(rule) = found.obstacle.filter(|_rule| service.is_some()) {
            Handling::Obstructed(rule)
        } else if !endpoints.is_empty() {
            Handling::Redirected
        } else if let Some(service) = service.filter(|service| !service.has_endpoints) {
            Handling::NoEndpoints(service.name.clone())
        } else if network.live.has_address(address.ip()) || flow.cluster.contains(&address.ip()) {
            endpoints.push(Endpoint {
                address,
                table: None,
            });
            Handling::Direct
        } else if let Some(link) = other_proxy.filter(|_link| known_services.is_empty()) {
            Handling::OtherProxy(link)
        } else if found.has_unread_rules {
            Handling::Unknown
        } else {
            Handling::NoRule
        };
        Self {
            purpose,
            address,
            handling,
            endpoints,
            known_services,
        }
    }

    /// Names the Service in a message.
    pub fn describe(&self) -> String {
        match self.purpose {
            Purpose::Api => format!("the API's Service at {}", self.address),
            Purpose::Dns(_) => format!("the cluster's DNS at {}", self.address.ip()),
        }
    }

    pub fn code(&self) -> FindingCode {
        match self.purpose {
            Purpose::Api => FindingCode::ServiceUnreachable,
            Purpose::Dns(_) => FindingCode::DnsUnreachable,
        }
    }

    pub fn has_endpoint(&self, address: IpAddr) -> bool {
        self.endpoints
            .iter()
            .any(|endpoint| endpoint.address.ip() == address)
    }

    /// Returns the DNS Service that kube-proxy has at another address than pods are given.
    pub fn dns_service_elsewhere(&self) -> Option<&Service> {
        let is_dns = |name: &str| name != API_SERVICE && name.starts_with("kube-system/");
        let mut services = self.known_services.iter();
        services.find(|service| {
            self.purpose != Purpose::Api && is_dns(&service.name) && service.address != self.address
        })
    }

    /// Returns true if the address is a public one for which the node has no rule. Nothing is sent
    /// there.
    pub fn is_outside_cluster(&self) -> bool {
        let is_private = match self.address.ip() {
            IpAddr::V4(address) => {
                let is_shared_space = matches!(address.octets(), [100, 64..128, ..]);
                address.is_private() || address.is_link_local() || is_shared_space
            }
            IpAddr::V6(address) => address.is_unique_local(),
        };
        self.endpoints.is_empty() && !is_private
    }

    /// Describes the calls to make from the pods with these network namespaces.
    pub fn calls_from<'p>(&self, namespaces: impl Iterator<Item = &'p Path>) -> ServiceCalls {
        let may_leave_cluster = !matches!(self.handling, Handling::Redirected | Handling::Direct);
        ServiceCalls {
            namespaces: namespaces.map(Into::into).collect(),
            call: Call {
                to: self.address,
                name: match &self.purpose {
                    Purpose::Api => None,
                    Purpose::Dns(dns) => Some(dns.api_name()),
                },
                ttl: if may_leave_cluster {
                    TTL_TO_GATEWAY
                } else {
                    USUAL_TTL
                },
            },
            endpoints: self
                .endpoints
                .iter()
                .map(|endpoint| endpoint.address)
                .collect(),
        }
    }

    /// Describes, for the firewall check, the call of the pod of `flow` once it is on its way to
    /// `endpoint`.
    pub fn flow_to(
        &self,
        network: &PodNetwork<'_>,
        flow: &TrafficFlow,
        endpoint: &Endpoint,
    ) -> TrafficFlow {
        let address = endpoint.address.ip();
        let link = if flow.subnet.contains(&address) {
            flow.pod_link.clone()
        } else {
            network.link_towards(address)
        };
        let direction = FlowDirection::ToEndpoint {
            endpoint: endpoint.address,
            protocol: self.purpose.protocol(),
            link: (!network.live.has_address(address)).then_some(link),
        };
        TrafficFlow {
            direction,
            ..flow.clone()
        }
    }

    /// Returns the flow from `caller` to each endpoint, or to the Service's own address if no
    /// endpoint is known.
    pub(super) fn flows_of(
        &self,
        network: &PodNetwork<'_>,
        caller: &Caller<'_>,
    ) -> Vec<TrafficFlow> {
        let address = self.address.ip();
        let link = network.link_name(network.uplink(Family::of(address)));
        let direction = FlowDirection::ToOutside { address, link };
        let flow = network.flow(caller.address, &caller.pod.node_link.name, direction);
        if self.endpoints.is_empty() {
            return vec![flow];
        }
        self.endpoints
            .iter()
            .map(|endpoint| self.flow_to(network, &flow, endpoint))
            .collect()
    }
}

impl Purpose {
    fn protocol(&self) -> Protocol {
        match self {
            Self::Api => Protocol::Tcp,
            Self::Dns(_) => Protocol::Udp,
        }
    }
}
