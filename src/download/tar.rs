//! Reads a tar archive, plain or gzipped.

use std::fs::File;
use std::io::{self, Read};

use tar::{Archive, Entry, EntryType, PaxExtensions};

use super::decompress::{MAX_BYTES, TOO_LARGE, TarStream};
use super::members::{self, Members};
use super::pipeline::{ChunkSender, MAX_MEMBERS, TOO_MANY, refusal};

const MAX_EXTENSION_BYTES: u64 = 64 * 1024;
const TAR_BLOCK: u64 = 512;

/// What extension headers say about the member that follows them.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    bytes: u64,
    count: usize,
}

pub fn read(file: File, mut outlet: ChunkSender) -> io::Result<Members> {
    let mut archive = Archive::new(TarStream::open(file)?);
    let members = read_members(&mut archive, &mut outlet);
    let mut stream = archive.into_inner();
    let truncated = || refusal("it is truncated");
    let explain = |error: io::Error| {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            truncated()
        } else {
            error
        }
    };
    match members {
        Err(error) if error.raw_os_error().is_some() => Err(error),
        Err(error)
            if error.kind() != io::ErrorKind::UnexpectedEof
                && error.kind() != io::ErrorKind::InvalidData
                && stream.position <= TAR_BLOCK =>
        {
            Err(refusal(format!(
                "it is not a tar archive, or its start is damaged ({error})"
            )))
        }
        // The stream ended before tar's end marker.
        _ if stream.has_ended => Err(truncated()),
        // Reading to the end checks gzip's own trailer.
        members => members
            .and_then(|members| io::copy(&mut stream, &mut io::sink()).map(|_| members))
            .map_err(explain),
    }
}

fn read_members(archive: &mut Archive<TarStream>, outlet: &mut ChunkSender) -> io::Result<Members> {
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
        if count > MAX_MEMBERS {
            return Err(refusal(TOO_MANY));
        }
        if entry.raw_file_position().saturating_add(entry.size()) > MAX_BYTES {
            return Err(refusal(TOO_LARGE));
        }
        let Extensions { path, link, .. } = std::mem::take(&mut extensions);
        let name = members::decode(&path.unwrap_or_else(|| entry.path_bytes().into()));
        let target = members::decode(
            &link
                .or_else(|| entry.link_name_bytes().map(Into::into))
                .unwrap_or_default(),
        );
        let path = members::path(&name).map_err(refusal)?;
        let member = match entry.header().entry_type() {
            EntryType::Directory => continue,
            EntryType::Regular if name.ends_with('/') => continue,
            EntryType::Regular | EntryType::Continuous => {
                let size = entry.size();
                Ok(outlet.send(&mut entry, size, path.last().map_or("", String::as_str))?)
            }
            EntryType::Symlink => {
                members::link(&path, &path[..path.len().saturating_sub(1)], &target)
            }
            EntryType::Link => members::link(&path, &[], &target),
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                Err(format!("the member {name} is a device or FIFO"))
            }
            other => Err(format!(
                "the member {name} has the unsupported type {other:?}"
            )),
        };
        member
            .and_then(|member| members.add(path, member))
            .map_err(refusal)?;
    }
    Ok(members)
}

impl Extensions {
    /// Takes `entry` in if it is an extension header.
    fn absorb(&mut self, entry: &mut Entry<'_, TarStream>) -> io::Result<bool> {
        let kind = entry.header().entry_type();
        if !matches!(
            kind,
            EntryType::GNULongName
                | EntryType::GNULongLink
                | EntryType::XHeader
                | EntryType::XGlobalHeader
        ) {
            return Ok(false);
        }
        self.bytes = self.bytes.saturating_add(entry.size());
        self.count += 1;
        if self.bytes > MAX_EXTENSION_BYTES || self.count as u64 > MAX_EXTENSION_BYTES / TAR_BLOCK {
            return Err(refusal(
                "a member has more than the limit of 64 KiB of header extensions",
            ));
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
            b"size"
                if String::from_utf8_lossy(value)
                    .parse()
                    .is_ok_and(|size: u64| size > MAX_BYTES) =>
            {
                return Err(refusal(TOO_LARGE));
            }
            _ if key.starts_with(b"GNU.sparse.") => return Err(refusal("it has a sparse member")),
            _ => {}
        }
        Ok(())
    }
}
