//! The Prometheus metrics.

use std::sync::{Mutex, PoisonError};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};
use strum::IntoEnumIterator;

use super::kubernetes::NodeAnnotations;
use crate::doctor::FindingCode;
use crate::install::FileState;
use crate::peers::{PeerResult, PeerState};
use crate::state::VerdictKind;

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    /// Held while `info` is swapped too, so that no scrape finds it empty.
    registry: Mutex<Registry>,
    info: Family<Labels, Gauge>,
    drift: Family<Labels, Counter>,
    repairs: Family<Labels, Counter>,
    findings: Family<Labels, Gauge>,
    trial: Family<Labels, Gauge>,
    peers: Family<Labels, Gauge>,
    pub repair_failures: Counter,
    pub download_failures: Counter,
    dropped_log_lines: Counter,
    pub ready: Gauge,
    pub in_sync: Gauge,
    pub contested: Gauge,
    pub shadowed: Gauge,
    pub settings_rejected: Gauge,
    pub last_success: Gauge,
    pub polling: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("cni_installer");
        let r = &mut registry;
        let metrics = Self {
            info: add(
                r,
                "info",
                "The installer's version, and the plugins version and config digest that are applied",
            ),
            drift: add(r, "drift", "Files found to differ from the record, by kind"),
            repairs: add(r, "repairs", "Files repaired, by the kind of their drift"),
            findings: add(
                r,
                "findings",
                "What the cheap checks of doctor found at the last resync, by code",
            ),
            trial: add(
                r,
                "trial",
                "1 for the verdict on the latest settings, else on the config in force",
            ),
            peers: add(
                r,
                "peers",
                "The other nodes that the last round probed, by what it found",
            ),
            repair_failures: add(
                r,
                "repair_failures",
                "Attempts to repair a file that failed",
            ),
            download_failures: add(
                r,
                "download_failures",
                "Attempts to get an archive from a source that failed",
            ),
            dropped_log_lines: add(
                r,
                "dropped_log_lines",
                "Log lines that were dropped because nobody read them",
            ),
            ready: add(r, "ready", "Whether /readyz answers 200"),
            in_sync: add(
                r,
                "in_sync",
                "Whether the disk matched the record after the last look",
            ),
            contested: add(
                r,
                "contested_files",
                "Files that another writer keeps reverting",
            ),
            shadowed: add(r, "shadowed", "Whether another config wins over ours"),
            settings_rejected: add(
                r,
                "settings_rejected",
                "Whether the latest settings are bad or could not be met",
            ),
            last_success: add(
                r,
                "last_success_timestamp_seconds",
                "When a look last ended with the disk matching the record",
            ),
            polling: add(
                r,
                "polling",
                "Whether inotify is unavailable, so that drift shows only at each resync",
            ),
            registry: Mutex::new(registry),
        };
        // A series that is born at 1 shows no increase.
        for state in [
            FileState::Missing,
            FileState::Modified,
            FileState::WrongMode,
            FileState::WrongOwner,
            FileState::WrongType,
            FileState::Unreadable,
            FileState::Stale,
            FileState::Unwanted,
        ] {
            drop(metrics.drift.get_or_create(&kind(state)));
            drop(metrics.repairs.get_or_create(&kind(state)));
        }
        metrics.set_applied(&NodeAnnotations::default());
        metrics.set_verdict(None);
        metrics.set_findings(&[]);
        metrics.set_peers(&[]);
        metrics
    }

    pub fn drifted(&self, state: FileState) {
        self.drift.get_or_create(&kind(state)).inc();
    }

    pub fn repaired(&self, state: FileState) {
        self.repairs.get_or_create(&kind(state)).inc();
    }

    pub fn set_findings(&self, found: &[FindingCode]) {
        for code in FindingCode::iter() {
            let count = found.iter().filter(|other| **other == code).count();
            self.findings
                .get_or_create(&vec![("code", code.to_string())])
                .set(count as i64);
        }
    }

    pub fn set_peers(&self, sightings: &[PeerResult]) {
        for state in PeerState::iter() {
            let count = sightings.iter().filter(|it| it.state() == state).count();
            self.peers
                .get_or_create(&vec![("state", state.to_string())])
                .set(count as i64);
        }
    }

    pub fn set_verdict(&self, verdict: Option<VerdictKind>) {
        for kind in VerdictKind::iter() {
            self.trial
                .get_or_create(&vec![("verdict", kind.to_string())])
                .set((verdict == Some(kind)).into());
        }
    }

    pub fn set_applied(&self, applied: &NodeAnnotations) {
        let _registry = self.registry.lock();
        let labels = vec![
            ("version", env!("CARGO_PKG_VERSION").into()),
            (
                "plugins_version",
                applied.plugins_version.clone().unwrap_or_default(),
            ),
            (
                "config_sha256",
                applied.config_sha256.clone().unwrap_or_default(),
            ),
        ];
        self.info.clear();
        self.info.get_or_create(&labels).set(1);
    }

    pub fn render(&self) -> String {
        self.dropped_log_lines
            .inc_by(crate::sys::log::dropped_lines() - self.dropped_log_lines.get());
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::prometheus_text::encode(
            &mut text,
            &self.registry.lock().unwrap_or_else(PoisonError::into_inner),
        );
        text
    }
}

fn kind(state: FileState) -> Labels {
    vec![("kind", state.to_string())]
}
