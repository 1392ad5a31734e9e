//! Where the reader of an archive hands programs over, piece by piece, and the limits of any
//! archive.

use std::io::{self, Read};
use std::sync::mpsc::{Receiver, SyncSender};

use super::members::Member;
use crate::sys::is_program;

pub const MAX_MEMBERS: usize = 1000;
pub const TOO_MANY: &str = "it has more than the limit of 1,000 members";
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

pub fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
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
