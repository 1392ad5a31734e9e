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
        let analysis = analyse(snapshot, layout);
        run_checks(&analysis, probes, effort, are_dirs_given)
    });
    DoctorReport { gate, ..report }
}

/// Runs the checks that are cheap enough for the watcher: they start no program and send nothing.
pub fn glance(snapshot: &Snapshot, layout: &Layout) -> Vec<Finding> {
    let analysis = analyse(snapshot, layout);
    run_checks(&analysis, &Probes::default(), Effort::Glance, true).findings
}

fn analyse(snapshot: &Snapshot, layout: &Layout) -> Analysis {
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
    let node = &analysis.snapshot;
    let Ok(choice) = analysis.detected_runtime() else {
        return DoctorReport::default();
    };
    let mut exam = Diagnosis {
        analysis,
        node,
        probes,
        effort,
        installed: analysis.generation.as_ref(),
        runtime: &choice.runtime,
        is_runtime_found: choice.is_found,
        attachments: Vec::new(),
        report: DoctorReport::default(),
    };
    let running = crate::node::running_pods(node);
    exam.attachments = exam
        .readable("the pods' networks", running)
        .unwrap_or_default();
    runtime::check_settings(&mut exam, choice);

    let networks = configs::check(&mut exam);
    for network in &networks {
        plugins::check(&mut exam, network);
    }
    runtime::check_directories(&mut exam, are_dirs_given);
    plugins::check_nomad_bridge(&mut exam);
    runtime::check_watch(&mut exam);
    pod_cache::check_state_files(&mut exam, &networks);
    for network in networks.iter().filter(|network| !network.is_going) {
        check_network(&mut exam, network);
    }
    if exam.is_full() {
        let round = peers::check(&mut exam);
        traffic::check(&mut exam, &networks, &round);
        trial::check(&mut exam, &networks);
        record::check(&mut exam);
    }

    let Diagnosis {
        mut report,
        runtime,
        ..
    } = exam;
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
fn check_network(exam: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    flannel::check_subnet_file(exam, &network.config);
    let node = exam.node;
    let (Some(subnet_file), Some(live)) = (
        exam.readable("the live network", node.subnet_file(&network.config)),
        exam.readable("the live network", node.network()),
    ) else {
        return;
    };
    let subnet_file = subnet_file.as_ref();

    for interface in interfaces(&network.config, subnet_file) {
        leases::check(exam, &network.config, &interface);
        firewall::check_tools(exam, &interface);
        sysctls::check_sysctls(exam, &network.config, &interface, live.ok());
    }
    firewall::check_mark_chain(exam, &network.config, subnet_file);
    network_conflicts::check(exam, network);
    match live {
        Ok(live) => {
            bridge::check(exam, network, subnet_file, live);
            flannel::check_tunnels(exam, subnet_file, live);
        }
        Err(reason) => exam.skipped(format!("the live links, addresses and routes: {reason}")),
    }
}
