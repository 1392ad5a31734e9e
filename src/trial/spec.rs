//! Makes a job of a config, or says why a sandbox could not be fair to it. That is decided here,
//! from the config and the node, and never from what a plugin says afterwards.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::host_port;
use super::protocol::{ALLOWLIST, TrialSpec};
use super::verdicts::Trial;
use crate::cni::{
    self, DEFAULT_SUBNET_FILE, FLANNEL, Interface, LOOPBACK, NetworkConfig, REFERENCE_PLUGINS,
    SubnetFile, field, interfaces, plugin_type,
};
use crate::node::{Program, Runtime, Snapshot};
use crate::sys::{Error, Globs};

const MAX_LINK_NAME: usize = 15;

/// A config to be tried on a node.
pub struct TrialCandidate<'a> {
    pub snapshot: &'a Snapshot,
    pub runtime: &'a Runtime,
    /// With the drop-ins that the runtime appends.
    pub config: &'a NetworkConfig,
    pub is_conflist: bool,
    pub keep_chained: &'a Globs,
    /// The copy of each plugin that it will meet.
    pub programs: BTreeMap<String, Program>,
    /// Where flanneld will write its subnet file, if anything but the config itself says so.
    pub flanneld_writes: Option<&'a Path>,
}

enum SpecError {
    CannotSimulate(String),
    Error(Error),
}

