//! What a config meets on the node besides its plugins: the live network, and flannel's subnet
//! file. Reading them needs no privilege.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};

use super::node::leads_nowhere;
use crate::cni::clash::{self, Clash};
use crate::cni::config::NetworkConfig;
use crate::cni::subnet::{self, DEFAULT_SUBNET_FILE, SubnetFile};
use crate::error::{Context, Error, Result};
use crate::model::network::Network;
use crate::sys::file;
use crate::sys::netlink::Netlink;
use crate::sys::root::Root;

#[derive(Clone, Debug)]
pub struct Surroundings {
    /// The error says why it was not looked at.
    pub network: std::result::Result<Network, String>,
    /// Those that are there and usable, by path.
    pub subnet_files: BTreeMap<PathBuf, SubnetFile>,
}

impl Surroundings {
    pub fn read(root: &Root, subnet_paths: &BTreeSet<PathBuf>) -> Result<Self> {
        let mut subnet_files = BTreeMap::new();
        for path in subnet_paths
            .iter()
            .map(PathBuf::as_path)
            .chain([Path::new(DEFAULT_SUBNET_FILE)])
        {
            // One that is wrecked is flanneld's to write again, and says nothing about a config.
            if let Some(Ok(file)) = read_text(root, path)?.map(|text| SubnetFile::parse(&text)) {
                subnet_files.insert(path.into(), file);
            }
        }
        Ok(Self {
            network: live_network(root)?,
            subnet_files,
        })
    }

    pub fn subnet_file(&self, config: &NetworkConfig) -> Option<&SubnetFile> {
        self.subnet_files.get(&subnet::path_of(config)?)
    }

    pub fn clash(&self, config: &NetworkConfig) -> Option<Clash> {
        clash::find(
            config,
            self.subnet_file(config),
            self.network.as_ref().ok()?,
        )
    }
}

/// Whether this process's network, sysctls and mounts count as those of the node at `root`.
pub fn is_live(root: &Root) -> bool {
    root.is_host()
        || statfs(&root.follow(Path::new("/proc")))
            .is_ok_and(|it| it.filesystem_type() == PROC_SUPER_MAGIC)
}

/// Whether `root` shows all of a node's files. Our image has no shell, and only some of them
/// mounted.
pub fn is_whole_node(root: &Root) -> bool {
    ["/bin/sh", "/usr/bin/env"]
        .iter()
        .any(|path| root.follow(Path::new(path)).exists())
}

fn live_network(root: &Root) -> Result<std::result::Result<Network, String>> {
    if !is_live(root) {
        return Ok(Err(
            "--root names a directory with no mounted /proc, so this network is not the node's"
                .into(),
        ));
    }
    match Netlink::open().and_then(|netlink| netlink.network()) {
        Ok(network) => Ok(Ok(network)),
        Err(cause) => match Error::of_machine("list the node's links", &cause) {
            Some(error) if cause.raw_os_error() != Some(nix::libc::ENOSYS) => Err(error),
            // As under a unit or a profile that allows no netlink sockets.
            _ => Ok(Err(format!(
                "the node's links cannot be listed here: {cause}"
            ))),
        },
    }
}

/// A file that a plugin would read, or `None` if there is no regular file of a sensible size.
pub fn read_text(root: &Root, path: &Path) -> Result<Option<String>> {
    // On a node /var/run leads to /run, but in a container it need not.
    let alias = path
        .strip_prefix("/var/run")
        .map(|rest| Path::new("/run").join(rest));
    for path in [path].into_iter().chain(alias.as_deref()) {
        let real = root.follow(path);
        match file::read(&real) {
            Ok(bytes) => return Ok(Some(String::from_utf8_lossy(&bytes).into())),
            Err(cause) if leads_nowhere(&cause) || cause.raw_os_error().is_none() => {}
            Err(cause) => return Err(cause).doing("read", &real),
        }
    }
    Ok(None)
}

/// A setting of the node's network, such as `net/ipv4/ip_forward`, if its `/proc/sys` shows it.
pub fn sysctl(root: &Root, name: &str) -> Option<String> {
    let bytes = file::read(&root.follow(&Path::new("/proc/sys").join(name))).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().into())
}

/// Whether a link of this name cannot have an IPv6 address.
pub fn is_ipv6_off(root: &Root, link: &str) -> bool {
    let setting = |link: &str| sysctl(root, &format!("net/ipv6/conf/{link}/disable_ipv6"));
    let is_left_out_of_kernel =
        sysctl(root, "net/ipv4/conf/default/forwarding").is_some() && setting("default").is_none();
    is_left_out_of_kernel
        || setting(link)
            .or_else(|| setting("default"))
            .is_some_and(|value| value != "0")
}
