//! Works out which settings a node must remember, by the rules in `docs/settings.md` and with none
//! of the product's code.

use std::collections::BTreeSet;

use serde_json::Value;

use super::operation::{Command, Flag};
use crate::support::*;

/// The lists to which a flag adds.
const GROWING: &[&str] = &[
    "network",
    "plugin",
    "var",
    "skip",
    "if-missing",
    "remove",
    "keep-config",
];
/// The settings that `--reuse-settings=false` leaves alone.
const LASTING: &[&str] = &[
    "plugins-version",
    "flannel-version",
    "conflist",
    "no-conflist",
];

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Setter {
    /// The first install, by what it found on the node.
    Node,
    /// The settings file at this path.
    File(String),
    Variable,
    Flag,
}

/// One value of a setting, or one item of a list.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
struct Item {
    name: String,
    value: String,
    setter: Setter,
}

impl Item {
    /// Splits a list at its commas. A variable's value is left out, because `status` hides it.
    fn list(name: &str, values: &str, setter: &Setter) -> Vec<Self> {
        let item = |value: &str| Self {
            name: name.into(),
            value: match value.split_once('=') {
                Some((variable, _)) if name == "var" => variable.into(),
                _ => value.trim().into(),
            },
            setter: setter.clone(),
        };
        values.split(',').map(item).collect()
    }

    /// Two items of a list with the same key replace each other.
    fn key(&self) -> &str {
        match self.name.as_str() {
            "network" => self.value.rsplit('/').next().unwrap(),
            _ => self.value.split('=').next().unwrap(),
        }
    }
}

/// The settings that a node remembers, and who set each.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Declaration(BTreeSet<Item>);

impl Declaration {
    pub fn shown_by(status: &Value) -> Self {
        let mut items = BTreeSet::new();
        for row in status["settings"].as_array().into_iter().flatten() {
            let [name, value, origin] =
                ["name", "value", "origin"].map(|field| row[field].as_str().unwrap());
            let setter = if origin.starts_with("--") {
                Setter::Flag
            } else if origin.starts_with("CNI_INSTALLER_") {
                Setter::Variable
            } else if origin.contains("found on the node") {
                Setter::Node
            } else {
                Setter::File(origin.trim_end_matches(" (not on the node)").into())
            };
            items.extend(Item::list(name, value, &setter));
        }
        Self(items)
    }

    /// The settings that somebody has named. `install/first_install.rs` tests those that a first
    /// install chooses by itself.
    pub fn named(&self) -> Self {
        let items = self.0.iter().filter(|item| item.setter != Setter::Node);
        Self(items.cloned().collect())
    }

