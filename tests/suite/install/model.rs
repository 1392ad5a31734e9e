//! Runs a sample of random sequences against the binary, and the sequences that once broke an
//! invariant. `random::model` generates and judges them.

use crate::random::model::{World, explore, known, listing};

#[test]
#[ignore = "slow"]
fn quick_model_keeps_every_invariant() {
    let counts = explore(0..100);
    for thing in [
        "a kill happens",
        "a failed call",
        "damage",
        "a watcher",
        "a restore is exact",
        "a run changes only the settings that it names",
        "each remembered setting is in effect",
        "settings are kept after a fault",
        "a flag clears a list",
        "a settings file loses a key",
        "an empty settings file",
        "a variable sets a list",
        "a run is the whole truth",
        "a rollback undoes the last change",
        "a rollback is exact",
        "a rollback is exact after a fault",
        "a rollback of settings alone",
        "a rollback brings back a foreign file",
        "no foreign file is lost",
        "no foreign file is lost after a fault",
        "three saved versions of one path",
        "a dry run equals the real run",
        "a dry run equals a recovery",
        "a rerun writes nothing",
        "a mesh's entry survives",
        "a variable is filled in",
        "a source is installed",
        "a further network is published",
        "a plugin that we displaced is given back",
        "a waiting network is kept",
        "a waiting network is published once it has its values",
        "pods keep their network and leases",
        "only pods hold up a run, and not a forced one",
    ] {
        assert!(
            counts.contains_key(thing),
            "no sequence exercised {thing:?}"
        );
    }
}

#[test]
#[ignore = "slow"]
fn quick_model_keeps_every_invariant_in_sequences_that_once_broke_one() {
    let mut reports = Vec::new();
    for sequence in known::sequences() {
        for (invariant, evidence) in World::after(&sequence).broken {
            reports.push(format!(
                "BROKEN: {invariant}\n{}{evidence}",
                listing(&sequence)
            ));
        }
    }
    assert!(reports.is_empty(), "\n{}", reports.join("\n\n"));
}
