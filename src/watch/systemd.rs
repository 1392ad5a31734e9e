//! READY, STATUS and WATCHDOG. Outside systemd each does nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sd_notify::{NotifyState, notify};

use super::Shared;

/// The longest that the units ordered after ours wait for a slow download.
const LONGEST_START: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Systemd {
    has_started: AtomicBool,
    status: Mutex<String>,
}

impl Systemd {
    /// Lets boot go on.
    pub fn started(&self) {
        if !self.has_started.swap(true, Ordering::Relaxed) {
            let _ = notify(&[NotifyState::Ready]);
        }
    }

    pub fn status(&self, text: &str) {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        if *status != text {
            text.clone_into(&mut status);
            let _ = notify(&[NotifyState::Status(&crate::text::printable(text))]);
        }
    }
}

pub async fn limit_start(shared: Arc<Shared>) {
    tokio::time::sleep(LONGEST_START).await;
    shared.systemd.started();
}

/// Feeds the watchdog for as long as the loop is not stuck.
pub async fn feed_watchdog(shared: Arc<Shared>) {
    let Some(period) = sd_notify::watchdog_enabled() else { return };
    loop {
        if shared.health.stuck().is_none() {
            let _ = notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(period / 3).await;
    }
}
