//! `doctor`: prints what the runtime sees, and what is wrong with it.

use std::process::ExitCode;

use serde_json::json;

use super::call::{Call, verdict};
use super::output;
use crate::analysis::Analysis;
use crate::commit;
use crate::error::Result;
use crate::findings::{self, Effort, Report};
use crate::model::generation::Generation;
use crate::model::peer::PeerCheck;
use crate::model::record::Record;
use crate::observe::node::Node;
use crate::settings::Format;
use crate::settings::table::Group;
use crate::text::list;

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
        Format::Text => print(&report),
    }
    Ok(verdict(report.healthy))
}

fn print(report: &Report) {
    output::line(format!("Configs in {}, in load order:", report.conf_dir));
    let describe = |config: &findings::ConfigView| {
        let about = config
            .network
            .as_ref()
            .map(|network| format!("network {network}: {}", list(&config.types)));
        [
            config.name.clone(),
            about.or(config.error.clone()).unwrap_or_default(),
        ]
    };
    output::table("  ", report.configs.iter().map(describe));
    for choice in &report.runtimes {
        output::line(format!(
            "{} uses {}: {}",
            choice.name,
            choice.config.as_deref().unwrap_or("none"),
            choice.reason
        ));
    }
    if !report.chain.is_empty() {
        output::line("");
        output::line(format!(
            "Plugins, looked for in {}:",
            list(&report.bin_dirs)
        ));
        let describe = |plugin: &findings::PluginView| {
            let supports = plugin
                .cni_versions
                .as_ref()
                .map(|versions| format!("CNI {}", versions.join(" ")));
            let (path, version) = (
                plugin.path.clone().unwrap_or("not found".into()),
                plugin.version.clone().unwrap_or("-".into()),
            );
            [
                plugin.name.clone(),
                path,
                version,
                supports.unwrap_or("-".into()),
                plugin.reason.clone(),
            ]
        };
        output::table("  ", report.chain.iter().map(describe));
    }
    for finding in &report.findings {
        output::line("");
        output::line(format!(
            "{} [{}] {}",
            finding.severity, finding.code, finding.evidence
        ));
        output::line(format!("  {}", finding.remedy));
    }
    output::line("");
    for note in &report.notes {
        output::line(format!("Note: {}", note.text));
    }
    output::line(format!(
        "Checked: {}",
        if report.checked.is_empty() {
            "nothing".into()
        } else {
            list(&report.checked)
        }
    ));
    for reason in &report.not_checked {
        output::line(format!("Not checked: {reason}"));
    }
    output::line(if report.healthy {
        "No problems found in what was checked.".into()
    } else {
        format!(
            "{} problem(s) found. Apply the remedies in this order.",
            report.findings.len()
        )
    });
}
