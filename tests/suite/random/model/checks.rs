//! Compares what the binary says with the disk. Each check returns what is untrue.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::disk::{Disk, is_config};
use super::foreign::Foreign;
use super::operation::OTHER_NAME;
use crate::support::*;

/// One run, and the disk on both sides of it.
pub struct Step {
    pub before: Disk,
    pub ran: Ran,
    pub after: Disk,
    /// It found an unfinished change.
    pub recovers: bool,
    /// It was killed, or one of its calls was made to fail.
    pub was_hit: bool,
}

impl Step {
    pub fn succeeded(&self) -> bool {
        self.ran.code == Some(0)
    }

    pub fn is_disturbed(&self) -> bool {
        self.was_hit || self.recovers
    }

    pub fn is_refused_for_pods(&self) -> bool {
        self.ran.json["error"]["kind"] == "network-in-use"
    }

    pub fn removes_as_unwanted(&self, path: &str) -> bool {
        let causes = self.ran.each("actions", "cause");
        let mut actions = self.ran.each("actions", "path").into_iter().zip(causes);
        actions.any(|action| action == (path, "unwanted"))
    }

    /// The last action on each file.
    pub fn actions(&self) -> BTreeMap<&str, &str> {
        let actions = self
            .ran
            .each("actions", "path")
            .into_iter()
            .zip(self.ran.each("actions", "kind"));
        actions.filter(|(_, kind)| *kind != "record").collect()
    }
}

/// The path and state of each file that `status` lists.
pub fn rows(status: &Value) -> Vec<(&str, &str)> {
    let files = status["files"].as_array().into_iter().flatten();
    files
        .map(|row| {
            (
                row["path"].as_str().unwrap(),
                row["state"].as_str().unwrap(),
            )
        })
        .collect()
}

/// The state that `status` gives this path, if it lists it.
pub fn state_of<'s>(status: &'s Value, path: &str) -> Option<&'s str> {
    let row = rows(status).into_iter().find(|(listed, _)| *listed == path);
    row.map(|(_, state)| state)
}

/// The paths that the installer keeps as recorded.
pub fn guarded(status: &Value) -> BTreeSet<String> {
    let files = status["files"].as_array().into_iter().flatten();
    let mut paths = BTreeSet::new();
    for (row, (path, state)) in files.zip(rows(status)) {
        if !["kept", "waiting", "stale", "unwanted"].contains(&state) && !is_template(row) {
            paths.insert(path.into());
        }
    }
    paths
}

/// Whether a row of `status` is for a config that has not been filled in, and so has no path yet.
pub fn is_template(row: &Value) -> bool {
    row["origin"] == "a template"
}

pub fn is_conflist(path: &str) -> bool {
    path.ends_with(OURS) || path.ends_with(OTHER_NAME)
}

/// The path of our conflist, if it is as recorded.
pub fn published(status: &Value) -> Option<&str> {
    rows(status)
        .into_iter()
        .find(|(path, state)| is_conflist(path) && *state == "ok")
        .map(|(path, _)| path)
}

/// Whether a config waits, or is due to be published now that its wait is over.
pub fn has_unpublished_config(status: &Value) -> bool {
    let mut files = status["files"].as_array().into_iter().flatten();
    files.any(|row| {
        let is_due = row["state"] == "missing" && !row["detail"].is_null();
        is_due || row["state"] == "waiting" || is_template(row)
    })
}

pub fn has_drift(status: &Value) -> bool {
    rows(status)
        .iter()
        .any(|(_, state)| !["ok", "kept", "waiting"].contains(state))
}

pub fn untrue_actions(step: &Step) -> Vec<String> {
    let mut untrue = Vec::new();
    let (actions, differences) = (step.actions(), step.before.differences(&step.after));
    if step.ran.json["changed"] != !step.ran.each("actions", "kind").is_empty() {
        untrue.push("`changed` disagrees with `actions`".into());
    }
    for path in &differences {
        if !actions.contains_key(path.as_str()) {
            untrue.push(format!("{path} changed with no action"));
        }
    }
    for (path, kind) in actions {
        let fits_after = step.after.get(path).is_none() == ["remove", "retire"].contains(&kind);
        let fits_before =
            kind == "restore" || step.before.get(path).is_none() == (kind == "create");
        // A recovery can act twice on one path.
        if !fits_after || !(step.recovers || (fits_before && differences.contains(path))) {
            untrue.push(format!("{kind} {path} did not happen"));
        }
    }
    untrue
}

pub fn untrue_error(step: &Step) -> Vec<String> {
    let message = step.ran.json["error"]["message"]
        .as_str()
        .unwrap_or_default();
    let denies_change = message.contains("nothing was changed")
        || (!step.recovers && message.contains("as it was"));
    let differences = step.before.differences(&step.after);
    if denies_change && !differences.is_empty() {
        vec![format!("{differences:?} changed")]
    } else {
        Vec::new()
    }
}

