//! Where each other config in the conf dir stands beside ours.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use strum::Display;

use super::pods;
use crate::cni::config::NetworkConfig;
use crate::cni::multus::{Lead, Multus};
use crate::cni::{FLANNEL, REFERENCE_PLUGINS, chain};
use crate::model::claim::Claim;
use crate::model::generation::Generation;
use crate::model::generation::Rules;
use crate::model::names::{base_name, is_config_name};
use crate::snapshot::Snapshot;
use crate::snapshot::config_file::{ConfigFile, Reading};
use crate::snapshot::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Ours,
    /// To be retired.
    Stale(Staleness),
    /// Ahead of ours, and leading to it: Multus, or a mesh's extended copy.
    Front,
    /// Ahead of ours, and not ours to retire.
    Shadowing(Shadow),
    Behind,
    /// Left to its writer, and judged once that has finished.
    Unfinished,
}

/// Why a config is retired.
#[derive(Clone, Copy, Debug, Display, PartialEq)]
pub enum Staleness {
    #[strum(to_string = "we wrote it under an earlier name")]
    OursBefore,
    #[strum(to_string = "it is another flannel config for our network")]
    Twin,
    #[strum(to_string = "it is broken, and sorts ahead of ours")]
    Broken,
    #[strum(to_string = "it is an old-style config, and sorts ahead of ours")]
    OldStyle,
    #[strum(to_string = "its plugin is not installed, and it sorts ahead of ours")]
    Orphan,
    #[strum(to_string = "--exclusive is on")]
    Exclusive,
}

/// What kind of config is in the way of ours. Its text says what to do about it.
#[derive(Clone, Copy, Debug, Display, PartialEq)]
pub enum Shadow {
    #[strum(to_string = "remove it, or pass --exclusive")]
    Rival,
    #[strum(
        to_string = "it is invalid, so pods get no network at all; remove it, or pass --exclusive"
    )]
    Broken,
    #[strum(to_string = "it does not lead to our config as it is now, so restart Multus")]
    OutdatedMultus,
    #[strum(
        to_string = "it does not lead to our config as it is now, so restart Multus, and then remove this file if it is still there: from CNI 1.0.0 on, Multus writes a .conflist beside it"
    )]
    MultusUnderOldName,
    #[strum(to_string = "Multus has written a newer config beside it, so remove it")]
    MultusLeftOver,
    #[strum(
        to_string = "containers outside Kubernetes are on its network, so it stays; give it a name that sorts later"
    )]
    InOthersUse,
    #[strum(
        to_string = "it is a mesh's copy of an earlier config of ours, so restart the mesh's installer"
    )]
    OutdatedMesh,
    #[strum(to_string = "it could not be read, so it is left alone")]
    Unread,
}

/// Our conflist, and the rules for the other configs.
pub struct Judge<'a> {
    pub snapshot: &'a Snapshot,
    pub name: &'a str,
    pub config: &'a NetworkConfig,
    pub rules: &'a Rules,
    /// In doubt a plugin counts as installed, which never retires anything.
    pub is_installed: &'a dyn Fn(&str) -> bool,
    /// Whether we wrote this file, under a name that we no longer declare.
    pub was_ours: &'a dyn Fn(&ConfigFile) -> bool,
}

