//! Runs a command of the installer, and checks each invariant that applies to it.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use super::checks::{self, Step};
use super::disk::File;
use super::disk::{Disk, MESH, is_config};
use super::generate::{CONFIGS, PLUGINS};
use super::networks::published_networks;
use super::operation::*;
use super::world::World;
use crate::support::*;

impl World {
    pub fn run(&mut self, command: &Command, manner: Manner) {
        if self.is_status_outdated {
            self.check_status();
        }
        let command = &self.with_usual_name(command);
        match manner {
            Manner::Once => drop(self.step(command, "")),
            Manner::KilledAt(checkpoint) => drop(self.step(command, &format!("kill@{checkpoint}"))),
            Manner::FailingAt(checkpoint) => {
                drop(self.step(command, &format!("fail@{checkpoint}")))
            }
            Manner::StuckAt(checkpoint) => {
                drop(self.step(command, &format!("fail@{checkpoint},fail@undo")))
            }
            Manner::AfterDryRun => self.run_after_dry_run(command),
            Manner::Twice if matches!(command, Command::Rollback) => {
                self.step(command, "");
                self.step(command, "");
            }
            Manner::Twice => {
                if self.step(command, "").succeeded() {
                    let again = self.run_without_writes("a rerun writes nothing", command, "");
                    let evidence = (again.json["changed"] != false).then_some(again.stdout);
                    self.check("a rerun has nothing to do", evidence);
                }
            }
        }
    }

