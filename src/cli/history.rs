//! `history`: the dated changes, repairs, refusals and recoveries on this node.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::invocation::Invocation;
use super::output;
use crate::node::Node;
use crate::settings::OutputFormat;
use crate::state::Event;
use crate::sys::{Result, clock};

/// Runs `history`: prints all events, or with `--last` only the newest.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let node = Node::new(&invocation.layout()?);
    let all_events = node.state.history().read()?;
    let last = invocation.matches.get_one::<usize>("last");
    let events = &all_events[last.map_or(0, |last| all_events.len().saturating_sub(*last))..];
    match invocation.output {
        OutputFormat::Json => {
            output::json(&json!({"events": events.iter().map(as_json).collect::<Vec<_>>()}))
        }
        OutputFormat::Text if all_events.is_empty() => {
            output::line(format!("{} holds no history", node.state.dir().display()))
        }
        OutputFormat::Text => print_events(events),
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns an event as JSON, with its times as dates instead of Unix seconds.
fn as_json(event: &Event) -> Value {
    let mut entry = json!(event);
    entry["time"] = clock::format(event.time).into();
    entry["last_time"] = clock::format(event.last_time).into();
    entry
}

/// Prints the events as a table, with a remark wherever the clock was set back between two of them.
fn print_events(events: &[Event]) {
    let stretches = events.chunk_by(|earlier, later| !later.is_dated_before(earlier));
    for (index, stretch) in stretches.enumerate() {
        if index > 0 {
            output::line("(the clock was set back here)");
        }
        output::table("", stretch.iter().flat_map(event_rows));
    }
}

/// Returns the two table rows of an event: what happened, and below it the cause and any repeats.
fn event_rows(event: &Event) -> [[String; 4]; 2] {
    let generation = event
        .generation
        .map(|number| format!("generation {number}"))
        .unwrap_or_default();
    let mut cause = format!("by {}", event.cause);
    if event.count > 1 {
        cause += &format!(
            ", {} times until {}",
            event.count,
            clock::format(event.last_time)
        );
    }
    [
        [
            clock::format(event.time),
            event.kind.to_string(),
            generation,
            event.summary.clone(),
        ],
        [String::new(), String::new(), String::new(), cause],
    ]
}
