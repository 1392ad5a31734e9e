//! `Snapshot`, and the questions that it answers about files. Planned steps count as done.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::change::{NodeChange, StoredState};
use super::config_file::{ConfigContent, ConfigFile, DropIn};
use super::facts::{FileReads, ProgramResults};
use super::lookup::not_read_error;
use crate::cni::{MeshEntry, NetworkConfig};
use crate::node::program::{Build, Program};
use crate::state::{Availability, Entry, EntryKind, Step};
use crate::sys::{Digest, Result, base_name, is_config_name, is_file_name, parent};

/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;
/// Every host has one of these files, and our image has neither.
pub const SIGNS_OF_A_HOST: [&str; 2] = ["/bin/sh", "/usr/bin/env"];

/// What is known of the node, with any planned changes laid over it.
///
/// Clones share their facts and open questions, so a question put to any clone gets its answer.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub reads: Rc<FileReads>,
    pub programs: Rc<ProgramResults>,
    pub stored: Rc<StoredState>,
    /// The bin dir and the conf dir by this run's settings, whatever the record says.
    pub declared_dirs: [PathBuf; 2],
    /// True if there is no `--root`, so that the node's `/` is this process's own.
    pub is_host: bool,
    /// True if this process runs in a container like our image, which has none of the
    /// `SIGNS_OF_A_HOST`, and only some of the node's directories.
    pub is_in_bare_container: bool,
    /// The planned steps that count as done, by the name of their file, oldest first.
    steps: Rc<BTreeMap<OsString, Vec<Step>>>,
    /// The mesh entries that a planned change will store. `None` leaves those of the state dir.
    chained: Option<Vec<MeshEntry>>,
}

/// Where the bytes come from that a program would read at some path.
enum ContentSource<'a> {
    /// The path leads to what this planned step writes or removes.
    Step(&'a Step),
    /// No step changes what this path leads to, so the disk has the answer.
    Disk(PathBuf),
    /// The path is a chain of symlinks that never ends.
    Loop,
}

impl Snapshot {
    /// Makes a snapshot in which no file has been read yet.
    pub fn new(
        stored: StoredState,
        programs: ProgramResults,
        declared_dirs: [PathBuf; 2],
        is_host: bool,
    ) -> Self {
        Self {
            stored: Rc::new(stored),
            programs: Rc::new(programs),
            declared_dirs,
            is_host,
            ..Self::default()
        }
    }

    /// Returns the node as it will be once `change` is done.
    pub fn after(&self, change: &NodeChange) -> Self {
        let mut steps = (*self.steps).clone();
        for step in &change.steps {
            let name = step.path.file_name().unwrap_or_default();
            steps.entry(name.into()).or_default().push(step.clone());
        }
        Self {
            stored: Rc::new(self.stored.after(change)),
            steps: Rc::new(steps),
            chained: change.mesh_entries.clone().or(self.chained.clone()),
            ..self.clone()
        }
    }

    /// Returns a copy that knows no program results. The reader never sees the questions that this
    /// copy gets about programs, so no program is run for them.
    pub fn without_program_results(&self) -> Self {
        Self {
            programs: Rc::default(),
            ..self.clone()
        }
    }

    /// Fails if a question about files is open. This stops a judgement that would go on from
    /// guesses, and so ask for facts that it will not need.
    pub fn check_all_read(&self) -> Result<()> {
        if self.reads.has_questions() {
            return Err(not_read_error("the node"));
        }
        Ok(())
    }

    /// Returns the directory `path` with every symlink followed. Reading that cannot fail, so this
    /// returns no error, but gives `path` itself until the fact has been read.
    pub fn real_dir(&self, path: &Path) -> PathBuf {
        self.reads
            .real_paths
            .get(path)
            .map_or(path.into(), Clone::clone)
    }

    /// Returns true if both paths lead to one directory, once symlinks are followed.
    pub fn is_same_dir(&self, first: &Path, second: &Path) -> bool {
        first == second || self.real_dir(first) == self.real_dir(second)
    }

    /// Returns `path` with the symlinks in its directory followed, but not a symlink at `path`
    /// itself. Two paths to one directory entry give the same result.
    pub fn real_entry(&self, path: &Path) -> PathBuf {
        self.real_dir(parent(path))
            .join(path.file_name().unwrap_or_default())
    }

    /// Lists the directory entries that opening `path` passes through: each symlink in turn, and
    /// then the entry that the last one points to.
    pub fn symlink_hops(&self, path: &Path) -> Vec<PathBuf> {
        let mut hops = Vec::new();
        let mut next = Some(self.real_entry(path));
        while let Some(hop) = next
            && hops.len() < MAX_LINKS
        {
            next = self
                .follow_once(&hop)
                .map(|target| self.real_entry(&target));
            hops.push(hop);
        }
        hops
    }

    /// Returns the path that `path` leads to, with every symlink followed.
    pub fn real_path(&self, path: &Path) -> PathBuf {
        self.symlink_hops(path).pop().unwrap_or(path.into())
    }