impl Judge<'_> {
    /// The standing of each of `files`, which are in load order.
    pub fn standings(&self, files: &[Rc<ConfigFile>]) -> Vec<Standing> {
        let multuses: Vec<Multus<'_>> = files
            .iter()
            .filter_map(|file| self.live_multus(file.valid()?))
            .collect();
        let is_named = |file: &ConfigFile| {
            let network = file
                .valid()
                .map(|config| config.name())
                .filter(|name| *name != self.config.name());
            multuses.iter().any(|multus| {
                multus.opens(&file.name()) || network.is_some_and(|name| multus.joins(name))
            })
        };

        let mut may_hide_multus = false;
        let mut standings = Vec::new();
        for file in files {
            let is_spared =
                may_hide_multus || self.rules.keep_config.matches(&file.name()) || is_named(file);
            standings.push(match self.standing(file) {
                Standing::Shadowing(Shadow::OutdatedMultus) => {
                    Standing::Shadowing(self.cure_for_multus(file, &multuses))
                }
                Standing::Stale(_) if is_spared => {
                    self.staying(file, Standing::Shadowing(Shadow::Rival))
                }
                Standing::Stale(reason)
                    if reason != Staleness::OursBefore && self.is_default_network(file) =>
                {
                    self.staying(file, Standing::Shadowing(Shadow::Rival))
                }
                Standing::Stale(reason)
                    if reason != Staleness::OursBefore && self.serves_others(file) =>
                {
                    self.staying(file, Standing::Shadowing(Shadow::InOthersUse))
                }
                Standing::Stale(_) if file.has_writer => Standing::Unfinished,
                standing => standing,
            });

            // Until we can read it, we do not know which of the later files it names.
            may_hide_multus |= file.is_unread() && self.is_ahead(file);
        }

        // A link that stays must not be left dangling.
        let staying = files.iter().zip(&standings).filter(|(_, standing)| {
            matches!(
                standing,
                Standing::Front | Standing::Shadowing(_) | Standing::Behind
            )
        });
        let links = staying.filter(|(file, _)| file.is_link);
        let linked: Vec<PathBuf> = links
            .flat_map(|(file, _)| self.snapshot.way(&file.path))
            .collect();
        for (file, standing) in files.iter().zip(&mut standings) {
            if matches!(standing, Standing::Stale(_))
                && linked.contains(&self.snapshot.real_entry(&file.path))
            {
                *standing = self.staying(file, Standing::Shadowing(Shadow::Rival));
            }
        }
        standings
    }

    /// The name of its network, unless ours takes that network over.
    fn other_network<'f>(&self, file: &'f ConfigFile) -> Option<&'f str> {
        let name = file.valid()?.name();
        (name != self.config.name()).then_some(name)
    }

    /// Whether CRI-O's settings name it, even if that runtime is not running now.
    fn is_default_network(&self, file: &ConfigFile) -> bool {
        self.other_network(file).is_some_and(|name| {
            let is_named = |runtime: &Runtime| runtime.default_network.as_deref() == Some(name);
            let found = self.snapshot.facts.runtimes.get(&());
            found.map_or(true, |found| found.readings().any(is_named))
        })
    }

    fn serves_others(&self, file: &ConfigFile) -> bool {
        self.other_network(file)
            .is_some_and(|name| pods::may_serve_others(self.snapshot, name))
    }

    /// Thin Multus names its file by the version of the config that it copies, and does not remove
    /// the one under the other name. Its `.conf` sorts first.
    fn cure_for_multus(&self, file: &ConfigFile, multuses: &[Multus<'_>]) -> Shadow {
        let is_copy = |multus: Multus<'_>| matches!(multus.lead(), Lead::Copy(_));
        let is_thin = file
            .valid()
            .and_then(|config| Multus::of(config))
            .is_some_and(is_copy);
        let is_current = |multus: &Multus<'_>| self.leads_to_ours(multus);
        if multuses.iter().any(is_current) {
            Shadow::MultusLeftOver
        } else if is_thin
            && !file.is_list()
            && self.config.ignoring_version_list().is_at_least([1, 0, 0])
        {
            Shadow::MultusUnderOldName
        } else {
            Shadow::OutdatedMultus
        }
    }

    fn is_ahead(&self, file: &ConfigFile) -> bool {
        file.path.file_name() < Some(self.name.as_ref())
    }

    fn staying(&self, file: &ConfigFile, if_ahead: Standing) -> Standing {
        if self.is_ahead(file) {
            if_ahead
        } else {
            Standing::Behind
        }
    }

    /// With its binary gone, a Multus config is like any other.
    fn live_multus<'c>(&self, config: &'c NetworkConfig) -> Option<Multus<'c>> {
        Multus::of(config).filter(|multus| (self.is_installed)(multus.plugin()))
    }

    fn standing(&self, file: &ConfigFile) -> Standing {
        if file.name() == self.name {
            return Standing::Ours;
        }
        let other = match &file.reading {
            Reading::BeingWritten | Reading::Absent => return Standing::Unfinished,
            Reading::Unreadable(_) | Reading::Skipped => {
                return self.staying(file, Standing::Shadowing(Shadow::Unread));
            }
            _ if (self.was_ours)(file) => {
                return Standing::Stale(Staleness::OursBefore);
            }
            Reading::Invalid(_) => None,
            Reading::Valid(other) => Some(&**other),
        };

        if let Some(in_front) = other.and_then(|other| self.as_front(other)) {
            return self.staying(file, in_front);
        }
        match self.staleness(file, other) {
            Some(reason) => Standing::Stale(reason),
            None if other.is_none() => self.staying(file, Standing::Shadowing(Shadow::Broken)),
            None => self.staying(file, Standing::Shadowing(Shadow::Rival)),
        }
    }

    /// The standing of a config that is meant to lead to ours. Its own installer keeps it up to
    /// date.
    fn as_front(&self, other: &NetworkConfig) -> Option<Standing> {
        if let Some(multus) = self.live_multus(other) {
            return Some(if self.leads_to_ours(&multus) {
                Standing::Front
            } else {
                Standing::Shadowing(Shadow::OutdatedMultus)
            });
        }
        let (own, chained) = chain::split(other, Some(self.config), &self.rules.keep_chained);
        if chained.is_empty() {
            return None;
        }
        if own.plugins == self.config.plugins {
            return Some(Standing::Front);
        }
        (other.name() == self.config.name()).then_some(Standing::Shadowing(Shadow::OutdatedMesh))
    }

    fn leads_to_ours(&self, multus: &Multus<'_>) -> bool {
        let is_directory = |path: &Path| !is_config_name(&base_name(path));
        match multus.lead() {
            Lead::Copy(copy) => {
                let (own, _) = chain::split(&copy, Some(self.config), &self.rules.keep_chained);
                own == *self.config
            }
            Lead::Path(path) => base_name(path) == self.name || is_directory(path),
            Lead::Name(name) => name == self.config.name(),
            Lead::Unknown => true,
        }
    }

    fn staleness(&self, file: &ConfigFile, other: Option<&NetworkConfig>) -> Option<Staleness> {
        if other
            .is_some_and(|other| other.flannel().is_some() && other.name() == self.config.name())
        {
            return Some(Staleness::Twin);
        }
        if self.is_ahead(file) && !file.is_list() {
            match other.and_then(|other| other.types().next()) {
                None => return Some(Staleness::Broken),
                Some(name) if name == FLANNEL || REFERENCE_PLUGINS.contains(&name) => {
                    return Some(Staleness::OldStyle);
                }
                Some(name) if !(self.is_installed)(name) => {
                    return Some(Staleness::Orphan);
                }
                Some(_) => {}
            }
        }
        self.rules.exclusive.then_some(Staleness::Exclusive)
    }
}

