//! Takes one observation of the node, of all that a plan for a generation could depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::configs::{self, Found, Reader};
use super::entries::LARGEST_FILE;
use super::node::Node;
use super::{binary, pods};
use crate::cni::config::{NetworkConfig, type_of};
use crate::error::{Context, Result};
use crate::model::claim::{Claim, Claims, Original};
use crate::model::digest::Digest;
use crate::model::entry::{Entry, Form};
use crate::model::generation::Generation;
use crate::model::names::{base_name, is_config_name, parent};
use crate::model::step::Step;
use crate::snapshot::config_file::{Build, ConfigFile, Observation, Program, Reading, SavedConfig};
use crate::state::originals::MAX_LATER_BYTES;
use crate::sys::stamp::Stamp;
use crate::sys::{file, parallel};

/// How much a plan will need.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Depth {
    /// Enough to find and repair drift.
    Guard,
    /// Also the pods, and the files that we no longer declare.
    Change,
    /// Also every path that has an original.
    GiveBack,
}

pub struct Look<'a> {
    pub node: &'a Node,
    pub target: &'a Generation,
    pub current: Option<&'a Generation>,
    pub claims: &'a Claims,
    pub depth: Depth,
    /// In a dry run: the steps of recovery, which count as done.
    pub pretended: &'a [Step],
}