    /// Returns the digest of the file that `path` leads to, or `None` if that is no hashed file.
    pub fn digest(&self, path: &Path) -> Result<Option<Digest>> {
        let entry = self.entry(&self.real_path(path))?;
        Ok(entry.and_then(|entry| entry.digest()))
    }

    /// Returns the path that the symlink at `path` points to, or `None` if no symlink is there.
    fn follow_once(&self, path: &Path) -> Option<PathBuf> {
        let target = match self.step_at(path) {
            Some(step) => match &step.after.as_ref()?.form {
                EntryKind::Symlink(target) => target,
                _ => return None,
            },
            None => self.reads.link_targets.get(path).ok()?.as_ref()?,
        };
        Some(parent(path).join(target))
    }

    /// Returns the last planned step that changes the directory entry at `path`.
    fn step_at(&self, path: &Path) -> Option<&Step> {
        let same_name = self.steps.get(path.file_name()?)?;
        same_name
            .iter()
            .rfind(|step| self.is_same_dir(parent(&step.path), parent(path)))
    }

    /// Finds out whether a planned step or the disk supplies the bytes at `path`. Symlinks are
    /// followed one at a time, since a step may replace any of them.
    fn content_source(&self, path: &Path) -> ContentSource<'_> {
        if self.steps.is_empty() {
            return ContentSource::Disk(path.into());
        }

