//! `status`: compares the disk with the record, and lists the node's plugins.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::invocation::{Invocation, health_exit_code};
use super::output;
use crate::install::{self, InventoryItem, SettingRow, Status, StatusRow, refusal_line};
use crate::node::{Analysis, Node, RuntimeSummary, inspect};
use crate::peers::GateStatus;
use crate::settings::OutputFormat;
use crate::state::{Generation, Record};
use crate::sys::{Result, clock, text};

/// What `status` says of any node, with or without a record.
struct NodeFacts {
    runtime: RuntimeSummary,
    plugins: Vec<InventoryItem>,
    /// Why a bin dir's plugins are missing from the list.
    unread: Vec<String>,
}

/// Runs `status`. It exits with `FOUND_A_PROBLEM` if the node is not in sync with the record, if
/// another config wins over ours, or if the runtime is not ready with ours.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let node = Node::new(&invocation.layout()?);
    let gate = GateStatus::read(&node.state);
    let (mut status, facts) = inspect(&node, |snapshot| -> Result<_> {
        let analysis = Analysis::of(snapshot);
        let (plugins, unread) = install::inventory(&analysis);
        let status = Status::of(&analysis)?;
        let facts = NodeFacts {
            runtime: analysis.runtime_summary()?,
            plugins,
            unread,
        };
        Ok((status, facts))
    })?;
    for reason in &facts.unread {
        tracing::warn!("the list of plugins is incomplete: {reason}");
    }
    if status.record.is_none() {
        status.problem.get_or_insert(format!(
            "cni-installer has installed nothing here, since {} has no record of it",
            node.state.dir().display()
        ));
    }
    match invocation.output {
        OutputFormat::Json => output::json(&as_json(&status, &facts, &gate)),
        OutputFormat::Text if invocation.is_quiet() => {}
        OutputFormat::Text => print_text(&status, &facts, &gate),
    }
    let has_conflist = status.current().and_then(Generation::published_conflist);
    let is_rejected = has_conflist.is_some() && facts.runtime.ready == Some(false);
    Ok(health_exit_code(
        status.is_in_sync() && status.shadow.is_none() && !is_rejected,
    ))
}

fn as_json(status: &Status, node: &NodeFacts, gate: &GateStatus) -> Value {
    let current = status.current();
    let file = |row: &StatusRow| json!({"path": row.path.to_string_lossy(), "sha256": row.sha256, "state": row.state, "origin": row.origin, "detail": row.detail});
    let plugin = |item: &InventoryItem| {
        json!({
            "path": item.path.to_string_lossy(),
            "sha256": item.sha256,
            "version": item.version.as_ref().map(ToString::to_string),
            "managed": item.is_managed,
            "advisories": Vec::from_iter(item.advisories.iter().map(|advisory| advisory.id)),
        })
    };
    let mut report = json!({
        "in_sync": status.is_in_sync(),
        "active_config": status.active_config,
        "shadowed": status.shadow.is_some(),
        "generation": current.map(|generation| generation.number),
        "plugins_version": current.and_then(Generation::plugins_version),
        "config_sha256": current.and_then(Generation::conflist_digest),
        "since": status.record.as_ref().and_then(Record::current_since).map(clock::format),
        "last_change": last_change(status),
        "problem": status.problem,
        "refused": status.refused,
        "probation": gate.probation,
        "held": gate.held,
        "settings": settings_in_force(status),
        "files": status.rows.iter().map(file).collect::<Vec<_>>(),
        "plugins": node.plugins.iter().map(plugin).collect::<Vec<_>>(),
        "runtime": node.runtime,
    });
    output::add_verdict(
        &mut report,
        current.and_then(|current| current.trial.as_ref()),
    );
    report
}

