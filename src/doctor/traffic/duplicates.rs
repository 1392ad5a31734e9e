//! Finds running pods that share an address, or soon will. That happens when host-local's leases
//! are deleted under running pods, so that it hands their addresses out again.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use super::pod_network::PodNetwork;
use super::pods::{PodNamespaces, RunningPod};
use crate::cni::{NetworkConfig, interfaces};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::{Finding, FindingCode, Severity};
use crate::doctor::remedy::{ShellCommand, sh};
use crate::node;
use crate::sys::text::first_few;

/// Reports addresses that two pods have, and warns of running pods that have lost their lease.
pub fn check_addresses(
    diagnosis: &mut Diagnosis<'_>,
    network: &PodNetwork<'_>,
    config: &NetworkConfig,
    pods: &[RunningPod<'_>],
    namespaces: &PodNamespaces,
) {
    diagnosis.mark_checked("the pods' addresses");
    let mut holders = holders_by_address(network, pods, namespaces);
    holders.retain(|_, names| names.len() > 1);
    let (unleased, leases): (Vec<&str>, Vec<ShellCommand>) =
        lost_leases(diagnosis, network, config, pods)
            .into_iter()
            .unzip();

    if !unleased.is_empty() {
        let dir = config.lease_dir();
        let evidence = format!(
            "these pods have no lease in {}, so new pods may get their addresses: {}",
            dir.display(),
            first_few(unleased)
        );
        let write_all = ShellCommand::join(leases, " && ");
        let remedy = sh!(
            "(mkdir -p {dir} && cd {dir} && {write_all})",
            dir,
            write_all
        );
        let severity = if holders.is_empty() {
            Severity::Warning
        } else {
            Severity::Error
        };
        diagnosis.push_finding(Finding {
            severity,
            ..Finding::new(FindingCode::DuplicateAddress, evidence, remedy.into())
        });
    }
    if !holders.is_empty() {
        let describe = |(address, names): (&IpAddr, &Vec<String>)| {
            format!("{address} ({})", names.join(" and "))
        };
        let evidence = format!(
            "pods share an address, so each gets only some of its packets: {}",
            first_few(holders.iter().map(describe))
        );
        diagnosis.add_finding(
            FindingCode::DuplicateAddress,
            evidence,
            super::defects::recreate_pods(),
        );
    }
}

/// Returns the names of the pods that have each address. A pod that the runtime's cache has lost is
/// found by its port on the pods' bridge, and named by its network namespace.
fn holders_by_address(
    network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
    namespaces: &PodNamespaces,
) -> BTreeMap<IpAddr, Vec<String>> {
    let by_path: BTreeMap<&Path, &RunningPod<'_>> =
        pods.iter().map(|pod| (pod.namespace, pod)).collect();
    let bridge = pods.iter().find_map(|pod| pod.port.master);
    let mut holders = BTreeMap::<IpAddr, Vec<String>>::new();
    for (path, inside) in &namespaces.all {
        let pod = by_path.get(path.as_path());
        for link in inside.links.iter().filter(|link| link.is_up) {
            let port = namespaces.port_of(link).filter(|port| port.is_up);
            let is_on_network = match pod {
                Some(pod) => pod.link.index == link.index,
                None => bridge.is_some() && port.is_some_and(|port| port.master == bridge),
            };
            let name = match pod.filter(|pod| pod.is_known_by_namespace()) {
                Some(pod) => pod.name.clone(),
                None => format!("the pod in {}", path.display()),
            };
            for address in link.addresses.iter().map(|address| address.addr()) {
                if is_on_network && network.subnet.range_of(address).is_some() {
                    holders.entry(address).or_default().push(name.clone());
                }
            }
        }
    }
    holders
}

/// Returns the name of each pod whose address host-local takes to be free, and the command that
/// writes its lease again, in the leases' directory. A lease that has appeared meanwhile stays.
fn lost_leases<'a>(
    diagnosis: &Diagnosis<'_>,
    network: &PodNetwork<'_>,
    config: &NetworkConfig,
    pods: &'a [RunningPod<'_>],
) -> Vec<(&'a str, ShellCommand)> {
    let subnet_file = diagnosis.snapshot.subnet_file(config).ok().flatten();
    let entries = interfaces(config, subnet_file.as_ref());
    let is_host_local = entries
        .iter()
        .any(|entry| entry.ipam_plugin() == "host-local");
    let (Ok(leases), true) = (node::leases(diagnosis.snapshot, config), is_host_local) else {
        return Vec::new();
    };

    let mut lost = Vec::new();
    for pod in pods.iter().filter(|pod| pod.is_known_by_namespace()) {
        // Only a cached config shows that the pod's lease was ever in this directory.
        let Some(attachment) = pod.attachment.filter(|attachment| {
            attachment
                .config
                .as_ref()
                .is_some_and(|saved| saved.lease_dir() == config.lease_dir())
        }) else {
            continue;
        };
        for address in pod.addresses.iter().map(|address| address.addr()) {
            if network.subnet.range_of(address).is_some() && !leases.contains(&address) {
                let write = sh!(
                    r"{{ [ -e {address} ] || printf '%s\r\n%s' {container} {interface} >{address}; }}",
                    address,
                    container = attachment.container,
                    interface = attachment.interface
                );
                lost.push((pod.name.as_str(), write));
            }
        }
    }
    lost
}
