//! Turns of an earlier release, as after `kubectl rollout undo`.
//!
//! A release cannot be mended, so the model asks only one thing of its turn: that no file of
//! another program is lost. Our binary must then cope with whatever it has done to the node.

use serde_json::Value;

use super::disk::Disk;
use super::operation::*;
use super::world::World;
use crate::support::*;

impl World {
    pub fn run_released(&mut self, release: Released, command: &Command, kill_at: Option<&str>) {
        let before = Disk::of(&self.node);
        let recovers = self.node.state("intent.json").exists();
        let networks = self.recorded_networks();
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
        self.allow_for_damage(&before);
        self.foreign.note_released_run(&before, &after);
        if release == Released::V0_1_0 {
            for path in networks {
                if after.get(&path).is_none() || kill_at.is_some() {
                    self.foreign.write_off_what_0_1_0_saves_over(&path);
                }
            }
        }
        self.check("no foreign file is lost", self.foreign.lost(&self.node));

        self.has_restored |= command.is_restore();
        if command.is_restore() && ran.code == Some(0) && self.damaged.is_empty() {
            self.foreign.excuse_restore(&before, &after);
        }
        self.expect_less();
        self.just_written.clear();
        self.check_status();
    }

    /// The paths of the further networks that the record or an unfinished change may name.
    fn recorded_networks(&self) -> Vec<String> {
        let texts = ["record.json", "intent.json"].map(|it| read_if_there(self.node.state(it)));
        let mut paths = Vec::new();
        for text in texts.iter().flatten() {
            let json: Value = serde_json::from_str(text).unwrap_or_default();
            let record = json.get("record").unwrap_or(&json);
            for generation in ["current", "previous"] {
                let networks = record[generation]["networks"].as_array();
                for network in networks.into_iter().flatten() {
                    paths.push(format!("/{CONF}/{}", network["name"].as_str().unwrap()));
                }
            }
        }
        paths
    }
}
