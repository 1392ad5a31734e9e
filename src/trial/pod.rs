//! The life of the trial pod: the calls that the node's runtime would make, as libcni makes them.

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

const POD_ARGUMENTS: &str = "IgnoreUnknown=1;K8S_POD_NAMESPACE=cni-installer;K8S_POD_NAME=trial;K8S_POD_INFRA_CONTAINER_ID=trial";
/// A result repeats each route of the config, with more white space.
const MAX_RESULT: usize = 8 << 20;
/// How a plugin ends when the machine stops it or a program that it calls. Nothing else shows it.
const WORDS_OF_THE_MACHINE: &[&str] = &[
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

pub struct TrialPod<'a> {
    job: &'a TrialSpec,
    sandbox: &'a Sandbox,
    deadline: Instant,
}

impl<'a> TrialPod<'a> {
    pub fn new(job: &'a TrialSpec, sandbox: &'a Sandbox) -> Self {
        Self {
            job,
            sandbox,
            deadline: Instant::now() + job.limit,
        }
    }

    pub fn live(
        &self,
        config: &NetworkConfig,
        entries: &[ChainEntry],
    ) -> Result<TrialPass, TrialError> {
        if self.job.needs.contains(LOOPBACK) {
            let loopback = json!({"cniVersion": "0.3.1", "name": "cni-loopback", "type": LOOPBACK});
            self.call("ADD", &loopback, "lo", LOOPBACK)?;
        }

        let version = config.called_with();
        let call = |command: &str, entry: &ChainEntry, previous: Option<&Value>| {
            let mut input = entry.value.clone();
            input["name"] = config.name().into();
            input["cniVersion"] = version.as_str().into();
            if let Some(previous) = previous {
                input["prevResult"] = previous.clone();
            }
            self.call(command, &input, INTERFACE, &entry.to_string())
        };

        let mut result = None;
        for entry in entries {
            result = Some(call("ADD", entry, result.as_ref())?);
        }
        // From CNI 0.4.0 on, the runtime keeps the result for CHECK and DEL.
        let keeps_result = version
            .parse::<Version>()
            .is_ok_and(|it| it.numbers >= [0, 4, 0]);
        let kept = if keeps_result { result.as_ref() } else { None };
        if self.job.calls_check && keeps_result && !disables_check(config) {
            for entry in entries {
                call("CHECK", entry, kept)?;
            }
        }

        let first = entries
            .first()
            .map_or("", |entry| plugin_type(&entry.value));
        let result = result.as_ref().unwrap_or(&Value::Null);
        let mut pass = connectivity::examine(self.job, self.sandbox, result, first)?;
        for entry in entries.iter().rev() {
            call("DEL", entry, kept)?;
        }
        pass.unexamined.splice(..0, self.job.unexamined.clone());
        pass.unexamined.dedup();
        Ok(pass)
    }

    fn call(
        &self,
        command: &str,
        input: &Value,
        interface: &str,
        what: &str,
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
            ..ProcessLimits::of_time(self.deadline.saturating_duration_since(Instant::now()))
        };
        let failed = |how: &str| TrialError::failed(format!("{command} failed in {what}: {how}"));
        let ending = process::run_within(&mut plugin, input.to_string().as_bytes(), &limits);
        let (status, stdout, stderr) = match ending {
            Ok(ProcessEnd::Exited {
                status,
                stdout,
                stderr,
            }) => (status, stdout, stderr),
            // If an earlier step has used up the time and still succeeded, it was paused.
            Ok(ProcessEnd::TimedOut) if limits.time > self.job.limit / 2 => {
                return Err(failed(&format!(
                    "it gave no answer within {:?}",
                    self.job.limit
                )));
            }
            Ok(ProcessEnd::TimedOut | ProcessEnd::Paused | ProcessEnd::Cancelled) => {
                return Err(TrialError::Machine(format!(
                    "it was paused or slowed, and ran out of time in {what}"
                )));
            }
            Ok(ProcessEnd::PrintsWithoutEnd) => return Err(failed("it prints without end")),
            Err(cause) => {
                return Err(match Error::of_machine(&format!("start {name}"), &cause) {
                    Some(error) => TrialError::Machine(error.message),
                    None => TrialError::cannot_try(format!(
                        "{name} cannot start in the sandbox: {cause}"
                    )),
                });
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
        let said = format!("{reply} {} {status}", String::from_utf8_lossy(&stderr)).to_lowercase();
        if let Some(words) = WORDS_OF_THE_MACHINE
            .iter()
            .find(|words| said.contains(**words))
        {
            return Err(TrialError::Machine(format!("{what} met \"{words}\"")));
        }
        Err(failed(
            &own_words(&reply, &stderr).unwrap_or(status.to_string()),
        ))
    }
}

fn disables_check(config: &NetworkConfig) -> bool {
    match &config.to_value()["disableCheck"] {
        Value::String(text) => text.eq_ignore_ascii_case("true"),
        value => *value == true,
    }
}

/// Of what a plugin writes to stderr only a panic is shown, since `flannel` puts its whole config
/// there.
fn own_words(reply: &Value, stderr: &[u8]) -> Option<String> {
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
