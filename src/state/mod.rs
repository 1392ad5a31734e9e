//! The state dir: what we keep on a node between runs. No other code knows its format.
//!
//! The record says what is installed, and the intent what an unfinished change is doing. `store.rs`
//! keeps copies of our plugins, and `originals.rs` the files that we displaced. `older.rs` maps what
//! old releases wrote to today's model.
//!
//! - Whoever writes the record, the intent, the store or the originals holds the node's lock. A run
//!   downloads into a workspace of its own, without it.
//! - A JSON file is replaced whole, by a rename. The history is appended to.
//! - A record or intent of a newer format is refused. A damaged one is an error that the caller
//!   decides on. A damaged note, such as the contests or the verdicts, counts as empty.
//! - The order of originals, events and verdicts holds when the clock is set back.
//!
//! Its smaller files are:
//!
//! - `chained.json`, `contests.json`, `trials.json`: the mesh entries last seen, the contested
//!   files, and the latest verdicts.
//! - `probation.json`: while `peer-check = gate` keeps a new pod unready: the peers that answered
//!   before it started, and those that are silent now.
//! - `refusal.json`: while the latest settings are refused: why, for `status` and `doctor` to show.
//! - `watcher`: empty. A running watcher holds a shared lock on it, by which other commands know of
//!   it.
//! - `history.jsonl`: the history, a line for each event.
//!
//! Start at `StateDir` below, then read `format/`. The order in which a change writes these files is
//! in `crate::install::apply`.

mod backup_dir;
mod claim;
mod entry;
mod format;
mod generation;
mod history;
mod intent;
mod json;
mod ledger;
mod lock;
mod notes;
mod older;
mod originals;
mod pending_templates;
mod record;
mod save_order;
mod store;
mod workspace;

pub use claim::{BackupKind, Backups, Claim, Claims, Original, Taking};
pub use entry::{Entry, EntryKind};
pub use generation::{
    Content, DeclaredConfig, DeclaredFile, Generation, PLUGIN_MODE, RecordedArchive, Role, Rules,
    Trust, UnknownFields,
};
pub use history::{Event, EventKind};
pub use intent::{Action, Intent, Operation, Step, StepCause};
pub use json::unless_damaged;
pub use ledger::LEDGER;
pub use lock::{Lock, WatcherPresence};
pub use notes::{Contest, LONGEST_NOTE, Refusal, Verdict, VerdictKind};
pub use older::may_be_committed;
pub use originals::{Held, MAX_LATER_BYTES, Originals};
pub use pending_templates::{PendingTemplates, Template, TemplateValues};
pub use record::{Arrival, Record};
pub use store::no_good_copy;
pub use workspace::{StagingDir, Workspace, sweep_staging_dirs};

use std::fs;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::{Context, Error, Result, Root, durable};
use format::{StoredIntent, StoredRecord};
use history::History;
use lock::WatcherLock;
use save_order::SaveOrder;
use store::Store;

pub const RECORD: &str = "record.json";
pub const INTENT: &str = "intent.json";
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK: &str = "lock";
const DIR_MODE: u32 = 0o700;

pub struct StateDir {
    dir: PathBuf,
    save_order: SaveOrder,
}

