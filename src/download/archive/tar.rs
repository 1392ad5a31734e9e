//! Reads a tar archive, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use flate2::bufread::GzDecoder;
use tar::{Archive, Entry, EntryType, PaxExtensions};

use super::members::{self, MAX_BYTES, MAX_MEMBERS, Members, TOO_LARGE, TOO_MANY, refusal};
use super::pipeline::ChunkSender;
use crate::sys::{CHUNK, text};

const MAX_EXTENSION_BYTES: u64 = 64 * 1024;
const TAR_BLOCK: u64 = 512;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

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

struct TarStream {
    source: Decoder,
    /// How much has been read.
    position: u64,
    has_ended: bool,
}

enum Decoder {
    Plain(BufReader<File>),
    Gzip(Box<GzDecoder<BufReader<File>>>),
    Ended,
}

impl TarStream {
    fn open(mut file: File) -> io::Result<Self> {
        file.rewind()?;
        let mut input = BufReader::with_capacity(CHUNK, file);
        let start = input.fill_buf()?;
        let others: [(&[u8], &str); 3] = [
            (b"\xfd7zXZ", "xz"),
            (b"\x28\xb5\x2f\xfd", "zstd"),
            (b"BZh", "bzip2"),
        ];
        if let Some((_, format)) = others.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(io::Error::other(format!(
                "it is a {format} file, and only tar, gzipped tar and zip are read"
            )));
        }
        if text::is_html(start) {
            return Err(io::Error::other(format!("it is {}", text::HTML_PAGE)));
        }
        let source = if start.starts_with(GZIP_MAGIC) {
            Decoder::Gzip(Box::new(GzDecoder::new(input)))
        } else {
            Decoder::Plain(input)
        };
        Ok(Self {
            source,
            position: 0,
            has_ended: false,
        })
    }

    /// Moves past the member that has ended, and any zero padding, to the next one.
    fn next_member(&mut self) -> io::Result<()> {
        let Decoder::Gzip(member) = std::mem::replace(&mut self.source, Decoder::Ended) else {
            return Ok(());
        };
        let mut input = member.into_inner();
        loop {
            let buffered = input.fill_buf()?;
            match buffered.iter().take_while(|byte| **byte == 0).count() {
                0 if buffered.starts_with(&GZIP_MAGIC[..1]) => break,
                // Like gzip, pass over whatever else follows the last member.
                0 => return Ok(()),
                zeros => input.consume(zeros),
            }
        }
        self.source = Decoder::Gzip(Box::new(GzDecoder::new(input)));
        Ok(())
    }
}

impl Read for TarStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() && !self.has_ended {
            let count = match &mut self.source {
                Decoder::Plain(input) => input.read(buffer)?,
                Decoder::Gzip(member) => member.read(buffer)?,
                Decoder::Ended => 0,
            };
            self.position += count as u64;
            if self.position > MAX_BYTES {
                return Err(io::Error::other(TOO_LARGE));
            }
            if count > 0 {
                return Ok(count);
            }
            self.next_member()?;
            self.has_ended = matches!(self.source, Decoder::Ended);
        }
        Ok(0)
    }
}
