//! Checks what every workload relies on: the API's Service and the cluster's DNS. Start with
//! `check_services`.
//!
//! 1. `dns_settings.rs` finds the DNS server that pods are given.
//! 2. `target.rs` finds what the node's rules do with a call to that, or to the API's Service.
//! 3. This file chooses the pods, and `send.rs` makes real calls from them.
//! 4. `failures.rs` says where a call stopped.
//!
//! `hairpin.rs` checks that a pod can reach itself through a Service, which takes no call.

mod dns_settings;
mod failures;
mod hairpin;
mod send;
mod target;

pub use send::{ServiceCalls, ServiceReplies, call_services};

use std::net::SocketAddr;

use ipnet::IpNet;

use super::pod_network::PodNetwork;
use super::pods::{self, RunningPod};
use crate::doctor::context::{Diagnosis, Effort};
use crate::doctor::finding::{Finding, FindingCode, Severity};
use crate::doctor::firewall::{self, API_SERVICE, DNS_PORT, Firewall, FlowDirection, TrafficFlow};
use crate::doctor::remedy::sh;
use crate::sys::text::first_few;
use crate::sys::{CallResult, Family};
use dns_settings::ClusterDns;
use target::{Handling, Purpose, ServiceTarget};

/// The name of this check in the list of what was not checked.
const SUBJECT: &str = "Services and DNS";
const API_PORT: u16 = 443;

/// A pod that calls a Service, and its address in the Service's family.
struct Caller<'a> {
    pod: &'a RunningPod<'a>,
    address: IpNet,
}

/// Calls the cluster's DNS and the API's Service from a few of `pods`, and reports what fails.
/// Returns a phrase for each that answered. Without pods, only the firewall's rules are judged.
pub fn check_services(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Vec<String> {
    let pods = Vec::from_iter(pods);
    let dns = dns_settings::find_cluster_dns(diagnosis.snapshot, &pods);

    let mut check = ServiceCheck {
        network,
        pods: &pods,
        has_found_any: false,
        passed: Vec::new(),
    };
    for range in &network.subnet.ranges {
        let family = Family::of(range.gateway);
        if let Some(Ok(firewall)) = diagnosis.probes.firewalls.get_if_known(&family) {
            check.check_family(diagnosis, firewall, &network.any_flow_in(range), &dns);
        }
    }
    if !check.has_found_any && !pods.is_empty() && diagnosis.exists("/var/lib/kubelet") {
        diagnosis.mark_not_checked(format!(
            "{SUBJECT}: no rules of kube-proxy are seen, and the kubelet's settings name no DNS server"
        ));
    }
    check.passed
}

/// The check of one network's pods, and what it has seen so far.
struct ServiceCheck<'a> {
    network: &'a PodNetwork<'a>,
    pods: &'a [&'a RunningPod<'a>],
    /// Whether the address of the API's Service or of the DNS was found.
    has_found_any: bool,
    passed: Vec<String>,
}

impl<'a> ServiceCheck<'a> {
    /// Checks those of the two Services that are in one address family. `flow` describes the
    /// traffic of a made-up pod in that family.
    fn check_family(
        &mut self,
        diagnosis: &mut Diagnosis<'_>,
        firewall: &Firewall,
        flow: &TrafficFlow,
        dns: &ClusterDns,
    ) {
        let services = firewall::find_services(firewall);
        let address_of = |name: &str| {
            let service = services.iter().find(|service| service.name == name);
            service.map(|service| service.address)
        };
        let network = self.network;
        let target =
            |purpose, address| ServiceTarget::new(purpose, address, network, firewall, flow);

        let dns_address = match dns.address {
            Some(address) => Some(SocketAddr::new(address, DNS_PORT)),
            None => address_of(target::DNS_SERVICE),
        };
        let dns_address = dns_address.filter(|address| address.is_ipv4() == flow.pod.is_ipv4());
        let mut api_address = address_of(API_SERVICE);
        if !services.is_empty() {
            hairpin::check_hairpin(
                diagnosis,
                self.network,
                self.pods,
                firewall,
                Family::of(flow.pod),
            );
        }

        let mut passed = Vec::new();
        if let Some(address) = dns_address {
            let answer =
                self.check_target(diagnosis, &target(Purpose::Dns(dns.clone()), address), flow);
            if let Some(CallResult::Answered(Some(api))) = answer {
                api_address.get_or_insert(SocketAddr::new(api, API_PORT));
            }
            if answer.is_some() {
                passed.push("the cluster's DNS".into());
                diagnosis.mark_not_checked("names outside the cluster, and DNS over TCP");
            }
        } else if api_address.is_some() && dns.address.is_none() {
            let text = "no Service for the cluster's DNS is seen, so it may not be deployed yet";
            diagnosis.add_note(FindingCode::DnsUnreachable, text.into());
        }
        if let Some(address) = api_address {
            let api = target(Purpose::Api, address);
            let answer = self.check_target(diagnosis, &api, flow);
            passed.splice(..0, answer.map(|_| "the API's Service".into()));
            check_other_nodes_reach_api(diagnosis, self.network, &api, flow);
            check_node_has_route(diagnosis, self.network, &api);
        } else if dns_address.is_some() {
            diagnosis.mark_not_checked(
                "the API's Service: neither kube-proxy's rules nor the DNS tell its address",
            );
        }
        self.passed.extend(passed);
    }

