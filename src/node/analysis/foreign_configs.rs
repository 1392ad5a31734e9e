//! Where each other config in the conf dir stands beside ours.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use strum::Display;

use super::pods;
use crate::cni::{self, FLANNEL, Multus, MultusTarget, NetworkConfig, REFERENCE_PLUGINS};
use crate::node::snapshot::{ConfigContent, ConfigFile, Runtime, Snapshot};
use crate::state::{Claim, Generation, Rules};
use crate::sys::{base_name, is_config_name};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConfigClass {
    Ours,
    /// To be retired.
    Stale(StaleReason),
    /// Ahead of ours, and leading to it: Multus, or a mesh's extended copy.
    Front,
    /// Ahead of ours, and not ours to retire.
    Shadowing(ShadowKind),
    Behind,
    /// Left to its writer, and judged once that has finished.
    Unfinished,
}

/// Why a config is retired.
#[derive(Clone, Copy, Debug, Display, PartialEq)]
pub enum StaleReason {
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
pub enum ShadowKind {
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
pub struct Classifier<'a> {
    pub snapshot: &'a Snapshot,
    pub name: &'a str,
    pub config: &'a NetworkConfig,
    pub rules: &'a Rules,
    /// In doubt a plugin counts as installed, which never retires anything.
    pub is_installed: &'a dyn Fn(&str) -> bool,
    /// Whether we wrote this file, under a name that we no longer declare.
    pub was_ours: &'a dyn Fn(&ConfigFile) -> bool,
}

impl Classifier<'_> {
    /// The standing of each of `files`, which are in load order.
    pub fn classify(&self, files: &[Rc<ConfigFile>]) -> Vec<ConfigClass> {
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
                ConfigClass::Shadowing(ShadowKind::OutdatedMultus) => {
                    ConfigClass::Shadowing(self.cure_for_multus(file, &multuses))
                }
                ConfigClass::Stale(_) if is_spared => {
                    self.staying(file, ConfigClass::Shadowing(ShadowKind::Rival))
                }
                ConfigClass::Stale(reason)
                    if reason != StaleReason::OursBefore && self.is_default_network(file) =>
                {
                    self.staying(file, ConfigClass::Shadowing(ShadowKind::Rival))
                }
                ConfigClass::Stale(reason)
                    if reason != StaleReason::OursBefore && self.serves_others(file) =>
                {
                    self.staying(file, ConfigClass::Shadowing(ShadowKind::InOthersUse))
                }
                ConfigClass::Stale(_) if file.has_writer => ConfigClass::Unfinished,
                standing => standing,
            });

            // Until we can read it, we do not know which of the later files it names.
            may_hide_multus |= file.is_unread() && self.is_ahead(file);
        }

        // A link that stays must not be left dangling.
        let staying = files.iter().zip(&standings).filter(|(_, standing)| {
            matches!(
                standing,
                ConfigClass::Front | ConfigClass::Shadowing(_) | ConfigClass::Behind
            )
        });
        let links = staying.filter(|(file, _)| file.is_link);
        let linked: Vec<PathBuf> = links
            .flat_map(|(file, _)| self.snapshot.way(&file.path))
            .collect();
        for (file, standing) in files.iter().zip(&mut standings) {
            if matches!(standing, ConfigClass::Stale(_))
                && linked.contains(&self.snapshot.real_entry(&file.path))
            {
                *standing = self.staying(file, ConfigClass::Shadowing(ShadowKind::Rival));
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
            let found = self.snapshot.reads.runtimes.get(&());
            found.map_or(true, |found| found.readings().any(is_named))
        })
    }

    fn serves_others(&self, file: &ConfigFile) -> bool {
        self.other_network(file)
            .is_some_and(|name| pods::may_serve_other_containers(self.snapshot, name))
    }

    /// Thin Multus names its file by the version of the config that it copies, and does not remove
    /// the one under the other name. Its `.conf` sorts first.
    fn cure_for_multus(&self, file: &ConfigFile, multuses: &[Multus<'_>]) -> ShadowKind {
        let is_copy = |multus: Multus<'_>| matches!(multus.target(), MultusTarget::Copy(_));
        let is_thin = file
            .valid()
            .and_then(|config| Multus::of(config))
            .is_some_and(is_copy);
        let is_current = |multus: &Multus<'_>| self.leads_to_ours(multus);
        if multuses.iter().any(is_current) {
            ShadowKind::MultusLeftOver
        } else if is_thin
            && !file.is_list()
            && self.config.ignoring_version_list().is_at_least([1, 0, 0])
        {
            ShadowKind::MultusUnderOldName
        } else {
            ShadowKind::OutdatedMultus
        }
    }

    fn is_ahead(&self, file: &ConfigFile) -> bool {
        file.path.file_name() < Some(self.name.as_ref())
    }

    fn staying(&self, file: &ConfigFile, if_ahead: ConfigClass) -> ConfigClass {
        if self.is_ahead(file) {
            if_ahead
        } else {
            ConfigClass::Behind
        }
    }

    /// With its binary gone, a Multus config is like any other.
    fn live_multus<'c>(&self, config: &'c NetworkConfig) -> Option<Multus<'c>> {
        Multus::of(config).filter(|multus| (self.is_installed)(multus.plugin()))
    }

    fn standing(&self, file: &ConfigFile) -> ConfigClass {
        if file.name() == self.name {
            return ConfigClass::Ours;
        }
        let other = match &file.reading {
            ConfigContent::BeingWritten | ConfigContent::Absent => return ConfigClass::Unfinished,
            ConfigContent::Unreadable(_) | ConfigContent::Skipped => {
                return self.staying(file, ConfigClass::Shadowing(ShadowKind::Unread));
            }
            _ if (self.was_ours)(file) => {
                return ConfigClass::Stale(StaleReason::OursBefore);
            }
            ConfigContent::Invalid(_) => None,
            ConfigContent::Valid(other) => Some(&**other),
        };

        if let Some(in_front) = other.and_then(|other| self.as_front(other)) {
            return self.staying(file, in_front);
        }
        match self.staleness(file, other) {
            Some(reason) => ConfigClass::Stale(reason),
            None if other.is_none() => {
                self.staying(file, ConfigClass::Shadowing(ShadowKind::Broken))
            }
            None => self.staying(file, ConfigClass::Shadowing(ShadowKind::Rival)),
        }
    }

    /// The standing of a config that is meant to lead to ours. Its own installer keeps it up to
    /// date.
    fn as_front(&self, other: &NetworkConfig) -> Option<ConfigClass> {
        if let Some(multus) = self.live_multus(other) {
            return Some(if self.leads_to_ours(&multus) {
                ConfigClass::Front
            } else {
                ConfigClass::Shadowing(ShadowKind::OutdatedMultus)
            });
        }
        let (own, chained) =
            cni::split_mesh_entries(other, Some(self.config), &self.rules.keep_chained);
        if chained.is_empty() {
            return None;
        }
        if own.plugins == self.config.plugins {
            return Some(ConfigClass::Front);
        }
        (other.name() == self.config.name())
            .then_some(ConfigClass::Shadowing(ShadowKind::OutdatedMesh))
    }

    fn leads_to_ours(&self, multus: &Multus<'_>) -> bool {
        let is_directory = |path: &Path| !is_config_name(&base_name(path));
        match multus.target() {
            MultusTarget::Copy(copy) => {
                let (own, _) =
                    cni::split_mesh_entries(&copy, Some(self.config), &self.rules.keep_chained);
                own == *self.config
            }
            MultusTarget::Path(path) => base_name(path) == self.name || is_directory(path),
            MultusTarget::Name(name) => name == self.config.name(),
            MultusTarget::Unknown => true,
        }
    }

    fn staleness(&self, file: &ConfigFile, other: Option<&NetworkConfig>) -> Option<StaleReason> {
        if other
            .is_some_and(|other| other.flannel().is_some() && other.name() == self.config.name())
        {
            return Some(StaleReason::Twin);
        }
        if self.is_ahead(file) && !file.is_list() {
            match other.and_then(|other| other.types().next()) {
                None => return Some(StaleReason::Broken),
                Some(name) if name == FLANNEL || REFERENCE_PLUGINS.contains(&name) => {
                    return Some(StaleReason::OldStyle);
                }
                Some(name) if !(self.is_installed)(name) => {
                    return Some(StaleReason::Orphan);
                }
                Some(_) => {}
            }
        }
        self.rules.exclusive.then_some(StaleReason::Exclusive)
    }
}

