//! Whether each plugin of the chain can run.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::exam::Exam;
use super::finding::{Code, disable, quoted};
use super::report::PluginView;
use crate::cni::config::{Need, NetworkConfig};
use crate::cni::{FLANNEL, LOOPBACK, REFERENCE_PLUGINS};
use crate::error::Context;
use crate::model::digest::Digest;
use crate::model::version::Version;
use crate::observe::binary::{self, Defect};
use crate::observe::probe::{self, Answer, Executable};
use crate::sys::{durable, file};
use crate::text;

/// The plugin, the first and last affected release, and the advisory.
const ADVISORIES: &[(&str, [u32; 3], [u32; 3], &str)] =
    &[("portmap", [1, 6, 0], [1, 8, 0], "CVE-2025-67499, in its nftables back end")];

impl Exam<'_> {
    /// The node paths of a plugin, in the order in which the runtime looks.
    pub(super) fn resolve(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.bin_dirs.iter().filter(move |dir| self.has_plugin(dir, name)).map(move |dir| dir.join(name))
    }

    pub(super) fn check_plugins(&mut self, config: &NetworkConfig) {
        for dir in self.bin_dirs.clone() {
            if self.checked("the plugins", self.root.names(&dir)).is_none() {
                return;
            }
        }
        for need in config.needs() {
            let is_unused = need.name == LOOPBACK
                && need.versions.is_empty()
                && self.runtime.is_some_and(|runtime| runtime.name != "containerd");
            if !is_unused && self.report.chain.iter().all(|seen| seen.name != need.name) {
                let view = self.check_plugin(&need);
                self.report.chain.push(view);
            }
        }
    }

    fn check_plugin(&mut self, need: &Need) -> PluginView {
        let copies: Vec<PathBuf> = self.resolve(&need.name).collect();
        let path = copies.first().map(|path| path.display().to_string());
        let mut view = PluginView {
            name: need.name.clone(),
            reason: need.reason.clone(),
            path,
            version: None,
            cni_versions: None,
        };
        let Some(path) = copies.first() else {
            let dirs = text::list(self.bin_dirs.iter().map(|dir| dir.display()));
            self.find(
                Code::PluginMissing,
                format!("{} ({}) is not in {dirs}", need.name, need.reason),
                self.reinstall(&need.name),
            );
            return view;
        };
        self.check_hidden(path, &copies[1..]);
        if !self.can_start(&need.name, path) {
            return view;
        }
        let real = self.root.follow(path);
        let program = Executable::on_node(self.root, path);
        let Some(answer) = self.checked(&need.name, probe::versions(&program)) else { return view };
        let lacked = answer.lacks(&need.versions);
        match answer {
            Answer::NoInterpreter if self.root.is_host() => {
                self.find(
                    Code::PluginFails,
                    format!("{} cannot start, because its interpreter is missing", path.display()),
                    self.reinstall(&need.name),
                );
            }
            Answer::NoInterpreter => self
                .report
                .not_checked
                .push(format!("the CNI versions of {}: its interpreter is not available here", need.name)),
            Answer::Defective(defect) => {
                self.find(Code::PluginFails, format!("{} {defect}", path.display()), self.reinstall(&need.name))
            }
            Answer::Failed(reason) => {
                self.find(Code::PluginFails, format!("{} {reason}", path.display()), self.reinstall(&need.name))
            }
            Answer::Supports(supported) => {
                if let Some(version) = lacked {
                    let evidence = format!(
                        "{} does not support CNI {version}, which the config asks for; it supports {}",
                        path.display(),
                        text::list(&supported)
                    );
                    self.find(
                        Code::PluginCniVersion,
                        evidence,
                        format!("{}  # or lower \"cniVersion\"", self.upgrade(&need.name)),
                    );
                }
                view.cni_versions = Some(supported);
                let version = probe::release(&program).or_else(|| self.recorded_version(&need.name, &real));
                view.version = version.as_ref().map(ToString::to_string);
                if let Some(version) = &version {
                    self.check_advisories(&need.name, version);
                }
            }
        }
        view
    }

    fn can_start(&mut self, name: &str, path: &Path) -> bool {
        let real = self.root.follow(path);
        let Some(defect) = self.checked(name, binary::defect(&real).doing("read", &real)) else { return false };
        let (code, evidence, remedy) = if let Some(defect) = defect {
            let code = match defect {
                Defect::Empty => Code::PluginEmpty,
                Defect::Truncated => Code::PluginTruncated,
                Defect::NotAProgram => Code::PluginNotExecutable,
                Defect::Foreign(_) => Code::PluginWrongArchitecture,
            };
            (code, defect.to_string(), self.reinstall(name))
        } else if real.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 == 0) {
            (Code::PluginNotExecutable, "has no execute permission".into(), format!("chmod 755 {}", quoted(path)))
        } else if durable::is_noexec(&real) {
            (
                Code::PluginNoexec,
                "is on a noexec mount".into(),
                format!("mount -o remount,exec \"$(findmnt -no TARGET -T {})\"", quoted(path)),
            )
        } else {
            return true;
        };
        self.find(code, format!("{} {evidence}", path.display()), remedy);
        false
    }

    fn check_hidden(&mut self, used: &Path, later: &[PathBuf]) {
        let differs = |other: &&PathBuf| digest(&self.root.follow(other)) != digest(&self.root.follow(used));
        // A distribution's copies behind ours do no harm.
        if let Some(hidden) = later.iter().filter(|copy| copy.starts_with(self.our_bin_dir)).find(differs) {
            self.find(
                Code::PluginHidden,
                format!("{} is hidden by a different copy, {}", hidden.display(), used.display()),
                disable(used),
            );
        }
    }

    fn check_advisories(&mut self, name: &str, version: &Version) {
        for (_, _, _, advisory) in ADVISORIES
            .iter()
            .filter(|(plugin, first, last, _)| *plugin == name && (*first..=*last).contains(&version.numbers))
        {
            self.find(Code::PluginAdvisory, format!("{name} {version} is affected by {advisory}"), self.upgrade(name));
        }
    }

    /// Many builds print "version unknown", but the record knows ours by digest.
    fn recorded_version(&self, name: &str, real: &Path) -> Option<Version> {
        let installed = self.installed?;
        let plugin = installed.plugin_named(name).filter(|file| Some(file.sha256) == digest(real))?.plugin()?;
        installed.sources.get(&plugin.origin)?.version.as_ref()?.parse().ok()
    }

    fn reinstall(&self, name: &str) -> String {
        if self.installed.is_some_and(|installed| installed.plugin_named(name).is_some()) {
            "cni-installer install".into()
        } else {
            self.upgrade(name)
        }
    }

    fn upgrade(&self, name: &str) -> String {
        let bin_dir = self.bin_dirs.first().map(quoted).unwrap_or_default();
        let version = crate::source::catalog::Project::Plugins.default_version();
        if name != FLANNEL && !REFERENCE_PLUGINS.contains(&name) {
            format!("install -m 755 ./{} {bin_dir}/  # or restart the DaemonSet that installs it", quoted(name))
        } else if self.installed.is_some() {
            format!("cni-installer install --plugins-version {version}  # with the node's other settings")
        } else if name == FLANNEL {
            "kubectl -n kube-flannel rollout restart daemonset/kube-flannel-ds  # its init container installs the plugin".into()
        } else {
            format!("cni-installer install --plugins-version {version} --no-conflist --bin-dir {bin_dir}")
        }
    }
}

fn digest(real: &Path) -> Option<Digest> {
    file::digest(real).ok()
}
