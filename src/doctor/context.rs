//! `Diagnosis`, which every check receives: the node as its runtime sees it, and the report so far.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::finding::{Finding, FindingCode, Note, Severity};
use super::flanneld::Flanneld;
use super::probes::Probes;
use super::remedy::{Remedy, install};
use super::report::DoctorReport;
use crate::cni::NetworkConfig;
use crate::node::{self, Analysis, Attachment, Chain, Runtime, Snapshot};
use crate::state::Generation;
use crate::sys::{Result, parent, text};

/// How much work the checks may do.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// The watcher's periodic check. It starts no program, and hashes only a plugin that may hide
    /// ours. The watcher may run in a container that has only some of the node's directories, so
    /// what it cannot see is no finding.
    Glance,
    /// Every check that sends no packet. `doctor` uses this when `peer-check` is off.
    NoPackets,
    /// Every check, including probes to other nodes and from running pods.
    Full,
}

/// One pass of the checks over a node: what they read, and the report that they write.
pub struct Diagnosis<'a> {
    pub analysis: &'a Analysis,
    pub snapshot: &'a Snapshot,
    pub probes: &'a Probes,
    pub effort: Effort,
    /// The generation that our record says is installed, or `None` if we did not install this node.
    pub installed: Option<&'a Generation>,
    pub runtime: &'a Runtime,
    /// Whether `runtime` was detected on the node, rather than assumed.
    pub is_runtime_found: bool,
    /// The network attachments of the running pods, from the runtime's cache.
    pub attachments: Vec<&'a Attachment>,
    pub report: DoctorReport,
}

/// A chain that new pods get, or are meant to get.
pub struct ActiveNetwork {
    /// The config file that the chain comes from.
    pub path: PathBuf,
    pub config: Arc<NetworkConfig>,
    /// The same chain, with what is known of its drop-ins.
    pub chain: Chain,
    /// Whether the runtime itself runs the chain now, rather than Multus or nobody.
    pub is_live: bool,
    /// Whether an earlier remedy takes this config out of use, so that its own faults need no
    /// remedy.
    pub is_displaced: bool,
}

impl ActiveNetwork {
    pub fn new(chain: &Chain, is_displaced: bool) -> Self {
        Self {
            path: chain.path.clone(),
            config: chain.config.clone(),
            chain: chain.clone(),
            is_live: false,
            is_displaced,
        }
    }
}

impl Diagnosis<'_> {
    /// Returns true for `doctor`, which may start programs, and false for the watcher's glance.
    pub fn is_thorough(&self) -> bool {
        self.effort != Effort::Glance
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.snapshot.exists(path)
    }

    /// Returns true if the installed generation declares a file at `path`.
    pub fn is_declared(&self, path: &Path) -> bool {
        self.analysis.is_declared(path)
    }

    /// Returns the paths of the drop-in files that supply the last entries of this chain, in order.
    /// The list is empty if the whole chain is in the config file itself.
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

    /// Returns the `install` command that brings the node in line with our record.
    pub fn repair_remedy(&self) -> Remedy {
        let pending = self
            .installed
            .and_then(|ours| ours.pending_templates.as_ref());
        match pending.filter(|pending| pending.has_only_names()) {
            Some(pending) => install().comment(format!(
                "with the node's usual settings, since the record has only the name of {}",
                text::list(&pending.names)
            )),
            None => install().comment("puts back what was installed, with no download"),
        }
    }

    /// Finds what runs flanneld here. The watcher shows no remedy, so it does not look.
    pub fn flanneld(&self) -> Flanneld {
        if self.is_thorough() {
            Flanneld::find(self.snapshot)
        } else {
            Flanneld::Unknown
        }
    }

    /// Returns true if a pod runs on the network of this name.
    pub fn has_pods_on(&self, network: &str) -> bool {
        node::any_pod_runs_on(self.snapshot, network)
    }

    /// Returns true if an earlier check has reported a finding with this code.
    pub fn has_finding(&self, code: FindingCode) -> bool {
        self.report
            .findings
            .iter()
            .any(|finding| finding.code == code)
    }

    /// Works like `has_finding`, but a warning does not count.
    pub fn has_error(&self, code: FindingCode) -> bool {
        let mut findings = self.report.findings.iter();
        findings.any(|finding| (finding.code, finding.severity) == (code, Severity::Error))
    }

    /// Reports a fault with its code's usual severity. `evidence` says what was seen and what
    /// follows from it, and `remedy` is the command that fixes it.
    pub fn add_finding(&mut self, code: FindingCode, evidence: String, remedy: impl Into<Remedy>) {
        self.push_finding(Finding::new(code, evidence, remedy.into()));
    }

    /// Adds a finished finding, unless the report already has an equal one.
    pub fn push_finding(&mut self, finding: Finding) {
        if !self.report.findings.contains(&finding) {
            self.report.findings.push(finding);
        }
    }

    /// Adds advice that does not make the node unhealthy, unless the report already has it.
    pub fn add_note(&mut self, code: FindingCode, text: String) {
        let note = Note { code, text };
        if !self.report.notes.contains(&note) {
            self.report.notes.push(note);
        }
    }

    /// Adds `what` to the report's list of things that were checked.
    pub fn mark_checked(&mut self, what: &'static str) {
        if !self.report.checked.contains(&what) {
            self.report.checked.push(what);
        }
    }

    /// Adds `what`, which should include the reason, to the list of things that were not checked.
    pub fn mark_not_checked(&mut self, what: impl Into<String>) {
        let what = what.into();
        if !self.report.not_checked.contains(&what) {
            self.report.not_checked.push(what);
        }
    }

    /// Returns the value of a read that succeeded. After a failed read, lists `what` as not checked
    /// and returns `None`, so that the caller does not guess.
    pub fn ok_or_not_checked<T>(&mut self, what: &str, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.mark_not_checked(format!("{what}: {}", error.message)))
            .ok()
    }
}
