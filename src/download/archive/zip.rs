//! Reads a zip archive by its central directory, with the same limits and refusals as for tar.

use std::fs::File;
use std::io::{self, BufReader, Read};

use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, MAX_CENTRAL_DIRECTORY_RECORD_SIZE, ZipArchive};

use super::members::{
    self, MAX_MEMBERS, MAX_UNPACKED_BYTES, Members, TOO_LARGE, TOO_MANY, refusal,
};
use super::pipeline::ChunkSender;
use crate::sys::CHUNK;

/// The longest target that a symbolic link may have.
const MAX_LINK_BYTES: u64 = 4096;
/// The bits of a Unix mode that tell the kind of file.
const KIND_MASK: u32 = 0o170_000;
const REGULAR: u32 = 0o100_000;
const DIRECTORY: u32 = 0o040_000;
const SYMLINK: u32 = 0o120_000;

/// Returns true if a file that starts with these bytes is a zip archive. The three signatures are
/// those of an archive with members, an empty archive, and one that was meant to span disks.
pub fn is_zip(start: &[u8]) -> bool {
    [b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08"]
        .iter()
        .any(|magic| start.starts_with(*magic))
}

/// Reads a whole zip archive, sends its programs to `sender`, and returns its members. Each file
/// must be stored or deflated, unencrypted, and match its declared size and checksum.
pub fn read(file: File, mut sender: ChunkSender) -> io::Result<Members> {
    let mut buffer = vec![0; MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive = ZipArchive::from_file(file, &mut buffer).map_err(damaged_archive)?;
    let mut headers = archive.entries(&mut buffer);
    let (mut members, mut count, mut total) = (Members::default(), 0, 0u64);

    while let Some(header) = headers.next_entry().map_err(damaged_archive)? {
        let (name, size) = (
            members::decode_name(header.file_path().as_bytes()),
            header.uncompressed_size_hint(),
        );
        count += 1;
        total = total.saturating_add(size);
        if count > MAX_MEMBERS {
            return Err(refusal(TOO_MANY));
        }
        if total > MAX_UNPACKED_BYTES {
            return Err(refusal(TOO_LARGE));
        }

        // Windows gives no mode, and PowerShell ends a directory's name with a backslash.
        let (path, kind) = (
            members::parse_path(&name).map_err(refusal)?,
            header.mode().value() & KIND_MASK,
        );
        if name.ends_with(['/', '\\']) || kind == DIRECTORY {
            continue;
        }
        let is_encrypted = header.flags().bits() & 1 != 0;
        if is_encrypted {
            return Err(refusal(format!("the member {name} is encrypted")));
        }

        let entry = archive
            .get_entry(header.wayfinder())
            .map_err(damaged_archive)?;
        let packed = BufReader::with_capacity(CHUNK, entry.reader());
        let unpacked: Box<dyn Read> = match header.compression_method() {
            CompressionMethod::STORE => Box::new(packed),
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(packed)),
            other => {
                return Err(refusal(format!(
                    "the member {name} is compressed with {other}, and only deflate is read"
                )));
            }
        };
        // Reading one byte more than is declared exposes a member that understates its size.
        let mut content = entry.verifying_reader(unpacked.take(size + 1));

        let name_member = |cause| damaged_member(&name, cause);
        let member = match kind {
            0 | REGULAR => sender
                .send_if_program(&mut content, size, path.last().map_or("", String::as_str))
                .map_err(name_member)?,
            SYMLINK if size <= MAX_LINK_BYTES => {
                let target = io::read_to_string(&mut content).map_err(name_member)?;
                members::parse_link(&path, &path[..path.len().saturating_sub(1)], &target)
                    .map_err(refusal)?
            }
            _ => {
                return Err(refusal(format!(
                    "the member {name} is a device, a FIFO or an overlong link"
                )));
            }
        };
        // Reading the member to its end checks its size and checksum.
        io::copy(&mut content, &mut io::sink()).map_err(name_member)?;
        members.add(path, member).map_err(refusal)?;
    }
    Ok(members)
}

/// Turns a failure to read the member `name` into a refusal that names the member. An error from
/// the kernel is returned unchanged, because it is no fault of the archive.
fn damaged_member(name: &str, cause: io::Error) -> io::Error {
    if cause.raw_os_error().is_none() {
        refusal(format!("the member {name} is damaged ({cause})"))
    } else {
        cause
    }
}

/// Turns an error of the zip parser into a refusal of the archive. An error from the kernel keeps
/// its error number instead, because it is no fault of the archive.
fn damaged_archive(error: rawzip::Error) -> io::Error {
    if let rawzip::ErrorKind::IO(cause) = error.kind()
        && let Some(code) = cause.raw_os_error()
    {
        return io::Error::from_raw_os_error(code);
    }
    refusal(format!(
        "it is a truncated or damaged zip archive ({error})"
    ))
}
