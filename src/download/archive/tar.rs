//! Reads a tar archive that is plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use flate2::bufread::GzDecoder;
use tar::{Archive, Entry, EntryType, PaxExtensions};

use super::members::{
    self, MAX_MEMBERS, MAX_UNPACKED_BYTES, Members, TOO_LARGE, TOO_MANY, refusal,
};
use super::pipeline::ChunkSender;
use crate::sys::{CHUNK, text};

/// The most that the extension headers of one member may hold together.
const MAX_EXTENSION_BYTES: u64 = 64 * 1024;
const TAR_BLOCK: u64 = 512;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// What the GNU and PAX extension headers say about the member that follows them.
#[derive(Default)]
struct Extensions {
    /// The member's name, which overrides the short one in its own header.
    path: Option<Vec<u8>>,
    /// The link's target, which overrides the short one in the member's own header.
    link: Option<Vec<u8>>,
    /// The total size of the extension headers read for this member.
    bytes: u64,
    /// The number of those headers.
    count: usize,
}

/// Reads a whole tar archive, sends its programs to `sender`, and returns its members. An archive
/// that lacks tar's end marker, or has a bad gzip checksum, is refused.
pub fn read(file: File, mut sender: ChunkSender) -> io::Result<Members> {
    let mut archive = Archive::new(TarStream::open(file)?);
    let members = read_members(&mut archive, &mut sender);
    let mut stream = archive.into_inner();
    let truncated = || refusal("it is truncated");
    let explain = |error: io::Error| {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            truncated()
        } else {
            error
        }
    };
    let is_bad_first_header = |error: &io::Error| {
        error.kind() != io::ErrorKind::UnexpectedEof
            && error.kind() != io::ErrorKind::InvalidData
            && stream.position <= TAR_BLOCK
    };
    match members {
        Err(error) if error.raw_os_error().is_some() => Err(error),
        Err(error) if is_bad_first_header(&error) => Err(refusal(format!(
            "it is not a tar archive, or its start is damaged ({error})"
        ))),
        // The stream ended before tar's end marker.
        _ if stream.has_ended => Err(truncated()),
        // Reading to the end makes the gzip decoder check its checksum.
        members => members
            .and_then(|members| io::copy(&mut stream, &mut io::sink()).map(|_| members))
            .map_err(explain),
    }
}

/// Reads the entries up to tar's end marker, and sends the programs among them to `sender`. Fails
/// at the first entry that exceeds a limit or is not allowed.
fn read_members(archive: &mut Archive<TarStream>, sender: &mut ChunkSender) -> io::Result<Members> {
    let mut members = Members::default();
    let mut extensions = Extensions::default();
    let mut count = 0;
    // In raw mode the `tar` crate hands us the extension headers. Otherwise it would read them into
    // memory itself, without a limit.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        if extensions.read_if_extension(&mut entry)? {
            continue;
        }
        count += 1;
        if count > MAX_MEMBERS {
            return Err(refusal(TOO_MANY));
        }
        if entry.raw_file_position().saturating_add(entry.size()) > MAX_UNPACKED_BYTES {
            return Err(refusal(TOO_LARGE));
        }
        let Extensions { path, link, .. } = std::mem::take(&mut extensions);
        let name = members::decode_name(&path.unwrap_or_else(|| entry.path_bytes().into()));
        let target = members::decode_name(
            &link
                .or_else(|| entry.link_name_bytes().map(Into::into))
                .unwrap_or_default(),
        );
        let path = members::parse_path(&name).map_err(refusal)?;
        let member = match entry.header().entry_type() {
            EntryType::Directory => continue,
            EntryType::Regular if name.ends_with('/') => continue,
            EntryType::Regular | EntryType::Continuous => {
                let size = entry.size();
                Ok(sender.send_if_program(
                    &mut entry,
                    size,
                    path.last().map_or("", String::as_str),
                )?)
            }
            EntryType::Symlink => {
                members::parse_link(&path, &path[..path.len().saturating_sub(1)], &target)
            }
            EntryType::Link => members::parse_link(&path, &[], &target),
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
    /// If `entry` is an extension header, keeps what it says about the next member and returns
    /// true. Returns false for an ordinary entry, which is left unread.
    fn read_if_extension(&mut self, entry: &mut Entry<'_, TarStream>) -> io::Result<bool> {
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
            // Records that do not parse are skipped. macOS writes binary extended attributes that
            // may not parse, and we need none of them.
            EntryType::XHeader => PaxExtensions::new(&data).flatten().try_for_each(|record| {
                self.apply_pax_record(record.key_bytes(), record.value_bytes())
            })?,
            _ => {}
        }
        Ok(true)
    }

    /// Keeps the name or link target that one PAX record gives. Fails if the record announces a
    /// member that is too large or sparse, and ignores any other record.
    fn apply_pax_record(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.link = Some(value.into()),
            b"size"
                if String::from_utf8_lossy(value)
                    .parse()
                    .is_ok_and(|size: u64| size > MAX_UNPACKED_BYTES) =>
            {
                return Err(refusal(TOO_LARGE));
            }
            _ if key.starts_with(b"GNU.sparse.") => return Err(refusal("it has a sparse member")),
            _ => {}
        }
        Ok(())
    }
}

