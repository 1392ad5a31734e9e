//! Fits a chain to what the sandbox has turned out to offer, and changes nothing else in it.

use std::fmt;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::protocol::{ALLOWLIST, HostPort, TrialError, TrialSpec};
use super::sandbox::{Sandbox, SandboxResult, Side};
use crate::cni::{DEFAULT_SUBNET_FILE, FLANNEL, NetworkConfig, SEARCH_PATH, field, plugin_type};
use crate::node::{self, Executable, VersionReply};
use crate::sys::process::{self, ProcessEnd};

/// One entry of the config's plugin list, ready to be called in the sandbox.
pub struct ChainEntry {
    /// The entry's position in the config, counted from 1.
    pub number: usize,
    pub value: Value,
    /// True if the entry is a portmap that has been given a host port to map.
    pub has_host_port: bool,
    /// True if the entry only stands in for one that cannot be tried.
    pub is_stand_in: bool,
    pub side: Side,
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

/// Returns the entries of `config` as the sandbox will call them, and adds what it had to take out
/// to `spec.unexamined`.
///
/// 1. The trial ends as `CannotTry` if a plugin cannot start here, or `tuning` would behave
///    differently than on the node.
/// 2. If the firewall tools do not work here, the `firewall` plugin is left out, and other plugins
///    are told to write no rules.
/// 3. Paths are moved to where the sandbox can write.
/// 4. portmap gets the back end that it would pick on the node, and a host port if its rules can be
///    written here.
pub fn adapt_chain(
    config: &NetworkConfig,
    spec: &mut TrialSpec,
    sandbox: &Sandbox,
    side: Side,
) -> SandboxResult<Vec<ChainEntry>> {
    check_plugins_start(spec, side)?;
    check_sysctls(spec, sandbox)?;
    check_allowlist(config, spec)?;
    let has_firewall = are_installed(&spec.firewall_tools)
        && (!spec.tests_firewall_first || can_write_own_rules(spec));
    if !has_firewall {
        spec.unexamined.push("firewall rules".into());
    }

    let can_forward = spec.host_port.as_ref().is_some_and(|port| {
        add_mark_chain(port);
        are_installed(&port.tools) && (!spec.tests_firewall_first || can_write_host_port(port))
    });
    if spec.host_port.is_some() && !can_forward {
        spec.unexamined.push("host ports".into());
    }

    let mut entries = Vec::new();
    for (index, entry) in config.plugins.iter().enumerate() {
        let lacks_firewall = plugin_type(entry) == "firewall" && !has_firewall;
        if spec.left_out.contains(&index) || lacks_firewall {
            continue;
        }
        let mut value = entry.clone();
        move_paths(&mut value, spec, sandbox);
        if !has_firewall {
            drop_firewall_rules(&mut value);
        }
        let is_portmap = plugin_type(entry) == "portmap";
        if is_portmap
            && let (Some(backend), Some(unset @ Value::Null)) = (
                &spec.portmap_backend,
                field_or_insert(&mut value, "backend"),
            )
        {
            *unset = json!(backend);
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
            is_stand_in: index == 0 && spec.has_stand_in,
            side,
        });
    }
    Ok(entries)
}

/// Fails with `CannotTry` if a dynamically linked plugin does not answer VERSION in the sandbox,
/// which may lack its libraries.
fn check_plugins_start(spec: &TrialSpec, side: Side) -> SandboxResult<()> {
    for (name, _) in spec.plugins.iter().filter(|(_, plugin)| plugin.is_dynamic) {
        let reply = node::ask_versions(&Executable::at(&side.bin_dir().join(name)))
            .map_err(|error| TrialError::Machine(error.message))?;
        if !matches!(reply, VersionReply::Supports(_)) {
            return Err(TrialError::cannot_try(format!(
                "{name} is linked dynamically, and cannot start here"
            )));
        }
    }
    Ok(())
}

/// Fails with `CannotTry` if we are in a user namespace, and cannot write a sysctl that `tuning`
/// sets. A user namespace hides some sysctls that a real pod has.
fn check_sysctls(spec: &TrialSpec, sandbox: &Sandbox) -> SandboxResult<()> {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let is_initial_user_namespace = map
        .split_whitespace()
        .nth(2)
        .is_none_or(|count| count == u32::MAX.to_string());
    if is_initial_user_namespace {
        return Ok(());
    }
    for name in &spec.sysctls {
        let opened = sandbox.in_pod(|| {
            File::options()
                .write(true)
                .open(Path::new("/proc/sys").join(name))
        });
        if opened.is_err() {
            return Err(TrialError::cannot_try(format!(
                "tuning sets {name}, which a user namespace may not"
            )));
        }
    }
    Ok(())
}

/// Fails with `CannotTry` if `tuning` sets sysctls, and would see another allowlist than the
/// node's. It reads the list from this process's `/etc`, which may be a container's.
fn check_allowlist(config: &NetworkConfig, spec: &TrialSpec) -> SandboxResult<()> {
    let sets_sysctls =
        |entry: &Value| plugin_type(entry) == "tuning" && field(entry, "sysctl").is_some();
    if config.plugins.iter().any(sets_sysctls)
        && fs::read_to_string(ALLOWLIST).ok() != spec.allowlist
    {
        return Err(TrialError::cannot_try(format!(
            "tuning would not see the node's {ALLOWLIST}"
        )));
    }
    Ok(())
}

