//! Makes each system call on a path of the node fail once. No such failure may lead a run to
//! retire, overwrite or forget anything.
//!
//! By default each situation gets every call on the Multus config and a seeded sample of the rest.
//! `SWEEP_CALLS` sets the size of that sample: 100000 takes them all. `SWEEP_SEED` picks another
//! one.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::*;

const SAMPLE: u64 = 50;

type Files = BTreeMap<String, String>;

/// A call, as strace can find it again on another node.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
struct Call {
    name: String,
    /// Below the root. A temporary file has none, since its name differs from run to run.
    path: Option<String>,
    /// Which of a thread's calls with that name and path it is, from 1.
    nth: usize,
}

/// Runs the command that is due under strace, and returns the trace too. Plugins are not traced.
fn traced(prepared: &Prepared, options: &[&str]) -> (Ran, String) {
    let node = &prepared.node;
    let mut command = node.wrapped(
        "strace",
        &[
            "-f",
            "-b",
            "execve",
            "-qq",
            "-y",
            "-o",
            &node.outside("trace"),
        ],
    );
    command
        .args(options)
        .arg(binary_under_test())
        .args(prepared.args.split_whitespace());
    (Ran::of(&mut command), read(node.outside("trace")))
}

/// The paths below the root that a line of the trace names.
fn paths_in(line: &str, node: &Node) -> BTreeSet<String> {
    // The result of an open repeats its path, with links resolved.
    let arguments = line
        .rsplit_once(" = ")
        .map_or(line, |(arguments, _)| arguments);
    let mut paths = BTreeSet::new();
    for rest in arguments.split(node.root.to_str().unwrap()).skip(1) {
        paths.insert(rest.split(['"', '>']).next().unwrap().to_owned());
    }
    paths
}

/// The calls on node paths that an undisturbed run makes.
fn calls_of(situation: Situation) -> Vec<Call> {
    let rehearse = || {
        let prepared = situation.prepare();
        let (ran, trace) = traced(&prepared, &["-e", "trace=%file,%desc"]);
        ran.ok();
        (prepared.node, trace)
    };
    let (other_node, other_trace) = rehearse();
    let lasting_paths: BTreeSet<String> = other_trace
        .lines()
        .flat_map(|line| paths_in(line, &other_node))
        .collect();

    let (node, trace) = rehearse();
    let mut counts = BTreeMap::new();
    let mut calls = BTreeSet::new();
    for line in trace.lines() {
        let (thread, rest) = line.split_once(' ').unwrap();
        let Some((name, _)) = rest.trim_start().split_once('(') else {
            continue;
        };
        // A faked failure of close leaves the file open, which no kernel does. An execve ends the
        // tracing.
        if name.starts_with(['<', '-', '+']) || ["close", "execve"].contains(&name) {
            continue;
        }
        let mut count = |path: Option<String>| {
            let nth = counts.entry((thread, name, path.clone())).or_insert(0);
            *nth += 1;
            Call {
                name: name.into(),
                path,
                nth: *nth,
            }
        };
        let paths = paths_in(line, &node);
        let mut call = count(None);
        for path in paths.intersection(&lasting_paths) {
            call = count(Some(path.clone()));
        }
        // F_GETFD is an assertion in a debug build of the standard library.
        if !paths.is_empty() && !line.contains("F_GETFD") {
            calls.insert(call);
        }
    }
    calls.into_iter().collect()
}

/// The calls to fail, each with its error.
fn failures_of(situation: Situation) -> Vec<(Call, &'static str)> {
    let mut failures = Vec::new();
    for call in calls_of(situation) {
        if call.name.starts_with("open") {
            failures.push((call.clone(), "EMFILE"));
        }
        failures.push((call, "EIO"));
    }
    assert!(failures.len() > 50, "the trace shows only {failures:?}");

    let (mut chosen, mut others): (Vec<_>, Vec<_>) = failures.into_iter().partition(|(call, _)| {
        call.path
            .as_ref()
            .is_some_and(|path| path.ends_with(MULTUS))
    });
    fastrand::Rng::with_seed(number_from("SWEEP_SEED").unwrap_or(0)).shuffle(&mut others);
    others.truncate(number_from("SWEEP_CALLS").unwrap_or(SAMPLE) as usize);
    chosen.extend(others);
    chosen
}

