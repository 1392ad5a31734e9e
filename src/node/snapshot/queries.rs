//! The questions that a snapshot answers about files, with its changes taken as done.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::change::{NodeChange, StoredState};
use super::config_file::{ConfigContent, ConfigFile, DropIn};
use super::facts::{FileReads, ProgramResults};
use super::lookup::not_read;
use crate::cni::{MeshEntry, NetworkConfig};
use crate::node::program::{Build, Program};
use crate::state::{BackupKind, Entry, EntryKind, Original, Step};
use crate::sys::{Digest, Result, base_name, is_config_name, is_file_name, parent};

/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;

/// Copies share their facts, so a question to any of them gets its answer.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub reads: Rc<FileReads>,
    pub programs: Rc<ProgramResults>,
    pub stored: Rc<StoredState>,
    /// The bin and conf dirs by this run's settings, whatever the record says.
    pub declared_dirs: [PathBuf; 2],
    /// There is no `--root`.
    pub is_host: bool,
    /// The steps that count as done, by the name of their file, oldest first.
    steps: Rc<BTreeMap<OsString, Vec<Step>>>,
    chained: Option<Vec<MeshEntry>>,
}

/// Where the bytes come from that a program reads at some path.
enum ContentSource<'a> {
    Step(&'a Step),
    Disk(PathBuf),
    /// Links that never end.
    Loop,
}

impl Snapshot {
    pub fn new(
        books: StoredState,
        answers: ProgramResults,
        declared_dirs: [PathBuf; 2],
        is_host: bool,
    ) -> Self {
        Self {
            stored: Rc::new(books),
            programs: Rc::new(answers),
            declared_dirs,
            is_host,
            ..Self::default()
        }
    }

    /// The node once `change` is done.
    pub fn after(&self, change: &NodeChange) -> Self {
        let mut steps = (*self.steps).clone();
        for step in &change.steps {
            let name = step.path.file_name().unwrap_or_default();
            steps.entry(name.into()).or_default().push(step.clone());
        }
        Self {
            stored: Rc::new(self.stored.after(change)),
            steps: Rc::new(steps),
            chained: change.chained.clone().or(self.chained.clone()),
            ..self.clone()
        }
    }

    /// A copy whose questions for programs go unheard.
    pub fn without_program_results(&self) -> Self {
        Self {
            programs: Rc::default(),
            ..self.clone()
        }
    }

    /// Stops a judgement that would go on from guesses, and so ask for what it will not need.
    pub fn check_all_read(&self) -> Result<()> {
        match self.reads.has_questions() {
            true => Err(not_read("the node")),
            false => Ok(()),
        }
    }

    /// With every link followed. Finding that out cannot fail, so until it is known, it is `path`.
    fn real_dir(&self, path: &Path) -> PathBuf {
        self.reads
            .real_paths
            .get(path)
            .map_or(path.into(), Clone::clone)
    }

    pub fn is_same_dir(&self, a: &Path, b: &Path) -> bool {
        a == b || self.real_dir(a) == self.real_dir(b)
    }

    /// The one name of an entry that may have several, since a directory may be a link to another.
    pub fn real_entry(&self, path: &Path) -> PathBuf {
        self.real_dir(parent(path))
            .join(path.file_name().unwrap_or_default())
    }

    /// The entries that opening `path` passes: each link, and then what they lead to.
    pub fn way(&self, path: &Path) -> Vec<PathBuf> {
        let mut way = Vec::new();
        let mut next = Some(self.real_entry(path));
        while let Some(hop) = next
            && way.len() < MAX_LINKS
        {
            next = self.follow_once(&hop).map(|it| self.real_entry(&it));
            way.push(hop);
        }
        way
    }

    /// The entry at the end of that way.
    pub fn real(&self, path: &Path) -> PathBuf {
        self.way(path).pop().unwrap_or(path.into())
    }

    /// Of the file that `path` leads to.
    pub fn digest(&self, path: &Path) -> Result<Option<Digest>> {
        let entry = self.entry(&self.real(path))?;
        Ok(entry.and_then(|entry| entry.digest()))
    }

    /// Where the link at `path` points, if one is there.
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

    fn step_at(&self, path: &Path) -> Option<&Step> {
        let namesakes = self.steps.get(path.file_name()?)?;
        namesakes
            .iter()
            .rfind(|step| self.is_same_dir(parent(&step.path), parent(path)))
    }