/// The conf dir in load order. Empty if the generation has no conflist.
pub type Standings = Vec<(Rc<ConfigFile>, Standing)>;

pub fn standings(
    snapshot: &Snapshot,
    target: &Generation,
    files: &[Rc<ConfigFile>],
    is_installed: &dyn Fn(&str) -> bool,
) -> Standings {
    let Some((path, conflist)) = target.conflist() else {
        return Vec::new();
    };
    // Once it has been given up, a file is ours only while it is untouched or still our network.
    let was_ours = |file: &ConfigFile| match snapshot.books.claims.of(&file.path) {
        Claim::Guarded(..) => true,
        claim @ Claim::Unguarded(..) => {
            snapshot
                .entry(&file.path)
                .is_ok_and(|found| claim.holds_ours(found.as_ref()))
                || file
                    .valid()
                    .is_some_and(|other| other.name() == conflist.network.name())
        }
        _ => false,
    };
    let judge = Judge {
        name: &base_name(path),
        config: &conflist.network,
        rules: &target.rules,
        is_installed,
        snapshot,
        was_ours: &was_ours,
    };

    let mut standings = Vec::new();
    for (file, standing) in files.iter().zip(judge.standings(files)) {
        let standing = match standing {
            _ if target.files.contains_key(&file.path) => Standing::Ours,
            Standing::Stale(_) | Standing::Shadowing(_) if target.waits_for.is_some() => {
                Standing::Behind
            }
            standing => standing,
        };
        standings.push((file.clone(), standing));
    }
    standings
}
