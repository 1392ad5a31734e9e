//! Calls the plugins for the trial pod, as the node's runtime would through libcni.

use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};

use super::adapt::ChainEntry;
use super::connectivity::{self, INTERFACE};
use super::protocol::{TrialError, TrialOutcome, TrialPass, TrialSpec};
use super::sandbox::{Sandbox, Side};
use crate::cni::{LOOPBACK, NetworkConfig, SEARCH_PATH, plugin_type};
use crate::node;
use crate::sys::process::{self, ProcessEnd, ProcessLimits};
use crate::sys::{Error, parallel, text};

/// The trial pod's ID. It is as long as a real one, since plugins put it into names and comments
/// whose length is limited.
pub const CONTAINER_ID: &str = "trial00000000000000000000000000000000000000000000000000000000000";
/// The value of `CNI_ARGS`, with the keys that a Kubernetes runtime passes.
const POD_ARGUMENTS: &str = "IgnoreUnknown=1;K8S_POD_NAMESPACE=cni-installer;K8S_POD_NAME=trial;K8S_POD_INFRA_CONTAINER_ID=trial";
/// The most bytes that a plugin may print. The limit is high because a result repeats each route of
/// the config, with more white space.
const MAX_RESULT: usize = 8 << 20;
/// What a plugin prints when the machine kills it or a program that it calls, or denies it a
/// resource. Nothing but this text tells such a failure from a fault of the config.
const RESOURCE_ERROR_PHRASES: &[&str] = &[
    "signal: killed",
    "signal: terminated",
    "(sigterm)",
    "exit status -1",
    "cannot allocate memory",
    "out of memory",
    "resource temporarily unavailable",
    "failed to create new os thread",
    "too many open files",
];

/// The throwaway pod of one trial.
pub struct TrialPod<'a> {
    spec: &'a TrialSpec,
    sandbox: &'a Sandbox,
    /// When the time for all plugin calls runs out.
    deadline: Instant,
}

impl<'a> TrialPod<'a> {
    /// Returns the pod, and starts the time limit for its plugin calls.
    pub fn new(spec: &'a TrialSpec, sandbox: &'a Sandbox) -> Self {
        Self {
            spec,
            sandbox,
            deadline: Instant::now() + spec.limit,
        }
    }

    /// Calls ADD on each entry, and CHECK if the runtime would. Returns the last result, and what
    /// the pod's network offers. The first failure ends the trial.
    pub fn add(
        &self,
        config: &NetworkConfig,
        entries: &[ChainEntry],
    ) -> Result<(Value, TrialPass), TrialError> {
        if self.spec.needs.contains(LOOPBACK) {
            let loopback = json!({"cniVersion": "0.3.1", "name": "cni-loopback", "type": LOOPBACK});
            self.call_plugin("ADD", &loopback, "lo", LOOPBACK, Side::Adding)?;
        }

        let mut result = None;
        for entry in entries {
            result = Some(self.call_entry("ADD", config, entry, result.as_ref())?);
        }
        let result = result.unwrap_or_default();
        if self.spec.calls_check && keeps_result(config) && !disables_check(config) {
            for entry in entries {
                self.call_entry("CHECK", config, entry, Some(&result))?;
            }
        }

        let first_plugin = entries
            .first()
            .map_or("", |entry| plugin_type(&entry.value));
        let mut pass = connectivity::examine_pod(self.spec, self.sandbox, &result, first_plugin)?;
        pass.unexamined.splice(..0, self.spec.unexamined.clone());
        pass.unexamined.dedup();
        pass.untried.clone_from(&self.spec.untried);
        Ok((result, pass))
    }

    /// Calls DEL on each entry, in reverse order. `result` is what ADD gave, if libcni would find
    /// it in its cache.
    ///
    /// portmap's DEL runs beside the others. It only removes its own rules, and waits for the
    /// kernel after each.
    pub fn delete(
        &self,
        config: &NetworkConfig,
        entries: &[ChainEntry],
        result: Option<&Value>,
    ) -> Result<(), TrialError> {
        let previous = result.and_then(|result| result_for(config, result));
        let (portmaps, others): (Vec<_>, Vec<_>) =
            entries.iter().rev().partition(|entry| entry.has_host_port);
        let delete_each = |entries: &Vec<&ChainEntry>| {
            for entry in entries {
                self.call_entry("DEL", config, entry, previous.as_ref())?;
            }
            Ok(())
        };
        let mut groups = vec![portmaps, others];
        groups.retain(|group| !group.is_empty());
        parallel::map(&groups, delete_each).into_iter().collect()
    }

    /// Calls the plugin of one entry. The failure of a stand-in is not held against the config.
    fn call_entry(
        &self,
        command: &str,
        config: &NetworkConfig,
        entry: &ChainEntry,
        previous: Option<&Value>,
    ) -> Result<Value, TrialError> {
        let mut input = entry.value.clone();
        input["name"] = config.name().into();
        input["cniVersion"] = config.effective_cni_version().into();
        if let Some(previous) = previous {
            input["prevResult"] = previous.clone();
        }
        match self.call_plugin(command, &input, INTERFACE, &entry.to_string(), entry.side) {
            Err(TrialError::With(TrialOutcome::Failed(_))) if entry.is_stand_in => Err(
                TrialError::With(TrialOutcome::CannotSimulate(self.spec.untried.join("; "))),
            ),
            reply => reply,
        }
    }

