//! Seeded random sequences of goals and foreign writes. `PLANNER_SEQUENCES` asks for a longer run.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::table::broken_promise;
use crate::cni::NetworkConfig;
use crate::install::plan::Plan;
use crate::install::plan::goal::Goal;
use crate::state::{Claim, Entry, Generation};
use crate::sys::{Digest, default_directories};
use crate::tests::samples::{PLUGINS, RELEASES, conflist, install, path_of, plugin};
use crate::tests::{Disk, Memory};

const CONFIGS: [&str; 4] = [
    "05-old.conf",
    "10-ours.conflist",
    "20-ours.conflist",
    "90-theirs.conflist",
];

struct Sequence {
    random: Rng,
    node: Memory,
    /// Each file that another program wrote, and that no later write of its own has replaced.
    foreign: Vec<Digest>,
    /// What a restore must give, for as long as others have touched only what we guard.
    pristine: Option<Disk>,
    story: Vec<String>,
    checked: BTreeMap<&'static str, usize>,
}

#[test]
fn every_sequence_keeps_the_invariants() {
    let count = std::env::var("PLANNER_SEQUENCES").map_or(300, |count| count.parse().unwrap());
    let mut checked = BTreeMap::new();
    for seed in 0..count {
        let story = vec![format!("seed {seed}")];
        let random = Rng::with_seed(seed);
        let mut sequence = Sequence {
            random,
            node: Memory::new(),
            foreign: Vec::new(),
            pristine: None,
            story,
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
        for _ in 0..self.random.usize(..5) {
            self.interfere();
        }
        self.pristine = Some(self.node.disk.clone());
        for _ in 0..10 {
            match self.random.usize(..12) {
                0..=3 => {
                    let goal = self.declaration();
                    self.run(&goal);
                }
                4..=6 => self.interfere(),
                7 => {
                    self.run(&Goal::Keep(None));
                }
                8 => {
                    self.run(&Goal::Rollback);
                }
                9 => self.roll_back_twice(),
                10 => {
                    self.run(&Goal::Uninstall);
                }
                _ => self.restore(),
            }
        }
        self.restore();
    }

    fn check(&mut self, invariant: &'static str, holds: bool) {
        assert!(holds, "broken: {invariant}\n{}", self.story.join("\n"));
        *self.checked.entry(invariant).or_default() += 1;
    }

    fn pick(&mut self, items: &[&'static str]) -> &'static str {
        items[self.random.usize(..items.len())]
    }

    fn declaration(&mut self) -> Goal {
        let release = self.pick(&RELEASES);
        let plugins = &PLUGINS[self.random.usize(..8) / 7..self.random.usize(2..=4)];
        let types = &["bridge", "portmap"][..self.random.usize(1..=2)];
        let text = conflist("net", self.pick(&["1.0.0", "1.0.0", "1.1.0"]), types);
        let config = (self.random.usize(..4) > 0)
            .then_some((self.pick(&[CONFIGS[1], CONFIGS[1], CONFIGS[2]]), text));
        let [prune, exclusive, shares, removes] = [(); 4].map(|()| self.random.usize(..4) == 0);
        self.story.push(format!(
            "{release} {plugins:?} {config:?} prune={prune} exclusive={exclusive} shares={shares} removes={removes}"
        ));

        let mut install = install(release, plugins);
        if let Some((name, text)) = config {
            install = install.conflist(name, &text);
        }
        if prune {
            install = install.prune();
        }
        if exclusive {
            install = install.exclusive();
        }
        if shares {
            install = install.if_missing("portmap");
        }
        if removes {
            install = install.remove("{tap,portmap}");
        }
        install.into()
    }

    fn interfere(&mut self) {
        let is_config = self.random.bool();
        let name = self.pick(if is_config { &CONFIGS } else { &PLUGINS[..4] });
        let path = path_of(name);
        if !matches!(self.node.claims().of(&path), Claim::Guarded(..)) {
            self.pristine = None;
        }
        let replaced = self.node.disk.get(&path).and_then(Entry::digest);
        self.foreign.retain(|digest| Some(*digest) != replaced);

        if self.random.usize(..4) == 0 {
            self.story.push(format!("delete {name}"));
            return self.node.delete(name);
        }
        let serial = self.story.len().to_string();
        let entry = format!(r#""type": "bridge", "serial": {serial}"#);
        let body = if name.ends_with(".conflist") {
            format!(r#""plugins": [{{{entry}}}]"#)
        } else {
            entry
        };
        let text = if is_config {
            format!(r#"{{"name": "theirs", "cniVersion": "1.0.0", {body}}}"#)
        } else {
            plugin(name, &serial)
        };
        self.story.push(format!("write {name}"));
        self.foreign.push(self.node.write(name, &text));
    }

    fn run(&mut self, goal: &Goal) -> Option<Plan> {
        let old = self
            .node
            .record
            .as_ref()
            .map(|record| record.current.clone());
        let (before, claims) = (self.node.disk.clone(), self.node.claims());
        let result = self.node.run(goal.clone());
        let done = result.as_ref().map(order).map_err(|error| error.kind);
        self.story.push(format!("{} -> {done:?}", goal.operation()));
        let plan = result.ok()?;

        let broken = broken_promise(&plan, &claims, &self.node.claims());
        self.story.extend(broken.clone());
        self.check(
            "each row gives the claim that it promises",
            broken.is_none(),
        );

        let is_whole = self.foreign.iter().all(|digest| self.node.has(*digest));
        self.check("no foreign file is lost", is_whole);

        let unwanted = self
            .node
            .disk
            .keys()
            .find(|path| plan.target().removes(path));
        let is_clear = unwanted.is_none() || !plan.refusals.is_empty();
        self.check("what `remove` names is gone", is_clear);

        let generations: Vec<&Generation> = old.iter().chain([plan.target()]).collect();
        if !plan.target().is_restored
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
            self.story.push(format!("again: {:?}", order(&again)));
            self.check(
                "a rerun does nothing",
                again.is_repair && again.phases.is_empty(),
            );
        }
        Some(plan)
    }

    /// Whether the first config, if it is one of ours, has plugins that support it.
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
        config.needs().iter().all(|need| {
            let script = disk.get(&path_of(&need.name)).map(text);
            script.is_some_and(|script| need.versions.iter().all(|it| script.contains(it)))
        })
    }

    /// From a node that a rollback has just set, so that both generations have seen it as it is.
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
        if self.run(&Goal::Restore).is_none() {
            return;
        }
        if let Some(pristine) = self.pristine.replace(self.node.disk.clone()) {
            self.check("a restore is exact", pristine == self.node.disk);
        }
    }
}
