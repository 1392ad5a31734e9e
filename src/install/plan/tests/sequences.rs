//! Checks the planner's invariants over seeded random sequences of goals and foreign writes.
//!
//! `PLANNER_SEQUENCES` sets the number of sequences.

use std::collections::BTreeMap;

use crate::cni::NetworkConfig;
use crate::install::plan::Plan;
use crate::install::plan::goal::Goal;
use crate::state::{Claim, Entry, Generation};
use crate::sys::{Digest, WarningKind, default_directories};
use crate::tests::generator::{ForeignAct, Generator};
use crate::tests::samples::path_of;
use crate::tests::{Disk, Memory};

struct Sequence {
    generator: Generator,
    node: Memory,
    /// The unique files that other programs wrote, and have not themselves replaced since.
    foreign: Vec<Digest>,
    /// The disk that a restore must give. It is unknown once another program has touched a path
    /// that we do not guard.
    pristine: Option<Disk>,
    checked: BTreeMap<&'static str, usize>,
}

#[test]
fn every_sequence_keeps_the_invariants() {
    let count = std::env::var("PLANNER_SEQUENCES").map_or(300, |count| count.parse().unwrap());
    let mut checked = BTreeMap::new();
    for seed in 0..count {
        let mut sequence = Sequence {
            generator: Generator::new(seed),
            node: Memory::new(),
            foreign: Vec::new(),
            pristine: None,
            checked,
        };
        sequence.play();
        checked = sequence.checked;
    }
    println!("{count} sequences checked {checked:?}");
    assert_eq!(checked.len(), 7, "{checked:?}");
}

fn order(plan: &Plan) -> Vec<String> {
    plan.steps()
        .map(|step| format!("{} {}", step.action, step.path.display()))
        .collect()
}

impl Sequence {
    fn play(&mut self) {
        for _ in 0..self.generator.below(6) {
            self.interfere();
        }
        self.pristine = Some(self.node.disk.clone());
        for _ in 0..10 {
            match self.generator.below(12) {
                0..=2 => self.interfere(),
                3 => self.roll_back_twice(),
                4 => self.change_and_roll_back(),
                _ => match self.generator.goal() {
                    Goal::Restore => self.restore(),
                    goal => drop(self.run(&goal)),
                },
            }
        }
        self.restore();
    }

    fn check(&mut self, invariant: &'static str, holds: bool) {
        assert!(holds, "broken: {invariant}\n{}", self.generator.story());
        *self.checked.entry(invariant).or_default() += 1;
    }

    fn interfere(&mut self) {
        match self.generator.foreign_act() {
            ForeignAct::Write {
                name,
                text,
                is_unique,
            } => {
                self.note_foreign_change(&name);
                let digest = self.node.write(&name, &text);
                self.foreign.extend(is_unique.then_some(digest));
            }
            ForeignAct::Delete { name } => {
                self.note_foreign_change(name);
                self.node.delete(name);
            }
            ForeignAct::Link { .. } => {
                self.generator
                    .note("  skipped: a node in memory has no links".into());
                self.interfere();
            }
        }
    }

    /// Stops expecting what another program is about to overwrite or delete.
    fn note_foreign_change(&mut self, name: &str) {
        let path = path_of(name);
        if !matches!(self.node.claims().of(&path), Claim::Guarded(..)) {
            self.pristine = None;
        }
        let replaced = self.node.disk.get(&path).and_then(Entry::digest);
        self.foreign.retain(|digest| Some(*digest) != replaced);
    }