impl Look<'_> {
    pub fn take(&self) -> Result<Observation> {
        let mut seen = Observation {
            is_due: self
                .target
                .waits_for
                .as_ref()
                .is_some_and(|file| self.node.has_content(file)),
            ..Observation::default()
        };
        if self.target.has_configs() || self.depth >= Depth::Change {
            seen.chained = self.node.state.chained()?;
            self.read_configs(&mut seen);
        }
        self.read_entries(&mut seen);
        if self.depth == Depth::GiveBack {
            self.read_saved_configs(&mut seen)?;
        }

        let networks = self.networks(&seen);
        self.find_programs(&mut seen, &networks);
        if self.depth >= Depth::Change {
            seen.pods = pods::count(&self.node.root, networks.iter().map(Arc::as_ref));
        }
        if self.depth == Depth::GiveBack {
            for network in &networks {
                seen.appended
                    .insert(network.name().into(), self.appended_plugins(network));
            }
        }
        Ok(seen)
    }

    fn generations(&self) -> impl Iterator<Item = &Generation> {
        self.current.into_iter().chain([self.target])
    }

    /// The paths that a plan could write to, apart from stale configs.
    fn our_paths(&self) -> BTreeSet<&PathBuf> {
        let matters = |claim: &Claim| match self.depth {
            Depth::Guard => false,
            Depth::Change => claim.ours().is_some(),
            Depth::GiveBack => true,
        };
        let claimed = self
            .claims
            .iter()
            .filter(|(_, claim)| matters(claim))
            .map(|(path, _)| path);
        claimed.chain(self.target.files.keys()).collect()
    }

    fn pretended_at(&self, path: &Path) -> Option<&Step> {
        self.pretended.iter().rfind(|step| step.path == path)
    }

    fn read_configs(&self, seen: &mut Observation) {
        let conf_dir = &self.target.conf_dir;
        let mut paths: BTreeSet<PathBuf> = match configs::list(self.node, conf_dir) {
            Ok(paths) => paths.into_iter().collect(),
            Err(error) => {
                seen.unlisted = Some(error);
                BTreeSet::new()
            }
        };
        let is_config = |path: &&PathBuf| {
            is_config_name(&base_name(path)) && self.target.plugin_named(&base_name(path)).is_none()
        };
        let ours: BTreeSet<&PathBuf> = self.our_paths().into_iter().filter(is_config).collect();
        paths.extend(ours.iter().copied().cloned());
        paths.extend(
            self.pretended
                .iter()
                .map(|step| &step.path)
                .filter(is_config)
                .cloned(),
        );

        let mut reader = Reader::new(self.node);
        for path in paths {
            let declared = self
                .generations()
                .filter_map(|generation| generation.files.get(&path)?.config());
            let text = declared
                .map(|config| &*config.text)
                .max_by_key(|text| text.len())
                .unwrap_or_default();
            let Found { file, entry } = match self.pretended_at(&path) {
                Some(step) => self.pretended_config(step, text),
                None if ours.contains(&path) => reader.ours(&path, text),
                None => reader.foreign(&path),
            };
            if let (Claim::Unguarded(leftover, _), Ok(found)) = (self.claims.of(&path), &entry)
                && leftover.is(found.as_ref())
            {
                // Without its text, the plan has the file saved among the originals instead.
                let text = file::read(&self.node.root.entry(&path))
                    .ok()
                    .and_then(|bytes| String::from_utf8(bytes).ok());
                seen.leftover_texts
                    .extend(text.map(|text| (Digest::of(text.as_bytes()), text.into())));
            }
            if !matches!(file.reading, Reading::Skipped) || entry.is_ok() {
                seen.entries.insert(path.clone(), entry);
            }
            seen.configs.insert(path, file);
        }
    }

    fn pretended_config(&self, step: &Step, ours: &str) -> Found {
        let reading = match (&step.after, &step.text_after) {
            (None, _) => Reading::Absent,
            (_, Some(text)) => configs::reading_of(&step.path, text.as_bytes(), ours),
            (Some(entry), None) => self
                .saved_reading(&step.path, entry)
                .unwrap_or_else(Reading::Unreadable),
        };
        Found {
            file: ConfigFile::new(&step.path, reading),
            entry: Ok(step.after.clone()),
        }
    }

    /// What an original will mean once it is back at `path`.
    fn saved_reading(&self, path: &Path, entry: &Entry) -> Result<Reading> {
        let digest = match &entry.form {
            Form::File(digest) => *digest,
            Form::Symlink(target) => {
                let real = self.node.root.follow(&parent(path).join(target));
                return match self.node.regular_file(&parent(path).join(target))? {
                    Some(_) => Ok(configs::reading_of(
                        path,
                        &file::read(&real).doing("read", &real)?,
                        "",
                    )),
                    None => Ok(Reading::Invalid("is a dangling symlink".to_owned().into())),
                };
            }
            _ => return Ok(Reading::Invalid("is not a regular file".to_owned().into())),
        };
        for copy in self.node.state.originals().copies(path, digest) {
            match file::read(&copy) {
                Ok(bytes) => return Ok(configs::reading_of(path, &bytes, "")),
                Err(cause)
                    if cause.kind() == std::io::ErrorKind::NotFound
                        || cause.raw_os_error().is_none() => {}
                Err(cause) => return Err(cause).doing("read", &copy),
            }
        }
        Ok(Reading::Skipped)
    }

    fn read_saved_configs(&self, seen: &mut Observation) -> Result<()> {
        for (path, claim) in self
            .claims
            .iter()
            .filter(|(path, _)| is_config_name(&base_name(path)))
        {
            for original in claim
                .back()
                .into_iter()
                .flat_map(|back| back.first.iter().chain(&back.retaken))
            {
                if let Original::Saved(entry) = original
                    && let Reading::Valid(network) = self.saved_reading(path, entry)?
                {
                    seen.saved_configs.push(SavedConfig {
                        path: path.clone(),
                        entry: entry.clone(),
                        network,
                    });
                }
            }
        }
        Ok(())
    }

    fn read_entries(&self, seen: &mut Observation) {
        let mut paths = self.our_paths();
        for dir in paths
            .iter()
            .map(|path| parent(path))
            .chain([self.target.conf_dir.as_path()])
        {
            seen.real_dirs
                .entry(dir.into())
                .or_insert_with(|| self.node.root.follow(dir));
        }
        paths.retain(|path| !seen.entries.contains_key(*path));
        let paths: Vec<(&PathBuf, PathBuf)> = paths
            .into_iter()
            .map(|path| (path, seen.real(path)))
            .collect();

        let oversized = self.oversized_drift(&paths);
        let read = |(path, real): &(&PathBuf, PathBuf)| match self.pretended_at(path) {
            Some(step) => Ok(step.after.clone()),
            None => self.node.entries.read_if_small(real, |size| {
                size <= LARGEST_FILE && !oversized.contains(path)
            }),
        };

        // An idle watcher has nothing to hash, and threads would be most of its work.
        let has_work = paths
            .iter()
            .filter(|(_, real)| self.node.entries.must_hash(real))
            .nth(1)
            .is_some();
        let entries = if has_work {
            parallel::map(&paths, read)
        } else {
            paths.iter().map(read).collect()
        };

        for ((path, _), entry) in paths.into_iter().zip(entries) {
            let is_as_declared = matches!((&entry, self.target.files.get(path)), (Ok(Some(found)), Some(file))
                if Entry::satisfies(Some(found), Some(&Entry::file(file.sha256, file.mode, self.target.uid))));
            if self.target.shares(path) && !is_as_declared {
                seen.working.insert(path.clone(), self.is_working(path));
            }
            seen.entries.insert(path.clone(), entry);
        }
    }

    /// Drift that `later/` has no room for is not worth the time that hashing and saving it take.
    /// A size that cannot be read here is read again with the file.
    fn oversized_drift<'p>(&self, paths: &[(&'p PathBuf, PathBuf)]) -> BTreeSet<&'p PathBuf> {
        const SMALL: u64 = 8 << 20;
        let size = |file: &Path| file.symlink_metadata().ok().map(|found| found.len());
        let mut room = MAX_LATER_BYTES;
        let mut oversized = BTreeSet::new();
        for (path, real) in paths {
            let (Claim::Guarded(ours, _), Some(found @ SMALL..)) =
                (self.claims.of(path), size(real))
            else {
                continue;
            };
            if size(&self.node.state.store().path(ours.sha256)).is_none_or(|stored| stored == found)
            {
                continue;
            }
            match room.checked_sub(found) {
                Some(left) => room = left,
                None => drop(oversized.insert(*path)),
            }
        }
        oversized
    }

    fn is_working(&self, path: &Path) -> Result<bool> {
        let (real, mode) = match self.pretended_at(path) {
            Some(step) => {
                let Some(entry) = &step.after else {
                    return Ok(false);
                };
                let Some(digest) = entry.digest() else {
                    return Ok(true);
                };
                let saved = self
                    .node
                    .state
                    .originals()
                    .copies(path, digest)
                    .into_iter()
                    .find(|copy| copy.is_file());
                (
                    saved.unwrap_or(self.node.state.store().path(digest)),
                    entry.mode,
                )
            }
            None => match self.node.regular_file(path)? {
                Some(found) => (self.node.root.follow(path), found.permissions().mode()),
                None => return Ok(false),
            },
        };
        Ok(mode & 0o111 != 0 && binary::defect(&real).doing("read", &real)?.is_none())
    }

    /// Every network that is on the node, or may come.
    fn networks(&self, seen: &Observation) -> Vec<Arc<NetworkConfig>> {
        let mut networks: Vec<_> = self
            .generations()
            .flat_map(Generation::configs)
            .map(|(_, config)| config.network.clone())
            .collect();
        networks.extend(seen.saved_configs.iter().map(|saved| saved.network.clone()));
        for file in seen.configs.values() {
            if let Reading::Valid(network) = &file.reading {
                networks.push(network.clone());
            }
        }
        networks
    }

    fn find_programs(&self, seen: &mut Observation, networks: &[Arc<NetworkConfig>]) {
        let mut programs = BTreeMap::new();
        let needed = networks
            .iter()
            .flat_map(|network| network.needs())
            .map(|need| need.name);
        for name in needed.chain(
            seen.chained
                .iter()
                .map(|chained| type_of(&chained.entry).to_owned()),
        ) {
            programs
                .entry(self.target.bin_dir.join(name))
                .or_insert_with_key(|path| self.program(path));
        }
        seen.programs = programs;
    }

    fn program(&self, path: &Path) -> Result<Option<Program>> {
        let build = match self.pretended_at(path).map(|step| &step.after) {
            Some(Some(Entry {
                form: Form::Symlink(target),
                ..
            })) => {
                let path = parent(path).join(target);
                return Ok(in_place(self.node, &path)?.map(|build| Program { path, build }));
            }
            Some(after) => after.as_ref().and_then(Entry::digest).map(Build::Coming),
            None => in_place(self.node, path)?,
        };
        Ok(build.map(|build| Program {
            path: path.into(),
            build,
        }))
    }

    fn appended_plugins(&self, network: &NetworkConfig) -> Result<Vec<String>> {
        let files = configs::appended(self.node, &self.target.conf_dir, network)?;
        // A broken file fails the whole config, so it calls nothing.
        let plugins = files
            .into_iter()
            .filter_map(|(_, plugin)| plugin.ok())
            .collect();
        Ok(network
            .with_plugins(plugins)
            .needs()
            .into_iter()
            .map(|need| need.name)
            .collect())
    }
}

/// The build that a runtime would call at `path` now.
pub fn in_place(node: &Node, path: &Path) -> Result<Option<Build>> {
    let stamp = node.regular_file(path)?.map(|found| Stamp::of(&found));
    Ok(stamp.map(|stamp| Build::InPlace(Digest::of(format!("{stamp:?}").as_bytes()))))
}
