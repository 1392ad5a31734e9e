//! The state dir, which holds all that we keep on a node between runs, and the values stored in it.
//!
//! # Words
//!
//! - A **generation** is one declared state of the node: a map from each path to the file that
//!   belongs there, with the sources and rules that it was made from.
//! - The **record** (`record.json`) holds the current generation, and the previous one for a
//!   rollback.
//! - A **step** is one rename on the node, with the state of its path before and after.
//! - A **change** is a list of steps that alters the record, and happens whole or not at all. A
//!   **repair** only removes drift.
//! - The **intent** (`intent.json`) is a change, written down before its first rename, so that the
//!   next run can finish or undo it.
//! - A **saved file**, or **original**, is a copy of a file that we replaced or removed. The
//!   **first original** of a path is what stood there before us, which may be nothing.
//! - A **claim** says whose a path is: foreign, guarded or unguarded.
//! - A **leftover** is a file that we wrote and no longer declare.
//! - The **conflist** is the config that pods get by default. Any other config that we declare is a
//!   **further network**.
//!
//! # Rules
//!
//! - Whoever writes the record, the intent, the store or the originals holds the node's lock. A run
//!   downloads without the lock, into a workspace of its own.
//! - A JSON file is replaced whole, by a rename. The history is appended to.
//! - A record or intent of a newer format is refused. A damaged record or intent is an error, and
//!   the caller decides what to do. A damaged note counts as empty.
//! - Originals, events and verdicts keep their order when the clock is set back.
//! - No other folder knows the format of these files. The exceptions are the gate's files, which
//!   `crate::peers` keeps here through `StateDir::read_json` and `StateDir::write_json`.
//!
//! # Files
//!
//! - `generation.rs`, `record.rs`, `intent.rs`: the values defined above. `entry.rs` describes what
//!   is at a path, and `pending_templates.rs` the configs that wait for a vars file.
//! - `declaration.rs` has the settings that a generation remembers, and `older.rs` derives
//!   them for a generation that an earlier release wrote.
//! - `format/`: the record and the intent as JSON. `json.rs` reads and writes any JSON file, and
//!   `older.rs` maps what old releases wrote to today's values.
//! - `store.rs`: a copy of each of our plugins, for repairs and rollbacks.
//! - `originals.rs`, with `saved_file.rs`, `ledger.rs` and `save_order.rs`: the saved files, and
//!   the rules for them. `kept_beside.rs` is for when there is no room. `claim.rs` has the claims.
//! - `notes.rs`: the small JSON files, such as the contested files and the verdicts of trials.
//! - `history.rs`: the log of changes, repairs, refusals and recoveries.
//! - `lock.rs`: the node's lock, and the lock that shows that a watcher is running.
//! - `workspace.rs`: the temporary directories of one run.
//!
//! Start at `StateDir` below, then read `generation.rs`. `crate::install::apply` has the order in
//! which a change writes these files.

mod claim;
mod declaration;
mod entry;
mod format;
mod generation;
mod history;
mod intent;
mod json;
mod kept_beside;
mod ledger;
mod lock;
mod notes;
mod older;
mod originals;
mod pending_templates;
mod record;
mod save_order;
mod saved_file;
mod store;
mod workspace;

pub use claim::{Backup, BackupKind, Claim, Claims, FirstOriginals, Original};
pub use declaration::{DOWNLOAD_SETTINGS, DeclaredSettings, Filling, Setter, SettingItem};
pub use entry::{Entry, EntryKind};
pub use generation::{
    Content, DeclaredConfig, DeclaredFile, Generation, PLUGIN_MODE, RecordedArchive, Role, Rules,
    Trust, UnknownFields,
};
pub use history::{Event, EventKind};
pub use intent::{Action, Intent, Operation, Step, StepCause};
pub use json::unless_damaged;
pub use kept_beside::{keep_beside, name_before_keeping};
pub use ledger::LEDGER;
pub use lock::{Lock, WatcherPresence};
pub use notes::{Contest, MAX_CONTEST_SECONDS, PodRemains, Refusal, Verdict, VerdictKind};
pub use older::may_be_committed;
pub use originals::{Availability, Originals, SAVED_BYTES_BUDGET};
pub use pending_templates::{PendingTemplates, Template, TemplateValues};
pub use record::{Arrival, EarlierFault, PathBeforeChange, Record};
pub use saved_file::SavedFile;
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
use lock::{LockMode, WatcherLock};
use save_order::SaveOrder;
use store::Store;

pub const RECORD: &str = "record.json";
pub const INTENT: &str = "intent.json";
/// How long a run waits for another run to release the node's lock.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK: &str = "lock";
const DIR_MODE: u32 = 0o700;

/// The state dir of one node, through which all of its files are read and written.
pub struct StateDir {
    /// The path as this process reaches it, with `--root` applied.
    dir: PathBuf,
    save_order: SaveOrder,
}

impl StateDir {
    /// Locates the node's `state_dir` under `root`. The directory need not exist, and is not
    /// created.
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

    /// Returns a new workspace for one run. It lies in the state dir, so that a rename can move its
    /// files into the store. A dry run uses the system's temp dir instead, because it must write
    /// nothing under a node path.
    pub fn workspace(&self, root: &Root, dry_run: bool) -> Workspace {
        if dry_run {
            Workspace::new(std::env::temp_dir(), DIR_MODE)
        } else {
            Workspace::new(self.dir.clone(), DIR_MODE).on_node(root)
        }
    }

