//! What the loop shares with the other threads.

use tokio::sync::watch;

use super::health::Health;
use super::inbox::Inbox;
use super::kubernetes::{Applied, Condition};
use super::metrics::Metrics;
use super::systemd::Systemd;

pub struct Shared {
    pub inbox: Inbox,
    pub health: Health,
    pub metrics: Metrics,
    pub systemd: Systemd,
    pub applied: watch::Sender<Option<Applied>>,
    pub condition: watch::Sender<Option<Condition>>,
}

impl Shared {
    pub fn new() -> Self {
        Self {
            inbox: Inbox::default(),
            health: Health::new(),
            metrics: Metrics::new(),
            systemd: Systemd::default(),
            applied: watch::Sender::new(None),
            condition: watch::Sender::new(None),
        }
    }
}
