//! Unpacks the plugins of a verified archive into a workspace.
//!
//! One thread inflates and reads the archive while another hashes and writes, and a third copies
//! ahead and syncs. No name in the archive ever becomes a path: files are stored by digest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use super::decompress::{MAX_BYTES, TOO_LARGE};
use super::members::Members;
use super::pipeline::{BUFFER_BYTES, Chunk, ChunkSender, refusal};
use super::{tar, zip};
use crate::state::Workspace;
use crate::sys::{Digest, Error, ErrorKind, Hasher, Result, durable, is_program, parallel};

const BUFFERS: usize = 6;

/// What the caller wants of an archive's programs.
#[derive(Clone, Copy)]
pub struct UnpackOptions<'a> {
    /// Any other is only hashed. If a wanted name is a link to it, the store is refilled with all.
    pub is_wanted: &'a (dyn Fn(&str) -> bool + Sync),
    /// Hears of each as soon as it is in the workspace.
    pub on_program: &'a (dyn Fn(&str, Digest) + Sync),
    /// Set if the file may be one program itself, which then has this name.
    pub bare_name: Option<&'a str>,
}

impl UnpackOptions<'_> {
    pub const ALL: Self = Self {
        is_wanted: &|_| true,
        on_program: &|_, _| {},
        bare_name: None,
    };
}

/// Returns the plugins by name. `what` names the archive in errors.
pub fn unpack(
    file: File,
    what: &str,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<BTreeMap<String, Digest>> {
    let (pieces, incoming) = sync_channel(BUFFERS);
    let (recycle, free) = sync_channel(BUFFERS);
    for _ in 0..BUFFERS {
        // Here and below, a send fails only if the other thread has ended, and joining it tells
        // why.
        let _ = recycle.send(vec![0; BUFFER_BYTES]);
    }
    let (members, digests) = std::thread::scope(|scope| {
        let (written, unsynced) = channel();
        let on_written = move |name: &str, digest| drop(written.send((name.to_owned(), digest)));
        let syncer = parallel::spawn(scope, move || {
            hand_on_and_sync(&unsynced, workspace, options)
        })?;
        let writer = parallel::spawn(scope, move || {
            write_programs(
                &incoming,
                &recycle,
                workspace,
                UnpackOptions {
                    on_program: &on_written,
                    ..options
                },
            )
        })?;
        let members = read(file, options.bare_name, ChunkSender::new(pieces, free));
        // A failure of the writer comes first, since it also fails the reader.
        let digests = parallel::join(writer)?;
        parallel::join(syncer).map(|()| (members, digests))
    })?;

    let members = members.map_err(|cause| blame(what, &cause))?;
    members
        .plugins(&digests)
        .map_err(|reason| invalid(what, &reason))
}

/// Tells the format by the content, since a URL need not have an extension.
fn read(mut file: File, bare_name: Option<&str>, mut outlet: ChunkSender) -> io::Result<Members> {
    let mut start = Vec::new();
    file.rewind()?;
    (&file).take(4).read_to_end(&mut start)?;
    file.rewind()?;

    if zip::is_zip(&start) {
        return zip::read(file, outlet);
    }
    let (Some(name), true) = (bare_name, is_program(&start)) else {
        return tar::read(file, outlet);
    };
    let size = file.metadata()?.len();
    if size > MAX_BYTES {
        return Err(refusal(TOO_LARGE));
    }
    let mut members = Members::default();
    members
        .add(vec![name.into()], outlet.send(&mut file, size, name)?)
        .map_err(refusal)?;
    Ok(members)
}

/// An error of the kernel's is about our copy of the archive. Any other is about what it holds.
fn blame(what: &str, cause: &io::Error) -> Error {
    let operation = format!("read the scratch copy of {what}");
    if let Some(error) = Error::of_machine(&operation, cause) {
        return error;
    }
    if cause.raw_os_error().is_some() {
        return Error::new(ErrorKind::Io, format!("cannot {operation}: {cause}"))
            .remedy("check the disk and the kernel log, then run again");
    }
    invalid(what, &cause.to_string())
}

fn invalid(what: &str, reason: &str) -> Error {
    Error::new(
        ErrorKind::InvalidArchive,
        format!("{what} is refused: {reason}"),
    )
    .remedy("use the upstream archive, or repack the plugins with `tar -czf`")
}

/// Tells the caller of each program, here, where that holds up no inflating. In between it syncs
/// the newest, which empties the disk's own cache as it fills. That would otherwise all be left to
/// the syncs of the commit.
fn hand_on_and_sync(
    written: &Receiver<(String, Digest)>,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<()> {
    for first in written {
        let mut newest = first.1;
        for (name, digest) in [first].into_iter().chain(written.try_iter()) {
            (options.on_program)(&name, digest);
            newest = digest;
        }
        // An error must count here: the kernel does not report it to a later sync again.
        if let Some(blob) = workspace.blob(newest) {
            durable::sync(&blob)?;
        }
    }
    Ok(())
}

fn write_programs(
    pieces: &Receiver<Chunk>,
    recycle: &SyncSender<Vec<u8>>,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<Vec<Digest>> {
    let mut digests = Vec::new();
    let mut open = None;
    for Chunk {
        buffer,
        length,
        name,
        is_last,
    } in pieces
    {
        let (mut draft, mut hasher) = match open.take() {
            Some(open) => open,
            None => (
                (options.is_wanted)(&name)
                    .then(|| workspace.draft())
                    .transpose()?,
                Hasher::default(),
            ),
        };
        hasher.update(&buffer[..length]);
        if let Some(draft) = &mut draft {
            draft.file.write(&buffer[..length])?;
        }
        let _ = recycle.send(buffer);
        if !is_last {
            open = Some((draft, hasher));
            continue;
        }

        let digest = hasher.digest();
        digests.push(digest);
        if let Some(draft) = draft {
            workspace.keep(draft, digest)?;
            (options.on_program)(&name, digest);
        }
    }
    Ok(digests)
}

#[cfg(test)]
mod tests;
