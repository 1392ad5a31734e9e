//! Carries the programs of an archive to the workspace, through three threads.
//!
//! The reader cuts each program into chunks with a `ChunkSender`. `write_programs` hashes and
//! writes the chunks, and `announce_and_sync` tells the caller of each finished program.

use std::io::{self, Read};
use std::sync::mpsc::{Receiver, SyncSender};

use super::UnpackOptions;
use super::members::Member;
use crate::state::Workspace;
use crate::sys::{Digest, Hasher, Result, durable, is_program};

pub const BUFFER_BYTES: usize = 256 * 1024;

/// A part of a program, on its way to the writing thread.
pub struct Chunk {
    pub buffer: Vec<u8>,
    /// How many bytes at the start of `buffer` belong to the program.
    pub length: usize,
    /// The program's base name.
    pub name: String,
    /// True if this chunk ends its program.
    pub is_last: bool,
}

/// The reader's end of the pipeline. It fills only the buffers that the writing thread hands back,
/// which bounds the memory in use.
pub struct ChunkSender {
    chunks: SyncSender<Chunk>,
    free_buffers: Receiver<Vec<u8>>,
    programs_sent: usize,
}

impl ChunkSender {
    pub fn new(chunks: SyncSender<Chunk>, free_buffers: Receiver<Vec<u8>>) -> Self {
        Self {
            chunks,
            free_buffers,
            programs_sent: 0,
        }
    }

    /// Sends the `size` bytes of `entry` to the writing thread if they start like a program, and
    /// returns what kind of member that makes it. Of any other file only the first four bytes are
    /// read.
    pub fn send_if_program(
        &mut self,
        entry: &mut impl Read,
        size: u64,
        name: &str,
    ) -> io::Result<Member> {
        let mut remaining = size;
        let mut magic = [0; 4];
        let magic = &mut magic[..remaining.min(4) as usize];
        entry.read_exact(magic)?;
        if !is_program(magic) {
            return Ok(Member::Other);
        }
        let mut content = (&*magic).chain(entry);
        while remaining > 0 {
            let mut buffer = self.free_buffers.recv().map_err(io::Error::other)?;
            let length = remaining.min(BUFFER_BYTES as u64) as usize;
            content.read_exact(&mut buffer[..length])?;
            remaining -= length as u64;
            self.chunks
                .send(Chunk {
                    buffer,
                    length,
                    name: name.into(),
                    is_last: remaining == 0,
                })
                .map_err(|_| io::Error::other("the writer has stopped"))?;
        }
        self.programs_sent += 1;
        Ok(Member::Program(self.programs_sent - 1))
    }
}

/// Calls `options.on_program` for each program that has been written, and syncs the newest program
/// of each batch to disk. It has its own thread, so that neither holds up decompression.
///
/// The syncs empty the disk's own cache as it fills. Without them all that work would be left to
/// the syncs that are made when the change is applied.
pub fn announce_and_sync(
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
        // A failed sync must fail the run here, because the kernel does not report the same error
        // to a later sync.
        if let Some(blob) = workspace.blob(newest) {
            durable::sync(&blob)?;
        }
    }
    Ok(())
}

/// Hashes every program that arrives in `chunks`, and writes the wanted ones to the workspace.
/// Returns the digests of all programs in order of arrival. Each used buffer goes back to the
/// reader through `recycle`.
pub fn write_programs(
    chunks: &Receiver<Chunk>,
    recycle: &SyncSender<Vec<u8>>,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<Vec<Digest>> {
    let mut digests = Vec::new();
    // The file (if the program is wanted) and the hasher of a program whose last chunk is to come.
    let mut unfinished = None;
    for Chunk {
        buffer,
        length,
        name,
        is_last,
    } in chunks
    {
        let (mut blob, mut hasher) = match unfinished.take() {
            Some(unfinished) => unfinished,
            None => (
                (options.is_wanted)(&name)
                    .then(|| workspace.new_blob())
                    .transpose()?,
                Hasher::default(),
            ),
        };
        hasher.update(&buffer[..length]);
        if let Some(blob) = &mut blob {
            blob.file.write(&buffer[..length])?;
        }
        let _ = recycle.send(buffer);
        if !is_last {
            unfinished = Some((blob, hasher));
            continue;
        }

        let digest = hasher.digest();
        digests.push(digest);
        if let Some(blob) = blob {
            workspace.finish_blob(blob, digest)?;
            (options.on_program)(&name, digest);
        }
    }
    Ok(digests)
}
