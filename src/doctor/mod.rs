//! Says why a node's pods have no network, and how to fix that. It works on any node, whoever
//! installed it. Start with `run_checks`, which calls every check in order.
//!
//! # Read, probe, judge
//!
//! 1. **Read.** The `node` module takes a `Snapshot` of the node, and its `Analysis` says what the
//!    runtime makes of that.
//! 2. **Probe.** `probes.rs` adds what a snapshot does not hold: firewall rules, the replies to
//!    real packets, and a trial pod. A probe runs only when a check asks for its result.
//! 3. **Judge.** Each check reads the analysis and the probes through a `Diagnosis` (`context.rs`),
//!    and adds findings to its report. A check does no I/O.
//!
//! These steps form a loop. A check that asks for something not yet read or probed gets an error;
//! the answer is then fetched, and all checks start over, until no question is left. `diagnose`
//! runs that loop for the `doctor` command. The watcher calls `glance`, which sends nothing.
//!
//! # Rules
//!
//! - What could not be read is listed as not checked. It is never a finding, nor a pass.
//! - Each remedy is a command that may be run as printed. Build it with `sh!` (`remedy.rs`).
//! - A packet that passes overrules a finding that predicted its loss.
//!
//! # Files
//!
//! The checks follow a pod's way:
//!
//! - The runtime: `runtime_settings.rs`, `runtime.rs` (its directories, and whether it is ready)
//!   and `pod_cache.rs` (its pods).
//! - The configs: `configs.rs`, with `intended_network.rs` (their order) and `referenced_files.rs`.
//! - A chain as a whole: `chain_problems.rs` reports the problems for which `install` refuses one.
//! - The plugins: `plugins.rs`, with `platform.rs` for remedies on k3s and MicroK8s.
//! - The live network: `flannel.rs`, `flanneld.rs` (what runs it), `leases.rs`, `sysctls.rs`,
//!   `network_conflicts.rs` (MTU and range) and `bridge.rs`.
//! - Real packets: `peers.rs` (from the node) and `traffic/` (from pods, also to
//!   Services). `firewall/` finds the
//!   rules that drop them.
//! - Last come `trial.rs` (a throwaway pod) and `record.rs` (drift from what we installed).
//!
//! `finding.rs` lists the codes, and `report.rs` has the report, as JSON and as text.
//!
//! # Adding a finding
//!
//! 1. Add a variant to `FindingCode` in `finding.rs`. Its name in kebab case is the public code.
//! 2. Mind its place: findings are printed in the order of the variants, so put it after every
//!    fault that must be fixed first.
//! 3. List it in `FindingCode::severity`. A new code must be an error, because released alert rules
//!    page for every code that they do not know. For advice that should page nobody, call
//!    `add_note` in step 4 instead of `add_finding`. If the fault alone would fail a trial pod,
//!    list it in `would_fail_trial` too.
//! 4. If a config alone can cause it, make it a `ChainProblem` in `node/`, so that `install`
//!    refuses it too. Otherwise detect it in the file for its subject. Call a new check from
//!    `run_checks` or, if it is about one config's network, from `check_network`. Pass each read
//!    through `Diagnosis::ok_or_not_checked`, and report the fault with `add_finding`: the code,
//!    the evidence and a remedy. The watcher runs the check too, unless it is behind `is_thorough`.
//!    `flannel::check_subnet_file` is a short example.
//! 5. Add the code to the table "Finding codes" in docs/interface.md, which a test compares with
//!    the enum. Add it to the row for its symptom in docs/doctor.md.
//! 6. Add a test to `tests.rs`: damage a `flannel_node()`, and call `assert_findings` with an empty
//!    `expect![[""]]`. `UPDATE_EXPECT=1 cargo test` fills in the text for you to review.

mod bridge;
mod chain_problems;
mod configs;
mod context;
mod finding;
mod firewall;
mod flannel;
mod flanneld;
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
mod runtime_settings;
mod sysctls;
#[cfg(test)]
mod tests;
mod traffic;
mod trial;

