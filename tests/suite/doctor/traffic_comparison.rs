//! Compares `doctor` with real pings on a few faulty clusters. `random::traffic` builds and judges
//! them.

use crate::random::traffic::compare;

#[test]
#[ignore = "needs root and .ci/install"]
fn doctor_agrees_with_pings_on_a_sample() {
    // Two firewalls, one beside a network policy; a bridge, a tunnel and a switch; and no fault.
    // Last, a rule that drops DNS ahead of a network policy.
    compare(&[5, 6, 23, 41, 53, 57, 3179]);
}
