//! What a running pod's own link, port and routes show. Every pod is read, so none needs a probe.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::pod_network::PodNetwork;
use super::pods::{PodDefect, PodSubnet, RunningPod};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::remedy::{Remedy, ShellCommand, sh};
use crate::sys::Link;
use crate::sys::text::first_few;

/// A command for more pods than this would fill the screen.
const MAX_MENDED: usize = 20;

pub fn check(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, pods: &[RunningPod<'_>]) {
    let mut by_kind = BTreeMap::<_, Vec<(&RunningPod, ShellCommand)>>::new();
    for pod in pods {
        for defect in pod.defects(&scene.segment) {
            let cure = cure(&scene.segment, pod, defect);
            by_kind
                .entry(DefectKind::of(defect))
                .or_default()
                .push((pod, cure));
        }
    }
    for (kind, cures) in by_kind {
        if kind == DefectKind::PortDetached {
            check_bridge_is_there(exam, scene);
        }
        let (code, what) = kind.describe();
        report(exam, code, what, cures);
    }

    check_isolation(exam, &scene.segment, pods);
    check_mtus(exam, &scene.segment, pods);
}

/// The kinds sort in the order in which they must be cured.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum DefectKind {
    LinkDown,
    AddressLost,
    PortDown,
    PortDetached,
    NoDefaultRoute,
}

impl DefectKind {
    fn of(defect: PodDefect) -> Self {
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

fn cure(segment: &PodSubnet, pod: &RunningPod<'_>, defect: PodDefect) -> ShellCommand {
    let (ip, link, port) = (ip_in(pod), &pod.link.name, &pod.port.name);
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
            let bridge = segment.bridge.as_deref().unwrap_or_default();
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
            gateway = segment.gateway_of(address),
            link
        ),
    }
}

fn ip_in(pod: &RunningPod<'_>) -> ShellCommand {
    sh!("nsenter --net={path} ip", path = pod.namespace)
}

fn report(
    exam: &mut Diagnosis<'_>,
    code: FindingCode,
    what: &str,
    cures: Vec<(&RunningPod<'_>, ShellCommand)>,
) {
    let mut names: Vec<&String> = cures.iter().map(|(pod, _)| &pod.name).collect();
    names.dedup();
    let evidence = format!("these pods {what}: {}", first_few(&names));

    let remedy: Remedy = if names.len() > MAX_MENDED {
        recreate_pods()
    } else {
        let commands = cures.into_iter().map(|(_, command)| command);
        ShellCommand::join(commands, " && ").comment("or recreate them")
    };
    exam.find(code, evidence, remedy);
}

pub fn recreate_pods() -> Remedy {
    sh!(r#"kubectl get pods -A -o wide --field-selector spec.nodeName="$(hostname)""#)
        .comment("only a person can choose when to recreate them, as by draining the node")
}

/// The next pod would make it anew, and leave the running ones outside. One that fails to start
/// leaves it bare, and the remedy for that failure may delete it again.
fn check_bridge_is_there(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>) {
    let is_bare = |it: &Link| {
        let is_gateway = |address: &IpNet| scene.segment.range_of(address.addr()).is_some();
        scene.live.ports(it).next().is_none() && !it.addresses.iter().any(is_gateway)
    };
    let bridge = scene.segment.bridge.as_deref();
    let Some(bridge) = bridge.filter(|it| scene.live.link(it).is_none_or(is_bare)) else {
        return;
    };

    // Unless its hardware address is set, that changes as ports come and go.
    let mut commands = vec![
        sh!(
            "{{ [ -e /sys/class/net/{bridge} ] || ip link add {bridge} type bridge; }}",
            bridge
        ),
        sh!("ip link set {bridge} up address 02:00:63:6e:69:30", bridge),
    ];
    for range in &scene.segment.ranges {
        let gateway = range.gateway_address();
        commands.push(sh!(
            "ip address replace {gateway} dev {bridge}",
            gateway,
            bridge
        ));
    }
    exam.find(
        FindingCode::BridgeDown,
        format!("the bridge {bridge} was deleted under its pods"),
        ShellCommand::join(commands, " && "),
    );
}

/// An isolated port reaches all but its like, so one alone does no harm.
fn check_isolation(exam: &mut Diagnosis<'_>, segment: &PodSubnet, pods: &[RunningPod<'_>]) {
    let isolated = pods.iter().filter(|it| it.port.is_isolated);
    let cure = |pod: &RunningPod| {
        sh!(
            "bridge link set dev {port} isolated off",
            port = pod.port.name
        )
    };
    let cures: Vec<_> = isolated.map(|pod| (pod, cure(pod))).collect();
    if cures.len() > 1 && !segment.isolates {
        let what = "do not reach each other, since their ports are isolated";
        report(exam, FindingCode::PodUnreachable, what, cures);
    }
}

/// A bridge drops what is too large for a port, and tells nobody. So large packets vanish between
/// a pod with another MTU and each new pod.
fn check_mtus(exam: &mut Diagnosis<'_>, segment: &PodSubnet, pods: &[RunningPod<'_>]) {
    // While the config's own MTU is in doubt, it is no measure.
    let is_in_doubt =
        exam.has_found(FindingCode::MtuTooLarge) || exam.has_found(FindingCode::PathMtu);
    if is_in_doubt || segment.bridge.is_none() {
        return;
    }
    let Some(wanted) = segment.mtu else {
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
                ip = ip_in(pod),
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
        report(exam, code, &what, cures);
    }
}