    /// Takes the node's lock, waiting up to `timeout` for another run to release it. Creates the
    /// state dir if it is missing.
    pub fn lock(&self, timeout: Duration) -> Result<Lock> {
        let path = self.dir.join(LOCK);
        Lock::wait(&path, timeout, || {
            if !path.is_file() {
                durable::create_dir(&self.dir, DIR_MODE)?;
                // The kubelet creates a missing host path with mode 0755. If we may not tighten
                // that mode, the files inside are still private.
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
            Lock::try_take(&path, LockMode::Exclusive)
        })
        .inspect(|_| self.save_order.forget())
    }

    /// Returns true if a run has ever taken the lock in this state dir.
    pub fn has_been_used(&self) -> bool {
        self.dir.join(LOCK).is_file()
    }

    /// Returns the error which says that another run has held the node's lock for `timeout`.
    pub fn lock_timeout_error(&self, timeout: Duration) -> Error {
        lock::timed_out(&self.dir.join(LOCK), timeout)
    }

    /// Takes the node's lock in shared mode, so that a reader does not see a change half done.
    /// Returns `None` if the lock cannot be had within 5 s, and the reader then goes on without it.
    pub fn pause_writers(&self) -> Option<Lock> {
        let path = self.dir.join(LOCK);
        if !path.is_file() {
            return None;
        }
        Lock::wait(&path, Duration::from_secs(5), || {
            Lock::try_take(&path, LockMode::Shared)
        })
        .ok()
    }

    /// Reads the record, or returns `None` if there is none. A damaged record is an error.
    pub fn record(&self) -> Result<Option<Record>> {
        let path = self.dir.join(RECORD);
        let Some(stored) = json::read::<StoredRecord>(&path)? else {
            return Ok(None);
        };
        let (record, older_fields) = stored
            .into_record()
            .map_err(|reason| json::damaged(&path, &reason))?;
        older::add_pointers(record, older_fields, &self.originals()).map(Some)
    }

    /// Reads the intent, which exists only while a change is unfinished. A damaged intent is an
    /// error.
    pub fn intent(&self) -> Result<Option<Intent>> {
        let path = self.dir.join(INTENT);
        let Some(stored) = json::read::<StoredIntent>(&path)? else {
            return Ok(None);
        };
        let (intent, older_fields) = stored
            .into_intent()
            .map_err(|reason| json::damaged(&path, &reason))?;
        let record = older::add_pointers(intent.record, older_fields, &self.originals())?;
        Ok(Some(Intent { record, ..intent }))
    }

    /// Returns the record as it will be once any unfinished change is finished. A damaged record or
    /// intent counts as absent.
    pub fn expected_record(&self) -> Result<Option<Record>> {
        let record = unless_damaged(self.record())?;
        let intent = unless_damaged(self.intent())?;
        Ok(intent.map(|intent| intent.record).or(record))
    }

    /// Returns the path to which `set_aside` moves the damaged `file`.
    pub fn set_aside_path(&self, file: &str) -> PathBuf {
        self.dir.join(format!("{file}.damaged"))
    }

    /// Renames the damaged `file` to `FILE.damaged`, replacing any earlier file of that name.
    pub fn set_aside(&self, file: &str) -> Result<()> {
        let (path, aside) = (self.dir.join(file), self.set_aside_path(file));
        durable::discard(&aside);
        fs::rename(&path, &aside).doing("set aside", &path)?;
        durable::sync(crate::sys::parent(&path))
    }

    /// Replaces the record durably. The caller holds the node's lock.
    pub fn write_record(&self, record: &Record) -> Result<()> {
        json::write(&self.dir.join(RECORD), &StoredRecord::from_record(record))
    }

    /// Writes the intent durably, before the first step of its change. The caller holds the node's
    /// lock.
    pub fn write_intent(&self, intent: &Intent) -> Result<()> {
        json::write(&self.dir.join(INTENT), &StoredIntent::from_intent(intent))
    }

    /// Durably removes the file of this name from the state dir.
    pub fn remove(&self, file: &str) -> Result<()> {
        durable::remove(&self.dir.join(file))
    }

    /// Reads a JSON file that a feature keeps here for itself, such as the gate's probation.
    pub fn read_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        json::read(&self.dir.join(file))
    }

    /// Durably replaces a JSON file that a feature keeps here for itself.
    pub fn write_json(&self, file: &str, value: &impl Serialize) -> Result<()> {
        json::write(&self.dir.join(file), value)
    }

    /// Returns the lock by which a running watcher makes itself known to other commands.
    pub fn watcher_lock(&self) -> WatcherLock {
        WatcherLock(self.dir.join("watcher"))
    }

    /// Removes the temporary files that dead runs left in the state dir, and in the node
    /// directories where they staged files. The caller holds the node's lock.
    pub fn sweep(&self, root: &Root) {
        durable::sweep(&self.dir);
        self.originals().sweep();
        for dir in Workspace::sweep(&self.dir) {
            sweep_staging_dirs(&root.follow(&dir));
        }
    }
}
