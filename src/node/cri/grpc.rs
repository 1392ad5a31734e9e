//! Makes gRPC calls to CRI's `RuntimeService`, each with one request and one response.

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use http::{HeaderMap, Request};
use prost::Message;
use tokio::net::UnixStream;

/// A longer response is not read. containerd's has a few kilobytes, and its configs.
const MAX_RESPONSE: usize = 4 << 20;
/// A message starts with a byte that says whether it is compressed, and four for its length.
const PREFIX_LENGTH: usize = 5;

pub enum CallError {
    /// The server speaks gRPC, and does not offer CRI.
    NoSuchService,
    /// The server answers with another error, as containerd does while it starts.
    Failed,
    Nonsense,
}

impl From<h2::Error> for CallError {
    fn from(_: h2::Error) -> Self {
        Self::Nonsense
    }
}

pub struct Client(SendRequest<Bytes>);

impl Client {
    /// Starts HTTP/2 on `stream`. The connection lasts as long as the calling tokio runtime.
    pub async fn over(stream: UnixStream) -> Result<Self, CallError> {
        let (sender, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// Calls `method` with `request`, and returns the response.
    pub async fn call<Response: Message + Default>(
        &self,
        method: &str,
        request: impl Message,
    ) -> Result<Response, CallError> {
        let mut framed = vec![0];
        framed.put_u32(request.encoded_len() as u32);
        framed.extend(request.encode_to_vec());
        let received = self.exchange(method, framed.into()).await?;
        let message = received.get(PREFIX_LENGTH..).ok_or(CallError::Nonsense)?;
        Response::decode(message).map_err(|_| CallError::Nonsense)
    }

    /// Sends `body` to `method`, and returns the body of the response.
    async fn exchange(&self, method: &str, body: Bytes) -> Result<Vec<u8>, CallError> {
        let head = Request::post(format!(
            "http://localhost/runtime.v1.RuntimeService/{method}"
        ))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())
        .map_err(|_| CallError::Nonsense)?;
        let (response, mut sending) = self.0.clone().ready().await?.send_request(head, false)?;
        // A server that has already answered with an error takes no body. The response tells why.
        let _ = sending.send_data(body, true);

        let (head, mut receiving) = response.await?.into_parts();
        // A call that fails at once has its status among the headers, and any other at the end.
        if head.headers.contains_key("grpc-status") {
            check_status(&head.headers)?;
        }
        let mut received = Vec::new();
        while let Some(chunk) = receiving.data().await.transpose()? {
            receiving.flow_control().release_capacity(chunk.len())?;
            received.extend(chunk);
            if received.len() > MAX_RESPONSE {
                return Err(CallError::Nonsense);
            }
        }
        check_status(&receiving.trailers().await?.unwrap_or_default())?;
        Ok(received)
    }
}

fn check_status(headers: &HeaderMap) -> Result<(), CallError> {
    const OK: &[u8] = b"0";
    const UNIMPLEMENTED: &[u8] = b"12";
    match headers.get("grpc-status").map(|status| status.as_bytes()) {
        Some(OK) => Ok(()),
        Some(UNIMPLEMENTED) => Err(CallError::NoSuchService),
        Some(_) => Err(CallError::Failed),
        None => Err(CallError::Nonsense),
    }
}
