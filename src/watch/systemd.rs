//! READY, STATUS and WATCHDOG. Outside systemd each does nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use sd_notify::{NotifyState, notify};

use crate::sys::PublicText;

#[derive(Default)]
pub struct Systemd {
    has_started: AtomicBool,
    status: Mutex<PublicText>,
}

impl Systemd {
    /// Lets boot go on.
    pub fn started(&self) {
        if !self.has_started.swap(true, Ordering::Relaxed) {
            tell(NotifyState::Ready);
        }
    }

    pub fn status(&self, text: PublicText) {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        if *status != text {
            tell(NotifyState::Status(&text.to_string()));
            *status = text;
        }
    }
}

pub fn feed_watchdog() {
    tell(NotifyState::Watchdog);
}

/// If systemd does not hear, it acts on its own time-outs.
fn tell(state: NotifyState<'_>) {
    let _ = notify(&[state]);
}
