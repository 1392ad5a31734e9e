//! One folder of the originals. Each item is a JSON description and, for a regular file, its bytes.
//!
//! The description has the path, type, mode, owner, link target, time and reason. Its `order` says
//! which item is newer, even if the clock was set back.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::claim::BackupKind;
use super::entry::{Entry, EntryKind};
use super::{json, older};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Context, Digest, Result, TEMP_PREFIX, any_path, base_name, clock, file, if_present,
    is_config_name, names_in, text,
};

const DIR_MODE: u32 = 0o700;

/// The description of one saved file.
pub struct Item {
    pub path: PathBuf,
    pub entry: Entry,
    /// If true, the item is never put back, even if it lies in `first/`.
    pub belongs_in_later: bool,
    /// When it was saved, in Unix seconds.
    pub time: u64,
    pub reason: String,
    /// Higher for an item that was saved later.
    pub order: u64,
}

/// An `Item` as JSON. We write every field, and `older.rs` fills in those that a file lacks.
#[derive(Deserialize, Serialize)]
struct StoredItem {
    #[serde(with = "any_path")]
    path: PathBuf,
    entry: Entry,
    /// We always write false. Release 0.3.0 takes a description without this field for damaged.
    newcomer: bool,
    time: Option<u64>,
    reason: Option<String>,
    order: Option<u64>,
}

impl Item {
    /// Reads the file `description`, if it is there.
    pub fn read(description: &Path) -> Result<Option<Self>> {
        let Some(stored) = json::read::<StoredItem>(description)? else {
            return Ok(None);
        };
        let (time, order) = older::saving_time_and_order(stored.time, stored.order, description)?;
        Ok(Some(Self {
            path: stored.path,
            entry: stored.entry,
            belongs_in_later: stored.newcomer,
            time,
            reason: older::saving_reason(stored.reason),
            order,
        }))
    }
}

pub struct Folder {
    pub dir: PathBuf,
    backup: BackupKind,
}

impl Folder {
    pub fn new(originals: &Path, backup: BackupKind) -> Self {
        Self {
            dir: originals.join(backup.to_string()),
            backup,
        }
    }

    /// The file that describes the item for `path`. For a config in `later/` its name has a tag,
    /// because release 0.3.0 saves it under that name, and each must replace the other's copy.
    pub fn description(&self, path: &Path) -> PathBuf {
        let tag = if self.backup == BackupKind::Later && is_config_name(&base_name(path)) {
            ".latest"
        } else {
            ""
        };
        self.dir.join(format!("{}{tag}.json", item_name(path)))
    }

    pub fn bytes(&self, path: &Path, digest: Digest) -> PathBuf {
        self.dir
            .join(format!("{}.{}", item_name(path), digest.short()))
    }

    pub fn descriptions(&self) -> Result<Vec<PathBuf>> {
        let files = names_in(&self.dir)?
            .into_iter()
            .map(|name| self.dir.join(name));
        Ok(files
            .filter(|file| {
                file.extension()
                    .is_some_and(|extension| extension == "json")
            })
            .collect())
    }

    pub fn has(&self, path: &Path) -> Result<bool> {
        let description = self.description(path);
        description.try_exists().doing("inspect", &description)
    }

    /// The item for `path`, if there is one and its description is whole.
    pub fn get(&self, path: &Path) -> Result<Option<Item>> {
        json::unless_damaged(Item::read(&self.description(path)))
    }

    /// What cannot be read is passed over, since it must not keep another file from being saved.
    pub fn highest_order(&self) -> u64 {
        let order = |description: &PathBuf| Some(Item::read(description).ok()??.order);
        let descriptions = self.descriptions().unwrap_or_default();
        descriptions.iter().filter_map(order).max().unwrap_or(0)
    }

