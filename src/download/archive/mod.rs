//! Unpacks the plugins of a verified archive into a workspace.
//!
//! # Rules
//!
//! - The format is told by the content: tar, gzipped tar, zip or, if the caller allows it, one bare
//!   program.
//! - A plugin is a member that is an ELF binary or a `#!` script, or a link that leads to such a
//!   member. It goes by its base name, and hidden names are ignored.
//! - No name in the archive becomes a path on disk. Programs are stored by digest.
//! - The whole archive is refused if it exceeds a limit, holds a device, or has a name or a link
//!   that leads outside it.
//!
//! # Files
//!
//! - `tar.rs` and `zip.rs` each read one format.
//! - `members.rs` holds what both formats share: the limits, the checks of names and links, and the
//!   choice of the members that are plugins.
//! - `pipeline.rs` carries the programs' bytes from the reader to the workspace.
//! - `fuzz.rs` lets the fuzzer call the two readers.
//!
//! Start at `unpack` below. It runs three threads: the caller's inflates and reads the archive, a
//! second hashes and writes the programs, and a third reports them to the caller and syncs them.

#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod members;
mod pipeline;
mod tar;
mod zip;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::mpsc::{channel, sync_channel};

use crate::state::Workspace;
use crate::sys::{Digest, Error, ErrorKind, Result, is_program, parallel};
use members::{MAX_UNPACKED_BYTES, Members, TOO_LARGE, refusal};
use pipeline::{BUFFER_BYTES, ChunkSender, announce_and_sync, write_programs};

/// How many buffers circulate between the reading and the writing thread.
const BUFFERS: usize = 6;

/// Says which programs of an archive to store, and whom to tell about them.
#[derive(Clone, Copy)]
pub struct UnpackOptions<'a> {
    /// Returns true if the program with this base name is to be stored. Any other program is only
    /// hashed. If a wanted name turns out to be a link to such a program, the store is refilled
    /// later by unpacking all of them.
    pub is_wanted: &'a (dyn Fn(&str) -> bool + Sync),
    /// Called with the name and digest of each program as soon as it is in the workspace.
    pub on_program: &'a (dyn Fn(&str, Digest) + Sync),
    /// The plugin's name in case the file is one bare program. With `None`, the file must be an
    /// archive.
    pub bare_name: Option<&'a str>,
}

impl UnpackOptions<'_> {
    /// Stores every program, reports none, and accepts no bare program.
    pub const ALL: Self = Self {
        is_wanted: &|_| true,
        on_program: &|_, _| {},
        bare_name: None,
    };
}

/// Writes the wanted programs of the archive `file` into `workspace`, and returns the digest of
/// every plugin in the archive, wanted or not, by name. `what` names the archive in errors.
pub fn unpack(
    file: File,
    what: &str,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<BTreeMap<String, Digest>> {
    let (chunks, incoming) = sync_channel(BUFFERS);
    let (recycle, free_buffers) = sync_channel(BUFFERS);
    for _ in 0..BUFFERS {
        // A send on these channels fails only if the other thread has ended, and joining that
        // thread tells why.
        let _ = recycle.send(vec![0; BUFFER_BYTES]);
    }
    let (members, digests) = std::thread::scope(|scope| {
        let (written, unsynced) = channel();
        let on_written = move |name: &str, digest| drop(written.send((name.to_owned(), digest)));
        let syncer = parallel::spawn(scope, move || {
            announce_and_sync(&unsynced, workspace, options)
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
        let members = read_any_format(
            file,
            options.bare_name,
            ChunkSender::new(chunks, free_buffers),
        );
        // The writer's error is reported first, because it also makes the reader fail.
        let digests = parallel::join(writer)?;
        parallel::join(syncer).map(|()| (members, digests))
    })?;

    let members = members.map_err(|cause| explain_read_error(what, &cause))?;
    members
        .plugins(&digests)
        .map_err(|reason| invalid_archive(what, &reason))
}

/// Reads `file` as a zip archive, a bare program or a tar archive, and sends its programs to
/// `sender`. The first bytes decide which, because a URL need not have an extension.
fn read_any_format(
    mut file: File,
    bare_name: Option<&str>,
    mut sender: ChunkSender,
) -> io::Result<Members> {
    let mut start = Vec::new();
    file.rewind()?;
    (&file).take(4).read_to_end(&mut start)?;
    file.rewind()?;

    if zip::is_zip(&start) {
        return zip::read(file, sender);
    }
    let name = match bare_name {
        Some(name) if is_program(&start) => name,
        _ => return tar::read(file, sender),
    };
    let size = file.metadata()?.len();
    if size > MAX_UNPACKED_BYTES {
        return Err(refusal(TOO_LARGE));
    }
    let mut members = Members::default();
    members
        .add(
            vec![name.into()],
            sender.send_if_program(&mut file, size, name)?,
        )
        .map_err(refusal)?;
    Ok(members)
}

/// Turns a failure to read the archive `what` into an error for the operator. An error from the
/// kernel is blamed on the machine or on our scratch copy, and any other on the archive's content.
fn explain_read_error(what: &str, cause: &io::Error) -> Error {
    let operation = format!("read the scratch copy of {what}");
    if let Some(error) = Error::from_resource_failure(&operation, cause) {
        return error;
    }
    if cause.raw_os_error().is_some() {
        return Error::new(ErrorKind::Io, format!("cannot {operation}: {cause}"))
            .remedy("check the disk and the kernel log, then run again");
    }
    invalid_archive(what, &cause.to_string())
}

/// Returns the error that refuses the archive `what` because of its content.
fn invalid_archive(what: &str, reason: &str) -> Error {
    Error::new(
        ErrorKind::InvalidArchive,
        format!("{what} is refused: {reason}"),
    )
    .remedy("use the upstream archive, or repack the plugins with `tar -czf`")
}

#[cfg(test)]
mod tests;
