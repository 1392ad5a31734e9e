//! Makes the sandbox: new mount, network and PID namespaces in which nothing can write to the node,
//! or reach its sockets or its network. The kernel removes all of it when its first process ends.
//!
//! A pod's default seccomp profile allows no `pivot_root`, and `chroot` would need another
//! capability. So the root stays: the system's own directories become read-only, and every other
//! one is covered.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{getegid, geteuid};

use super::protocol::{TrialError, TrialSpec};
use crate::node::Netlink;
use crate::sys::{Error, parent};

/// Where dynamic plugins and iptables have their files.
const SYSTEM_DIRS: &[&str] = &[
    "bin", "etc", "gnu", "lib", "lib32", "lib64", "libx32", "nix", "sbin", "snap", "usr",
];
const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/urandom"];
/// Even a scratch image has `/dev`.
const SCRATCH: &str = "/dev/trial";

pub type Made<T> = Result<T, TrialError>;

pub fn doing<T, E: Into<io::Error>>(what: &str, result: Result<T, E>) -> Made<T> {
    result.map_err(|cause| {
        let cause = cause.into();
        match Error::of_machine(what, &cause) {
            Some(error) => TrialError::Machine(error.message),
            None => TrialError::cannot_try(format!("cannot {what}: {cause}")),
        }
    })
}

/// Moves this process, which must have one thread, into new namespaces. Its next child is their
/// first process.
pub fn enter_namespaces() -> Made<()> {
    let (user, group) = (geteuid(), getegid());
    let all = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID;
    if user.is_root() {
        return doing(
            "make namespaces, which takes the capabilities SYS_ADMIN and NET_ADMIN",
            unshare(all),
        );
    }

    doing(
        "make a user namespace",
        unshare(all | CloneFlags::CLONE_NEWUSER),
    )?;
    let identity = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {user} 1")),
        ("gid_map", format!("0 {group} 1")),
    ];
    for (file, text) in identity {
        doing(
            "become root in a user namespace",
            fs::write(Path::new("/proc/self").join(file), text),
        )?;
    }
    Ok(())
}

pub struct Sandbox {
    /// The directories of `/` that are now empty and writable.
    covered: BTreeSet<PathBuf>,
    node_side: File,
    pod_side: File,
}

impl Sandbox {
    /// Sets up the namespaces that this process is the first in.
    pub fn set_up(job: &TrialSpec) -> Made<Self> {
        doing(
            "make the mounts private",
            plain_mount(None, Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE),
        )?;
        // A container's own /proc/sys is read-only.
        doing(
            "mount /proc",
            mount(
                Some("proc"),
                "/proc",
                Some("proc"),
                MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC,
                None::<&str>,
            ),
        )?;

        let mut brought = Vec::new();
        for (name, plugin) in &job.plugins {
            brought.push((
                Self::bin_dir().join(name),
                doing("open a plugin", File::open(&plugin.file.0))?,
            ));
        }
        for device in DEVICES {
            let handle = File::options()
                .read(true)
                .custom_flags(libc::O_PATH)
                .open(device);
            brought.push((device.into(), doing("open a device", handle)?));
        }

        let covered = doing("hide the node's files", hide_files())?;
        for (path, file) in brought {
            doing("bring a file into the sandbox", bring(file, &path))?;
        }

        let node_side = doing(
            "open the network namespace",
            File::open("/proc/self/ns/net"),
        )?;
        let pod_side = doing(
            "make the pod's network namespace",
            make_pod_side(&node_side),
        )?;
        doing(
            "set up the sandbox's network, which takes the capability NET_ADMIN",
            set_up_network(job),
        )?;

        let sandbox = Self {
            covered,
            node_side,
            pod_side,
        };
        for (path, text) in &job.files {
            let path = sandbox.writable(path);
            doing(
                "copy a file into the sandbox",
                fs::create_dir_all(parent(&path)).and_then(|()| fs::write(path, text)),
            )?;
        }
        Ok(sandbox)
    }

    pub fn bin_dir() -> PathBuf {
        Path::new(SCRATCH).join("bin")
    }

    pub fn pod_namespace() -> PathBuf {
        Path::new(SCRATCH).join("pod")
    }

    /// Where a path of the node can be written here. Nothing can be in `/proc`, here or there.
    pub fn writable(&self, path: &Path) -> PathBuf {
        let is_plain = !path
            .components()
            .any(|part| part == std::path::Component::ParentDir);
        if (is_plain && self.covered.iter().any(|dir| path.starts_with(dir)))
            || path.starts_with("/proc")
        {
            return path.into();
        }
        Path::new(SCRATCH)
            .join("files")
            .join(path.to_string_lossy().replace('/', "_"))
    }

    /// Does `work` in the pod's network namespace. A socket stays in the one that it was made in.
    pub fn in_pod<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.pod_side, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(&self.node_side, CloneFlags::CLONE_NEWNET)?;
        result
    }
}

fn plain_mount(source: Option<&Path>, target: &Path, flags: MsFlags) -> nix::Result<()> {
    mount(source, target, None::<&str>, flags, None::<&str>)
}

