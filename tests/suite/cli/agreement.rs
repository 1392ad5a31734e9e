//! Checks that `install`, its dry run, `status`, `doctor` and the watcher say the same of a node.
//! `random::agreement` builds the nodes and compares the answers.

use crate::random::agreement::scene::{Foreign, MISSING_PLUGIN, Runtime, Scene};
use crate::random::agreement::{DRIFT_STATES, Outcome, try_scene, try_seeds};

#[test]
fn every_command_says_the_same_of_a_random_node() {
    let (outcomes, drift) = try_seeds(0..60);

    let every_outcome = [
        Outcome::OursIsFirst,
        Outcome::BehindMultus,
        Outcome::CrioSkipsToOurs,
        Outcome::CrioWantsAnother,
        Outcome::PickedByName,
        Outcome::ShadowedByRival,
        Outcome::ShadowedByInvalid,
        Outcome::ShadowedByMultus,
    ];
    assert_eq!(outcomes, every_outcome.into());
    assert_eq!(drift, DRIFT_STATES.map(String::from).into());
}

#[test]
fn a_kept_config_whose_plugin_is_missing_shadows_ours_on_containerd_but_not_on_crio() {
    let name = "05-gone.conflist";
    let crio = Runtime::CriO {
        default_network: None,
    };
    for (runtime, expected) in [
        (crio, Outcome::CrioSkipsToOurs),
        (Runtime::Containerd, Outcome::ShadowedByRival),
    ] {
        let content = MISSING_PLUGIN;
        let scene = Scene {
            runtime,
            is_exclusive: false,
            kept: vec![name],
            early: vec![Foreign { name, content }],
            late: Vec::new(),
            drift: Vec::new(),
        };
        assert_eq!(try_scene(&scene).0, expected);
    }
}