/// Returns true if a firewall tool that the chain was left to call is installed, and cannot write
/// rules here. A plugin's failure then says nothing about the config.
pub fn is_firewall_unusable(spec: &TrialSpec) -> bool {
    let mut ports = spec.host_port.iter();
    !spec.tests_firewall_first
        && ((are_installed(&spec.firewall_tools) && !can_write_own_rules(spec))
            || ports.any(|port| are_installed(&port.tools) && !can_write_host_port(port)))
}

/// Puts an `ip6tables` that cannot start ahead of the real one, if the pod has no IPv6 among its
/// `addresses` and no plugin relies on that tool.
///
/// At DEL, portmap makes and removes its chains for IPv6 even for such a pod, which takes a fifth
/// of a trial's time. A failure here only costs that time.
pub fn hide_needless_ip6tables(spec: &TrialSpec, addresses: &[IpAddr]) {
    let specs = [Some(spec), spec.successor()].into_iter().flatten();
    let mut tools = specs.flat_map(|spec| &spec.firewall_tools);
    if !addresses.iter().any(IpAddr::is_ipv6) && !tools.any(|tool| tool == "ip6tables") {
        let (dir, mut options) = (Sandbox::tools_dir(), File::options());
        options.create_new(true).write(true).mode(0o755);
        let _ = fs::create_dir_all(&dir).and_then(|()| options.open(dir.join("ip6tables")));
    }
}

/// Returns true if a plugin would find each of these programs.
pub fn are_installed(tools: &[String]) -> bool {
    tools.iter().all(|tool| {
        let mut dirs = SEARCH_PATH.split(':');
        dirs.any(|dir| Path::new(dir).join(tool).is_file())
    })
}

/// Returns true if the rules that the chain writes for every pod can be written in the sandbox.
fn can_write_own_rules(spec: &TrialSpec) -> bool {
    spec.firewall_tools.iter().all(|tool| can_write_rules(tool))
}

/// Creates an empty stand-in for the chain of another program that portmap's rules jump to. A
/// failure is ignored: if the chain's name is invalid, portmap itself will say so.
fn add_mark_chain(port: &HostPort) {
    if let Some(chain) = &port.mark_chain {
        for tool in port.tools.iter().filter(|tool| *tool != "nft") {
            output_of(tool, ["-t", "nat", "-N", chain]);
        }
    }
}

/// Returns true if portmap's firewall rules can be written in the sandbox.
fn can_write_host_port(port: &HostPort) -> bool {
    port.tools.iter().all(|tool| {
        if tool == "nft" {
            return can_write_rules(tool);
        }
        let like_portmap = "-t nat -A OUTPUT -o trial -p tcp -m addrtype --dst-type LOCAL \
                            -m multiport --dports 1 -m mark --mark 1 -m comment --comment trial \
                            -j DNAT --to-destination :1";
        output_of(tool, like_portmap.split(' ')).is_some()
    })
}

/// Returns true if the kernel lets the firewall `tool` write a rule such as the plugins write.
fn can_write_rules(tool: &str) -> bool {
    let arguments = match tool {
        "nft" => "add table inet trial",
        _ => "-t nat -A POSTROUTING -o trial -m comment --comment trial -j MASQUERADE",
    };
    output_of(tool, arguments.split(' ')).is_some()
}

/// Runs `tool` with `arguments`, and returns what it prints if it exits successfully within 5 s.
pub fn output_of<'a>(tool: &str, arguments: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let mut command = Command::new(tool);
    command.args(arguments).env_clear().env("PATH", SEARCH_PATH);
    match process::run(&mut command, b"", Duration::from_secs(5)) {
        Ok(ProcessEnd::Exited { status, stdout, .. }) if status.success() => {
            Some(String::from_utf8_lossy(&stdout).into())
        }
        _ => None,
    }
}

/// Turns off `ipMasq` and `macspoofchk` in `entry`, or in flannel's delegate, so that the plugin
/// writes no firewall rules. A value of the wrong type stays, for the plugin to refuse.
fn drop_firewall_rules(entry: &mut Value) {
    let is_flannel = plugin_type(entry) == FLANNEL;
    let settings = if is_flannel {
        field_or_insert(entry, "delegate")
    } else {
        Some(entry)
    };
    let Some(settings) = settings else { return };
    for key in ["ipMasq", "macspoofchk"] {
        if let Some(value @ (Value::Null | Value::Bool(_))) = field_or_insert(settings, key) {
            *value = json!(false);
        }
    }
}

/// Rewrites the paths in `entry` that the sandbox cannot write to, so that they point to where it
/// can. This applies to data dirs, and to the files that were copied in from the node.
fn move_paths(entry: &mut Value, spec: &TrialSpec, sandbox: &Sandbox) {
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
        let configured = keys
            .iter()
            .try_fold(&*entry, |value, key| field(value, key));
        let path = match configured {
            Some(Value::String(path)) if !path.is_empty() => Path::new(path),
            None | Some(Value::Null | Value::String(_)) => Path::new(default),
            Some(_) => continue,
        };
        let is_ours_to_place = keys.ends_with(&["dataDir"]) || spec.files.contains_key(path);
        let moved = sandbox.writable_path(path);
        let must_move = is_ours_to_place && moved != path;
        if must_move
            && let Some(value) = keys
                .iter()
                .try_fold(&mut *entry, |value, key| field_or_insert(value, key))
        {
            *value = json!(moved);
        }
    }
}

/// Returns the field of `object` that a plugin would read for `key`, ignoring case, and adds it as
/// null if it is missing. A null `object` becomes an empty object first. Returns `None` if `object`
/// is of any other type.
fn field_or_insert<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Value> {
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
