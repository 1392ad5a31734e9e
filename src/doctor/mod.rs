//! What `doctor` and the watcher find: a pure function of the analysis, on any node, whoever
//! installed it. The checks follow a pod's way: the runtime's settings, the configs, the plugins,
//! the live network, running pods' traffic, and then a trial.
//!
//! - What could not be read is listed as not checked. It is never a finding, nor a pass.
//! - Each remedy is a command that may be run as printed (`shell.rs`).
//!
//! Start with `report`. `finding.rs` lists the codes.

mod bridge;
mod configs;
mod context;
mod cri;
mod finding;
mod firewall;
mod flannel;
mod intended_network;
mod leases;
mod network_conflicts;
mod peers;
mod platform;
mod plugins;
mod pod_cache;
mod probes;
mod record;
mod referenced_files;
mod remedy;
mod report;
mod runtime;
mod sysctls;
#[cfg(test)]
mod tests;
mod text_report;
mod traffic;
mod trial;

pub use context::Effort;
#[cfg(test)]
pub use finding::Severity;
pub use finding::{Finding, FindingCode};
pub use peers::peer_findings;
pub use probes::Probes;
pub use text_report::report_lines;

use crate::cni::{Layout, interfaces};
use crate::node::{Analysis, Node, Snapshot, inspect_with};
use crate::peers::GateStatus;
use crate::state::{Generation, Record};
use context::{ActiveNetwork, Diagnosis};
use report::DoctorReport;

/// Examines the node as `doctor` does. With `Effort::Full` that sends packets.
pub fn diagnose(layout: &Layout, effort: Effort) -> DoctorReport {
    let node = Node::new(layout);
    let are_dirs_given = layout.bin_dir.is_some() || layout.conf_dir.is_some();
    let gate = GateStatus::read(&node.state);
    let report = inspect_with(&node, Probes::default(), |snapshot, probes| {
        let analysis = analyse_snapshot(snapshot, layout);
        run_checks(&analysis, probes, effort, are_dirs_given)
    });
    DoctorReport { gate, ..report }
}

/// Runs the checks that are cheap enough for the watcher: they start no program and send nothing.
pub fn glance(snapshot: &Snapshot, layout: &Layout) -> Vec<Finding> {
    let analysis = analyse_snapshot(snapshot, layout);
    run_checks(&analysis, &Probes::default(), Effort::Glance, true).findings
}

fn analyse_snapshot(snapshot: &Snapshot, layout: &Layout) -> Analysis {
    let installed = snapshot.stored.record.as_ref().and_then(Record::installed);
    let dirs = layout.directories(installed.map(Generation::directories));
    Analysis::new(snapshot, installed, dirs.into())
}

/// `are_dirs_given`: the operator has named our directories, so the runtime is meant to use them.
pub fn run_checks(
    analysis: &Analysis,
    probes: &Probes,
    effort: Effort,
    are_dirs_given: bool,
) -> DoctorReport {
    let snapshot = &analysis.snapshot;
    let Ok(detected) = analysis.detected_runtime() else {
        return DoctorReport::default();
    };
    let mut diagnosis = Diagnosis {
        analysis,
        snapshot,
        probes,
        effort,
        installed: analysis.generation.as_ref(),
        runtime: &detected.runtime,
        is_runtime_found: detected.is_found,
        attachments: Vec::new(),
        report: DoctorReport::default(),
    };
    let running = crate::node::running_pods(snapshot);
    diagnosis.attachments = diagnosis
        .ok_or_not_checked("the pods' networks", running)
        .unwrap_or_default();
    runtime::check_settings(&mut diagnosis, detected);

    let networks = configs::check_configs(&mut diagnosis);
    for network in &networks {
        plugins::check_chain_plugins(&mut diagnosis, network);
    }
    runtime::check_directories(&mut diagnosis, are_dirs_given);
    plugins::check_nomad_bridge(&mut diagnosis);
    runtime::check_conf_dir_watch(&mut diagnosis);
    pod_cache::check_empty_state_files(&mut diagnosis, &networks);
    for network in networks.iter().filter(|network| !network.is_displaced) {
        check_network(&mut diagnosis, network);
    }
    if diagnosis.is_thorough() {
        let node_probes = peers::check_peers(&mut diagnosis);
        traffic::check_pod_traffic(&mut diagnosis, &networks, &node_probes);
        trial::check_with_trial_pods(&mut diagnosis, &networks);
        record::check_against_record(&mut diagnosis);
    }

    let Diagnosis {
        mut report,
        runtime,
        ..
    } = diagnosis;
    report
        .findings
        .sort_by_key(|finding| (finding.severity, finding.code));
    DoctorReport {
        healthy: report.findings.is_empty(),
        conf_dir: runtime.conf_dir.display().to_string(),
        bin_dirs: runtime
            .bin_dirs
            .iter()
            .map(|dir| dir.display().to_string())
            .collect(),
        ..report
    }
}

/// What one config's pods meet on the node.
fn check_network(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    flannel::check_subnet_file(diagnosis, &network.config);
    let snapshot = diagnosis.snapshot;
    let (Some(subnet_file), Some(live)) = (
        diagnosis.ok_or_not_checked("the live network", snapshot.subnet_file(&network.config)),
        diagnosis.ok_or_not_checked("the live network", snapshot.network()),
    ) else {
        return;
    };
    let subnet_file = subnet_file.as_ref();

    for interface in interfaces(&network.config, subnet_file) {
        leases::check_leases(diagnosis, &network.config, &interface);
        firewall::check_tools(diagnosis, &interface);
        sysctls::check_sysctls(diagnosis, &network.config, &interface, live.ok());
    }
    firewall::check_mark_chain(diagnosis, &network.config, subnet_file);
    network_conflicts::check_mtu_and_range(diagnosis, network);
    match live {
        Ok(live) => {
            bridge::check_bridge(diagnosis, network, subnet_file, live);
            flannel::check_tunnels(diagnosis, subnet_file, live);
        }
        Err(reason) => {
            diagnosis.mark_not_checked(format!("the live links, addresses and routes: {reason}"))
        }
    }
}
