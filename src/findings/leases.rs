//! Whether host-local has addresses left to hand out, and room to note them.

use std::net::IpAddr;
use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};

use super::exam::Exam;
use super::finding::Code;
use super::shell::quoted;
use crate::cni::config::NetworkConfig;
use crate::cni::interface::{Interface, Range};
use crate::observe::pods::{self, RESULTS_DIR};
use crate::observe::surroundings::is_whole_node;
use crate::sys::{durable, file};
use crate::text;

/// Where runtimes keep a folder for each sandbox that runs.
const SANDBOX_DIRS: &[&str] = &[
    "/run/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/containers/storage/overlay-containers",
];

pub fn check(exam: &mut Exam<'_>, config: &NetworkConfig, interface: &Interface<'_>) {
    if interface.ipam_plugin() != "host-local" {
        return;
    }
    let dir = config.lease_dir();
    check_room(exam, &dir);
    check_room(exam, Path::new(RESULTS_DIR));
    let Some(leases) = exam.readable("the leases", pods::leases(exam.root, &dir)) else {
        return;
    };

    for set in interface.range_sets() {
        exam.examined("the leases");
        let is_in_set = |address: &IpAddr| {
            set.iter().any(|range| {
                (range.first..=range.last).contains(address) && *address != range.gateway
            })
        };
        let mut taken: Vec<IpAddr> = leases.iter().copied().filter(is_in_set).collect();
        taken.sort();
        let size = set.iter().map(size).fold(0, u128::saturating_add);
        let left = size.saturating_sub(taken.len() as u128);
        if taken.is_empty() || left > (size / 10).max(1) {
            continue;
        }

        let orphans: Vec<IpAddr> = taken
            .iter()
            .copied()
            .filter(|address| !may_be_held(exam, &dir, *address))
            .collect();
        let subnets = text::list(set.iter().map(|range| range.subnet));
        let evidence = format!(
            "{} of the {size} addresses in {subnets} have a lease in {}, {} of them with no known pod",
            taken.len(),
            dir.display(),
            orphans.len()
        );
        let code = if left == 0 {
            Code::LeasesExhausted
        } else {
            Code::LeasesLow
        };
        exam.find(
            code,
            evidence,
            remedy(&dir, &orphans, interface.gateway_bridge()),
        );
    }
}

fn size(range: &Range) -> u128 {
    let number = |address: IpAddr| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let has_gateway = (range.first..=range.last).contains(&range.gateway);
    number(range.last)
        .saturating_add(1)
        .saturating_sub(number(range.first))
        .saturating_sub(has_gateway.into())
}

/// In doubt it may be.
fn may_be_held(exam: &Exam<'_>, dir: &Path, address: IpAddr) -> bool {
    let Ok(bytes) = file::read(&exam.root.follow(&dir.join(address.to_string()))) else {
        return true;
    };
    let text = String::from_utf8_lossy(&bytes);
    let Some(container) = text.split_whitespace().next() else {
        return false;
    };

    let runs = SANDBOX_DIRS
        .iter()
        .any(|sandboxes| exam.exists(Path::new(sandboxes).join(container)));
    runs || exam
        .attachments
        .iter()
        .any(|attachment| attachment.container == container)
}

/// The runtime's cache can be lost while a pod runs on. So each address is asked for on the bridge
/// first, which a pod's kernel answers whatever its firewall says. Silence means nothing unless the
/// question went there, or the bridge has no ports, as after a reboot. A lease is moved away, not
/// deleted.
fn remedy(dir: &Path, orphans: &[IpAddr], bridge: Option<&str>) -> String {
    if orphans.is_empty() {
        return "kubectl get pods -A -o wide  # every lease has a pod: lower the kubelet's maxPods, or widen the node's range".into();
    }
    let dir = quoted(dir);
    let Some(bridge) = bridge.map(quoted) else {
        return format!(
            "ls -l {dir}  # the node cannot ask these pods, so drain it before you move any lease away"
        );
    };

    let addresses = text::list(orphans).replace(',', "");
    let is_empty = format!("! ip link show master {bridge} 2>/dev/null | grep -q .");
    let is_silent =
        r#"! ping -c 2 -W 1 "$a" >/dev/null 2>&1 && ! ip neigh show "$a" | grep -q lladdr"#;
    let is_free = format!(
        r#"case "$(ip route get "$a" 2>/dev/null)" in ''|*' via '*) {is_empty};; *' dev '{bridge}' '*) {is_silent};; *) false;; esac"#
    );
    // A failed ADD can leave an empty bridge with no hardware address, on which the next one fails
    // too.
    let drop_if_spoilt = format!(
        "if ip link show {bridge} 2>/dev/null | grep -q 'ether 00:00:00:00:00:00'; then ip link delete {bridge}; fi"
    );
    format!(
        "(cd {dir} && command -v ping >/dev/null && command -v ip >/dev/null && freed=$(mktemp -d {dir}.freed.XXXXXX) && for a in {addresses}; do \
         ({is_free} && mv \"$a\" \"$freed\") & done; wait; {drop_if_spoilt})"
    )
}

fn check_room(exam: &mut Exam<'_>, dir: &Path) {
    let real = exam.root.follow(dir);
    let existing = durable::nearest_existing(&real);
    let place = exam.root.on_node(existing);
    // Any further up, a container would be looking at its own image.
    if place.components().count() < 3
        || (!exam.is_full() && !existing.ends_with("cni") && existing != real)
    {
        return;
    }
    let Ok(disk) = statvfs(existing) else {
        return exam.skipped(format!("the free space in {}", dir.display()));
    };
    exam.examined("free space");
    if disk.flags().contains(FsFlags::ST_RDONLY) {
        check_read_only(exam, &place);
    }

    let lacking = match (
        disk.blocks() > 0 && disk.blocks_free() == 0,
        disk.files() > 0 && disk.files_free() == 0,
    ) {
        (true, _) => "space",
        (_, true) => "inodes",
        _ => return,
    };
    if exam
        .report
        .findings
        .iter()
        .all(|finding| finding.code != Code::DiskFull)
    {
        let evidence = format!(
            "the filesystem of {} has no {lacking} left, so ADD fails",
            place.display()
        );
        let remedy = format!(
            "du -xk \"$(findmnt -no TARGET -T {})\" | sort -n | tail  # and free some of that",
            quoted(&place)
        );
        exam.find(Code::DiskFull, evidence, remedy);
    }
}

/// A container's own mounts, and the watcher's under systemd, may be read-only where the node's are
/// not.
fn check_read_only(exam: &mut Exam<'_>, place: &Path) {
    let is_all_read_only = !exam.root.is_host()
        && statvfs(&exam.root.follow(Path::new("/")))
            .is_ok_and(|disk| disk.flags().contains(FsFlags::ST_RDONLY));
    if !exam.is_full() || !is_whole_node(exam.root) || is_all_read_only {
        return exam.skipped(format!("whether the node can write in {}", place.display()));
    }
    if exam
        .report
        .findings
        .iter()
        .all(|finding| finding.code != Code::DiskFull)
    {
        let evidence = format!(
            "the filesystem of {} is read-only, so ADD fails",
            place.display()
        );
        let remedy = format!(
            "mount -o remount,rw \"$(findmnt -no TARGET -T {} | tail -n 1)\"  # if dmesg shows disk errors, run fsck first",
            quoted(place)
        );
        exam.find(Code::DiskFull, evidence, remedy);
    }
}
