//! Reports what is wrong with running pods' own links, ports, addresses and routes. Every pod is
//! read, and none of this needs a probe.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::pod_network::PodNetwork;
use super::pods::{PodDefect, PodSubnet, RunningPod};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::remedy::{Remedy, ShellCommand, sh};
use crate::sys::Link;
use crate::sys::text::first_few;

/// The most pods that one remedy repairs. A command for more would fill the screen.
const MAX_PODS_IN_REMEDY: usize = 20;

/// Reports the pods' defects, with one finding for each kind, and then isolated ports and wrong
/// MTUs.
pub fn check_pod_links(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) {
    let mut by_kind = BTreeMap::<_, Vec<(&RunningPod, ShellCommand)>>::new();
    for pod in pods {
        for defect in pod.defects(&pod_network.subnet) {
            let cure = repair_command(&pod_network.subnet, pod, defect);
            by_kind
                .entry(DefectKind::from_defect(defect))
                .or_default()
                .push((pod, cure));
        }
    }
    for (kind, cures) in by_kind {
        if kind == DefectKind::PortDetached {
            check_bridge_exists(diagnosis, pod_network);
        }
        let (code, what) = kind.describe();
        report_pods(diagnosis, code, what, cures);
    }

    check_isolation(diagnosis, &pod_network.subnet, pods);
    check_mtus(diagnosis, &pod_network.subnet, pods);
}

/// A `PodDefect` without its address, by which pods are grouped. The kinds sort in the order in
/// which they must be repaired.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum DefectKind {
    LinkDown,
    AddressLost,
    PortDown,
    PortDetached,
    NoDefaultRoute,
}

impl DefectKind {
    fn from_defect(defect: PodDefect) -> Self {
        match defect {
            PodDefect::LinkDown => Self::LinkDown,
            PodDefect::AddressLost(_) => Self::AddressLost,
            PodDefect::PortDown => Self::PortDown,
            PodDefect::PortDetached => Self::PortDetached,
            PodDefect::NoDefaultRoute(_) => Self::NoDefaultRoute,
        }
    }

    /// Returns the finding's code, and what it says of the pods.
    fn describe(self) -> (FindingCode, &'static str) {
        let cut_off = FindingCode::PodUnreachable;
        match self {
            Self::LinkDown => (cut_off, "have no network, since their own link is down"),
            Self::AddressLost => (cut_off, "have lost the address that they were given"),
            Self::PortDown => (cut_off, "have no network, since their port is down"),
            Self::PortDetached => (
                cut_off,
                "have no network, since their port is off the bridge",
            ),
            Self::NoDefaultRoute => (FindingCode::NoEgress, "have lost their default route"),
        }
    }
}

/// Returns the command that repairs one defect of a running pod.
fn repair_command(subnet: &PodSubnet, pod: &RunningPod<'_>, defect: PodDefect) -> ShellCommand {
    let (ip, link, port) = (ip_command_in(pod), &pod.link.name, &pod.port.name);
    match defect {
        PodDefect::LinkDown => sh!("{ip} link set {link} up", ip, link),
        PodDefect::AddressLost(address) => {
            sh!(
                "{ip} address replace {address} dev {link}",
                ip,
                address,
                link
            )
        }
        PodDefect::PortDown => sh!("ip link set {port} up", port),
        PodDefect::PortDetached => {
            let bridge = subnet.bridge.as_deref().unwrap_or_default();
            // A bridge that was made anew has another hardware address.
            sh!(
                "ip link set {port} master {bridge} && {ip} neighbour flush dev {link}",
                port,
                bridge,
                ip,
                link
            )
        }
        PodDefect::NoDefaultRoute(address) => sh!(
            "{ip} route replace default via {gateway} dev {link} onlink",
            ip,
            gateway = subnet.gateway_of(address),
            link
        ),
    }
}

/// Returns the start of a command that runs `ip` in the pod's network namespace.
fn ip_command_in(pod: &RunningPod<'_>) -> ShellCommand {
    sh!("nsenter --net={path} ip", path = pod.namespace)
}

