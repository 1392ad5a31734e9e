//! Copies one archive from one location into a private file. The bytes are hashed as they arrive,
//! and a download that breaks off can be resumed.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use hyper::body::Bytes;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use url::Url;

use super::failure::FetchFailure;
use super::request::{Body, HttpSession};
use crate::sys::durable::NewFile;
use crate::sys::{CHUNK, Digest, Hasher, file, parallel, text};

const MAX_DOWNLOAD_BYTES: u64 = 1 << 30;
/// How much of a file's start is kept in memory, to recognise an HTML page.
const KEPT_FIRST_BYTES: usize = 1024;
/// How often a download without a progress bar logs how far it is.
const LOG_EVERY: Duration = Duration::from_secs(10);

/// The bytes of an archive that have arrived so far, and their running digest. Even a local archive
/// is copied, so that the bytes that are parsed later are the bytes that were hashed.
pub struct Transfer {
    file: NewFile,
    hasher: Hasher,
    /// The start of the file, kept so that an error can say that it is an HTML page.
    first_bytes: Vec<u8>,
    /// True if the bytes came in more than one response, and so perhaps from more than one file.
    pub is_resumed: bool,
}

impl Transfer {
    /// Starts a transfer into the empty scratch file `file`.
    pub fn new(file: NewFile) -> Self {
        Self {
            file,
            hasher: Hasher::default(),
            first_bytes: Vec::new(),
            is_resumed: false,
        }
    }

    /// Returns how many bytes have arrived.
    pub fn length(&self) -> u64 {
        self.file.length()
    }

    /// Copies and hashes the whole of the regular file at `path`.
    pub fn copy_local(&mut self, path: &Path) -> Result<(), FetchFailure> {
        let unreadable = |error: std::io::Error| {
            FetchFailure::unreadable(
                path,
                &error,
                FetchFailure::Refused(format!("cannot be read: {error}")),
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

    /// Downloads the bytes of `url` that are still missing. After a failure, another call resumes
    /// where this one stopped.
    ///
    /// Hashing takes as long as receiving and writing together, so it has a thread of its own.
    pub async fn download(
        &mut self,
        http: &mut HttpSession,
        url: &Url,
        show_bar: bool,
    ) -> Result<(), FetchFailure> {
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
            .map_err(parallel::spawn_error)?;
        let received = self.receive(&mut body, written, show_bar).await;
        self.hasher = hashing
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        received
    }

    /// Writes each chunk of `body` to the file, passes it on to the hashing thread through
    /// `written`, and shows the progress.
    async fn receive(
        &mut self,
        body: &mut Body<'_>,
        written: SyncSender<Bytes>,
        show_bar: bool,
    ) -> Result<(), FetchFailure> {
        let mut progress = DownloadProgress::new(body.total, show_bar);
        while let Some(chunk) = body.next_chunk().await? {
            self.write(&chunk)?;
            // The send fails only if the hashing thread has panicked, and joining it passes that
            // on.
            let _ = written.send(chunk);
            progress.update(self.length());
        }
        self.is_resumed = body.is_resumed;
        Ok(())
    }

    /// Appends `bytes` to the file, within the size limit. Hashing them is left to the caller.
    fn write(&mut self, bytes: &[u8]) -> Result<(), FetchFailure> {
        check_size(self.length() + bytes.len() as u64)?;
        self.first_bytes
            .extend(bytes.iter().take(KEPT_FIRST_BYTES - self.first_bytes.len()));
        Ok(self.file.write(bytes)?)
    }

    /// Returns the file and its digest if that digest is one of `accepted`. Otherwise fails with a
    /// mismatch or, if the file is an HTML page, with a reason that says so.
    pub fn verify(self, accepted: &[Digest]) -> Result<(File, Digest), FetchFailure> {
        let digest = self.hasher.digest();
        if accepted.contains(&digest) {
            return Ok((self.file.into_unsynced(), digest));
        }
        if text::is_html(&self.first_bytes) {
            return Err(FetchFailure::Refused(format!("it is {}", text::HTML_PAGE)));
        }
        Err(FetchFailure::Mismatch(format!(
            "checksum mismatch: its {} bytes have sha256 {digest}, expected {}",
            self.length(),
            text::list(accepted)
        )))
    }
}

/// Fails if an archive of this many bytes is too large to fetch.
fn check_size(bytes: u64) -> Result<(), FetchFailure> {
    if bytes <= MAX_DOWNLOAD_BYTES {
        Ok(())
    } else {
        Err(FetchFailure::Refused(
            "it is larger than the limit of 1 GiB".into(),
        ))
    }
}

/// Shows how far a download is: as a bar on a terminal, or else as an occasional log line.
struct DownloadProgress {
    bar: Option<ProgressBar>,
    /// The size of the whole file in bytes, if it is known.
    total: Option<u64>,
    last_logged: Instant,
}

impl DownloadProgress {
    fn new(total: Option<u64>, show_bar: bool) -> Self {
        let bar = show_bar.then(|| {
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
            last_logged: Instant::now(),
        }
    }

    /// Shows that `bytes` bytes of the file have arrived in all.
    fn update(&mut self, bytes: u64) {
        if let Some(bar) = &self.bar {
            bar.set_position(bytes);
        } else if self.last_logged.elapsed() >= LOG_EVERY {
            tracing::info!(bytes, total = self.total, "still downloading");
            self.last_logged = Instant::now();
        }
    }
}
