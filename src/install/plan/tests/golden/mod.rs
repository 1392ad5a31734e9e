//! The planner's specification. Each test has a small node, a goal, and the plan as text:
//!
//! ```text
//! change
//! replace  bridge             row=displace      saved=first    then=guarded
//! ```
//!
//! The first line tells a `change`, which happens whole, from a `repair`, which keeps the record.
//! Then each path has a line: first the steps in their order, then the paths that get none (`-`).
//!
//! - `row` is the row of the table in `ownership.rs`.
//! - `saved` is where the state dir keeps what was there, or notes that nothing was.
//! - `then` is whose the path is afterwards: a `Claim`.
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

use super::table::broken_promise;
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
    let before = node.claims();
    let text = match node.run(goal) {
        Ok(plan) => {
            assert_eq!(broken_promise(&plan, &before, &node.claims()), None);
            render(&plan, &node.claims())
        }
        Err(error) => format!("refused ({}): {error}", error.kind),
    };
    expected.assert_eq(&wrap(&text));
}

fn render(plan: &Plan, after: &Claims) -> String {
    let mut lines = vec![if plan.is_repair { "repair" } else { "change" }.to_owned()];

    let mut rules = plan.ownership_rows.clone();
    rules.sort_by_key(|(path, _)| {
        let place = plan.steps().position(|step| step.path == *path);
        (place.unwrap_or(usize::MAX), base_name(path))
    });
    lines.extend(
        rules
            .iter()
            .map(|(path, row)| line(plan, path, row, after.of(path))),
    );
    for step in plan.steps() {
        assert!(
            rules.iter().any(|(path, _)| *path == step.path),
            "no row gave {step:?}"
        );
    }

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

fn line(plan: &Plan, path: &Path, row: &str, claim: &Claim) -> String {
    let step = plan.steps().find(|step| step.path == path);
    let adopted = plan
        .change
        .adopted
        .iter()
        .find(|taking| taking.path == path);
    let backup = step
        .and_then(|step| step.backup)
        .or(adopted.map(|taking| taking.backup));

    let name = base_name(path);
    let action = step.map_or("-".into(), |step| step.action.to_string());
    let saved = backup.map_or("-".into(), |backup| backup.to_string());
    let then = match claim {
        Claim::Foreign => "foreign",
        Claim::Guarded(..) => "guarded",
        Claim::Unguarded(..) => "unguarded",
        Claim::Vacated(_) => "vacated",
    };
    format!("{action:8} {name:18} row={row:13} saved={saved:8} then={then}")
}