    /// Runs the plugin that `input` names with one CNI `command`, and returns the JSON that it
    /// printed. `label` names the entry in messages.
    ///
    /// A plugin that reports an error, hangs or prints no result for ADD fails the trial. If the
    /// cause is a lack of resources or a pause of the process, the error is `Machine` instead. A
    /// plugin that cannot start for another reason gives `CannotTry`.
    fn call_plugin(
        &self,
        command: &str,
        input: &Value,
        interface: &str,
        label: &str,
        side: Side,
    ) -> Result<Value, TrialError> {
        let name = plugin_type(input);
        let mut plugin = Command::new(side.bin_dir().join(name));
        plugin
            .env_clear()
            .env(
                "PATH",
                format!("{}:{SEARCH_PATH}", Sandbox::tools_dir().display()),
            )
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", CONTAINER_ID)
            .env("CNI_NETNS", Sandbox::pod_namespace())
            .env("CNI_IFNAME", interface)
            .env("CNI_PATH", side.bin_dir())
            .env("CNI_ARGS", POD_ARGUMENTS);

        let limits = ProcessLimits {
            output: MAX_RESULT,
            is_cancelled: &has_too_many_processes,
            ..ProcessLimits::with_timeout(self.deadline.saturating_duration_since(Instant::now()))
        };
        let failed = |how: &str| TrialError::failed(format!("{command} failed in {label}: {how}"));
        let end = process::run_within(&mut plugin, input.to_string().as_bytes(), &limits);
        let (status, stdout, stderr) = match end {
            Ok(ProcessEnd::Exited {
                status,
                stdout,
                stderr,
            }) => (status, stdout, stderr),
            // Blame the plugin only if it had more than half of the time. If earlier calls used up
            // more and still succeeded, the process was paused.
            Ok(ProcessEnd::TimedOut) if limits.time > self.spec.limit / 2 => {
                return Err(failed(&format!(
                    "it gave no answer within {:?}",
                    self.spec.limit
                )));
            }
            Ok(ProcessEnd::Cancelled) => return Err(failed("it starts programs without end")),
            Ok(ProcessEnd::TimedOut | ProcessEnd::Paused) => {
                return Err(TrialError::Machine(format!(
                    "it was paused or slowed, and ran out of time in {label}"
                )));
            }
            Ok(ProcessEnd::PrintsWithoutEnd) => return Err(failed("it prints without end")),
            Err(cause) => {
                return Err(
                    match Error::from_resource_failure(&format!("start {name}"), &cause) {
                        Some(error) => TrialError::Machine(error.message),
                        None => TrialError::cannot_try(format!(
                            "{name} cannot start in the sandbox: {cause}"
                        )),
                    },
                );
            }
        };

        let reply: Value = serde_json::from_slice(&stdout).unwrap_or_default();
        if status.success() {
            return if command != "ADD" || reply.is_object() {
                Ok(reply)
            } else {
                Err(failed("it printed no result"))
            };
        }
        node::check_resources(name, status).map_err(|error| TrialError::Machine(error.message))?;
        let output =
            format!("{reply} {} {status}", String::from_utf8_lossy(&stderr)).to_lowercase();
        if let Some(words) = RESOURCE_ERROR_PHRASES
            .iter()
            .find(|words| output.contains(**words))
        {
            return Err(TrialError::Machine(format!("{label} met \"{words}\"")));
        }
        Err(failed(
            &plugin_error_message(&reply, &stderr).unwrap_or(status.to_string()),
        ))
    }
}

/// Returns true if the sandbox has far more processes than any chain needs. A plugin that is
/// installed under the name of its own delegate calls itself until the node has no process left.
fn has_too_many_processes() -> bool {
    const MAX_ENTRIES_IN_PROC: usize = 200;
    std::fs::read_dir("/proc").is_ok_and(|entries| entries.count() > MAX_ENTRIES_IN_PROC)
}

/// Returns true if the runtime passes the result of ADD to CHECK and DEL, as from CNI 0.4.0 on.
fn keeps_result(config: &NetworkConfig) -> bool {
    config.has_cni_version_at_least([0, 4, 0])
}

/// Returns the `result` of ADD as libcni passes it to the DEL of `config`, which is in that
/// config's CNI version. Before 1.0.0, each address also names its family.
fn result_for(config: &NetworkConfig, result: &Value) -> Option<Value> {
    if !keeps_result(config) || !result.is_object() {
        return None;
    }
    let mut result = result.clone();
    result["cniVersion"] = config.effective_cni_version().into();
    if !config.has_cni_version_at_least([1, 0, 0]) {
        let addresses = result.get_mut("ips").and_then(Value::as_array_mut);
        for address in addresses.into_iter().flatten().filter(|ip| ip.is_object()) {
            let is_ipv6 = address["address"].to_string().contains(':');
            address["version"] = if is_ipv6 { "6" } else { "4" }.into();
        }
    }
    Some(result)
}

/// Returns true if the config sets `disableCheck`, as a boolean or as the string "true".
fn disables_check(config: &NetworkConfig) -> bool {
    match &config.to_value()["disableCheck"] {
        Value::String(text) => text.eq_ignore_ascii_case("true"),
        value => *value == true,
    }
}

/// Returns an excerpt of a failed plugin's own error message, from the JSON `reply` or else from a
/// panic on `stderr`. The rest of stderr is never shown, because `flannel` prints its whole config
/// there.
fn plugin_error_message(reply: &Value, stderr: &[u8]) -> Option<String> {
    let parts: Vec<&str> = ["msg", "details"]
        .iter()
        .filter_map(|key| reply[key].as_str())
        .collect();
    if !parts.is_empty() {
        return Some(text::excerpt(&parts.join("; ")));
    }
    String::from_utf8_lossy(stderr)
        .lines()
        .find(|line| line.starts_with("panic"))
        .map(text::excerpt)
}
