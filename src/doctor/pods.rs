//! The state that pods depend on: flannel's subnet file, and what the runtime caches for each pod.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::exam::Exam;
use super::finding::{Code, quoted};
use crate::cni::config::{NetworkConfig, field};
use crate::error::{Context, if_present};
use crate::observe::pods::{self, FLANNEL_DIR, RESULTS_DIR};
use crate::sys::file;
use crate::text;

pub const FLANNELD_LOGS: &str =
    "kubectl -n kube-flannel logs -l app=flannel -c kube-flannel --prefix  # flanneld writes the file once it runs";

impl Exam<'_> {
    pub(super) fn check_subnet_file(&mut self, config: &NetworkConfig) {
        let Some(flannel) = config.flannel() else { return };
        let path =
            Path::new(field(flannel, "subnetFile").and_then(|path| path.as_str()).unwrap_or("/run/flannel/subnet.env"));
        let real = self.root.follow(path);
        let Some(content) = self.checked("flannel's subnet file", if_present(file::read(&real)).doing("read", &real))
        else {
            return;
        };
        let Some(content) = content else {
            return self.find(
                Code::SubnetFileMissing,
                format!("{} is missing, so flannel fails every new pod", path.display()),
                FLANNELD_LOGS.into(),
            );
        };
        let content = String::from_utf8_lossy(&content);
        let has = |key: String| {
            content
                .lines()
                .any(|line| line.split_once('=').is_some_and(|(name, value)| name == key && !value.trim().is_empty()))
        };
        let is_set = |key: &&str| has(format!("FLANNEL_{key}")) || has(format!("FLANNEL_IPV6_{key}"));
        let lacking = text::list(
            ["NETWORK", "SUBNET", "MTU", "IPMASQ"]
                .into_iter()
                .filter(|key| !is_set(key))
                .map(|key| format!("FLANNEL_{key}")),
        );
        if !lacking.is_empty() {
            self.find(Code::SubnetFileIncomplete, format!("{} lacks {lacking}", path.display()), FLANNELD_LOGS.into());
        }
    }

    pub(super) fn check_state_files(&mut self) {
        for dir in [RESULTS_DIR, FLANNEL_DIR].map(Path::new) {
            let names = self.checked("the runtime's state files", self.root.names(dir)).unwrap_or_default();
            let is_empty = |name: &&std::ffi::OsString| {
                self.root.follow(&dir.join(name)).metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
            };
            let empty: Vec<_> = names.iter().filter(is_empty).map(|name| name.to_string_lossy()).collect();
            if !empty.is_empty() {
                let evidence = format!(
                    "{} zero-byte file(s) in {} block pod teardown: {}",
                    empty.len(),
                    dir.display(),
                    text::list(empty.iter().take(5))
                );
                self.find(
                    Code::EmptyStateFile,
                    evidence,
                    format!("find {} -maxdepth 1 -type f -size 0 -delete", dir.display()),
                );
            }
        }
    }

    /// Finds the pods that are on none of the `intended` networks.
    pub(super) fn check_pods(&mut self, intended: &[&str]) {
        let attachments = self.checked("the pods' networks", pods::attachments(self.root)).unwrap_or_default();
        let mut networks = BTreeMap::<(String, String), BTreeSet<String>>::new();
        for attachment in attachments
            .into_iter()
            .filter(|attachment| attachment.interface != "lo" && attachment.network != "cni-loopback")
        {
            if let Some(pod) = attachment.pod {
                networks.entry(pod).or_default().insert(attachment.network);
            }
        }
        networks.retain(|_, joined| intended.iter().all(|name| !joined.contains(*name)));
        if networks.is_empty() {
            return;
        }
        let strays = text::list(
            networks.iter().map(|((namespace, name), joined)| format!("{namespace}/{name} ({})", text::list(joined))),
        );
        let deletions: Vec<String> = networks
            .keys()
            .map(|(namespace, name)| format!("kubectl -n {} delete pod {}", quoted(namespace), quoted(name)))
            .collect();
        let evidence = format!(
            "these pods joined another network than {:?}, and need recreating: {strays}",
            intended.last().unwrap_or(&"")
        );
        self.find(Code::PodsOnOtherNetwork, evidence, deletions.join("; "));
    }
}
