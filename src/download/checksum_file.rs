//! Reads the `.sha256` file beside an archive. It supplies the expected digest when neither a pin
//! nor the catalog does.

use url::Url;

use super::http::{Body, FetchFailure, HttpSession};
use crate::settings::{Location, is_loopback};
use crate::sys::{Digest, checksum, file, if_present, text};

/// Returns the digests that the `.sha256` beside a local archive gives for it.
pub fn read_local(archive: &Location) -> Result<Vec<Digest>, FetchFailure> {
    let Location::Local(path) = archive.checksum_file() else {
        return Err(no_checksum_file());
    };
    let bytes = if_present(file::read(&path)).map_err(|error| {
        FetchFailure::unreadable(
            &path,
            &error,
            FetchFailure::Unverified(format!("its .sha256 cannot be read: {error}")),
        )
    })?;
    parse(&bytes.ok_or_else(no_checksum_file)?, archive)
}

/// Downloads the `.sha256` beside a remote archive, and returns the digests that it gives for the
/// archive. No request for it, even after a redirect, uses plain HTTP except to loopback.
pub async fn download(
    http: &mut HttpSession,
    archive: &Location,
) -> Result<Vec<Digest>, FetchFailure> {
    let Location::Remote(url) = archive.checksum_file() else {
        return Err(no_checksum_file());
    };
    let mut body = Body::open(http, &url, 0, refuse_plain_http)
        .await
        .map_err(|failure| match failure {
            FetchFailure::Absent(status) => {
                FetchFailure::Absent(format!("{status} for its .sha256, and no digest is pinned"))
            }
            FetchFailure::Refused(reason) => {
                FetchFailure::Refused(format!("its .sha256: {reason}"))
            }
            other => other,
        })?;
    let mut bytes = Vec::new();
    while let Some(chunk) = body.next_chunk().await? {
        bytes.extend(chunk);
        if bytes.len() as u64 > text::MAX_FILE_BYTES {
            return Err(FetchFailure::Unverified(
                "its .sha256 is larger than the limit of 1 MiB".into(),
            ));
        }
    }
    parse(&bytes, archive)
}

/// Fails unless `url` is HTTPS or loopback. Whoever could alter an archive on its way over plain
/// HTTP could alter its checksum too.
fn refuse_plain_http(url: &Url) -> Result<(), FetchFailure> {
    if url.scheme() == "https" || is_loopback(url) {
        return Ok(());
    }
    Err(FetchFailure::Unverified(
        "no digest is pinned, and a .sha256 is not trusted over plain HTTP".into(),
    ))
}

/// Returns the failure for an archive that has neither a pin nor a `.sha256`.
fn no_checksum_file() -> FetchFailure {
    FetchFailure::Unverified("no digest is pinned, and there is no .sha256 beside it".into())
}

/// Returns the digests that the content of a checksum file gives for `archive`.
fn parse(bytes: &[u8], archive: &Location) -> Result<Vec<Digest>, FetchFailure> {
    checksum::read_file(bytes, &archive.file_name())
        .map_err(|reason| FetchFailure::Unverified(format!("its .sha256 {reason}")))
}
