//! Where each other config in the conf dir stands beside ours.

use crate::cni::config::NetworkConfig;
use crate::cni::{FLANNEL, REFERENCE_PLUGINS, chain};
use crate::observe::directory::ConfigFile;
use crate::state::record::Rules;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Ours,
    /// To be retired, for this reason.
    Stale(&'static str),
    /// Ahead of ours, and leading to it: Multus, or a mesh's extended copy.
    Front,
    /// Ahead of ours, and not ours to retire.
    Shadowing,
    Behind,
}

/// Our config, and the rules for the others.
pub struct Judge<'a> {
    pub name: &'a str,
    pub config: &'a NetworkConfig,
    pub rules: &'a Rules,
    pub is_installed: &'a dyn Fn(&str) -> bool,
}

impl Judge<'_> {
    /// `was_ours` says that we wrote this file under an earlier name.
    pub fn standing(&self, file: &ConfigFile, was_ours: bool) -> Standing {
        if file.name == self.name {
            return Standing::Ours;
        }
        let is_ahead = file.name.as_str() < self.name;
        let stays = |standing| if is_ahead { standing } else { Standing::Behind };
        let is_kept = self.rules.keep_config.matches(&file.name);
        if was_ours && !is_kept {
            return Standing::Stale("we wrote it under an earlier name");
        }
        if let Ok(other) = &file.config {
            let (own, chained) = chain::split(other, Some(self.config), &self.rules.keep_chained);
            if other.is_multus() || (!chained.is_empty() && own.plugins == self.config.plugins) {
                return stays(Standing::Front);
            }
            // A mesh's copy of an earlier config of ours. The mesh brings it up to date.
            if !chained.is_empty() && other.name() == self.config.name() {
                return stays(Standing::Shadowing);
            }
        }
        match self.staleness(file, is_ahead).filter(|_| !is_kept) {
            Some(reason) => Standing::Stale(reason),
            None => stays(Standing::Shadowing),
        }
    }

    fn staleness(&self, file: &ConfigFile, is_ahead: bool) -> Option<&'static str> {
        let first_type = file.config.as_ref().ok().and_then(|config| config.types().next());
        let wins_as_single = is_ahead && !file.is_list();
        match (&file.config, first_type) {
            (Ok(other), _) if other.flannel().is_some() && other.name() == self.config.name() => {
                Some("it is another flannel config for our network")
            }
            (Err(_), _) if wins_as_single && !file.is_forbidden => Some("it is broken, and sorts ahead of ours"),
            (_, Some(name)) if wins_as_single && (name == FLANNEL || REFERENCE_PLUGINS.contains(&name)) => {
                Some("it is an old-style config, and sorts ahead of ours")
            }
            (_, Some(name)) if wins_as_single && !(self.is_installed)(name) => {
                Some("its plugin is not installed, and it sorts ahead of ours")
            }
            _ => self.rules.exclusive.then_some("--exclusive is on"),
        }
    }
}
