//! Before and after are the same function: on random nodes in real directories, the analysis of a
//! snapshot with a plan applied equals that of the node after the real run.
//!
//! The nodes are seeded. `PREDICTED_NODES` asks for a longer run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::random_node::RandomNode;
use super::samples::PLUGINS;
use crate::doctor::{self, Effort, Probes};
use crate::install::{self, Drift, Goal, Installer, PlanInput, RunOptions, RunOutcome};
use crate::node::{Analysis, Build, ConfigFile, Program, Snapshot, inspect};
use crate::settings::TrialMode;
use crate::sys::{Digest, Error, Result};
use crate::trial::Trials;

/// A restored link that loops; a replaced link to another bin dir; and a repair that is refused.
const HARD_SEEDS: [u64; 3] = [30, 530, 617];

/// Each part of an analysis, as text.
type Description = BTreeMap<String, String>;

#[test]
fn a_plan_predicts_the_analysis_after_its_run() {
    let count = std::env::var("PREDICTED_NODES").map_or(20, |count| count.parse().unwrap());
    let mut actions = BTreeSet::new();
    for seed in (0..count).chain(HARD_SEEDS) {
        let mut random = RandomNode::new(seed);
        for _ in 0..5 {
            random.interfere();
            let goal = random.goal();
            let outcome = check_run(&random, &goal);
            actions.extend(outcome.steps.iter().map(|step| step.action.to_string()));
        }
    }
    assert_eq!(
        Vec::from_iter(actions),
        ["create", "remove", "replace", "restore", "retire"]
    );
}

fn check_run(random: &RandomNode, goal: &Goal) -> RunOutcome {
    let (node, story) = (Arc::new(random.node()), random.story());
    let options = RunOptions {
        trial: TrialMode::Off,
        ..RunOptions::default()
    };
    let predicted = inspect(&node, |snapshot| predict(snapshot, goal, &options));

    let mut outcome = RunOutcome::default();
    let result = Installer::new(node.clone(), false).reach(goal, &options, None, &mut outcome);
    assert_eq!(
        result.err().map(|it| it.message),
        predicted.clone().err().map(|it| it.message),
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
    let books = &snapshot.stored;
    let Some(target) = goal.target(books.record.as_ref(), &books.claims)? else {
        return Ok(describe(snapshot));
    };
    let given = PlanInput {
        snapshot,
        trials: &Trials::default(),
        held: &options.held,
        force: options.force,
        trial: options.trial,
        refuses_regressions: false,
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
    let summary = |file: &ConfigFile| (file.name(), file.fault());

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
            .map(|program| program.map(|it| identity(snapshot, it)));
        add(&format!("copy of {name}"), &copy);
    }

    let survey = Drift::of(&analysis);
    for (path, file) in &survey.files {
        add(&format!("state of {}", path.display()), &file.state);
    }
    for (file, standing) in &survey.configs {
        add(&format!("standing of {}", file.name()), standing);
    }
    add(
        "shadow",
        &analysis
            .shadow()
            .map(|(file, shadow)| (file.name(), shadow)),
    );
    add("wait", &analysis.wait());

    let claims = &snapshot.stored.claims;
    for (path, claim) in claims.iter() {
        add(&format!("claim on {}", path.display()), claim);
    }
    add("listings", &claims.listings);

    let report = doctor::run_checks(&analysis, &Probes::default(), Effort::Full, false);
    add(
        "findings",
        &Vec::from_iter(report.findings.iter().map(|it| it.code)),
    );
    parts
}

/// Where a plugin is called, and the digest of its bytes, whether they are there yet or not.
fn identity(snapshot: &Snapshot, program: Program) -> (PathBuf, Option<String>) {
    let digest = match program.build {
        Build::Coming(digest) => Some(digest),
        Build::InPlace(_) => snapshot
            .content(&program.file)
            .ok()
            .flatten()
            .map(|bytes| Digest::of(&bytes)),
    };
    (program.path, digest.map(String::from))
}
