//! Checks that a plan predicts the node. The analysis of a snapshot with the plan applied must
//! equal the analysis of the node after the real run.
//!
//! The random nodes are seeded, and lie in real directories. `PREDICTED_NODES` sets their number.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::disk_node::DiskNode;
use super::generator::{FURTHER, Generator, OTHER_BRIDGE, READY};
use super::samples::{self, OURS, PLUGINS, conflist, path_of};
use crate::doctor::{self, Effort, Probes};
use crate::install::{self, Drift, Goal, Installer, PlanInput, RunOptions, RunOutcome};
use crate::node::{Analysis, Build, ConfigFile, Program, Snapshot, inspect};
use crate::settings::TrialMode;
use crate::sys::{Digest, Error, Result};
use crate::trial::Trials;

/// Settings of a runtime, each as a file and its text.
const CONTAINERD: (&str, &str) = ("/etc/containerd/config.toml", "version = 2");
const CRIO: (&str, &str) = ("/etc/crio/crio.conf", "[crio.network]");
const CRIO_WITH_TWO_BIN_DIRS: (&str, &str) = (
    CRIO.0,
    "[crio.network]\nplugin_dirs = ['/usr/libexec/cni', '/opt/cni/bin']",
);
const RUNTIMES: [(&str, &str); 5] = [
    CONTAINERD,
    (
        CONTAINERD.0,
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.cni]\nmax_conf_num = 2",
    ),
    CRIO,
    (CRIO.0, "[crio.network]\ncni_default_network = 'net'"),
    CRIO_WITH_TWO_BIN_DIRS,
];

const FAILING_PLUGIN: &str = "#!/bin/sh\nexit 1\n";

/// Each part of an analysis, as text.
type Description = BTreeMap<String, String>;

#[test]
fn a_plan_predicts_the_analysis_after_its_run() {
    let count = std::env::var("PREDICTED_NODES").map_or(20, |count| count.parse().unwrap());
    let mut actions = BTreeSet::new();
    for seed in 0..count {
        let (node, mut generator) = (DiskNode::new(), Generator::new(seed));
        for _ in 0..generator.below(3) {
            let (file, settings) = generator.pick(&RUNTIMES);
            generator.note(format!("write {file} {settings:?}"));
            node.write(file, settings);
        }
        for _ in 0..generator.below(7) {
            node.apply(&generator.foreign_act());
        }
        for _ in 0..5 {
            for _ in 0..generator.below(3) {
                node.apply(&generator.foreign_act());
            }
            let outcome = check_run(&node, generator.goal(), &generator.story());
            actions.extend(outcome.steps.iter().map(|step| step.action.to_string()));
        }
    }
    assert_eq!(
        Vec::from_iter(actions),
        ["create", "remove", "replace", "restore", "retire"]
    );
}

#[test]
fn a_plan_predicts_the_restore_of_a_link_that_loops() {
    let node = node_with(CONTAINERD);
    node.link("bridge", "bridge");
    let install = samples::install("old", &PLUGINS[..4])
        .conflist(OURS, &bridge_conflist("net"))
        .conflist_after(READY);
    check_run(&node, install, "install");

    let outcome = check_run(&node, Goal::Restore, "restore");
    assert_eq!(actions_on("bridge", &outcome), ["restore"]);
}

#[test]
fn a_plan_predicts_the_replacement_of_a_link_to_another_bin_dir() {
    let node = node_with(CRIO_WITH_TWO_BIN_DIRS);
    node.write(OTHER_BRIDGE, FAILING_PLUGIN);
    node.link("bridge", OTHER_BRIDGE);
    node.write(FURTHER, &conflist("theirs", "1.1.0", &["bridge"]));

    let outcome = check_run(&node, samples::install("old", &PLUGINS[..4]), "install");
    assert_eq!(actions_on("bridge", &outcome), ["replace"]);
}

#[test]
fn a_plan_predicts_a_repair_that_is_refused() {
    let node = node_with(CRIO_WITH_TWO_BIN_DIRS);
    let install = samples::install("newer", &PLUGINS[..2])
        .conflist(OURS, &bridge_conflist("net"))
        .network(FURTHER, &bridge_conflist("storage"));
    check_run(&node, install, "install");
    node.write(OTHER_BRIDGE, "");
    node.delete(FURTHER);

    let outcome = check_run(&node, Goal::Keep(None), "repair");
    assert!(outcome.failures.contains_key(&path_of(FURTHER)));
}

fn node_with((file, settings): (&str, &str)) -> DiskNode {
    let node = DiskNode::new();
    node.write(file, settings);
    node
}

fn bridge_conflist(network: &str) -> String {
    conflist(network, "1.0.0", &["bridge"])
}

