//! `status`: compares the disk with the record.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::{Call, output, verdict};
use crate::error::Result;
use crate::reconcile::Node;
use crate::reconcile::status::{Row, Status};
use crate::settings::Format;
use crate::state::record::Generation;

pub fn run(call: &Call<'_>) -> Result<ExitCode> {
    let layout = call.layout()?;
    let status = Status::read(&Node::new(&layout), &layout)?;
    match call.output {
        Format::Json => output::json(&as_json(&status)),
        Format::Text => print(&status),
    }
    Ok(verdict(status.is_in_sync() && status.shadow.is_none()))
}

fn as_json(status: &Status) -> Value {
    let current = status.current();
    let file = |row: &Row| json!({"path": row.path.to_string_lossy(), "sha256": row.sha256, "state": row.state, "origin": row.origin, "detail": row.detail});
    json!({
        "in_sync": status.is_in_sync(),
        "active_config": status.active_config,
        "shadowed": status.shadow.is_some(),
        "generation": current.map(|generation| generation.number),
        "plugins_version": current.and_then(Generation::plugins_version),
        "config_sha256": current.and_then(Generation::published).map(|config| config.sha256),
        "problem": status.problem,
        "files": status.rows.iter().map(file).collect::<Vec<_>>(),
    })
}

fn print(status: &Status) {
    if !status.rows.is_empty() {
        let row = |row: &Row| {
            let state = row.detail.as_ref().map_or(row.state.to_string(), |detail| format!("{}: {detail}", row.state));
            [
                row.path.display().to_string(),
                row.origin.clone(),
                row.sha256.map(|digest| digest.short()).unwrap_or_default(),
                state,
            ]
        };
        output::table(
            "",
            [["FILE", "ORIGIN", "SHA-256", "STATE"].map(String::from)].into_iter().chain(status.rows.iter().map(row)),
        );
        output::line("");
    }
    let fact = |label: &str, text: String| [format!("{label}:"), text];
    let mut facts = vec![fact("Installed", output::summary(status.current()))];
    facts.extend(
        status
            .record
            .iter()
            .flat_map(|record| &record.previous)
            .map(|previous| fact("Previous", output::summary(Some(previous)))),
    );
    for (project, archive) in status.current().iter().flat_map(|current| &current.archives) {
        facts.push(fact(
            "Archive",
            format!(
                "{project} from {}, sha256 {}, trusted by {}",
                archive.source,
                archive.sha256.short(),
                archive.trust
            ),
        ));
    }
    facts.push(fact("The runtime uses", status.active_config.clone().unwrap_or("no config".into())));
    facts.extend(
        status
            .shadow
            .iter()
            .map(|name| fact("Shadowed", format!("{name} wins over ours; remove it, or install with --exclusive"))),
    );
    facts.extend(status.problem.iter().map(|problem| fact("Problem", problem.clone())));
    facts.push(fact("In sync", if status.is_in_sync() { "yes" } else { "no; run `cni-installer install`" }.into()));
    output::table("", facts);
}