    /// The model tells our conflist by its name. So a first install names it, if it might adopt a
    /// flannel config under another.
    fn with_usual_name(&self, command: &Command) -> Command {
        let Command::Install(flags) = command else {
            return command.clone();
        };
        let is_candidate = |(path, file): (&String, &File)| {
            path.ends_with(".conflist")
                && !path.ends_with(OURS)
                && file.text.contains(r#""flannel""#)
        };
        let may_adopt = Disk::of(&self.node).0.iter().any(is_candidate);
        let is_first = checks::rows(&self.status).is_empty()
            || self.has_unfinished_change()
            || !self.damaged.is_empty();
        let is_named = flags
            .iter()
            .any(|flag| matches!(flag, Flag::Name(_) | Flag::NoConflist));
        if may_adopt && is_first && !is_named {
            Command::Install([&flags[..], &[Flag::Name(OURS)]].concat())
        } else {
            command.clone()
        }
    }

    fn run_after_dry_run(&mut self, command: &Command) {
        let dry = self.run_without_writes("a dry run writes nothing", command, "--dry-run");
        let may_drop_network = !published_networks(&self.status).is_empty()
            && command.flags().iter().any(|flag| flag.drops_networks());
        let pruned = (may_drop_network && !command.flags().contains(&Flag::Prune))
            .then(|| Ran::of(&mut command.process(&self.node, "--prune --dry-run")));

        let step = self.step(command, "");
        let invariant = if step.recovers {
            "a dry run equals a recovery"
        } else {
            "a dry run equals the real run"
        };
        self.check(invariant, checks::dry_run_differences(&dry, &step.ran));
        if let Some(pruned) = pruned {
            self.check(
                "pruning changes nothing for the configs",
                checks::pruning_differences(&pruned, &step),
            );
        }
    }

    fn run_without_writes(
        &mut self,
        invariant: &'static str,
        command: &Command,
        more: &str,
    ) -> Ran {
        let before = self.node.stamps();
        let ran = Ran::of(&mut command.process(&self.node, more));
        let after = self.node.stamps();
        let written: BTreeSet<_> = before
            .keys()
            .chain(after.keys())
            .filter(|path| before.get(*path) != after.get(*path))
            .collect();
        self.check(
            invariant,
            (!written.is_empty()).then(|| format!("{command:?} {more} wrote {written:?}")),
        );
        ran
    }

    /// One run, with `orders` for its checkpoints.
    pub fn step(&mut self, command: &Command, orders: &str) -> Step {
        let (before, recovers) = (Disk::of(&self.node), self.has_unfinished_change());
        let log = self.node.input("checkpoints", "");
        let binary = match orders.is_empty() {
            true => binary_under_test(),
            false => BINARY.into(),
        };
        let ran = Ran::of(
            command
                .process_of(&binary, &self.node, "")
                .env("CHECKPOINT", orders)
                .env("CHECKPOINT_LOG", &log),
        );
        let checkpoint = orders.split([',', '@']).nth(1);
        let was_hit = read(log)
            .lines()
            .any(|line| Some(line) == checkpoint || line.split('#').next() == checkpoint);
        let step = Step {
            before,
            ran,
            after: Disk::of(&self.node),
            recovers,
            was_hit,
        };

        if was_hit && orders.starts_with("kill") {
            let survived = step.ran.signal != Some(nix::libc::SIGKILL);
            self.check(
                "a kill happens",
                survived.then(|| format!("{:?}", step.ran)),
            );
        } else {
            let is_odd = !matches!(step.ran.code, Some(0..=2)) || step.ran.json.is_null();
            self.check(
                "a run ends with a result",
                is_odd.then(|| format!("{:?}", step.ran)),
            );
        }
        if was_hit && orders.starts_with("fail") {
            self.seen.insert("a failed call");
        }

        let earlier_status = self.status.clone();
        let awaited = self.awaited.take();
        self.just_written.clear();
        self.check_status();
        self.check_report(command, &step, was_hit);
        self.check_refusal_for_pods(command, &step);
        self.follow_foreign_files(command, &step, was_hit);
        self.check_saved_files(step.is_disturbed());
        let earlier_declaration = self.declaration.clone();
        self.check_declaration(command, &step);
        self.check_rollback(command, (&earlier_status, earlier_declaration), &step);
        if step.succeeded() && self.damaged.is_empty() {
            self.check_effects(command, &earlier_status, &step);
        }
        if step.succeeded() && !step.is_disturbed() && self.damaged.is_empty() {
            self.check_settings(command, &earlier_status, &step);
            self.check_networks(command, awaited, &earlier_status, &step);
            self.check_pods(command, &earlier_status, &step);
            self.check_plugins_given_back(command, &earlier_status, &step);
            self.check_mesh(command, &earlier_status, &step);
        } else {
            self.expect_less();
        }
        step
    }

    /// Drops the expectations that hold only from one undisturbed run to the next.
    pub fn expect_less(&mut self) {
        self.has_mesh = false;
        self.owed.clear();
        self.awaited = None;
    }

    pub fn check_status(&mut self) {
        let status = self.node.run("status");
        self.check(
            "status agrees with the disk",
            checks::untrue_status(&status, &Disk::of(&self.node), &self.just_written),
        );

        let is_damaged =
            |file: &&str| fs::read(self.node.state(file)).is_ok_and(|bytes| bytes == b"{");
        let mut problems: Vec<&str> = ["record.json", "originals/ledger.json"]
            .into_iter()
            .filter(is_damaged)
            .collect();
        if self.has_unfinished_change() {
            problems.push("intent.json");
        }
        let is_silent = !problems.is_empty() && status.json["problem"].is_null();
        self.check(
            "status reports a problem of the state dir",
            is_silent.then(|| format!("{problems:?}")),
        );
        self.status = status.json;
        self.is_status_outdated = false;
        self.check_awaited_status();
    }

    fn check_report(&mut self, command: &Command, step: &Step, was_hit: bool) {
        if step.succeeded() {
            let invariant = if step.recovers {
                "a recovery's actions are true"
            } else {
                "the actions are true"
            };
            self.check(invariant, checks::untrue_actions(step));
        } else {
            let evidence = checks::untrue_error(step)
                .into_iter()
                .map(|untrue| format!("{untrue}: {}", step.ran.stderr));
            self.check("an error tells what was done", evidence);
        }

        // A restore, and a rollback to one, bring back what was there, whether or not it works.
        let may_restore =
            command.is_restore() || (matches!(command, Command::Rollback) && self.has_restored);
        if !command.is_forced() && !may_restore && !step.recovers {
            self.check(
                "the live config can run",
                checks::unrunnable(step, &self.foreign, |path| {
                    matches!(command, Command::Rollback)
                        && self.was_broken_before_change(path, step)
                }),
            );
        }
        self.has_restored |= command.is_restore();

        if step.succeeded() && !was_hit {
            let debris = self.node.debris();
            self.check(
                "a finished run leaves no debris",
                debris.iter().map(|path| path.display().to_string()),
            );
            if let Command::Install(_) = command {
                let is_amiss = checks::has_drift(&self.status)
                    || (self.damaged.is_empty() && self.status["in_sync"] != true);
                self.check(
                    "an install leaves the node in sync",
                    is_amiss.then(|| self.status.to_string()),
                );
            }
        }
    }

    fn follow_foreign_files(&mut self, command: &Command, step: &Step, was_hit: bool) {
        let is_damaged = !self.damaged.is_empty();
        let guarded = checks::guarded(&self.status);
        let mut taken = BTreeSet::new();
        if was_hit || step.recovers {
            // Whatever this run did, it may have let go of paths, unless it only installed.
            if step.recovers
                || !matches!(command, Command::Install(flags) if !flags.contains(&Flag::Prune))
            {
                self.foreign.doubt_all_claims();
            }
            self.may_have_taken_anything(&step.before);
            if step.recovers {
                self.may_have_retired_any_config();
            }
        } else {
            // A file that was right already may be adopted or merely shared.
            for path in &guarded {
                self.foreign.may_have_taken(path, &step.before);
            }
            taken.extend(
                step.before
                    .differences(&step.after)
                    .intersection(&guarded)
                    .cloned(),
            );
        }
        self.note_run(&step.before, &step.after, &taken);

        if command.is_restore() && step.succeeded() {
            let invariant = if is_damaged {
                "a restore brings back nothing false"
            } else {
                "a restore is exact"
            };
            let mut wrong = self
                .foreign
                .wrongly_restored(&step.before, &step.after, is_damaged);
            // Another program's plugin stays if a setting spares it, which `uninstall` does not forget.
            wrong.retain(|path| {
                let name = path.rsplit('/').next().unwrap();
                let was_spared = self
                    .past_declarations
                    .iter()
                    .any(|past| past.matches("skip", name) || past.matches("if-missing", name));
                let is_anothers = step
                    .before
                    .get(path)
                    .is_some_and(|file| self.foreign.wrote(path, file));
                !(was_spared && is_anothers && step.before.get(path) == step.after.get(path))
            });
            // So does a plugin that another network needs, which a warning names.
            let warnings = step.ran.each("warnings", "message");
            let left = warnings
                .iter()
                .find(|text| text.starts_with("left in place"));
            wrong.retain(|path| {
                let is_named =
                    left.is_some_and(|text| text.contains(path.rsplit('/').next().unwrap()));
                !(is_named && step.before.get(path) == step.after.get(path))
            });
            let describe = |path: &String| format!("{path} holds {:?}", step.after.get(path));
            self.check(invariant, wrong.iter().map(describe));
            if !is_damaged && !was_hit && left.is_none() {
                self.foreign.start_afresh();
            }
        } else if command.is_restore()
            && !was_hit
            && !step.is_refused_for_pods()
            && (!is_damaged || command.is_forced())
        {
            self.check("a restore is not refused", [step.ran.stderr.clone()]);
        }
        self.foreign
            .note_unguarded(&step.after, &guarded, is_damaged);
    }

    pub fn may_have_taken_anything(&mut self, before: &Disk) {
        let plugins = PLUGINS.iter().map(|name| Place::Bin(name));
        for place in plugins.chain(CONFIGS.iter().map(|name| Place::Conf(name))) {
            self.foreign.may_have_taken(&place.path(), before);
        }
    }

    /// Finishing an earlier change may retire a newer config, which no restore brings back.
    fn may_have_retired_any_config(&mut self) {
        for name in CONFIGS {
            self.foreign
                .may_have_taken(&Place::Conf(name).path(), &Disk::default());
        }
    }

    pub fn note_run(&mut self, before: &Disk, after: &Disk, taken: &BTreeSet<String>) {
        self.allow_for_damage(before);
        self.foreign.note_run(before, after, taken);
    }

    pub fn check_saved_files(&mut self, follows_fault: bool) {
        let versions = self.foreign.most_versions();
        if versions == 0 {
            return;
        }
        let lost = self.foreign.lost(&self.node);
        self.check("no foreign file is lost", lost);
        if follows_fault {
            self.seen.insert("no foreign file is lost after a fault");
        }
        if versions >= 3 {
            self.seen.insert("three saved versions of one path");
        }
    }

    fn allow_for_damage(&mut self, before: &Disk) {
        // With the ledger gone too, nothing tells drift from an original.
        if self.has_lost_track && self.damaged.contains("ledger") {
            self.foreign.doubt_all_claims();
            self.may_have_taken_anything(before);
        }
    }

    fn check_settings(&mut self, command: &Command, earlier_status: &Value, step: &Step) {
        let Command::Install(flags) = command else {
            return;
        };
        let earlier_rows = checks::rows(earlier_status);
        let had_plugins_only = !earlier_rows.is_empty()
            && !earlier_rows
                .iter()
                .any(|(path, _)| checks::is_conflist(path));
        if had_plugins_only && !self.declaration.has("conflist") {
            let config = self.status["config_sha256"]
                .as_str()
                .map(|digest| format!("the config is {digest}"));
            self.check("a record without a config gets none unasked", config);
        }

        // The configs of a declaration are published together, so one that waits holds up ours.
        let config = checks::published(&self.status)
            .filter(|_| !checks::has_unpublished_config(&self.status))
            .and_then(|path| step.after.get(path));
        let change_waits = self.status["files"].to_string().contains("a change waits");
        for flag in flags {
            match (flag, config) {
                (Flag::Mode(mode), Some(file)) if !change_waits => {
                    self.check(
                        "the declared mode is set",
                        (file.mode != *mode).then(|| format!("0{:o}", file.mode)),
                    );
                }
                (Flag::Version(version), _) => {
                    let found = self.status["plugins_version"].to_string();
                    self.check(
                        "the declared version is set",
                        (!found.contains(version)).then_some(found),
                    );
                }
                (Flag::Template(Some(mtu)), Some(file)) => {
                    self.check(
                        "a variable is filled in",
                        (!file.text.contains(&mtu.to_string())).then(|| file.text.clone()),
                    );
                }
                (Flag::Source(version), _) => {
                    let found = step.after.get(&Place::Bin("spare").path());
                    let is_there = found.is_some_and(|file| file.text.contains(version));
                    self.check(
                        "a source is installed",
                        (!is_there).then(|| format!("{found:?}")),
                    );
                }
                _ => {}
            }
        }
    }

    fn check_plugins_given_back(&mut self, command: &Command, earlier_status: &Value, step: &Step) {
        let (was_guarded, guarded) = (
            checks::guarded(earlier_status),
            checks::guarded(&self.status),
        );
        for path in step.before.differences(&step.after) {
            if !guarded.contains(&path) {
                let is_excused = command.is_restore() || step.removes_as_unwanted(&path);
                if let (Some(owed), false) = (self.owed.remove(&path), is_excused) {
                    let found = step.after.get(&path);
                    let evidence = (found != Some(&owed))
                        .then(|| format!("{path} holds {found:?}, not {owed:?}"));
                    self.check("a plugin that we displaced is given back", evidence);
                }
            } else if let (Command::Install(_), Some(file)) = (command, step.before.get(&path))
                && !was_guarded.contains(&path)
                && !is_config(&path)
                && self.foreign.is_unique(file)
            {
                self.owed.insert(path, file.clone());
            }
        }
        // The next rollback may restore again, and a restore gives back first originals.
        if self.has_restored {
            self.owed.clear();
        }
    }

    fn check_mesh(&mut self, command: &Command, earlier_status: &Value, step: &Step) {
        let is_expected =
            checks::published(earlier_status).is_some() || matches!(command, Command::Rollback);
        match checks::published(&self.status).and_then(|path| step.after.get(path)) {
            Some(file) if self.has_mesh && is_expected => {
                self.check(
                    "a mesh's entry survives",
                    (!file.text.contains(MESH)).then(|| file.text.clone()),
                );
            }
            None if matches!(command, Command::Uninstall { restore: false, .. }) => {}
            _ => self.has_mesh = false,
        }
    }
}