    /// Calls one Service and reports a failure. Returns an answer if every call got one.
    fn check_target(
        &mut self,
        diagnosis: &mut Diagnosis<'_>,
        target: &ServiceTarget,
        any_flow: &TrafficFlow,
    ) -> Option<CallResult> {
        self.has_found_any = true;
        let callers = self.choose_callers(diagnosis, target);
        let callers = match callers {
            Ok(callers) => callers,
            Err(reason) => {
                diagnosis.mark_not_checked(format!("{SUBJECT}: {reason}"));
                for endpoint in &target.endpoints {
                    firewall::predict_loss(
                        diagnosis,
                        &target.flow_to(self.network, any_flow, endpoint),
                    );
                }
                return None;
            }
        };
        if failures::report_without_calling(diagnosis, target, self.pods) {
            return None;
        }

        let calls = target.calls_from(callers.iter().map(|caller| caller.pod.namespace));
        let replies = diagnosis.probes.service_replies.get(&calls);
        let replies = diagnosis.ok_or_not_checked(SUBJECT, replies)?;
        failures::judge_calls(diagnosis, self.network, target, &callers, replies)
    }

    /// Chooses the pods to call `target` from, or says why there are none.
    ///
    /// A pod under a network policy is left out, since its calls may be meant to fail. An endpoint
    /// of the Service is used only if no other pod is there, since its calls take a special way.
    fn choose_callers(
        &self,
        diagnosis: &Diagnosis<'_>,
        target: &ServiceTarget,
    ) -> Result<Vec<Caller<'a>>, String> {
        if diagnosis.effort != Effort::Full {
            return Err("peer-check is off".into());
        }
        let subnet = &self.network.subnet;
        let as_caller = |pod: &'a RunningPod<'a>| {
            let address = pod.address_in(Family::of(target.address.ip()))?;
            (!pod.has_outdated_address(subnet)).then_some(Caller { pod, address })
        };
        let is_under_policy = |caller: &Caller<'_>| {
            let flows = target.flows_of(self.network, caller);
            flows
                .iter()
                .any(|flow| firewall::network_policy(diagnosis, flow).is_some())
        };
        let all = self.pods.iter().copied().filter_map(as_caller);
        let (under_policy, without_policy): (Vec<_>, Vec<_>) = all.partition(is_under_policy);
        let (endpoints, others): (Vec<_>, Vec<_>) = without_policy
            .iter()
            .partition(|caller| target.has_endpoint(caller.address.addr()));

        for candidates in [others, endpoints] {
            let pods = Vec::from_iter(candidates.iter().map(|caller| caller.pod));
            let chosen = pods::choose_pods_to_probe(&pods, subnet);
            if !chosen.is_empty() {
                return Ok(chosen.into_iter().filter_map(as_caller).collect());
            }
        }
        Err(match &under_policy[..] {
            [] => "no pod is seen that could call them".into(),
            callers => {
                let names = first_few(callers.iter().map(|caller| &caller.pod.name));
                format!("a network policy decides on the calls from {names}")
            }
        })
    }
}

/// Reports a firewall rule that keeps other nodes from the API, if this node is an endpoint of it.
/// Their pods' calls are masqueraded, so they come from the nodes' own addresses.
fn check_other_nodes_reach_api(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    api: &ServiceTarget,
    flow: &TrafficFlow,
) {
    let peers = network.node_probes.results.iter();
    let mut known = peers.filter_map(|result| result.peer.node.zip(result.route_to_node));
    let Some((node, hop)) = known.find(|(node, _)| node.is_ipv4() == api.address.is_ipv4()) else {
        return;
    };
    let own = api
        .endpoints
        .iter()
        .find(|endpoint| network.live.has_address(endpoint.address.ip()));
    let (Some(own), Some(link)) = (own, network.live.link_at(Some(hop.link))) else {
        return;
    };
    let lan = link.addresses.iter().find(|lan| lan.contains(&node));
    let direction = FlowDirection::FromNodes {
        nodes: lan.map_or(node.into(), IpNet::trunc),
        endpoint: own.address,
        link: link.name.clone(),
    };
    if firewall::is_meant_to_masquerade(diagnosis) {
        firewall::predict_loss(
            diagnosis,
            &TrafficFlow {
                direction,
                ..flow.clone()
            },
        );
    }
}

/// Warns if the node itself has no route to the API's Service. The kernel looks for a route before
/// kube-proxy's rules see the node's own packets, so pods on the host's network fail.
fn check_node_has_route(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    api: &ServiceTarget,
) {
    let address = api.address.ip();
    let has_no_route = diagnosis
        .probes
        .routes
        .get(&address)
        .is_ok_and(Option::is_none);
    if api.handling != Handling::Redirected || !has_no_route {
        return;
    }
    let link = network
        .main_address(Family::of(address))
        .map(|(link, _)| link);
    let evidence = format!(
        "the node has no route to the Services' range, so pods on the host's network, such as flanneld, cannot reach the API at {}",
        api.address
    );
    let remedy = sh!(
        "ip route add {address} dev {link}",
        address,
        link = link.map_or("lo", |link| &link.name)
    )
    .comment("and give the node a lasting route for the Services' whole range");
    diagnosis.push_finding(Finding {
        severity: Severity::Warning,
        ..Finding::new(FindingCode::ServiceUnreachable, evidence, remedy)
    });
}