impl StateDir {
    pub fn new(root: &Root, state_dir: &Path) -> Self {
        Self {
            dir: root.follow(state_dir),
            save_order: SaveOrder::default(),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn exists(&self) -> Result<bool> {
        self.dir.try_exists().doing("inspect", &self.dir)
    }

    pub fn store(&self) -> Store {
        Store::new(self.dir.join("store"))
    }

    pub fn originals(&self) -> Originals {
        Originals::new(&self.dir, self.save_order.clone())
    }

    pub fn history(&self) -> History {
        History(self.dir.join("history.jsonl"))
    }

    /// On the store's filesystem, except in a dry run, which writes nothing under a node path.
    pub fn workspace(&self, root: &Root, dry_run: bool) -> Workspace {
        if dry_run {
            Workspace::new(std::env::temp_dir(), DIR_MODE)
        } else {
            Workspace::new(self.dir.clone(), DIR_MODE).on_node(root)
        }
    }

    /// Takes the node's lock, and creates the state dir if need be.
    pub fn lock(&self, timeout: Duration) -> Result<Lock> {
        let path = self.dir.join(LOCK);
        Lock::wait(&path, timeout, || {
            if !path.is_file() {
                durable::create_dir(&self.dir, DIR_MODE)?;
                // The kubelet makes a missing host path with mode 0755. Where it is not ours to
                // close, the files inside are still private.
                let _ = fs::set_permissions(&self.dir, fs::Permissions::from_mode(DIR_MODE));
                let created = fs::File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(&path);
                if !path.is_file() {
                    created.doing("create", &path)?;
                }
            }
            Lock::try_take(&path, false)
        })
        .inspect(|_| self.save_order.forget())
    }

    /// Whether a run has ever taken the lock here.
    pub fn has_been_used(&self) -> bool {
        self.dir.join(LOCK).is_file()
    }

    pub fn lock_timeout(&self, timeout: Duration) -> Error {
        lock::timed_out(&self.dir.join(LOCK), timeout)
    }

    /// Waits a little for a running change to end, so that a reader does not see it half done.
    /// A reader that cannot have the lock goes on without.
    pub fn pause_writers(&self) -> Option<Lock> {
        let path = self.dir.join(LOCK);
        if !path.is_file() {
            return None;
        }
        Lock::wait(&path, Duration::from_secs(5), || {
            Lock::try_take(&path, true)
        })
        .ok()
    }

    pub fn record(&self) -> Result<Option<Record>> {
        let path = self.dir.join(RECORD);
        let Some(stored) = json::read::<StoredRecord>(&path)? else {
            return Ok(None);
        };
        stored
            .into_record()
            .map(Some)
            .map_err(|reason| json::damaged(&path, &reason))
    }

    pub fn intent(&self) -> Result<Option<Intent>> {
        let path = self.dir.join(INTENT);
        let Some(stored) = json::read::<StoredIntent>(&path)? else {
            return Ok(None);
        };
        stored
            .into_intent()
            .map(Some)
            .map_err(|reason| json::damaged(&path, &reason))
    }

    /// The record as it will be once an unfinished change is finished. A damaged one is none.
    pub fn expected_record(&self) -> Result<Option<Record>> {
        let record = unless_damaged(self.record())?;
        let intent = unless_damaged(self.intent())?;
        Ok(intent.map(|intent| intent.record).or(record))
    }

    /// Where `set_aside` moves a file.
    pub fn aside(&self, file: &str) -> PathBuf {
        self.dir.join(format!("{file}.damaged"))
    }

    /// Moves a damaged file out of the way.
    pub fn set_aside(&self, file: &str) -> Result<()> {
        let (path, aside) = (self.dir.join(file), self.aside(file));
        durable::discard(&aside);
        fs::rename(&path, &aside).doing("set aside", &path)?;
        durable::sync(crate::sys::parent(&path))
    }

    pub fn commit(&self, record: &Record) -> Result<()> {
        json::write(&self.dir.join(RECORD), &StoredRecord::of(record))
    }

    pub fn begin(&self, intent: &Intent) -> Result<()> {
        json::write(&self.dir.join(INTENT), &StoredIntent::of(intent))
    }

    pub fn remove(&self, file: &str) -> Result<()> {
        durable::remove(&self.dir.join(file))
    }

    /// Reads a JSON file that a feature keeps here for itself, such as the gate's probation.
    pub fn read_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        json::read(&self.dir.join(file))
    }

    /// Replaces such a file durably.
    pub fn write_json(&self, file: &str, value: &impl Serialize) -> Result<()> {
        json::write(&self.dir.join(file), value)
    }

    pub fn presence(&self) -> WatcherLock {
        WatcherLock(self.dir.join("watcher"))
    }

    /// Removes the debris of dead runs, here and where they staged. The caller holds the lock.
    pub fn sweep(&self, root: &Root) {
        durable::sweep(&self.dir);
        self.originals().sweep();
        for dir in Workspace::sweep(&self.dir) {
            sweep_staging_dirs(&root.follow(&dir));
        }
    }
}
