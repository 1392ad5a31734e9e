//! Sends the GET requests of a download.
//!
//! `HttpSession` gets one response, following redirects and adding credentials. `Body` builds on it
//! to read a file from some offset on, however many responses the server splits the file into.

use std::collections::HashMap;
use std::time::Duration;

use hyper::body::Bytes;
use reqwest::header::{CONTENT_RANGE, LOCATION, RANGE};
use reqwest::{Client, Response, StatusCode};
use url::{Origin, Url};

use super::certificates::Roots;
use super::failure::{FetchFailure, failure_from_status};
use super::{client, proxy};
use crate::settings::{self, Credential, DownloadSettings, percent_decoded};
use crate::sys::Error;

const MAX_REDIRECTS: usize = 10;

/// A check that may refuse a URL before it is requested. It is applied to each redirect too.
pub type UrlCheck = fn(&Url) -> Result<(), FetchFailure>;

/// The credentials, certificates and clients that the requests of one download share.
pub struct HttpSession {
    /// The entries of `--auth-file`.
    credentials: Vec<(Origin, Credential)>,
    /// The certificates of `--ca-file`, trusted besides the built-in ones and the system's.
    extra_roots: Roots,
    /// How long a server may be silent before the request fails.
    stall_timeout: Duration,
    /// The clients built so far. Each is built when a request first needs it.
    clients: HashMap<ClientKind, Client>,
}

/// How a client reaches its server. Only `DirectHttp` can do without loading the built-in and the
/// system's root certificates.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum ClientKind {
    DirectHttp,
    DirectHttps,
    Proxied,
}

impl HttpSession {
    /// Reads `--auth-file` and `--ca-file`, and fails if either is unusable. Makes no request.
    pub fn new(downloading: &DownloadSettings) -> Result<Self, Error> {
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
            stall_timeout: downloading
                .retry_for
                .clamp(Duration::from_secs(5), Duration::from_secs(20)),
            clients: HashMap::new(),
        })
    }

    /// Requests the bytes of a file from `offset` on, and returns the first response that is not a
    /// redirect. An error status is a failure, except for 416 in reply to a range, which says that
    /// the file has no bytes from `offset` on.
    ///
    /// Redirects are followed here, not by the client, so that each hop gets only the credentials
    /// of its own origin.
    async fn get(
        &mut self,
        first_url: &Url,
        offset: u64,
        check_url: UrlCheck,
    ) -> Result<Response, FetchFailure> {
        let is_range = offset > 0;
        let mut url = first_url.clone();
        for _ in 0..=MAX_REDIRECTS {
            check_url(&url)?;
            // Credentials are added below, so they are taken out of the URL. These calls fail only
            // for a URL that can hold none.
            let _ = (url.set_username(""), url.set_password(None));
            let mut request = self.client_for(&url)?.get(url.clone());
            if is_range {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            let request = match self.credential_for(first_url, &url) {
                Some(Credential::Basic { username, password }) => {
                    request.basic_auth(username, Some(password))
                }
                Some(Credential::Bearer(token)) => request.bearer_auth(token),
                None => request,
            };
            let response = request.send().await?;
            let status = response.status();
            let is_past_end = is_range && status == StatusCode::RANGE_NOT_SATISFIABLE;
            if status.is_success() || is_past_end {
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
                return Err(failure_from_status(&response, first_url));
            };
            if next.scheme() != "https" && next.scheme() != url.scheme() {
                return Err(FetchFailure::Refused(format!(
                    "refused a redirect from {} to {}",
                    url.scheme().to_uppercase(),
                    next.scheme().to_uppercase()
                )));
            }
            url = next;
        }
        Err(FetchFailure::Refused(format!(
            "more than {MAX_REDIRECTS} redirects"
        )))
    }

    /// Returns the credential to send to `hop`. A user and password in `first_url` come first, but
    /// only for that URL's own origin. Otherwise the entry of `--auth-file` for the origin applies.
    fn credential_for(&self, first_url: &Url, hop: &Url) -> Option<Credential> {
        let url_has_credentials =
            !first_url.username().is_empty() || first_url.password().is_some();
        if hop.origin() == first_url.origin() && url_has_credentials {
            return Some(Credential::Basic {
                username: percent_decoded(first_url.username()),
                password: percent_decoded(first_url.password().unwrap_or_default()),
            });
        }
        self.credentials
            .iter()
            .find(|(origin, _)| *origin == hop.origin())
            .map(|(_, credential)| credential.clone())
    }

    /// Returns the client that suits the scheme and proxy of `url`, and builds it on first use.
    /// Fails if the environment names an unusable proxy for `url`.
    fn client_for(&mut self, url: &Url) -> Result<Client, Error> {
        let use_proxy = proxy::proxy_for(url)?.is_some();
        let kind = if use_proxy {
            ClientKind::Proxied
        } else if url.scheme() == "https" {
            ClientKind::DirectHttps
        } else {
            ClientKind::DirectHttp
        };
        if let Some(client) = self.clients.get(&kind) {
            return Ok(client.clone());
        }
        let mut roots = self.extra_roots.clone();
        if kind != ClientKind::DirectHttp {
            roots.add(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
            roots.add(client::system_certificates()?);
        }
        let client = client::build_client(roots, self.stall_timeout, use_proxy)?;
        Ok(self.clients.entry(kind).or_insert(client).clone())
    }
}

/// The bytes of a remote file from some offset on. If a server answers with only a part of the
/// file, the rest is requested.
pub struct Body<'a> {
    http: &'a mut HttpSession,
    url: &'a Url,
    check_url: UrlCheck,
    /// The offset of the next byte that the caller lacks.
    offset: u64,
    /// The response that is being read, or `None` once the server has nothing more.
    current: Option<PartialResponse>,
    /// The size of the whole file in bytes, if the server has said it.
    pub total: Option<u64>,
    /// True if a request started past the first byte. The file then came in more than one response,
    /// and so perhaps from more than one version of it.
    pub is_resumed: bool,
}

