//! Reads the conf dir as a runtime loads it, within a bound on time and memory.

use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::files::entry_of;
use crate::cni::{self, NetworkConfig, check_plugin_entry};
use crate::node::access::{Node, leads_nowhere};
use crate::node::snapshot::{ConfigContent, ConfigFile, DropIn};
use crate::state::{Entry, EntryKind, SAVED_BYTES_BUDGET};
use crate::sys::{
    Context, Digest, Error, Result, Stamp, file, if_present, is_config_name, names_where,
};

const MAX_CONFIGS: usize = 4096;
/// The bytes of memory that other programs' configs may cost one `ConfigReader`. Once they are used
/// up, further configs are skipped.
const BUDGET: usize = 4 << 20;
/// What each file is charged against the budget, besides its path and its content.
const PER_FILE: usize = 512;
/// Where the kernel will not say who writes, a broken file this young is left to its writer.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

/// A config, and the directory entry that it was read through.
pub struct ConfigAndEntry {
    pub file: ConfigFile,
    pub entry: Result<Option<Entry>>,
}

/// Reads config files, and keeps count of the memory that they cost.
pub struct ConfigReader<'a> {
    node: &'a Node,
    /// What is left of `BUDGET`.
    budget: usize,
}

/// Lists the paths of a conf dir's configs in load order: by bytes, dotfiles included.
pub fn list(node: &Node, conf_dir: &Path) -> Result<Vec<PathBuf>> {
    let names = names_where(&node.root.follow(conf_dir), MAX_CONFIGS, is_config_name)?;
    Ok(names.into_iter().map(|name| conf_dir.join(name)).collect())
}

impl<'a> ConfigReader<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self {
            node,
            budget: BUDGET,
        }
    }

    /// Reads another program's config, or skips it if the budget is used up.
    pub fn read_foreign(&mut self, path: &Path) -> ConfigAndEntry {
        if self.budget == 0 {
            let skipped = Error::io(
                "read",
                path,
                &io::Error::other("there are too many configs"),
            );
            return ConfigAndEntry {
                file: ConfigFile::new(path, ConfigContent::Skipped),
                entry: Err(skipped),
            };
        }
        self.budget = self
            .budget
            .saturating_sub(PER_FILE + 6 * path.as_os_str().len());
        let mut found = self.read_ours(path, "");
        let target = self.node.root.follow(path);
        // If the kernel will not say who writes, a valid file counts as finished.
        found.file.has_writer =
            found.file.valid().is_some() && matches!(has_writer(&target), Ok(Some(true)));
        found
    }

    /// Reads the config at `path`, whatever is left of the budget. `text` is what we write there,
    /// and is empty if that is not known.
    pub fn read_ours(&mut self, path: &Path, text: &str) -> ConfigAndEntry {
        match self.read_until_stable(path, text) {
            Ok((file, entry)) => {
                let is_link = matches!(
                    entry,
                    Some(Entry {
                        form: EntryKind::Symlink(_),
                        ..
                    })
                );
                ConfigAndEntry {
                    file: ConfigFile { is_link, ..file },
                    entry: Ok(entry),
                }
            }
            Err(error) => ConfigAndEntry {
                file: ConfigFile::new(path, ConfigContent::Unreadable(error.clone())),
                entry: self.unreadable_entry(path).ok_or(error).map(Some),
            },
        }
    }

    /// Tries once more to read the entry of a config that could not be read. Returns the entry only
    /// if the file is still unreadable. Otherwise the caller reports its first error.
    fn unreadable_entry(&self, path: &Path) -> Option<Entry> {
        self.node
            .entry(path)
            .ok()?
            .filter(|entry| entry.form == EntryKind::Unreadable)
    }

    /// Reads a config and its entry, and tries again if the file changed meanwhile, so that both
    /// describe the same bytes. A file that changes three times counts as being written.
    fn read_until_stable(
        &mut self,
        path: &Path,
        text: &str,
    ) -> Result<(ConfigFile, Option<Entry>)> {
        let real = self.node.root.entry_path(path);
        let inspect = || if_present(fs::symlink_metadata(&real)).doing("read", &real);
        let mut last = None;
        for _ in 0..3 {
            let Some(before) = inspect()? else {
                return Ok((ConfigFile::new(path, ConfigContent::Absent), None));
            };
            let (file, entry) = self.read_once(path, &before, text)?;
            if inspect()?.is_some_and(|after| Stamp::of(&after) == Stamp::of(&before)) {
                return Ok((file, entry));
            }
            last = entry;
        }
        Ok((ConfigFile::new(path, ConfigContent::BeingWritten), last))
    }

    /// Reads and parses a config once, and charges it to the budget. `metadata` is that of the
    /// directory entry at `path`, with a symlink not followed.
    fn read_once(
        &mut self,
        path: &Path,
        metadata: &Metadata,
        text: &str,
    ) -> Result<(ConfigFile, Option<Entry>)> {
        let (real, target) = (self.node.root.entry_path(path), self.node.root.follow(path));
        let entry = || {
            self.node
                .entries
                .read_if_small(&real, |size| size <= SAVED_BYTES_BUDGET)
        };
        let invalid = |reason: &str| ConfigFile::invalid(path, reason);
        if metadata.is_dir() {
            return Ok((ConfigFile::new(path, ConfigContent::Absent), entry()?));
        }
        if !metadata.is_file() && self.node.regular_file(path)?.is_none() {
            let dangles = metadata.is_symlink()
                && target.metadata().is_err_and(|cause| leads_nowhere(&cause));
            return Ok((
                invalid(if dangles {
                    "is a dangling symlink"
                } else {
                    "is not a regular file"
                }),
                entry()?,
            ));
        }

        let (file, entry, cost) = match file::read(&target) {
            Ok(bytes) => {
                let form = EntryKind::File(Digest::of(&bytes));
                let entry = if metadata.is_file() {
                    Some(entry_of(metadata, form))
                } else {
                    entry()?
                };
                (
                    ConfigFile::parse(path, &bytes, text),
                    entry,
                    NetworkConfig::estimated_memory(&bytes),
                )
            }
            Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
                let is_json = starts_as_object(&target).doing("read", &target)?;
                let file = if is_json {
                    ConfigFile::new(path, ConfigContent::Skipped)
                } else {
                    invalid("is no JSON object")
                };
                // Hashing takes about a thirtieth of the time that parsing does.
                (
                    file,
                    entry()?,
                    (metadata.len().min(SAVED_BYTES_BUDGET) / 32) as usize,
                )
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Ok((ConfigFile::new(path, ConfigContent::Absent), None));
            }
            Err(cause) => return Err(cause).doing("read", &target),
        };
        self.budget = self.budget.saturating_sub(cost);

        // A list with no plugins of its own is finished, since drop-ins may supply them.
        let is_broken =
            matches!(file.content, ConfigContent::Invalid(_)) && file.pluginless_list.is_none();
        if is_broken && is_being_written(&target).doing("read", &target)? {
            return Ok((ConfigFile::new(path, ConfigContent::BeingWritten), entry));
        }
        Ok((file, entry))
    }
}

