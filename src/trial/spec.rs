//! Makes a `TrialSpec` of a config, without the entries that no sandbox can simulate. That is
//! decided here, from the config and the node, and never from what a plugin says afterwards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::host_port;
use super::protocol::{ALLOWLIST, TrialSpec};
use super::verdicts::TrialFiles;
use crate::cni::{
    self, DEFAULT_SUBNET_FILE, FLANNEL, Interface, LOOPBACK, NetworkConfig, SubnetFile, field,
    interfaces, plugin_type,
};
use crate::node::{self, Program, Runtime, Snapshot};
use crate::sys::{Error, Globs};

/// The kernel's limit on the length of a link's name, in bytes.
const MAX_LINK_NAME: usize = 15;

/// The plugins that work on the interface which an earlier entry has made.
const CHAINED_PLUGINS: [&str; 6] = ["bandwidth", "firewall", "portmap", "sbr", "tuning", "vrf"];

/// A config to be tried on a node.
pub struct TrialCandidate<'a> {
    pub snapshot: &'a Snapshot,
    pub runtime: &'a Runtime,
    /// Where the config's plugins are looked for.
    pub bin_dirs: &'a [PathBuf],
    /// The config, with the drop-ins that the runtime appends.
    pub config: &'a NetworkConfig,
    /// True for the config that pods get by default, and false for a further network.
    pub is_conflist: bool,
    pub asks_for_host_port: bool,
    /// The setting that says which chained entries are a service mesh's. Those are not called.
    pub keep_chained: &'a Globs,
    /// Where flanneld will write its subnet file, if anything but the config itself says so.
    pub flanneld_writes: Option<&'a Path>,
}

/// Why a config gets no spec.
enum SpecError {
    /// No sandbox could show how the config behaves, for the reason given.
    CannotSimulate(String),
    /// The node could not be read.
    Error(Error),
}

impl From<Error> for SpecError {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

type SpecResult<T> = Result<T, SpecError>;

fn cannot_simulate<T>(reason: impl Into<String>) -> SpecResult<T> {
    Err(SpecError::CannotSimulate(reason.into()))
}

/// Describes the trial of `candidate`, without running it. If no sandbox can simulate any of the
/// config, the result holds the reason. An error comes from reading the node, and says nothing
/// about the config.
pub fn describe_trial(candidate: &TrialCandidate<'_>) -> Result<TrialFiles, Error> {
    let spec = match build_spec(candidate) {
        Ok(spec) => Ok(spec),
        Err(SpecError::CannotSimulate(reason)) => Err(reason),
        Err(SpecError::Error(error)) => return Err(error),
    };
    let required = candidate.config.required_plugins().into_iter();
    let called = spec.iter().flat_map(|spec| spec.needs.clone());
    let mut programs = BTreeMap::new();
    for name in required.map(|need| need.name).chain(called) {
        programs.extend(candidate.plugin(&name)?.map(|program| (name, program)));
    }
    Ok(TrialFiles { spec, programs })
}

impl TrialCandidate<'_> {
    fn plugin(&self, name: &str) -> Result<Option<Program>, Error> {
        node::find_plugin(self.snapshot, self.bin_dirs, name)
    }
}

/// Collects all that the sandbox needs to know of the config and the node, entry by entry.
///
/// An entry that cannot be simulated is left out, and so are those of a service mesh. If the first
/// entry is left out, the rest may need an interface, which a plain bridge then makes.
fn build_spec(candidate: &TrialCandidate<'_>) -> SpecResult<TrialSpec> {
    let mut config = candidate.config.clone();
    let mut spec = TrialSpec {
        calls_check: candidate.runtime.calls_check(),
        ..TrialSpec::default()
    };
    for (index, entry) in config.plugins.iter().enumerate() {
        if index > 0 && cni::is_mesh(plugin_type(entry), candidate.keep_chained) {
            spec.left_out.insert(index);
            spec.unexamined.push(plugin_type(entry).into());
            continue;
        }
        match with_entry(candidate, entry, spec.clone()) {
            Ok(extended) => spec = extended,
            Err(SpecError::CannotSimulate(reason)) => {
                spec.left_out.insert(index);
                spec.untried.push(reason);
            }
            Err(error) => return Err(error),
        }
    }

    if spec.left_out.contains(&0) {
        let reason = spec.untried.join("; ");
        let mut entries = config.plugins.iter().enumerate();
        let Some((_, next)) = entries.find(|(index, _)| !spec.left_out.contains(index)) else {
            return cannot_simulate(reason);
        };
        if CHAINED_PLUGINS.contains(&plugin_type(next)) {
            config.plugins[0] = json!({"type": "bridge", "bridge": "trial0", "isGateway": true,
                "ipam": {"type": "host-local", "subnet": "198.19.0.0/24"}});
            spec = match with_entry(candidate, &config.plugins[0], spec) {
                Err(SpecError::CannotSimulate(_)) => return cannot_simulate(reason),
                extended => extended?,
            };
            spec.left_out.remove(&0);
            spec.has_stand_in = true;
        }
        spec.calls_check = false;
        spec.doubt = Some(reason);
    }
    // An entry that is left out may be the one that gives the pod its address.
    spec.needs_address |= candidate.is_conflist && spec.untried.is_empty();
    if candidate.runtime.calls_loopback && candidate.plugin(LOOPBACK)?.is_some() {
        spec.needs.insert(LOOPBACK.into());
    }
    spec.config = config.render();
    spec.firewall_tools.sort();
    spec.firewall_tools.dedup();
    Ok(spec)
}

