//! Fits a chain to what the sandbox has turned out to offer, and changes nothing else in it.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::sandbox::{Made, Sandbox};
use crate::cni::FLANNEL;
use crate::cni::SEARCH_PATH;
use crate::cni::config::{NetworkConfig, field, type_of};
use crate::cni::subnet::DEFAULT_SUBNET_FILE;
use crate::model::program::Answer;
use crate::observe::probe::{self, Executable};
use crate::snapshot::trial::Job;
use crate::sys::process::{self, Ending};

/// One entry to call, and its number in the config, from 1.
pub struct Entry {
    pub number: usize,
    pub value: Value,
}

/// Adds to `job.unexamined` what it takes out.
pub fn chain(config: &NetworkConfig, job: &mut Job, sandbox: &Sandbox) -> Made<Vec<Entry>> {
    check_plugins_start(job)?;
    check_sysctls(job, sandbox)?;
    let has_firewall = job.firewall_tools.iter().all(|tool| works(tool));
    if !has_firewall {
        job.unexamined.push("firewall rules".into());
    }

    let mut entries = Vec::new();
    for (index, entry) in config.plugins.iter().enumerate() {
        if job.left_out.contains(&index) || (type_of(entry) == "firewall" && !has_firewall) {
            continue;
        }
        let mut value = entry.clone();
        move_paths(&mut value, job, sandbox);
        if !has_firewall {
            drop_firewall_rules(&mut value);
        }
        entries.push(Entry {
            number: index + 1,
            value,
        });
    }
    Ok(entries)
}

fn check_plugins_start(job: &Job) -> Made<()> {
    for (name, _) in job.plugins.iter().filter(|(_, plugin)| plugin.is_dynamic) {
        let answer = probe::versions(&Executable::at(&Sandbox::bin_dir().join(name)))
            .map_err(|error| error.message)?;
        if !matches!(answer, Answer::Supports(_)) {
            return Err(format!(
                "{name} is linked dynamically, and cannot start here"
            ));
        }
    }
    Ok(())
}

/// A user namespace hides some sysctls that a real pod has.
fn check_sysctls(job: &Job, sandbox: &Sandbox) -> Made<()> {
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
            return Err(format!(
                "tuning sets {name}, which a user namespace may not"
            ));
        }
    }
    Ok(())
}

/// Whether a tool is there, and the kernel lets it write such a rule as the plugins do.
fn works(tool: &str) -> bool {
    let arguments = match tool {
        "nft" => "add table inet trial",
        _ => "-t nat -A POSTROUTING -o trial -m comment --comment trial -j MASQUERADE",
    };
    let mut command = Command::new(tool);
    command
        .args(arguments.split(' '))
        .env_clear()
        .env("PATH", SEARCH_PATH);
    matches!(process::run(&mut command, b"", Duration::from_secs(5)), Ok(Ending::Exited { status, .. }) if status.success())
}

/// A value of the wrong type stays, for the plugin to refuse.
fn drop_firewall_rules(entry: &mut Value) {
    let is_flannel = type_of(entry) == FLANNEL;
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
fn move_paths(entry: &mut Value, job: &Job, sandbox: &Sandbox) {
    let plugin = type_of(entry).to_owned();
    let ipam = field(entry, "ipam").map_or("", type_of);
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
