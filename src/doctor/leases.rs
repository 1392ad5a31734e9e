//! Checks that host-local has addresses left to hand out, and disk space to store its leases.

use std::net::IpAddr;
use std::path::Path;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{Remedy, ShellCommand, sh};
use crate::cni::{AddressRange, Interface, NetworkConfig};
use crate::node::{self, RESULTS_DIR};
use crate::sys::text;

/// Where runtimes keep a folder for each sandbox that runs.
const SANDBOX_DIRS: &[&str] = &[
    "/run/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/containers/storage/overlay-containers",
];

/// Reports each range set of a host-local interface that has no free address, or nearly none: at
/// most a tenth, or a single one. It also checks the disks of the leases and the runtime's cache.
pub fn check_leases(
    diagnosis: &mut Diagnosis<'_>,
    config: &NetworkConfig,
    interface: &Interface<'_>,
) {
    if interface.ipam_plugin() != "host-local" {
        return;
    }
    let dir = node::lease_dir(config);
    check_disk(diagnosis, &dir);
    check_disk(diagnosis, Path::new(RESULTS_DIR));
    let Some(leases) =
        diagnosis.ok_or_not_checked("the leases", node::leases(diagnosis.snapshot, config))
    else {
        return;
    };

    for set in interface.range_sets() {
        diagnosis.mark_checked("the leases");
        let is_in_set = |address: &IpAddr| {
            set.iter().any(|range| {
                (range.first..=range.last).contains(address) && *address != range.gateway
            })
        };
        let mut taken: Vec<IpAddr> = leases.iter().copied().filter(is_in_set).collect();
        taken.sort();
        let size = set.iter().map(address_count).fold(0, u128::saturating_add);
        let left = size.saturating_sub(taken.len() as u128);
        if taken.is_empty() || left > (size / 10).max(1) {
            continue;
        }

        let orphans: Vec<IpAddr> = taken
            .iter()
            .copied()
            .filter(|address| !may_be_held(diagnosis, &dir, *address))
            .collect();
        let subnets = text::list(set.iter().map(|range| range.subnet));
        let evidence = format!(
            "{} of the {size} addresses in {subnets} have a lease in {}, {} of them with no known pod",
            taken.len(),
            dir.display(),
            orphans.len()
        );
        let code = if left == 0 {
            FindingCode::LeasesExhausted
        } else {
            FindingCode::LeasesLow
        };
        diagnosis.add_finding(
            code,
            evidence,
            free_leases_remedy(&dir, &orphans, interface.gateway_bridge()),
        );
    }
}