/// Returns `spec` with all that one `entry` needs added to it.
fn with_entry(
    candidate: &TrialCandidate<'_>,
    entry: &Value,
    mut spec: TrialSpec,
) -> SpecResult<TrialSpec> {
    let alone = candidate.config.with_plugins(vec![entry.clone()]);
    add_plugins(candidate, &alone, &mut spec)?;
    let subnet_file = add_subnet_file(candidate, &alone, &mut spec)?;
    for interface in interfaces(&alone, subnet_file.as_ref()) {
        check_entry(entry, &interface, &mut spec)?;
        check_data_dirs(candidate.snapshot, entry, &mut spec)?;
        add_links(candidate, &interface, &mut spec)?;
        add_resolv_conf(candidate, &interface, &mut spec)?;
        add_sysctls(candidate, &interface, &mut spec)?;

        spec.needs_address |= !interface.ipam_plugin().is_empty();
        spec.firewall_tools
            .extend(interface.firewall_tools().into_iter().map(String::from));
        if interface.plugin == "portmap" {
            host_port::add_to_spec(candidate, entry, &mut spec);
        }
        if interface.is_gateway() {
            spec.is_ipv6_off |= candidate
                .snapshot
                .is_ipv6_off(interface.bridge().unwrap_or("default"));
        }
    }
    Ok(spec)
}

/// Returns the names of the plugins that the entries of `config` call.
fn plugins_of_entries(config: &NetworkConfig) -> impl Iterator<Item = String> {
    let needs = config.required_plugins().into_iter();
    let names = needs.map(|need| need.name);
    names.filter(|name| name != LOOPBACK || config.types().any(|plugin| plugin == LOOPBACK))
}

/// Leaves out of `spec` each entry that calls the script `name`. Fails with the reason if that is
/// the first entry, without which the rest cannot be tried.
pub fn leave_out_callers(spec: &mut TrialSpec, name: &str) -> Result<(), String> {
    let reason = format!("{name} is not an ELF program, so it may need more than a sandbox has");
    let config = NetworkConfig::load(spec.config.as_bytes(), true)?;
    spec.needs.remove(name);
    for (index, entry) in config.plugins.iter().enumerate() {
        let alone = config.with_plugins(vec![entry.clone()]);
        if plugins_of_entries(&alone).any(|called| called == name) {
            if index == 0 {
                return Err(spec.doubt.take().unwrap_or(reason));
            }
            spec.left_out.insert(index);
            spec.untried.push(reason.clone());
        }
    }
    Ok(())
}

/// Adds the names of the plugins that `config` needs to `spec`. Only flannel and the reference
/// plugins other than `dhcp` can be simulated, because any other plugin may talk to a daemon or to
/// the API server.
fn add_plugins(
    candidate: &TrialCandidate<'_>,
    config: &NetworkConfig,
    spec: &mut TrialSpec,
) -> SpecResult<()> {
    for name in plugins_of_entries(config) {
        if name == "dhcp" {
            return cannot_simulate("dhcp gets its addresses from a daemon on the node");
        }
        if cni::is_vendor_plugin(&name) {
            return cannot_simulate(format!(
                "{name} is not a reference plugin, so it may need more than a sandbox has"
            ));
        }
        if candidate.plugin(&name)?.is_none() {
            return cannot_simulate(format!("{name} is not a regular file"));
        }
        spec.needs.insert(name);
    }
    Ok(())
}

