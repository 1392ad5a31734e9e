//! The bytes of one archive from one source, hashed as they arrive and resumed when they break off.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use hyper::body::Bytes;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use url::Url;

use super::failure::HttpFailure;
use super::request::{Body, Http};
use crate::sys::durable::NewFile;
use crate::sys::{CHUNK, Digest, Hasher, file, parallel, text};

const MAX_BYTES: u64 = 1 << 30;
const START_BYTES: usize = 1024;
const LOG_EVERY: Duration = Duration::from_secs(10);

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
        Self {
            file,
            hasher: Hasher::default(),
            start: Vec::new(),
            is_pieced: false,
        }
    }

    pub fn length(&self) -> u64 {
        self.file.length()
    }

    pub fn copy(&mut self, path: &Path) -> Result<(), HttpFailure> {
        let unreadable = |error: std::io::Error| {
            HttpFailure::unreadable(
                path,
                &error,
                HttpFailure::Refused(format!("cannot be read: {error}")),
            )
        };
        let mut source = file::open_regular(path).map_err(unreadable)?;
        check_size(source.metadata().map_err(unreadable)?.len())?;
        let mut buffer = vec![0; CHUNK];
        loop {
            match source.read(&mut buffer).map_err(unreadable)? {
                0 => return Ok(()),
                count => {
                    self.write(&buffer[..count])?;
                    self.hasher.update(&buffer[..count]);
                }
            }
        }
    }

    /// Gets what is still missing. Hashing takes as long as receiving and writing, so it has a
    /// thread of its own.
    pub async fn download(
        &mut self,
        http: &mut Http,
        url: &Url,
        show_bar: bool,
    ) -> Result<(), HttpFailure> {
        let mut body = Body::open(http, url, self.length(), |_| Ok(())).await?;
        check_size(body.total.unwrap_or(0))?;

        let (written, unhashed) = sync_channel::<Bytes>(1);
        let mut hasher = std::mem::take(&mut self.hasher);
        let hash_all = move || {
            for chunk in unhashed {
                hasher.update(&chunk);
            }
            hasher
        };
        let hashing = thread::Builder::new()
            .spawn(hash_all)
            .map_err(parallel::no_thread)?;
        let received = self.receive(&mut body, written, show_bar).await;
        self.hasher = hashing
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        received
    }

    async fn receive(
        &mut self,
        body: &mut Body<'_>,
        written: SyncSender<Bytes>,
        show_bar: bool,
    ) -> Result<(), HttpFailure> {
        let mut progress = DownloadProgress::new(body.total, show_bar);
        while let Some(chunk) = body.chunk().await? {
            self.write(&chunk)?;
            // It fails only if that thread has panicked, which joining it passes on.
            let _ = written.send(chunk);
            progress.reach(self.length());
        }
        self.is_pieced = body.is_pieced;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), HttpFailure> {
        check_size(self.length() + bytes.len() as u64)?;
        self.start
            .extend(bytes.iter().take(START_BYTES - self.start.len()));
        Ok(self.file.write(bytes)?)
    }

    /// Hands the file over only if its digest is one of `accepted`.
    pub fn verify(self, accepted: &[Digest]) -> Result<(File, Digest), HttpFailure> {
        let digest = self.hasher.digest();
        if accepted.contains(&digest) {
            return Ok((self.file.into_unsynced(), digest));
        }
        if text::is_html(&self.start) {
            return Err(HttpFailure::Refused(format!("it is {}", text::HTML_PAGE)));
        }
        Err(HttpFailure::Mismatch(format!(
            "checksum mismatch: its {} bytes have sha256 {digest}, expected {}",
            self.length(),
            text::list(accepted)
        )))
    }
}

fn check_size(bytes: u64) -> Result<(), HttpFailure> {
    if bytes <= MAX_BYTES {
        Ok(())
    } else {
        Err(HttpFailure::Refused(
            "it is larger than the limit of 1 GiB".into(),
        ))
    }
}

struct DownloadProgress {
    bar: Option<ProgressBar>,
    total: Option<u64>,
    logged: Instant,
}

impl DownloadProgress {
    fn new(total: Option<u64>, as_bar: bool) -> Self {
        let bar = as_bar.then(|| {
            let template = if total.is_some() {
                "[{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}"
            } else {
                "{bytes} {bytes_per_sec}"
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
            bar.with_style(style.progress_chars("=> "))
                .with_finish(ProgressFinish::AndClear)
        });
        Self {
            bar,
            total,
            logged: Instant::now(),
        }
    }

    fn reach(&mut self, bytes: u64) {
        if let Some(bar) = &self.bar {
            bar.set_position(bytes);
        } else if self.logged.elapsed() >= LOG_EVERY {
            tracing::info!(bytes, total = self.total, "still downloading");
            self.logged = Instant::now();
        }
    }
}
