//! The state dir: record, intent, store, originals and lock.

pub mod entry;
pub mod intent;
mod json;
mod lock;
pub mod notes;
pub mod originals;
pub mod record;
mod spares;
pub mod store;
pub mod workspace;

use std::fs;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use intent::Intent;
pub use lock::Lock;
use notes::{Chained, Contest};
use originals::Originals;
use record::Record;
use store::Store;
use workspace::Workspace;

use crate::error::{Context, Error, Kind, Result};
use crate::settings::Layout;
use crate::sys::durable;

pub const RECORD: &str = "record.json";
pub const INTENT: &str = "intent.json";
pub const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const CHAINED: &str = "chained.json";
const CONTESTS: &str = "contests.json";
const LOCK: &str = "lock";
const DIR_MODE: u32 = 0o700;

pub struct State {
    dir: PathBuf,
}

impl State {
    pub fn of(layout: &Layout) -> Self {
        Self { dir: layout.root.follow(&layout.state_dir) }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn store(&self) -> Store {
        Store { dir: self.dir.join("store") }
    }

    pub fn originals(&self) -> Originals {
        Originals::open(self.dir.join("originals"))
    }

    /// On the store's filesystem, except in a dry run, which writes nothing under a node path.
    pub fn workspace(&self, dry_run: bool) -> Workspace {
        if dry_run {
            Workspace::new(std::env::temp_dir(), DIR_MODE)
        } else {
            Workspace::new(self.dir.clone(), DIR_MODE).with_spares()
        }
    }

    /// Takes the node's lock, and creates the state dir if need be.
    pub fn lock(&self, patience: Duration) -> Result<Lock> {
        let path = self.dir.join(LOCK);
        Lock::wait(&path, patience, || {
            if !path.is_file() {
                durable::create_dir(&self.dir, DIR_MODE)?;
                // The kubelet makes a missing host path with mode 0755. Where it is not ours to
                // close, the files inside are still private.
                let _ = fs::set_permissions(&self.dir, fs::Permissions::from_mode(DIR_MODE));
                let created = fs::File::options().write(true).create_new(true).mode(0o600).open(&path);
                if !path.is_file() {
                    created.doing("create", &path)?;
                }
            }
            Lock::try_take(&path, false)
        })
    }

    pub fn lock_timeout(&self, patience: Duration) -> Error {
        lock::timeout(&self.dir.join(LOCK), patience)
    }

    /// Waits a little for a running change to end, so that a reader does not see it half done.
    pub fn pause_writers(&self) -> Option<Lock> {
        let path = self.dir.join(LOCK);
        path.is_file().then(|| Lock::wait(&path, Duration::from_secs(5), || Lock::try_take(&path, true)).ok())?
    }

    pub fn record(&self) -> Result<Option<Record>> {
        let record: Option<Record> = json::read(&self.dir.join(RECORD))?;
        self.check(RECORD, record.as_ref()).map(|()| record)
    }

    pub fn intent(&self) -> Result<Option<Intent>> {
        let intent: Option<Intent> = json::read(&self.dir.join(INTENT))?;
        self.check(INTENT, intent.as_ref().map(|intent| &intent.record)).map(|()| intent)
    }

    fn check(&self, file: &str, record: Option<&Record>) -> Result<()> {
        if record.is_none_or(Record::is_sound) {
            return Ok(());
        }
        Err(Error::new(
            Kind::StateDamaged,
            format!("{} is damaged: its fields disagree", self.dir.join(file).display()),
        ))
    }

    /// The record as it will be once an unfinished change is finished. A damaged one is none.
    pub fn expected_record(&self) -> Result<Option<Record>> {
        let record = unless_damaged(self.record())?;
        Ok(unless_damaged(self.intent())?.map(|intent| intent.record).or(record))
    }

    /// Moves a damaged file out of the way, and returns where to.
    pub fn set_aside(&self, file: &str) -> Result<PathBuf> {
        let aside = self.dir.join(format!("{file}.damaged"));
        durable::discard(&aside);
        fs::rename(self.dir.join(file), &aside).doing("set aside", &self.dir.join(file))?;
        durable::sync(&self.dir).map(|()| aside)
    }

    pub fn commit(&self, record: &Record) -> Result<()> {
        json::write(&self.dir.join(RECORD), record)
    }

    pub fn begin(&self, intent: &Intent) -> Result<()> {
        json::write(&self.dir.join(INTENT), intent)
    }

    pub fn remove(&self, file: &str) -> Result<()> {
        durable::remove(&self.dir.join(file))
    }

    pub fn chained(&self) -> Vec<Chained> {
        json::read_or_default(&self.dir.join(CHAINED))
    }

    pub fn remember_chained(&self, chained: &[Chained]) -> Result<()> {
        if self.chained() == chained { Ok(()) } else { self.write_note(CHAINED, chained) }
    }

    pub fn contests(&self) -> Vec<Contest> {
        let mut contests: Vec<Contest> = json::read_or_default(&self.dir.join(CONTESTS));
        contests.retain(|contest| contest.until > notes::unix_time());
        contests
    }

    pub fn report_contests(&self, contests: &[Contest]) -> Result<()> {
        self.write_note(CONTESTS, contests)
    }

    fn write_note<T: serde::Serialize>(&self, file: &str, items: &[T]) -> Result<()> {
        if items.is_empty() { self.remove(file) } else { json::write(&self.dir.join(file), &items) }
    }

    /// Removes the debris of dead runs. The caller holds the lock.
    pub fn sweep(&self) {
        durable::sweep(&self.dir, None);
        Workspace::sweep(&self.dir);
        self.originals().sweep();
    }
}

/// Treats a damaged file as a missing one.
fn unless_damaged<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == Kind::StateDamaged => Ok(None),
        other => other,
    }
}