fn actions_on(name: &str, outcome: &RunOutcome) -> Vec<String> {
    let steps = outcome
        .steps
        .iter()
        .filter(|step| step.path == path_of(name));
    steps.map(|step| step.action.to_string()).collect()
}

/// Predicts a run, makes it, and asserts that the two agree. A failure prints `story`.
fn check_run(node: &DiskNode, goal: impl Into<Goal>, story: &str) -> RunOutcome {
    let mut goal = goal.into();
    if let Goal::Declare(declaration) = &mut goal {
        // The test need not run as root, so the files must belong to its own user.
        declaration.generation.uid = nix::unistd::geteuid().as_raw();
    }
    let (node, goal) = (Arc::new(node.open()), &goal);
    let options = RunOptions {
        trial: TrialMode::Off,
        ..RunOptions::default()
    };
    let predicted = inspect(&node, |snapshot| predict(snapshot, goal, &options));

    let mut outcome = RunOutcome::default();
    let result = Installer::new(node.clone(), false).reach_goal(goal, &options, None, &mut outcome);
    assert_eq!(
        result.err().map(|error| error.message),
        predicted.clone().err().map(|error| error.message),
        "{story}"
    );

    if let Ok(predicted) = predicted {
        let real = with_refusals(inspect(&node, describe), &outcome.failures);
        for part in predicted.keys().chain(real.keys()) {
            assert_eq!(
                predicted.get(part),
                real.get(part),
                "{part}, predicted and real\n{story}"
            );
        }
    }
    outcome
}

fn predict(snapshot: &Snapshot, goal: &Goal, options: &RunOptions) -> Result<Description> {
    let stored = &snapshot.stored;
    let Some(target) = goal.target(stored.record.as_ref(), &stored.claims)? else {
        return Ok(describe(snapshot));
    };
    let given = PlanInput {
        snapshot,
        trials: &Trials::default(),
        held_paths: &options.held_paths,
        force: options.force,
        trial: options.trial,
        refuses_regressions: true,
    };
    let plan = install::make_plan(goal, target, given)?;
    let after = describe(&snapshot.after(&plan.change));
    Ok(with_refusals(after, &plan.refusals))
}

fn with_refusals(mut parts: Description, refusals: &BTreeMap<PathBuf, Error>) -> Description {
    for (path, error) in refusals {
        let part = format!("refusal to repair {}", path.display());
        parts.insert(part, error.message.clone());
    }
    parts
}

fn describe(snapshot: &Snapshot) -> Description {
    let analysis = Analysis::of(snapshot);
    let mut parts = Description::new();
    let mut add = |part: &str, value: &dyn std::fmt::Debug| {
        parts.insert(part.into(), format!("{value:?}"));
    };
    let summary = |file: &ConfigFile| (file.name(), file.why_not_valid());

    add("runtime", &analysis.detected_runtime());
    add(
        "selection",
        &analysis.loaded_configs().map(|selection| {
            let files: Vec<_> = selection.files.iter().map(|file| summary(file)).collect();
            let loaded: Vec<_> = selection.loaded.iter().map(|file| file.name()).collect();
            (
                files,
                loaded,
                selection.blocker.as_deref().map(summary),
                &selection.reason,
            )
        }),
    );
    add("live chains", &analysis.live_chains());
    for name in PLUGINS {
        let copy = analysis
            .plugin(name)
            .map(|program| program.map(|program| identity(snapshot, program)));
        add(&format!("copy of {name}"), &copy);
    }

    let drift = Drift::of(&analysis);
    for (path, file) in &drift.files {
        add(&format!("state of {}", path.display()), &file.state);
    }
    for (file, class) in &drift.configs {
        add(&format!("class of {}", file.name()), class);
    }
    add(
        "shadow",
        &analysis
            .shadowing_config()
            .map(|(file, shadow)| (file.name(), shadow)),
    );
    add("wait", &analysis.wait_reason());

    let claims = &snapshot.stored.claims;
    for (path, first) in &claims.firsts.by_path {
        add(
            &format!("claim on {}", path.display()),
            &(claims.of(path), first),
        );
    }
    add("configs before us", &claims.firsts.config_names);

    let report = doctor::run_checks(&analysis, &Probes::default(), Effort::Full, false);
    add(
        "findings",
        &Vec::from_iter(report.findings.iter().map(|finding| finding.code)),
    );
    parts
}

/// Returns the path at which a plugin is called, and the digest of its bytes. A plan's plugin has
/// a digest before it is on the disk.
fn identity(snapshot: &Snapshot, program: Program) -> (PathBuf, Option<String>) {
    let digest = match program.build {
        Build::Planned(digest) => Some(digest),
        Build::Installed(_) => snapshot
            .content(&program.file)
            .ok()
            .flatten()
            .map(|bytes| Digest::of(&bytes)),
    };
    (program.path, digest.map(String::from))
}
