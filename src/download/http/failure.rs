//! Says why a location did not deliver a file, in kinds that decide whether to try it again and
//! which remedy the operator is given.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::RETRY_AFTER;
use rustls::CertificateError;
use url::Url;

use super::client;
use crate::settings::Location;
use crate::sys::Error;

/// A server's `Retry-After` is honoured up to this length.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(20);

/// Why one attempt to get a file from one location, remote or local, failed. Each `String` is the
/// reason that the operator reads.
#[derive(Clone, Debug)]
pub enum FetchFailure {
    /// The failure may pass, so the location is worth another try after at least this long.
    Transient(String, Duration),
    /// The location has no such file.
    Absent(String),
    /// Trying again would not help: access is denied, the certificate is bad, the file is too
    /// large, or the like.
    Refused(String),
    /// There is no trustworthy digest to check the file against.
    Unverified(String),
    /// The file's digest is not an accepted one.
    Mismatch(String),
    /// The fault is on this node, so no other location would do better.
    Local(Box<Error>),
}

impl FetchFailure {
    /// Returns a failure that may pass, with no least time to wait before the next try.
    pub fn transient(reason: impl Into<String>) -> Self {
        Self::Transient(reason.into(), Duration::ZERO)
    }

    /// Returns the failure for a local file that could not be read. That is `otherwise`, unless
    /// `cause` is trouble of the machine, such as a lack of memory, which gives `Local`.
    pub fn unreadable(path: &Path, cause: &io::Error, otherwise: Self) -> Self {
        Error::from_resource_failure(&format!("read {}", path.display()), cause)
            .map_or(otherwise, Self::from)
    }

    /// Returns the text that tells the operator what went wrong.
    pub fn reason(&self) -> &str {
        match self {
            Self::Transient(reason, _)
            | Self::Absent(reason)
            | Self::Refused(reason)
            | Self::Unverified(reason)
            | Self::Mismatch(reason) => reason,
            Self::Local(error) => &error.message,
        }
    }
}

impl From<Error> for FetchFailure {
    fn from(error: Error) -> Self {
        Self::Local(Box::new(error))
    }
}

impl From<reqwest::Error> for FetchFailure {
    /// Classifies a failed request. A network error is transient, trouble of the machine is
    /// `Local`, and a bad certificate is final unless it is merely not valid yet.
    fn from(error: reqwest::Error) -> Self {
        if let Some(error) = client::resource_error("use a network socket", &error) {
            return error.into();
        }

        let tls_error = client::causes(&error)
            .find_map(|cause| cause.downcast_ref::<rustls::Error>())
            .cloned();
        let reason = client::describe_http_error(error);
        let Some(rustls::Error::InvalidCertificate(certificate_error)) = tls_error else {
            return Self::transient(reason);
        };
        let clock = || {
            format!(
                "this node's clock, which says {}",
                humantime::format_rfc3339_seconds(SystemTime::now())
            )
        };
        match certificate_error {
            // This may pass, because a board with no battery sets its clock some seconds after
            // boot.
            CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
                Self::transient(format!("the certificate is not yet valid; check {}", clock()))
            }
            CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
                Self::Refused(format!("the certificate has expired; renew it, or check {}", clock()))
            }
            CertificateError::UnknownIssuer => Self::Refused(
                "the certificate is from an unknown issuer; name its CA, or the certificate itself, with --ca-file"
                    .into(),
            ),
            _ => Self::Refused(reason),
        }
    }
}

/// Classifies a response that does not carry the file, by its HTTP status. The reason names the
/// answering URL if redirects led to another origin than that of `first_url`.
pub fn failure_from_status(response: &Response, first_url: &Url) -> FetchFailure {
    let status = response.status();
    let mut reason = format!("HTTP {status}");
    if response.url().origin() != first_url.origin() {
        reason += &format!(" from {}", Location::Remote(response.url().clone()));
    }
    match status.as_u16() {
        404 | 410 => FetchFailure::Absent(reason),
        408 | 429 | 500.. => FetchFailure::Transient(
            reason,
            retry_after(response)
                .unwrap_or_default()
                .min(LONGEST_RETRY_AFTER),
        ),
        401 | 403 => FetchFailure::Refused(format!(
            "{reason}; check the credentials for this origin in --auth-file"
        )),
        407 => FetchFailure::Refused(format!("{reason}; put the proxy's credentials in its URL")),
        _ => FetchFailure::Refused(reason),
    }
}

/// Returns the wait that a `Retry-After` header asks for, in seconds or as a date. Returns `None`
/// if the header is missing or malformed, or its date has passed.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || {
        httpdate::parse_http_date(value)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    value
        .parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(until_date)
}
