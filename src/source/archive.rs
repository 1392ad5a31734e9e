//! Unpacks the plugins of a verified archive into a workspace.
//!
//! One thread inflates and reads the tar stream while another hashes and writes, and a third syncs.
//! No name in the archive ever becomes a path: files are stored by digest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use tar::{Archive, Entry, EntryType, PaxExtensions};

use super::decompress::{MOST_BYTES, Stream, TOO_LARGE};
use super::members::{self, Member, Members};
use crate::error::{Error, Kind, Result};
use crate::model::arch::is_program;
use crate::model::digest::{Digest, Hasher};
use crate::state::workspace::Workspace;
use crate::sys::{durable, parallel};

const MOST_MEMBERS: usize = 1000;
const MOST_EXTENSION_BYTES: u64 = 64 * 1024;
const TAR_BLOCK: u64 = 512;
const BUFFER_BYTES: usize = 256 * 1024;
const BUFFERS: usize = 6;

pub type OnProgram<'a> = &'a (dyn Fn(&str, Digest) + Sync);

/// Part of a program, on its way to the writer.
struct Piece {
    buffer: Vec<u8>,
    length: usize,
    /// The program's base name, on its last piece.
    ends: Option<String>,
}

/// The reader's end of the pipeline. The buffers go round, which bounds memory.
struct Outlet {
    pieces: SyncSender<Piece>,
    free: Receiver<Vec<u8>>,
    programs: usize,
}

/// What extension headers say about the member that follows them.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    bytes: u64,
    count: usize,
}

/// Returns the plugins by name. `what` names the archive in errors, and `on_program` hears of each
/// program as soon as it is in the workspace.
pub fn unpack(
    file: File,
    what: &str,
    workspace: &Workspace,
    on_program: OnProgram<'_>,
) -> Result<BTreeMap<String, Digest>> {
    let (pieces, incoming) = sync_channel(BUFFERS);
    let (recycle, free) = sync_channel(BUFFERS);
    for _ in 0..BUFFERS {
        // Here and below, a send fails only if the other thread has ended, and joining it tells why.
        let _ = recycle.send(vec![0; BUFFER_BYTES]);
    }
    let (members, digests) = std::thread::scope(|scope| {
        let (written, unsynced) = channel();
        let on_written = move |name: &str, digest| {
            on_program(name, digest);
            let _ = written.send(digest);
        };
        let syncer = parallel::spawn(scope, move || keep_disk_busy(&unsynced, workspace))?;
        let writer = parallel::spawn(scope, move || write_programs(&incoming, &recycle, workspace, &on_written))?;
        let members = read_archive(file, Outlet { pieces, free, programs: 0 });
        // A failure of the writer comes first, since it also fails the reader.
        let digests = parallel::join(writer)?;
        parallel::join(syncer).map(|()| (members, digests))
    })?;

    let members = members.map_err(|cause| blame(what, &cause))?;
    members.plugins(&digests).map_err(|reason| invalid(what, &reason))
}

/// An error of the kernel's is about our copy of the archive. Any other is about what it holds.
fn blame(what: &str, cause: &io::Error) -> Error {
    let operation = format!("read the scratch copy of {what}");
    if let Some(error) = Error::of_machine(&operation, cause) {
        return error;
    }
    if cause.raw_os_error().is_some() {
        return Error::new(Kind::Io, format!("cannot {operation}: {cause}"))
            .remedy("check the disk and the kernel log, then run again");
    }
    invalid(what, &cause.to_string())
}

fn invalid(what: &str, reason: &str) -> Error {
    Error::new(Kind::InvalidArchive, format!("{what} is refused: {reason}"))
        .remedy("use the upstream archive, or repack the plugins with `tar -czf`")
}

/// Syncs the newest program, again and again. That empties the disk's own cache as it fills, which
/// would otherwise all be left to the syncs of the commit.
fn keep_disk_busy(written: &Receiver<Digest>, workspace: &Workspace) -> Result<()> {
    let newest = written.iter().map(|digest| written.try_iter().last().unwrap_or(digest));
    // An error must count here: the kernel does not report it to a later sync again.
    newest.filter_map(|digest| workspace.blob(digest)).try_for_each(|blob| durable::sync(&blob))
}

fn write_programs(
    pieces: &Receiver<Piece>,
    recycle: &SyncSender<Vec<u8>>,
    workspace: &Workspace,
    on_program: OnProgram<'_>,
) -> Result<Vec<Digest>> {
    let mut digests = Vec::new();
    let mut open = None;
    for Piece { buffer, length, ends } in pieces {
        let (mut draft, mut hasher) = match open.take() {
            Some(open) => open,
            None => (workspace.draft()?, Hasher::default()),
        };
        hasher.update(&buffer[..length]);
        draft.file.write(&buffer[..length])?;
        let _ = recycle.send(buffer);
        if let Some(name) = ends {
            let digest = hasher.digest();
            digests.push(digest);
            workspace.keep(draft, digest)?;
            on_program(&name, digest);
        } else {
            open = Some((draft, hasher));
        }
    }
    Ok(digests)
}

