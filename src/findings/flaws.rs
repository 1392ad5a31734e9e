//! An MTU or a pod range that does not fit the node.

use super::exam::{Exam, InUse};
use super::finding::Code;
use super::shell::{Remedy, rewrite, sh};
use crate::analysis::flaws::{self, Flaw};
use crate::cni::interface::interfaces;
use crate::cni::subnet;

pub fn check(exam: &mut Exam<'_>, network: &InUse) {
    let found = flaws::of(exam.node, &network.config);
    for flaw in exam
        .readable("the pods' MTU and range", found)
        .unwrap_or_default()
    {
        match flaw {
            Flaw::MtuTooLarge { mtu, fitting, .. } => {
                let remedy = lower_mtu(exam, network, mtu, fitting);
                exam.find(Code::MtuTooLarge, flaw.to_string(), remedy);
            }
            Flaw::RangeOverlap { ref link, .. } => {
                let remedy = sh!("ip address show {link}", link).comment(
                    "only a person can choose which of the two ranges moves; drain the node first",
                );
                exam.find(Code::RangeOverlap, flaw.to_string(), remedy);
            }
        }
    }
}

fn lower_mtu(exam: &Exam<'_>, network: &InUse, mtu: u32, fitting: u32) -> Remedy {
    let entries = interfaces(&network.config, None);
    let is_in_config = entries.iter().any(|it| it.mtu().is_some());
    match subnet::path_of(&network.config) {
        Some(path) if !is_in_config => {
            let filter = sh!("sed 's/^FLANNEL_MTU=.*/FLANNEL_MTU={fitting}/'", fitting);
            rewrite(&path, filter)
                .comment("then recreate the pods; check flanneld's own MTU setting too")
        }
        _ if exam.is_recorded(&network.path) => sh!("cni-installer status").comment(format!(
            "set \"mtu\" to {fitting} in the config's origin, install that, and recreate the pods"
        )),
        _ => {
            let filter = sh!(r#"sed 's/"mtu" *: *{mtu}/"mtu": {fitting}/'"#, mtu, fitting);
            rewrite(&network.path, filter).comment("then recreate the pods")
        }
    }
}
