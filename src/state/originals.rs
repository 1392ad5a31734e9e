//! The originals: what we displaced, readable without the record.
//!
//! `first/` holds what stood at a path before we took it, and is never collected. `later/` holds
//! the latest foreign version of each path, within a cap. Each item is a JSON description and,
//! for a regular file, its bytes beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::entry::{AnyPath, Entry, Form, any_path};
use super::json;
use crate::error::{Context, Error, Kind, Result, if_present};
use crate::model::digest::Digest;
use crate::model::names::{TEMP_PREFIX, base_name, parent};
use crate::sys::durable::{self, NewFile};
use crate::sys::file;
use crate::sys::root::names_in;

const FIRST: &str = "first";
const LATER: &str = "later";
const LATER_MOST_BYTES: u64 = 256 << 20;
const LATER_MOST_ITEMS: usize = 128;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Original {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub entry: Entry,
    /// A config that appeared after our first install, which `--restore` does not bring back.
    pub newcomer: bool,
}

/// What has no file to describe it.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
struct Ledger {
    /// Paths where nothing stood when we took them.
    vacant: BTreeSet<PathBuf>,
    /// The names in each conf dir before our first config for it.
    listings: BTreeMap<PathBuf, BTreeSet<String>>,
    /// What a change has claimed but not yet committed.
    provisional: Vec<AnyPath>,
    #[serde(flatten)]
    unknown: super::record::Unknown,
}

pub struct Originals {
    dir: PathBuf,
    ledger: Ledger,
    ledger_on_disk: Ledger,
}

impl Originals {
    pub(super) fn open(dir: PathBuf) -> Self {
        let ledger: Ledger = json::read_or_default(&dir.join("ledger.json"));
        Self { dir, ledger_on_disk: ledger.clone(), ledger }
    }

    /// Whether we know what stood at `path` before us.
    pub fn knows(&self, path: &Path) -> bool {
        self.ledger.vacant.contains(path) || self.description(FIRST, path).exists()
    }

    pub fn first(&self, path: &Path) -> Result<Option<Original>> {
        json::read(&self.description(FIRST, path))
    }

    /// Every path that we took or retired, with what stood there before our first install.
    pub fn before_us(&self) -> Result<BTreeMap<PathBuf, Option<Entry>>> {
        let mut paths: BTreeMap<_, _> = self.ledger.vacant.iter().map(|path| (path.clone(), None)).collect();
        for description in self.descriptions(FIRST)? {
            let original = json::read::<Original>(&description)?.filter(|original| !original.newcomer);
            paths.extend(original.map(|original| (original.path, Some(original.entry))));
        }
        Ok(paths)
    }

    /// The files that may hold these bytes of `path`.
    pub fn copies(&self, path: &Path, digest: Digest) -> [PathBuf; 2] {
        [FIRST, LATER].map(|class| self.bytes(class, path, digest))
    }

    pub fn note_vacant(&mut self, path: &Path) {
        if !self.knows(path) {
            self.ledger.vacant.insert(path.into());
        }
    }

