//! The bytes of one archive from one source, hashed as they arrive and resumed when they break off.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use reqwest::header::{CONTENT_RANGE, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode};
use url::Url;

use super::http::{Failure, Http};
use super::progress::Progress;
use crate::digest::{CHUNK, Digest, Hasher};
use crate::durable::NewFile;
use crate::text;

const MOST_BYTES: u64 = 1 << 30;
const START_BYTES: usize = 1024;

/// A private copy, so that the bytes that are parsed are the bytes that were hashed.
pub struct Transfer {
    file: NewFile,
    hasher: Hasher,
    /// Kept to name an HTML page.
    start: Vec<u8>,
    /// Its bytes came in more than one response, and so perhaps from more than one file.
    pub is_pieced: bool,
}

impl Transfer {
    pub fn new(file: NewFile) -> Self {
        Self { file, hasher: Hasher::default(), start: Vec::new(), is_pieced: false }
    }

    pub fn length(&self) -> u64 {
        self.file.length()
    }

    pub fn copy(&mut self, path: &Path) -> Result<(), Failure> {
        let unreadable = |error: std::io::Error| Failure::Refused(format!("cannot be read: {error}"));
        let mut source = text::open_regular(path).map_err(unreadable)?;
        check_size(source.metadata().map_err(unreadable)?.len())?;
        let mut buffer = vec![0; CHUNK];
        loop {
            match source.read(&mut buffer).map_err(unreadable)? {
                0 => return Ok(()),
                count => self.append(&buffer[..count])?,
            }
        }
    }

    /// Gets what is still missing.
    pub async fn download(&mut self, http: &mut Http, url: &Url, show_bar: bool) -> Result<(), Failure> {
        let have = self.length();
        let mut headers = HeaderMap::new();
        if have > 0 {
            self.is_pieced = true;
            headers.extend(HeaderValue::try_from(format!("bytes={have}-")).ok().map(|range| (RANGE, range)));
        }
        let mut response = http.get(url, &headers, |_| Ok(())).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE && have > 0 {
            // Nothing more is to be had. The digest tells whether that is all of it.
            return Ok(());
        }
        // A server that ignores `Range` starts again at 0, and what we have is skipped.
        let Some(mut position) = first_byte(&response).filter(|first| *first <= have) else { return Ok(()) };
        let total = response.content_length().map(|length| position.saturating_add(length));
        check_size(total.unwrap_or(0))?;
        let mut progress = Progress::new(total, show_bar);
        while let Some(chunk) = response.chunk().await? {
            let known = self.length().saturating_sub(position).min(chunk.len() as u64);
            self.append(&chunk[known as usize..])?;
            position += chunk.len() as u64;
            progress.reach(position);
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        check_size(self.length() + bytes.len() as u64)?;
        self.start.extend(bytes.iter().take(START_BYTES - self.start.len()));
        self.hasher.update(bytes);
        Ok(self.file.write(bytes)?)
    }

    /// Hands the file over only if its digest is one of `accepted`.
    pub fn verify(self, accepted: &[Digest]) -> Result<(File, Digest), Failure> {
        let digest = self.hasher.digest();
        if accepted.contains(&digest) {
            return Ok((self.file.into_unsynced(), digest));
        }
        if text::is_html(&self.start) {
            return Err(Failure::Refused(format!("it is {}", text::HTML_PAGE)));
        }
        Err(Failure::Mismatch(format!(
            "checksum mismatch: its {} bytes have sha256 {digest}, expected {}",
            self.length(),
            text::list(accepted)
        )))
    }
}

fn first_byte(response: &Response) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.trim().parse().ok()
}

fn check_size(bytes: u64) -> Result<(), Failure> {
    if bytes <= MOST_BYTES { Ok(()) } else { Err(Failure::Refused("it is larger than the limit of 1 GiB".into())) }
}
