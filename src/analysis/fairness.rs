//! Makes a job of a config, or says why a sandbox could not be fair to it. That is decided here,
//! from the config and the node, and never from what a plugin says afterwards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::cni::config::{NetworkConfig, field, type_of};
use crate::cni::interface::{Interface, interfaces};
use crate::cni::subnet::{self, DEFAULT_SUBNET_FILE, SubnetFile};
use crate::cni::{FLANNEL, REFERENCE_PLUGINS, chain};
use crate::error::{Context, Error};
use crate::model::any_path::AnyPath;
use crate::model::globs::Globs;
use crate::observe::binary::{self, Make};
use crate::observe::surroundings::{self, Surroundings};
use crate::snapshot::trial::{Job, Plugin};
use crate::sys::root::Root;

/// A config to be tried on a node.
pub struct Candidate<'a> {
    pub root: &'a Root,
    pub surroundings: &'a Surroundings,
    pub config: &'a NetworkConfig,
    pub is_conflist: bool,
    pub keep_chained: &'a Globs,
    /// The file of each plugin that the config needs, from this process.
    pub plugins: &'a BTreeMap<String, PathBuf>,
    /// Where flanneld will write its subnet file, if anything but the config itself says so.
    pub flanneld_writes: Option<&'a Path>,
}

pub enum NoJob {
    Unfair(String),
    Error(Error),
}

impl From<Error> for NoJob {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

type Fair<T> = Result<T, NoJob>;

fn unfair<T>(reason: impl Into<String>) -> Fair<T> {
    Err(NoJob::Unfair(reason.into()))
}

pub fn job(candidate: &Candidate<'_>) -> Fair<Job> {
    let mut job = Job {
        config: candidate.config.render(),
        ..Job::default()
    };
    let mut entries = Vec::new();
    for (number, entry) in candidate.config.plugins.iter().enumerate() {
        if number > 0 && chain::is_mesh(type_of(entry), candidate.keep_chained) {
            job.left_out.push(number);
            job.unexamined.push(type_of(entry).into());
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
        check_entry(entry, &interface)?;
        add_links(candidate, &interface, &mut job)?;
        add_files(candidate, &interface, &mut job)?;
        add_sysctls(candidate, &interface, &mut job)?;

        job.needs_address |= candidate.is_conflist || !interface.ipam_plugin().is_empty();
        job.firewall_tools
            .extend(interface.firewall_tools().into_iter().map(String::from));
        if interface.plugin == "portmap" {
            job.unexamined.push("host ports".into());
        }
        if interface.is_gateway() && surroundings::is_live(candidate.root) {
            job.is_ipv6_off |=
                surroundings::is_ipv6_off(candidate.root, interface.bridge().unwrap_or("default"));
        }
    }
    job.firewall_tools.sort();
    job.firewall_tools.dedup();
    Ok(job)
}

/// Any other plugin, and any script, may talk to a daemon or to the API server.
fn add_plugins(candidate: &Candidate<'_>, config: &NetworkConfig, job: &mut Job) -> Fair<()> {
    for need in config.needs() {
        let name = need.name;
        if name == "dhcp" {
            return unfair("dhcp gets its addresses from a daemon on the node");
        }
        if name != FLANNEL && !REFERENCE_PLUGINS.contains(&name.as_str()) {
            return unfair(format!(
                "{name} is not a reference plugin, so it may need more than a sandbox has"
            ));
        }
        let Some(file) = candidate.plugins.get(&name) else {
            return unfair(format!("{name} is not a regular file"));
        };
        let is_dynamic = match binary::inspect(file).doing("read", file)? {
            Ok(Make::Static) => false,
            Ok(Make::Dynamic) => true,
            _ => {
                return unfair(format!(
                    "{name} is not an ELF program, so it may need more than a sandbox has"
                ));
            }
        };
        job.plugins.insert(
            name,
            Plugin {
                file: AnyPath(file.clone()),
                is_dynamic,
            },
        );
    }
    Ok(())
}

fn check_entry(entry: &Value, interface: &Interface<'_>) -> Fair<()> {
    let has_capability =
        |name: &str| field(entry, "capabilities").is_some_and(|all| all[name] == true);
    let has_own_addresses =
        !interface.range_sets().is_empty() || field(interface.ipam, "addresses").is_some();
    let is_left_to_runtime =
        has_capability("ips") || has_capability("ipRanges") || interface.ipam_plugin() == "static";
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
        _ if is_left_to_runtime && !has_own_addresses && type_of(entry) != FLANNEL => {
            unfair("the runtime or each pod supplies the addresses")
        }
        _ => Ok(()),
    }
}

/// Copies in flanneld's file. If it has written none yet, one is made up where it will.
fn add_subnet_file(
    candidate: &Candidate<'_>,
    config: &NetworkConfig,
    job: &mut Job,
) -> Fair<Option<SubnetFile>> {
    let Some(path) = subnet::path_of(config) else {
        return Ok(None);
    };
    let written = &candidate.surroundings.subnet_files;
    if let Some(file) = written.get(&path) {
        job.files.insert(path, file.text.clone());
        return Ok(Some(file.clone()));
    }

    let normal = |path: &Path| Path::new("/").join(path.strip_prefix("/var").unwrap_or(path));
    let is_coming = match candidate.flanneld_writes {
        Some(expected) => normal(expected) == normal(&path),
        None => written.is_empty() || path == Path::new(DEFAULT_SUBNET_FILE),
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
    let mut text = subnet::MADE_UP_IPV4.to_owned();
    if ipam.contains("::") {
        text += subnet::MADE_UP_IPV6;
    }
    job.unexamined
        .push("this node's own subnet, which flanneld has not written yet".into());
    job.files.insert(path, text.clone());
    Ok(SubnetFile::parse(&text).ok())
}

fn add_links(candidate: &Candidate<'_>, interface: &Interface<'_>, job: &mut Job) -> Fair<()> {
    let named = match interface.plugin {
        "macvlan" | "ipvlan" | "vlan" => interface.text("master"),
        "host-device" => interface.text("device"),
        _ => return Ok(()),
    };
    let network = match &candidate.surroundings.network {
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
        Some(link) => {
            // Another name for a link may be longer than a new link's can be.
            let name = named.unwrap_or(&link.name);
            if name.len() >= nix::libc::IFNAMSIZ || name == "lo" {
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

fn add_files(candidate: &Candidate<'_>, interface: &Interface<'_>, job: &mut Job) -> Fair<()> {
    let Some(path) = field(interface.ipam, "resolvConf")
        .and_then(Value::as_str)
        .filter(|path| !path.is_empty())
    else {
        return Ok(());
    };
    // A container may not see it. So an empty one stands in for what is not there.
    let text = surroundings::read_text(candidate.root, Path::new(path))?;
    if text.is_none() {
        job.unexamined.push(format!("whether the node has {path}"));
    }
    job.files.insert(path.into(), text.unwrap_or_default());
    Ok(())
}

fn add_sysctls(candidate: &Candidate<'_>, interface: &Interface<'_>, job: &mut Job) -> Fair<()> {
    if interface.plugin != "tuning" {
        return Ok(());
    }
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
        } else if surroundings::sysctl(&Root::host(), &parts.join("/")).is_some() {
            job.sysctls.push(parts.join("/"));
        }
    }
    Ok(())
}