fn read_archive(file: File, mut outlet: Outlet) -> io::Result<Members> {
    let mut archive = Archive::new(Stream::open(file)?);
    let members = read_members(&mut archive, &mut outlet);
    let mut stream = archive.into_inner();
    let truncated = || refusal("it is truncated");
    let explain = |error: io::Error| if error.kind() == io::ErrorKind::UnexpectedEof { truncated() } else { error };
    match members {
        Err(error) if error.raw_os_error().is_some() => Err(error),
        Err(error)
            if error.kind() != io::ErrorKind::UnexpectedEof
                && error.kind() != io::ErrorKind::InvalidData
                && stream.position <= TAR_BLOCK =>
        {
            Err(refusal(format!("it is not a tar archive, or its start is damaged ({error})")))
        }
        // The stream ended before tar's end marker.
        _ if stream.has_ended => Err(truncated()),
        // Reading to the end checks gzip's own trailer.
        members => members.and_then(|members| io::copy(&mut stream, &mut io::sink()).map(|_| members)).map_err(explain),
    }
}

fn read_members(archive: &mut Archive<Stream>, outlet: &mut Outlet) -> io::Result<Members> {
    let mut members = Members::default();
    let mut extensions = Extensions::default();
    let mut count = 0;
    // In raw mode extension headers come to us, rather than into memory without bound.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        if extensions.absorb(&mut entry)? {
            continue;
        }
        count += 1;
        if count > MOST_MEMBERS {
            return Err(refusal("it has more than the limit of 1,000 members"));
        }
        if entry.raw_file_position().saturating_add(entry.size()) > MOST_BYTES {
            return Err(refusal(TOO_LARGE));
        }
        let Extensions { path, link, .. } = std::mem::take(&mut extensions);
        let name = String::from_utf8_lossy(&path.unwrap_or_else(|| entry.path_bytes().into())).into_owned();
        let target =
            String::from_utf8_lossy(&link.or_else(|| entry.link_name_bytes().map(Into::into)).unwrap_or_default())
                .into_owned();
        let path = members::path(&name).map_err(refusal)?;
        let member = match entry.header().entry_type() {
            EntryType::Directory => continue,
            EntryType::Regular if name.ends_with('/') => continue,
            EntryType::Regular | EntryType::Continuous => {
                Ok(outlet.send(&mut entry, path.last().map_or("", String::as_str))?)
            }
            EntryType::Symlink => members::link(&path, &path[..path.len().saturating_sub(1)], &target),
            EntryType::Link => members::link(&path, &[], &target),
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                Err(format!("the member {name} is a device or FIFO"))
            }
            other => Err(format!("the member {name} has the unsupported type {other:?}")),
        };
        member.and_then(|member| members.add(path, member)).map_err(refusal)?;
    }
    Ok(members)
}

fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

impl Extensions {
    /// Takes `entry` in if it is an extension header.
    fn absorb(&mut self, entry: &mut Entry<'_, Stream>) -> io::Result<bool> {
        let kind = entry.header().entry_type();
        if !matches!(
            kind,
            EntryType::GNULongName | EntryType::GNULongLink | EntryType::XHeader | EntryType::XGlobalHeader
        ) {
            return Ok(false);
        }
        self.bytes = self.bytes.saturating_add(entry.size());
        self.count += 1;
        if self.bytes > MOST_EXTENSION_BYTES || self.count as u64 > MOST_EXTENSION_BYTES / TAR_BLOCK {
            return Err(refusal("a member has more than the limit of 64 KiB of header extensions"));
        }
        let mut data = Vec::new();
        entry.read_to_end(&mut data)?;
        let until_nul = || data.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
        match kind {
            EntryType::GNULongName => self.path = until_nul(),
            EntryType::GNULongLink => self.link = until_nul(),
            // A binary extended attribute, as macOS writes, may not parse. We need none of them.
            EntryType::XHeader => PaxExtensions::new(&data)
                .flatten()
                .try_for_each(|record| self.note(record.key_bytes(), record.value_bytes()))?,
            _ => {}
        }
        Ok(true)
    }

    fn note(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.link = Some(value.into()),
            b"size" if String::from_utf8_lossy(value).parse().is_ok_and(|size: u64| size > MOST_BYTES) => {
                return Err(refusal(TOO_LARGE));
            }
            _ if key.starts_with(b"GNU.sparse.") => return Err(refusal("it has a sparse member")),
            _ => {}
        }
        Ok(())
    }
}

impl Outlet {
    /// Passes the member to the writer if its content shows it to be a program.
    fn send(&mut self, entry: &mut Entry<'_, Stream>, name: &str) -> io::Result<Member> {
        let mut left = entry.size();
        let mut magic = [0; 4];
        let magic = &mut magic[..left.min(4) as usize];
        entry.read_exact(magic)?;
        if !is_program(magic) {
            return Ok(Member::Other);
        }
        let mut content = (&*magic).chain(entry);
        while left > 0 {
            let mut buffer = self.free.recv().map_err(io::Error::other)?;
            let length = left.min(BUFFER_BYTES as u64) as usize;
            content.read_exact(&mut buffer[..length])?;
            left -= length as u64;
            self.pieces
                .send(Piece { buffer, length, ends: (left == 0).then(|| name.into()) })
                .map_err(|_| io::Error::other("the writer has stopped"))?;
        }
        self.programs += 1;
        Ok(Member::Program(self.programs - 1))
    }
}

#[cfg(test)]
#[path = "archive_tests.rs"]
mod tests;
