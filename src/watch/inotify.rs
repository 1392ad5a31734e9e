//! Uses inotify to notice changes to our directories and inputs, and to every directory and symlink
//! on the way to them. An event is only a reason to check the node.
//!
//! `Watches` posts the events to the loop. `Writers` and `OpenDirs` tell when another program is in
//! the middle of its work, so that a repair can let it finish.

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

/// The real paths whose events should wake the loop.
#[derive(Clone, Default, PartialEq)]
pub struct WatchedPaths {
    /// Single files, directories and symlinks.
    entries: BTreeSet<PathBuf>,
    /// Directories in which every entry matters.
    contents: BTreeSet<PathBuf>,
}

/// The device, inode and birth time of a directory, which tell whether it has been replaced. The
/// inode number alone would not, because numbers are reused.
type DirIdentity = (u64, u64, Option<SystemTime>);

/// The inotify watches, whose events go to the loop's inbox.
pub struct Watches {
    shared: Arc<Shared>,
    /// The filter for events, shared with the thread that receives them.
    paths: Arc<RwLock<WatchedPaths>>,
    /// The inotify instance, or `None` until one could be created.
    watcher: Option<RecommendedWatcher>,
    /// The directories that have a watch, each with the identity that it had when it was added.
    watched: BTreeMap<PathBuf, DirIdentity>,
    pub open_dirs: OpenDirs,
}

impl WatchedPaths {
    /// Adds a file, with each directory and symlink that leads to it, and returns its real path.
    pub fn add_file(&mut self, root: &Root, path: &Path) -> PathBuf {
        root.walk(path, |entry| self.entries.extend([entry.into()]))
    }

    /// Adds a directory, the way to it, and every entry in it.
    pub fn add_directory(&mut self, root: &Root, path: &Path) {
        let real = self.add_file(root, path);
        self.contents.insert(real);
    }

    /// Returns true if an event on `path` should wake the loop. Our own temporary files in a
    /// watched directory do not.
    fn covers(&self, path: &Path) -> bool {
        self.entries.contains(path)
            || (self.contents.contains(parent(path)) && !base_name(path).starts_with(TEMP_PREFIX))
    }

    /// Returns the directories that need a watch. A single entry is watched through its parent.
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
            paths: Arc::default(),
            watcher: None,
            watched: BTreeMap::new(),
            open_dirs: OpenDirs::default(),
        }
    }

    /// Makes the watches match those directories of `paths` that exist, and returns true if a watch
    /// was added. With `start_afresh`, every watch is removed and added again.
    ///
    /// An error says why some changes will be noticed only at the next resync.
    pub fn update(&mut self, paths: &WatchedPaths, start_afresh: bool) -> Result<bool, String> {
        paths.clone_into(&mut self.paths.write().unwrap_or_else(PoisonError::into_inner));
        let identify = |dir: &Path| {
            let metadata = dir.metadata().ok().filter(|metadata| metadata.is_dir())?;
            Some((
                dir.to_path_buf(),
                (metadata.dev(), metadata.ino(), metadata.created().ok()),
            ))
        };
        let wanted: BTreeMap<PathBuf, DirIdentity> = paths
            .directories()
            .into_iter()
            .filter_map(identify)
            .collect();
        let watcher = match self.watcher.take() {
            Some(watcher) => watcher,
            None => self.start_inotify().map_err(|error| error.to_string())?,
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

        let is_out_of_watches =
            |error: &notify::Error| matches!(error.kind, notify::ErrorKind::MaxFilesWatch);
        let is_essential = |dir: &Path| paths.contents.contains(dir) && dir.exists();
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
                Err(error) if is_out_of_watches(&error) || is_essential(&dir) => {
                    result = Err(error.to_string());
                }
                // The directory has just gone, or lies on the way and we may not read it.
                Err(_) => {}
            }
        }
        self.open_dirs.update(&paths.contents);
        result
    }

    /// Creates the inotify instance, with a thread that posts its events to the inbox. An error
    /// from inotify is posted as an overflow.
    fn start_inotify(&self) -> notify::Result<RecommendedWatcher> {
        let (shared, paths) = (self.shared.clone(), self.paths.clone());
        let handler = move |event: notify::Result<Event>| match event {
            Ok(event) if !event.need_rescan() => post_event(
                &event,
                &paths.read().unwrap_or_else(PoisonError::into_inner),
                &shared.inbox,
            ),
            _ => shared.inbox.post(|events| events.overflow = true),
        };
        // Opens and reads are left out, so that hashing a file causes no event.
        RecommendedWatcher::new(
            handler,
            notify::Config::default()
                .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE),
        )
    }
}

