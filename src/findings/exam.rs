//! The node as its runtime sees it, and the report so far.

use std::path::{Path, PathBuf};

use super::finding::{Code, Finding, Note};
use super::report::Report;
use crate::analysis::selection;
use crate::cni::config::NetworkConfig;
use crate::error::Result;
use crate::model::generation::Generation;
use crate::observe::node::Node;
use crate::observe::pods::Attachment;
use crate::observe::runtime::Runtime;
use crate::sys::root::Root;

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// For the watcher: it starts no program and hashes no file. It may run in a container that has
    /// only some of the node's directories, so what it cannot see is no finding.
    Glance,
    Full,
}

pub struct Exam<'a> {
    pub node: &'a Node,
    pub root: &'a Root,
    pub effort: Effort,
    pub installed: Option<&'a Generation>,
    /// As found, or else containerd with our directories.
    pub runtime: Runtime,
    pub is_runtime_found: bool,
    /// Nomad and podman pick a config by its network's name, so order means nothing.
    pub picks_by_name: bool,
    /// Where we install, or would.
    pub our_bin_dir: &'a Path,
    pub attachments: Vec<Attachment>,
    pub report: Report,
}

/// A config that new pods get, or are meant to get.
pub struct InUse {
    pub path: PathBuf,
    pub config: NetworkConfig,
    /// An earlier remedy takes it out of use, so its faults need none.
    pub is_going: bool,
}

impl Exam<'_> {
    pub fn is_full(&self) -> bool {
        self.effort == Effort::Full
    }

    pub fn plugin_path(&self, name: &str) -> Option<PathBuf> {
        selection::plugin_path(self.node, &self.runtime.bin_dirs, name)
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.root.follow(path.as_ref()).exists()
    }

    pub fn is_recorded(&self, path: &Path) -> bool {
        self.installed
            .is_some_and(|installed| installed.files.contains_key(path))
    }

    pub fn has_pods_on(&self, network: &str) -> bool {
        self.attachments
            .iter()
            .any(|attachment| attachment.network == network)
    }

    pub fn find(&mut self, code: Code, evidence: String, remedy: impl Into<String>) {
        let finding = Finding::new(code, evidence, remedy.into());
        if !self.report.findings.contains(&finding) {
            self.report.findings.push(finding);
        }
    }

    pub fn note(&mut self, code: Code, text: String) {
        let note = Note { code, text };
        if !self.report.notes.contains(&note) {
            self.report.notes.push(note);
        }
    }

    pub fn examined(&mut self, what: &'static str) {
        if !self.report.checked.contains(&what) {
            self.report.checked.push(what);
        }
    }

    pub fn skipped(&mut self, what: impl Into<String>) {
        let what = what.into();
        if !self.report.not_checked.contains(&what) {
            self.report.not_checked.push(what);
        }
    }

    /// Notes what could not be read, rather than guess.
    pub fn readable<T>(&mut self, what: &str, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.skipped(format!("{what}: {}", error.message)))
            .ok()
    }
}
