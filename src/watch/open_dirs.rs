//! Notices a program that holds one of our directories open, as `rm -r` does while it empties one.
//! A repair at that moment would make its last step fail with "Directory not empty".
//!
//! This has an inotify instance of its own, with no thread: opens are frequent, and must wake
//! nobody.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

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
