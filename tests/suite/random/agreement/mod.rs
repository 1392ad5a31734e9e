//! Compares what `install --dry-run`, `install`, `status`, `doctor` and the watcher say of a node:
//! whether our config is shadowed and by which file, which config is live, and which files have
//! drifted.
//!
//! A failure prints its seed and its scene. To run one seed again:
//!
//! ```text
//! AGREEMENT_SEED=7 AGREEMENT_SCENES=1 cargo test --test long long_agreement
//! ```

pub mod scene;
mod views;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::foreign_files::Content;
use crate::support::*;
use scene::{MISSING_PLUGIN, NETWORK, Runtime, Scene};
use views::{Doctor, SELECTION_CODES, Status, shadow_in, shadow_of_run};

pub const DRIFT_STATES: [&str; 4] = ["missing", "modified", "wrong-mode", "stale"];

/// Why pods get our config, or do not.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Outcome {
    OursIsFirst,
    BehindMultus,
    CrioSkipsToOurs,
    CrioWantsAnother,
    PickedByName,
    ShadowedByRival,
    ShadowedByInvalid,
    ShadowedByMultus,
}

/// Returns the outcomes and the states of drift that were met.
pub fn try_seeds(seeds: Range<u64>) -> (BTreeSet<Outcome>, BTreeSet<String>) {
    let seeds: Vec<u64> = seeds.collect();
    let results = in_parallel(&seeds, |&seed| {
        let scene = Scene::of(seed);
        catch_unwind(AssertUnwindSafe(|| try_scene(&scene)))
            .map_err(|_| format!("seed {seed}: {scene:?}"))
    });

    let (mut outcomes, mut states, mut failures) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for result in results {
        match result {
            Ok((outcome, status)) => {
                outcomes.insert(outcome);
                states.extend(status.drift.into_values());
            }
            Err(failure) => failures.push(failure),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    (outcomes, states)
}

/// Installs, lets the node drift, and has it repaired: by `install`, and on a twin by the watcher.
/// Returns how it ends, and the status before the repair.
pub fn try_scene(scene: &Scene) -> (Outcome, Status) {
    let node = scene.node();
    let first = install_as_previewed(scene, &node);
    check_settled(scene, &node, &first);

    scene.disturb(&node);
    let drifted = Status::of(&node);
    check_doctor_on_drift(scene, &node, &drifted);

    let repair = install_as_previewed(scene, &node);
    let mut repaired = repair.each("actions", "path");
    repaired.sort();
    assert_eq!(repaired, Vec::from_iter(drifted.drift.keys()), "repairs");
    let (status, doctor) = check_settled(scene, &node, &repair);

    let twin = scene.node();
    twin.run(&format!("install {}", scene.settings(&twin))).ok();
    scene.disturb(&twin);
    check_watcher(scene, &twin, &drifted, &status, &doctor);
    assert_eq!(twin.files(), node.files(), "the watcher's repairs");

    (outcome(scene, &node, &status), drifted)
}

fn install_as_previewed(scene: &Scene, node: &Node) -> Ran {
    let install = format!("install {}", scene.settings(node));
    let preview = node.run(&format!("{install} --dry-run")).ok();
    let real = node.run(&install).ok();

    for (list, field) in [
        ("actions", "kind"),
        ("actions", "path"),
        ("actions", "cause"),
        ("warnings", "kind"),
        ("warnings", "message"),
    ] {
        assert_eq!(preview.each(list, field), real.each(list, field), "dry run");
    }
    real
}

/// What a run foretold of the node is what `status` and `doctor` find there afterwards.
fn check_settled(scene: &Scene, node: &Node, install: &Ran) -> (Status, Doctor) {
    let (status, doctor) = (Status::of(node), Doctor::of(node));
    let report = &doctor.0.stdout;
    assert!(status.drift.is_empty(), "drift: {:?}", status.drift);
    assert!(doctor.evidence("drift").is_empty(), "{report}");

    assert_eq!(shadow_of_run(install), status.shadow, "install's shadow");
    assert_eq!(doctor.shadow(scene.runtime), status.shadow, "{report}");
    if scene.runtime != Runtime::Nomad {
        assert_eq!(status.live, loaded_by_runtime(scene, node), "status's live");
        assert_eq!(doctor.live(scene.runtime), status.live, "{report}");
    }
    (status, doctor)
}

fn check_doctor_on_drift(scene: &Scene, node: &Node, status: &Status) {
    let doctor = Doctor::of(node);
    let report = &doctor.0.stdout;
    if scene.runtime != Runtime::Nomad {
        assert_eq!(doctor.live(scene.runtime), status.live, "{report}");
    }

    // It names only the first few of many.
    let evidence = doctor.evidence("drift").concat();
    let is_named =
        |(path, state): &(&String, &String)| evidence.contains(&format!("{path} ({state})"));
    let named = status.drift.iter().filter(is_named).count();
    assert_eq!(named, evidence.matches('(').count(), "{report}");
    assert!(named >= status.drift.len().min(3), "{report}");
}

fn check_watcher(scene: &Scene, node: &Node, before: &Status, after: &Status, doctor: &Doctor) {
    let watcher = node.watch(&scene.settings(node));
    watcher.reaches("in_sync", 1);
    for state in DRIFT_STATES {
        let expected = before
            .drift
            .values()
            .filter(|found| *found == state)
            .count();
        let counted = watcher.metric(&format!("drift_total{{kind={state:?}}}"));
        assert_eq!(counted, expected as u64, "the watcher's count of {state}");
    }

    // Its findings come after its first look.
    watcher.catch_up(node);
    let log = watcher.process.log();
    assert_eq!(watcher.metric("shadowed") == 1, after.shadow.is_some());
    assert_eq!(shadow_in(&log), after.shadow, "the watcher's shadow");
    for code in SELECTION_CODES {
        let counted = watcher.metric(&format!("findings{{code={code:?}}}"));
        let expected = doctor.evidence(code).len();
        assert_eq!(counted, expected as u64, "the watcher's count of {code}");
    }
    watcher.stop();
}

/// The runtimes' own rules, so that the commands cannot all agree on a mistake.
fn loaded_by_runtime(scene: &Scene, node: &Node) -> Option<String> {
    let mut files = names(node.conf("")).into_iter();
    let Runtime::CriO { default_network } = scene.runtime else {
        let first = files.next();
        return first.filter(|name| scene.content_of(name) != Some(Content::Garbage));
    };
    files.find(|name| {
        let content = scene.content_of(name);
        let works = !matches!(content, Some(Content::Garbage | MISSING_PLUGIN));
        works && default_network.is_none_or(|wanted| (wanted == NETWORK) == (name == OURS))
    })
}

/// How the node stands by the runtime's rules, to which `status` must keep.
fn outcome(scene: &Scene, node: &Node, status: &Status) -> Outcome {
    let first = names(node.conf("")).remove(0);
    let decisive = status.live.clone().unwrap_or(first.clone());
    let is_another_wanted = matches!(
        scene.runtime,
        Runtime::CriO { default_network: Some(name) } if name != NETWORK
    );

    let (outcome, is_shadowed) = match scene.content_of(&decisive) {
        _ if scene.runtime == Runtime::Nomad => (Outcome::PickedByName, false),
        _ if is_another_wanted => {
            assert_eq!(status.shadow.as_deref(), Some("crio.conf"));
            return Outcome::CrioWantsAnother;
        }
        None if first == OURS => (Outcome::OursIsFirst, false),
        None => (Outcome::CrioSkipsToOurs, false),
        Some(Content::Multus) => (Outcome::BehindMultus, false),
        Some(Content::OutdatedMultus) => (Outcome::ShadowedByMultus, true),
        Some(Content::Garbage) => (Outcome::ShadowedByInvalid, true),
        Some(_) => (Outcome::ShadowedByRival, true),
    };
    assert_eq!(
        status.shadow,
        is_shadowed.then_some(decisive),
        "{outcome:?}"
    );
    outcome
}
