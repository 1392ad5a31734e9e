//! Reports a pod MTU or an address range that does not fit the node's own links.

use std::path::Path;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::{Finding, FindingCode};
use super::remedy::{Remedy, ShellCommand, rewrite_file, sh};
use crate::cni::{self, interfaces};
use crate::node::{self, NetworkConflict, TakenAddress};
use crate::sys::Link;

/// Reports a pod MTU that is too large for the node's links, or a pod range that takes addresses
/// which the node needs.
pub fn report(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork, conflict: &NetworkConflict) {
    match conflict {
        NetworkConflict::MtuTooLarge { mtu, max_mtu, .. } => {
            let remedy = lower_mtu_remedy(diagnosis, network, *mtu, *max_mtu);
            diagnosis.push_finding(Finding {
                is_disproved_by_peers: do_running_pods_have(diagnosis, network, *mtu),
                ..Finding::new(FindingCode::MtuTooLarge, conflict.to_string(), remedy)
            });
        }
        NetworkConflict::UplinkTaken(_) => {
            let remedy = sh!("cat {path}", path = network.path)
                .comment("name another \"device\" where this file comes from");
            diagnosis.add_finding(FindingCode::RangeOverlap, conflict.to_string(), remedy);
        }
        NetworkConflict::RangeOverlap { taken, .. } => {
            let show = match taken {
                TakenAddress::Network { link, .. } => sh!("ip address show {link}", link),
                TakenAddress::Gateway(address) | TakenAddress::Resolver(address) => {
                    sh!("ip route get {address}", address)
                }
            };
            let remedy = show.comment(
                "only a person can choose which of the two ranges moves; drain the node first",
            );
            diagnosis.add_finding(FindingCode::RangeOverlap, conflict.to_string(), remedy);
        }
    }
}

/// Returns true if pods run on the network's bridge, and all have this `mtu`. Only then does
/// traffic that passes now say something about new pods.
fn do_running_pods_have(diagnosis: &Diagnosis<'_>, network: &ActiveNetwork, mtu: u32) -> bool {
    let Ok(Ok(live)) = diagnosis.snapshot.network() else {
        return false;
    };
    let entries = interfaces(&network.config, None);
    let bridges = entries
        .iter()
        .filter_map(|entry| live.link(entry.bridge()?));
    let mut ports = bridges.flat_map(|bridge| live.ports(bridge)).peekable();
    ports.peek().is_some() && ports.all(|port| port.mtu == mtu)
}

/// Returns the remedy that lowers the pods' MTU from `mtu` to `max_mtu` in the file that sets it: a
/// drop-in, flannel's subnet file or the config. A config of ours must be changed at its origin.
fn lower_mtu_remedy(
    diagnosis: &Diagnosis<'_>,
    network: &ActiveNetwork,
    mtu: u32,
    max_mtu: u32,
) -> Remedy {
    let in_config = |path: &Path| {
        let filter = sh!(r#"sed 's/"mtu" *: *{mtu}/"mtu": {max_mtu}/'"#, mtu, max_mtu);
        rewrite_file(path, filter).comment("then recreate the pods")
    };
    // The last entry with an MTU decides, and drop-ins come last.
    let entries = interfaces(&network.config, None);
    let from_end = entries.iter().rev().position(|entry| entry.mtu().is_some());
    if let Some(drop_in) =
        from_end.and_then(|index| diagnosis.drop_ins_of(network).into_iter().nth_back(index))
    {
        return in_config(drop_in);
    }

    match cni::subnet_file_path(&network.config) {
        Some(path) if from_end.is_none() => {
            lower_flanneld_mtu_remedy(diagnosis, network, &path, max_mtu)
        }
        _ if diagnosis.is_declared(&network.path) => sh!("cni-installer status").comment(format!(
            "set \"mtu\" to {max_mtu} in the config's origin, install that, and recreate the pods"
        )),
        _ => in_config(&network.path),
    }
}

/// Returns the remedy for too large an MTU in flanneld's subnet file at `path`.
///
/// flanneld writes that file anew at each start, so changing it lasts only if flanneld would come
/// to the same figure. That is so if a tunnel is too wide as well: its link has been narrowed since
/// flanneld started. Otherwise the figure comes from flanneld's own settings.
fn lower_flanneld_mtu_remedy(
    diagnosis: &Diagnosis<'_>,
    network: &ActiveNetwork,
    path: &Path,
    max_mtu: u32,
) -> Remedy {
    let file = diagnosis
        .snapshot
        .subnet_file(&network.config)
        .ok()
        .flatten();
    let live = diagnosis.snapshot.network().ok().and_then(Result::ok);
    let tunnels = live
        .zip(file.as_ref())
        .map(|(live, file)| node::tunnels_in_use(live, file));
    let was_fitting = |tunnel: &&Link| Some(tunnel.mtu) == file.as_ref().map(|file| file.mtu);
    let too_wide = tunnels
        .into_iter()
        .flatten()
        .filter(|tunnel| tunnel.mtu > max_mtu);
    let too_wide = Vec::from_iter(too_wide);
    let setting = "\"MTU\" under \"Backend\" in flannel's net-conf.json";
    if !too_wide.iter().any(was_fitting) {
        let restart = diagnosis.flanneld().restart();
        return sh!("cat {path}", path).comment(format!(
            "only a person can remove or lower {setting}, or correct flanneld's --iface; after that, run `{restart}` and recreate the pods"
        ));
    }

    let filter = sh!("sed 's/^FLANNEL_MTU=.*/FLANNEL_MTU={max_mtu}/'", max_mtu);
    let narrow = |tunnel: &&Link| {
        sh!(
            "ip link set {name} mtu {max_mtu}",
            name = tunnel.name,
            max_mtu
        )
    };
    let commands = [rewrite_file(path, filter)]
        .into_iter()
        .chain(too_wide.iter().map(narrow));
    ShellCommand::join(commands, " && ").comment(format!(
        "then recreate the pods; flanneld comes to the same figure at its next start, unless you have set {setting}"
    ))
}
