//! Gets a verified archive from the first mirror that has it, and retries mirrors that may recover.
//!
//! A mirror here is any place that may have the archive: a server, a local directory, or the
//! location that the settings give for the archive itself.

use std::fs::File;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::http::{FetchFailure, HttpSession, Transfer, async_runtime, backoff};
use super::{checksum_file, unpacked};
use crate::settings::{DownloadSettings, Location};
use crate::state::{Trust, Workspace};
use crate::sys::{Digest, Error, ErrorKind, Result};

/// Says where to look for one archive, and which digests it may have.
pub struct DownloadRequest {
    /// The setting that pins the archive's digest, as error messages should name it.
    pub pin_setting: String,
    /// The words that name the archive in messages, such as "the plugins archive".
    pub description: String,
    /// The mirrors in the order in which they are tried. Each is a list of the locations that the
    /// archive may have on that mirror, likeliest first.
    pub mirrors: Vec<Vec<Location>>,
    /// The digests that the archive may have, and where they come from. With `None`, the checksum
    /// file on each mirror decides.
    pub accepted_digests: Option<(Vec<Digest>, Trust)>,
}

/// An archive whose digest has been checked, and which has not been unpacked.
pub struct VerifiedArchive {
    /// A private copy of the archive.
    pub file: File,
    pub sha256: Digest,
    /// Where the digest that it was checked against came from.
    pub trust: Trust,
    /// Where the archive was found.
    pub location: Location,
}

/// Lets the caller follow a download and cancel it.
#[derive(Default)]
pub struct DownloadHooks {
    /// True to draw a progress bar, rather than log the progress.
    pub show_bar: bool,
    /// Called each time a mirror fails, unless it is a local one that merely lacks the archive.
    pub on_failure: Option<Box<dyn Fn() + Send + Sync>>,
    /// Dropping the sender of this channel cancels the download.
    pub cancel: Option<watch::Receiver<()>>,
}

/// How far the download from one mirror has come.
struct MirrorState<'a> {
    /// The location on this mirror that is tried next.
    location: &'a Location,
    /// The locations to try if the archive is not at `location`.
    other_names: &'a [Location],
    /// The bytes of an interrupted transfer, which the next attempt resumes.
    transfer: Option<Transfer>,
    /// The largest part of the archive that we have had from this mirror, in bytes.
    most_bytes: u64,
    /// The earliest time for the next attempt, which a server may put off with `Retry-After`.
    not_before: Instant,
    /// Where and why the last attempt failed, or `None` before the first attempt.
    last_failure: Option<(&'a Location, FetchFailure)>,
}

/// One call of `fetch_archive`.
struct Download<'a> {
    request: &'a DownloadRequest,
    downloading: &'a DownloadSettings,
    workspace: &'a Workspace,
    hooks: &'a DownloadHooks,
    /// `None` until a remote mirror is tried.
    http: Option<HttpSession>,
}

/// Fetches the requested archive into a scratch file of `workspace`, and verifies its digest.
/// Blocks until a mirror delivers, no mirror is worth another try, `--retry-for` runs out, or the
/// caller cancels.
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
            result = download.try_all_mirrors() => result,
            () = cancelled => Err(Error::new(ErrorKind::Download, "the download was cancelled")),
        }
    });
    // Do not wait for what still runs, because a DNS look-up may hang.
    runtime.shutdown_background();
    result
}

impl DownloadRequest {
    /// Returns true if fetching the archive may send a request over the network. That is so if any
    /// location is remote, unless `--require-pin` refuses the archive first for lack of a digest.
    pub fn needs_network(&self, downloading: &DownloadSettings) -> bool {
        let lacks_required_pin = self.accepted_digests.is_none() && downloading.require_pin;
        let is_remote = |location: &Location| matches!(location, Location::Remote(_));
        !lacks_required_pin && self.mirrors.iter().flatten().any(is_remote)
    }
}

/// Returns the digests in the `.sha256` beside a local archive, or `None` if there is no usable
/// file of that kind. Fails only on trouble of the machine.
pub fn local_checksum(archive: &Location) -> Result<Option<Vec<Digest>>> {
    match checksum_file::read_local(archive) {
        Ok(digests) => Ok(Some(digests)),
        Err(FetchFailure::Local(error)) => Err(*error),
        Err(_) => Ok(None),
    }
}

