//! Checks that a run changes only the settings that it names, and that the rest stay in effect.

use std::collections::BTreeSet;

use serde_json::Value;

use super::checks::{self, Step};
use super::declaration::Declaration;
use super::disk::is_config;
use super::operation::*;
use super::world::World;
use crate::support::*;

/// The settings on which our conflist depends.
const CONFLIST_SETTINGS: &[&str] = &[
    "conflist",
    "no-conflist",
    "conflist-name",
    "conflist-mode",
    "var",
    "vars-file",
];

impl World {
    /// Compares what the node remembers with each declaration that the run can have led to.
    pub fn check_declaration(&mut self, command: &Command, step: &Step) {
        let mut possible = BTreeSet::new();
        if !step.succeeded() {
            possible.clone_from(&self.possible_declarations);
        }
        if step.succeeded() || step.was_hit {
            for earlier in &self.possible_declarations {
                match command {
                    Command::Install(_) => {
                        possible.insert(earlier.after_install(command, &self.node));
                    }
                    Command::Uninstall { .. } => {
                        possible.insert(Declaration::default());
                    }
                    // `rollback.rs` checks which of them it is.
                    Command::Rollback => possible.extend(self.past_declarations.iter().cloned()),
                }
            }
        }

        let shown = Declaration::shown_by(&self.status);
        if !self.has_lost_track {
            let expected = BTreeSet::from_iter(possible.iter().map(Declaration::named));
            let contrasts = expected.iter().map(|one| shown.named().contrast(one));
            let evidence = contrasts
                .min_by_key(String::len)
                .filter(|_| !expected.contains(&shown.named()));
            self.check("a run changes only the settings that it names", evidence);
            if step.is_disturbed() && self.declaration != Declaration::default() {
                self.seen.insert("settings are kept after a fault");
            }
            if step.succeeded() {
                self.note_exercised_rules(command, &shown);
            }
        }
        self.past_declarations.extend(possible.iter().cloned());
        self.possible_declarations.extend(possible);
        self.accept_declaration();
    }

    /// Goes on from the declaration that `status` shows. While a change is unfinished, the others
    /// remain possible.
    pub fn accept_declaration(&mut self) {
        self.declaration = Declaration::shown_by(&self.status);
        if !self.has_unfinished_change() {
            self.possible_declarations.clear();
        }
        self.possible_declarations.insert(self.declaration.clone());
        self.past_declarations.insert(self.declaration.clone());
    }

    fn note_exercised_rules(&mut self, command: &Command, shown: &Declaration) {
        let changed = self.declaration.differences(shown);
        let unsets = changed.iter().any(|name| shown.values(name).is_empty());
        for flag in command.flags() {
            self.seen.extend(match flag {
                Flag::Clear(name) if changed.contains(name) => Some("a flag clears a list"),
                Flag::File(..) if unsets => Some("a settings file loses a key"),
                Flag::EmptyFile(_) => Some("an empty settings file"),
                Flag::Variable(name, _) if changed.contains(name) => Some("a variable sets a list"),
                Flag::WholeTruth if unsets => Some("a run is the whole truth"),
                _ => None,
            });
        }
    }

    /// After an install that succeeded, each setting must show on the disk, whichever run named it.
    pub fn check_effects(&mut self, command: &Command, earlier_status: &Value, step: &Step) {
        if !matches!(command, Command::Install(_)) {
            return;
        }
        let mut evidence = self.ignored_plugin_settings(command, step);
        if !step.recovers {
            evidence.extend(self.ignored_config_settings(command, earlier_status, step));
        }
        self.check("each remembered setting is in effect", evidence);
    }

    fn ignored_plugin_settings(&self, command: &Command, step: &Step) -> Vec<String> {
        let (declared, guarded) = (&self.declaration, checks::guarded(&self.status));
        let mut ignored = Vec::new();
        for (path, file) in step.after.0.iter().filter(|(path, _)| !is_config(path)) {
            let name = path.rsplit('/').next().unwrap();
            let is_given = |plugin: &&str| plugin.starts_with(&format!("{name}="));
            let is_from_release = plugin_names(NEW).contains(&name) && !declared.has("only");
            let is_right = if declared.matches("remove", name) {
                false
            } else if declared.values("plugin").iter().any(is_given) {
                file.text == plugin(name, GIVEN_VERSION) || declared.matches("if-missing", name)
            } else if declared.matches("skip", name) {
                let may_differ = step.recovers || command.flags().contains(&Flag::Prune);
                may_differ || step.before.get(path) == Some(file)
            } else if is_from_release && guarded.contains(path) {
                let mut versions = declared.values("plugins-version").into_iter();
                // A plugin that the release lacks stays as it is while the conflist needs it.
                versions.all(|version| {
                    file.text == plugin(name, version) || !plugin_names(version).contains(&name)
                })
            } else {
                true
            };
            if !is_right {
                ignored.push(format!("{path} is {file:?} under {declared:?}"));
            }
        }
        ignored
    }

    fn ignored_config_settings(
        &self,
        command: &Command,
        earlier_status: &Value,
        step: &Step,
    ) -> Vec<String> {
        let was_guarded = checks::guarded(earlier_status);
        let mut ignored = Vec::new();
        for path in step.before.0.keys().filter(|path| is_config(path)) {
            let name = path.rsplit('/').next().unwrap();
            let is_protected =
                self.declaration.matches("keep-config", name) && !was_guarded.contains(path);
            if is_protected && step.after.get(path).is_none() {
                ignored.push(format!("{path} is gone in spite of keep-config"));
            }
        }

        let earlier = Declaration::shown_by(earlier_status);
        let changed = earlier.differences(&self.declaration);
        let is_about_conflist = CONFLIST_SETTINGS.iter().any(|name| changed.contains(name))
            || command.flags().iter().any(|flag| {
                flag.names_conflist() || flag.reads_vars_file() || matches!(flag, Flag::Mode(_))
            });
        if let Some(path) = checks::published(earlier_status)
            && !is_about_conflist
            && !checks::has_unpublished_config(earlier_status)
            && !self.declaration.has("vars-file")
            && step.before.get(path) != step.after.get(path)
        {
            ignored.push(format!("{path} became {:?}", step.after.get(path)));
        }
        ignored
    }
}