        let mut hop = path.to_path_buf();
        // No step has been met since this path, so the disk knows where it leads.
        let mut unchanged = hop.clone();
        for _ in 0..MAX_LINKS {
            match (self.follow_once(&hop), self.step_at(&hop)) {
                (None, Some(step)) => return ContentSource::Step(step),
                (None, None) => return ContentSource::Disk(unchanged),
                (Some(next), Some(_)) => {
                    unchanged.clone_from(&next);
                    hop = next;
                }
                (Some(next), None) => hop = next,
            }
        }
        ContentSource::Loop
    }

    /// Returns the directory entry at `path`, or `None` if nothing is there. A symlink at `path` is
    /// not followed.
    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        match self.step_at(path) {
            Some(step) => Ok(step.after.clone()),
            None => self.reads.entries.get(path).cloned(),
        }
    }

    /// Returns true if `path` leads to anything. A path that cannot be inspected gives false.
    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        match self.content_source(path.as_ref()) {
            ContentSource::Step(step) => step.after.is_some(),
            ContentSource::Disk(path) => matches!(self.reads.stats.get(&path), Ok(Some(_))),
            ContentSource::Loop => false,
        }
    }

    /// Returns true if `path` leads to a regular file on disk that is not empty. A read error gives
    /// false, so that a config which waits for this file goes on waiting.
    pub fn has_content(&self, path: &Path) -> bool {
        matches!(self.reads.stats.get(path), Ok(Some(stat)) if stat.is_file && !stat.is_empty)
    }

    /// Returns the bytes that `path` leads to, or `None` unless that is a regular file which is
    /// small enough to read.
    pub fn content(&self, path: &Path) -> Result<Option<Rc<[u8]>>> {
        let step = match self.content_source(path) {
            ContentSource::Step(step) => step,
            ContentSource::Disk(path) => return self.reads.contents.get(&path).cloned(),
            ContentSource::Loop => return Ok(None),
        };
        match (
            &step.text_after,
            step.after.as_ref().and_then(Entry::digest),
        ) {
            (Some(text), Some(_)) => Ok(Some(text.as_bytes().into())),
            (None, Some(digest)) => self
                .reads
                .backup_contents
                .get(&(step.path.clone(), digest))
                .cloned(),
            (_, None) => Ok(None),
        }
    }

    /// Returns the build that a call of `path` would run, or `None` if `path` leads to no regular
    /// file.
    pub fn program(&self, path: &Path) -> Result<Option<Program>> {
        let (file, build) = match self.content_source(path) {
            ContentSource::Step(step) => {
                let digest = step.after.as_ref().and_then(Entry::digest);
                (step.path.clone(), digest.map(Build::Planned))
            }
            ContentSource::Disk(file) => {
                let stat = self.reads.stats.get(&file)?.filter(|stat| stat.is_file);
                (file, stat.map(|stat| Build::Installed(stat.stamp)))
            }
            ContentSource::Loop => return Ok(None),
        };
        Ok(build.map(|build| Program {
            path: path.into(),
            file,
            build,
        }))
    }

    /// Returns true if the program's file has any execute bit set.
    pub fn is_executable(&self, program: &Program) -> Result<bool> {
        let mode = match self.step_at(&program.file) {
            Some(step) => step.after.as_ref().map(|entry| entry.mode),
            None => self.reads.stats.get(&program.file)?.map(|stat| stat.mode),
        };
        Ok(mode.is_some_and(|mode| mode & 0o111 != 0))
    }

    /// Lists the paths in `dir`, and those of any planned step there. A step may remove its path,
    /// so use `entry` to tell which of them hold something.
    pub fn paths_in(&self, dir: &Path) -> Result<BTreeSet<PathBuf>> {
        let is_here = |step: &Step| self.is_same_dir(parent(&step.path), dir);
        let planned = self
            .steps
            .iter()
            .filter(|(_, steps)| steps.iter().any(is_here));
        let names = self
            .reads
            .names
            .get(dir)?
            .iter()
            .chain(planned.map(|(name, _)| name));
        Ok(names.map(|name| dir.join(name)).collect())
    }

    /// Returns the configs of a conf dir as a runtime sorts them: by the bytes of their names,
    /// dotfiles included.
    pub fn load_order(&self, conf_dir: &Path) -> Result<Vec<Rc<ConfigFile>>> {
        let mut paths: BTreeSet<PathBuf> = self
            .reads
            .config_paths
            .get(conf_dir)?
            .iter()
            .cloned()
            .collect();
        for step in self.steps.values().flatten() {
            if is_config_name(&base_name(&step.path))
                && self.is_same_dir(parent(&step.path), conf_dir)
            {
                paths.extend(step.path.file_name().map(|name| conf_dir.join(name)));
            }
        }
        let files = paths.iter().map(|path| self.config(path));
        Ok(files
            .filter(|file| !matches!(file.content, ConfigContent::Absent))
            .collect())
    }

    /// Returns the config at `path`. A list with no plugins of its own gets those of its drop-ins.
    /// A read error comes back as `ConfigContent::Unreadable`.
    pub fn config(&self, path: &Path) -> Rc<ConfigFile> {
        self.read_config(path)
            .and_then(|file| self.fill_from_drop_ins(file))
            .unwrap_or_else(|error| {
                Rc::new(ConfigFile::new(path, ConfigContent::Unreadable(error)))
            })
    }

    /// Returns the config at `path` without its drop-ins. What was parsed from the disk is reused,
    /// unless a planned step changes `path` or the file that it links to.
    fn read_config(&self, path: &Path) -> Result<Rc<ConfigFile>> {
        let (is_link, is_ours) = match self.step_at(path) {
            Some(Step { after: None, .. }) => {
                return Ok(Rc::new(ConfigFile::new(path, ConfigContent::Absent)));
            }
            Some(Step {
                after: Some(entry),
                text_after,
                ..
            }) => (
                matches!(entry.form, EntryKind::Symlink(_)),
                text_after.is_some(),
            ),
            None => {
                let on_disk = self.reads.configs.get(path)?;
                if !on_disk.is_link || matches!(self.content_source(path), ContentSource::Disk(_)) {
                    return Ok(on_disk.clone());
                }
                (true, false)
            }
        };

        let file = match self.content(path)? {
            Some(bytes) if is_ours => {
                ConfigFile::parse(path, &bytes, &String::from_utf8_lossy(&bytes))
            }
            Some(bytes) => ConfigFile::parse(path, &bytes, ""),
            None if self.program(path)?.is_some() => ConfigFile::new(path, ConfigContent::Skipped),
            None if self.exists(path) => ConfigFile::invalid(path, "is not a regular file"),
            None => ConfigFile::invalid(path, "is a dangling symlink"),
        };
        Ok(Rc::new(ConfigFile { is_link, ..file }))
    }

    /// Turns a list that has no plugins of its own into a valid config, if its drop-ins supply
    /// some. Any other file is returned as it is.
    fn fill_from_drop_ins(&self, file: Rc<ConfigFile>) -> Result<Rc<ConfigFile>> {
        let Some(bytes) = &file.pluginless_list else {
            return Ok(file);
        };
        let Some(header) = NetworkConfig::load_without_plugins(bytes) else {
            return Ok(file);
        };
        let drop_ins = self.drop_ins(parent(&file.path), &header)?;
        let plugins: Vec<_> = drop_ins
            .iter()
            .filter_map(|drop_in| drop_in.plugin.clone().ok())
            .collect();
        if plugins.is_empty() {
            return Ok(file);
        }
        let reading = ConfigContent::Valid(Arc::new(header.with_plugins(plugins)));
        Ok(Rc::new(ConfigFile {
            content: reading,
            ..(*file).clone()
        }))
    }

    /// Returns the files of `<conf dir>/<network name>/`, which libcni 1.3 appends to `config`.
    /// There are none if the config does not load that directory, or its name is no file name.
    pub fn drop_ins(&self, conf_dir: &Path, config: &NetworkConfig) -> Result<&[DropIn]> {
        if !config.loads_subdirectory() || !is_file_name(config.name()) {
            return Ok(&[]);
        }
        Ok(self.reads.drop_ins.get(&conf_dir.join(config.name()))?)
    }

    /// Returns the entries that a service mesh had added to our conflist when it was last seen.
    pub fn mesh_entries(&self) -> Result<&[MeshEntry]> {
        match &self.chained {
            Some(chained) => Ok(chained),
            None => Ok(self.reads.mesh_entries.get(&())?),
        }
    }

    /// Tells whether this version of `path` is among the saved files, and intact.
    pub fn availability(&self, path: &Path, version: &Entry) -> Result<&Availability> {
        self.reads.saved_files.get(&(path.into(), version.clone()))
    }
}
