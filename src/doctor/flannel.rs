//! Checks what flanneld provides: the subnet file, and the tunnel between nodes.

use std::path::Path;

use ipnet::IpNet;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{Remedy, restart_flanneld, sh, show_flanneld_logs};
use crate::cni::{self, DEFAULT_SUBNET_FILE, NetworkConfig, SubnetFile, SubnetFileError};
use crate::node;
use crate::sys::{Link, NetworkState, parent, text};

/// Reports a subnet file whose subnet is outside its own network, if `config` uses flannel.
pub fn check_subnet_file(diagnosis: &mut Diagnosis<'_>, config: &NetworkConfig) {
    let Some(path) = cni::subnet_file_path(config) else {
        return;
    };
    let Ok(file) = diagnosis.snapshot.subnet_file_at(&path) else {
        return;
    };
    if file.is_none() && may_be_out_of_sight(diagnosis, &path) {
        return diagnosis.mark_not_checked("flannel's subnet file, whose directory is not there");
    }
    diagnosis.mark_checked("flannel's subnet file");

    if let Some(file) = file
        && let Some(stray) = file.stray_subnet()
    {
        let evidence = format!(
            "{} has the subnet {stray}, which is outside its network {}",
            path.display(),
            text::list(&file.networks)
        );
        let remedy =
            write_subnet_file_again().and_comment("its Network must hold the node's podCIDR");
        diagnosis.add_finding(FindingCode::SubnetFileInvalid, evidence, remedy);
    }
}

/// Returns true if the watcher may merely lack the mount of the subnet file's directory.
fn may_be_out_of_sight(diagnosis: &Diagnosis<'_>, path: &Path) -> bool {
    !diagnosis.is_thorough() && !diagnosis.exists(parent(path))
}

pub fn report_missing_subnet_file(diagnosis: &mut Diagnosis<'_>, path: &Path) {
    if may_be_out_of_sight(diagnosis, path) {
        return;
    }
    let evidence = format!(
        "{} is missing, so flannel fails every new pod; {}",
        path.display(),
        why_subnet_file_is_missing(diagnosis, path.to_str())
    );
    diagnosis.add_finding(
        FindingCode::SubnetFileMissing,
        evidence,
        show_flanneld_logs(),
    );
}

pub fn report_broken_subnet_file(
    diagnosis: &mut Diagnosis<'_>,
    error: &SubnetFileError,
    evidence: String,
) {
    let code = match error {
        SubnetFileError::Lacks(_) => FindingCode::SubnetFileIncomplete,
        SubnetFileError::Invalid(_) => FindingCode::SubnetFileInvalid,
    };
    diagnosis.add_finding(code, evidence, write_subnet_file_again());
}

fn write_subnet_file_again() -> Remedy {
    restart_flanneld().comment("flanneld writes the file anew")
}

/// Returns the likely causes of a missing subnet file at `path`, as a phrase for the evidence.
fn why_subnet_file_is_missing(diagnosis: &Diagnosis<'_>, path: Option<&str>) -> &'static str {
    let has_sysctls = diagnosis.snapshot.sysctl("net/ipv4/ip_forward").is_some();
    if path != Some(DEFAULT_SUBNET_FILE) && diagnosis.exists(DEFAULT_SUBNET_FILE) {
        "flanneld has written /run/flannel/subnet.env, so the config's \"subnetFile\" is likely wrong"
    } else if has_sysctls
        && diagnosis
            .snapshot
            .sysctl("net/bridge/bridge-nf-call-iptables")
            .is_none()
    {
        "the likely cause is that br_netfilter is not loaded, without which a recent flanneld does not start"
    } else {
        "likely causes: flanneld is not running on this node, the Node has no podCIDR (kubeadm's --pod-network-cidr), \
         that range is outside flannel's Network, or br_netfilter is not loaded"
    }
}

/// Reports each of flannel's tunnels that is down or has a wrong address. The host-gw back end has
/// no tunnel, so nothing is found there.
pub fn check_tunnels(
    diagnosis: &mut Diagnosis<'_>,
    subnet_file: Option<&SubnetFile>,
    live: &NetworkState,
) {
    let Some(file) = subnet_file else {
        return;
    };
    for tunnel in node::tunnels_in_use(live, file) {
        diagnosis.mark_checked("flannel's tunnel and its MTU");
        let name = &tunnel.name;
        if !tunnel.is_up {
            let evidence = format!(
                "{} is down, so no traffic passes between nodes",
                tunnel.name
            );
            let remedy = sh!("ip link set {name} up", name).comment(format!(
                "and have flanneld put its routes back: {}",
                restart_flanneld()
            ));
            diagnosis.add_finding(FindingCode::TunnelDown, evidence, remedy);
        }
        check_tunnel_address(diagnosis, tunnel, file);
    }
}

/// Reports a tunnel that has no address in this node's subnet, as after the subnet has changed.
fn check_tunnel_address(diagnosis: &mut Diagnosis<'_>, tunnel: &Link, file: &SubnetFile) {
    let is_of_family = |net: &&IpNet| net.addr().is_ipv6() == tunnel.name.contains("v6");
    let Some(subnet) = file.subnets.iter().find(is_of_family) else {
        return;
    };
    if tunnel
        .addresses
        .iter()
        .any(|address| subnet.contains(&address.addr()))
    {
        return;
    }

    let name = &tunnel.name;
    let add = sh!(
        "ip address add {own} dev {name}",
        own = IpNet::from(subnet.network()),
        name
    );
    let (evidence, command) = match tunnel
        .addresses
        .iter()
        .find(|address| address.addr().is_ipv4())
    {
        Some(address) => (
            format!(
                "{} has the address {address}, which is outside this node's subnet {subnet}",
                tunnel.name
            ),
            sh!(
                "{add} && ip address del {address} dev {name}",
                add,
                address,
                name
            ),
        ),
        None => (
            format!(
                "{} has no address in this node's subnet {subnet}",
                tunnel.name
            ),
            add,
        ),
    };
    diagnosis.add_finding(
        FindingCode::TunnelRange,
        evidence,
        command.comment(format!("and then: {}", restart_flanneld())),
    );
}