    fn run(&mut self, goal: &Goal) -> Option<Plan> {
        let old = self
            .node
            .record
            .as_ref()
            .map(|record| record.current.clone());
        let before = self.node.disk.clone();
        let result = self.node.run(goal.clone());
        let done = result.as_ref().map(order).map_err(|error| error.kind);
        self.generator
            .note(format!("{} -> {done:?}", goal.operation()));
        let plan = result.ok()?;

        let is_all_kept = self.foreign.iter().all(|digest| self.node.has(*digest));
        self.check("no foreign file is lost", is_all_kept);

        let unwanted = self
            .node
            .disk
            .keys()
            .find(|path| plan.target().removes(path));
        let is_clear = unwanted.is_none() || !plan.refusals.is_empty();
        self.check("what `remove` names is gone", is_clear);

        let generations: Vec<&Generation> = old.iter().chain([plan.target()]).collect();
        if !matches!(goal, Goal::Restore)
            && self.can_run(&before, &generations)
            && plan.refusals.is_empty()
        {
            let always = self
                .node
                .moments
                .iter()
                .all(|disk| self.can_run(disk, &generations));
            self.check("our config can run at every moment", always);
        }

        if !matches!(goal, Goal::Rollback) {
            let again = self.node.plan(goal.clone()).unwrap();
            self.generator.note(format!("again: {:?}", order(&again)));
            self.check(
                "a rerun does nothing",
                again.is_repair && again.phases.is_empty(),
            );
        }
        Some(plan)
    }

    /// Returns false if the first config is one of ours, and lacks a plugin that supports it.
    fn can_run(&self, disk: &Disk, generations: &[&Generation]) -> bool {
        let (_, conf_dir) = default_directories();
        let Some((_, entry)) = disk.iter().find(|(path, _)| path.starts_with(conf_dir)) else {
            return true;
        };
        let is_ours = generations
            .iter()
            .any(|generation| generation.conflist_digest() == entry.digest());
        if !is_ours {
            return true;
        }
        let text = |entry: &Entry| self.node.text(entry.digest().unwrap());
        let config = NetworkConfig::load(text(entry).as_bytes(), true).unwrap();
        config.required_plugins().iter().all(|need| {
            let script = disk.get(&path_of(&need.name)).map(text);
            script
                .is_some_and(|script| need.versions.iter().all(|version| script.contains(version)))
        })
    }

    /// Checks that a rollback undoes a change exactly. Drift is repaired first, since that does not
    /// come back.
    fn change_and_roll_back(&mut self) {
        let is_repaired = |plan: Plan| plan.refusals.is_empty();
        if self.node.record.is_none() || !self.run(&Goal::Keep(None)).is_some_and(is_repaired) {
            return;
        }
        let number = |node: &Memory| node.record.as_ref().unwrap().current.number;
        let (before, generation) = (self.node.disk.clone(), number(&self.node));
        let goal = self.generator.goal();
        if self.run(&goal).is_none() || number(&self.node) == generation {
            return;
        }
        let Some(plan) = self.run(&Goal::Rollback) else {
            return;
        };
        let mut after = self.node.disk.clone();
        if plan
            .warnings
            .iter()
            .any(|warning| warning.kind == WarningKind::PluginLeft)
        {
            after.retain(|path, _| before.contains_key(path));
        }
        self.check("a rollback is exact", before == after);
    }

    /// Checks that two rollbacks change nothing. Two others come first, so that both generations
    /// have already been applied to the node as it is now.
    fn roll_back_twice(&mut self) {
        let [Some(_), Some(_)] = [(); 2].map(|()| self.run(&Goal::Rollback)) else {
            return;
        };
        let before = self.node.disk.clone();
        let [Some(_), Some(_)] = [(); 2].map(|()| self.run(&Goal::Rollback)) else {
            return;
        };
        self.check("rollback twice is the identity", before == self.node.disk);
    }

    fn restore(&mut self) {
        let Some(plan) = self.run(&Goal::Restore) else {
            return;
        };
        let mut warnings = plan.warnings.iter();
        if warnings.any(|warning| warning.kind == WarningKind::PluginLeft) {
            // Only plugins for another network may be there besides the files of before.
            let (disk, pristine) = (&self.node.disk, self.pristine.take().unwrap_or_default());
            let is_back = pristine
                .iter()
                .all(|(path, file)| disk.get(path) == Some(file));
            return self.check("a restore is exact", is_back);
        }
        if let Some(pristine) = self.pristine.replace(self.node.disk.clone()) {
            self.check("a restore is exact", pristine == self.node.disk);
        }
    }
}
