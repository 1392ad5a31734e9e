//! One GET: proxies, roots, credentials and redirects.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use reqwest::header::{LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};
use rustls::CertificateError;
use url::{Origin, Url};

use super::client::{self, Roots};
use crate::settings::{self, Credential, DownloadSettings, Location, percent_decoded};
use crate::sys::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(20);

/// May refuse a URL before it is requested.
pub type HopCheck = fn(&Url) -> std::result::Result<(), HttpFailure>;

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

pub struct Http {
    credentials: Vec<(Origin, Credential)>,
    extra_roots: Roots,
    stall: Duration,
    /// By whether they may use a proxy, and whether they need roots.
    clients: HashMap<(bool, bool), Client>,
}

impl Http {
    pub fn new(downloading: &DownloadSettings) -> Result<Self> {
        Ok(Self {
            credentials: downloading
                .auth_file
                .as_deref()
                .map(settings::read_credentials)
                .transpose()?
                .unwrap_or_default(),
            extra_roots: downloading
                .ca_file
                .as_deref()
                .map(client::read_roots)
                .transpose()?
                .unwrap_or_else(Roots::empty),
            stall: downloading
                .retry_for
                .clamp(Duration::from_secs(5), Duration::from_secs(20)),
            clients: HashMap::new(),
        })
    }

    /// Follows redirects itself, so that each hop gets only its own origin's credentials.
    /// Asks for the bytes from `offset` on. A 416 to such a range is returned like a success.
    pub async fn get(
        &mut self,
        start: &Url,
        offset: u64,
        check: HopCheck,
    ) -> std::result::Result<Response, HttpFailure> {
        let is_range = offset > 0;
        let mut url = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            check(&url)?;
            // These fail only for a URL that can hold no credentials.
            let _ = (url.set_username(""), url.set_password(None));
            let mut request = self.client(&url)?.get(url.clone());
            if is_range {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            let request = match self.credential(start, &url) {
                Some(Credential::Basic { username, password }) => {
                    request.basic_auth(username, Some(password))
                }
                Some(Credential::Bearer(token)) => request.bearer_auth(token),
                None => request,
            };
            let response = request.send().await?;
            let status = response.status();
            if status.is_success() || (is_range && status == StatusCode::RANGE_NOT_SATISFIABLE) {
                return Ok(response);
            }
            let target = if status.is_redirection() {
                response.headers().get(LOCATION)
            } else {
                None
            };
            let Some(next) = target
                .and_then(|target| url.join(&String::from_utf8_lossy(target.as_bytes())).ok())
            else {
                return Err(failure(&response, start));
            };
            if next.scheme() != "https" && next.scheme() != url.scheme() {
                return Err(HttpFailure::Refused(format!(
                    "refused a redirect from {} to {}",
                    url.scheme().to_uppercase(),
                    next.scheme().to_uppercase()
                )));
            }
            url = next;
        }
        Err(HttpFailure::Refused(format!(
            "more than {MAX_REDIRECTS} redirects"
        )))
    }

    fn credential(&self, start: &Url, hop: &Url) -> Option<Credential> {
        if hop.origin() == start.origin()
            && (!start.username().is_empty() || start.password().is_some())
        {
            return Some(Credential::Basic {
                username: percent_decoded(start.username()),
                password: percent_decoded(start.password().unwrap_or_default()),
            });
        }
        self.credentials
            .iter()
            .find(|(origin, _)| *origin == hop.origin())
            .map(|(_, credential)| credential.clone())
    }

    fn client(&mut self, url: &Url) -> Result<Client> {
        let use_proxy = client::route(url)?.is_some();
        let key = (use_proxy, use_proxy || url.scheme() == "https");
        if let Some(client) = self.clients.get(&key) {
            return Ok(client.clone());
        }
        let mut roots = self.extra_roots.clone();
        if key.1 {
            roots.add(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
            roots.add(client::system_certificates()?);
        }
        let client = client::build_client(roots, self.stall, use_proxy)?;
        Ok(self.clients.entry(key).or_insert(client).clone())
    }
}

fn failure(response: &Response, start: &Url) -> HttpFailure {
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
