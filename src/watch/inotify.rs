//! inotify watches on our directories and inputs, and on every step of the way to them.
//! An event is only a reason to look.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use notify::event::{CreateKind, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::shared::{Inbox, Shared};
use crate::sys::{Root, TEMP_PREFIX, base_name, parent};

/// The real paths whose events matter.
#[derive(Clone, Default, PartialEq)]
pub struct WatchedPaths {
    entries: BTreeSet<PathBuf>,
    /// Directories in which every entry matters.
    contents: BTreeSet<PathBuf>,
}

/// The device, inode and birth time. Inode numbers alone are reused.
type DirIdentity = (u64, u64, Option<SystemTime>);

pub struct Watches {
    shared: Arc<Shared>,
    interest: Arc<RwLock<WatchedPaths>>,
    watcher: Option<RecommendedWatcher>,
    watched: BTreeMap<PathBuf, DirIdentity>,
    pub listings: OpenDirs,
}

impl WatchedPaths {
    /// Adds a file, with each directory and symlink that leads to it, and returns its real path.
    pub fn add_file(&mut self, root: &Root, path: &Path) -> PathBuf {
        root.walk(path, |entry| self.entries.extend([entry.into()]))
    }

    pub fn add_directory(&mut self, root: &Root, path: &Path) {
        let real = self.add_file(root, path);
        self.contents.insert(real);
    }

    fn covers(&self, path: &Path) -> bool {
        self.entries.contains(path)
            || (self.contents.contains(parent(path)) && !base_name(path).starts_with(TEMP_PREFIX))
    }

    fn directories(&self) -> BTreeSet<&Path> {
        self.entries
            .iter()
            .map(|entry| parent(entry))
            .chain(self.contents.iter().map(PathBuf::as_path))
            .collect()
    }
}

impl Watches {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            interest: Arc::default(),
            watcher: None,
            watched: BTreeMap::new(),
            listings: OpenDirs::default(),
        }
    }

    /// Watches what exists of `interest` now, and returns whether any watch is new. An error says
    /// why some changes will show only at the next resync.
    pub fn follow(&mut self, interest: &WatchedPaths, start_afresh: bool) -> Result<bool, String> {
        interest.clone_into(
            &mut self
                .interest
                .write()
                .unwrap_or_else(PoisonError::into_inner),
        );
        let identify = |dir: &Path| {
            let found = dir.metadata().ok().filter(|found| found.is_dir())?;
            Some((
                dir.to_path_buf(),
                (found.dev(), found.ino(), found.created().ok()),
            ))
        };
        let wanted: BTreeMap<PathBuf, DirIdentity> = interest
            .directories()
            .into_iter()
            .filter_map(identify)
            .collect();
        let watcher = match self.watcher.take() {
            Some(watcher) => watcher,
            None => self.start().map_err(|error| error.to_string())?,
        };
        let watcher = self.watcher.insert(watcher);
        self.watched.retain(|dir, identity| {
            let stays = !start_afresh && wanted.get(dir) == Some(identity);
            if !stays {
                // The kernel has removed the watch of a deleted directory already.
                let _ = watcher.unwatch(dir);
            }
            stays
        });
        let mut result = Ok(false);
        for (dir, identity) in wanted {
            if self.watched.contains_key(&dir) {
                continue;
            }
            match watcher.watch(&dir, RecursiveMode::NonRecursive) {
                Ok(()) => {
                    self.watched.insert(dir, identity);
                    result = result.map(|_| true);
                }
                Err(error)
                    if matches!(error.kind, notify::ErrorKind::MaxFilesWatch)
                        || interest.contents.contains(&dir) && dir.exists() =>
                {
                    result = Err(error.to_string());
                }
                // It has just gone, or is a directory on the way that we may not read.
                Err(_) => {}
            }
        }
        self.listings.follow(&interest.contents);
        result
    }

    fn start(&self) -> notify::Result<RecommendedWatcher> {
        let (shared, interest) = (self.shared.clone(), self.interest.clone());
        let handler = move |event: notify::Result<Event>| match event {
            Ok(event) if !event.need_rescan() => deliver(
                &event,
                &interest.read().unwrap_or_else(PoisonError::into_inner),
                &shared.inbox,
            ),
            _ => shared.inbox.post(|events| events.overflow = true),
        };
        // Without opens and reads, so that hashing a file is no event.
        RecommendedWatcher::new(
            handler,
            notify::Config::default()
                .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE),
        )
    }
}

