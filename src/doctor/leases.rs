//! Checks that host-local has addresses left to hand out, and disk space to store its leases.

use std::net::IpAddr;
use std::path::Path;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, ShellCommand, sh};
use crate::cni::{Interface, NetworkConfig, interfaces};
use crate::node::{RESULTS_DIR, RangeUsage};

/// Where runtimes keep a folder for each sandbox that runs.
const SANDBOX_DIRS: &[&str] = &[
    "/run/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/containers/storage/overlay-containers",
];

/// Reports each range set of a host-local interface that has nearly no free address: at most a
/// tenth, or a single one. It also checks the disks of the leases and the runtime's cache.
pub fn check_leases(
    diagnosis: &mut Diagnosis<'_>,
    config: &NetworkConfig,
    interface: &Interface<'_>,
) {
    if interface.ipam_plugin() != "host-local" {
        return;
    }
    check_disk(diagnosis, &config.lease_dir());
    check_disk(diagnosis, Path::new(RESULTS_DIR));
    for set in interface.range_sets() {
        let usage = RangeUsage::of(diagnosis.snapshot, config, &set);
        let Some(usage) = diagnosis.ok_or_not_checked("the leases", usage) else {
            return;
        };
        diagnosis.mark_checked("the leases");
        let is_low = !usage.taken.is_empty() && usage.left() <= (usage.size / 10).max(1);
        if is_low && !usage.is_exhausted() {
            report_usage(diagnosis, FindingCode::LeasesLow, config, interface, &usage);
        }
    }
}

/// Reports that the network's set of these `subnets` has no free address.
pub fn report_exhausted(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork, subnets: &str) {
    let (snapshot, config) = (diagnosis.snapshot, &network.config);
    let subnet_file = snapshot.subnet_file(config).ok().flatten();
    for interface in interfaces(config, subnet_file.as_ref()) {
        for set in interface.range_sets() {
            if let Ok(usage) = RangeUsage::of(snapshot, config, &set)
                && usage.subnets == subnets
            {
                report_usage(
                    diagnosis,
                    FindingCode::LeasesExhausted,
                    config,
                    &interface,
                    &usage,
                );
            }
        }
    }
}

/// Reports how many addresses are taken, with the remedy that frees those of pods that are gone.
fn report_usage(
    diagnosis: &mut Diagnosis<'_>,
    code: FindingCode,
    config: &NetworkConfig,
    interface: &Interface<'_>,
    usage: &RangeUsage,
) {
    let dir = config.lease_dir();
    let mut orphans = usage.taken.clone();
    orphans.retain(|address| !may_be_held(diagnosis, &dir, *address));
    let evidence = format!(
        "{} of the {} addresses in {} have a lease in {}, {} of them with no known pod",
        usage.taken.len(),
        usage.size,
        usage.subnets,
        dir.display(),
        orphans.len()
    );
    let remedy = free_leases_remedy(&dir, &orphans, interface.gateway_bridge());
    diagnosis.add_finding(code, evidence, remedy);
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
    report_read_only(diagnosis, place);
}

/// Reports that the filesystem which holds `dir`, or would hold it, is read-only.
pub fn report_read_only(diagnosis: &mut Diagnosis<'_>, dir: &Path) {
    let disk = diagnosis.snapshot.reads.disks.get(dir);
    let place = disk.map_or(dir, |disk| &disk.existing_path);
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
