//! Checks that `rollback` leaves both directories and the declaration as they were before the
//! change, apart from the three exceptions in `docs/state.md`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::checks::{self, Step};
use super::declaration::Declaration;
use super::disk::{Disk, MESH, is_config};
use super::operation::*;
use super::world::World;

/// The node as it last was under one generation.
pub struct Moment {
    disk: Disk,
    status: Value,
    declaration: Declaration,
    /// The paths that others have changed since.
    pub touched: BTreeSet<String>,
    /// A run has been killed, or has met an I/O error, since.
    precedes_fault: bool,
    had_pods: bool,
}

impl World {
    /// Notes what the node was like before the run, and judges the run if it is a rollback.
    pub fn check_rollback(
        &mut self,
        command: &Command,
        earlier: (&Value, Declaration),
        step: &Step,
    ) {
        let (earlier_status, declaration) = earlier;
        let from = earlier_status["generation"].to_string();
        let to = self.status["generation"].to_string();
        if !self.damaged.is_empty() {
            self.moments.clear();
            return;
        }
        if !step.recovers {
            let changed = declaration.differences(&self.declaration);
            let evidence = (from == to && !changed.is_empty()).then(|| format!("{changed:?}"));
            self.check("a new value of a setting is a change", evidence);
            let moment = Moment {
                disk: step.before.clone(),
                status: earlier_status.clone(),
                declaration,
                touched: BTreeSet::new(),
                precedes_fault: false,
                had_pods: !self.pods.is_empty(),
            };
            self.moments.insert(from.clone(), moment);
        }
        for moment in self.moments.values_mut() {
            moment.precedes_fault |= step.was_hit;
        }

        if matches!(command, Command::Rollback) && step.succeeded() {
            if let Some(expected) = self.undoable.clone().filter(|_| !step.recovers) {
                let evidence = (to != expected).then(|| format!("{to} is back, not {expected}"));
                self.check("a rollback undoes the last change", evidence);
            }
            if let Some(moment) = self.moments.get(&to) {
                let evidence = self.not_undone(moment, step);
                if moment.precedes_fault {
                    self.seen.insert("a rollback is exact after a fault");
                }
                if moment.disk == step.before
                    && moment.declaration != Declaration::shown_by(earlier_status)
                {
                    self.seen.insert("a rollback of settings alone");
                }
                let is_back = |path: &String| {
                    step.after
                        .get(path)
                        .is_some_and(|file| self.foreign.is_unique(file))
                };
                if step.before.differences(&step.after).iter().any(is_back) {
                    self.seen.insert("a rollback brings back a foreign file");
                }
                self.check("a rollback is exact", evidence);
            }
        }

        // A run that finishes one change and makes another hides the generation between them.
        if step.recovers {
            self.undoable = None;
        } else if from != to {
            self.undoable = Some(from);
        }
    }

    /// Whether this is another program's config that could not run before the undone change either.
    /// If nothing is known of that time, it may be.
    pub fn was_broken_before_change(&self, path: &str, step: &Step) -> bool {
        let file = &step.after.0[path];
        let moment = self.moments.get(&self.status["generation"].to_string());
        self.foreign.wrote(path, file)
            && moment.is_none_or(|moment| {
                moment.disk.get(path) == Some(file) && moment.disk.why_not_runnable(path).is_some()
            })
    }

    fn not_undone(&self, moment: &Moment, step: &Step) -> Vec<String> {
        let mut evidence = Vec::new();
        if self.declaration != moment.declaration {
            evidence.push(self.declaration.contrast(&moment.declaration));
        }
        for path in moment.disk.differences(&step.after) {
            let is_excused = self.is_work_of_others(&path, moment)
                || self.is_still_needed(&path, moment, step)
                || self.is_repaired(&path, moment)
                || self.was_spared_for_pods(&path, moment, step)
                || is_only_reformatted(&path, moment, step);
            if !is_excused {
                let (was, is) = (moment.disk.get(&path), step.after.get(&path));
                evidence.push(format!("{path} was {was:?}, is {is:?}"));
            }
        }
        evidence
    }

    /// A mesh's entry follows our conflist to its other name.
    fn is_work_of_others(&self, path: &str, moment: &Moment) -> bool {
        let mesh_has_joined = moment.touched.contains(&Place::Bin(MESH).path());
        moment.touched.contains(path) || (mesh_has_joined && checks::is_conflist(path))
    }

    /// Whether it is a plugin that stays for running pods, or for a config that is new.
    fn is_still_needed(&self, path: &str, moment: &Moment, step: &Step) -> bool {
        let stays = step.recovers || step.before.get(path) == step.after.get(path);
        let name = path.rsplit('/').next().unwrap();
        let needs_it = |config: &String| {
            let is_new = moment.disk.get(config) != step.after.get(config);
            step.after.network(config).is_some_and(|network| {
                let calls_it =
                    name == "loopback" || network.plugins.iter().any(|used| used == name);
                calls_it && (is_new || self.pods.iter().any(|pod| pod.is_on(&network)))
            })
        };
        stays && step.after.get(path).is_some() && step.after.0.keys().any(needs_it)
    }

    /// Whether it is a stale config that stayed only for its pods, and is retired now that they have
    /// gone.
    fn was_spared_for_pods(&self, path: &str, moment: &Moment, step: &Step) -> bool {
        let is_retired_now =
            step.before.get(path) == moment.disk.get(path) && step.after.get(path).is_none();
        let has_pods = step
            .before
            .network(path)
            .is_some_and(|network| self.pods.iter().any(|pod| pod.is_on(&network)));
        is_config(path) && is_retired_now && moment.had_pods && !has_pods
    }

    /// Whether the path was not as its generation has it. That includes the configs of a node whose
    /// wait has ended, since publishing ours retires others.
    fn is_repaired(&self, path: &str, moment: &Moment) -> bool {
        let was_drift = checks::state_of(&moment.status, path)
            .is_some_and(|state| !["ok", "kept", "waiting"].contains(&state));
        let ends_wait = checks::has_unpublished_config(&moment.status)
            && !checks::has_unpublished_config(&self.status);
        was_drift || (ends_wait && is_config(path))
    }
}

/// A config with a mesh's entry is put together anew, so it comes back in our own formatting, and
/// that entry may have moved to the end of the chain.
fn is_only_reformatted(path: &str, moment: &Moment, step: &Step) -> bool {
    let meaning = |disk: &Disk| {
        let file = disk.get(path).filter(|file| file.text.contains(MESH))?;
        let mut config: Value = serde_json::from_str(&file.text).ok()?;
        let chain = config["plugins"].as_array_mut()?;
        chain.sort_by_key(|entry| entry["type"] == MESH);
        Some((config, file.mode))
    };
    meaning(&moment.disk).is_some_and(|earlier| Some(earlier) == meaning(&step.after))
}
