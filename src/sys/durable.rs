//! The one place that writes durably: synced files, synced directories and atomic renames.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::libc;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, eaccess};

use super::cgroup;
use super::digest::{CHUNK, Digest, Hasher};
use super::error::{Context, Result, if_present};
use super::names::{TEMP_PREFIX, parent};
use super::root::names_where;

/// Write-back starts after every this many bytes, so the final sync has little left to do.
const WRITE_BACK_BYTES: u64 = 1 << 20;
/// The most bytes of a short-lived file that may stay in memory unwritten. Any real archive fits.
const MAX_DIRTY: u64 = 128 << 20;

/// A file that is being written for the first time. Its pages go to the disk as it grows, and
/// `finish` makes it durable.
pub struct NewFile {
    file: File,
    path: PathBuf,
    length: u64,
    /// The offset up to which write-back has been started.
    written_back: u64,
    /// Write-back does not start while the file is shorter than this.
    may_stay_dirty: u64,
}

impl NewFile {
    /// Creates `path`, which must not exist, so nothing is ever written through a link.
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self::from_file(
            open_new(path).doing("create", path)?,
            path.into(),
        ))
    }

    /// Creates a file in `dir`, with a random name between `prefix` and `suffix`.
    pub fn create_unique(dir: &Path, prefix: &str, suffix: &str) -> Result<Self> {
        let (path, file) = make_unique(dir, prefix, suffix, open_new);
        Ok(Self::from_file(file.doing("create", &path)?, path))
    }

    /// Reopens a file whose content is complete, so that it can get its mode and be synced. It
    /// cannot be written to.
    pub fn resume(path: &Path) -> Result<Self> {
        Ok(Self::from_file(
            File::open(path).doing("open", path)?,
            path.into(),
        ))
    }

    fn from_file(file: File, path: PathBuf) -> Self {
        Self {
            file,
            path,
            length: 0,
            written_back: 0,
            may_stay_dirty: 0,
        }
    }

    /// Marks the file as one that will be thrown away, so that it costs the disk no write where
    /// memory allows. Write-back starts only at an eighth of the memory limit, or at `MAX_DIRTY`.
    pub fn short_lived(self) -> Self {
        let may_stay_dirty = cgroup::memory_limit().map_or(0, |limit| (limit / 8).min(MAX_DIRTY));
        Self {
            may_stay_dirty,
            ..self
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns how many bytes have been written.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Appends `bytes` to the file.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).doing("write", &self.path)?;
        self.advance(bytes.len() as u64);
        Ok(())
    }

    /// Appends the rest of `source`. The copy is made inside the kernel, which reflinks where the
    /// filesystem can.
    pub fn copy(&mut self, source: &File) -> Result<()> {
        loop {
            match io::copy(&mut source.take(WRITE_BACK_BYTES), &mut self.file)
                .doing("write", &self.path)?
            {
                0 => return Ok(()),
                count => self.advance(count),
            }
        }
    }

    /// Appends the rest of `source`, and returns the digest of the very bytes that were written.
    /// Long runs of zeros become holes, so a sparse file takes no more room than it did.
    /// `source_path` is only for errors.
    pub fn copy_hashed(&mut self, mut source: impl Read, source_path: &Path) -> Result<Digest> {
        let mut hasher = Hasher::default();
        let mut buffer = vec![0; CHUNK];
        loop {
            let count = source.read(&mut buffer).doing("read", source_path)?;
            if count == 0 {
                self.file.set_len(self.length).doing("write", &self.path)?;
                return Ok(hasher.digest());
            }
            hasher.update(&buffer[..count]);
            if count == CHUNK && buffer.iter().all(|byte| *byte == 0) {
                self.file
                    .seek_relative(count as i64)
                    .doing("write", &self.path)?;
                self.length += count as u64;
            } else {
                self.write(&buffer[..count])?;
            }
        }
    }

    /// Empties the file, so that writing can start again.
    pub fn restart(&mut self) -> Result<()> {
        self.length = 0;
        self.written_back = 0;
        self.file
            .set_len(0)
            .and_then(|()| self.file.rewind())
            .doing("write", &self.path)
    }

    /// Counts newly written bytes, and starts write-back once enough of them have gathered.
    fn advance(&mut self, count: u64) {
        self.length += count;
        if self.length - self.written_back >= WRITE_BACK_BYTES {
            self.start_write_back();
        }
    }

    /// Hands the new pages to the disk without waiting. A memory cgroup can reclaim pages under
    /// write-back, but dirty ones get the process OOM-killed.
    fn start_write_back(&mut self) {
        if self.length < self.may_stay_dirty {
            return;
        }
        // SAFETY: the descriptor is open and no memory is passed. nix has no wrapper for this call.
        // It is only a hint: an error shows again in the sync.
        unsafe {
            libc::sync_file_range(
                self.file.as_raw_fd(),
                self.written_back as i64,
                0,
                libc::SYNC_FILE_RANGE_WRITE,
            )
        };
        self.written_back = self.length;
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        self.file
            .set_permissions(Permissions::from_mode(mode))
            .doing("set the mode of", &self.path)
    }

    /// Sets the mode and, where it differs, the owner. A `gid` of `None` leaves the group as it is.
    pub fn set_access(&self, mode: u32, uid: u32, gid: Option<u32>) -> Result<()> {
        let current = self.file.metadata().doing("inspect", &self.path)?;
        // The mode goes first, since changing it on a file given away needs CAP_FOWNER.
        self.set_mode(mode)?;
        if current.uid() != uid || gid.is_some_and(|gid| gid != current.gid()) {
            fchown(&self.file, Some(uid), gid).doing("set the owner of", &self.path)?;
            // A change of owner clears the set-id bits.
            if mode & 0o6000 != 0 {
                self.set_mode(mode)?;
            }
        }
        Ok(())
    }

    /// Syncs and closes the file. Closing matters, since a file that is open for writing cannot be
    /// executed.
    pub fn finish(self) -> Result<()> {
        self.file.sync_all().doing("sync", &self.path)
    }

    /// Ends the writing without waiting for the disk, and returns the open file.
    pub fn into_unsynced(mut self) -> File {
        self.start_write_back();
        self.file
    }
}

