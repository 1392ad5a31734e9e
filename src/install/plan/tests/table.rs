//! Checks that each row of the ownership table gives the claim that it promises, and that the
//! golden tests cover the rows.

use std::collections::BTreeMap;

use strum::IntoEnumIterator;

use crate::install::plan::Plan;
use crate::install::plan::ownership::{FoundAtPath, Holder, OwnershipRule, Then, Want, rule};
use crate::state::{BackupKind, Claim, Claims};

/// What the table gives for every input.
fn all_rules() -> Vec<OwnershipRule> {
    let mut wants = vec![Want::Declared, Want::Shared, Want::Left, Want::Removed];
    wants.extend([false, true].map(|is_drift| Want::Absent { is_drift }));
    for backup in [BackupKind::First, BackupKind::Retaken] {
        wants.extend([Want::Back(backup), Want::BackIfOurs(backup)]);
    }
    for is_old in [false, true] {
        let retired = |is_first_publication| Want::Retired {
            is_old,
            is_first_publication,
        };
        wants.extend([false, true].map(retired));
    }

    let mut rules = Vec::new();
    for want in wants {
        for holder in Holder::iter() {
            rules.extend(FoundAtPath::iter().map(|found| rule(want, holder, found)));
        }
    }
    rules
}

/// The first row of `plan` whose `then` is not the claim that has resulted. Every golden test and
/// every random sequence asks this, so each row is checked.
pub fn broken_promise(plan: &Plan, before: &Claims, after: &Claims) -> Option<String> {
    let rules: BTreeMap<_, _> = all_rules()
        .into_iter()
        .map(|rule| (rule.name, rule))
        .collect();
    for (path, name) in &plan.ownership_rows {
        let (then, old, new) = (rules[name].then, before.of(path), after.of(path));
        let declared = plan.target().files.get(path).map(|file| file.sha256);
        let is_kept = match then {
            // A path that we owe is unguarded while it is declared as shared, and else vacated.
            Then::Same => new.back() == old.back() && !matches!(new, Claim::Guarded(..)),
            Then::Mine => new.ours().is_some_and(|ours| Some(ours.sha256) == declared),
            Then::Leftover => matches!(new, Claim::Unguarded(..)) && new.ours() == old.ours(),
            Then::Owed => matches!(new, Claim::Vacated(_)),
            Then::Settled(_) => match plan.change.released[path] {
                BackupKind::First => *new == Claim::Foreign,
                _ => {
                    new.first() == old.first()
                        && new.back().is_none_or(|back| back.retaken.is_none())
                }
            },
        };
        if !is_kept {
            let path = path.display();
            return Some(format!(
                "{name} promises {then:?}, but {path} goes from {old:?} to {new:?}"
            ));
        }
    }
    None
}

#[test]
fn every_row_has_a_golden_test() {
    let golden = [
        include_str!("golden/taking.rs"),
        include_str!("golden/leaving.rs"),
        include_str!("golden/neighbours.rs"),
        include_str!("golden/removing.rs"),
    ]
    .concat();
    let mut missing: Vec<_> = all_rules().iter().map(|rule| rule.name).collect();
    missing.retain(|name| !golden.contains(&format!(" row={name} ")));
    missing.sort_unstable();
    missing.dedup();
    assert_eq!(missing, [""; 0]);
}

#[test]
fn no_two_rows_share_a_name() {
    let essence = |rule: &OwnershipRule| (rule.act, rule.saved, std::mem::discriminant(&rule.then));
    let mut by_name = BTreeMap::new();
    for rule in all_rules() {
        let first = by_name.entry(rule.name).or_insert(rule);
        assert_eq!(essence(first), essence(&rule), "{}", rule.name);
    }
}