/// Posts an inotify event to the loop's inbox, for each of its paths that we care about.
fn post_event(event: &Event, paths: &WatchedPaths, inbox: &Inbox) {
    let is_writing = match event.kind {
        EventKind::Create(CreateKind::File) | EventKind::Modify(ModifyKind::Data(_)) => Some(true),
        EventKind::Modify(ModifyKind::Metadata(_)) => None,
        _ => Some(false),
    };
    let has_gone = matches!(
        event.kind,
        EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_))
    );
    let is_watched_dir =
        |path: &Path| paths.entries.contains(path) && paths.directories().contains(path);
    for path in event.paths.iter().filter(|path| paths.covers(path)) {
        inbox.post(|events| {
            events.touched.insert(path.clone());
            events.has_removals |= matches!(event.kind, EventKind::Remove(_));
            events
                .writing
                .extend(is_writing.map(|is_writing| (path.clone(), is_writing)));
            events.rewatch |= has_gone && is_watched_dir(path);
        });
    }
}

/// How long a file that is open for writing is left to its writer.
const WRITER_GRACE: Duration = Duration::from_secs(1);

/// The files that some program is part-way through writing, as far as events tell. It maps each
/// real path to the time at which the writing was first seen.
#[derive(Default)]
pub struct Writers(BTreeMap<PathBuf, Instant>);

impl Writers {
    /// Records which files have been opened for writing or closed. A file that has been open for
    /// `WRITER_GRACE` is forgotten, so that a repair stops waiting for its writer.
    pub fn update(&mut self, writing: &BTreeMap<PathBuf, bool>) {
        for (path, is_open) in writing {
            // A new symlink is announced like a new file, but is never closed.
            if *is_open && !path.is_symlink() {
                self.0.entry(path.clone()).or_insert_with(Instant::now);
            } else {
                self.0.remove(path);
            }
        }
        self.0.retain(|_, since| since.elapsed() < WRITER_GRACE);
    }

    /// Returns true if the file at this real path is being written.
    pub fn includes(&self, real: &Path) -> bool {
        self.0.contains_key(real)
    }

    /// Returns the files being written under the real directory `dir`, relative to it.
    pub fn names_in<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.0
            .keys()
            .filter_map(move |path| path.strip_prefix(dir).ok())
    }

    /// Returns when the first writer's grace runs out, or `None` if no file is being written.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.values().min().map(|since| *since + WRITER_GRACE)
    }
}

/// The longest that a repair waits for a directory to be closed.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// The time that a program gets, after closing a directory, to remove it and its parents.
const REMOVAL_TIME: Duration = Duration::from_millis(200);
/// How often to check whether the directories have been closed.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Notices a program that holds one of our directories open, as `rm -r` does while it empties the
/// directory. A repair at that moment would make the program's last step fail with "Directory not
/// empty".
///
/// It has an inotify instance of its own, with no thread, because opens are frequent and must wake
/// nobody.
#[derive(Default)]
pub struct OpenDirs {
    inotify: Option<Inotify>,
    /// For each watched directory, the number of opens that have not been closed.
    open: HashMap<WatchDescriptor, u32>,
}

impl OpenDirs {
    /// Counts the opens of `dirs` from here on, and of no other directory. A directory that cannot
    /// be watched is left out, so a repair does not wait for it.
    pub fn update<'a>(&mut self, dirs: impl IntoIterator<Item = &'a PathBuf>) {
        self.count_open();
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

    /// Waits until no program has a watched directory open, for at most `LONGEST_WAIT`, and then
    /// for `REMOVAL_TIME`. Returns at once if no directory is open.
    pub fn wait_until_closed(&mut self) {
        if self.count_open() == 0 {
            return;
        }
        let start = Instant::now();
        while self.count_open() > 0 && start.elapsed() < LONGEST_WAIT {
            std::thread::sleep(POLL_INTERVAL);
        }
        std::thread::sleep(REMOVAL_TIME);

        // A program that keeps a directory open for longer is not waited for again.
        self.reset_counts();
    }

    /// Reads the pending events, and returns how many opens of our directories are not yet closed.
    fn count_open(&mut self) -> u32 {
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events.into_iter().filter(|event| event.name.is_none()) {
                match self.open.get_mut(&event.wd) {
                    Some(open) if event.mask.contains(AddWatchFlags::IN_OPEN) => *open += 1,
                    Some(open) => *open = open.saturating_sub(1),
                    None if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) => {
                        self.reset_counts()
                    }
                    None => {}
                }
            }
        }
        self.open.values().sum()
    }

    /// Treats every directory as closed.
    fn reset_counts(&mut self) {
        for open in self.open.values_mut() {
            *open = 0;
        }
    }
}
