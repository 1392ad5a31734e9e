//! The thread that faces outward: signals, the HTTP endpoints, systemd and the API server.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::shared::Shared;
use super::{kubernetes, server, systemd};
use crate::download;
use crate::settings::WatchSettings;
use crate::sys::{Error, Result};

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
        tokio::spawn(server::serve(address, shared.clone()));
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
            systemd::feed_watchdog();
        }
        tokio::time::sleep(period / 3).await;
    }
}