/// Fails with `CannotSimulate` if `entry` needs what no sandbox has, such as hardware, firewalld or
/// addresses from the runtime. Notes a doubt if the runtime may add address ranges.
fn check_entry(entry: &Value, interface: &Interface<'_>, spec: &mut TrialSpec) -> SpecResult<()> {
    let has_capability = |name: &str| {
        field(entry, "capabilities").is_some_and(|capabilities| capabilities[name] == true)
    };
    let has_own_addresses =
        !interface.range_sets().is_empty() || field(interface.ipam, "addresses").is_some();
    let is_left_to_runtime =
        has_capability("ips") || has_capability("ipRanges") || interface.ipam_plugin() == "static";
    let lacks_addresses = is_left_to_runtime && !has_own_addresses && plugin_type(entry) != FLANNEL;
    if has_capability("ipRanges") {
        spec.doubt = Some("the runtime may add address ranges of its own".into());
    }
    match interface.plugin {
        "tap" => cannot_simulate("tap makes a device for a virtual machine"),
        "firewall" if interface.text("backend") == Some("firewalld") => {
            cannot_simulate("firewall talks to firewalld")
        }
        "host-device" if interface.text("device").is_none() => {
            cannot_simulate("host-device takes a piece of hardware")
        }
        plugin if interface.is_on("linkInContainer") => {
            cannot_simulate(format!("{plugin} uses a link that the pod already has"))
        }
        _ if lacks_addresses => cannot_simulate("the runtime or each pod supplies the addresses"),
        _ => Ok(()),
    }
}

/// Notes a doubt in `spec` if a `dataDir` of `entry` is read-only on the node. The sandbox lets a
/// plugin write anywhere, so a pass would hide that fault.
///
/// There is no doubt if `/var/lib` is read-only too. In a pod or a hardened unit all of it is
/// read-only to us, which says nothing about the node.
fn check_data_dirs(snapshot: &Snapshot, entry: &Value, spec: &mut TrialSpec) -> SpecResult<()> {
    let is_read_only = |dir: &str| {
        snapshot
            .reads
            .disks
            .get(Path::new(dir))
            .map(|disk| disk.is_read_only)
    };
    for settings in [Some(entry), field(entry, "ipam")].into_iter().flatten() {
        let Some(dir) = field(settings, "dataDir").and_then(Value::as_str) else {
            continue;
        };
        let is_read_only_on_node = dir.starts_with('/')
            && is_read_only(dir).unwrap_or(false)
            && !is_read_only("/var/lib")?;
        if is_read_only_on_node {
            spec.doubt = Some(format!(
                "the dataDir {dir} is read-only, which it is not in a sandbox"
            ));
        }
    }
    Ok(())
}

/// Adds flanneld's subnet file to `spec`, if `config` reads one, and returns it parsed.
///
/// 1. If the file exists, the sandbox gets a copy.
/// 2. If it is missing and flanneld will not write it at that path, the sandbox gets none, and the
///    plugin fails as it would on the node.
/// 3. If flanneld has yet to write it, a file is made up. A config that names addresses of the real
///    subnet cannot be simulated with that.
fn add_subnet_file(
    candidate: &TrialCandidate<'_>,
    config: &NetworkConfig,
    spec: &mut TrialSpec,
) -> SpecResult<Option<SubnetFile>> {
    let Some(path) = cni::subnet_file_path(config) else {
        return Ok(None);
    };
    let snapshot = candidate.snapshot;
    if let Some(file) = snapshot.subnet_file_at(&path)? {
        spec.files.insert(path, file.text.clone());
        return Ok(Some(file));
    }

    let without_var = |path: &Path| Path::new("/").join(path.strip_prefix("/var").unwrap_or(path));
    let will_be_written = match candidate.flanneld_writes {
        Some(expected) => without_var(expected) == without_var(&path),
        None => snapshot
            .subnet_file_at(Path::new(DEFAULT_SUBNET_FILE))?
            .is_none(),
    };
    if !will_be_written {
        return Ok(None);
    }

    let ipam = config
        .flannel()
        .and_then(|flannel| field(flannel, "ipam"))
        .map(Value::to_string)
        .unwrap_or_default();
    let names_addresses = ["\"gw\"", "\"gateway\"", "\"subnet\"", "\"range"]
        .iter()
        .any(|key| ipam.contains(key));
    if names_addresses {
        return cannot_simulate(
            "the config names addresses of this node's subnet, which flanneld has not written yet",
        );
    }
    let text = cni::made_up_subnet_file(&candidate.config.render(), ipam.contains("::"));
    spec.is_subnet_made_up = true;
    spec.unexamined
        .push("this node's own subnet, which flanneld has not written yet".into());
    spec.files.insert(path, text.clone());
    Ok(SubnetFile::parse(&text).ok())
}