    pub fn values(&self, name: &str) -> Vec<&str> {
        let items = self.0.iter().filter(|item| item.name == name);
        items.map(|item| item.value.as_str()).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).iter().any(|value| *value != "false")
    }

    /// Whether one of this setting's globs matches the file name.
    pub fn matches(&self, name: &str, file: &str) -> bool {
        self.values(name).iter().any(|glob| is_match(glob, file))
    }

    /// The input file of the further network with this file name.
    pub fn network(&self, name: &str) -> Option<&str> {
        let mut inputs = self.values("network").into_iter();
        inputs.find(|input| input.ends_with(name))
    }

    /// The names of the settings that have other values in `other`, whoever set them.
    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let names = self.0.union(&other.0).map(|item| item.name.as_str());
        names
            .filter(|name| self.values(name) != other.values(name))
            .collect()
    }

    /// Describes how this differs from what was expected.
    pub fn contrast(&self, expected: &Self) -> String {
        format!(
            "unexpected: {:?}\nlacking: {:?}",
            Vec::from_iter(self.0.difference(&expected.0)),
            Vec::from_iter(expected.0.difference(&self.0))
        )
    }

    /// Whether the node already has this list of a file or a variable, from that same setter.
    fn has_list(&self, list: &[&Item]) -> bool {
        let Some(first) = list.first() else {
            return false;
        };
        let remembered = self.0.iter().filter(|old| old.name == first.name);
        let all = BTreeSet::from_iter(remembered.clone().map(Item::key));
        let own = BTreeSet::from_iter(
            remembered
                .filter(|old| old.setter == first.setter)
                .map(Item::key),
        );
        let given = BTreeSet::from_iter(list.iter().map(|item| item.key()));
        !own.is_empty() && own.is_subset(&given) && given.is_subset(&all)
    }

    /// What the node must remember after an `install` that succeeds.
    pub fn after_install(&self, command: &Command, node: &Node) -> Self {
        let flags = command.flags();
        let named = named_items(command, node);
        let is_named = |name: &str| named.iter().any(|item| item.name == name);
        let file = flags.iter().find_map(|flag| flag.settings_file());
        let own_file = file.map(|name| Setter::File(node.outside(name)));
        let is_file_empty = flags.iter().any(|flag| matches!(flag, Flag::EmptyFile(_)));

        let is_replaced = |old: &Item| {
            let new = Vec::from_iter(named.iter().filter(|item| item.name == old.name));
            let grows = GROWING.contains(&old.name.as_str())
                && (new.iter().any(|item| item.setter == Setter::Flag) || self.has_list(&new));
            new.iter().any(|item| {
                let is_restated = item.setter == old.setter && old.setter == Setter::Variable;
                !grows || item.value.is_empty() || item.key() == old.key() || is_restated
            })
        };
        let is_superseded = |old: &Item| match old.name.as_str() {
            "conflist" => is_named("no-conflist"),
            "no-conflist" => is_named("conflist"),
            "plugin" => named.iter().any(|item| {
                ["skip", "remove"].contains(&item.name.as_str()) && is_match(&item.value, old.key())
            }),
            _ => false,
        };
        let is_left_out = |old: &Item| {
            if Some(&old.setter) == own_file.as_ref() {
                !is_file_empty
            } else if ["conflist-name", "conflist-mode"].contains(&old.name.as_str())
                && !is_named("conflist")
            {
                false
            } else {
                flags.contains(&Flag::WholeTruth) && !LASTING.contains(&old.name.as_str())
            }
        };

        let mut items = self.0.clone();
        items.retain(|old| !is_replaced(old) && !is_superseded(old) && !is_left_out(old));
        items.extend(named.into_iter().filter(|item| !item.value.is_empty()));
        Self(items)
    }
}

/// The globs of the model have a star at their end, if anywhere.
fn is_match(glob: &str, name: &str) -> bool {
    glob.strip_suffix('*')
        .map_or(name == glob, |start| name.starts_with(start))
}

/// What a run names, once flags have won over variables, and variables over the file. An item with
/// no value clears its list.
fn named_items(command: &Command, node: &Node) -> Vec<Item> {
    let mut items = Item::list("mirror", &node.outside("mirror"), &Setter::Variable);
    for flag in command.flags() {
        let file = Setter::File(node.outside(flag.settings_file().unwrap_or_default()));
        match flag {
            Flag::Variable(name, value) => items.extend(Item::list(name, value, &Setter::Variable)),
            Flag::Source(_) => items.extend(Item::list("source", "more", &file)),
            Flag::File(_, keys) => {
                for (name, value) in *keys {
                    items.extend(Item::list(name, value, &file));
                }
            }
            _ => {}
        }
    }
    for argument in command.args(node).split(" --").skip(1) {
        let argument = argument.trim();
        let (name, value) = argument
            .split_once([' ', '='])
            .unwrap_or((argument, "true"));
        if !["config", "prune", "force", "reuse-settings"].contains(&name) {
            items.extend(Item::list(name, value, &Setter::Flag));
        }
    }

    let is_overruled = |item: &Item| {
        let mut stronger = items
            .iter()
            .filter(|other| other.name == item.name && other.setter > item.setter);
        stronger.any(|other| {
            let adds = other.setter == Setter::Flag && GROWING.contains(&item.name.as_str());
            !adds || other.value.is_empty() || other.key() == item.key()
        })
    };
    let in_force = items.iter().filter(|item| !is_overruled(item));
    in_force.cloned().collect()
}
