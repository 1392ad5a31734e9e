//! `doctor`: prints what the runtime sees, and what is wrong with it.

use std::process::ExitCode;

use serde_json::json;

use super::call::{Call, verdict};
use super::output;
use crate::analysis::Analysis;
use crate::commit;
use crate::error::Result;
use crate::findings::{self, Effort};
use crate::model::generation::Generation;
use crate::model::peer::PeerCheck;
use crate::model::record::Record;
use crate::observe::node::Node;
use crate::settings::Format;
use crate::settings::table::Group;

pub fn run(call: &Call<'_>) -> Result<ExitCode> {
    let layout = call.layout()?;
    let are_dirs_given = layout.bin_dir.is_some() || layout.conf_dir.is_some();
    call.layers.check(&[Group::Peers])?;
    let effort = match call.layers.declared.peer_check {
        Some(PeerCheck::Off) => Effort::Quiet,
        Some(PeerCheck::Report | PeerCheck::Gate) | None => Effort::Full,
    };
    let report = commit::inspect(&Node::new(&layout), |snapshot| {
        let installed = snapshot.books.record.as_ref().and_then(Record::installed);
        let dirs = layout.directories(installed.map(Generation::directories));
        let analysis = Analysis::new(snapshot, installed, dirs.into());
        findings::report(&analysis, effort, are_dirs_given)
    });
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