/// Makes one finding of several pods with the same fault. `what` completes "these pods ...", and
/// `cures` holds the command that repairs each pod.
fn report_pods(
    diagnosis: &mut Diagnosis<'_>,
    code: FindingCode,
    what: &str,
    cures: Vec<(&RunningPod<'_>, ShellCommand)>,
) {
    let mut names: Vec<&String> = cures.iter().map(|(pod, _)| &pod.name).collect();
    names.dedup();
    let evidence = format!("these pods {what}: {}", first_few(&names));

    let remedy: Remedy = if names.len() > MAX_PODS_IN_REMEDY {
        recreate_pods()
    } else {
        let commands = cures.into_iter().map(|(_, command)| command);
        ShellCommand::join(commands, " && ").comment("or recreate them")
    };
    diagnosis.add_finding(code, evidence, remedy);
}

/// Returns the remedy that lists this node's pods, for the operator to recreate.
pub fn recreate_pods() -> Remedy {
    sh!(r#"kubectl get pods -A -o wide --field-selector spec.nodeName="$(hostname)""#)
        .comment("only a person can choose when to recreate these pods, as by draining the node")
}

/// Reports a bridge that was deleted under its running pods.
///
/// The next pod would make a new bridge, and leave the running pods outside. A pod that fails to
/// start leaves that bridge with no port and no address, and the remedy for that failure may delete
/// it again. So such a bare bridge counts as deleted too.
fn check_bridge_exists(diagnosis: &mut Diagnosis<'_>, pod_network: &PodNetwork<'_>) {
    let is_bare = |link: &Link| {
        let is_gateway = |address: &IpNet| pod_network.subnet.range_of(address.addr()).is_some();
        pod_network.live.ports(link).next().is_none() && !link.addresses.iter().any(is_gateway)
    };
    let bridge = pod_network.subnet.bridge.as_deref();
    let Some(bridge) = bridge.filter(|name| pod_network.live.link(name).is_none_or(is_bare)) else {
        return;
    };

    // Set the bridge's hardware address, which would otherwise change as ports come and go.
    let mut commands = vec![
        sh!(
            "{{ [ -e /sys/class/net/{bridge} ] || ip link add {bridge} type bridge; }}",
            bridge
        ),
        sh!("ip link set {bridge} up address 02:00:63:6e:69:30", bridge),
    ];
    for range in &pod_network.subnet.ranges {
        let gateway = range.gateway_address();
        commands.push(sh!(
            "ip address replace {gateway} dev {bridge}",
            gateway,
            bridge
        ));
    }
    diagnosis.add_finding(
        FindingCode::BridgeDown,
        format!("the bridge {bridge} was deleted under its pods"),
        ShellCommand::join(commands, " && "),
    );
}

/// Reports pods whose bridge ports are isolated although the config does not ask for that. An
/// isolated port reaches all but other isolated ports, so one alone does no harm.
fn check_isolation(diagnosis: &mut Diagnosis<'_>, subnet: &PodSubnet, pods: &[RunningPod<'_>]) {
    let isolated = pods.iter().filter(|pod| pod.port.is_isolated);
    let cure = |pod: &RunningPod| {
        sh!(
            "bridge link set dev {port} isolated off",
            port = pod.port.name
        )
    };
    let cures: Vec<_> = isolated.map(|pod| (pod, cure(pod))).collect();
    if cures.len() > 1 && !subnet.isolates_pods {
        let what = "do not reach each other, since their ports are isolated";
        report_pods(diagnosis, FindingCode::PodUnreachable, what, cures);
    }
}

/// Reports running pods whose MTU differs from the one that new pods get. A bridge silently drops
/// what is too large for a port, so large packets vanish between old and new pods.
fn check_mtus(diagnosis: &mut Diagnosis<'_>, subnet: &PodSubnet, pods: &[RunningPod<'_>]) {
    // If the config's own MTU was found to be wrong, the pods must not be told to take it.
    let is_config_mtu_wrong = diagnosis.has_finding(FindingCode::MtuTooLarge)
        || diagnosis.has_finding(FindingCode::PathMtu);
    if is_config_mtu_wrong || subnet.bridge.is_none() {
        return;
    }
    let Some(wanted) = subnet.mtu else {
        return;
    };

    let mut by_mtu = BTreeMap::<u32, Vec<(&RunningPod, ShellCommand)>>::new();
    for pod in pods {
        let mtu = match pod.link.mtu {
            wider if wider > wanted => wider,
            _ => pod.mtu(),
        };
        if mtu != wanted {
            let cure = sh!(
                "{ip} link set {link} mtu {wanted} && ip link set {port} mtu {wanted}",
                ip = ip_command_in(pod),
                link = pod.link.name,
                port = pod.port.name,
                wanted
            );
            by_mtu.entry(mtu).or_default().push((pod, cure));
        }
    }

    for (mtu, cures) in by_mtu {
        let code = if mtu > wanted {
            FindingCode::MtuTooLarge
        } else {
            FindingCode::PathMtu
        };
        let what = format!(
            "have an MTU of {mtu}, and new ones get {wanted}, so large packets vanish between them"
        );
        report_pods(diagnosis, code, &what, cures);
    }
}
