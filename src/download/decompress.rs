//! The tar stream inside an archive: plain, or in one or more gzip members, within a size limit.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use flate2::bufread::GzDecoder;

use crate::sys::{CHUNK, text};

pub const MAX_BYTES: u64 = 2 << 30;
pub const TOO_LARGE: &str = "it unpacks to more than the limit of 2 GiB";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub struct TarStream {
    source: Decoder,
    /// How much has been read.
    pub position: u64,
    pub has_ended: bool,
}

enum Decoder {
    Plain(BufReader<File>),
    Gzip(Box<GzDecoder<BufReader<File>>>),
    Ended,
}

impl TarStream {
    pub fn open(mut file: File) -> io::Result<Self> {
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
