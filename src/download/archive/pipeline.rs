//! Where the reader of an archive hands programs over, piece by piece, and the limits of any
//! archive.

use std::io::{self, Read};
use std::sync::mpsc::{Receiver, SyncSender};

use super::UnpackOptions;
use super::members::Member;
use crate::state::Workspace;
use crate::sys::{Digest, Hasher, Result, durable, is_program};

pub const BUFFER_BYTES: usize = 256 * 1024;

/// Part of a program, on its way to the writer.
pub struct Chunk {
    pub buffer: Vec<u8>,
    pub length: usize,
    /// The program's base name.
    pub name: String,
    pub is_last: bool,
}

/// The reader's end of the pipeline. The buffers go round, which bounds memory.
pub struct ChunkSender {
    pieces: SyncSender<Chunk>,
    free: Receiver<Vec<u8>>,
    programs: usize,
}

impl ChunkSender {
    pub fn new(pieces: SyncSender<Chunk>, free: Receiver<Vec<u8>>) -> Self {
        Self {
            pieces,
            free,
            programs: 0,
        }
    }

    /// Passes the member to the writer if its content shows it to be a program.
    pub fn send(&mut self, entry: &mut impl Read, size: u64, name: &str) -> io::Result<Member> {
        let mut left = size;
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
                .send(Chunk {
                    buffer,
                    length,
                    name: name.into(),
                    is_last: left == 0,
                })
                .map_err(|_| io::Error::other("the writer has stopped"))?;
        }
        self.programs += 1;
        Ok(Member::Program(self.programs - 1))
    }
}

/// Tells the caller of each program, here, where that holds up no inflating. In between it syncs
/// the newest, which empties the disk's own cache as it fills. That would otherwise all be left to
/// the syncs of the commit.
pub fn hand_on_and_sync(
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

pub fn write_programs(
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
