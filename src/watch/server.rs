//! `/healthz`, `/readyz` and `/metrics`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::Shared;
use crate::text::printable;

const MOST_CONNECTIONS: usize = 64;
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

/// At the limit a new client displaces the oldest, so idle ones can neither starve a probe nor grow memory.
pub async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Some will have been closed soon.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MOST_CONNECTIONS {
            open.pop_front().iter().for_each(JoinHandle::abort);
        }
        open.push_back(tokio::spawn(answer(stream, shared.clone())));
        tokio::task::yield_now().await;
    }
}

async fn answer(stream: TcpStream, shared: Arc<Shared>) {
    let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(respond(&request, &shared))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(CONNECTION_LIFE, connection).await;
}

fn respond<B>(request: &Request<B>, shared: &Shared) -> Response<String> {
    let probe = |fault: Option<String>| {
        fault.map_or((StatusCode::OK, "ok\n".into()), |reason| {
            (StatusCode::SERVICE_UNAVAILABLE, printable(&reason) + "\n")
        })
    };
    let (status, body) = match request.uri().path().parse() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        Ok(Endpoint::Health) => probe(shared.health.stuck()),
        Ok(Endpoint::Readiness) => probe(shared.health.unready()),
        Ok(Endpoint::Metrics) => (StatusCode::OK, shared.metrics.render()),
        Err(_) => (StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
