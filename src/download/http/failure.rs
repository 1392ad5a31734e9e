//! Why a location did not deliver.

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

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(20);

/// Why a source did not deliver.
#[derive(Clone, Debug)]
pub enum HttpFailure {
    /// Worth another try, after at least this long.
    Transient(String, Duration),
    Absent(String),
    Refused(String),
    /// No digest that we may trust.
    Unverified(String),
    Mismatch(String),
    /// The fault is on this node, so no other source would do better.
    Local(Box<Error>),
}

impl HttpFailure {
    pub fn passing(reason: impl Into<String>) -> Self {
        Self::Transient(reason.into(), Duration::ZERO)
    }

    /// A local file could not be read. That is `otherwise`, unless the machine is to blame.
    pub fn unreadable(path: &Path, cause: &io::Error, otherwise: Self) -> Self {
        Error::of_machine(&format!("read {}", path.display()), cause).map_or(otherwise, Self::from)
    }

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

impl From<Error> for HttpFailure {
    fn from(error: Error) -> Self {
        Self::Local(Box::new(error))
    }
}

impl From<reqwest::Error> for HttpFailure {
    fn from(error: reqwest::Error) -> Self {
        if let Some(error) = client::machine_error("use a network socket", &error) {
            return error.into();
        }

        let tls = client::causes(&error)
            .find_map(|cause| cause.downcast_ref::<rustls::Error>())
            .cloned();
        let reason = client::describe_http_error(error);
        let Some(rustls::Error::InvalidCertificate(fault)) = tls else {
            return Self::passing(reason);
        };
        let clock = || {
            format!(
                "this node's clock, which says {}",
                humantime::format_rfc3339_seconds(SystemTime::now())
            )
        };
        match fault {
            // A board with no battery gets its time some seconds after boot.
            CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
                Self::passing(format!("the certificate is not yet valid; check {}", clock()))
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

pub fn failure(response: &Response, start: &Url) -> HttpFailure {
    let status = response.status();
    let mut reason = format!("HTTP {status}");
    if response.url().origin() != start.origin() {
        reason += &format!(" from {}", Location::Remote(response.url().clone()));
    }
    match status.as_u16() {
        404 | 410 => HttpFailure::Absent(reason),
        408 | 429 | 500.. => HttpFailure::Transient(
            reason,
            retry_after(response)
                .unwrap_or_default()
                .min(LONGEST_RETRY_AFTER),
        ),
        401 | 403 => HttpFailure::Refused(format!(
            "{reason}; check the credentials for this origin in --auth-file"
        )),
        407 => HttpFailure::Refused(format!("{reason}; put the proxy's credentials in its URL")),
        _ => HttpFailure::Refused(reason),
    }
}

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
