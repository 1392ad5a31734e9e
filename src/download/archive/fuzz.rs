//! The fuzz targets that need this folder's private readers. `crate::fuzz` calls them.

use std::fs::File;
use std::io;
use std::sync::mpsc::sync_channel;

use super::members::{MAX_MEMBERS, Members};
use super::pipeline::{BUFFER_BYTES, Chunk, ChunkSender};
use crate::sys::Digest;

/// Reads `file` as a tar archive, and panics if a plugin with an unsafe name is accepted.
pub fn tar(file: File) {
    check_plugin_names(file, super::tar::read);
}

/// Reads `file` as a zip archive, and panics if a plugin with an unsafe name is accepted.
pub fn zip(file: File) {
    check_plugin_names(file, super::zip::read);
}

/// Runs `read` on `file`, discarding the programs' bytes. If the archive is accepted, asserts that
/// every plugin has a plain file name that is not hidden.
fn check_plugin_names(file: File, read: fn(File, ChunkSender) -> io::Result<Members>) {
    let (chunks, incoming) = sync_channel::<Chunk>(1);
    let (recycle, free_buffers) = sync_channel(1);
    recycle.send(vec![0; BUFFER_BYTES]).expect("there is room");
    let members = std::thread::scope(|scope| {
        scope.spawn(move || {
            incoming
                .iter()
                .try_for_each(|chunk| recycle.send(chunk.buffer))
        });
        read(file, ChunkSender::new(chunks, free_buffers))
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
