//! One GET: proxies, roots, credentials and redirects.

use std::collections::HashMap;
use std::time::Duration;

use hyper::body::Bytes;
use reqwest::header::{CONTENT_RANGE, LOCATION, RANGE};
use reqwest::{Client, Response, StatusCode};
use url::{Origin, Url};

use super::certificates::Roots;
use super::failure::{HttpFailure, failure};
use super::{client, proxy};
use crate::settings::{self, Credential, DownloadSettings, percent_decoded};
use crate::sys::Error;

const MAX_REDIRECTS: usize = 10;

/// May refuse a URL before it is requested.
pub type HopCheck = fn(&Url) -> Result<(), HttpFailure>;

pub struct Http {
    credentials: Vec<(Origin, Credential)>,
    extra_roots: Roots,
    stall: Duration,
    /// By whether they may use a proxy, and whether they need roots.
    clients: HashMap<(bool, bool), Client>,
}

impl Http {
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
            stall: downloading
                .retry_for
                .clamp(Duration::from_secs(5), Duration::from_secs(20)),
            clients: HashMap::new(),
        })
    }

    /// Follows redirects itself, so that each hop gets only its own origin's credentials.
    /// Asks for the bytes from `offset` on. A 416 to such a range is returned like a success.
    async fn get(
        &mut self,
        start: &Url,
        offset: u64,
        check: HopCheck,
    ) -> Result<Response, HttpFailure> {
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

    fn client(&mut self, url: &Url) -> Result<Client, Error> {
        let use_proxy = proxy::route(url)?.is_some();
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

pub struct Body<'a> {
    http: &'a mut Http,
    url: &'a Url,
    check: HopCheck,
    /// The offset of the next byte that the caller lacks.
    offset: u64,
    /// `None` once nothing more is to be had.
    piece: Option<PartialResponse>,
    /// The size of the whole file, if the server has said it.
    pub total: Option<u64>,
    /// The file came in more than one response, and so perhaps from more than one version of it.
    pub is_pieced: bool,
}

/// One response.
struct PartialResponse {
    response: Response,
    asked_from: u64,
    /// The offset in the file of the response's next byte.
    position: u64,
}

impl<'a> Body<'a> {
    pub async fn open(
        http: &'a mut Http,
        url: &'a Url,
        offset: u64,
        check: HopCheck,
    ) -> Result<Self, HttpFailure> {
        let mut body = Self {
            http,
            url,
            check,
            offset,
            piece: None,
            total: None,
            is_pieced: false,
        };
        body.piece = body.request().await?;
        Ok(body)
    }

    /// The next bytes. `None` says that the server has no more, and the caller's digest whether
    /// that is all.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, HttpFailure> {
        while let Some(piece) = &mut self.piece {
            if let Some(chunk) = piece.response.chunk().await? {
                // A server that ignores `Range` starts again at 0, and what we have is skipped.
                let known = (self.offset - piece.position).min(chunk.len() as u64);
                piece.position += chunk.len() as u64;
                self.offset = self.offset.max(piece.position);
                return Ok(Some(chunk.slice(known as usize..)));
            }

            let is_partial = piece.response.status() == StatusCode::PARTIAL_CONTENT;
            let has_advanced = self.offset > piece.asked_from;
            let may_have_more = self.total.is_none_or(|total| self.offset < total);
            self.piece = None;
            if is_partial && has_advanced && may_have_more {
                self.piece = self.request().await?;
            }
        }
        Ok(None)
    }

    async fn request(&mut self) -> Result<Option<PartialResponse>, HttpFailure> {
        self.is_pieced |= self.offset > 0;
        let response = self.http.get(self.url, self.offset, self.check).await?;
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
            _ if self.offset == 0 => Err(HttpFailure::Refused(
                "HTTP 206, but not with the start of the file".into(),
            )),
            _ => Ok(None),
        }
    }
}

/// The first byte's offset, and the size of the whole file unless that is `*`.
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