/// Creates a file that only its owner can read and write. Fails if `path` exists.
fn open_new(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

/// Creates a private directory in `dir`, whose name is `prefix` and a random ending. The path is
/// returned even on failure, so that the caller's error can name it.
pub fn create_unique_dir(dir: &Path, prefix: &str) -> (PathBuf, io::Result<()>) {
    make_unique(dir, prefix, "", |path| {
        DirBuilder::new().mode(0o700).create(path)
    })
}

/// Calls `create` with random names until one is free, and returns the last path with its result.
/// The random part has only letters and digits, since a sweep cuts a name at its first dot.
///
/// tempfile's own `tempfile_in` and `tempdir_in` will not do here. They wrap an error so that its
/// errno is lost, and the errno chooses our error's kind and remedy.
fn make_unique<T>(
    dir: &Path,
    prefix: &str,
    suffix: &str,
    create: impl Fn(&Path) -> io::Result<T>,
) -> (PathBuf, io::Result<T>) {
    let mut last_path = dir.to_path_buf();
    let created = tempfile::Builder::new()
        .prefix(prefix)
        .suffix(suffix)
        .rand_bytes(12)
        .disable_cleanup(true)
        .make_in(dir, |path| {
            last_path = dir.join(path.file_name().unwrap_or_default());
            create(&last_path)
        });
    (last_path, created.map(tempfile::NamedTempFile::into_file))
}

/// Syncs a file, or the entries of a directory.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .doing("sync", path)
}

/// Creates a directory with `mode` and its missing parents with 0755, and syncs their entries.
/// Returns the directories that it made, innermost first.
pub fn create_dir(path: &Path, mode: u32) -> Result<Vec<PathBuf>> {
    let missing: Vec<&Path> = path.ancestors().take_while(|dir| !dir.is_dir()).collect();
    let mut made = Vec::new();
    for dir in missing.iter().rev() {
        match DirBuilder::new()
            .mode(if *dir == path { mode } else { 0o755 })
            .create(dir)
        {
            Ok(()) => made.insert(0, dir.to_path_buf()),
            Err(_) if dir.is_dir() => {}
            Err(cause) => return Err(cause).doing("create the directory", dir),
        }
    }
    for dir in missing {
        sync(parent(dir))?;
    }
    Ok(made)
}

/// Replaces `path` atomically and durably. `fill` writes a temporary file beside it, which is
/// synced and then renamed over `path`.
pub fn replace_with(path: &Path, fill: impl FnOnce(&mut NewFile) -> Result<()>) -> Result<()> {
    let mut file = NewFile::create_unique(parent(path), TEMP_PREFIX, ".tmp")?;
    let temp = file.path.clone();
    let written = fill(&mut file)
        .and_then(|()| file.finish())
        .and_then(|()| fs::rename(&temp, path).doing("replace", path));
    if written.is_err() {
        discard(&temp);
    }
    written.and_then(|()| sync(parent(path)))
}