/// One response, which carries the whole file or a part of it.
struct PartialResponse {
    response: Response,
    /// The offset that the request asked for.
    asked_from: u64,
    /// The offset in the file of the response's next byte.
    position: u64,
}

impl<'a> Body<'a> {
    /// Sends the first request for the bytes of `url` from `offset` on.
    pub async fn open(
        http: &'a mut HttpSession,
        url: &'a Url,
        offset: u64,
        check_url: UrlCheck,
    ) -> Result<Self, FetchFailure> {
        let mut body = Self {
            http,
            url,
            check_url,
            offset,
            current: None,
            total: None,
            is_resumed: false,
        };
        body.current = body.request_rest().await?;
        Ok(body)
    }

    /// Returns the next bytes of the file, or `None` if the server has no more. That does not prove
    /// the file complete: only the caller's check of the digest does.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, FetchFailure> {
        while let Some(current) = &mut self.current {
            if let Some(chunk) = current.response.chunk().await? {
                // A server that ignores `Range` starts again at 0, so skip what the caller has.
                let already_delivered = (self.offset - current.position).min(chunk.len() as u64);
                current.position += chunk.len() as u64;
                self.offset = self.offset.max(current.position);
                return Ok(Some(chunk.slice(already_delivered as usize..)));
            }

            let is_partial = current.response.status() == StatusCode::PARTIAL_CONTENT;
            let has_advanced = self.offset > current.asked_from;
            let may_have_more = self.total.is_none_or(|total| self.offset < total);
            self.current = None;
            let should_ask_for_rest = is_partial && has_advanced && may_have_more;
            if should_ask_for_rest {
                self.current = self.request_rest().await?;
            }
        }
        Ok(None)
    }

    /// Requests the bytes that the caller still lacks. Returns `None` if the server has no such
    /// bytes, or if its answer cannot be joined to those that the caller has. An answer that does
    /// not fit the very start of the file is a failure instead.
    async fn request_rest(&mut self) -> Result<Option<PartialResponse>, FetchFailure> {
        self.is_resumed |= self.offset > 0;
        let response = self.http.get(self.url, self.offset, self.check_url).await?;
        let extent = match response.status() {
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(None),
            StatusCode::PARTIAL_CONTENT => {
                let header = response.headers().get(CONTENT_RANGE);
                header.and_then(|header| parse_content_range(header.to_str().ok()?))
            }
            _ => Some((0, response.content_length())),
        };

        match extent {
            Some((position, total)) if position <= self.offset => {
                self.total = total;
                Ok(Some(PartialResponse {
                    response,
                    asked_from: self.offset,
                    position,
                }))
            }
            _ if self.offset == 0 => Err(FetchFailure::Refused(
                "HTTP 206, but not with the start of the file".into(),
            )),
            _ => Ok(None),
        }
    }
}

/// Parses a `Content-Range` header into the offset of the response's first byte, and the size of
/// the whole file unless that is `*`.
fn parse_content_range(header: &str) -> Option<(u64, Option<u64>)> {
    let (first, rest) = header.strip_prefix("bytes ")?.split_once('-')?;
    let total = rest
        .split_once('/')
        .and_then(|(_, total)| total.trim().parse().ok());
    Some((first.trim().parse().ok()?, total))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_content_range_gives_the_first_byte_and_the_size() {
        assert_eq!(
            parse_content_range("bytes 100-199/1000"),
            Some((100, Some(1000)))
        );
        assert_eq!(parse_content_range("bytes 0-99/*"), Some((0, None)));
        assert_eq!(parse_content_range("bytes */1000"), None);
        assert_eq!(parse_content_range("lines 0-9/10"), None);
    }
}
