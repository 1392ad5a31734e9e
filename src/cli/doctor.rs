//! `doctor`: prints what the runtime sees, and what is wrong with it.

use std::process::ExitCode;

use serde_json::json;

use super::call::{Call, verdict};
use super::output;
use crate::error::Result;
use crate::findings::{self, Effort};
use crate::settings::Format;
use crate::settings::modes::PeerCheck;
use crate::settings::table::Group;

pub fn run(call: &Call<'_>) -> Result<ExitCode> {
    let layout = call.layout()?;
    call.layers.check(&[Group::Peers])?;
    let effort = match call.layers.declared.peer_check {
        Some(PeerCheck::Off) => Effort::Quiet,
        Some(PeerCheck::Report | PeerCheck::Gate) | None => Effort::Full,
    };
    let report = findings::diagnose(&layout, effort);
    match call.output {
        Format::Json => output::json(&json!(report)),
        Format::Text if call.is_quiet() => {}
        Format::Text => {
            for line in findings::prose::lines(&report) {
                output::line(line);
            }
        }
    }
    Ok(verdict(report.healthy))
}
