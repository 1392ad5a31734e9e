//! The thread that faces outward: signals, the HTTP endpoints, systemd and the API server.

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
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

use super::kubernetes;
use super::shared::Shared;
use crate::download;
use crate::settings::WatchSettings;
use crate::sys::{Error, PublicText, Result};

/// How long a change under way may finish after SIGTERM. Cutting it short is safe too.
const GRACE: Duration = Duration::from_secs(2);
/// The longest that the units ordered after ours wait for a slow download.
const LONGEST_START: Duration = Duration::from_secs(20);

pub fn start(watching: &WatchSettings, shared: &Arc<Shared>) -> Result<()> {
    let runtime = download::async_runtime()?;
    let entered = runtime.enter();
    let failed = |cause: std::io::Error| Error::of_process("start the watcher", &cause);
    let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
    let mut hang_up = signal(SignalKind::hangup()).map_err(failed)?;
    if let Some(address) = watching.listen {
        tokio::spawn(serve(address, shared.clone()));
    }
    if let Some(node) = &watching.annotate_node {
        tokio::spawn(kubernetes::follow(node.clone(), shared.applied.subscribe()));
        if watching.node_condition {
            tokio::spawn(kubernetes::follow(
                node.clone(),
                shared.condition.subscribe(),
            ));
        }
    }
    tokio::spawn(limit_start(shared.clone()));
    tokio::spawn(feed_watchdog(shared.clone()));
    drop(entered);

    let shared = shared.clone();
    let signals = async move {
        loop {
            tokio::select! {
                _ = hang_up.recv() => shared.inbox.post(|events| events.reload = true),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
        shared.inbox.post(|events| events.stop = true);
        tokio::time::sleep(GRACE).await;
        std::process::exit(0)
    };
    std::thread::Builder::new()
        .spawn(move || runtime.block_on(signals))
        .map(drop)
        .map_err(failed)
}

async fn limit_start(shared: Arc<Shared>) {
    tokio::time::sleep(LONGEST_START).await;
    shared.systemd.started();
}

/// Feeds the watchdog for as long as the loop is not stuck.
async fn feed_watchdog(shared: Arc<Shared>) {
    let Some(period) = sd_notify::watchdog_enabled() else {
        return;
    };
    loop {
        if shared.health.stuck().is_none() {
            shared.systemd.feed_watchdog();
        }
        tokio::time::sleep(period / 3).await;
    }
}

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
