//! Read-only checks along a pod's whole way, on any node, whoever installed it: the runtime's
//! settings, the configs, the plugins, a trial, and then the live network.

mod bridge;
mod configs;
mod exam;
pub mod finding;
mod firewall;
mod flannel;
mod leases;
mod links;
mod order;
mod plugins;
mod pods;
mod record;
mod references;
mod report;
mod rules;
mod runtime;
mod shell;
mod trial;

use exam::{Effort, Exam, InUse};
pub use report::{ConfigView, PluginView, Report};

use crate::cni::interface::interfaces;
use crate::cni::subnet;
use crate::model::generation::Generation;
use crate::observe::node::Node;
use crate::observe::pods::live_attachments;
use crate::observe::runtime::Runtime;
use crate::observe::surroundings::Surroundings;
use crate::settings::Layout;
use crate::status::Status;

pub fn examine(layout: &Layout) -> Report {
    let node = Node::new(layout);
    let status = Status::read(&node);
    let record = status
        .as_ref()
        .ok()
        .and_then(|status| status.record.as_ref());
    let installed = record.and_then(|record| record.installed());
    let can_roll_back = record
        .and_then(|record| record.previous.as_ref())
        .is_some_and(Generation::publishes);

    run(&node, layout, installed, Effort::Full, |exam, networks| {
        trial::check(exam, networks, can_roll_back);
        if let Some(status) = exam.readable("our record", status.as_ref().map_err(Clone::clone)) {
            record::check(exam, status);
        }
    })
}

/// The checks that are cheap enough for each resync.
pub fn glance(node: &Node, layout: &Layout, installed: Option<&Generation>) -> Report {
    run(node, layout, installed, Effort::Glance, |_, _| {})
}

fn run(
    node: &Node,
    layout: &Layout,
    installed: Option<&Generation>,
    effort: Effort,
    go_on: impl FnOnce(&mut Exam<'_>, &[InUse]),
) -> Report {
    let (bin_dir, conf_dir) = layout.directories(installed.map(Generation::directories));
    let our_conf_dir = installed
        .is_none_or(Generation::has_configs)
        .then_some(conf_dir.as_path());
    let found = crate::observe::runtime::find(node, &bin_dir, our_conf_dir, effort == Effort::Full);
    let mut exam = Exam {
        node,
        root: &node.root,
        effort,
        installed,
        runtime: found
            .runtime
            .clone()
            .unwrap_or_else(|| Runtime::assumed(&bin_dir, &conf_dir)),
        is_runtime_found: found.runtime.is_some(),
        picks_by_name: false,
        our_bin_dir: &bin_dir,
        attachments: Vec::new(),
        report: Report::default(),
    };
    exam.attachments = exam
        .readable("the pods' networks", live_attachments(&node.root))
        .unwrap_or_default();
    runtime::check_settings(&mut exam, &found, &conf_dir);

    let networks = configs::check(&mut exam);
    for network in &networks {
        plugins::check(&mut exam, network);
    }
    let is_intended = installed.is_some() || layout.bin_dir.is_some() || layout.conf_dir.is_some();
    runtime::check_directories(&mut exam, our_conf_dir, is_intended);
    pods::check_state_files(&mut exam, &networks);
    for network in networks.iter().filter(|network| !network.is_going) {
        check_network(&mut exam, network);
    }
    go_on(&mut exam, &networks);

    let Exam {
        mut report,
        runtime,
        ..
    } = exam;
    report
        .findings
        .sort_by_key(|finding| (finding.severity, finding.code));
    Report {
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
fn check_network(exam: &mut Exam<'_>, network: &InUse) {
    flannel::check_subnet_file(exam, &network.config);
    let subnet_paths = subnet::path_of(&network.config).into_iter().collect();
    let Some(surroundings) = exam.readable(
        "the live network",
        Surroundings::read(exam.root, &subnet_paths),
    ) else {
        return;
    };

    for interface in interfaces(&network.config, surroundings.subnet_file(&network.config)) {
        leases::check(exam, &network.config, &interface);
        firewall::check(exam, &network.config, &interface, &surroundings);
        links::check_sysctls(exam, &network.config, &interface, &surroundings);
    }
    match &surroundings.network {
        Ok(live) => {
            bridge::check(exam, network, &surroundings, live);
            flannel::check_tunnels(exam, network, &surroundings, live);
        }
        Err(reason) => exam.skipped(format!("the live links, addresses and routes: {reason}")),
    }
}