/// Returns true if a file may be a JSON object: its first 4096 bytes are blank, or start with `{`.
fn starts_as_object(real: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    file::open_regular(real)?
        .take(4096)
        .read_to_end(&mut start)?;
    Ok(start
        .trim_ascii_start()
        .first()
        .is_none_or(|byte| *byte == b'{'))
}

/// Returns true if a program has the file open for writing. Where the kernel will not say, a file
/// that changed within `WRITER_TIMEOUT` counts as being written.
fn is_being_written(real: &Path) -> io::Result<bool> {
    let is_young = || {
        real.metadata()
            .is_ok_and(|found| Stamp::of(&found).age() < WRITER_TIMEOUT)
    };
    Ok(has_writer(real)?.unwrap_or_else(is_young))
}

/// Returns whether a program has the file open for writing, or `None` if the kernel will not say.
fn has_writer(real: &Path) -> io::Result<Option<bool>> {
    // A writer that has just finished may have forked a child, which holds the file until its exec.
    for _ in 0..5 {
        let Some(file) = if_present(file::open_regular(real))? else {
            return Ok(Some(false));
        };
        let is_fresh = Stamp::of(&file.metadata()?).age() < Duration::from_millis(250);
        match file::has_writer(file) {
            Some(true) if is_fresh => std::thread::sleep(Duration::from_millis(10)),
            answer => return Ok(answer),
        }
    }
    Ok(Some(true))
}

/// Reads the `.conf` files in `dir`, which is `<conf dir>/<network name>/`. A regular file in the
/// place of `dir` comes back as one broken drop-in.
pub fn drop_ins(node: &Node, dir: &Path) -> Result<Vec<DropIn>> {
    const MAX_FILES: usize = 32;
    if node.regular_file(dir)?.is_some() {
        let plugin = Err("is a file named like the network".into());
        return Ok(vec![DropIn {
            path: dir.into(),
            plugin,
        }]);
    }

    let mut files = Vec::new();
    for name in names_where(&node.root.follow(dir), MAX_FILES, |name| {
        name.ends_with(".conf")
    })? {
        let path = dir.join(name);
        let real = node.root.follow(&path);
        let plugin = match file::read(&real) {
            Ok(bytes) => cni::parse_json_within(&bytes, cni::MAX_FOREIGN_VALUES),
            Err(_) if real.is_dir() => continue,
            Err(cause) if file::is_unsuitable(&cause) || leads_nowhere(&cause) => {
                Err(format!("cannot be read: {cause}"))
            }
            Err(cause) => return Err(cause).doing("read", &real),
        };
        let plugin = plugin.and_then(|plugin| check_plugin_entry(&plugin).map(|()| plugin));
        files.push(DropIn { path, plugin });
    }
    Ok(files)
}
