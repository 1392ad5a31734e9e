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

/// The directories of `/` that stay visible, because dynamic plugins and iptables have their files
/// there.
const SYSTEM_DIRS: &[&str] = &[
    "bin", "etc", "gnu", "lib", "lib32", "lib64", "libx32", "nix", "sbin", "snap", "usr",
];
/// The devices that stay available in the sandbox.
const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/urandom"];
/// The directory for the sandbox's own files. It is in `/dev`, which even a scratch image has.
const SCRATCH: &str = "/dev/trial";

/// The result of work in a trial's processes, where an error ends the trial.
pub type SandboxResult<T> = Result<T, TrialError>;

/// Converts the I/O error of one step in making the sandbox, where `what` completes "cannot ...". A
/// lack of resources becomes `Machine`, and any other error `CannotTry`.
pub fn sandbox_step<T, E: Into<io::Error>>(what: &str, result: Result<T, E>) -> SandboxResult<T> {
    result.map_err(|cause| {
        let cause = cause.into();
        match Error::from_resource_failure(what, &cause) {
            Some(error) => TrialError::Machine(error.message),
            None => TrialError::cannot_try(format!("cannot {what}: {cause}")),
        }
    })
}

/// Moves this process, which must have one thread, into new mount and network namespaces. Its next
/// child is the first process of a new PID namespace. A user other than root also gets a user
/// namespace, and becomes root in it.
pub fn enter_namespaces() -> SandboxResult<()> {
    let (user, group) = (geteuid(), getegid());
    let all = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID;
    if user.is_root() {
        return sandbox_step(
            "make namespaces, which takes the capabilities SYS_ADMIN and NET_ADMIN",
            unshare(all),
        );
    }

    sandbox_step(
        "make a user namespace",
        unshare(all | CloneFlags::CLONE_NEWUSER),
    )?;
    let identity = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {user} 1")),
        ("gid_map", format!("0 {group} 1")),
    ];
    for (file, text) in identity {
        sandbox_step(
            "become root in a user namespace",
            fs::write(Path::new("/proc/self").join(file), text),
        )?;
    }
    Ok(())
}

/// Which of a hand-over's two sets of plugins is meant. Any other trial has only the first.
#[derive(Clone, Copy)]
pub enum Side {
    Adding,
    Deleting,
}

impl Side {
    /// Returns the directory that holds these plugins inside the sandbox.
    pub fn bin_dir(self) -> PathBuf {
        Path::new(SCRATCH).join(match self {
            Self::Adding => "bin",
            Self::Deleting => "new-bin",
        })
    }
}

/// A sandbox that is set up, as its first process sees it.
pub struct Sandbox {
    /// The directories of `/` that are now empty and writable.
    covered: BTreeSet<PathBuf>,
    /// The network namespace that stands in for the node's, in which the plugins run.
    node_side: File,
    /// The network namespace of the trial pod.
    pod_side: File,
}

impl Sandbox {
    /// Sets up the namespaces in which this process is the first.
    ///
    /// It opens the plugins and devices, hides the node's files, and makes the opened files visible
    /// again. It then creates the pod's network namespace, and stand-ins for the links and files
    /// that `spec` names.
    pub fn set_up(spec: &TrialSpec) -> SandboxResult<Self> {
        sandbox_step(
            "make the mounts private",
            plain_mount(None, Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE),
        )?;
        // A container's own /proc/sys is read-only.
        sandbox_step(
            "mount /proc",
            mount(
                Some("proc"),
                "/proc",
                Some("proc"),
                MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC,
                None::<&str>,
            ),
        )?;

        let mut exposed = Vec::new();
        let sides = [
            (Side::Adding, Some(spec)),
            (Side::Deleting, spec.successor()),
        ];
        for (side, spec) in sides {
            for (name, plugin) in spec.iter().flat_map(|spec| &spec.plugins) {
                exposed.push((
                    side.bin_dir().join(name),
                    sandbox_step("open a plugin", File::open(&plugin.file.0))?,
                ));
            }
        }
        for device in DEVICES {
            let handle = File::options()
                .read(true)
                .custom_flags(libc::O_PATH)
                .open(device);
            exposed.push((device.into(), sandbox_step("open a device", handle)?));
        }

        let covered = sandbox_step("hide the node's files", hide_files())?;
        for (path, file) in exposed {
            sandbox_step("bring a file into the sandbox", expose_file(file, &path))?;
        }

        let node_side = sandbox_step(
            "open the network namespace",
            File::open("/proc/self/ns/net"),
        )?;
        let pod_side = sandbox_step(
            "make the pod's network namespace",
            make_pod_namespace(&node_side),
        )?;
        sandbox_step(
            "set up the sandbox's network, which takes the capability NET_ADMIN",
            set_up_network(spec),
        )?;

        let sandbox = Self {
            covered,
            node_side,
            pod_side,
        };
        let successors_files = spec.successor().into_iter().flat_map(|new| &new.files);
        for (path, text) in successors_files.chain(&spec.files) {
            let path = sandbox.writable_path(path);
            sandbox_step(
                "copy a file into the sandbox",
                fs::create_dir_all(parent(&path)).and_then(|()| fs::write(path, text)),
            )?;
        }
        Ok(sandbox)
    }

    /// Returns a directory for programs that take the place of the node's own.
    pub fn tools_dir() -> PathBuf {
        Path::new(SCRATCH).join("tools")
    }

