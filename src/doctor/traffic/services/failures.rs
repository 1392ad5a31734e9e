//! Says where a call to a Service stopped: at a missing rule, route or endpoint, at this node's
//! firewall, or on the way to an endpoint.

use super::Caller;
use super::send::{PodCalls, ServiceReplies};
use super::target::{Endpoint, Handling, Purpose, ServiceTarget};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{self, TrafficFlow};
use crate::doctor::remedy::{Remedy, measure_again, sh};
use crate::doctor::traffic::pod_network::PodNetwork;
use crate::doctor::traffic::pods::RunningPod;
use crate::peers::PeerResult;
use crate::sys::CallResult;
use crate::sys::text::first_few;

const NO_SUCH_NAME: u8 = 3;

/// The words that end the evidence, and the remedy.
type Cause = (String, Remedy);

/// Reports what the rules show without any call, and returns true if no call should be made.
pub fn report_without_calling(
    diagnosis: &mut Diagnosis<'_>,
    target: &ServiceTarget,
    pods: &[&RunningPod<'_>],
) -> bool {
    let service = target.describe();
    if let Handling::NoEndpoints(name) = &target.handling {
        let evidence = format!("{service} has no ready endpoint, so kube-proxy rejects every call");
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let remedy = sh!(
            "kubectl -n {namespace} describe service {name}",
            namespace,
            name
        )
        .comment("only a person can find out why its servers are not ready; begin with their logs");
        diagnosis.add_finding(target.code(), evidence, remedy);
        return true;
    }
    if target.is_outside_cluster() {
        diagnosis.mark_not_checked(format!("{service}, which is outside the cluster"));
        return true;
    }

    let runs_here = pods
        .iter()
        .any(|pod| pod.name.starts_with("kube-system/coredns"));
    let is_known = target
        .known_services
        .iter()
        .any(|known| known.address == target.address);
    let may_be_undeployed = target.handling == Handling::NoRule
        && target.purpose != Purpose::Api
        && !target.known_services.is_empty()
        && target.dns_service_elsewhere().is_none()
        && !(runs_here || is_known);
    if may_be_undeployed {
        let text =
            format!("kube-proxy knows no Service for {service}, so it may not be deployed yet");
        diagnosis.add_note(target.code(), text);
    }
    may_be_undeployed
}

/// Reports the calls to `target` that failed. Returns one of the answers if every call got one.
pub(super) fn judge_calls(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    target: &ServiceTarget,
    callers: &[Caller<'_>],
    replies: &ServiceReplies,
) -> Option<CallResult> {
    let service = target.describe();
    let of_pods = callers.iter().zip(replies);
    let mut of_pods =
        Vec::from_iter(of_pods.filter_map(|(caller, calls)| Some((caller, calls.as_ref()?))));
    of_pods.retain(|(_, calls)| !calls.may_be_pods_doing(target.purpose == Purpose::Api));
    if of_pods.is_empty() {
        diagnosis.mark_not_checked(format!(
            "{service}: the pods have ended, or have firewall rules of their own, as under a service mesh"
        ));
        return None;
    }
    diagnosis.mark_checked(match target.purpose {
        Purpose::Api => "the API's Service",
        Purpose::Dns(_) => "the cluster's DNS",
    });

    let results = Vec::from_iter(
        of_pods
            .iter()
            .flat_map(|(_, calls)| calls.to_service.clone()),
    );
    let pod_count = of_pods.len();
    let (lost, calls): (Vec<&Caller<'_>>, Vec<&PodCalls>) = of_pods
        .into_iter()
        .filter(|(_, calls)| !calls.have_all_arrived())
        .unzip();
    let Some(first) = lost.first() else {
        return judge_answers(diagnosis, target, &results);
    };

    let names = first_few(lost.iter().map(|caller| &caller.pod.name));
    let mut of_lost = calls.iter().flat_map(|calls| &calls.to_service);
    let share = if of_lost.any(|result| result.has_arrived()) {
        "some calls"
    } else {
        "calls"
    };
    let symptom = format!("{share} from {names} to {service} fail");
    let flows = target.flows_of(network, first);
    // Only something on this node can have sent a call for an address without a rule to a peer.
    let is_sent_to_peer = |result: &CallResult| matches!(result, CallResult::Expired(at) if flows[0].cluster.contains(at));
    if results.iter().any(is_sent_to_peer) {
        diagnosis.mark_not_checked(format!("{service}: a program sends the calls to another node, past which they were not followed"));
        return None;
    }
    let lacks_hairpin = target.has_endpoint(first.address.addr()) && !first.pod.port.has_hairpin;
    let cause = match &target.handling {
        _ if results.contains(&CallResult::NoRoute) => Some(no_route_cause(diagnosis, network)),
        Handling::OtherProxy(_) | Handling::Unknown => None,
        Handling::NoRule => Some(no_rule_cause(target)),
        Handling::Obstructed(_) if diagnosis.has_error(FindingCode::PodUnreachable) => {
            Some((String::new(), measure_again()))
        }
        Handling::Obstructed(rule) => Some((
            format!(": {rule} keeps them from kube-proxy's rules"),
            firewall::obstacle_remedy(),
        )),
        _ if lacks_hairpin && diagnosis.has_error(FindingCode::ServiceUnreachable) => {
            Some((String::new(), measure_again()))
        }
        _ => endpoint_cause(
            diagnosis,
            network,
            target,
            &flows,
            &calls,
            lost.len() == pod_count,
        ),
    };
    match cause {
        Some((cause, remedy)) => {
            let is_all_services =
                target.handling == Handling::NoRule && target.known_services.is_empty();
            let code = if is_all_services {
                FindingCode::ServiceUnreachable
            } else {
                target.code()
            };
            diagnosis.add_finding(code, format!("{symptom}{cause}"), remedy);
        }
        None => {
            diagnosis.report.has_unexplained_failure = true;
            diagnosis.add_note(target.code(), format!("{symptom}{}", why_in_doubt(target)));
        }
    }
    None
}

/// Says why a failed call proves no fault of this node.
fn why_in_doubt(target: &ServiceTarget) -> String {
    match &target.handling {
        Handling::OtherProxy(link) => {
            format!(
                "; the link {link} suggests that another program does kube-proxy's job here, so ask its own tools"
            )
        }
        Handling::Unknown => {
            "; the rules for it could not be read, so it may not be deployed yet".into()
        }
        _ => {
            ", while other pods' calls pass; their own firewall or a policy may intend that".into()
        }
    }
}

/// Reports a DNS server that answers with an error. Returns an answer unless it did.
///
/// "No such name" is no error if the cluster's domain is not known, since we may have guessed
/// wrong.
fn judge_answers(
    diagnosis: &mut Diagnosis<'_>,
    target: &ServiceTarget,
    results: &[CallResult],
) -> Option<CallResult> {
    let Purpose::Dns(dns) = &target.purpose else {
        return results.first().copied();
    };
    let error = results.iter().find_map(|result| match result {
        CallResult::DnsError(NO_SUCH_NAME) => dns.domain.as_ref().map(|_known| "NXDOMAIN"),
        CallResult::DnsError(2) => Some("SERVFAIL"),
        CallResult::DnsError(5) => Some("REFUSED"),
        CallResult::DnsError(_) => Some("an error"),
        _ => None,
    });
    let Some(error) = error else {
        return results.first().copied();
    };
    let evidence = format!(
        "{} is reached, but answers {error} for {}",
        target.describe(),
        dns.api_name()
    );
    let remedy = sh!("kubectl -n kube-system logs -l k8s-app=kube-dns --prefix").comment(
        "only a person can mend the DNS server: it may not reach the API, or serve another domain",
    );
    diagnosis.add_finding(target.code(), evidence, remedy);
    None
}

fn no_route_cause(diagnosis: &Diagnosis<'_>, network: &PodNetwork<'_>) -> Cause {
    let cause = ": the pods have no route to the Services' range".into();
    if diagnosis.has_finding(FindingCode::NoEgress) {
        return (cause, measure_again());
    }
    let remedy = sh!("cat {path}", path = network.config_path).comment(
        "only a person can give pods a default route where this file comes from, as by \"isDefaultGateway\": true, and recreate them",
    );
    (cause, remedy)
}

fn no_rule_cause(target: &ServiceTarget) -> Cause {
    if let Some(service) = target.dns_service_elsewhere() {
        let (name, address) = (&service.name, service.address.ip());
        let cause =
            format!(": no rule leads from that address, and the Service {name} is at {address}");
        let remedy = sh!("kubectl -n kube-system get services").comment(format!(
            "only a person can set the kubelet's clusterDNS to {address} and recreate the pods, or start the DNS cache that pods are given"
        ));
        return (cause, remedy);
    }
    let cause = if target.known_services.is_empty() {
        ": kube-proxy has no rules on this node, and nothing else answers in its place"
    } else {
        ": kube-proxy has no rule that leads there"
    };
    (cause.into(), show_kube_proxy())
}

fn show_kube_proxy() -> Remedy {
    sh!("kubectl -n kube-system get pods -o wide -l k8s-app=kube-proxy").comment(
        "only a person can find out why: read the log of this node's kube-proxy, and restart it, or k3s, to have the rules written again",
    )
}

/// Finds why calls that the node sends on to endpoints fail. `flows` has one flow for each
/// endpoint, and `calls` are those of the pods that failed. Returns `None` if only some pods fail,
/// and nothing shows why.
fn endpoint_cause(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    target: &ServiceTarget,
    flows: &[TrafficFlow],
    calls: &[&PodCalls],
    is_every_pod: bool,
) -> Option<Cause> {
    let mut is_dropped_here = false;
    for flow in flows {
        is_dropped_here |= firewall::explain_loss(diagnosis, flow);
    }
    if is_dropped_here {
        return Some((": this node's firewall stops them".into(), measure_again()));
    }

    let is_lost = |index: &usize| {
        calls
            .iter()
            .all(|calls| !calls.to_endpoints[*index].has_arrived())
    };
    let Some(index) = (0..calls[0].to_endpoints.len()).find(is_lost) else {
        return translation_cause(diagnosis, is_every_pod);
    };
    let (endpoint, flow) = (&target.endpoints[index], &flows[index]);
    let answers_node = calls
        .iter()
        .any(|calls| calls.from_node[index].has_arrived());
    let is_refused = calls
        .iter()
        .any(|calls| calls.to_endpoints[index] == CallResult::Refused);
    let cause = format!(
        ": its endpoint {} {}, {}",
        endpoint.address,
        if is_refused {
            "refuses them"
        } else {
            "does not answer them"
        },
        if answers_node {
            "but answers this node"
        } else {
            "and this node cannot reach it either"
        }
    );

    if has_fault_on_the_way(diagnosis, network, flow, endpoint) {
        return Some((cause, measure_again()));
    }
    let mut tables = target
        .endpoints
        .iter()
        .filter_map(|other| other.table.as_ref());
    if let Some(stale) = &endpoint.table
        && let Some(other) = tables.find(|other| *other != stale)
    {
        let cause =
            format!("{cause}; that rule is in {stale}, and {other} has rules for the Service too");
        let remedy = sh!(
            "kubectl -n kube-system logs -l k8s-app=kube-proxy --tail 200 | grep -i prox"
        )
        .comment(format!(
            "only a person can clear what a former kube-proxy has left in {stale}, as by a reboot"
        ));
        return Some((cause, remedy));
    }
    let fails_only_for_these_pods = answers_node
        && !is_every_pod
        && calls
            .iter()
            .all(|calls| calls.to_service.iter().all(|result| !result.has_arrived()));
    if network.live.has_address(endpoint.address.ip()) && !answers_node {
        let remedy = sh!("ss -lntup sport = {port}", port = endpoint.address.port())
            .comment("only a person can start the server that should listen there, on this node");
        return Some((cause, remedy));
    }
    let remedy = sh!("kubectl get nodes,pods -A -o wide | grep -wF {address}", address = endpoint.address.ip()).comment(
        "only a person can check that this server runs; if it does, run `cni-installer doctor` on its node, whose firewall may be closed",
    );
    (!fails_only_for_these_pods).then_some((cause, remedy))
}

/// Finds why calls to a Service fail although each endpoint answers at its own address.
fn translation_cause(diagnosis: &Diagnosis<'_>, is_every_pod: bool) -> Option<Cause> {
    let cause = ", although its endpoints answer them directly".into();
    if diagnosis.has_finding(FindingCode::BridgeNetfilterOff) {
        return Some((cause, measure_again()));
    }
    let remedy = sh!("iptables -t raw -S; conntrack -S").comment(
        "only a person can find what keeps NAT from working, such as a NOTRACK rule, a full conntrack table or br_netfilter being off; if kube-proxy's rules are damaged, restart it",
    );
    is_every_pod.then_some((cause, remedy))
}

/// Returns true if an earlier finding says that the pods' packets do not get where `endpoint` is.
fn has_fault_on_the_way(
    diagnosis: &Diagnosis<'_>,
    network: &PodNetwork<'_>,
    flow: &TrafficFlow,
    endpoint: &Endpoint,
) -> bool {
    use FindingCode::*;

    let address = endpoint.address.ip();
    let lost_peers = network.node_probes.lost_peers();
    let is_silent_node = |lost: &&PeerResult| lost.peer.node == Some(address) && !lost.reach.node;
    let is_on_peer = (flow.cluster.contains(&address) && !flow.subnet.contains(&address))
        || lost_peers.iter().any(is_silent_node);
    let has_any = |codes: &[FindingCode]| codes.iter().any(|code| diagnosis.has_error(*code));
    has_any(&[
        BridgeDown,
        BridgeClash,
        ForwardingOff,
        RangeOverlap,
        PodUnreachable,
        DuplicateAddress,
    ]) || (is_on_peer && has_any(&[TunnelDown, TunnelRange, PeerRouteMissing, PeerUnreachable]))
        || (!flow.cluster.contains(&address) && has_any(&[NoEgress, MasqueradeMissing]))
}
