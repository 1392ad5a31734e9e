//! Compares `doctor` with pings, on seeded clusters with random faults and harmless oddities.
//!
//! After the faults, each node starts a new pod, and all pods ping (`case.rs`). In half the
//! clusters they also call Services, and their host ports are called (`workloads.rs`). Each such
//! request counts as a ping does. Then each node is:
//!
//! - *working*, if its new pod starts and no ping from or to its pods is lost. It must have no error.
//! - *broken*, if not, and the fault is on it or on its paths (`faults::Site`). It should have one.
//! - else a *bystander*, which loses pings inside another node. That node's `doctor` must tell.
//!
//! A peer that is switched off is no error. So a quiet node is counted apart if it loses only
//! nodes that do not even answer its ping.
//!
//! Then the remedies are run. They must lose no further ping, and undo no restriction. Unless
//! one on the faulty node leaves the cure to a person, all pings must pass afterwards.
//!
//! `TRAFFIC_SEED` and `TRAFFIC_CASES` choose other seeds for the long run.

mod case;
mod faults;
mod oddities;
mod ping;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use self::case::{Case, Loss, NEW_POD, NO_START, NODES};
use crate::support::*;

/// One fault may hide another.
const MAX_ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Verdict {
    // Of a node.
    Found,
    Missed,
    RightlyQuiet,
    FalseAlarm,
    Bystander,
    PeerSeemsOff,
    // Of a cluster's remedies.
    Cured,
    LeftToAPerson,
    /// What was found is cured, and a second fault is missed.
    PartlyCured,
    NotCured,
    Harmed,
}

#[derive(Debug, PartialEq)]
struct Error {
    evidence: String,
    remedy: String,
}

/// Judges the cluster of each seed. Panics if `doctor` misses too many faults, raises a false alarm,
/// or gives a remedy that fails.
pub fn compare(seeds: &[u64]) {
    // A case leaves its thread in its own namespaces.
    let results = in_parallel(seeds, |seed| {
        at_once(&[*seed], |seed| judge(*seed)).concat()
    });
    let mut counts = BTreeMap::new();
    for verdict in results.concat() {
        *counts.entry(verdict).or_insert(0) += 1;
    }
    println!("{} clusters: {counts:?}", seeds.len());

    let count = |verdict| counts.get(&verdict).copied().unwrap_or(0);
    let (found, missed) = (count(Verdict::Found), count(Verdict::Missed));
    assert!(100 * found >= 95 * (found + missed), "too many are missed");
    for verdict in [Verdict::FalseAlarm, Verdict::NotCured, Verdict::Harmed] {
        assert_eq!(count(verdict), 0, "{verdict:?}");
    }
    for verdict in [Verdict::Found, Verdict::RightlyQuiet, Verdict::Cured] {
        assert_ne!(count(verdict), 0, "{verdict:?}");
    }
}

fn judge(seed: u64) -> Vec<Verdict> {
    let mut case = Case::new(seed);
    let mut losses = case.start_new_pods();
    losses.extend(case.losses());
    let errors = at_once(&NODES, |node| errors_on(&case, *node));

    let mut verdicts = Vec::new();
    for (node, errors) in errors.iter().enumerate() {
        let own = Vec::from_iter(losses.iter().filter(|loss| loss.ends.contains(&node)));
        let is_broken = node == case.culprit || case.has_fault_on_paths();
        let verdict = match (own.is_empty(), errors.is_empty()) {
            (true, true) => Verdict::RightlyQuiet,
            (true, false) => Verdict::FalseAlarm,
            (false, _) if !is_broken => Verdict::Bystander,
            (false, true) if case.loses_only_the_silent(node, &own) => Verdict::PeerSeemsOff,
            (false, true) => Verdict::Missed,
            (false, false) => Verdict::Found,
        };
        if matches!(
            verdict,
            Verdict::FalseAlarm | Verdict::Missed | Verdict::PeerSeemsOff
        ) {
            let (story, loss) = (&case.story, own.first());
            println!("{verdict:?} on {node}, {story}\n  {loss:?} {errors:?}");
        }
        verdicts.push(verdict);
    }

    if verdicts[case.culprit] == Verdict::Found {
        verdicts.push(cure(&mut case, errors, &losses));
    }
    verdicts
}

fn cure(case: &mut Case, mut errors: Vec<Vec<Error>>, before: &BTreeSet<Loss>) -> Verdict {
    let mut followed = Vec::new();
    let mut verdict = Verdict::NotCured;
    let mut losses = before.clone();
    for _ in 0..MAX_ROUNDS {
        let needs_a_person = errors[case.culprit].iter().any(Error::needs_a_person);
        let (mut have_run, count) = (true, followed.len());
        for (node, errors) in errors.iter().enumerate() {
            for error in errors.iter().filter(|error| error.claims_to_cure()) {
                have_run &= case.follow(node, &error.remedy);
                followed.push(format!("{node}: {}", error.remedy));
            }
        }
        if followed.len() == count && needs_a_person {
            return Verdict::LeftToAPerson;
        }

        // The pings of a pod that starts only now have never passed.
        let was_started = before.iter().all(|loss| loss.what != NO_START);
        let is_new =
            |loss: &Loss| !before.contains(loss) && (was_started || !loss.what.contains(NEW_POD));
        let none = BTreeSet::new();
        losses = case.start_new_pods();
        losses.extend(case.losses_once_settled(if needs_a_person { before } else { &none }));
        if (losses.iter().any(is_new) && !case.has_twins()) || !case.policies_hold() {
            verdict = Verdict::Harmed;
            break;
        }
        if !have_run {
            break;
        }
        if losses.is_empty() {
            return Verdict::Cured;
        }
        if needs_a_person {
            return Verdict::LeftToAPerson;
        }

        errors = at_once(&NODES, |node| errors_on(case, *node));
        if errors[case.culprit].is_empty() {
            if case.faults.len() > 1 {
                verdict = Verdict::PartlyCured;
            }
            break;
        }
    }
    let (story, loss) = (&case.story, losses.difference(before).chain(&losses).next());
    println!("{verdict:?}, {story}\n  {loss:?} after {followed:?}");
    verdict
}

impl Error {
    fn needs_a_person(&self) -> bool {
        self.remedy.contains("# only a person can")
    }

    fn claims_to_cure(&self) -> bool {
        !self.needs_a_person() && !self.remedy.starts_with("cni-installer doctor")
    }
}

fn errors_on(case: &Case, node: usize) -> Vec<Error> {
    let ran = case.cluster[node].run("doctor");
    let findings = ran.json["findings"].as_array().expect(&ran.stdout).iter();
    let errors = findings.filter(|finding| finding["severity"] == "error");
    let error = |finding: &serde_json::Value| Error {
        evidence: finding["evidence"].as_str().unwrap().into(),
        remedy: finding["remedy"].as_str().unwrap().into(),
    };
    errors.map(error).collect()
}

/// Does `work` on each item, on a thread of its own.
fn at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| work(item))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}
