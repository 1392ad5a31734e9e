//! Checks that the node's rules lead from each host port to the pod that asked for it. Nothing is
//! sent, since the ports belong to the pods' own programs.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::pod_network::PodNetwork;
use super::pods::RunningPod;
use crate::cni::{NetworkConfig, field, is_vendor_plugin, takes_host_ports};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{self, FlowDirection, Protocol, Redirection, TrafficFlow};
use crate::doctor::remedy::{Remedy, ShellCommand, measure_again, sh};
use crate::node::PortMapping;
use crate::sys::Family;
use crate::sys::text::first_few;

const SUBJECT: &str = "host ports";

/// One host port of one pod, in one address family.
struct HostPort<'a> {
    pod: &'a RunningPod<'a>,
    /// The node's address and port that callers use.
    public: SocketAddr,
    /// The pod's address and port.
    inner: SocketAddr,
    protocol: Protocol,
    /// The name of the link by which callers come in.
    link: String,
    flow: TrafficFlow,
}

/// Reports each host port of `pods` that has no rule, whose rule loses to another, or whose traffic
/// the firewall drops. `config` is the network's present config.
pub fn check_host_ports(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    config: &NetworkConfig,
    pods: &[RunningPod<'_>],
) {
    let mut ports = Vec::new();
    for pod in pods
        .iter()
        .filter(|pod| pod.defects(&network.subnet).is_empty())
    {
        for mapping in pod
            .attachment
            .iter()
            .flat_map(|attachment| &attachment.host_ports)
        {
            let in_family = |address: &IpNet| HostPort::new(network, pod, *address, mapping);
            ports.extend(pod.addresses.iter().filter_map(in_family));
        }
    }
    let mut without_rule = Vec::new();
    for port in &ports {
        if check_port(diagnosis, port, &ports, pods) == PortRule::Missing {
            without_rule.push(port);
        }
    }
    report_missing_rules(diagnosis, network, config, &without_rule);
}

impl<'a> HostPort<'a> {
    /// Returns `None` if the mapping is not for the family of `address`, or is none at all.
    fn new(
        network: &PodNetwork<'_>,
        pod: &'a RunningPod<'a>,
        address: IpNet,
        mapping: &PortMapping,
    ) -> Option<Self> {
        let family = Family::of(address.addr());
        let named: Option<IpAddr> = mapping.host_address.parse().ok();
        if named.is_some_and(|named| Family::of(named) != family) {
            return None;
        }
        let (link, own) = match named.filter(|named| !named.is_unspecified()) {
            Some(named) => (network.live.link_with_address(named)?, named),
            None => network.main_address(family)?,
        };
        let port = |number: i32| u16::try_from(number).ok().filter(|port| *port > 0);
        let protocol = mapping.protocol.parse().unwrap_or(Protocol::Tcp);
        let inner = SocketAddr::new(address.addr(), port(mapping.container_port)?);
        let direction = FlowDirection::FromOutside {
            protocol,
            port: inner.port(),
            link: link.name.clone(),
        };
        Some(Self {
            pod,
            public: SocketAddr::new(own, port(mapping.host_port)?),
            inner,
            protocol,
            link: link.name.clone(),
            flow: network.flow(address, &pod.node_link.name, direction),
        })
    }

    fn describe(&self) -> String {
        format!("{}/{} of {}", self.public, self.protocol, self.pod.name)
    }
}

/// Whether a host port lacks its rule. All that do are reported together.
#[derive(PartialEq)]
enum PortRule {
    Missing,
    PresentOrUnknown,
}

/// Follows a call to `port` through the rules, and reports it if it goes astray or is dropped.
fn check_port(
    diagnosis: &mut Diagnosis<'_>,
    port: &HostPort<'_>,
    all: &[HostPort<'_>],
    pods: &[RunningPod<'_>],
) -> PortRule {
    let firewall = diagnosis
        .probes
        .firewalls
        .get(&Family::of(port.public.ip()));
    let Some(firewall) = diagnosis.ok_or_not_checked(SUBJECT, firewall) else {
        return PortRule::PresentOrUnknown;
    };
    let found = firewall::redirections_from_outside(
        firewall,
        &port.flow,
        &port.link,
        port.public,
        port.protocol,
    );
    if let Some(rule) = &found.obstacle {
        let evidence = format!(
            "{rule} stops the calls to the host port {} before they get to portmap's rule",
            port.describe()
        );
        diagnosis.add_finding(
            FindingCode::HostPortBroken,
            evidence,
            firewall::obstacle_remedy(),
        );
        return PortRule::PresentOrUnknown;
    }
    let right = found
        .all
        .iter()
        .position(|rule| rule.target() == Some(port.inner));
    if right.is_none() && found.has_unread_rules {
        diagnosis.mark_not_checked(format!("{SUBJECT}: some NAT rules could not be read"));
        return PortRule::PresentOrUnknown;
    }
    diagnosis.mark_checked(SUBJECT);
    let Some(right) = right else {
        return PortRule::Missing;
    };

    let rivals = found.all[..right].iter().filter(|rule| rule.is_sure);
    let (winners, possible_winners): (Vec<_>, Vec<_>) =
        rivals.partition(|rule| rule.surely_precedes(&found.all[right]));
    if let Some(rival) = possible_winners.first() {
        let text = format!(
            "{} may win over the host port {}",
            rival.describe(),
            port.describe()
        );
        diagnosis.add_note(FindingCode::HostPortBroken, text);
    }
    if let Some(winner) = winners.first() {
        let evidence = format!(
            "the host port {} leads elsewhere: {} wins",
            port.describe(),
            winner.describe()
        );
        diagnosis.add_finding(
            FindingCode::HostPortBroken,
            evidence,
            remove_rivals_remedy(port, all, pods, &winners),
        );
    }
    if !port.public.ip().is_loopback() && firewall::predict_loss(diagnosis, &port.flow) {
        let evidence = format!(
            "this node's firewall stops the calls to the host port {}",
            port.describe()
        );
        diagnosis.add_finding(FindingCode::HostPortBroken, evidence, measure_again());
    }
    PortRule::PresentOrUnknown
}

/// Returns the command that deletes the `rivals` of a host port's rule, if each is stale. That is
/// a rule which leads to an address that no pod of this node has, or one of portmap's that no
/// running pod has asked for.
fn remove_rivals_remedy(
    port: &HostPort<'_>,
    all: &[HostPort<'_>],
    pods: &[RunningPod<'_>],
    rivals: &[&Redirection<'_>],
) -> Remedy {
    let is_stale = |rule: &&Redirection<'_>| {
        rule.target().is_some_and(|target| {
            let is_wanted =
                |other: &HostPort<'_>| (other.inner, other.public) == (target, port.public);
            let mut addresses = pods.iter().flat_map(|pod| &pod.addresses);
            let is_unused = port.flow.subnet.contains(&target.ip())
                && addresses.all(|own| own.addr() != target.ip());
            is_unused || (rule.is_of_portmap() && !all.iter().any(is_wanted))
        })
    };
    if !rivals.iter().all(is_stale) {
        return sh!("kubectl get pods -A -o wide")
            .comment("only a person can choose which of the two keeps the port");
    }
    let deletions = ShellCommand::join(rivals.iter().map(|rule| rule.delete_command()), " && ");
    deletions.comment("a pod that is gone has left that behind")
}

/// Reports the host ports that have no rule, by what is known of the config that their pods got.
fn report_missing_rules(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    present: &NetworkConfig,
    ports: &[&HostPort<'_>],
) {
    let Some(first) = ports.first() else {
        return;
    };
    let has_portmap = |config: &NetworkConfig| config.plugins.iter().any(takes_host_ports);
    let saved = first
        .pod
        .attachment
        .and_then(|attachment| attachment.config.as_deref());
    let config = saved.unwrap_or(present);
    let has_conditions = |entry| {
        field(entry, "conditionsV4")
            .or(field(entry, "conditionsV6"))
            .is_some()
    };
    if config.plugins.iter().any(has_conditions)
        || (!has_portmap(config) && config.types().any(is_vendor_plugin))
    {
        return diagnosis.mark_not_checked(format!(
            "{SUBJECT}: the config sets conditions on them, or leaves them to another plugin"
        ));
    }

    let cause = if has_portmap(config) {
        "portmap's rules are gone, as after a flush or a firewall's reload"
    } else {
        "the pods' config has no portmap with the capability portMappings"
    };
    let remedy = if has_portmap(present) {
        super::defects::recreate_pods()
    } else {
        sh!("cat {path}", path = network.config_path).comment(
            r#"only a person can add {"type": "portmap", "capabilities": {"portMappings": true}} where this file comes from, and recreate the pods"#,
        )
    };
    let ports = first_few(ports.iter().map(|port| port.describe()));
    diagnosis.add_finding(
        FindingCode::HostPortBroken,
        format!("the host port {ports} has no rule: {cause}"),
        remedy,
    );
}