impl<'a> Download<'a> {
    /// Tries the mirrors in rounds, and returns the first archive that is verified.
    ///
    /// 1. A round tries, in order, each mirror that has not failed for good and whose `Retry-After`
    ///    has passed.
    /// 2. The waits between rounds grow, and the rounds end after `--retry-for`.
    /// 3. A mirror that got further than before, and may be tried again, restarts both the waits
    ///    and that time limit. So a long transfer can still be resumed.
    async fn try_all_mirrors(&mut self) -> Result<VerifiedArchive> {
        let start = Instant::now();
        let untried = |(location, other_names)| MirrorState {
            location,
            other_names,
            transfer: None,
            most_bytes: 0,
            not_before: start,
            last_failure: None,
        };
        let mut mirrors: Vec<MirrorState<'a>> = self
            .request
            .mirrors
            .iter()
            .filter_map(|names| names.split_first())
            .map(untried)
            .collect();
        let new_waits = || backoff(Duration::from_millis(250), Duration::from_secs(4));
        let (mut waits, mut deadline) = (new_waits(), start + self.downloading.retry_for);
        loop {
            for mirror in mirrors
                .iter_mut()
                .filter(|mirror| mirror.is_worth_trying() && mirror.not_before <= Instant::now())
            {
                let bytes_before = mirror.most_bytes;
                if let Some(verified) = self.try_mirror(mirror).await? {
                    return Ok(verified);
                }
                // The time allowed counts from the last progress.
                if mirror.most_bytes > bytes_before && mirror.is_worth_trying() {
                    (waits, deadline) = (new_waits(), Instant::now() + self.downloading.retry_for);
                }
            }
            let earliest = mirrors
                .iter()
                .filter(|mirror| mirror.is_worth_trying())
                .map(|mirror| mirror.not_before)
                .min();
            let Some(earliest) =
                earliest.filter(|earliest| *earliest <= deadline && Instant::now() < deadline)
            else {
                return Err(self.final_error(&mirrors));
            };
            let wake = earliest.max(Instant::now()) + waits.next().unwrap_or_default();
            tokio::time::sleep_until(wake.min(deadline).into()).await;
        }
    }

    /// Tries one mirror, under each name that the archive may have there. If the mirror fails, logs
    /// why, stores the failure in `mirror` and returns `None`. Only a fault of this node is an
    /// error.
    async fn try_mirror(
        &mut self,
        mirror: &mut MirrorState<'a>,
    ) -> Result<Option<VerifiedArchive>> {
        let likeliest = mirror.location;
        let failure = loop {
            let failure = match self.fetch_and_verify(mirror).await {
                Ok(verified) => return Ok(Some(verified)),
                Err(FetchFailure::Local(error)) => return Err(*error),
                Err(failure) => failure,
            };
            match (&failure, mirror.other_names.split_first()) {
                // A refusal also leads to the next name, because an object store answers 403 for a
                // name that it does not have.
                (FetchFailure::Absent(_) | FetchFailure::Refused(_), Some((next, rest))) => {
                    (mirror.location, mirror.other_names, mirror.transfer) = (next, rest, None)
                }
                _ => break failure,
            }
        };
        let location = if matches!(failure, FetchFailure::Absent(_)) {
            likeliest
        } else {
            mirror.location
        };
        // The image's own mirror lacks most versions, so a missing local file is worth no warning.
        let is_absent_locally = matches!(
            (&failure, location),
            (FetchFailure::Absent(_), Location::Local(_))
        );
        if !is_absent_locally {
            tracing::warn!(source = %location, "download failed: {}", crate::sys::text::printable(failure.reason()));
            if let Some(notify) = &self.hooks.on_failure {
                notify();
            }
        }
        match failure {
            FetchFailure::Transient(_, wait) => mirror.not_before = Instant::now() + wait,
            _ => mirror.transfer = None,
        }
        mirror.last_failure = Some((location, failure));
        Ok(None)
    }

