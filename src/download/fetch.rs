//! Gets a verified archive from the first source that has it, retrying those that may recover.

use std::fs::File;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::http::{Http, HttpFailure, Transfer, async_runtime, backoff};
use super::{checksum_file, unpacked};
use crate::settings::{DownloadSettings, Location};
use crate::state::{Trust, Workspace};
use crate::sys::{Digest, Error, ErrorKind, Result};

pub struct DownloadRequest {
    /// The setting that pins its digest, for remedies.
    pub pin_setting: String,
    /// Names the archive in messages.
    pub what: String,
    /// The sources in order, each with the names that the archive may have there.
    pub sources: Vec<Vec<Location>>,
    /// `None` leaves it to each source's checksum file.
    pub accepted: Option<(Vec<Digest>, Trust)>,
}

pub struct VerifiedArchive {
    pub file: File,
    pub sha256: Digest,
    pub trust: Trust,
    pub location: Location,
}

/// How the caller follows a download.
#[derive(Default)]
pub struct DownloadHooks {
    pub show_bar: bool,
    /// Called for each attempt that fails.
    pub on_failure: Option<Box<dyn Fn() + Send + Sync>>,
    /// Dropping the sender ends the download.
    pub cancel: Option<watch::Receiver<()>>,
}

/// One mirror, and how far we have come with it.
struct MirrorAttempt<'a> {
    location: &'a Location,
    other_names: &'a [Location],
    transfer: Option<Transfer>,
    /// The most that any attempt has delivered.
    furthest: u64,
    not_before: Instant,
    answer: Option<(&'a Location, HttpFailure)>,
}

struct Download<'a> {
    request: &'a DownloadRequest,
    downloading: &'a DownloadSettings,
    workspace: &'a Workspace,
    hooks: &'a DownloadHooks,
    http: Option<Http>,
}

pub fn fetch_archive(
    request: &DownloadRequest,
    downloading: &DownloadSettings,
    workspace: &Workspace,
    hooks: &DownloadHooks,
) -> Result<VerifiedArchive> {
    let runtime = async_runtime()?;
    let cancelled = async {
        match hooks.cancel.clone() {
            Some(mut cancel) => while cancel.changed().await.is_ok() {},
            None => std::future::pending().await,
        }
    };
    let mut download = Download {
        request,
        downloading,
        workspace,
        hooks,
        http: None,
    };
    let result = runtime.block_on(async {
        tokio::select! {
            result = download.run() => result,
            () = cancelled => Err(Error::new(ErrorKind::Download, "the download was cancelled")),
        }
    });
    // A name look-up that hangs must not hold us up.
    runtime.shutdown_background();
    result
}

impl DownloadRequest {
    /// Whether getting it may take a request. One that lacks a pin which is required makes none.
    pub fn needs_network(&self, downloading: &DownloadSettings) -> bool {
        let is_refused_first = self.accepted.is_none() && downloading.require_pin;
        !is_refused_first
            && self
                .sources
                .iter()
                .flatten()
                .any(|location| matches!(location, Location::Remote(_)))
    }
}

/// What the checksum file beside a local archive says now, if there is a usable one.
pub fn local_checksum(archive: &Location) -> Result<Option<Vec<Digest>>> {
    match checksum_file::local_checksum(archive) {
        Ok(digests) => Ok(Some(digests)),
        Err(HttpFailure::Local(error)) => Err(*error),
        Err(_) => Ok(None),
    }
}

impl<'a> Download<'a> {
    async fn run(&mut self) -> Result<VerifiedArchive> {
        let start = Instant::now();
        let source = |(location, other_names)| MirrorAttempt {
            location,
            other_names,
            transfer: None,
            furthest: 0,
            not_before: start,
            answer: None,
        };
        let mut sources: Vec<MirrorAttempt<'a>> = self
            .request
            .sources
            .iter()
            .filter_map(|names| names.split_first())
            .map(source)
            .collect();
        let waits = || backoff(Duration::from_millis(250), Duration::from_secs(4));
        let (mut backoff, mut deadline) = (waits(), start + self.downloading.retry_for);
        loop {
            for source in sources
                .iter_mut()
                .filter(|source| source.is_open() && source.not_before <= Instant::now())
            {
                let before = source.furthest;
                if let Some(verified) = self.try_source(source).await? {
                    return Ok(verified);
                }
                // The time allowed counts from the last progress, so a long transfer can still
                // resume.
                if source.furthest > before && source.is_open() {
                    (backoff, deadline) = (waits(), Instant::now() + self.downloading.retry_for);
                }
            }
            let earliest = sources
                .iter()
                .filter(|source| source.is_open())
                .map(|source| source.not_before)
                .min();
            let Some(earliest) =
                earliest.filter(|earliest| *earliest <= deadline && Instant::now() < deadline)
            else {
                return Err(self.give_up(&sources));
            };
            let wake = earliest.max(Instant::now()) + backoff.next().unwrap_or_default();
            tokio::time::sleep_until(wake.min(deadline).into()).await;
        }
    }