pub use context::Effort;
pub use finding::{Finding, FindingCode, Severity};
pub use flanneld::Flanneld;
pub use peers::{do_all_peers_answer, peer_findings, why_probes_prove_nothing};
pub use probes::Probes;
pub use report::report_lines;

use crate::cni::{Layout, interfaces};
use crate::node::{Analysis, Node, Observer, ProgramResults, Snapshot, StoredState, inspect_with};
use crate::peers::GateStatus;
use crate::state::{FirstOriginals, Generation, Record};
use context::{ActiveNetwork, Diagnosis};
use report::DoctorReport;

/// Examines the node for the `doctor` command. With `Effort::Full` this sends packets.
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

/// Reads the node, and returns the codes of the errors that `glance` finds and that a rollout may
/// have caused. The gate compares those from before and after flanneld's start.
pub fn errors_for_gate(node: &Node, record: Option<Record>, layout: &Layout) -> Vec<String> {
    use FindingCode::*;

    // These come with time, or when the node joins its cluster again. No undo would cure them.
    const NO_ROLLOUTS_DOING: [FindingCode; 3] = [DiskFull, LeasesExhausted, BridgeClash];
    let stored = StoredState::new(record, FirstOriginals::default());
    let findings = Observer::new(node, stored, ProgramResults::default())
        .run_until_read(|snapshot| glance(snapshot, layout));
    let errors = findings.iter().filter(|finding| {
        finding.severity == Severity::Error && !NO_ROLLOUTS_DOING.contains(&finding.code)
    });
    let mut codes = Vec::from_iter(errors.map(|finding| finding.code.to_string()));
    codes.dedup();
    codes
}

/// Works out what the runtime makes of `snapshot`. Directories that `layout` does not name are
/// those of the installed generation, or else the defaults.
fn analyse_snapshot(snapshot: &Snapshot, layout: &Layout) -> Analysis {
    let installed = snapshot.stored.record.as_ref().and_then(Record::installed);
    let dirs = layout.directories(installed.map(Generation::directories));
    Analysis::new(snapshot, installed, dirs.into())
}

/// Runs every check that `effort` allows, and returns the report with its findings in the order in
/// which to fix them. It does no I/O of its own.
///
/// `are_dirs_given` says that the operator has named our directories, so the runtime is meant to
/// use them.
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
    runtime_settings::check_settings(&mut diagnosis, detected);

    let networks = configs::check_configs(&mut diagnosis);
    for network in &networks {
        plugins::list_chain_plugins(&mut diagnosis, network);
        chain_problems::check_chain(&mut diagnosis, network);
    }
    runtime::check_directories(&mut diagnosis, are_dirs_given);
    plugins::check_nomad_bridge(&mut diagnosis);
    runtime::check_directory_entries(&mut diagnosis);
    runtime::check_conf_dir_watch(&mut diagnosis);
    runtime::check_readiness(&mut diagnosis);
    pod_cache::check_empty_state_files(&mut diagnosis, &networks);
    let others = configs::other_networks_with_pods(&mut diagnosis, &networks);
    let in_use = networks.iter().filter(|network| !network.is_displaced);
    let in_use = Vec::from_iter(in_use.chain(&others));
    for network in &in_use {
        check_network(&mut diagnosis, network);
    }
    if diagnosis.is_thorough() {
        let node_probes = peers::check_peers(&mut diagnosis);
        traffic::check_pod_traffic(&mut diagnosis, &in_use, &node_probes);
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
        runtime: analysis.runtime_summary().unwrap_or_default(),
        conf_dir: runtime.conf_dir.display().to_string(),
        bin_dirs: runtime
            .bin_dirs
            .iter()
            .map(|dir| dir.display().to_string())
            .collect(),
        ..report
    }
}

/// Checks what the pods of one config need from the node: flannel's subnet file, leases, firewall
/// tools, sysctls, the MTU, the bridge and the tunnel.
fn check_network(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    plugins::check_multus_daemon(diagnosis, network);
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
