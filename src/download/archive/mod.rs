//! Unpacks the plugins of a verified archive into a workspace.
//!
//! One thread inflates and reads the archive while another hashes and writes, and a third copies
//! ahead and syncs. No name in the archive ever becomes a path: files are stored by digest.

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
use members::{MAX_BYTES, Members, TOO_LARGE, refusal};
use pipeline::{BUFFER_BYTES, ChunkSender, hand_on_and_sync, write_programs};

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

#[cfg(test)]
mod tests;
