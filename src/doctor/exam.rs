//! The node as its runtime sees it, and the report so far.

use std::path::{Path, PathBuf};

use super::finding::{Code, Finding};
use super::report::Report;
use crate::error::Result;
use crate::model::generation::Generation;
use crate::observe::node::Node;
use crate::observe::runtime::Runtime;
use crate::sys::root::Root;

pub struct Exam<'a> {
    pub node: &'a Node,
    pub root: &'a Root,
    pub installed: Option<&'a Generation>,
    pub runtime: Option<&'a Runtime>,
    /// Where we install, or would.
    pub our_bin_dir: &'a Path,
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    pub report: Report,
}

impl Exam<'_> {
    pub fn has_plugin(&self, dir: &Path, name: &str) -> bool {
        matches!(self.node.regular_file(&dir.join(name)), Ok(Some(_)))
    }

    pub fn find(&mut self, code: Code, evidence: String, remedy: String) {
        let finding = Finding::new(code, evidence, remedy);
        if !self.report.findings.contains(&finding) {
            self.report.findings.push(finding);
        }
    }

    /// Notes what could not be read, rather than guess.
    pub fn checked<T>(&mut self, what: &str, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.report.not_checked.push(format!("{what}: {}", error.message))).ok()
    }
}
