//! The bytes of a remote file from some offset on, however many responses the server splits them
//! into.

use hyper::body::Bytes;
use reqwest::header::CONTENT_RANGE;
use reqwest::{Response, StatusCode};
use url::Url;

use super::http::{HopCheck, Http, HttpFailure};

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
