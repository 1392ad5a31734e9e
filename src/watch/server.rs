//! `/healthz`, `/readyz` and `/metrics`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::shared::Shared;
use crate::sys::PublicText;

const LISTEN_AGAIN_AFTER: Duration = Duration::from_secs(1);
const MAX_CONNECTIONS: u64 = 64;
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
/// The least that hyper allows.
const REQUEST_BYTES: usize = 8192;

#[derive(strum::EnumString, strum::VariantNames)]
pub enum Endpoint {
    #[strum(serialize = "/healthz")]
    Health,
    #[strum(serialize = "/readyz")]
    Readiness,
    #[strum(serialize = "/metrics")]
    Metrics,
}

/// At the limit a new client displaces the oldest, so idle ones can neither starve a probe nor grow
/// memory.
pub async fn serve(address: SocketAddr, shared: Arc<Shared>) {
    let listener = listen(address).await;
    // Clients must not get the descriptors that a repair needs.
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    let max_connections = (descriptors / 8).clamp(2, MAX_CONNECTIONS) as usize;

    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Some will have been closed soon.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= max_connections
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(answer(stream, shared.clone())));
        tokio::task::yield_now().await;
    }
}

/// The port may still be held by the pod that we replace, and the address may come up later.
async fn listen(address: SocketAddr) -> TcpListener {
    let mut has_warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                tracing::info!(address = %listener.local_addr().unwrap_or(address), "listening");
                return listener;
            }
            Err(cause) if !has_warned => {
                tracing::warn!(
                    "cannot listen on {address}: {cause}; the node is guarded, and the port is tried every second; \
                     free it, or choose another --listen address"
                );
                has_warned = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(LISTEN_AGAIN_AFTER).await;
    }
}

async fn answer(stream: TcpStream, shared: Arc<Shared>) {
    let service =
        service_fn(|request| std::future::ready(Ok::<_, Infallible>(respond(&request, &shared))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that is slow, or speaks no HTTP, is simply dropped.
    let _ = tokio::time::timeout(CONNECTION_LIFE, connection).await;
}

fn respond<B>(request: &Request<B>, shared: &Shared) -> Response<String> {
    let probe = |fault: Option<PublicText>| {
        fault.map_or((StatusCode::OK, "ok\n".into()), |reason| {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n"))
        })
    };
    let (status, body) = match request.uri().path().parse() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        Ok(Endpoint::Health) => probe(shared.health.stuck()),
        Ok(Endpoint::Readiness) => probe(shared.health.unready()),
        Ok(Endpoint::Metrics) => (StatusCode::OK, shared.metrics.render()),
        Err(_) => (
            StatusCode::NOT_FOUND,
            "try /healthz, /readyz or /metrics\n".into(),
        ),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(
        CONTENT_TYPE,
        HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
    );
    response
}