/// The decompressed bytes of a tar archive. Reading fails beyond `MAX_UNPACKED_BYTES`.
///
/// A gzip file may be several compressed streams in a row, which gzip calls members. They are read
/// as one.
struct TarStream {
    decoder: Decoder,
    /// How many decompressed bytes have been read.
    position: u64,
    /// True once a read has found no more data.
    has_ended: bool,
}

/// Where a `TarStream` gets its next bytes.
enum Decoder {
    Plain(BufReader<File>),
    Gzip(Box<GzDecoder<BufReader<File>>>),
    Ended,
}

impl TarStream {
    /// Opens `file` from its start, as gzip or plain tar according to its first bytes. An HTML page
    /// or a file in another compression format is refused with an error that names what it is.
    fn open(mut file: File) -> io::Result<Self> {
        file.rewind()?;
        let mut input = BufReader::with_capacity(CHUNK, file);
        let start = input.fill_buf()?;
        let unsupported: [(&[u8], &str); 3] = [
            (b"\xfd7zXZ", "xz"),
            (b"\x28\xb5\x2f\xfd", "zstd"),
            (b"BZh", "bzip2"),
        ];
        if let Some((_, format)) = unsupported
            .iter()
            .find(|(magic, _)| start.starts_with(magic))
        {
            return Err(io::Error::other(format!(
                "it is a {format} file, and only tar, gzipped tar and zip are read"
            )));
        }
        if text::is_html(start) {
            return Err(io::Error::other(format!("it is {}", text::HTML_PAGE)));
        }
        let decoder = if start.starts_with(GZIP_MAGIC) {
            Decoder::Gzip(Box::new(GzDecoder::new(input)))
        } else {
            Decoder::Plain(input)
        };
        Ok(Self {
            decoder,
            position: 0,
            has_ended: false,
        })
    }

    /// Moves on from the gzip member that has ended to the next one, past any zero padding. If none
    /// follows, or the file is not gzipped, the decoder becomes `Decoder::Ended`.
    fn start_next_gzip_member(&mut self) -> io::Result<()> {
        let Decoder::Gzip(member) = std::mem::replace(&mut self.decoder, Decoder::Ended) else {
            return Ok(());
        };
        let mut input = member.into_inner();
        loop {
            let buffered = input.fill_buf()?;
            match buffered.iter().take_while(|byte| **byte == 0).count() {
                0 if buffered.starts_with(&GZIP_MAGIC[..1]) => break,
                // Anything else after the last member is ignored, as gzip ignores it.
                0 => return Ok(()),
                zeros => input.consume(zeros),
            }
        }
        self.decoder = Decoder::Gzip(Box::new(GzDecoder::new(input)));
        Ok(())
    }
}

impl Read for TarStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() && !self.has_ended {
            let count = match &mut self.decoder {
                Decoder::Plain(input) => input.read(buffer)?,
                Decoder::Gzip(member) => member.read(buffer)?,
                Decoder::Ended => 0,
            };
            self.position += count as u64;
            if self.position > MAX_UNPACKED_BYTES {
                return Err(io::Error::other(TOO_LARGE));
            }
            if count > 0 {
                return Ok(count);
            }
            self.start_next_gzip_member()?;
            self.has_ended = matches!(self.decoder, Decoder::Ended);
        }
        Ok(0)
    }
}
