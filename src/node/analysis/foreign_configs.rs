//! Classifies each config in our conf dir by its relation to our conflist: whether it is to be
//! retired, is in the way, or is harmless.
//!
//! A config is "ahead" if its file name sorts before our conflist's, so that a runtime comes to it
//! first.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use strum::Display;

use super::pods;
use crate::cni::{self, FLANNEL, Multus, MultusTarget, NetworkConfig, REFERENCE_PLUGINS};
use crate::node::snapshot::{ConfigContent, ConfigFile, Runtime, Snapshot};
use crate::state::{Claim, Generation, Rules};
use crate::sys::{base_name, is_config_name};

/// The relation of one config in our conf dir to our conflist.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConfigClass {
    Ours,
    /// It is to be retired.
    Stale(StaleReason),
    /// It is ahead of ours and leads to ours: Multus, or a service mesh's extended copy.
    Front,
    /// It is ahead of ours, and we may not retire it.
    Shadowing(ShadowKind),
    /// It stays, and is not in the way of ours.
    Behind,
    /// It is left to its writer, and judged once the writer has finished.
    Unfinished,
}

/// Why a config is retired.
#[derive(Clone, Copy, Debug, Display, PartialEq)]
pub enum StaleReason {
    #[strum(to_string = "cni-installer wrote it under an earlier name")]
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

/// Our conflist and the rules by which the other configs are classified.
pub struct Classifier<'a> {
    pub snapshot: &'a Snapshot,
    /// The file name of our conflist.
    pub name: &'a str,
    /// The content of our conflist.
    pub config: &'a NetworkConfig,
    pub rules: &'a Rules,
    /// Returns true if a plugin is installed. It must also return true if that cannot be read,
    /// because false would let us retire the configs that use the plugin.
    pub is_installed: &'a dyn Fn(&str) -> bool,
    /// Returns true if we wrote this file, under a name that we no longer declare.
    pub was_ours: &'a dyn Fn(&ConfigFile) -> bool,
}

