//! An MTU or a pod range that does not fit the node.

use std::path::Path;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, ShellCommand, rewrite, sh};
use crate::cni::{self, interfaces};
use crate::node::{self, NetworkConflict};

pub fn check(exam: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    let found = node::network_conflicts(exam.node, &network.config);
    for flaw in exam
        .readable("the pods' MTU and range", found)
        .unwrap_or_default()
    {
        match flaw {
            NetworkConflict::MtuTooLarge { mtu, fitting, .. } => {
                let remedy = lower_mtu(exam, network, mtu, fitting);
                exam.find(FindingCode::MtuTooLarge, flaw.to_string(), remedy);
            }
            NetworkConflict::RangeOverlap { ref link, .. } => {
                let remedy = sh!("ip address show {link}", link).comment(
                    "only a person can choose which of the two ranges moves; drain the node first",
                );
                exam.find(FindingCode::RangeOverlap, flaw.to_string(), remedy);
            }
        }
    }
}

fn lower_mtu(exam: &Diagnosis<'_>, network: &ActiveNetwork, mtu: u32, fitting: u32) -> Remedy {
    let in_config = |path: &Path| {
        let filter = sh!(r#"sed 's/"mtu" *: *{mtu}/"mtu": {fitting}/'"#, mtu, fitting);
        rewrite(path, filter).comment("then recreate the pods")
    };
    // The last entry with an MTU decides, and drop-ins come last.
    let entries = interfaces(&network.config, None);
    let from_end = entries.iter().rev().position(|it| it.mtu().is_some());
    if let Some(drop_in) =
        from_end.and_then(|it| exam.drop_ins_of(network).into_iter().nth_back(it))
    {
        return in_config(drop_in);
    }

    match cni::subnet_file_path(&network.config) {
        Some(path) if from_end.is_none() => {
            let filter = sh!("sed 's/^FLANNEL_MTU=.*/FLANNEL_MTU={fitting}/'", fitting);
            let mut commands = vec![rewrite(&path, filter)];
            commands.extend(narrow_tunnels(exam, network, fitting).unwrap_or_default());
            ShellCommand::join(commands, " && ")
                .comment("then recreate the pods; check flanneld's own MTU setting too")
        }
        _ if exam.is_recorded(&network.path) => sh!("cni-installer status").comment(format!(
            "set \"mtu\" to {fitting} in the config's origin, install that, and recreate the pods"
        )),
        _ => in_config(&network.path),
    }
}

/// The node's own packets to other nodes' pods take the tunnel's MTU.
fn narrow_tunnels(
    exam: &Diagnosis<'_>,
    network: &ActiveNetwork,
    fitting: u32,
) -> Option<Vec<ShellCommand>> {
    let file = exam.node.subnet_file(&network.config).ok()??;
    let tunnels = node::tunnels_in_use(exam.node.network().ok()?.ok()?, &file);
    let too_wide = tunnels.iter().filter(|it| it.mtu > fitting);
    Some(
        too_wide
            .map(|it| sh!("ip link set {name} mtu {fitting}", name = it.name, fitting))
            .collect(),
    )
}
