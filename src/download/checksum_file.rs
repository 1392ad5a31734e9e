//! Where an archive's expected digest comes from, and when a checksum file may supply it.

use url::Url;

use super::http::{Body, Http, HttpFailure};
use crate::settings::{Location, is_loopback};
use crate::sys::{Digest, checksum, file, if_present, text};

/// Reads the `.sha256` beside a local archive.
pub fn local_checksum(archive: &Location) -> Result<Vec<Digest>, HttpFailure> {
    let Location::Local(path) = archive.checksum_file() else {
        return Err(missing());
    };
    let bytes = if_present(file::read(&path)).map_err(|error| {
        HttpFailure::unreadable(
            &path,
            &error,
            HttpFailure::Unverified(format!("its .sha256 cannot be read: {error}")),
        )
    })?;
    parse(&bytes.ok_or_else(missing)?, archive)
}

/// Downloads the `.sha256` beside an archive.
pub async fn network_checksum(
    http: &mut Http,
    archive: &Location,
) -> Result<Vec<Digest>, HttpFailure> {
    let Location::Remote(url) = archive.checksum_file() else {
        return Err(missing());
    };
    let mut body = Body::open(http, &url, 0, refuse_plain_http)
        .await
        .map_err(|failure| match failure {
            HttpFailure::Absent(status) => {
                HttpFailure::Absent(format!("{status} for its .sha256, and no digest is pinned"))
            }
            HttpFailure::Refused(reason) => HttpFailure::Refused(format!("its .sha256: {reason}")),
            other => other,
        })?;
    let mut bytes = Vec::new();
    while let Some(chunk) = body.chunk().await? {
        bytes.extend(chunk);
        if bytes.len() as u64 > text::LIMIT {
            return Err(HttpFailure::Unverified(
                "its .sha256 is larger than the limit of 1 MiB".into(),
            ));
        }
    }
    parse(&bytes, archive)
}

fn refuse_plain_http(url: &Url) -> Result<(), HttpFailure> {
    if url.scheme() == "https" || is_loopback(url) {
        return Ok(());
    }
    Err(HttpFailure::Unverified(
        "no digest is pinned, and a .sha256 is not trusted over plain HTTP".into(),
    ))
}

fn missing() -> HttpFailure {
    HttpFailure::Unverified("no digest is pinned, and there is no .sha256 beside it".into())
}

fn parse(bytes: &[u8], archive: &Location) -> Result<Vec<Digest>, HttpFailure> {
    checksum::read_file(bytes, &archive.file_name())
        .map_err(|reason| HttpFailure::Unverified(format!("its .sha256 {reason}")))
}
