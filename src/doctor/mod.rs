//! Read-only checks of what the runtime sees, on any node, whoever installed it.

mod configs;
pub mod finding;
mod plugins;
mod pods;

use std::path::{Path, PathBuf};

use finding::{Code, Finding, quoted};
use serde::Serialize;

use crate::error::Result;
use crate::observe::directory;
use crate::observe::runtime::{Runtime, Runtimes};
use crate::reconcile::Node;
use crate::reconcile::status::Status;
use crate::reconcile::survey::FileState;
use crate::settings::Layout;
use crate::state::record::Generation;
use crate::sys::root::Root;
use crate::text;

/// Its fields are the public JSON.
#[derive(Default, Serialize)]
pub struct Report {
    pub healthy: bool,
    pub conf_dir: String,
    pub bin_dirs: Vec<String>,
    pub configs: Vec<ConfigView>,
    pub runtimes: Vec<Choice>,
    pub chain: Vec<PluginView>,
    pub findings: Vec<Finding>,
    pub not_checked: Vec<String>,
}

#[derive(Serialize)]
pub struct ConfigView {
    pub name: String,
    pub network: Option<String>,
    pub types: Vec<String>,
    pub error: Option<String>,
}

/// The config that one runtime would use.
#[derive(Serialize)]
pub struct Choice {
    pub name: &'static str,
    pub config: Option<String>,
    pub reason: String,
}

#[derive(Serialize)]
pub struct PluginView {
    pub name: String,
    pub reason: String,
    pub path: Option<String>,
    pub version: Option<String>,
    pub cni_versions: Option<Vec<String>>,
}

/// The node as its runtime sees it, and the report so far.
struct Exam<'a> {
    root: &'a Root,
    installed: Option<&'a Generation>,
    runtime: Option<&'a Runtime>,
    /// Where we install, or would.
    our_bin_dir: &'a Path,
    bin_dirs: Vec<PathBuf>,
    conf_dir: PathBuf,
    report: Report,
}

pub fn examine(layout: &Layout) -> Report {
    let root = &layout.root;
    let status = Status::read(&Node::new(layout), layout);
    let installed = status.as_ref().ok().and_then(|status| status.record.as_ref()?.installed());
    let (bin_dir, conf_dir) = layout.directories(installed.map(Generation::directories));
    let our_conf_dir = installed.is_none_or(|installed| installed.config.is_some()).then_some(conf_dir.as_path());
    let runtimes = Runtimes::read(root);
    let runtime = runtimes.found.iter().min_by_key(|runtime| runtime.mismatch(root, &bin_dir, our_conf_dir).is_some());
    let mut exam = Exam {
        root,
        installed,
        runtime,
        our_bin_dir: &bin_dir,
        bin_dirs: runtime.map_or(vec![bin_dir.clone()], |runtime| runtime.bin_dirs.clone()),
        conf_dir: runtime.map_or(conf_dir.clone(), |runtime| runtime.conf_dir.clone()),
        report: Report::default(),
    };
    exam.report
        .not_checked
        .extend(runtimes.unreadable.iter().map(|reason| format!("the runtime's settings: {reason}")));
    if runtime.is_none() && runtimes.unreadable.is_empty() {
        exam.report
            .not_checked
            .push("the runtime's directories, since no settings file of containerd or CRI-O was found".into());
    }
    exam.check_configs();
    exam.check_state_files();
    let is_intended = installed.is_some() || layout.bin_dir.is_some() || layout.conf_dir.is_some();
    exam.check_directories(our_conf_dir, is_intended);
    if let Some(status) = exam.checked("our record", status.as_ref().map_err(Clone::clone)) {
        exam.check_record(status);
    }
    let Exam { mut report, bin_dirs, conf_dir, .. } = exam;
    report.findings.sort_by_key(|finding| (finding.severity, finding.code));
    let bin_dirs = bin_dirs.iter().map(|dir| dir.display().to_string()).collect();
    Report { healthy: report.findings.is_empty(), conf_dir: conf_dir.display().to_string(), bin_dirs, ..report }
}

impl Exam<'_> {
    fn find(&mut self, code: Code, evidence: String, remedy: String) {
        let finding = Finding::new(code, evidence, remedy);
        if !self.report.findings.contains(&finding) {
            self.report.findings.push(finding);
        }
    }

    /// Notes what could not be read, rather than guess.
    fn checked<T>(&mut self, what: &str, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.report.not_checked.push(format!("{what}: {}", error.message))).ok()
    }

    /// Other directories than the usual are a fault only if ours were chosen, or hold what is missed.
    fn check_directories(&mut self, our_conf_dir: Option<&Path>, is_intended: bool) {
        let Some(runtime) = self.runtime else { return };
        let Some(mismatch) = runtime.mismatch(self.root, self.our_bin_dir, our_conf_dir) else { return };
        let is_only_in_ours = |plugin: &PluginView| {
            plugin.path.is_none() && directory::find_plugin(self.root, self.our_bin_dir, &plugin.name).is_some()
        };
        let has_configs = |dir: &Path| directory::load_order(self.root, dir).is_ok_and(|files| !files.is_empty());
        if is_intended
            || self.report.chain.iter().any(is_only_in_ours)
            || (self.report.configs.is_empty() && our_conf_dir.is_some_and(has_configs))
        {
            let (bin_dir, conf_dir) =
                (runtime.bin_dirs.first().map(quoted).unwrap_or_default(), quoted(&runtime.conf_dir));
            let copy = |from: &Path, to: &str| format!("mkdir -p {to} && cp -an {}/. {to}/", quoted(from));
            // On a node that we did not install, `install` would bring flannel's config with it.
            let command = match our_conf_dir {
                _ if self.installed.is_some() => {
                    format!("cni-installer install --bin-dir {bin_dir} --conf-dir {conf_dir}")
                }
                Some(ours) if self.report.configs.is_empty() && has_configs(ours) => copy(ours, &conf_dir),
                _ => copy(self.our_bin_dir, &bin_dir),
            };
            let remedy = format!("{command}  # or change the runtime's settings");
            self.find(Code::RuntimeDirectories, mismatch, remedy);
        }
    }

    fn check_record(&mut self, status: &Status) {
        if let Some(problem) = status.problem.as_ref().filter(|_| status.is_unfinished) {
            self.find(
                Code::UnfinishedRun,
                problem.clone(),
                "cni-installer install  # with the node's usual settings".into(),
            );
        }
        let (contested, drifted): (Vec<_>, Vec<_>) =
            status.rows.iter().filter(|row| row.state.is_drift()).partition(|row| row.state == FileState::Contested);
        for row in contested {
            let evidence = format!("{} {}", row.path.display(), row.detail.as_deref().unwrap_or_default());
            self.find(Code::Contested, evidence, "cni-installer status  # then stop the other writer, or yield with --skip, --if-missing or --keep-config".into());
        }
        if !drifted.is_empty() {
            let files = text::list(drifted.iter().map(|row| format!("{} ({})", row.path.display(), row.state)));
            self.find(
                Code::Drift,
                format!("these files differ from our record: {files}"),
                "cni-installer install  # repairs to the record, offline".into(),
            );
        }
    }
}
