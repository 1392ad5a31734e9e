//! Reports a pod MTU or an address range that does not fit the node's own links.

use std::path::Path;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, ShellCommand, rewrite_file, sh};
use crate::cni::{self, interfaces};
use crate::node::{self, NetworkConflict, TakenAddress};

/// Reports a pod MTU that is too large for the node's links, or a pod range that takes addresses
/// which the node needs.
pub fn report(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork, conflict: &NetworkConflict) {
    match conflict {
        NetworkConflict::MtuTooLarge { mtu, max_mtu, .. } => {
            let remedy = lower_mtu_remedy(diagnosis, network, *mtu, *max_mtu);
            diagnosis.add_finding(FindingCode::MtuTooLarge, conflict.to_string(), remedy);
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
            let filter = sh!("sed 's/^FLANNEL_MTU=.*/FLANNEL_MTU={max_mtu}/'", max_mtu);
            let mut commands = vec![rewrite_file(&path, filter)];
            commands.extend(lower_tunnel_mtus(diagnosis, network, max_mtu).unwrap_or_default());
            ShellCommand::join(commands, " && ")
                .comment("then recreate the pods; check flanneld's own MTU setting too")
        }
        _ if diagnosis.is_declared(&network.path) => sh!("cni-installer status").comment(format!(
            "set \"mtu\" to {max_mtu} in the config's origin, install that, and recreate the pods"
        )),
        _ => in_config(&network.path),
    }
}

/// Returns the commands that lower the MTU of flannel's tunnels to `max_mtu`. The node's own
/// packets to other nodes' pods take the tunnel's MTU, so changing the pods' is not enough.
fn lower_tunnel_mtus(
    diagnosis: &Diagnosis<'_>,
    network: &ActiveNetwork,
    max_mtu: u32,
) -> Option<Vec<ShellCommand>> {
    let file = diagnosis.snapshot.subnet_file(&network.config).ok()??;
    let tunnels = node::tunnels_in_use(diagnosis.snapshot.network().ok()?.ok()?, &file);
    let too_wide = tunnels.iter().filter(|tunnel| tunnel.mtu > max_mtu);
    Some(
        too_wide
            .map(|tunnel| {
                sh!(
                    "ip link set {name} mtu {max_mtu}",
                    name = tunnel.name,
                    max_mtu
                )
            })
            .collect(),
    )
}