/// Adds to `spec` the link of the node that the plugin attaches pods to, so that the sandbox makes
/// a stand-in for it. Also notes whether the pods' gateway may be outside the node. Fails with
/// `CannotSimulate` if no stand-in would behave like the real link.
fn add_links(
    candidate: &TrialCandidate<'_>,
    interface: &Interface<'_>,
    spec: &mut TrialSpec,
) -> SpecResult<()> {
    let named = match interface.plugin {
        "macvlan" | "ipvlan" | "vlan" => interface.text("master"),
        "host-device" => interface.text("device"),
        _ => {
            spec.has_outside_gateway |= joins_outside_link(candidate.snapshot, interface)?;
            return Ok(());
        }
    };
    spec.has_outside_gateway = true;
    let network = match candidate.snapshot.network()? {
        Ok(network) => network,
        Err(reason) => {
            return cannot_simulate(format!(
                "{} uses a link of the node, and {reason}",
                interface.plugin
            ));
        }
    };

    let link = named.map_or(network.link_at(network.uplink), |name| network.link(name));
    match link {
        Some(link) if link.master.is_some() && matches!(interface.plugin, "macvlan" | "ipvlan") => {
            cannot_simulate(format!(
                "{} is a port of another link, which its stand-in would not be",
                link.name
            ))
        }
        Some(link) => {
            // The config may use a link's alternative name, which can be longer than the name of a
            // new link may be.
            let name = named.unwrap_or(&link.name);
            if name.len() > MAX_LINK_NAME || name == "lo" {
                return cannot_simulate(format!("no stand-in can be named {name}"));
            }
            spec.links.insert(name.into(), link.mtu);
            if named.is_none() {
                spec.uplink = Some(name.into());
            }
            Ok(())
        }
        None if interface.plugin == "host-device" => {
            cannot_simulate("its device is not on the node, and may be in a pod")
        }
        // With no stand-in, the plugin says in its own words what is missing.
        None => Ok(()),
    }
}

/// Returns true if the pods' bridge is not their gateway, and leads to more than pods, such as the
/// node's own LAN.
fn joins_outside_link(snapshot: &Snapshot, interface: &Interface<'_>) -> SpecResult<bool> {
    let Some(name) = interface.bridge() else {
        return Ok(false);
    };
    if interface.is_gateway() {
        return Ok(false);
    }
    let network = snapshot.network()?;
    Ok(network.is_ok_and(|network| {
        network
            .link(name)
            .is_some_and(|bridge| network.is_vital(bridge))
    }))
}

/// Adds to `spec` the file that the entry's IPAM names as its `resolvConf`, if it names one.
fn add_resolv_conf(
    candidate: &TrialCandidate<'_>,
    interface: &Interface<'_>,
    spec: &mut TrialSpec,
) -> SpecResult<()> {
    let Some(path) = field(interface.ipam, "resolvConf")
        .and_then(Value::as_str)
        .filter(|path| !path.is_empty())
    else {
        return Ok(());
    };
    // The node may have the file although our container does not see it. So an empty file stands in
    // for a missing one.
    let text = candidate.snapshot.text(Path::new(path))?;
    if text.is_none() {
        spec.unexamined.push(format!("whether the node has {path}"));
    }
    spec.files.insert(path.into(), text.unwrap_or_default());
    Ok(())
}

/// Adds to `spec` the node's allowlist and the sysctls that a `tuning` entry sets, except those of
/// single links. A further network that sets a sysctl of a named link cannot be simulated, because
/// the runtime chooses its interface's name.
fn add_sysctls(
    candidate: &TrialCandidate<'_>,
    interface: &Interface<'_>,
    spec: &mut TrialSpec,
) -> SpecResult<()> {
    if interface.plugin != "tuning" {
        return Ok(());
    }
    spec.allowlist = candidate.snapshot.text(Path::new(ALLOWLIST))?;
    for key in interface
        .setting("sysctl")
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(|sysctls| sysctls.keys())
    {
        let parts: Vec<&str> = key.split(['.', '/']).collect();
        if let ["net", _, "conf" | "neigh", link, ..] = parts[..] {
            if !candidate.is_conflist && !matches!(link, "IFNAME" | "all" | "default" | "lo") {
                return cannot_simulate(format!(
                    "tuning sets {key}, and the runtime chooses an additional network's interface name"
                ));
            }
        } else {
            spec.sysctls.push(parts.join("/"));
        }
    }
    Ok(())
}
