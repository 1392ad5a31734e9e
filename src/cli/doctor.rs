//! `doctor`: prints what the runtime sees, and what is wrong with it.

use std::process::ExitCode;

use serde_json::json;

use super::invocation::{Invocation, verdict};
use super::output;
use crate::doctor::{self, Effort};
use crate::settings::{OutputFormat, PeerCheck, SettingGroup};
use crate::sys::Result;

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let layout = call.layout()?;
    call.layers.check(&[SettingGroup::Peers])?;
    let effort = match call.layers.declared.peer_check {
        Some(PeerCheck::Off) => Effort::Quiet,
        Some(PeerCheck::Report | PeerCheck::Gate) | None => Effort::Full,
    };
    let report = doctor::diagnose(&layout, effort);
    match call.output {
        OutputFormat::Json => output::json(&json!(report)),
        OutputFormat::Text if call.is_quiet() => {}
        OutputFormat::Text => {
            for line in doctor::report_lines(&report) {
                output::line(line);
            }
        }
    }
    Ok(verdict(report.healthy))
}
