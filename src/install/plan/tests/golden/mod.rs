//! The planner's specification. Each test has a small node, a goal, and the plan as text:
//!
//! ```text
//! change
//! replace  bridge             saved=first    then=guarded
//! ```
//!
//! The first line tells a `change`, which happens whole, from a `repair`, which keeps the record.
//! Then each path has a line: first the steps in their order, then the paths that get none (`-`).
//!
//! - `saved` is where the state dir keeps what was there, or notes that nothing was.
//! - `then` is whose the path is afterwards: a `Claim`, or `vacated` if it has yet to get its first
//!   original back.
//!
//! Warnings follow. A plan that is refused shows only its error.
//!
//! Read `taking.rs`, `leaving.rs` and `neighbours.rs` for ownership, and the others for the rest.
//! `UPDATE_EXPECT=1 cargo test --lib golden` rewrites the texts. Review that diff as a change of
//! behaviour.

mod leaving;
mod neighbours;
mod order;
mod refusals;
mod removing;
mod taking;
mod waiting;

use std::path::Path;

use expect_test::Expect;

use crate::install::plan::Plan;
use crate::install::plan::goal::Goal;
use crate::state::{Claim, Claims};
use crate::sys::base_name;
use crate::tests::samples::{Install, OURS, conflist, install};
use crate::tests::{Memory, wrap};

/// The plugins of a release, and our conflist for the network `net`.
fn usual(release: &str) -> Install {
    with_conflist(release, OURS, "1.0.0")
}

fn with_conflist(release: &str, name: &str, cni_version: &str) -> Install {
    install(release, &["bridge", "loopback"])
        .conflist(name, &conflist("net", cni_version, &["bridge"]))
}

/// A node that was empty before this was installed.
fn node_with(install: Install) -> Memory {
    let mut node = Memory::new();
    node.run(install).unwrap();
    node
}

/// Runs `goal` on the node, and compares what it planned.
fn check(node: &mut Memory, goal: impl Into<Goal>, expected: &Expect) {
    let text = match node.run(goal) {
        Ok(plan) => render(&plan, &node.claims()),
        Err(error) => format!("refused ({}): {error}", error.kind),
    };
    expected.assert_eq(&wrap(&text));
}

fn render(plan: &Plan, after: &Claims) -> String {
    let mut lines = vec![if plan.is_repair { "repair" } else { "change" }.to_owned()];

    // A path with no step is shown if it is saved, given up, or left as a leftover.
    let adopted = plan.change.adopted.iter().map(|backup| &backup.path);
    let without_steps = adopted
        .chain(&plan.change.released)
        .chain(plan.target().leftovers.keys());
    let mut others: Vec<_> = without_steps
        .filter(|path| plan.steps().all(|step| step.path != **path))
        .collect();
    others.sort_by_key(|path| base_name(path));
    let paths = plan.steps().map(|step| &step.path).chain(others);
    lines.extend(paths.map(|path| line(plan, path, after)));

    for (path, error) in &plan.refusals {
        lines.push(format!(
            "cannot repair {}: {}",
            base_name(path),
            error.message
        ));
    }
    for warning in &plan.warnings {
        lines.push(format!("warning ({}): {}", warning.kind, warning.message));
    }
    lines.join("\n")
}

fn line(plan: &Plan, path: &Path, after: &Claims) -> String {
    let step = plan.steps().find(|step| step.path == path);
    let adopted = plan
        .change
        .adopted
        .iter()
        .find(|backup| backup.path == path);
    let backup = step
        .and_then(|step| step.backup)
        .or(adopted.map(|backup| backup.kind));

    let name = base_name(path);
    let action = step.map_or("-".into(), |step| step.action.to_string());
    let saved = backup.map_or("-".into(), |backup| backup.to_string());
    let then = match after.of(path) {
        Claim::Foreign if after.first(path).is_some() => "vacated",
        Claim::Foreign => "foreign",
        Claim::Guarded(..) => "guarded",
        Claim::Unguarded(..) => "unguarded",
    };
    format!("{action:8} {name:18} saved={saved:8} then={then}")
}
