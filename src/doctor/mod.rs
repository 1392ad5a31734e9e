//! Read-only checks of what the runtime sees, on any node, whoever installed it.

mod configs;
mod exam;
pub mod finding;
mod plugins;
mod pods;
mod report;

use std::path::Path;

use exam::Exam;
use finding::{Code, quoted};
pub use report::{ConfigView, PluginView, Report};

use crate::model::generation::Generation;
use crate::observe::node::Node;
use crate::observe::runtime::Runtimes;
use crate::plan::survey::FileState;
use crate::settings::Layout;
use crate::status::Status;
use crate::text;

pub fn examine(layout: &Layout) -> Report {
    let root = &layout.root;
    let node = &Node::new(layout);
    let status = Status::read(node);
    let installed = status.as_ref().ok().and_then(|status| status.record.as_ref()?.installed());
    let (bin_dir, conf_dir) = layout.directories(installed.map(Generation::directories));
    let our_conf_dir = installed.is_none_or(|installed| installed.has_configs()).then_some(conf_dir.as_path());
    let runtimes = Runtimes::read(root);
    let runtime = runtimes.found.iter().min_by_key(|runtime| runtime.mismatch(root, &bin_dir, our_conf_dir).is_some());
    let mut exam = Exam {
        node,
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
    /// Other directories than the usual are a fault only if ours were chosen, or hold what is missed.
    fn check_directories(&mut self, our_conf_dir: Option<&Path>, is_intended: bool) {
        let Some(runtime) = self.runtime else { return };
        let Some(mismatch) = runtime.mismatch(self.root, self.our_bin_dir, our_conf_dir) else { return };
        let is_only_in_ours =
            |plugin: &PluginView| plugin.path.is_none() && self.has_plugin(self.our_bin_dir, &plugin.name);
        let has_configs =
            |dir: &Path| crate::observe::configs::load_order(self.node, dir).is_ok_and(|files| !files.is_empty());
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
        if let (Some(problem), true) = (&status.problem, status.is_unfinished) {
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
