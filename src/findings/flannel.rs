//! What flanneld provides: the subnet file, and the tunnel between nodes.

use ipnet::IpNet;

use super::exam::{Exam, InUse};
use super::finding::Code;
use super::shell::{FLANNELD_LOGS, RESTART_FLANNELD, quoted, rewrite};
use crate::cni::config::NetworkConfig;
use crate::cni::interface::interfaces;
use crate::cni::subnet::{self, DEFAULT_SUBNET_FILE, Fault, SubnetFile};
use crate::model::names::parent;
use crate::model::network::{Link, Network};
use crate::observe::surroundings::{self, Surroundings};
use crate::text;

pub fn check_subnet_file(exam: &mut Exam<'_>, config: &NetworkConfig) {
    let Some(path) = subnet::path_of(config) else {
        return;
    };
    let Some(text) = exam.readable(
        "flannel's subnet file",
        surroundings::read_text(exam.root, &path),
    ) else {
        return;
    };
    if text.is_none() && !exam.is_full() && !exam.exists(parent(&path)) {
        return exam.skipped("flannel's subnet file, whose directory is not there");
    }
    exam.examined("flannel's subnet file");

    let (name, write_again) = (
        path.display(),
        format!("{RESTART_FLANNELD}  # flanneld writes the file anew"),
    );
    match text.map(|text| SubnetFile::parse(&text)) {
        None => {
            let evidence = format!(
                "{name} is missing, so flannel fails every new pod; {}",
                likely_causes(exam, path.to_str())
            );
            exam.find(
                Code::SubnetFileMissing,
                evidence,
                format!("{FLANNELD_LOGS}  # flanneld writes the file once it runs"),
            );
        }
        Some(Err(Fault::Lacks(keys))) => exam.find(
            Code::SubnetFileIncomplete,
            format!("{name} lacks {keys}"),
            write_again,
        ),
        Some(Err(Fault::Invalid(reason))) => exam.find(
            Code::SubnetFileInvalid,
            format!("{name} {reason}"),
            write_again,
        ),
        Some(Ok(file)) => {
            if let Some(stray) = file.stray_subnet() {
                let evidence = format!(
                    "{name} has the subnet {stray}, which is outside its network {}",
                    text::list(&file.networks)
                );
                exam.find(
                    Code::SubnetFileInvalid,
                    evidence,
                    format!("{write_again}; its Network must hold the node's podCIDR"),
                );
            }
        }
    }
}

fn likely_causes(exam: &Exam<'_>, path: Option<&str>) -> &'static str {
    let has_sysctls = surroundings::sysctl(exam.root, "net/ipv4/ip_forward").is_some();
    if path != Some(DEFAULT_SUBNET_FILE) && exam.exists(DEFAULT_SUBNET_FILE) {
        "flanneld has written /run/flannel/subnet.env, so the config's \"subnetFile\" is likely wrong"
    } else if has_sysctls
        && surroundings::sysctl(exam.root, "net/bridge/bridge-nf-call-iptables").is_none()
    {
        "the likely cause is that br_netfilter is not loaded, without which a recent flanneld does not start"
    } else {
        "likely causes: flanneld is not running on this node, the Node has no podCIDR (kubeadm's --pod-network-cidr), \
         that range is outside flannel's Network, or br_netfilter is not loaded"
    }
}

/// With the host-gw back end there is no tunnel, and nothing to find.
pub fn check_tunnels(
    exam: &mut Exam<'_>,
    network: &InUse,
    surroundings: &Surroundings,
    live: &Network,
) {
    let Some(file) = surroundings.subnet_file(&network.config) else {
        return;
    };
    for tunnel in live.links.iter().filter(|link| is_tunnel(link)) {
        exam.examined("flannel's tunnel and its MTU");
        let name = quoted(&tunnel.name);
        if !tunnel.is_up {
            let evidence = format!(
                "{} is down, so no traffic passes between nodes",
                tunnel.name
            );
            let remedy = format!(
                "ip link set {name} up  # and have flanneld put its routes back: {RESTART_FLANNELD}"
            );
            exam.find(Code::TunnelDown, evidence, remedy);
        }
        check_range(exam, tunnel, file);
        check_mtu(exam, network, file, tunnel, live);
    }
}

pub fn is_tunnel(link: &Link) -> bool {
    link.name.starts_with("flannel") && overhead(link).is_some()
}

/// The bytes that the tunnel adds to each packet.
fn overhead(link: &Link) -> Option<u32> {
    match link.kind.as_str() {
        "vxlan" if link.name.contains("v6") => Some(70),
        "vxlan" => Some(50),
        "wireguard" => Some(60),
        "ipip" => Some(20),
        _ => None,
    }
}

fn check_range(exam: &mut Exam<'_>, tunnel: &Link, file: &SubnetFile) {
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

    let name = quoted(&tunnel.name);
    let add = format!(
        "ip address add {} dev {name}",
        IpNet::from(subnet.network())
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
            format!("{add} && ip address del {address} dev {name}"),
        ),
        None => (
            format!(
                "{} has no address in this node's subnet {subnet}",
                tunnel.name
            ),
            add,
        ),
    };
    exam.find(
        Code::TunnelRange,
        evidence,
        format!("{command}  # and then: {RESTART_FLANNELD}"),
    );
}

fn check_mtu(
    exam: &mut Exam<'_>,
    network: &InUse,
    file: &SubnetFile,
    tunnel: &Link,
    live: &Network,
) {
    let interfaces = interfaces(&network.config, Some(file));
    let Some((interface, mtu)) = interfaces
        .iter()
        .find_map(|interface| Some((interface, interface.mtu()?)))
    else {
        return;
    };
    let (Some(uplink), Some(overhead)) = (
        live.link_at(tunnel.carrier.or(live.uplink)),
        overhead(tunnel),
    ) else {
        return;
    };
    let fitting = uplink.mtu.saturating_sub(overhead);
    if mtu <= fitting {
        return;
    }

    let evidence = format!(
        "the pods' MTU of {mtu} and the {overhead} bytes that {} adds exceed the MTU of {}, {}, so large packets vanish",
        tunnel.name, uplink.name, uplink.mtu
    );
    let remedy = match subnet::path_of(&network.config) {
        Some(path) if interface.setting("mtu").is_none() => format!(
            "{} && ip link set {} mtu {fitting}  # then recreate the pods; check flanneld's own MTU setting too",
            rewrite(
                &path,
                &format!("sed 's/^FLANNEL_MTU=.*/FLANNEL_MTU={fitting}/'")
            ),
            quoted(&tunnel.name)
        ),
        _ if exam.is_recorded(&network.path) => {
            format!(
                "cni-installer status  # set \"mtu\" to {fitting} in the config's origin, install that, and recreate the pods"
            )
        }
        _ => {
            let filter = format!(r#"sed 's/"mtu" *: *{mtu}/"mtu": {fitting}/'"#);
            format!(
                "{}  # then recreate the pods",
                rewrite(&network.path, &filter)
            )
        }
    };
    exam.find(Code::MtuTooLarge, evidence, remedy);
}
