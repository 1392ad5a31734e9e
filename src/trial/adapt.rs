//! Fits a chain to what the sandbox has turned out to offer, and changes nothing else in it.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::protocol::{ALLOWLIST, HostPort, TrialError, TrialSpec};
use super::sandbox::{Made, Sandbox};
use crate::cni::{DEFAULT_SUBNET_FILE, FLANNEL, NetworkConfig, SEARCH_PATH, field, plugin_type};
use crate::node::{self, Executable, VersionReply};
use crate::sys::process::{self, ProcessEnd};

/// One entry to call, and its number in the config, from 1.
pub struct ChainEntry {
    pub number: usize,
    pub value: Value,
    has_host_port: bool,
}

impl fmt::Display for ChainEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = if self.has_host_port {
            ", for a pod with a host port"
        } else {
            ""
        };
        write!(
            f,
            "entry {} ({}){port}",
            self.number,
            plugin_type(&self.value)
        )
    }
}

/// Adds to `job.unexamined` what it takes out.
pub fn chain(
    config: &NetworkConfig,
    job: &mut TrialSpec,
    sandbox: &Sandbox,
) -> Made<Vec<ChainEntry>> {
    check_plugins_start(job)?;
    check_sysctls(job, sandbox)?;
    check_allowlist(config, job)?;
    let has_firewall = job.firewall_tools.iter().all(|tool| works(tool));
    if !has_firewall {
        job.unexamined.push("firewall rules".into());
    }

    let can_forward = job.host_port.as_ref().is_some_and(prepare_host_port);
    if job.host_port.is_some() && !can_forward {
        job.unexamined.push("host ports".into());
    }

    let mut entries = Vec::new();
    for (index, entry) in config.plugins.iter().enumerate() {
        if job.left_out.contains(&index) || (plugin_type(entry) == "firewall" && !has_firewall) {
            continue;
        }
        let mut value = entry.clone();
        move_paths(&mut value, job, sandbox);
        if !has_firewall {
            drop_firewall_rules(&mut value);
        }
        let is_portmap = plugin_type(entry) == "portmap";
        if is_portmap
            && let (Some(backend), Some(slot @ Value::Null)) =
                (&job.portmap_backend, slot(&mut value, "backend"))
        {
            *slot = json!(backend);
        }
        let has_host_port = is_portmap && can_forward;
        if has_host_port {
            let mapping = json!({"hostPort": 8080, "containerPort": 80, "protocol": "tcp"});
            value["runtimeConfig"] = json!({"portMappings": [mapping]});
        }
        entries.push(ChainEntry {
            number: index + 1,
            value,
            has_host_port,
        });
    }
    Ok(entries)
}

fn check_plugins_start(job: &TrialSpec) -> Made<()> {
    for (name, _) in job.plugins.iter().filter(|(_, plugin)| plugin.is_dynamic) {
        let answer = node::ask_versions(&Executable::at(&Sandbox::bin_dir().join(name)))
            .map_err(|error| TrialError::Machine(error.message))?;
        if !matches!(answer, VersionReply::Supports(_)) {
            return Err(TrialError::cannot_try(format!(
                "{name} is linked dynamically, and cannot start here"
            )));
        }
    }
    Ok(())
}

/// A user namespace hides some sysctls that a real pod has.
fn check_sysctls(job: &TrialSpec, sandbox: &Sandbox) -> Made<()> {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if map
        .split_whitespace()
        .nth(2)
        .is_none_or(|count| count == u32::MAX.to_string())
    {
        return Ok(());
    }
    for name in &job.sysctls {
        if sandbox
            .in_pod(|| {
                File::options()
                    .write(true)
                    .open(Path::new("/proc/sys").join(name))
            })
            .is_err()
        {
            return Err(TrialError::cannot_try(format!(
                "tuning sets {name}, which a user namespace may not"
            )));
        }
    }
    Ok(())
}

/// `tuning` reads its allowlist from this process's `/etc`, which may not be the node's.
fn check_allowlist(config: &NetworkConfig, job: &TrialSpec) -> Made<()> {
    let sets_sysctls =
        |entry: &Value| plugin_type(entry) == "tuning" && field(entry, "sysctl").is_some();
    if config.plugins.iter().any(sets_sysctls)
        && std::fs::read_to_string(ALLOWLIST).ok() != job.allowlist
    {
        return Err(TrialError::cannot_try(format!(
            "tuning would not see the node's {ALLOWLIST}"
        )));
    }
    Ok(())
}