/// The conf dir in load order. Empty if the generation has no conflist.
pub type ClassifiedConfigs = Vec<(Rc<ConfigFile>, ConfigClass)>;

pub fn classify_configs(
    snapshot: &Snapshot,
    target: &Generation,
    files: &[Rc<ConfigFile>],
    is_installed: &dyn Fn(&str) -> bool,
) -> ClassifiedConfigs {
    let Some((path, conflist)) = target.conflist() else {
        return Vec::new();
    };
    // Once it has been given up, a file is ours only while it is untouched or still our network.
    let was_ours = |file: &ConfigFile| match snapshot.stored.claims.of(&file.path) {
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
    let judge = Classifier {
        name: &base_name(path),
        config: &conflist.network,
        rules: &target.rules,
        is_installed,
        snapshot,
        was_ours: &was_ours,
    };

    let mut standings = Vec::new();
    for (file, standing) in files.iter().zip(judge.classify(files)) {
        let standing = match standing {
            _ if target.files.contains_key(&file.path) => ConfigClass::Ours,
            ConfigClass::Stale(_) | ConfigClass::Shadowing(_) if target.waits_for.is_some() => {
                ConfigClass::Behind
            }
            standing => standing,
        };
        standings.push((file.clone(), standing));
    }
    standings
}
