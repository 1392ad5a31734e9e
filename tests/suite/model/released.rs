//! Turns of an earlier release, as after `kubectl rollout undo`.
//!
//! A release cannot be mended, so the model asks only one thing of its turn: that no file of
//! another program is lost. Our binary must then cope with whatever it has done to the node.

use std::collections::BTreeSet;

use super::disk::Disk;
use super::operation::*;
use super::world::World;
use crate::support::*;

impl World {
    pub fn run_released(&mut self, release: Released, command: &Command, kill_at: Option<&str>) {
        let before = Disk::of(&self.node);
        let recovers = self.node.state("intent.json").exists();
        let orders = kill_at.map_or(String::new(), |checkpoint| format!("kill@{checkpoint}"));
        let args = command.args(&self.node);
        let mut process = self.node.command_of(&release.binary(), &args);
        let ran = Ran::of(process.env("CHECKPOINT", orders));
        let after = Disk::of(&self.node);
        if before != after {
            self.seen.insert(match release {
                Released::V0_1_0 => "0.1.0 changes the node",
                Released::V0_2_0 => "0.2.0 changes the node",
            });
        }

        // It may have taken or let go of any path.
        self.foreign.doubt_all_claims();
        self.may_have_taken_anything(&before);
        if recovers {
            self.may_have_retired_any_config();
        }
        self.note_run(&before, &after, &BTreeSet::new());

        self.has_restored |= command.is_restore();
        if command.is_restore() && ran.code == Some(0) && self.damaged.is_empty() {
            self.foreign.excuse_restore(&before, &after);
        }
        self.expect_less();
        self.just_written.clear();
        self.check_status();
    }
}