/// Prints the status as text: a table of the files, and then one labelled line for each fact.
fn print_text(status: &Status, node: &NodeFacts, gate: &GateStatus) {
    if !status.rows.is_empty() {
        let heading = ["FILE", "ORIGIN", "SHA-256", "STATE"].map(String::from);
        output::table(
            "",
            [heading]
                .into_iter()
                .chain(status.rows.iter().map(file_cells)),
        );
        output::line("");
    }

    print_unmanaged_plugins(&node.plugins);
    output::settings_table(&settings_in_force(status));

    let mut facts = Vec::new();
    let mut add = |label: &str, text: String| facts.push([format!("{label}:"), text]);
    add("Installed", output::describe_generation(status.current()));
    if let Some(time) = status.record.as_ref().and_then(Record::current_since) {
        add("Since", clock::format(time));
    }
    if let Some(previous) = status
        .record
        .as_ref()
        .and_then(|record| record.previous.as_ref())
    {
        add("Previous", output::describe_generation(Some(previous)));
    }
    if let Some(change) = last_change(status) {
        add("Last change", change);
    }
    for (name, source) in status.current().iter().flat_map(|current| &current.sources) {
        let (location, sha256) = (&source.location, source.sha256.short());
        let trust = source.trust.in_words();
        add(
            "Archive",
            format!("{name} from {location}, sha256 {sha256}, checked against {trust}"),
        );
    }
    if let Some(current) = status
        .current()
        .filter(|current| !current.rules.remove.is_empty())
    {
        add("Kept away", text::list(current.rules.remove.patterns()));
    }
    if let Some(verdict) = status.current().and_then(|current| current.trial.as_ref()) {
        add("Trial", verdict.to_string());
    }
    for item in &node.plugins {
        for advisory in &item.advisories {
            let (path, id, summary) = (item.path.display(), advisory.id, advisory.summary);
            add("Advisory", format!("{path} is affected by {id}, {summary}"));
        }
    }
    add("Runtime", node.runtime.to_string());
    add(
        "The runtime uses",
        status
            .active_config
            .clone()
            .unwrap_or(format!("no config: {}", status.why_no_config)),
    );
    if let Some(shadow) = &status.shadow {
        add("Shadowed", shadow.clone());
    }
    let refusal = status.refused.as_deref().map(refusal_line);
    for (label, text) in refusal.into_iter().chain(gate.line()) {
        add(label, text);
    }
    if let Some(problem) = &status.problem {
        add("Problem", problem.clone());
    }
    add(
        "In sync",
        if status.is_in_sync() {
            "yes"
        } else if status.is_untouched && status.active_config.is_some() {
            "no; cni-installer manages nothing here, and the node has a network config of its own"
        } else {
            "no; run `cni-installer install`"
        }
        .into(),
    );
    output::table("", facts);
}

/// Prints a table of the plugins that others have installed. Ours are in the table of files.
fn print_unmanaged_plugins(plugins: &[InventoryItem]) {
    let cells = |item: &InventoryItem| {
        let version = item.version.as_ref().map(ToString::to_string);
        [
            item.path.display().to_string(),
            version.unwrap_or("unknown".into()),
            item.sha256.map(|digest| digest.short()).unwrap_or_default(),
        ]
    };
    let rows = Vec::from_iter(plugins.iter().filter(|item| !item.is_managed).map(cells));
    if !rows.is_empty() {
        let heading = ["UNMANAGED PLUGIN", "VERSION", "SHA-256"].map(String::from);
        output::table("", [heading].into_iter().chain(rows));
        output::line("");
    }
}

/// Returns the settings that the node remembers, and who set each.
fn settings_in_force(status: &Status) -> Vec<SettingRow> {
    status
        .record
        .iter()
        .flat_map(install::setting_rows)
        .collect()
}

/// Describes how the current generation differs from the previous one, or returns `None` if there
/// is no previous one.
fn last_change(status: &Status) -> Option<String> {
    let record = status.record.as_ref()?;
    Some(install::describe_change(
        record.previous.as_ref()?,
        &record.current,
    ))
}

/// Returns the table cells of one file: its path, origin, digest and state.
fn file_cells(row: &StatusRow) -> [String; 4] {
    let state = row.detail.as_ref().map_or(row.state.to_string(), |detail| {
        format!("{}: {detail}", row.state)
    });
    let digest = row.sha256.map(|digest| digest.short()).unwrap_or_default();
    [
        row.path.display().to_string(),
        row.origin.clone(),
        digest,
        state,
    ]
}
