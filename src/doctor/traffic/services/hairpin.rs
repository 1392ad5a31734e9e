//! Checks that a pod can reach itself through a Service. The bridge must then send the pod's packet
//! back through the port that it came from, which it does only in hairpin mode.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::Firewall;
use crate::doctor::remedy::{ShellCommand, sh};
use crate::doctor::traffic::pod_network::PodNetwork;
use crate::doctor::traffic::pods::RunningPod;
use crate::sys::Family;
use crate::sys::text::first_few;

/// Reports the pods whose port is not in hairpin mode. It is an error for a pod that is an endpoint
/// of some Service, and only a note for the others.
///
/// A bridge whose packets bypass the firewall needs no hairpin mode, since the node routes the
/// packet back. A promiscuous bridge may do without it, depending on the kernel, so it gets the
/// note.
pub fn check_hairpin(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    pods: &[&RunningPod<'_>],
    firewall: &Firewall,
    family: Family,
) {
    let is_filtered = diagnosis
        .snapshot
        .sysctl(&format!("net/bridge/bridge-nf-call-{}", family.iptables()));
    let lacks_it = |pod: &&RunningPod| pod.node_link.is_bridge() && !pod.port.has_hairpin;
    let lacking = Vec::from_iter(pods.iter().copied().filter(lacks_it));
    if lacking.is_empty() || is_filtered.as_deref() != Some("1") {
        return;
    }

    let endpoints = match &firewall.kube_proxy_table {
        Some(table) => Some(&table.endpoint_addresses),
        None => diagnosis.probes.endpoint_addresses.get(&family).ok(),
    };
    let is_endpoint = |pod: &&RunningPod| {
        let has_pod =
            |all: &BTreeSet<IpAddr>| pod.addresses.iter().any(|own| all.contains(&own.addr()));
        endpoints.is_some_and(has_pod) && !pod.node_link.is_promiscuous
    };
    let hit = Vec::from_iter(lacking.iter().copied().filter(is_endpoint));
    let describe = |pods: &[&RunningPod]| {
        let names = first_few(pods.iter().map(|pod| &pod.name));
        format!(
            "hairpin mode is off for {names}, so a call to a Service fails if it leads back to the pod that made it"
        )
    };
    let setting = format!(
        "set \"hairpinMode\": true for the bridge where {} comes from",
        network.config_path.display()
    );
    let Some(first) = hit.first() else {
        return diagnosis.add_note(
            FindingCode::ServiceUnreachable,
            format!("{}; {setting}", describe(&lacking)),
        );
    };

    let command: ShellCommand = sh!(
        r#"for port in /sys/class/net/{bridge}/brif/veth*; do bridge link set dev "${{port##*/}}" hairpin on; done"#,
        bridge = first.node_link.name
    );
    let remedy = if network.subnet.has_hairpin {
        command.into()
    } else {
        command.comment(format!("for new pods, {setting}"))
    };
    diagnosis.add_finding(FindingCode::ServiceUnreachable, describe(&hit), remedy);
}