/// Removes a file, if it is there, and syncs its directory.
pub fn remove(path: &Path) -> Result<()> {
    match if_present(fs::remove_file(path)).doing("remove", path)? {
        Some(()) => sync(parent(path)),
        None => Ok(()),
    }
}

/// Removes a temporary file or tree. Errors are ignored, since the next sweep tries again.
pub fn discard(path: &Path) {
    if fs::remove_file(path).is_err() {
        let _ = fs::remove_dir_all(path);
    }
}

/// Removes those of `dirs` that are empty, in the order given.
pub fn remove_if_empty(dirs: &[PathBuf]) {
    for dir in dirs {
        // This fails for a directory that is not empty, which is meant to stay.
        let _ = fs::remove_dir(dir);
    }
}

/// Returns the paths in `dir` that have a temporary name, up to a limit. If `dir` cannot be listed,
/// none are returned, and they wait for the next sweep.
pub fn temporary_paths(dir: &Path) -> Vec<PathBuf> {
    const MAX_AT_ONCE: usize = 4096;
    let names =
        names_where(dir, MAX_AT_ONCE, |name| name.starts_with(TEMP_PREFIX)).unwrap_or_default();
    names.into_iter().map(|name| dir.join(name)).collect()
}

/// Removes the temporary files and trees in one directory of the state dir. The caller must hold
/// the state dir's lock.
pub fn sweep(dir: &Path) {
    for temp in temporary_paths(dir) {
        discard(&temp);
    }
}

/// Renames `staged` onto `target`, and exchanges the two if `target` exists. Returns true if the
/// old target is then at `staged`.
///
/// Returns false if there was no target, or if an exchange was impossible and a plain rename has
/// overwritten it.
pub fn swap_in(staged: &Path, target: &Path) -> Result<bool> {
    let rename = |flags| renameat2(AT_FDCWD, staged, AT_FDCWD, target, flags);
    let swapped = match rename(RenameFlags::RENAME_NOREPLACE) {
        Err(Errno::EEXIST) => rename(RenameFlags::RENAME_EXCHANGE).map(|()| true),
        other => other.map(|()| false),
    };
    match swapped {
        // The filesystem or a seccomp filter lacks the flags, or the target went between the two
        // calls.
        Err(Errno::EINVAL | Errno::ENOSYS | Errno::EOPNOTSUPP | Errno::EPERM | Errno::ENOENT) => {
            rename_over(staged, target)
                .map(|()| false)
                .doing("replace", target)
        }
        other => other.doing("replace", target),
    }
}

/// Renames `from` onto `to`, even if one is a file and the other a directory. No single call can do
/// that, so `to` is then removed first. A directory at `to` must be empty.
pub fn rename_over(from: &Path, to: &Path) -> io::Result<()> {
    let Err(cause) = fs::rename(from, to) else {
        return Ok(());
    };
    match cause.kind() {
        io::ErrorKind::NotADirectory => fs::remove_file(to)?,
        io::ErrorKind::IsADirectory => fs::remove_dir(to)?,
        _ => return Err(cause),
    }
    fs::rename(from, to)
}

/// Returns `path` if it exists, and otherwise its nearest ancestor that does.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(path)
}

/// Fails unless we may write in `dir` or, if it is missing, in its nearest existing ancestor.
/// Nothing is written to find out.
pub fn check_writable(dir: &Path) -> Result<()> {
    let existing = nearest_existing(dir);
    let access = if existing.is_dir() {
        eaccess(existing, AccessFlags::W_OK | AccessFlags::X_OK)
    } else {
        Err(Errno::ENOTDIR)
    };
    access.doing("write to", dir)
}

/// Returns true if `path` is, or would be made, on a filesystem that is mounted `noexec`.
pub fn is_noexec(path: &Path) -> bool {
    statvfs(nearest_existing(path)).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC))
}

/// Fails if `bytes` would not fit in `dir`, so that a copy does not fill the disk only to fail.
pub fn check_room(dir: &Path, bytes: u64) -> Result<()> {
    let disk = statvfs(nearest_existing(dir)).doing("inspect", dir)?;
    // Some filesystems report a size of zero, which says nothing about their room.
    let fits = disk.blocks() == 0
        || bytes / (disk.fragment_size() as u64).max(1) <= disk.blocks_free() as u64;
    if fits {
        Ok(())
    } else {
        Err(Errno::ENOSPC).doing("write to", dir)
    }
}