/// The node now, after a rollback and after a restore. The last two show what the state dir
/// remembers.
fn present_and_future(node: &Node) -> [(&'static str, Option<i32>, Files); 3] {
    ["status", "rollback", "uninstall --restore"]
        .map(|args| (args, node.run(args).code, node.files()))
}

fn differences(found: &Files, wanted: &Files) -> BTreeSet<String> {
    found
        .keys()
        .chain(wanted.keys())
        .filter(|path| found.get(*path) != wanted.get(*path))
        .cloned()
        .collect()
}

/// Fails one call. Says whether the run made that call, or else what harm was done.
fn fail_once(
    situation: Situation,
    call: &Call,
    error: &str,
    undisturbed: &[(&str, Option<i32>, Files)],
) -> Result<bool, String> {
    let prepared = situation.prepare();
    let node = &prepared.node;
    let (multus, record) = (
        read(node.conf(MULTUS)),
        read_if_there(node.state("record.json")),
    );

    let mut options = format!(
        "-e trace={0} -e inject={0}:error={error}:when={1}",
        call.name, call.nth
    );
    if let Some(path) = &call.path {
        options += &format!(" -P {}{path}", node.root.display());
    }
    let (ran, trace) = traced(&prepared, &options.split(' ').collect::<Vec<_>>());
    let injected: Vec<&str> = trace
        .lines()
        .filter(|line| line.contains("(INJECTED)"))
        .collect();
    let harm = |what: String| {
        Err(format!(
            "{what}\n  {}\n  {}",
            injected.join("\n  "),
            ran.stderr.trim()
        ))
    };

    if ran.code.is_none() || ran.stderr.contains("panicked") {
        return harm("the run crashed".into());
    }
    if read_if_there(node.conf(MULTUS)) != Some(multus) {
        return harm("the Multus config was retired".into());
    }
    if !prepared.lost().is_empty() {
        return harm(format!("lost {:?}", prepared.lost()));
    }

    // One more rollback would undo one that is complete.
    let is_complete =
        !node.state("intent.json").exists() && read_if_there(node.state("record.json")) != record;
    let rerun = node.run(if situation == Situation::Rollback && is_complete {
        "install"
    } else {
        &prepared.args
    });
    if rerun.code != Some(0) {
        return harm(format!("the rerun failed: {}", rerun.stderr));
    }
    for ((args, code, files), (_, wanted_code, wanted)) in
        present_and_future(node).iter().zip(undisturbed)
    {
        if code != wanted_code || files != wanted {
            return harm(format!(
                "after the rerun, `{args}` exits {code:?} and {:?} differ",
                differences(files, wanted)
            ));
        }
    }
    if !prepared.lost().is_empty() {
        return harm(format!("lost {:?} in the end", prepared.lost()));
    }
    Ok(!injected.is_empty())
}

fn sweep(situation: Situation) {
    let prepared = situation.prepare();
    prepared.node.run(&prepared.args).changed(true);
    let undisturbed = present_and_future(&prepared.node);
    assert_eq!(
        prepared.node.files(),
        prepared.pristine,
        "even with no failure, the restore is not exact"
    );

    let failures = failures_of(situation);
    let results = in_parallel(&failures, |(call, error)| {
        fail_once(situation, call, error, &undisturbed)
    });
    let mut harms = Vec::new();
    for ((call, error), result) in failures.iter().zip(&results) {
        if let Err(harm) = result {
            harms.push(format!("{error} at {call:?}: {harm}"));
        }
    }
    assert!(
        harms.is_empty(),
        "{} of {} failures did harm:\n{}",
        harms.len(),
        failures.len(),
        harms.join("\n")
    );

    // Threads share their work differently from run to run, so a few calls do not come again.
    let injected = results.iter().filter(|result| **result == Ok(true)).count();
    println!(
        "{situation:?}: {injected} of {} calls were failed",
        failures.len()
    );
    assert!(
        injected * 4 >= failures.len() * 3,
        "too few calls were failed"
    );
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_a_first_install() {
    sweep(Situation::FirstInstall);
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_an_upgrade() {
    sweep(Situation::Upgrade);
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_a_repair() {
    sweep(Situation::Repair);
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_a_rollback() {
    sweep(Situation::Rollback);
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_an_uninstall() {
    sweep(Situation::Uninstall);
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_a_restore() {
    sweep(Situation::Restore);
}

#[test]
#[ignore = "needs strace"]
fn no_failed_call_harms_a_recovery() {
    sweep(Situation::Recovery);
}
