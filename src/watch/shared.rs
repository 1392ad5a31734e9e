//! What the loop shares with the other threads.

use tokio::sync::watch;

use super::health::Health;
use super::inbox::Inbox;
use super::kubernetes::{NodeAnnotations, NodeCondition};
use super::metrics::Metrics;
use super::systemd::Systemd;

pub struct Shared {
    pub inbox: Inbox,
    pub health: Health,
    pub metrics: Metrics,
    pub systemd: Systemd,
    pub applied: watch::Sender<Option<NodeAnnotations>>,
    pub condition: watch::Sender<Option<NodeCondition>>,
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
