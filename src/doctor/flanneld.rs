//! Finds what runs flanneld on this node, so that a remedy restarts the right thing.

use std::path::Path;

use super::remedy::{Remedy, ShellCommand, sh};
use crate::node::Snapshot;
use crate::sys::base_name;

/// The kubelet keeps each pod's logs in a directory `NAMESPACE_NAME_UID` here.
const POD_LOGS: &str = "/var/log/pods";
/// The name of flanneld's container in flannel's manifests, in ours and in Canal's.
const CONTAINER: &str = "kube-flannel";
/// Files that show a service with flanneld in it, and that service. The first match wins.
const SERVICES: [(&str, &str); 3] = [
    ("/etc/systemd/system/flanneld.service", "flanneld"),
    ("/usr/lib/systemd/system/flanneld.service", "flanneld"),
    (
        "/var/snap/microk8s/current/args/flanneld",
        "snap.microk8s.daemon-flanneld",
    ),
];

#[derive(Clone, Debug, Default)]
pub enum Flanneld {
    /// Nothing shows, so it is taken to be a pod of flannel's own manifest.
    #[default]
    Unknown,
    /// The pods whose logs are on the node. All but one are gone.
    Pods {
        namespace: String,
        names: Vec<String>,
    },
    /// A service of systemd.
    Service(&'static str),
}

impl Flanneld {
    pub fn find(snapshot: &Snapshot) -> Self {
        let dirs = snapshot.paths_in(Path::new(POD_LOGS)).unwrap_or_default();
        let with_container = dirs
            .iter()
            .filter(|dir| snapshot.exists(dir.join(CONTAINER)));
        let pods = Vec::from_iter(with_container.filter_map(|dir| {
            let name = base_name(dir);
            let mut parts = name.split('_').map(String::from);
            parts.next().zip(parts.next())
        }));
        if let Some((namespace, _)) = pods.first() {
            let same = pods.iter().filter(|(other, _)| other == namespace);
            return Self::Pods {
                namespace: namespace.clone(),
                names: same.map(|(_, name)| name.clone()).collect(),
            };
        }
        if snapshot.exists("/var/lib/rancher/k3s/agent") {
            let is_server = !snapshot.exists("/etc/systemd/system/k3s-agent.service")
                && (snapshot.exists("/etc/systemd/system/k3s.service")
                    || snapshot.exists("/var/lib/rancher/k3s/server"));
            return Self::Service(if is_server { "k3s" } else { "k3s-agent" });
        }
        let service = SERVICES.iter().find(|(file, _)| snapshot.exists(file));
        service.map_or(Self::Unknown, |(_, name)| Self::Service(name))
    }

    /// Returns the command that restarts flanneld on this node. A DaemonSet replaces a deleted pod.
    pub fn restart(&self) -> ShellCommand {
        match self {
            Self::Unknown => sh!(
                r#"kubectl -n kube-flannel delete pod -l app=flannel --field-selector spec.nodeName="$(hostname)""#
            ),
            Self::Pods { namespace, names } => sh!(
                "kubectl -n {namespace} delete pod --ignore-not-found {names}",
                namespace,
                names = ShellCommand::join(names.iter().map(|name| sh!("{name}", name)), " ")
            ),
            Self::Service(service) => sh!("systemctl restart {service}", service),
        }
    }

    /// Returns the command that shows the end of flanneld's log, which begins with its settings.
    pub fn show_log(&self) -> ShellCommand {
        match self {
            Self::Unknown => {
                sh!("kubectl -n kube-flannel logs -l app=flannel -c kube-flannel --prefix")
            }
            Self::Pods { .. } => sh!("tail -n 50 /var/log/pods/*/kube-flannel/*.log"),
            Self::Service(service) => sh!(
                "journalctl -b -u {service} | grep -i flannel | tail -n 50",
                service
            ),
        }
    }

    /// Returns the remedy for a file that flanneld has yet to write.
    pub fn await_file_remedy(&self) -> Remedy {
        self.show_log()
            .comment("flanneld writes the file once it runs")
    }
}
