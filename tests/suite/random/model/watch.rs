//! Performs operations beside a running watcher. The watcher's timing varies, so only the final
//! state is checked.

use std::collections::BTreeSet;
use std::fs::File;

use serde_json::Value;

use super::checks;
use super::declaration::Declaration;
use super::disk::Disk;
use super::operation::*;
use super::world::World;
use crate::support::*;

impl World {
    pub fn watch(&mut self, flags: &[Flag], operations: &[Operation]) {
        if self.is_status_outdated {
            self.check_status();
        }

        // Settings that cannot be met would end the watcher.
        let install = Command::Install(flags.to_vec());
        if !self.step(&install, "").succeeded() {
            return;
        }
        let watcher = self
            .node
            .watch(install.args(&self.node).strip_prefix("install").unwrap());
        self.seen.insert("a watcher");
        self.expect_less();

        let mut last_seen = None;
        for operation in operations {
            let failures = watcher.metric("repair_failures_total");
            let lock = self.hold_lock();
            if !matches!(operation, Operation::Run(..)) {
                self.perform(operation);
            }
            let before = Disk::of(&self.node);
            drop(lock);
            if let Operation::Run(command, _) = operation {
                Ran::of(&mut command.process(&self.node, ""));
                self.note_unseen_declaration();
                self.has_restored |= command.is_restore();
                self.foreign.doubt_all_claims();
            }

            eventually("the watcher has repaired the node, or failed to", || {
                self.status = self.node.run("status").json;
                // Configs whose values have come are refused if they lack a plugin.
                let is_refused = checks::has_unpublished_config(&self.status)
                    && watcher.metric("settings_rejected") == 1;
                !needs_repair(&self.status)
                    || is_refused
                    || watcher.metric("repair_failures_total") > failures
            });
            let _lock = self.hold_lock();
            self.may_have_taken_anything(&before);
            let after = last_seen.insert(Disk::of(&self.node));
            self.note_run(&before, after, &BTreeSet::new());
            // It goes on trying, so no moment is safe for the next operation.
            if checks::has_drift(&self.status) {
                break;
            }
        }
        watcher.stop();
        if let Some(before) = last_seen {
            self.may_have_taken_anything(&before);
            self.note_run(&before, &Disk::of(&self.node), &BTreeSet::new());
        }
        self.expect_less();
        self.just_written.clear();
        self.check_status();
        self.check_saved_files(false);
        self.accept_declaration();
        self.moments.clear();
        self.undoable = None;
    }

    /// A later rollback may lead to a declaration that came and went beside the watcher.
    fn note_unseen_declaration(&mut self) {
        let status = self.node.run("status").json;
        self.past_declarations
            .insert(Declaration::shown_by(&status));
    }

    /// Keeps the watcher from changing the node while the test reads it.
    fn hold_lock(&self) -> File {
        let lock = File::open(self.node.state("lock")).unwrap();
        lock.lock().unwrap();
        lock
    }
}

/// A further network that has just got its values may be left to the next `install`.
fn needs_repair(status: &Value) -> bool {
    let is_due = |row: &Value| {
        row["path"] == Place::Conf(FURTHER).path()
            && row["state"] == "missing"
            && !row["detail"].is_null()
    };
    let mut status = status.clone();
    if let Some(files) = status["files"].as_array_mut() {
        files.retain(|row| !is_due(row));
    }
    checks::has_drift(&status)
}
