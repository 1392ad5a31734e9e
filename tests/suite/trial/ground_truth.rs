//! Compares the trial's verdicts on a sample of mutated configs with what `cnitool` does with them.
//! `random::mutants` makes the configs and runs both.

use serde_json::{Value, json};

use crate::random::mutants::{ABILITIES, Truth, abilities, compare};
use crate::support::live::*;

#[test]
#[ignore = "needs root and .ci/install"]
fn the_ground_truth_sees_each_kind_of_harm() {
    let live = Live::with_few_plugins();
    live.put("tools/abilities", ABILITIES);
    let of = |runtime, chain: &[Value]| abilities(&live, runtime, &net(chain));
    let stock = of("containerd", &working_chains()[0]).unwrap();
    let lost = |delegate| Vec::from_iter(&stock - &of("crio", &[flannel(delegate)]).unwrap());

    assert_eq!(
        lost(json!({"mtu": 9000})),
        ["full-size packet to another node"]
    );
    assert_eq!(
        lost(json!({"isDefaultGateway": false})),
        ["IPv4 default route"]
    );
    assert_eq!(
        of("crio", &[bridge(json!({})), json!({"type": "sbr"})]),
        None
    );
    let deaf = portmap(json!({"conditionsV4": ["-s", "198.51.100.1"]}));
    assert_eq!(of("containerd", &[bridge(json!({})), deaf]), None);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn no_working_mutant_is_refused_and_broken_ones_are() {
    let counts = compare(32);
    assert!(
        counts[&(Truth::Works, false)] >= 8 && counts[&(Truth::FailsThePod, true)] >= 8,
        "{counts:?}"
    );
}
