//! Calls the plugins for the trial pod, as the node's runtime would through libcni.

use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};

use super::adapt::ChainEntry;
use super::connectivity::{self, INTERFACE};
use super::protocol::{TrialError, TrialPass, TrialSpec};
use super::sandbox::Sandbox;
use crate::cni::{LOOPBACK, NetworkConfig, SEARCH_PATH, Version, plugin_type};
use crate::node;
use crate::sys::process::{self, ProcessEnd, ProcessLimits};
use crate::sys::{Error, text};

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

    /// Takes the pod through its life, and returns what its network offered.
    ///
    /// It calls ADD on each entry, and CHECK if the runtime would. It then examines the pod's
    /// network, and calls DEL in reverse order. The first failure ends the trial.
    pub fn run_chain(
        &self,
        config: &NetworkConfig,
        entries: &[ChainEntry],
    ) -> Result<TrialPass, TrialError> {
        if self.spec.needs.contains(LOOPBACK) {
            let loopback = json!({"cniVersion": "0.3.1", "name": "cni-loopback", "type": LOOPBACK});
            self.call_plugin("ADD", &loopback, "lo", LOOPBACK)?;
        }

        let version = config.effective_cni_version();
        let call_entry = |command: &str, entry: &ChainEntry, previous: Option<&Value>| {
            let mut input = entry.value.clone();
            input["name"] = config.name().into();
            input["cniVersion"] = version.as_str().into();
            if let Some(previous) = previous {
                input["prevResult"] = previous.clone();
            }
            self.call_plugin(command, &input, INTERFACE, &entry.to_string())
        };

        let mut result = None;
        for entry in entries {
            result = Some(call_entry("ADD", entry, result.as_ref())?);
        }
        // From CNI 0.4.0 on, the runtime keeps the result for CHECK and DEL.
        let keeps_result = version
            .parse::<Version>()
            .is_ok_and(|version| version.numbers >= [0, 4, 0]);
        let kept_result = if keeps_result { result.as_ref() } else { None };
        let calls_check = self.spec.calls_check && keeps_result && !disables_check(config);
        if calls_check {
            for entry in entries {
                call_entry("CHECK", entry, kept_result)?;
            }
        }

        let first_plugin = entries
            .first()
            .map_or("", |entry| plugin_type(&entry.value));
        let result = result.as_ref().unwrap_or(&Value::Null);
        let mut pass = connectivity::examine_pod(self.spec, self.sandbox, result, first_plugin)?;
        for entry in entries.iter().rev() {
            call_entry("DEL", entry, kept_result)?;
        }
        pass.unexamined.splice(..0, self.spec.unexamined.clone());
        pass.unexamined.dedup();
        Ok(pass)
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
    ) -> Result<Value, TrialError> {
        let name = plugin_type(input);
        let mut plugin = Command::new(Sandbox::bin_dir().join(name));
        plugin
            .env_clear()
            .env("PATH", SEARCH_PATH)
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", "trial")
            .env("CNI_NETNS", Sandbox::pod_namespace())
            .env("CNI_IFNAME", interface)
            .env("CNI_PATH", Sandbox::bin_dir())
            .env("CNI_ARGS", POD_ARGUMENTS);

        let limits = ProcessLimits {
            output: MAX_RESULT,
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
            Ok(ProcessEnd::TimedOut | ProcessEnd::Paused | ProcessEnd::Cancelled) => {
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