/// Returns how many addresses of `range` host-local can hand out, which excludes the gateway.
fn address_count(range: &AddressRange) -> u128 {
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

/// Returns true if a container may still hold this lease. An unreadable lease counts as held, so
/// that we never advise freeing it.
fn may_be_held(diagnosis: &Diagnosis<'_>, dir: &Path, address: IpAddr) -> bool {
    let Ok(Some(bytes)) = diagnosis.snapshot.content(&dir.join(address.to_string())) else {
        return true;
    };
    let text = String::from_utf8_lossy(&bytes);
    let Some(container) = text.split_whitespace().next() else {
        return false;
    };

    let runs = SANDBOX_DIRS
        .iter()
        .any(|sandboxes| diagnosis.exists(Path::new(sandboxes).join(container)));
    runs || diagnosis
        .attachments
        .iter()
        .any(|attachment| attachment.container == container)
}

/// Returns the command that frees the `orphans`, which are the leases in `dir` with no known pod.
///
/// The runtime's cache can be lost while a pod keeps running. So a lease is freed only if nothing
/// answers at its address, and it is moved away, not deleted. All addresses are pinged at once.
/// Without orphans, or without a bridge to ping through, the remedy only gives advice.
fn free_leases_remedy(dir: &Path, orphans: &[IpAddr], bridge: Option<&str>) -> Remedy {
    if orphans.is_empty() {
        return sh!("kubectl get pods -A -o wide").comment(
            "every lease has a pod: lower the kubelet's maxPods, or widen the node's range",
        );
    }
    let Some(bridge) = bridge else {
        return sh!("ls -l {dir}", dir)
            .comment("the node cannot ask these pods, so drain it before you move any lease away");
    };

    let has_tools = sh!("command -v ping >/dev/null && command -v ip >/dev/null");
    let make_room = sh!("freed=$(mktemp -d {dir}.freed.XXXXXX)", dir);
    let free_each = sh!(
        r#"for a in {addresses}; do ({is_free} && mv "$a" "$freed") & done; wait"#,
        addresses =
            ShellCommand::join(orphans.iter().map(|address| sh!("{address}", address)), " "),
        is_free = address_is_free_test(bridge),
    );
    let tidy = delete_broken_bridge(bridge);
    sh!(
        "(cd {dir} && {has_tools} && {make_room} && {free_each}; {tidy})",
        dir,
        has_tools,
        make_room,
        free_each,
        tidy
    )
    .into()
}

/// Returns a shell test that succeeds if no pod holds the address `$a`. The test depends on where
/// the node routes that address:
///
/// - To the bridge: a pod's kernel answers ARP whatever its firewall says, so silence is proof.
/// - Nowhere, or to a gateway: it is free only if the bridge has no ports, as after a reboot.
/// - To another link: nobody can tell, so the test fails.
fn address_is_free_test(bridge: &str) -> ShellCommand {
    let is_silent =
        sh!(r#"! ping -c 2 -W 1 "$a" >/dev/null 2>&1 && ! ip neigh show "$a" | grep -q lladdr"#);
    let has_no_ports = sh!(
        "! ip link show master {bridge} 2>/dev/null | grep -q .",
        bridge
    );
    let cases = [
        sh!("''|*' via '*) {has_no_ports};;", has_no_ports),
        sh!("*' dev '{bridge}' '*) {is_silent};;", bridge, is_silent),
        sh!("*) false;;"),
    ];
    sh!(
        r#"case "$(ip route get "$a" 2>/dev/null)" in {cases} esac"#,
        cases = ShellCommand::join(cases, " ")
    )
}

/// Returns the command that deletes `bridge` if it has no hardware address. A failed ADD can leave
/// an empty bridge in that state, on which the next ADD fails too.
fn delete_broken_bridge(bridge: &str) -> ShellCommand {
    let is_spoilt = sh!(
        "ip link show {bridge} 2>/dev/null | grep -q 'ether 00:00:00:00:00:00'",
        bridge
    );
    sh!(
        "if {is_spoilt}; then ip link delete {bridge}; fi",
        is_spoilt,
        bridge
    )
}

/// Reports that the filesystem of `dir` is read-only, or is out of space or inodes.
fn check_disk(diagnosis: &mut Diagnosis<'_>, dir: &Path) {
    let Ok(disk) = diagnosis.snapshot.reads.disks.get(dir) else {
        return diagnosis.mark_not_checked(format!("the free space in {}", dir.display()));
    };
    let place = &disk.existing_path;
    // If `dir` is missing, `place` is a directory above it. Too far up, a container would be
    // looking at its own image.
    let may_be_image =
        !diagnosis.is_thorough() && !place.ends_with("cni") && !diagnosis.exists(dir);
    if place.components().count() < 3 || may_be_image {
        return;
    }
    diagnosis.mark_checked("free space");
    if disk.is_read_only {
        check_read_only(diagnosis, place);
    }

    let lacking = match (disk.is_out_of_space, disk.is_out_of_inodes) {
        (true, _) => "space",
        (_, true) => "inodes",
        _ => return,
    };
    if !diagnosis.has_finding(FindingCode::DiskFull) {
        let evidence = format!(
            "the filesystem of {} has no {lacking} left, so ADD fails",
            place.display()
        );
        let largest = sh!(
            r#"du -xk "$(findmnt -no TARGET -T {place})" | sort -n | tail"#,
            place
        );
        diagnosis.add_finding(
            FindingCode::DiskFull,
            evidence,
            largest.comment("and free some of that"),
        );
    }
}

/// Reports that `place` is on a read-only filesystem, if the node itself must see it that way.
///
/// A container's mounts, and the watcher's under systemd, may be read-only where the node's are
/// not. There the question is listed as not checked.
fn check_read_only(diagnosis: &mut Diagnosis<'_>, place: &Path) {
    let snapshot = diagnosis.snapshot;
    let is_all_read_only = !snapshot.is_host
        && snapshot
            .reads
            .disks
            .get(Path::new("/"))
            .is_ok_and(|disk| disk.is_read_only);
    let sees_node_mounts =
        diagnosis.is_thorough() && snapshot.sees_whole_node() && !is_all_read_only;
    if !sees_node_mounts {
        return diagnosis
            .mark_not_checked(format!("whether the node can write in {}", place.display()));
    }
    if !diagnosis.has_finding(FindingCode::DiskFull) {
        let evidence = format!(
            "the filesystem of {} is read-only, so ADD fails",
            place.display()
        );
        let remount = sh!(
            r#"mount -o remount,rw "$(findmnt -no TARGET -T {place} | tail -n 1)""#,
            place
        );
        diagnosis.add_finding(
            FindingCode::DiskFull,
            evidence,
            remount.comment("if dmesg shows disk errors, run fsck first"),
        );
    }
}