impl Classifier<'_> {
    /// Returns the class of each of `files`, which must be in load order.
    ///
    /// 1. Each file is first classified by itself.
    ///
    /// 2. A stale file is spared if the rules keep it, or if Multus uses it or may use it. Unless
    ///    we wrote it, it is also spared if it is CRI-O's default network or serves containers
    ///    outside Kubernetes. Otherwise it is left for later if a program is still writing it.
    ///
    /// 3. Last, a stale file is spared if a symlink that stays leads to it.
    pub fn classify(&self, files: &[Rc<ConfigFile>]) -> Vec<ConfigClass> {
        let multuses: Vec<Multus<'_>> = files
            .iter()
            .filter_map(|file| self.live_multus(file.valid()?))
            .collect();
        let is_used_by_multus = |file: &ConfigFile| {
            let network = file
                .valid()
                .map(|config| config.name())
                .filter(|name| *name != self.config.name());
            multuses.iter().any(|multus| {
                multus.refers_to_file(&file.name())
                    || network.is_some_and(|name| multus.refers_to_network(name))
            })
        };

        let mut may_hide_multus = false;
        let mut classes = Vec::new();
        for file in files {
            let is_spared = may_hide_multus
                || self.rules.keep_config.matches(&file.name())
                || is_used_by_multus(file);
            classes.push(match self.classify_alone(file) {
                ConfigClass::Shadowing(ShadowKind::OutdatedMultus) => {
                    ConfigClass::Shadowing(self.outdated_multus_kind(file, &multuses))
                }
                ConfigClass::Stale(_) if is_spared => {
                    self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::Rival))
                }
                ConfigClass::Stale(reason)
                    if reason != StaleReason::OursBefore && self.is_default_network(file) =>
                {
                    self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::Rival))
                }
                ConfigClass::Stale(reason)
                    if reason != StaleReason::OursBefore && self.serves_other_containers(file) =>
                {
                    self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::InOthersUse))
                }
                ConfigClass::Stale(_) if file.has_writer => ConfigClass::Unfinished,
                class => class,
            });

            // An unread file may be Multus's. Until we can read it, we do not know which of the
            // later files it names.
            may_hide_multus |= file.is_unread() && self.is_ahead(file);
        }

        // A link that stays must not be left dangling.
        let kept = files.iter().zip(&classes).filter(|(_, class)| {
            matches!(
                class,
                ConfigClass::Front | ConfigClass::Shadowing(_) | ConfigClass::Behind
            )
        });
        let links = kept.filter(|(file, _)| file.is_link);
        let linked: Vec<PathBuf> = links
            .flat_map(|(file, _)| self.snapshot.symlink_hops(&file.path))
            .collect();
        for (file, class) in files.iter().zip(&mut classes) {
            if matches!(class, ConfigClass::Stale(_))
                && linked.contains(&self.snapshot.real_entry(&file.path))
            {
                *class = self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::Rival));
            }
        }
        classes
    }

    /// Returns the name of a valid file's network, unless our conflist has the same name and so
    /// takes that network over.
    fn other_network<'f>(&self, file: &'f ConfigFile) -> Option<&'f str> {
        let name = file.valid()?.name();
        (name != self.config.name()).then_some(name)
    }

    /// Returns true if CRI-O's `cni_default_network` names the file's network and that is not ours,
    /// even if CRI-O is not running. If the runtimes have not been read, any network but ours
    /// counts as named.
    fn is_default_network(&self, file: &ConfigFile) -> bool {
        self.other_network(file).is_some_and(|name| {
            let is_named = |runtime: &Runtime| runtime.default_network.as_deref() == Some(name);
            let found = self.snapshot.reads.runtimes.get(&());
            found.map_or(true, |found| found.installations.iter().any(is_named))
        })
    }

    /// Returns true if the file's network is not ours, and containers outside Kubernetes may be on
    /// it.
    fn serves_other_containers(&self, file: &ConfigFile) -> bool {
        self.other_network(file)
            .is_some_and(|name| pods::may_serve_other_containers(self.snapshot, name))
    }

    /// Tells apart the reasons why a Multus config does not lead to ours, since each has its own
    /// remedy. `multuses` are all the working Multus configs in the conf dir.
    ///
    /// Thin Multus names its file `.conf` or `.conflist` by the version of the config that it
    /// copies, and does not remove the file under the other name. The `.conf` sorts first.
    fn outdated_multus_kind(&self, file: &ConfigFile, multuses: &[Multus<'_>]) -> ShadowKind {
        let is_copy = |multus: Multus<'_>| matches!(multus.target(), MultusTarget::Copy(_));
        let is_thin = file
            .valid()
            .and_then(|config| Multus::of(config))
            .is_some_and(is_copy);
        let is_current = |multus: &Multus<'_>| self.leads_to_ours(multus);
        let gets_new_name = || {
            is_thin
                && !file.is_list()
                && self
                    .config
                    .ignoring_version_list()
                    .has_cni_version_at_least([1, 0, 0])
        };
        if multuses.iter().any(is_current) {
            ShadowKind::MultusLeftOver
        } else if gets_new_name() {
            ShadowKind::MultusUnderOldName
        } else {
            ShadowKind::OutdatedMultus
        }
    }

    /// Returns true if the file's name sorts before that of our conflist.
    fn is_ahead(&self, file: &ConfigFile) -> bool {
        file.path.file_name() < Some(self.name.as_ref())
    }

    /// Returns the class of a file that is not retired: `if_ahead` if it sorts before our conflist,
    /// and `Behind` otherwise.
    fn class_if_kept(&self, file: &ConfigFile, if_ahead: ConfigClass) -> ConfigClass {
        if self.is_ahead(file) {
            if_ahead
        } else {
            ConfigClass::Behind
        }
    }

    /// Returns `config` as a Multus config, if it is one and Multus is installed. With its binary
    /// gone, a Multus config is like any other.
    fn live_multus<'c>(&self, config: &'c NetworkConfig) -> Option<Multus<'c>> {
        Multus::of(config).filter(|multus| (self.is_installed)(multus.plugin()))
    }

    /// Classifies one file by itself, before `classify` spares the stale files that something
    /// needs.
    fn classify_alone(&self, file: &ConfigFile) -> ConfigClass {
        if file.name() == self.name {
            return ConfigClass::Ours;
        }
        let other = match &file.content {
            ConfigContent::BeingWritten | ConfigContent::Absent => return ConfigClass::Unfinished,
            ConfigContent::Unreadable(_) | ConfigContent::Skipped => {
                return self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::Unread));
            }
            _ if (self.was_ours)(file) => {
                return ConfigClass::Stale(StaleReason::OursBefore);
            }
            ConfigContent::Invalid(_) => None,
            ConfigContent::Valid(other) => Some(&**other),
        };

        if let Some(in_front) = other.and_then(|other| self.classify_front(other)) {
            return self.class_if_kept(file, in_front);
        }
        match self.stale_reason(file, other) {
            Some(reason) => ConfigClass::Stale(reason),
            None if other.is_none() => {
                self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::Broken))
            }
            None => self.class_if_kept(file, ConfigClass::Shadowing(ShadowKind::Rival)),
        }
    }

    /// Classifies a config that is meant to lead to ours: that of Multus, or a service mesh's copy.
    /// Returns `None` for any other. Such a config is never stale, since its own installer keeps it
    /// up to date.
    fn classify_front(&self, other: &NetworkConfig) -> Option<ConfigClass> {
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

    /// Returns true if Multus hands pods on to our conflist, or to an up-to-date copy of it. A
    /// target that is a directory, or is unknown, counts as ours.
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

    /// Returns why `file` should be retired, or `None` if it should stay. `other` is its parsed
    /// config, or `None` if it is invalid.
    fn stale_reason(
        &self,
        file: &ConfigFile,
        other: Option<&NetworkConfig>,
    ) -> Option<StaleReason> {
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

/// The configs of our conf dir in load order, each with its class. It is empty if the generation
/// has no conflist.
pub type ClassifiedConfigs = Vec<(Rc<ConfigFile>, ConfigClass)>;

/// Classifies `files`, which are in load order, against the conflist of `target`. While our configs
/// still wait for their first publication, no file counts as stale or shadowing.
pub fn classify_configs(
    snapshot: &Snapshot,
    target: &Generation,
    files: &[Rc<ConfigFile>],
    is_installed: &dyn Fn(&str) -> bool,
) -> ClassifiedConfigs {
    let Some((path, conflist)) = target.conflist() else {
        return Vec::new();
    };
    // A file that we have stopped guarding is ours only while it is untouched, or still describes
    // our network.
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
    let classifier = Classifier {
        name: &base_name(path),
        config: &conflist.network,
        rules: &target.rules,
        is_installed,
        snapshot,
        was_ours: &was_ours,
    };

    let mut classes = Vec::new();
    for (file, class) in files.iter().zip(classifier.classify(files)) {
        let class = match class {
            _ if target.files.contains_key(&file.path) => ConfigClass::Ours,
            ConfigClass::Stale(_) | ConfigClass::Shadowing(_) if target.waits_for.is_some() => {
                ConfigClass::Behind
            }
            class => class,
        };
        classes.push((file.clone(), class));
    }
    classes
}
