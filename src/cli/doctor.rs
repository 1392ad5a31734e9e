//! `doctor`: prints what the container runtime sees on this node, and what is wrong with it.

use std::process::ExitCode;

use serde_json::json;

use super::invocation::{Invocation, health_exit_code};
use super::output;
use crate::doctor::{self, Effort};
use crate::settings::{OutputFormat, PeerCheck, SettingGroup};
use crate::sys::Result;

/// Runs `doctor`, and exits with `FOUND_A_PROBLEM` unless the node is healthy.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let layout = invocation.layout()?;
    invocation.layers.check_groups(&[SettingGroup::Peers])?;
    let effort = match invocation.layers.declared.peer_check {
        Some(PeerCheck::Off) => Effort::NoPackets,
        Some(PeerCheck::Report | PeerCheck::Gate) | None => Effort::Full,
    };
    let report = doctor::diagnose(&layout, effort);
    match invocation.output {
        OutputFormat::Json => output::json(&json!(report)),
        OutputFormat::Text if invocation.is_quiet() => {}
        OutputFormat::Text => {
            for line in doctor::report_lines(&report, invocation.is_verbose()) {
                output::line(line);
            }
        }
    }
    Ok(health_exit_code(report.healthy))
}