/// Returns whether portmap's rules can be written here. A chain that it expects gets a stand-in.
fn prepare_host_port(port: &HostPort) -> bool {
    port.tools.iter().all(|tool| {
        if tool == "nft" {
            return works(tool);
        }
        if let Some(chain) = &port.mark_chain {
            // If the name is no good, portmap says so.
            succeeds(tool, ["-t", "nat", "-N", chain]);
        }
        let like_portmap = "-t nat -A OUTPUT -o trial -p tcp -m addrtype --dst-type LOCAL \
                            -m multiport --dports 1 -m mark --mark 1 -m comment --comment trial \
                            -j DNAT --to-destination :1";
        succeeds(tool, like_portmap.split(' '))
    })
}

/// Whether a tool is there, and the kernel lets it write such a rule as the plugins do.
fn works(tool: &str) -> bool {
    let arguments = match tool {
        "nft" => "add table inet trial",
        _ => "-t nat -A POSTROUTING -o trial -m comment --comment trial -j MASQUERADE",
    };
    succeeds(tool, arguments.split(' '))
}

fn succeeds<'a>(tool: &str, arguments: impl IntoIterator<Item = &'a str>) -> bool {
    let mut command = Command::new(tool);
    command.args(arguments).env_clear().env("PATH", SEARCH_PATH);
    let ending = process::run(&mut command, b"", Duration::from_secs(5));
    matches!(ending, Ok(ProcessEnd::Exited { status, .. }) if status.success())
}

/// A value of the wrong type stays, for the plugin to refuse.
fn drop_firewall_rules(entry: &mut Value) {
    let is_flannel = plugin_type(entry) == FLANNEL;
    let settings = if is_flannel {
        slot(entry, "delegate")
    } else {
        Some(entry)
    };
    let Some(settings) = settings else { return };
    for key in ["ipMasq", "macspoofchk"] {
        if let Some(value @ (Value::Null | Value::Bool(_))) = slot(settings, key) {
            *value = json!(false);
        }
    }
}

/// Points each path that the sandbox could not write to at one that it can.
fn move_paths(entry: &mut Value, job: &TrialSpec, sandbox: &Sandbox) {
    let plugin = plugin_type(entry).to_owned();
    let ipam = field(entry, "ipam").map_or("", plugin_type);
    let uses_host_local = ipam == "host-local" || (ipam.is_empty() && plugin == FLANNEL);

    let mut paths: Vec<(&[&str], &str)> = Vec::new();
    match plugin.as_str() {
        FLANNEL => paths.extend([
            (&["dataDir"][..], "/var/lib/cni/flannel"),
            (&["subnetFile"], DEFAULT_SUBNET_FILE),
        ]),
        "tuning" => paths.push((&["dataDir"], "/run/cni/tuning")),
        _ => {}
    }
    if uses_host_local {
        paths.extend([
            (&["ipam", "dataDir"][..], "/var/lib/cni/networks"),
            (&["ipam", "resolvConf"], ""),
        ]);
    }

    for (keys, default) in paths {
        let given = keys
            .iter()
            .try_fold(&*entry, |value, key| field(value, key));
        let path = match given {
            Some(Value::String(path)) if !path.is_empty() => Path::new(path),
            None | Some(Value::Null | Value::String(_)) => Path::new(default),
            Some(_) => continue,
        };
        let is_ours_to_place = keys.ends_with(&["dataDir"]) || job.files.contains_key(path);
        let moved = sandbox.writable(path);
        if is_ours_to_place
            && moved != path
            && let Some(value) = keys
                .iter()
                .try_fold(&mut *entry, |value, key| slot(value, key))
        {
            *value = json!(moved);
        }
    }
}

/// The value that a plugin reads for `key`, added if need be. `None` if `object` is of another
/// type.
fn slot<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    if object.is_null() {
        *object = json!({});
    }
    let fields = object.as_object_mut()?;
    let spelled = fields
        .keys()
        .rfind(|name| name.eq_ignore_ascii_case(key))
        .cloned();
    Some(
        fields
            .entry(spelled.unwrap_or(key.into()))
            .or_insert(Value::Null),
    )
}
