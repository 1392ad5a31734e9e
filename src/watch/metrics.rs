//! The Prometheus metrics that `/metrics` serves. The help text in `Metrics::new` says what each
//! one means.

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

/// All metrics of the watcher. Those without labels are set directly through their fields.
pub struct Metrics {
    /// The lock is also held while `info` is replaced, so that no scrape finds that metric empty.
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
    /// Registers every metric, and creates each series at zero.
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut owned_registry = Registry::with_prefix("cni_installer");
        let registry = &mut owned_registry;
        let metrics = Self {
            info: add(
                registry,
                "info",
                "The installer's version, and the plugins version and config digest that are applied",
            ),
            drift: add(
                registry,
                "drift",
                "Files found to differ from what was installed, by kind",
            ),
            repairs: add(
                registry,
                "repairs",
                "Files repaired, by the kind of their drift",
            ),
            findings: add(
                registry,
                "findings",
                "What the cheap checks of doctor found at the last resync, by code",
            ),
            trial: add(
                registry,
                "trial",
                "1 for the verdict on the latest settings, else on the config in force",
            ),
            peers: add(
                registry,
                "peers",
                "The other nodes that the last round probed, by what it found",
            ),
            repair_failures: add(
                registry,
                "repair_failures",
                "Attempts to repair a file that failed",
            ),
            download_failures: add(
                registry,
                "download_failures",
                "Attempts to get an archive from a source that failed",
            ),
            dropped_log_lines: add(
                registry,
                "dropped_log_lines",
                "Log lines that were dropped because nobody read them",
            ),
            ready: add(registry, "ready", "Whether /readyz answers 200"),
            in_sync: add(
                registry,
                "in_sync",
                "Whether the files were as installed at the last check",
            ),
            contested: add(
                registry,
                "contested_files",
                "Files that another writer keeps reverting",
            ),
            shadowed: add(
                registry,
                "shadowed",
                "Whether another config wins over ours",
            ),
            settings_rejected: add(
                registry,
                "settings_rejected",
                "Whether the latest settings are invalid or could not be applied",
            ),
            last_success: add(
                registry,
                "last_success_timestamp_seconds",
                "When a check last found the files as installed",
            ),
            polling: add(
                registry,
                "polling",
                "Whether inotify is unavailable, so that drift shows only at each resync",
            ),
            registry: Mutex::new(owned_registry),
        };
        // Create the counters at 0, because a series that first appears at 1 shows no increase.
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
            drop(metrics.drift.get_or_create(&kind_label(state)));
            drop(metrics.repairs.get_or_create(&kind_label(state)));
        }
        metrics.set_applied(&NodeAnnotations::default());
        metrics.set_verdict(None);
        metrics.set_findings(&[]);
        metrics.set_peers(&[]);
        metrics
    }

    /// Counts a file that was found to have drifted in this way.
    pub fn count_drift(&self, state: FileState) {
        self.drift.get_or_create(&kind_label(state)).inc();
    }

    /// Counts a repair of a file that had drifted in this way.
    pub fn count_repair(&self, state: FileState) {
        self.repairs.get_or_create(&kind_label(state)).inc();
    }

    /// Sets the number of findings for every code, with 0 for the codes that are not in `found`.
    pub fn set_findings(&self, found: &[FindingCode]) {
        for code in FindingCode::iter() {
            let count = found.iter().filter(|other| **other == code).count();
            self.findings
                .get_or_create(&vec![("code", code.to_string())])
                .set(count as i64);
        }
    }

    /// Sets the number of peers in every state, from the results of one round.
    pub fn set_peers(&self, results: &[PeerResult]) {
        for state in PeerState::iter() {
            let count = results
                .iter()
                .filter(|result| result.state() == state)
                .count();
            self.peers
                .get_or_create(&vec![("state", state.to_string())])
                .set(count as i64);
        }
    }

    /// Sets the trial's series for `verdict` to 1, and all others to 0.
    pub fn set_verdict(&self, verdict: Option<VerdictKind>) {
        for kind in VerdictKind::iter() {
            self.trial
                .get_or_create(&vec![("verdict", kind.to_string())])
                .set((verdict == Some(kind)).into());
        }
    }

    /// Replaces the one series of `info` by one that describes the applied generation.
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

    /// Returns all metrics in Prometheus's text format.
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

/// Returns the `kind` label for a kind of drift.
fn kind_label(state: FileState) -> Labels {
    vec![("kind", state.to_string())]
}