    /// Marks the paths that a change is about to take for the first time. Should it fail, they go on
    /// changing without us, and what we noted about them would be false.
    pub fn claim<'a>(&mut self, paths: impl Iterator<Item = &'a Path>) {
        let new: Vec<AnyPath> = paths
            .filter(|path| !self.knows(path) && !self.ledger.listings.contains_key(*path))
            .map(|path| AnyPath(path.into()))
            .collect();
        self.ledger.provisional.extend(new);
    }

    /// The claims stand.
    pub fn confirm(&mut self) {
        self.ledger.provisional.clear();
    }

    /// Gives up the claims of a change that did not happen. Its copies count as later versions.
    pub fn disclaim(&mut self) -> Result<()> {
        for AnyPath(path) in std::mem::take(&mut self.ledger.provisional) {
            self.ledger.vacant.remove(&path);
            self.ledger.listings.remove(&path);
            let Some(original) = self.first(&path)? else { continue };
            durable::create_dir(&self.dir.join(LATER), 0o700)?;
            let bytes = original.entry.digest().map(|digest| self.copies(&path, digest));
            for [from, to] in bytes.into_iter().chain([[FIRST, LATER].map(|class| self.description(class, &path))]) {
                if_present(fs::rename(&from, to)).doing("move", &from)?;
            }
            durable::sync(&self.dir.join(FIRST))?;
        }
        self.flush()
    }

    pub fn note_listing(&mut self, conf_dir: &Path, names: &[std::ffi::OsString]) {
        let names = || names.iter().map(|name| name.to_string_lossy().into_owned()).collect();
        self.ledger.listings.entry(conf_dir.into()).or_insert_with(names);
    }

    /// Saves `entry`, which stood at the node's `path` and can be read at `real`.
    pub fn save(&self, path: &Path, real: &Path, entry: &Entry, is_retired: bool) -> Result<()> {
        if entry.form == Form::Oversized {
            return Err(Error::new(Kind::Obstructed, format!("{} is too large to be saved", path.display()))
                .remedy("move it away"));
        }
        let class = if self.knows(path) { LATER } else { FIRST };
        let is_saved = |class| {
            json::read::<Original>(&self.description(class, path))
                .is_ok_and(|old| old.is_some_and(|old| old.entry == *entry))
        };
        if is_saved(FIRST) || (class == LATER && is_saved(LATER)) {
            return Ok(());
        }
        durable::create_dir(&self.dir.join(class), 0o700)?;
        let mut entry = entry.clone();
        if entry.digest().is_some() {
            let Some(source) = if_present(file::open_regular(real)).doing("read", real)? else { return Ok(()) };
            durable::check_room(&self.dir, source.metadata().doing("inspect", real)?.blocks() * 512)?;
            let temp = self.dir.join(class).join(format!("{TEMP_PREFIX}{}", item_name(path)));
            let copied = self.copy_in(class, path, &temp, |file| file.copy_hashed(source, real));
            durable::discard(&temp);
            entry.form = Form::File(copied?);
        }
        let listing = self.ledger.listings.get(parent(path));
        let newcomer = is_retired && listing.is_some_and(|names| !names.contains(&base_name(path)));
        json::write(&self.description(class, path), &Original { path: path.into(), entry, newcomer })
    }

    fn copy_in(
        &self,
        class: &str,
        path: &Path,
        temp: &Path,
        copy: impl FnOnce(&mut NewFile) -> Result<Digest>,
    ) -> Result<Digest> {
        let mut file = NewFile::create(temp)?;
        let digest = copy(&mut file)?;
        file.finish()?;
        fs::rename(temp, self.bytes(class, path, digest)).doing("save", temp)?;
        durable::sync(parent(temp)).map(|()| digest)
    }

    /// Forgets `path`, whose original is back in place. A later install starts afresh there.
    pub fn release(&mut self, path: &Path) -> Result<()> {
        self.ledger.vacant.remove(path);
        let Some(original) = self.first(path)? else { return Ok(()) };
        durable::remove(&self.description(FIRST, path))?;
        original.entry.digest().map_or(Ok(()), |digest| durable::remove(&self.bytes(FIRST, path, digest)))
    }

    pub fn forget_listings(&mut self) {
        self.ledger.listings.clear();
    }

    /// Writes the ledger, if it changed.
    pub fn flush(&mut self) -> Result<()> {
        if self.ledger != self.ledger_on_disk {
            durable::create_dir(&self.dir, 0o700)?;
            json::write(&self.dir.join("ledger.json"), &self.ledger)?;
            self.ledger_on_disk = self.ledger.clone();
        }
        Ok(())
    }

    pub fn sweep(&self) {
        [self.dir.clone(), self.dir.join(FIRST), self.dir.join(LATER)].iter().for_each(|dir| durable::sweep(dir, None));
    }

    /// Keeps the newest later versions that fit the cap.
    pub fn collect(&self) {
        let mut descriptions = self.descriptions(LATER).unwrap_or_default();
        descriptions
            .sort_by_cached_key(|file| std::cmp::Reverse(fs::metadata(file).and_then(|file| file.modified()).ok()));
        let mut kept = BTreeSet::new();
        let mut room = LATER_MOST_BYTES;
        for description in descriptions.into_iter().take(LATER_MOST_ITEMS) {
            let Ok(Some(original)) = json::read::<Original>(&description) else { continue };
            let bytes = original.entry.digest().map(|digest| self.bytes(LATER, &original.path, digest));
            let size = bytes.as_ref().and_then(|bytes| fs::metadata(bytes).ok()).map_or(0, |bytes| bytes.len());
            if let Some(left) = room.checked_sub(size) {
                room = left;
                kept.extend(bytes.into_iter().chain([description]));
            }
        }
        let later = self.dir.join(LATER);
        let files = names_in(&later).unwrap_or_default().into_iter().map(|name| later.join(name));
        files.filter(|file| !kept.contains(file)).for_each(|file| durable::discard(&file));
    }

    fn descriptions(&self, class: &str) -> Result<Vec<PathBuf>> {
        let dir = self.dir.join(class);
        let files = names_in(&dir)?.into_iter().map(|name| dir.join(name));
        Ok(files.filter(|file| file.extension().is_some_and(|extension| extension == "json")).collect())
    }

    fn description(&self, class: &str, path: &Path) -> PathBuf {
        self.dir.join(class).join(format!("{}.json", item_name(path)))
    }

    fn bytes(&self, class: &str, path: &Path, digest: Digest) -> PathBuf {
        self.dir.join(class).join(format!("{}.{}", item_name(path), digest.short()))
    }
}

/// Unique to the path, and recognisable to a person.
fn item_name(path: &Path) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let name: String = base_name(path).chars().take(64).map(plain).collect();
    format!("{name}.{}", Digest::of(path.as_os_str().as_encoded_bytes()).short())
}