    /// Returns the path of the pod's network namespace, for `CNI_NETNS`.
    pub fn pod_namespace() -> PathBuf {
        Path::new(SCRATCH).join("pod")
    }

    /// Returns the path at which the sandbox can write what the node has at `path`.
    ///
    /// A path in a covered directory stays as it is, and any other gets a place in `SCRATCH`. A
    /// path in `/proc` also stays, since nothing can be created there on the node either.
    pub fn writable_path(&self, path: &Path) -> PathBuf {
        let is_plain = !path
            .components()
            .any(|part| part == std::path::Component::ParentDir);
        let is_covered = is_plain && self.covered.iter().any(|dir| path.starts_with(dir));
        if is_covered || path.starts_with("/proc") {
            return path.into();
        }
        Path::new(SCRATCH)
            .join("files")
            .join(path.to_string_lossy().replace('/', "_"))
    }

    /// Runs `work` in the pod's network namespace, and returns to the node's side. A socket that
    /// `work` creates stays in the pod's namespace.
    pub fn in_pod<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.pod_side, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(&self.node_side, CloneFlags::CLONE_NEWNET)?;
        result
    }
}

/// Calls `mount` without a filesystem type or options, as for a bind mount or a remount.
fn plain_mount(source: Option<&Path>, target: &Path, flags: MsFlags) -> nix::Result<()> {
    mount(source, target, None::<&str>, flags, None::<&str>)
}

/// Covers each directory of `/` with an empty tmpfs, and returns the covered directories. `/proc`
/// and the `SYSTEM_DIRS` stay visible, and every visible mount outside `/proc` is made read-only.
fn hide_files() -> io::Result<BTreeSet<PathBuf>> {
    std::env::set_current_dir("/")?;
    let mut covered = BTreeSet::new();
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        let name = entry.file_name();
        let stays_visible = name == "proc" || SYSTEM_DIRS.iter().any(|dir| name == *dir);
        if entry.file_type()?.is_dir() && !stays_visible {
            covered.insert(entry.path());
        }
    }

    for point in mount_points()? {
        if !point.starts_with("/proc") && !covered.iter().any(|dir| point.starts_with(dir)) {
            match make_read_only(&point) {
                // What we cannot reach, a plugin cannot either.
                Err(Errno::ENOENT | Errno::EACCES) => {}
                result => result?,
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

/// Returns the mount points of this mount namespace.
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

/// Remounts the mount at `point` read-only, unless it is so already. Its other flags are given
/// again, because a user namespace may not drop them.
fn make_read_only(point: &Path) -> nix::Result<()> {
    let current = statvfs(point)?.flags();
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    flags.set(MsFlags::MS_NOSUID, current.contains(FsFlags::ST_NOSUID));
    flags.set(MsFlags::MS_NODEV, current.contains(FsFlags::ST_NODEV));
    flags.set(MsFlags::MS_NOEXEC, current.contains(FsFlags::ST_NOEXEC));
    if current.contains(FsFlags::ST_RDONLY) {
        Ok(())
    } else {
        plain_mount(None, point, flags)
    }
}

/// Makes an open file or device of the node appear at `path`, by a bind mount. A regular file is
/// mounted read-only, or is copied if it cannot be bound or could not run where it is.
fn expose_file(mut file: File, path: &Path) -> io::Result<()> {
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

/// Creates the pod's network namespace, mounts it at `Sandbox::pod_namespace`, and returns it
/// opened. This process ends up in `node_side` again.
fn make_pod_namespace(node_side: &File) -> io::Result<File> {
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

/// Turns off IPv6 duplicate address detection in the current network namespace. It takes seconds,
/// and nobody else is on these links.
fn skip_duplicate_detection() -> io::Result<()> {
    set_ipv6_sysctl("all/accept_dad", "0")?;
    set_ipv6_sysctl("default/accept_dad", "0")
}

/// Writes a sysctl below `net/ipv6/conf`. A missing sysctl is no error.
fn set_ipv6_sysctl(name: &str, value: &str) -> io::Result<()> {
    // The kernel may have no IPv6.
    crate::sys::if_present(fs::write(
        Path::new("/proc/sys/net/ipv6/conf").join(name),
        value,
    ))
    .map(drop)
}

/// Makes the current network namespace resemble the node's: turns on forwarding, and adds a veth as
/// a stand-in for each link in `spec`. This also proves that the sandbox allows what every plugin
/// does, which is to add links and set sysctls.
fn set_up_network(spec: &TrialSpec) -> io::Result<()> {
    let netlink = Netlink::open()?;
    netlink.bring_up("lo")?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    skip_duplicate_detection()?;
    if spec.is_ipv6_off {
        set_ipv6_sysctl("default/disable_ipv6", "1")?;
    }

    let mut links = spec.links.clone();
    links.extend(
        spec.successor()
            .into_iter()
            .flat_map(|new| new.links.clone()),
    );
    for (number, (name, mtu)) in links.iter().enumerate() {
        let peer = format!("trial-peer{number}");
        netlink.add_veth(name, &peer, (*mtu).min(65535))?;
        netlink.bring_up(name)?;
        netlink.bring_up(&peer)?;
    }
    if let Some(name) = &spec.uplink {
        netlink.add_default_route(nix::net::if_::if_nametoindex(name.as_str())?)?;
    }
    Ok(())
}
