//! Checks that each further network is published, kept, left waiting or dropped as it should be.

use serde_json::Value;

use super::checks::{self, Step};
use super::disk::is_config;
use super::operation::*;
use super::world::World;

impl World {
    /// After a run that nothing disturbed. `awaited` is the network that was waiting before it.
    pub fn check_networks(
        &mut self,
        command: &Command,
        awaited: Option<&'static str>,
        earlier_status: &Value,
        step: &Step,
    ) {
        self.check_dropped_networks(earlier_status, step);

        let Command::Install(flags) = command else {
            return;
        };
        for path in published_networks(earlier_status) {
            if self
                .declaration
                .network(path.rsplit('/').next().unwrap())
                .is_some()
            {
                let state = checks::state_of(&self.status, path);
                let evidence = (state != Some("ok")).then(|| format!("{path} is {state:?}"));
                self.check("a network stays until it is unset", evidence);
            }
        }
        self.check_declared_networks(flags, earlier_status, step);

        let is_still_awaited = |name: &&str| {
            let input = self.declaration.network(name).unwrap_or_default();
            input.contains("/templates/") && !self.declaration.has("var")
        };
        if let Some(name) = awaited.filter(is_still_awaited) {
            self.check_awaited_network(name, step);
        }
    }

    fn check_declared_networks(&mut self, flags: &[Flag], earlier_status: &Value, step: &Step) {
        // What waits, named now or earlier, may hold up the other configs. The run must say so.
        let is_put_off = !self.has_subnet_file()
            && step
                .ran
                .each("warnings", "kind")
                .contains(&"config-waiting");
        let has_mtu = self.has_subnet_file() || self.declaration.has("var");

        for flag in flags {
            let Some(name) = flag.network() else { continue };
            let path = Place::Conf(name).path();
            if !is_put_off {
                let found = step.after.get(&path);
                let is_there =
                    found.is_some_and(|file| file.text.contains(name) && !file.text.contains("${"));
                self.check(
                    "a further network is published",
                    (!is_there).then(|| format!("{found:?}")),
                );
            }

            let lacks_value = *flag == Flag::NetworkTemplate(name) && !has_mtu;
            if lacks_value && !checks::guarded(earlier_status).contains(&path) {
                self.awaited = Some(name);
                self.check_awaited_status();
            }
        }
    }

    /// After an install that left its declaration alone, while the one with this file name was waiting.
    fn check_awaited_network(&mut self, name: &'static str, step: &Step) {
        let found = step.after.get(&Place::Conf(name).path());
        if self.has_subnet_file() {
            let is_there =
                found.is_some_and(|file| file.text.contains(name) && file.text.contains("mtu"));
            self.check(
                "a waiting network is published once it has its values",
                (!is_there).then(|| format!("{found:?}")),
            );
            return;
        }

        self.awaited = Some(name);
        self.check_awaited_status();
    }

    pub fn check_awaited_status(&mut self) {
        let Some(name) = self.awaited else { return };
        let expected = if self.has_subnet_file() {
            "missing"
        } else {
            "waiting"
        };
        let state = checks::state_of(&self.status, &Place::Conf(name).path());
        let evidence = (state != Some(expected)).then(|| format!("{name} is {state:?}"));
        self.check("a waiting network is kept", evidence);
    }

    /// What comes back in place of a network must neither shadow our conflist nor share a name, and
    /// so its leases, with a config of ours.
    fn check_dropped_networks(&mut self, earlier_status: &Value, step: &Step) {
        let guarded = checks::guarded(&self.status);
        let name_at = |path: &str| step.after.network(path).map(|network| network.name);
        for path in published_networks(earlier_status) {
            if step.actions().get(path) != Some(&"restore") || guarded.contains(path) {
                continue;
            }
            let shadows = checks::published(&self.status).is_some_and(|ours| path < ours);
            let is_namesake = name_at(path).is_some()
                && guarded.iter().any(|ours| name_at(ours) == name_at(path));
            self.check(
                "a dropped network brings back nothing harmful",
                (shadows || is_namesake).then(|| format!("{path}: {:?}", step.after.get(path))),
            );
        }
    }
}

/// The paths of the further networks that are as recorded.
pub fn published_networks(status: &Value) -> Vec<&str> {
    let mut paths = Vec::new();
    for (path, state) in checks::rows(status) {
        if state == "ok" && is_config(path) && !checks::is_conflist(path) {
            paths.push(path);
        }
    }
    paths
}