/// Returns the directories that it has covered.
fn hide_files() -> io::Result<BTreeSet<PathBuf>> {
    std::env::set_current_dir("/")?;
    let mut covered = BTreeSet::new();
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        let name = entry.file_name();
        if entry.file_type()?.is_dir()
            && name != "proc"
            && !SYSTEM_DIRS.iter().any(|dir| name == *dir)
        {
            covered.insert(entry.path());
        }
    }

    for point in mount_points()? {
        if !point.starts_with("/proc") && !covered.iter().any(|dir| point.starts_with(dir)) {
            match make_read_only(&point) {
                // What we cannot reach, a plugin cannot either.
                Err(Errno::ENOENT | Errno::EACCES) => {}
                made => made?,
            }
        }
    }
    for dir in &covered {
        mount(
            Some("tmpfs"),
            dir,
            Some("tmpfs"),
            MsFlags::MS_NOSUID,
            Some("size=256m,mode=0755"),
        )?;
    }

    if covered.contains(Path::new("/var")) && covered.contains(Path::new("/run")) {
        symlink("/run", "/var/run")?;
    }
    // Some releases of nft read their rules from /dev/stdin.
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["/dev/stdin", "/dev/stdout", "/dev/stderr"]
        .iter()
        .enumerate()
    {
        symlink(format!("/proc/self/fd/{number}"), name)?;
    }
    Ok(covered)
}

fn mount_points() -> io::Result<BTreeSet<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let unescape = |point: &str| {
        point
            .replace("\\040", " ")
            .replace("\\011", "\t")
            .replace("\\012", "\n")
            .replace("\\134", "\\")
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| Some(unescape(line.split(' ').nth(4)?).into()))
        .collect())
}

/// A user namespace may not drop a mount's other flags, so they are given again.
fn make_read_only(point: &Path) -> nix::Result<()> {
    let now = statvfs(point)?.flags();
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    flags.set(MsFlags::MS_NOSUID, now.contains(FsFlags::ST_NOSUID));
    flags.set(MsFlags::MS_NODEV, now.contains(FsFlags::ST_NODEV));
    flags.set(MsFlags::MS_NOEXEC, now.contains(FsFlags::ST_NOEXEC));
    if now.contains(FsFlags::ST_RDONLY) {
        Ok(())
    } else {
        plain_mount(None, point, flags)
    }
}

/// Makes an open file of the node appear at `path`, read-only. It is copied if it could not run
/// where it is.
fn bring(mut file: File, path: &Path) -> io::Result<()> {
    fs::create_dir_all(parent(path))?;
    let mut stand_in = File::create(path)?;
    let source = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    if !file.metadata()?.is_file() {
        return Ok(plain_mount(Some(&source), path, MsFlags::MS_BIND)?);
    }

    // A bind fails for a file that has been replaced since we opened it.
    let can_run_there = !statvfs(&source)?.flags().contains(FsFlags::ST_NOEXEC);
    if can_run_there && plain_mount(Some(&source), path, MsFlags::MS_BIND).is_ok() {
        return Ok(make_read_only(path)?);
    }
    io::copy(&mut file, &mut stand_in)?;
    stand_in.set_permissions(fs::Permissions::from_mode(0o755))
}

fn make_pod_side(node_side: &File) -> io::Result<File> {
    let path = Sandbox::pod_namespace();
    fs::create_dir_all(parent(&path))?;
    File::create(&path)?;
    unshare(CloneFlags::CLONE_NEWNET)?;
    plain_mount(
        Some(Path::new("/proc/self/ns/net")),
        &path,
        MsFlags::MS_BIND,
    )?;
    skip_duplicate_detection()?;
    setns(node_side, CloneFlags::CLONE_NEWNET)?;
    File::open(path)
}

/// It takes seconds, and nobody else is on these links.
fn skip_duplicate_detection() -> io::Result<()> {
    set_ipv6("all/accept_dad", "0")?;
    set_ipv6("default/accept_dad", "0")
}

fn set_ipv6(name: &str, value: &str) -> io::Result<()> {
    // The kernel may have no IPv6.
    crate::sys::if_present(fs::write(
        Path::new("/proc/sys/net/ipv6/conf").join(name),
        value,
    ))
    .map(drop)
}

/// This also proves that the sandbox allows what every plugin does: adding links, and setting
/// sysctls.
fn set_up_network(job: &TrialSpec) -> io::Result<()> {
    let netlink = Netlink::open()?;
    netlink.set_up("lo")?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    skip_duplicate_detection()?;
    if job.is_ipv6_off {
        set_ipv6("default/disable_ipv6", "1")?;
    }

    for (number, (name, mtu)) in job.links.iter().enumerate() {
        let peer = format!("trial-peer{number}");
        netlink.add_veth(name, &peer, (*mtu).min(65535))?;
        netlink.set_up(name)?;
        netlink.set_up(&peer)?;
    }
    if let Some(name) = &job.uplink {
        netlink.add_default_route(nix::net::if_::if_nametoindex(name.as_str())?)?;
    }
    Ok(())
}