    /// Follows links one at a time, since a step may replace any of them.
    fn source(&self, path: &Path) -> ContentSource<'_> {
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

    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        match self.step_at(path) {
            Some(step) => Ok(step.after.clone()),
            None => self.reads.entries.get(path).cloned(),
        }
    }

    /// Whether a path leads anywhere. One that cannot be looked at does not.
    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        match self.source(path.as_ref()) {
            ContentSource::Step(step) => step.after.is_some(),
            ContentSource::Disk(path) => matches!(self.reads.stats.get(&path), Ok(Some(_))),
            ContentSource::Loop => false,
        }
    }

    /// Whether a file that a publication waits for has come. If that cannot be told, it waits on.
    pub fn has_content(&self, path: &Path) -> bool {
        matches!(self.reads.stats.get(path), Ok(Some(stat)) if stat.is_file && !stat.is_empty)
    }

    /// The bytes of a regular file of a sensible size.
    pub fn content(&self, path: &Path) -> Result<Option<Rc<[u8]>>> {
        let step = match self.source(path) {
            ContentSource::Step(step) => step,
            ContentSource::Disk(path) => return self.reads.contents.get(&path).cloned(),
            ContentSource::Loop => return Ok(None),
        };
        match (
            &step.text_after,
            step.after.as_ref().and_then(Entry::digest),
        ) {
            (Some(text), Some(_)) => Ok(Some(text.as_bytes().into())),
            (None, Some(digest)) => self.reads.saved.get(&(step.path.clone(), digest)).cloned(),
            (_, None) => Ok(None),
        }
    }

    /// The build that a call of `path` runs, if that leads to a regular file.
    pub fn program(&self, path: &Path) -> Result<Option<Program>> {
        let (file, build) = match self.source(path) {
            ContentSource::Step(step) => {
                let digest = step.after.as_ref().and_then(Entry::digest);
                (step.path.clone(), digest.map(Build::Coming))
            }
            ContentSource::Disk(file) => {
                let stat = self.reads.stats.get(&file)?.filter(|stat| stat.is_file);
                (file, stat.map(|stat| Build::InPlace(stat.stamp)))
            }
            ContentSource::Loop => return Ok(None),
        };
        Ok(build.map(|build| Program {
            path: path.into(),
            file,
            build,
        }))
    }

    pub fn is_executable(&self, program: &Program) -> Result<bool> {
        let mode = match self.step_at(&program.file) {
            Some(step) => step.after.as_ref().map(|entry| entry.mode),
            None => self.reads.stats.get(&program.file)?.map(|stat| stat.mode),
        };
        Ok(mode.is_some_and(|mode| mode & 0o111 != 0))
    }

    /// The paths in a directory, and those of any step there. `entry` tells which hold something.
    pub fn paths_in(&self, dir: &Path) -> Result<BTreeSet<PathBuf>> {
        let is_here = |step: &Step| self.is_same_dir(parent(&step.path), dir);
        let stepped = self
            .steps
            .iter()
            .filter(|(_, steps)| steps.iter().any(is_here));
        let names = self
            .reads
            .names
            .get(dir)?
            .iter()
            .chain(stepped.map(|(name, _)| name));
        Ok(names.map(|name| dir.join(name)).collect())
    }

    /// The configs of a conf dir as a runtime sorts them: by bytes, dotfiles included.
    pub fn load_order(&self, conf_dir: &Path) -> Result<Vec<Rc<ConfigFile>>> {
        let mut paths: BTreeSet<PathBuf> =
            self.reads.listings.get(conf_dir)?.iter().cloned().collect();
        for step in self.steps.values().flatten() {
            if is_config_name(&base_name(&step.path))
                && self.is_same_dir(parent(&step.path), conf_dir)
            {
                paths.extend(step.path.file_name().map(|name| conf_dir.join(name)));
            }
        }
        let files = paths.iter().map(|path| self.config(path));
        Ok(files
            .filter(|file| !matches!(file.reading, ConfigContent::Absent))
            .collect())
    }

    pub fn config(&self, path: &Path) -> Rc<ConfigFile> {
        self.read_config(path)
            .and_then(|file| self.fill_if_hollow(file))
            .unwrap_or_else(|error| {
                Rc::new(ConfigFile::new(path, ConfigContent::Unreadable(error)))
            })
    }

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
                if !on_disk.is_link || matches!(self.source(path), ContentSource::Disk(_)) {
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

    fn fill_if_hollow(&self, file: Rc<ConfigFile>) -> Result<Rc<ConfigFile>> {
        let Some(bytes) = &file.hollow else {
            return Ok(file);
        };
        let Some(header) = NetworkConfig::load_hollow(bytes) else {
            return Ok(file);
        };
        let drop_ins = self.drop_ins(parent(&file.path), &header)?;
        let plugins: Vec<_> = drop_ins
            .iter()
            .filter_map(|it| it.plugin.clone().ok())
            .collect();
        if plugins.is_empty() {
            return Ok(file);
        }
        let reading = ConfigContent::Valid(Arc::new(header.with_plugins(plugins)));
        Ok(Rc::new(ConfigFile {
            reading,
            ..(*file).clone()
        }))
    }

    pub fn drop_ins(&self, conf_dir: &Path, config: &NetworkConfig) -> Result<&[DropIn]> {
        if !config.loads_subdirectory() || !is_file_name(config.name()) {
            return Ok(&[]);
        }
        Ok(self.reads.drop_ins.get(&conf_dir.join(config.name()))?)
    }

    /// The mesh entries that our conflist had when it was last seen.
    pub fn chained(&self) -> Result<&[MeshEntry]> {
        match &self.chained {
            Some(chained) => Ok(chained),
            None => Ok(self.reads.chained.get(&())?),
        }
    }

    /// `original` as it can be given back: its saved bytes are hashed first.
    pub fn verified(
        &self,
        path: &Path,
        backup: BackupKind,
        original: &Original,
    ) -> Result<Original> {
        if let Original::Saved(Entry {
            form: EntryKind::File(digest),
            ..
        }) = original
            && let Some(file) = self.reads.damage.get(&(path.into(), backup, *digest))?
        {
            return Ok(Original::Damaged(file.clone()));
        }
        Ok(original.clone())
    }
}
