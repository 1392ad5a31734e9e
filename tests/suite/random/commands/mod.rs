//! Plays random commands with default settings on nodes that have real plugins and running pods,
//! and lets real libcni and real packets judge each one.
//!
//! - A command that exits 0 must do no harm.
//! - A command that is refused is run again with `--force`, and must then do harm. Otherwise the
//!   refusal was of a harmless change.
//!
//! `draw.rs` draws the nodes and the commands, and `ground_truth.rs` runs the pods. Nothing here
//! looks at our own analysis, or at the text of a refusal.

mod draw;
mod ground_truth;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::one_in;
use crate::support::*;
use draw::{Operator, Scene};
use ground_truth::{Abilities, Machine, Network};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Outcome {
    Harmless,
    /// The command exited 0, and did harm.
    Missed,
    RightlyRefused,
    /// The command was refused, and did no harm when forced.
    FalselyRefused,
    /// The command fails even with `--force`, as for a config that lacks a plugin.
    Impossible,
}

/// What a node was like at some moment.
#[derive(Clone)]
struct Moment {
    abilities: Abilities,
    configs: BTreeMap<String, String>,
}

/// One node, and what the test remembers of its past.
struct Game {
    machine: Machine,
    operator: Operator,
    rng: Rng,
    /// The node before its last change, to which an undo may return.
    before_last_change: Option<Moment>,
    generation: Option<u64>,
    /// True if the last change went back to an earlier generation, so that an install would redo it.
    was_rolled_back: bool,
    log: Vec<String>,
}

/// Plays the commands of each seed, and returns how often each outcome came about. Every miss and
/// every false refusal is printed with the commands that led to it.
pub fn play(seeds: std::ops::Range<u64>, commands: usize) -> BTreeMap<Outcome, usize> {
    let play_seed = |seed: &u64| {
        let play = || {
            let mut game = Game::new(*seed);
            Vec::from_iter((0..commands).map(|_| game.play_one(*seed)))
        };
        // Each node needs namespaces, and so a thread, of its own.
        std::thread::scope(|scope| scope.spawn(play).join().unwrap())
    };
    let mut counts = BTreeMap::new();
    for outcome in in_parallel(&Vec::from_iter(seeds), play_seed).concat() {
        *counts.entry(outcome).or_default() += 1;
    }
    println!("{counts:?}");
    counts
}

impl Game {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scene = Scene::ALL[seed as usize % Scene::ALL.len()];
        let mut machine = Machine::new(one_in(&mut rng, 3));
        let operator = Operator::set_up(scene, &mut machine, &mut rng);
        Self {
            log: vec![format!("{scene:?}, {}", machine.runtime())],
            machine,
            operator,
            rng,
            before_last_change: None,
            generation: None,
            was_rolled_back: false,
        }
    }

    fn now(&mut self) -> Moment {
        Moment {
            abilities: self.machine.abilities_of_new_pods(),
            configs: self.machine.configs(),
        }
    }

    fn play_one(&mut self, seed: u64) -> Outcome {
        if one_in(&mut self.rng, 6) {
            self.log.push("(drain and reboot)".into());
            self.machine.reboot();
        }
        if !one_in(&mut self.rng, 4) {
            let has_host_port = self.rng.bool();
            self.log
                .push(format!("(pods start; host port: {has_host_port})"));
            self.machine.start_pods(has_host_port);
        }
        let before = self.now();
        let is_sample_unused =
            self.operator.is_sample(&before.configs) && !self.machine.has_pods_on(Network::Default);

        let command = self.operator.draw(&self.machine, &mut self.rng);
        self.log.push(format!("{}  {}", command.line, command.note));
        let files = self.machine.file_stamps();
        let mut ran = self.machine.live.run(&command.line);
        let is_refused = ran.code != Some(0);
        if is_refused {
            self.log
                .push(format!("  refused: {}", ran.json["error"]["message"]));
            assert_eq!(self.machine.file_stamps(), files, "{}", self.log.join("\n"));
            ran = self.machine.live.run(&format!("{} --force", command.line));
            if ran.code != Some(0) {
                return Outcome::Impossible;
            }
        }
        self.operator.note_success(&command);

        // A refused config that another hides would do its harm once that other is gone.
        let mut hidden = Vec::new();
        let has_ours = self.machine.live.node.conf(OURS).exists();
        if is_refused && has_ours && command.line.contains("--conflist") {
            hidden.extend(
                self.machine
                    .configs()
                    .into_iter()
                    .filter(|(name, _)| name.as_str() < OURS),
            );
        }
        for (name, _) in &hidden {
            std::fs::remove_file(self.machine.live.node.conf(name)).unwrap();
        }
        let harms = self.harms(&command.line, &before, is_sample_unused, is_refused);
        for (name, text) in hidden {
            put(self.machine.live.node.conf(&name), text);
        }
        let generation = ran.json["generation"].as_u64();
        if generation != self.generation {
            self.was_rolled_back = generation < self.generation;
            self.generation = generation;
            self.before_last_change = Some(before);
        }
        let outcome = match (is_refused, harms.is_empty()) {
            (false, true) => Outcome::Harmless,
            (false, false) => Outcome::Missed,
            (true, false) => Outcome::RightlyRefused,
            (true, true) => Outcome::FalselyRefused,
        };
        if !harms.is_empty() {
            self.log
                .push(format!("  harm: {harms:?}\n(drain and reboot)"));
            self.machine.reboot();
        }
        if matches!(outcome, Outcome::Missed | Outcome::FalselyRefused) {
            let warnings = ran.each("warnings", "message");
            println!(
                "{outcome:?}, seed {seed}:\n{}\n{warnings:#?}\n",
                self.log.join("\n")
            );
        }
        outcome
    }

    /// Returns all the harm that `command` has done to the node, which was as `before` says.
    ///
    /// `uninstall` may take the network away, and so may the dropping of a further network. An undo
    /// may take back what the undone change gave, and may leave stale rules. Nobody misses an
    /// unused sample config. A refused change also counts as harmful if no pod starts after it, or
    /// if the node is cut off, even if that was so before.
    fn harms(
        &mut self,
        command: &str,
        before: &Moment,
        is_sample_unused: bool,
        was_refused: bool,
    ) -> Vec<String> {
        let after = self.now();
        let undone = self.before_last_change.as_ref().filter(|earlier| {
            let has_earlier_configs =
                earlier.configs == after.configs && before.configs != after.configs;
            command == "rollback" || (has_earlier_configs && !self.was_rolled_back)
        });
        let mut owed = match undone {
            Some(earlier) => &before.abilities & &earlier.abilities,
            None => before.abilities.clone(),
        };
        let of_node = before
            .abilities
            .iter()
            .filter(|(network, _)| *network == Network::Node);
        owed.extend(of_node.cloned());
        owed.retain(|(network, ability)| match network {
            Network::Node => true,
            _ if command.starts_with("uninstall") => false,
            Network::Further => after.configs.contains_key(ground_truth::FURTHER),
            Network::Default if is_sample_unused && !self.operator.is_sample(&after.configs) => {
                ability == "starts"
            }
            Network::Default | Network::BuiltIn => true,
        });
        if was_refused && !command.starts_with("uninstall") {
            owed.extend(self.machine.basic_abilities(&after.configs));
        }

        let lost: BTreeSet<_> = &owed - &after.abilities;
        let mut harms = Vec::from_iter(
            lost.iter()
                .map(|(network, ability)| format!("{network:?} lost: {ability}")),
        );
        harms.extend(self.machine.delete_a_pod_of_each_age(undone.is_some()));
        harms
    }
}
