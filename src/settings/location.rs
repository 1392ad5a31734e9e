//! Parses and prints the place that a download comes from.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::sys::{Digest, base_name};

/// An HTTP(S) URL or a local path. It prints without credentials or query string, with `Debug` too.
#[derive(Clone, PartialEq)]
pub enum Location {
    Remote(Url),
    Local(PathBuf),
}

impl Location {
    /// Parses an `https://`, `http://` or `file://` URL, or a path. A relative path starts at
    /// `base`. The error never repeats the text, which may hold a secret.
    pub fn parse(text: &str, base: &Path) -> Result<Self, String> {
        if !text.contains("://") {
            let first = text.split('/').next().unwrap_or_default();
            if first.contains(':') && !base.join(text).exists() {
                return Err("a URL must start with https:// or http://".into());
            }
            return Ok(Self::Local(base.join(text)));
        }
        let url = Url::parse(text)
            .map_err(|error| format!("not a valid URL ({error}); percent-encode any password"))?;
        match url.scheme() {
            "http" | "https" => Ok(Self::Remote(url)),
            "file" => url
                .to_file_path()
                .map(Self::Local)
                .map_err(|()| "a file URL must have no host".into()),
            _ => Err("only https://, http:// and file:// URLs and paths are supported".into()),
        }
    }

    /// Returns the location of `relative` below this directory. A query string, which may be a
    /// signature, is kept.
    pub fn join(&self, relative: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.join(relative)),
            Self::Remote(url) => Self::with_path(
                url,
                &format!("{}/{relative}", url.path().trim_end_matches('/')),
            ),
        }
    }

    /// Returns the location of the `.sha256` file beside this file.
    pub fn checksum_file(&self) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.with_added_extension("sha256")),
            Self::Remote(url) => Self::with_path(url, &format!("{}.sha256", url.path())),
        }
    }

    fn with_path(url: &Url, path: &str) -> Self {
        let mut url = url.clone();
        url.set_path(path);
        Self::Remote(url)
    }

    /// Returns true if this is a URL with a user, a password or a query string.
    pub fn has_credentials(&self) -> bool {
        matches!(self, Self::Remote(url) if url.authority().contains('@') || url.query().is_some())
    }

    /// Returns the last component of the path, percent-decoded if it is a URL's.
    pub fn file_name(&self) -> String {
        match self {
            Self::Local(path) => base_name(path),
            Self::Remote(url) => base_name(Path::new(&percent_decoded(url.path()))),
        }
    }

    /// Returns a digest that tells two locations apart, query string included, without revealing
    /// that string. A user and password play no part.
    pub fn fingerprint(&self) -> Digest {
        let query = match self {
            Self::Remote(url) => url.query(),
            Self::Local(_) => None,
        };
        Digest::of(format!("{self}?{}", query.unwrap_or_default()).as_bytes())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Remote(url) => write!(f, "{}{}", url.origin().ascii_serialization(), url.path()),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Decodes the `%XX` escapes in a part of a URL. Bytes that are not UTF-8 are replaced.
pub fn percent_decoded(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

/// Returns true if the URL's host is `localhost` or a loopback address.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}