impl From<Error> for SpecError {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

type SpecResult<T> = Result<T, SpecError>;

fn unfair<T>(reason: impl Into<String>) -> SpecResult<T> {
    Err(SpecError::CannotSimulate(reason.into()))
}

/// An error is the machine's, and says nothing about the config.
pub fn describe_trial(candidate: TrialCandidate<'_>) -> Result<Trial, Error> {
    let job = match job(&candidate) {
        Ok(job) => Ok(job),
        Err(SpecError::CannotSimulate(reason)) => Err(reason),
        Err(SpecError::Error(error)) => return Err(error),
    };
    Ok(Trial {
        spec: job,
        programs: candidate.programs,
        declared: None,
        baseline: None,
        foreseen_losses: Vec::new(),
    })
}

fn job(candidate: &TrialCandidate<'_>) -> SpecResult<TrialSpec> {
    let mut job = TrialSpec {
        config: candidate.config.render(),
        calls_check: candidate.runtime.calls_check(),
        ..TrialSpec::default()
    };
    let mut entries = Vec::new();
    for (number, entry) in candidate.config.plugins.iter().enumerate() {
        if number > 0 && cni::is_mesh(plugin_type(entry), candidate.keep_chained) {
            job.left_out.push(number);
            job.unexamined.push(plugin_type(entry).into());
        } else {
            entries.push(entry.clone());
        }
    }
    let config = candidate.config.with_plugins(entries);
    add_plugins(candidate, &config, &mut job)?;

    let subnet_file = add_subnet_file(candidate, &config, &mut job)?;
    for (entry, interface) in config
        .plugins
        .iter()
        .zip(interfaces(&config, subnet_file.as_ref()))
    {
        check_entry(entry, &interface, &mut job)?;
        check_data_dirs(candidate.snapshot, entry, &mut job)?;
        add_links(candidate, &interface, &mut job)?;
        add_files(candidate, &interface, &mut job)?;
        add_sysctls(candidate, &interface, &mut job)?;

        job.needs_address |= candidate.is_conflist || !interface.ipam_plugin().is_empty();
        job.firewall_tools
            .extend(interface.firewall_tools().into_iter().map(String::from));
        if interface.plugin == "portmap" {
            host_port::add(
                candidate.snapshot,
                candidate.runtime,
                &config,
                entry,
                subnet_file.as_ref(),
                &mut job,
            );
        }
        if interface.is_gateway() {
            job.is_ipv6_off |= candidate
                .snapshot
                .is_ipv6_off(interface.bridge().unwrap_or("default"));
        }
    }
    job.firewall_tools.sort();
    job.firewall_tools.dedup();
    Ok(job)
}

/// Any other plugin may talk to a daemon or to the API server.
fn add_plugins(
    candidate: &TrialCandidate<'_>,
    config: &NetworkConfig,
    job: &mut TrialSpec,
) -> SpecResult<()> {
    for need in config.needs() {
        let name = need.name;
        if name == LOOPBACK
            && !candidate.runtime.calls_loopback
            && !config.types().any(|it| it == name)
        {
            continue;
        }
        if name == "dhcp" {
            return unfair("dhcp gets its addresses from a daemon on the node");
        }
        if name != FLANNEL && !REFERENCE_PLUGINS.contains(&name.as_str()) {
            return unfair(format!(
                "{name} is not a reference plugin, so it may need more than a sandbox has"
            ));
        }
        if !candidate.programs.contains_key(&name) {
            return unfair(format!("{name} is not a regular file"));
        }
        job.needs.insert(name);
    }
    Ok(())
}

fn check_entry(entry: &Value, interface: &Interface<'_>, job: &mut TrialSpec) -> SpecResult<()> {
    let has_capability =
        |name: &str| field(entry, "capabilities").is_some_and(|all| all[name] == true);
    let has_own_addresses =
        !interface.range_sets().is_empty() || field(interface.ipam, "addresses").is_some();
    let is_left_to_runtime =
        has_capability("ips") || has_capability("ipRanges") || interface.ipam_plugin() == "static";
    if has_capability("ipRanges") {
        job.doubt = Some("the runtime may add address ranges of its own".into());
    }
    match interface.plugin {
        "tap" => unfair("tap makes a device for a virtual machine"),
        "firewall" if interface.text("backend") == Some("firewalld") => {
            unfair("firewall talks to firewalld")
        }
        "host-device" if interface.text("device").is_none() => {
            unfair("host-device takes a piece of hardware")
        }
        plugin if interface.is_on("linkInContainer") => {
            unfair(format!("{plugin} uses a link that the pod already has"))
        }
        _ if is_left_to_runtime && !has_own_addresses && plugin_type(entry) != FLANNEL => {
            unfair("the runtime or each pod supplies the addresses")
        }
        _ => Ok(()),
    }
}

/// The sandbox lets a plugin write anywhere. In a pod or a hardened unit all of `/var/lib` is
/// read-only to us, which says nothing about the node.
fn check_data_dirs(snapshot: &Snapshot, entry: &Value, job: &mut TrialSpec) -> SpecResult<()> {
    let is_read_only = |dir: &str| {
        snapshot
            .reads
            .disks
            .get(Path::new(dir))
            .map(|it| it.is_read_only)
    };
    for settings in [Some(entry), field(entry, "ipam")].into_iter().flatten() {
        if let Some(dir) = field(settings, "dataDir").and_then(Value::as_str)
            && dir.starts_with('/')
            && is_read_only(dir).unwrap_or(false)
            && !is_read_only("/var/lib")?
        {
            job.doubt = Some(format!(
                "the dataDir {dir} is read-only, which it is not in a sandbox"
            ));
        }
    }
    Ok(())
}

/// Copies in flanneld's file. If it has written none yet, one is made up where it will.
fn add_subnet_file(
    candidate: &TrialCandidate<'_>,
    config: &NetworkConfig,
    job: &mut TrialSpec,
) -> SpecResult<Option<SubnetFile>> {
    let Some(path) = cni::subnet_file_path(config) else {
        return Ok(None);
    };
    let snapshot = candidate.snapshot;
    if let Some(file) = snapshot.subnet_file_at(&path)? {
        job.files.insert(path, file.text.clone());
        return Ok(Some(file));
    }

    let normal = |path: &Path| Path::new("/").join(path.strip_prefix("/var").unwrap_or(path));
    let is_coming = match candidate.flanneld_writes {
        Some(expected) => normal(expected) == normal(&path),
        None => snapshot
            .subnet_file_at(Path::new(DEFAULT_SUBNET_FILE))?
            .is_none(),
    };
    if !is_coming {
        return Ok(None);
    }

    let ipam = config
        .flannel()
        .and_then(|flannel| field(flannel, "ipam"))
        .map(Value::to_string)
        .unwrap_or_default();
    if ["\"gw\"", "\"gateway\"", "\"subnet\"", "\"range"]
        .iter()
        .any(|key| ipam.contains(key))
    {
        return unfair(
            "the config names addresses of this node's subnet, which flanneld has not written yet",
        );
    }
    let text = cni::made_up_subnet_file(&job.config, ipam.contains("::"));
    job.is_subnet_made_up = true;
    job.unexamined
        .push("this node's own subnet, which flanneld has not written yet".into());
    job.files.insert(path, text.clone());
    Ok(SubnetFile::parse(&text).ok())
}

fn add_links(
    candidate: &TrialCandidate<'_>,
    interface: &Interface<'_>,
    job: &mut TrialSpec,
) -> SpecResult<()> {
    let named = match interface.plugin {
        "macvlan" | "ipvlan" | "vlan" => interface.text("master"),
        "host-device" => interface.text("device"),
        _ => {
            job.has_outside_gateway |= joins_outside_link(candidate.snapshot, interface)?;
            return Ok(());
        }
    };
    job.has_outside_gateway = true;
    let network = match candidate.snapshot.network()? {
        Ok(network) => network,
        Err(reason) => {
            return unfair(format!(
                "{} uses a link of the node, and {reason}",
                interface.plugin
            ));
        }
    };

    let link = named.map_or(network.link_at(network.uplink), |name| network.link(name));
    match link {
        Some(link) if link.master.is_some() && matches!(interface.plugin, "macvlan" | "ipvlan") => {
            unfair(format!(
                "{} is a port of another link, which its stand-in would not be",
                link.name
            ))
        }
        Some(link) => {
            // Another name for a link may be longer than a new link's can be.
            let name = named.unwrap_or(&link.name);
            if name.len() > MAX_LINK_NAME || name == "lo" {
                return unfair(format!("no stand-in can be named {name}"));
            }
            job.links.insert(name.into(), link.mtu);
            if named.is_none() {
                job.uplink = Some(name.into());
            }
            Ok(())
        }
        None if interface.plugin == "host-device" => {
            unfair("its device is not on the node, and may be in a pod")
        }
        // With no stand-in, the plugin says in its own words what is missing.
        None => Ok(()),
    }
}

/// Whether the pods' bridge leads to more than pods, as to the node's own LAN.
fn joins_outside_link(snapshot: &Snapshot, interface: &Interface<'_>) -> SpecResult<bool> {
    let Some(name) = interface.bridge() else {
        return Ok(false);
    };
    if interface.is_gateway() {
        return Ok(false);
    }
    let network = snapshot.network()?;
    Ok(network.is_ok_and(|all| all.link(name).is_some_and(|bridge| all.is_vital(bridge))))
}

fn add_files(
    candidate: &TrialCandidate<'_>,
    interface: &Interface<'_>,
    job: &mut TrialSpec,
) -> SpecResult<()> {
    let Some(path) = field(interface.ipam, "resolvConf")
        .and_then(Value::as_str)
        .filter(|path| !path.is_empty())
    else {
        return Ok(());
    };
    // A container may not see it. So an empty one stands in for what is not there.
    let text = candidate.snapshot.text(Path::new(path))?;
    if text.is_none() {
        job.unexamined.push(format!("whether the node has {path}"));
    }
    job.files.insert(path.into(), text.unwrap_or_default());
    Ok(())
}

fn add_sysctls(
    candidate: &TrialCandidate<'_>,
    interface: &Interface<'_>,
    job: &mut TrialSpec,
) -> SpecResult<()> {
    if interface.plugin != "tuning" {
        return Ok(());
    }
    job.allowlist = candidate.snapshot.text(Path::new(ALLOWLIST))?;
    for key in interface
        .setting("sysctl")
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(|all| all.keys())
    {
        let parts: Vec<&str> = key.split(['.', '/']).collect();
        if let ["net", _, "conf" | "neigh", link, ..] = parts[..] {
            if !candidate.is_conflist && !matches!(link, "IFNAME" | "all" | "default" | "lo") {
                return unfair(format!(
                    "tuning sets {key}, and the runtime chooses a further network's interface name"
                ));
            }
        } else {
            job.sysctls.push(parts.join("/"));
        }
    }
    Ok(())
}