pub fn dry_run_differences(dry: &Ran, real: &Ran) -> Vec<String> {
    let plan = |ran: &Ran| json!([ran.code, ran.json["error"]["kind"], ran.json["actions"]]);
    if plan(dry) == plan(real) {
        Vec::new()
    } else {
        vec![format!("dry: {}\nreal: {}", plan(dry), plan(real))]
    }
}

/// `pruned` is a dry run of the same install with `--prune`, which is about plugins alone.
pub fn pruning_differences(pruned: &Ran, step: &Step) -> Option<String> {
    let config_actions = |ran: &Ran| {
        let mut actions = ran.json["actions"].as_array().cloned().unwrap_or_default();
        actions.retain(|action| is_config(action["path"].as_str().unwrap()));
        actions
    };
    let differs = step.is_refused_for_pods()
        || (step.succeeded() && config_actions(pruned) != config_actions(&step.ran));
    (pruned.code == Some(0) && differs)
        .then(|| format!("with: {}\nwithout: {}", pruned.json, step.ran.json))
}

/// A config that the run published must be able to run, and a live one that could must still,
/// unless `is_excused` says so of its path.
pub fn unrunnable(
    step: &Step,
    foreign: &Foreign,
    is_excused: impl Fn(&str) -> bool,
) -> Vec<String> {
    let mut reasons = Vec::new();
    for (path, file) in &step.after.0 {
        let is_unchanged = step
            .before
            .get(path)
            .is_some_and(|earlier| earlier.text == file.text);
        let was_published = is_config(path) && !is_unchanged && !foreign.wrote(path, file);
        let stays_live = [&step.before, &step.after]
            .iter()
            .all(|disk| disk.live_config() == Some(path));
        let could_run = is_unchanged && stays_live && step.before.why_not_runnable(path).is_none();
        if was_published || (could_run && !is_excused(path)) {
            reasons.extend(step.after.why_not_runnable(path));
        }
    }
    reasons
}

pub fn untrue_status(status: &Ran, disk: &Disk, just_written: &BTreeSet<String>) -> Vec<String> {
    let json = &status.json;
    let Some(files) = json["files"].as_array() else {
        return vec![format!("it failed: {}", status.stderr)];
    };
    let mut untrue = Vec::new();
    for (row, (path, state)) in files.iter().zip(rows(json)) {
        let is_true = match disk.get(path) {
            None => ["missing", "waiting"].contains(&state),
            Some(_) if ["kept", "waiting", "stale", "unwanted"].contains(&state) => true,
            Some(file) if file.link.is_some() => state == "wrong-type",
            Some(_) if is_config(path) && just_written.contains(path) => {
                ["modified", "missing"].contains(&state)
            }
            Some(file) if is_config(path) => state != "ok" || file.mode & 0o022 == 0,
            Some(file) if row["sha256"] != sha256(&file.text) => state == "modified",
            Some(file) => {
                state
                    == if file.mode == 0o755 {
                        "ok"
                    } else {
                        "wrong-mode"
                    }
            }
        };
        // A first publication that is due is "missing", whatever stands in its place.
        let is_due = is_config(path) && state == "missing" && !row["detail"].is_null();
        if !is_true && !is_due {
            untrue.push(format!("{path} is not {state}: {:?}", disk.get(path)));
        }
    }

    let is_in_sync = json["problem"].is_null() && !has_drift(json);
    let code = if is_in_sync && json["shadowed"] == false {
        0
    } else {
        3
    };
    if json["in_sync"] != is_in_sync || status.code != Some(code) {
        untrue.push(format!("exit {:?} with {json}", status.code));
    }
    untrue.extend(untrue_active_config(json, disk));
    untrue
}

fn untrue_active_config(status: &Value, disk: &Disk) -> Option<String> {
    let is_valid = |path: &&str| disk.network(path).is_some();
    let active = status["active_config"].as_str();
    let active = active.map(|name| format!("/{CONF}/{name}"));

    // containerd does not look past a first config that it cannot parse.
    let by_order = disk.live_config().filter(is_valid);
    // With no conflist of ours, the node may be taken for one that picks networks by name.
    // One that waits for its values changes nothing yet.
    let mut files = status["files"].as_array().into_iter().flatten();
    let may_pick_by_name =
        !files.any(|row| is_conflist(row["path"].as_str().unwrap()) && !is_template(row));
    let paths = disk.0.keys().map(String::as_str);
    let by_name = paths.filter(|path| is_config(path)).find(is_valid);

    let is_true =
        active.as_deref() == by_order || (may_pick_by_name && active.as_deref() == by_name);
    (!is_true).then(|| format!("the active config is not {active:?}"))
}
