//! What a config meets on the node besides its plugins: the live network, the kernel's sysctls and
//! flannel's subnet file.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::cni::{self, BridgeClash, NetworkConfig, SEARCH_PATH, SubnetFile};
use crate::node::snapshot::{SIGNS_OF_A_HOST, Snapshot};
use crate::sys::{NetworkState, Result};

impl Snapshot {
    /// Returns the node's links, addresses and routes. The inner error says why this process cannot
    /// see them.
    pub fn network(&self) -> Result<std::result::Result<&NetworkState, &String>> {
        Ok(self.reads.network.get(&())?.as_ref())
    }

    /// Returns true if the node's root looks like that of a whole host. In our pods it has only the
    /// few directories that are mounted.
    pub fn sees_whole_node(&self) -> bool {
        SIGNS_OF_A_HOST.iter().any(|path| self.exists(path))
    }

    /// Returns true if a loader that this process lacks is missing for the node's runtime too.
    pub fn sees_loaders(&self) -> bool {
        self.is_host && self.sees_whole_node()
    }

    /// Returns true if `dir` is read-only for the runtime too. In a pod or a hardened unit `/` is
    /// read-only to us, which says nothing about the node.
    pub fn is_read_only_on_node(&self, dir: &Path) -> bool {
        let is_read_only = |dir: &Path| {
            let disk = self.reads.disks.get(dir);
            disk.is_ok_and(|disk| disk.is_read_only)
        };
        let sees_own_mounts = ["/", "/var/lib/cni"]
            .map(Path::new)
            .into_iter()
            .any(is_read_only);
        dir.is_absolute() && is_read_only(dir) && !sees_own_mounts
    }

    /// Returns the addresses of the node's DNS servers, including those behind systemd-resolved.
    pub fn resolvers(&self) -> Vec<IpAddr> {
        let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
        let texts = files.map(|path| self.text(Path::new(path)).ok().flatten());
        let lines = texts.iter().flatten().flat_map(|text| text.lines());
        let address = |line: &str| {
            let rest = line.strip_prefix("nameserver")?;
            rest.split_whitespace().next()?.parse().ok()
        };
        lines.filter_map(address).collect()
    }

    /// Returns true if a plugin would find the program `tool`, on the usual search path or on that
    /// of NixOS.
    pub fn has_tool(&self, tool: &str) -> bool {
        let mut dirs = SEARCH_PATH.split(':').chain(["/run/current-system/sw/bin"]);
        dirs.any(|dir| self.exists(Path::new(dir).join(tool)))
    }

    /// Returns where this process finds what the node has at `path`. On a node /var/run leads to
    /// /run, but in a container it need not.
    pub fn place_in_sight(&self, path: PathBuf) -> PathBuf {
        match path.strip_prefix("/var/run") {
            Ok(rest) if !self.exists(&path) => Path::new("/run").join(rest),
            _ => path,
        }
    }

    /// Returns the text that a plugin would read at `path`, or `None` if there is no such file.
    pub fn text(&self, path: &Path) -> Result<Option<String>> {
        let bytes = self.content(&self.place_in_sight(path.into()))?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// Returns flannel's subnet file at `path`, or `None` if it is absent or malformed. A malformed
    /// file is for flanneld to write again, and says nothing about a config.
    pub fn subnet_file_at(&self, path: &Path) -> Result<Option<SubnetFile>> {
        Ok(self
            .text(path)?
            .and_then(|text| SubnetFile::parse(&text).ok()))
    }

    /// Returns the subnet file that the config's flannel plugin would read, if there is one.
    pub fn subnet_file(&self, config: &NetworkConfig) -> Result<Option<SubnetFile>> {
        cni::subnet_file_path(config).map_or(Ok(None), |path| self.subnet_file_at(&path))
    }

    /// Returns the conflict between the bridge that `config` sets up and the node's links, if there
    /// is one. Returns `None` if this process cannot see the node's network.
    pub fn bridge_clash(&self, config: &NetworkConfig) -> Result<Option<BridgeClash>> {
        let Ok(network) = self.network()? else {
            return Ok(None);
        };
        Ok(cni::find_bridge_clash(
            config,
            self.subnet_file(config)?.as_ref(),
            network,
        ))
    }

    /// Returns the value of a sysctl such as `net/ipv4/ip_forward`, if the node's `/proc/sys` shows
    /// it.
    pub fn sysctl(&self, name: &str) -> Option<String> {
        let text = self.text(&Path::new("/proc/sys").join(name)).ok()??;
        Some(text.trim().into())
    }

    /// Returns true if a link of this name cannot have an IPv6 address. For a link that does not
    /// exist yet, the default for new links decides.
    pub fn is_ipv6_off(&self, link: &str) -> bool {
        let setting = |link: &str| self.sysctl(&format!("net/ipv6/conf/{link}/disable_ipv6"));
        match setting(link).or_else(|| setting("default")) {
            Some(value) => value != "0",
            // If only the IPv4 sysctls are there, the kernel has no IPv6. If none is, we cannot
            // tell.
            None => self.sysctl("net/ipv4/conf/default/forwarding").is_some(),
        }
    }
}