    /// Saves `entry`, which stood at the node's `path` and can be read at `real`.
    pub fn put(
        &self,
        path: &Path,
        real: &Path,
        entry: &Entry,
        reason: &str,
        order: u64,
    ) -> Result<()> {
        durable::create_dir(&self.dir, DIR_MODE)?;
        let mut entry = entry.clone();
        if entry.digest().is_some() {
            // What has gone meanwhile is not displaced.
            let Some(source) = if_present(file::open_regular(real)).doing("read", real)? else {
                return Ok(());
            };
            durable::check_room(
                &self.dir,
                source.metadata().doing("inspect", real)?.blocks() * 512,
            )?;

            let temp = self.dir.join(format!("{TEMP_PREFIX}{}", item_name(path)));
            let copied = self.copy_in(path, &temp, source, real);
            durable::discard(&temp);
            entry.form = EntryKind::File(copied?);
        }
        let (time, reason) = (Some(clock::unix_time()), Some(reason.into()));
        json::write(
            &self.description(path),
            &StoredItem {
                path: path.into(),
                entry,
                newcomer: false,
                time,
                reason,
                order: Some(order),
            },
        )
    }

    fn copy_in(&self, path: &Path, temp: &Path, source: fs::File, real: &Path) -> Result<Digest> {
        let mut file = NewFile::create(temp)?;
        let digest = file.copy_hashed(source, real)?;
        file.finish()?;
        fs::rename(temp, self.bytes(path, digest)).doing("save", temp)?;
        durable::sync(&self.dir)?;
        Ok(digest)
    }

    pub fn remove(&self, item: &Item) -> Result<()> {
        durable::remove(&self.description(&item.path))?;
        match item.entry.digest() {
            Some(digest) => durable::remove(&self.bytes(&item.path, digest)),
            None => Ok(()),
        }
    }

    /// Moves the item for `path`, if there is one, to `later`, where it takes no other's place.
    pub fn demote(&self, path: &Path, later: &Self) -> Result<()> {
        if !self.has(path)? {
            return Ok(());
        }
        durable::create_dir(&later.dir, DIR_MODE)?;

        let digest = self.get(path)?.and_then(|item| item.entry.digest());
        if let Some(digest) = digest {
            let bytes = self.bytes(path, digest);
            if_present(fs::rename(&bytes, later.bytes(path, digest))).doing("move", &bytes)?;
        }
        let tag = digest.map_or(self.backup.to_string(), |digest| digest.short());
        let description = self.description(path);
        fs::rename(
            &description,
            later.dir.join(format!("{}.{tag}.json", item_name(path))),
        )
        .doing("move", &description)?;
        durable::sync(&later.dir)?;
        durable::sync(&self.dir)
    }

    /// Keeps the newest items that fit, and returns the paths of the others. Small ones come first,
    /// so that no drifted plugin pushes out the only copy of a config.
    pub fn trim(&self, max_items: usize, max_bytes: u64) -> Result<Vec<PathBuf>> {
        let mut items = Vec::new();
        for description in self.descriptions()? {
            let Some(item) = json::unless_damaged(Item::read(&description))? else {
                continue;
            };
            let order = item.order;
            let bytes = item
                .entry
                .digest()
                .map(|digest| self.bytes(&item.path, digest));
            let size = match &bytes {
                Some(bytes) => if_present(fs::metadata(bytes))
                    .doing("inspect", bytes)?
                    .map_or(0, |file| file.len()),
                None => 0,
            };
            let files: Vec<PathBuf> = bytes.into_iter().chain([description]).collect();
            items.push((
                (size > text::MAX_FILE_BYTES, Reverse(order)),
                size,
                item.path,
                files,
            ));
        }
        items.sort();

        let (mut kept, mut dropped) = (BTreeSet::new(), Vec::new());
        let (mut items_left, mut bytes_left) = (max_items, max_bytes);
        for (_, size, path, files) in items {
            if items_left == 0 || size > bytes_left {
                dropped.push(path);
                continue;
            }
            items_left -= 1;
            bytes_left -= size;
            kept.extend(files);
        }

        for file in names_in(&self.dir)?
            .into_iter()
            .map(|name| self.dir.join(name))
        {
            if !kept.contains(&file) {
                durable::discard(&file);
            }
        }
        Ok(dropped)
    }
}

/// Unique to the path, and recognisable to a person.
fn item_name(path: &Path) -> String {
    let plain = |character: char| {
        if character.is_ascii_alphanumeric() || character == '-' {
            character
        } else {
            '_'
        }
    };
    let name: String = base_name(path).chars().take(64).map(plain).collect();
    format!(
        "{name}.{}",
        Digest::of(path.as_os_str().as_encoded_bytes()).short()
    )
}
