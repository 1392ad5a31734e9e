//! The node as its runtime sees it, and the report so far.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::finding::{Finding, FindingCode, Note};
use super::probes::Probes;
use super::remedy::{Remedy, install};
use super::report::DoctorReport;
use crate::cni::NetworkConfig;
use crate::node::{self, Analysis, Attachment, Chain, Runtime, Snapshot};
use crate::state::Generation;
use crate::sys::{Result, parent, text};

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// For the watcher: it starts no program, and hashes only a plugin that may hide ours. It may
    /// run in a container that has only some of the node's directories, so what it cannot see is no
    /// finding.
    Glance,
    /// All that sends no packet.
    Quiet,
    Full,
}

pub struct Diagnosis<'a> {
    pub analysis: &'a Analysis,
    pub snapshot: &'a Snapshot,
    pub probes: &'a Probes,
    pub effort: Effort,
    pub installed: Option<&'a Generation>,
    pub runtime: &'a Runtime,
    pub is_runtime_found: bool,
    /// Those of the pods that run.
    pub attachments: Vec<&'a Attachment>,
    pub report: DoctorReport,
}

/// A chain that new pods get, or are meant to get.
pub struct ActiveNetwork {
    pub path: PathBuf,
    pub config: Arc<NetworkConfig>,
    /// An earlier remedy takes it out of use, so its faults need none.
    pub is_displaced: bool,
}

impl ActiveNetwork {
    pub fn new(chain: &Chain, is_displaced: bool) -> Self {
        Self {
            path: chain.path.clone(),
            config: chain.config.clone(),
            is_displaced,
        }
    }
}

impl Diagnosis<'_> {
    pub fn is_thorough(&self) -> bool {
        self.effort != Effort::Glance
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.snapshot.exists(path)
    }

    pub fn is_declared(&self, path: &Path) -> bool {
        self.analysis.is_declared(path)
    }

    /// The drop-ins that the last entries of this chain come from, in order.
    pub fn drop_ins_of(&self, network: &ActiveNetwork) -> Vec<&Path> {
        let file = self.snapshot.config(&network.path);
        let is_inlined = file
            .valid()
            .is_none_or(|config| config.plugins == network.config.plugins);
        if is_inlined && !file.is_filled_by_drop_ins() {
            return Vec::new();
        }
        let all = self
            .snapshot
            .drop_ins(parent(&network.path), &network.config);
        let good = all
            .unwrap_or_default()
            .iter()
            .filter(|drop_in| drop_in.plugin.is_ok());
        good.map(|drop_in| drop_in.path.as_path()).collect()
    }

    /// The run that brings the node in line with our record.
    pub fn repair_remedy(&self) -> Remedy {
        let pending = self.installed.and_then(|ours| ours.unfilled.as_ref());
        match pending.filter(|pending| pending.has_only_names()) {
            Some(pending) => install().comment(format!(
                "with the node's usual settings, since the record has only the name of {}",
                text::list(&pending.names)
            )),
            None => install().comment("repairs to the record, offline"),
        }
    }

    pub fn has_pods_on(&self, network: &str) -> bool {
        node::any_pod_runs_on(self.snapshot, network)
    }

    pub fn has_finding(&self, code: FindingCode) -> bool {
        self.report
            .findings
            .iter()
            .any(|finding| finding.code == code)
    }

    pub fn add_finding(&mut self, code: FindingCode, evidence: String, remedy: impl Into<Remedy>) {
        self.push_finding(Finding::new(code, evidence, remedy.into()));
    }

    pub fn push_finding(&mut self, finding: Finding) {
        if !self.report.findings.contains(&finding) {
            self.report.findings.push(finding);
        }
    }

    pub fn add_note(&mut self, code: FindingCode, text: String) {
        let note = Note { code, text };
        if !self.report.notes.contains(&note) {
            self.report.notes.push(note);
        }
    }

    pub fn mark_checked(&mut self, what: &'static str) {
        if !self.report.checked.contains(&what) {
            self.report.checked.push(what);
        }
    }

    pub fn mark_not_checked(&mut self, what: impl Into<String>) {
        let what = what.into();
        if !self.report.not_checked.contains(&what) {
            self.report.not_checked.push(what);
        }
    }

    /// Notes what could not be read, rather than guess.
    pub fn ok_or_not_checked<T>(&mut self, what: &str, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.mark_not_checked(format!("{what}: {}", error.message)))
            .ok()
    }
}
