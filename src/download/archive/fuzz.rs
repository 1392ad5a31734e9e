//! The parts of the fuzz targets that need this folder's private readers.

use std::fs::File;
use std::io;
use std::sync::mpsc::sync_channel;

use super::members::{MAX_MEMBERS, Members};
use super::pipeline::{BUFFER_BYTES, Chunk, ChunkSender};
use crate::sys::Digest;

pub fn tar(file: File) {
    archive(file, super::tar::read);
}

pub fn zip(file: File) {
    archive(file, super::zip::read);
}

/// Every plugin of an archive that is accepted has a plain, visible file name.
fn archive(file: File, read: fn(File, ChunkSender) -> io::Result<Members>) {
    let (pieces, incoming) = sync_channel::<Chunk>(1);
    let (recycle, free) = sync_channel(1);
    recycle.send(vec![0; BUFFER_BYTES]).expect("there is room");
    let members = std::thread::scope(|scope| {
        scope.spawn(move || {
            incoming
                .iter()
                .try_for_each(|piece| recycle.send(piece.buffer))
        });
        read(file, ChunkSender::new(pieces, free))
    });

    let Ok(members) = members else { return };
    for name in members
        .plugins(&[Digest::of(b""); MAX_MEMBERS])
        .unwrap_or_default()
        .keys()
    {
        assert!(
            !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\0']),
            "{name:?}"
        );
    }
}
