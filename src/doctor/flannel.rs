//! Checks what flanneld provides: the subnet file, and the tunnel between nodes.

use std::path::Path;

use ipnet::IpNet;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{Remedy, ShellCommand, sh};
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
        let remedy = write_subnet_file_again(diagnosis)
            .and_comment("its Network must hold the node's podCIDR");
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
        diagnosis.flanneld().await_file_remedy(),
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
    diagnosis.add_finding(code, evidence, write_subnet_file_again(diagnosis));
}

fn write_subnet_file_again(diagnosis: &Diagnosis<'_>) -> Remedy {
    diagnosis
        .flanneld()
        .restart()
        .comment("flanneld writes the file anew")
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
        if !tunnel.is_up {
            report_tunnel_down(diagnosis, tunnel, live);
        }
        check_tunnel_address(diagnosis, tunnel, file);
        if live.uplink == Some(tunnel.index) {
            let evidence = format!(
                "the node's default route leads into {}, so nothing reaches the outside",
                tunnel.name
            );
            let remedy = stray_route_remedy(sh!("default"), tunnel);
            diagnosis.add_finding(FindingCode::NoEgress, evidence, remedy);
        }
    }
}

/// Returns the remedy for a route that somebody else has added to a link of the pods' network.
pub fn stray_route_remedy(destination: ShellCommand, link: &Link) -> Remedy {
    sh!("ip route del {destination} dev {name}", destination, name = link.name).comment(
        "a DHCP client or network manager adds such routes: have it leave flannel*, cni0 and veth* alone",
    )
}

/// Reports a tunnel that is down. It cannot come up while another VXLAN of another kind, such as
/// one that Cilium has left behind, holds its UDP port.
fn report_tunnel_down(diagnosis: &mut Diagnosis<'_>, tunnel: &Link, live: &NetworkState) {
    let name = &tunnel.name;
    let mut evidence = format!("{name} is down, so no traffic passes between nodes");
    let restart = diagnosis.flanneld().restart();
    let holds_port = |link: &&Link| {
        let ports = link.vxlan.zip(tunnel.vxlan);
        link.is_up
            && !link.is_flannel_tunnel()
            && ports.is_some_and(|(one, other)| one.port == other.port)
    };
    let remedy = match live.links.iter().find(holds_port) {
        Some(other) => {
            evidence += &format!(
                "; {} has the same UDP port, which may keep it from coming up",
                other.name
            );
            sh!("ip -d link show {other}", other = other.name).comment(format!(
                "only a person can tell whether a former network has left it; if so delete it, and then: {restart}"
            ))
        }
        None => sh!("ip link set {name} up", name)
            .comment(format!("and have flanneld put its routes back: {restart}")),
    };
    diagnosis.add_finding(FindingCode::TunnelDown, evidence, remedy);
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
        command.comment(format!("and then: {}", diagnosis.flanneld().restart())),
    );
}