    /// Tries the source under each of the archive's names, and notes its answer.
    async fn try_source(
        &mut self,
        source: &mut MirrorAttempt<'a>,
    ) -> Result<Option<VerifiedArchive>> {
        let likeliest = source.location;
        let failure = loop {
            let failure = match self.attempt(source).await {
                Ok(verified) => return Ok(Some(verified)),
                Err(HttpFailure::Local(error)) => return Err(*error),
                Err(failure) => failure,
            };
            match (&failure, source.other_names.split_first()) {
                // An object store answers 403 for a name that it does not have.
                (HttpFailure::Absent(_) | HttpFailure::Refused(_), Some((next, rest))) => {
                    (source.location, source.other_names, source.transfer) = (next, rest, None)
                }
                _ => break failure,
            }
        };
        let location = if matches!(failure, HttpFailure::Absent(_)) {
            likeliest
        } else {
            source.location
        };
        // A bundled mirror lacks most versions, and that is no fault.
        if !matches!(
            (&failure, location),
            (HttpFailure::Absent(_), Location::Local(_))
        ) {
            tracing::warn!(source = %location, "download failed: {}", crate::sys::text::printable(failure.reason()));
            if let Some(notify) = &self.hooks.on_failure {
                notify();
            }
        }
        match failure {
            HttpFailure::Transient(_, wait) => source.not_before = Instant::now() + wait,
            _ => source.transfer = None,
        }
        source.answer = Some((location, failure));
        Ok(None)
    }

    async fn attempt(
        &mut self,
        source: &mut MirrorAttempt<'_>,
    ) -> std::result::Result<VerifiedArchive, HttpFailure> {
        let location = source.location;
        let (accepted, trust) = match (&self.request.accepted, location) {
            (_, Location::Local(path)) if !path.try_exists().unwrap_or(true) => {
                return Err(unpacked::explain_absence(
                    path,
                    self.request.accepted.as_ref(),
                ));
            }
            (Some(accepted), _) => accepted.clone(),
            (None, Location::Local(_)) => (
                checksum_file::local_checksum(location)?,
                Trust::LocalChecksum,
            ),
            (None, Location::Remote(_)) if self.downloading.require_pin => {
                return Err(HttpFailure::Unverified(
                    "no digest is pinned, and --require-pin is on".into(),
                ));
            }
            (None, Location::Remote(_)) => (
                checksum_file::network_checksum(self.http()?, location).await?,
                Trust::NetworkChecksum,
            ),
        };

        // Only once, since some servers send every file in pieces.
        let mut may_start_over = true;
        loop {
            let mut transfer = match source.transfer.take() {
                Some(transfer) => transfer,
                None => Transfer::new(self.workspace.scratch()?),
            };
            let show_bar = self.hooks.show_bar;
            let received = match location {
                Location::Local(path) => transfer.copy(path),
                Location::Remote(url) => {
                    tracing::info!(source = %location, "downloading");
                    transfer.download(self.http()?, url, show_bar).await
                }
            };
            source.furthest = source.furthest.max(transfer.length());
            if let Err(failure) = received {
                source.transfer = Some(transfer);
                return Err(failure);
            }
            let is_pieced = transfer.is_pieced;
            match transfer.verify(&accepted) {
                Err(_) if is_pieced && may_start_over => may_start_over = false,
                verified => {
                    return verified.map(|(file, sha256)| VerifiedArchive {
                        file,
                        sha256,
                        trust,
                        location: location.clone(),
                    });
                }
            }
        }
    }

    /// Built only when a download is due.
    fn http(&mut self) -> Result<&mut Http> {
        let http = self
            .http
            .take()
            .map_or_else(|| Http::new(self.downloading), Ok)?;
        Ok(self.http.insert(http))
    }

    fn give_up(&self, sources: &[MirrorAttempt<'_>]) -> Error {
        let DownloadRequest {
            pin_setting,
            what,
            accepted,
            ..
        } = self.request;
        let answers = || sources.iter().filter_map(|source| source.answer.as_ref());
        let any = |test: fn(&HttpFailure) -> bool| answers().any(|(_, failure)| test(failure));
        let (kind, remedy) = if any(|failure| matches!(failure, HttpFailure::Mismatch(_))) {
            let remedy = match accepted {
                Some((_, Trust::Catalog)) => format!("this is not the upstream archive; use another mirror, or pin your own build with {pin_setting}"),
                _ => "the archive is truncated or altered, or the digest is of another version or architecture; check both".into(),
            };
            (ErrorKind::DigestMismatch, remedy)
        } else if any(|failure| matches!(failure, HttpFailure::Unverified(_))) {
            (
                ErrorKind::Unverified,
                format!("pass the archive's digest with {pin_setting}"),
            )
        } else if any(|failure| matches!(failure, HttpFailure::Transient(..))) {
            (
                ErrorKind::Download,
                "check the network and HTTPS_PROXY, name another --mirror, or raise --retry-for"
                    .into(),
            )
        } else {
            let pin = if accepted.is_none() {
                format!(", or pin the digest with {pin_setting}")
            } else {
                String::new()
            };
            (
                ErrorKind::Download,
                format!("check the version and the source{pin}"),
            )
        };
        let error = Error::new(kind, format!("cannot get {what}")).remedy(remedy);
        answers().fold(error, |error, (location, failure)| {
            error.detail(format!("{location}: {}", failure.reason()))
        })
    }
}

impl MirrorAttempt<'_> {
    fn is_open(&self) -> bool {
        matches!(self.answer, None | Some((_, HttpFailure::Transient(..))))
    }
}
