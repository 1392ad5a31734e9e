//! The thread that deals with the outside world: it receives signals, serves `/healthz`, `/readyz`
//! and `/metrics`, feeds systemd's watchdog, and runs the tasks that report to Kubernetes.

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

use super::events::{self, OwnPod};
use super::kubernetes;
use super::shared::Shared;
use crate::download;
use crate::settings::WatchSettings;
use crate::sys::{Error, PublicText, Result};

/// How long a change that is under way may take to finish after SIGTERM. Cutting it short is safe
/// too.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// The longest that the units ordered after ours wait for a slow download.
const LONGEST_START: Duration = Duration::from_secs(20);

/// Starts the service thread, with the tasks that the settings ask for.
///
/// SIGHUP asks the loop to apply the settings again. SIGTERM and SIGINT ask it to stop, and end the
/// process after `SHUTDOWN_GRACE` if it has not.
pub fn start(watching: &WatchSettings, shared: &Arc<Shared>) -> Result<()> {
    let runtime = download::async_runtime()?;
    let entered = runtime.enter();
    let failed = |cause: std::io::Error| Error::from_system_call("start the watcher", &cause);
    let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
    let mut hang_up = signal(SignalKind::hangup()).map_err(failed)?;
    if let Some(address) = watching.listen {
        tokio::spawn(serve(address, shared.clone()));
    }
    if let Some(node_name) = &watching.annotate_node {
        tokio::spawn(kubernetes::keep_patched(
            node_name.clone(),
            shared.annotations.subscribe(),
        ));
        if let Some(pod) = OwnPod::from_environment(node_name) {
            for wanted in [&shared.refusal_event, &shared.gate_event] {
                tokio::spawn(events::keep_announced(pod.clone(), wanted.subscribe()));
            }
        }
        if watching.node_condition {
            tokio::spawn(kubernetes::keep_patched(
                node_name.clone(),
                shared.condition.subscribe(),
            ));
        }
    }
    tokio::spawn(notify_ready_at_the_latest(shared.clone()));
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
        tokio::time::sleep(SHUTDOWN_GRACE).await;
        std::process::exit(0)
    };
    std::thread::Builder::new()
        .spawn(move || runtime.block_on(signals))
        .map(drop)
        .map_err(failed)
}

/// Tells systemd that we have started once `LONGEST_START` has passed, so that a slow download does
/// not hold up the boot.
async fn notify_ready_at_the_latest(shared: Arc<Shared>) {
    tokio::time::sleep(LONGEST_START).await;
    shared.systemd.notify_ready();
}

/// Feeds systemd's watchdog, if it is enabled, whenever the loop is not stuck.
async fn feed_watchdog(shared: Arc<Shared>) {
    let Some(period) = sd_notify::watchdog_enabled() else {
        return;
    };
    loop {
        if shared.health.stuck_reason().is_none() {
            shared.systemd.feed_watchdog();
        }
        tokio::time::sleep(period / 3).await;
    }
}

const LISTEN_AGAIN_AFTER: Duration = Duration::from_secs(1);
const MAX_CONNECTIONS: u64 = 64;
/// A connection is closed after this long, whether or not it has been answered.
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
/// The size of a connection's buffer. It is the smallest that hyper allows.
const REQUEST_BYTES: usize = 8192;

/// The paths that the HTTP server answers.
#[derive(strum::EnumString, strum::VariantNames)]
pub enum Endpoint {
    #[strum(serialize = "/healthz")]
    Health,
    #[strum(serialize = "/readyz")]
    Readiness,
    #[strum(serialize = "/metrics")]
    Metrics,
}

/// Accepts HTTP connections for ever, and answers each in a task of its own.
///
/// At the limit of connections, a new client displaces the oldest. Idle clients can therefore
/// neither starve a probe nor make memory grow.
async fn serve(address: SocketAddr, shared: Arc<Shared>) {
    let listener = listen(address).await;
    // Clients must not get the descriptors that a repair needs.
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    let max_connections = (descriptors / 8).clamp(2, MAX_CONNECTIONS) as usize;

    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely we are out of descriptors, and some will be closed soon.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= max_connections
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(serve_connection(stream, shared.clone())));
        tokio::task::yield_now().await;
    }
}

/// Binds `address`, and tries again every second until that works. The port may still be held by
/// the pod that we replace, and the address may come up later.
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
                    "cannot listen on {address}: {cause}; repairs go on, and the port is tried every second; \
                     free it, or choose another --listen address"
                );
                has_warned = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(LISTEN_AGAIN_AFTER).await;
    }
}

/// Answers one request on `stream`, and closes the connection.
async fn serve_connection(stream: TcpStream, shared: Arc<Shared>) {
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

/// Builds the response to a request. A probe that fails answers 503, with the reason as its body.
fn respond<B>(request: &Request<B>, shared: &Shared) -> Response<String> {
    let probe = |problem: Option<PublicText>| {
        problem.map_or((StatusCode::OK, "ok\n".into()), |reason| {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n"))
        })
    };
    let (status, body) = match request.uri().path().parse() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        Ok(Endpoint::Health) => probe(shared.health.stuck_reason()),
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