fn deliver(event: &Event, interest: &WatchedPaths, inbox: &Inbox) {
    let is_writing = match event.kind {
        EventKind::Create(CreateKind::File) | EventKind::Modify(ModifyKind::Data(_)) => Some(true),
        EventKind::Modify(ModifyKind::Metadata(_)) => None,
        _ => Some(false),
    };
    let has_gone = matches!(
        event.kind,
        EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_))
    );
    for path in event.paths.iter().filter(|path| interest.covers(path)) {
        inbox.post(|events| {
            events.touched.insert(path.clone());
            events.has_removals |= matches!(event.kind, EventKind::Remove(_));
            events
                .writing
                .extend(is_writing.map(|is_writing| (path.clone(), is_writing)));
            events.rewatch |= has_gone
                && interest.entries.contains(path)
                && interest.directories().contains(path.as_path());
        });
    }
}

/// How long a file that is open for writing is left to its writer.
const GRACE: Duration = Duration::from_secs(1);

/// By real path, since when.
#[derive(Default)]
pub struct Writers(BTreeMap<PathBuf, Instant>);

impl Writers {
    /// Takes in whether each of these files is open for writing.
    pub fn hear(&mut self, writing: &BTreeMap<PathBuf, bool>) {
        for (path, is_open) in writing {
            // A new symlink is announced like a new file, but is never closed.
            if *is_open && !path.is_symlink() {
                self.0.entry(path.clone()).or_insert_with(Instant::now);
            } else {
                self.0.remove(path);
            }
        }
        self.0.retain(|_, since| since.elapsed() < GRACE);
    }

    pub fn includes(&self, real: &Path) -> bool {
        self.0.contains_key(real)
    }

    /// The names of those that are in a real directory.
    pub fn names_in<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.0
            .keys()
            .filter_map(move |path| path.strip_prefix(dir).ok())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.values().min().map(|since| *since + GRACE)
    }
}

const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// For the program to go on from closing the directory to removing it, and its parents.
const AFTERMATH: Duration = Duration::from_millis(200);
const STEP: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct OpenDirs {
    inotify: Option<Inotify>,
    /// How often each directory is open.
    open: HashMap<WatchDescriptor, u32>,
}

impl OpenDirs {
    /// Follows those of `dirs` that can be watched. For the others, a repair does not wait.
    pub fn follow<'a>(&mut self, dirs: impl IntoIterator<Item = &'a PathBuf>) {
        self.count();
        if self.inotify.is_none() {
            self.inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        }
        let Some(inotify) = &self.inotify else { return };

        let events =
            AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE_NOWRITE | AddWatchFlags::IN_ONLYDIR;
        let mut earlier = std::mem::take(&mut self.open);
        for watch in dirs
            .into_iter()
            .filter_map(|dir| inotify.add_watch(dir, events).ok())
        {
            self.open
                .entry(watch)
                .or_insert(earlier.remove(&watch).unwrap_or(0));
        }
        for watch in earlier.into_keys() {
            // The kernel has removed the watch of a deleted directory already.
            let _ = inotify.rm_watch(watch);
        }
    }

    /// Waits, within a limit, until nobody has a directory open.
    pub fn let_finish(&mut self) {
        if self.count() == 0 {
            return;
        }
        let start = Instant::now();
        while self.count() > 0 && start.elapsed() < LONGEST_WAIT {
            std::thread::sleep(STEP);
        }
        std::thread::sleep(AFTERMATH);

        // Whoever keeps it open for longer is not waited for again.
        self.forget();
    }

    fn count(&mut self) -> u32 {
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events.into_iter().filter(|event| event.name.is_none()) {
                match self.open.get_mut(&event.wd) {
                    Some(open) if event.mask.contains(AddWatchFlags::IN_OPEN) => *open += 1,
                    Some(open) => *open = open.saturating_sub(1),
                    None if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) => self.forget(),
                    None => {}
                }
            }
        }
        self.open.values().sum()
    }

    fn forget(&mut self) {
        for open in self.open.values_mut() {
            *open = 0;
        }
    }
}