    /// Makes one attempt at the mirror's current location: finds the digests to accept, transfers
    /// the archive, and checks it. An interrupted transfer is kept in `mirror`, to be resumed.
    async fn fetch_and_verify(
        &mut self,
        mirror: &mut MirrorState<'_>,
    ) -> std::result::Result<VerifiedArchive, FetchFailure> {
        let location = mirror.location;
        let (accepted, trust) = match (&self.request.accepted_digests, location) {
            (_, Location::Local(path)) if !path.try_exists().unwrap_or(true) => {
                return Err(unpacked::explain_absence(
                    path,
                    self.request.accepted_digests.as_ref(),
                ));
            }
            (Some(accepted), _) => accepted.clone(),
            (None, Location::Local(_)) => {
                (checksum_file::read_local(location)?, Trust::LocalChecksum)
            }
            (None, Location::Remote(_)) if self.downloading.require_pin => {
                return Err(FetchFailure::Unverified(
                    "no digest is pinned, and --require-pin is on".into(),
                ));
            }
            (None, Location::Remote(_)) => (
                checksum_file::download(self.http()?, location).await?,
                Trust::NetworkChecksum,
            ),
        };

        // A resumed file with a wrong digest may be a mix of two versions, so it is fetched again
        // from the start. That happens only once, because some servers send every file in parts.
        let mut may_start_over = true;
        loop {
            let mut transfer = match mirror.transfer.take() {
                Some(transfer) => transfer,
                None => Transfer::new(self.workspace.scratch()?),
            };
            let show_bar = self.hooks.show_bar;
            let received = match location {
                Location::Local(path) => transfer.copy_local(path),
                Location::Remote(url) => {
                    tracing::info!(source = %location, "downloading");
                    transfer.download(self.http()?, url, show_bar).await
                }
            };
            mirror.most_bytes = mirror.most_bytes.max(transfer.length());
            if let Err(failure) = received {
                mirror.transfer = Some(transfer);
                return Err(failure);
            }
            let is_resumed = transfer.is_resumed;
            match transfer.verify(&accepted) {
                Err(_) if is_resumed && may_start_over => may_start_over = false,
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

    /// Returns the HTTP session, and creates it on first use. So a fetch from a local mirror reads
    /// no credentials or certificates.
    fn http(&mut self) -> Result<&mut HttpSession> {
        let http = self
            .http
            .take()
            .map_or_else(|| HttpSession::new(self.downloading), Ok)?;
        Ok(self.http.insert(http))
    }

    /// Builds the error for a download that no mirror delivered, with a line for each mirror's last
    /// failure. The most telling failure decides the error's kind and remedy: a wrong digest, then
    /// the lack of a digest, then a transient failure, then any other.
    fn final_error(&self, mirrors: &[MirrorState<'_>]) -> Error {
        let DownloadRequest {
            pin_setting,
            description: what,
            accepted_digests: accepted,
            ..
        } = self.request;
        let failures = || {
            mirrors
                .iter()
                .filter_map(|mirror| mirror.last_failure.as_ref())
        };
        let any_failure =
            |is_kind: fn(&FetchFailure) -> bool| failures().any(|(_, failure)| is_kind(failure));
        let (kind, remedy) = if any_failure(|failure| matches!(failure, FetchFailure::Mismatch(_)))
        {
            let remedy = match accepted {
                Some((_, Trust::Catalog)) => format!("this is not the upstream archive; use another mirror, or pin your own build with {pin_setting}"),
                _ => "the archive is truncated or altered, or the digest is of another version or architecture; check both".into(),
            };
            (ErrorKind::DigestMismatch, remedy)
        } else if any_failure(|failure| matches!(failure, FetchFailure::Unverified(_))) {
            (
                ErrorKind::Unverified,
                format!("pass the archive's digest with {pin_setting}"),
            )
        } else if any_failure(|failure| matches!(failure, FetchFailure::Transient(..))) {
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
        failures().fold(error, |error, (location, failure)| {
            error.detail(format!("{location}: {}", failure.reason()))
        })
    }
}

impl MirrorState<'_> {
    /// Returns true if the mirror has not been tried yet, or its last failure may pass.
    fn is_worth_trying(&self) -> bool {
        matches!(
            self.last_failure,
            None | Some((_, FetchFailure::Transient(..)))
        )
    }
}
