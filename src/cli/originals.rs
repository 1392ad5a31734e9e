//! `originals`: lists what we displaced, and gives a file back or discards it.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::{Value, json};

use super::invocation::Invocation;
use super::{args, output};
use crate::install::{self, Run, RunOutcome};
use crate::node::Node;
use crate::settings::OutputFormat;
use crate::state::{BackupKind, EntryKind, Held, Record};
use crate::sys::{Context, Error, ErrorKind, Result, base_name, clock, file, if_present, text};

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let node = Node::new(&call.layout()?);
    let path = args::values(call.matches, "path").map(|path| PathBuf::from(path.concat()));
    let digest = args::values(call.matches, "sha256").map(|digest| digest.concat().to_lowercase());
    if call.is_on("discard")
        && let Some(path) = &path
    {
        return discard(call, &node, path, digest.as_deref());
    }

    let lock = node.state.pause_writers();
    let (all, damaged) = node.state.originals().list()?;
    // A slow reader of our output must not hold up a repair.
    drop(lock);
    for description in damaged {
        tracing::warn!(
            "{} is damaged; the file beside it may still hold the bytes",
            description.display()
        );
    }

    match (path, call.output) {
        (None, OutputFormat::Json) => {
            output::json(&json!({"originals": all.iter().map(as_json).collect::<Vec<_>>()}))
        }
        (None, OutputFormat::Text) if all.is_empty() => {
            output::line(format!("{} holds no originals", node.state.dir().display()))
        }
        (None, OutputFormat::Text) => {
            let heading = ["PATH", "SAVED", "SHA-256", "REASON"].map(String::from);
            output::table("", [heading].into_iter().chain(all.iter().map(cells)));
        }
        (Some(path), format) => {
            give_back(&oldest(versions(all, &path, digest.as_deref())?), format)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn as_json(held: &Held) -> Value {
    json!({
        "path": held.path.to_string_lossy(),
        "time": clock::format(held.time),
        "reason": held.reason,
        "sha256": held.entry.digest(),
        "mode": format!("{:04o}", held.entry.mode),
        "restorable": held.backup == BackupKind::First,
    })
}

fn cells(held: &Held) -> [String; 4] {
    let content = held
        .entry
        .digest()
        .map_or(held.entry.form.to_string(), |digest| digest.short());
    [
        held.path.display().to_string(),
        clock::format(held.time),
        content,
        held.reason.clone(),
    ]
}

/// The versions of one file, oldest first and at least one. Its name alone will do, if only one
/// path ends so.
fn versions(mut all: Vec<Held>, path: &Path, digest: Option<&str>) -> Result<Vec<Held>> {
    let has_digest = |held: &Held, start| {
        held.entry
            .digest()
            .is_some_and(|whole| whole.to_string().starts_with(start))
    };
    all.retain(|held| {
        held.path.ends_with(path) && digest.is_none_or(|start| has_digest(held, start))
    });

    let Some((oldest, others)) = all.split_first() else {
        let which = digest
            .map(|digest| format!(" with the digest {digest}"))
            .unwrap_or_default();
        return Err(Error::new(
            ErrorKind::NoOriginal,
            format!("the originals hold no {}{which}", path.display()),
        )
        .remedy("`cni-installer originals` lists them, by their paths on the node"));
    };
    if let Some(other) = others.iter().find(|other| other.path != oldest.path) {
        let message = format!(
            "{} and {} both end in {}",
            oldest.path.display(),
            other.path.display(),
            path.display()
        );
        return Err(Error::new(ErrorKind::Settings, message).remedy("give the whole path"));
    }
    Ok(all)
}

fn oldest(mut versions: Vec<Held>) -> Held {
    let oldest = versions.remove(0);
    versions.retain(|other| other.entry.form != oldest.entry.form);
    if !versions.is_empty() {
        let later = text::first_few(versions.iter().map(|other| cells(other)[1..3].join(" ")));
        tracing::warn!("this is the oldest version; choose a later one with --sha256: {later}");
    }
    oldest
}

fn discard(
    call: &Invocation<'_>,
    node: &Node,
    path: &Path,
    digest: Option<&str>,
) -> Result<ExitCode> {
    let choose = |all| {
        let chosen = versions(all, path, digest)?;
        let differ = chosen
            .iter()
            .any(|it| it.entry.form != chosen[0].entry.form);
        if differ && let Some(start) = digest {
            let message = format!(
                "several versions of {} have a digest that starts with {start}",
                path.display()
            );
            return Err(Error::new(ErrorKind::Settings, message).remedy("give more of it"));
        }
        Ok(chosen)
    };
    let run = Run {
        node,
        workspace: &node.state.workspace(&node.root, call.is_dry_run()),
        options: &call.options(),
    };
    let mut outcome = RunOutcome::default();
    let result = install::discard(run, choose, &mut outcome);

    // Also said if there is no original, as when the only copy was ours.
    let record = outcome.record.as_ref();
    if let Some(note) = record.and_then(|record| stored_copy(record, path)) {
        tracing::warn!("{note}");
    }
    let gone = result.map_err(|error| outcome.explain(error.aftermath("nothing was changed")))?;

    for warning in &outcome.warnings {
        warning.log();
    }
    match call.output {
        OutputFormat::Json => output::json(&json!({
            "originals": gone.iter().map(as_json).collect::<Vec<_>>(),
            "dry_run": call.is_dry_run(),
        })),
        OutputFormat::Text if call.is_quiet() => {}
        OutputFormat::Text => {
            let verb = if call.is_dry_run() {
                "would discard "
            } else {
                "discarded "
            };
            output::table(verb, gone.iter().map(cells));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A scanner finds the store's copy of a plugin that is no longer installed, too.
fn stored_copy(record: &Record, path: &Path) -> Option<String> {
    let mut earlier = record.previous.as_ref()?.plugins();
    let (path, file) = earlier.find(|(whole, _)| whole.ends_with(path))?;
    let is_for_rollback = !record.current.files.contains_key(path);
    is_for_rollback.then(|| {
        format!(
            "store/{} in the state dir is our own {}, kept for `rollback` until the next generation",
            file.sha256,
            base_name(path)
        )
    })
}

fn give_back(held: &Held, format: OutputFormat) -> Result<()> {
    let bytes = intact_bytes(held)?;
    // Only what is small enough to be a config is looked at as text.
    let text = file::read(bytes)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    match (format, text) {
        (OutputFormat::Json, text) => {
            output::json(&json!({"originals": [as_json(held)], "content": text}))
        }
        (OutputFormat::Text, Some(text)) if io::stdout().is_terminal() => {
            for line in text.lines() {
                output::line(line.replace('\t', "    "));
            }
        }
        (OutputFormat::Text, None) if io::stdout().is_terminal() => {
            let message = format!(
                "{} is no text, so it is not written to a terminal",
                held.path.display()
            );
            return Err(
                Error::new(ErrorKind::Settings, message).remedy("redirect it into a file with >")
            );
        }
        (OutputFormat::Text, _) => {
            let mut source = file::open_regular(bytes).doing("read", bytes)?;
            let copied =
                io::copy(&mut source, &mut io::stdout()).and_then(|_| io::stdout().flush());
            if !copied
                .as_ref()
                .is_err_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
            {
                copied.doing("write to", Path::new("stdout"))?;
            }
        }
    }
    Ok(())
}

fn intact_bytes(held: &Held) -> Result<&PathBuf> {
    let path = held.path.display();
    let Some(bytes) = &held.bytes else {
        let message = match &held.entry.form {
            EntryKind::Symlink(target) => format!("{path} was a symlink to {}", target.display()),
            other => format!("{path} was a {other}"),
        };
        return Err(
            Error::new(ErrorKind::NoOriginal, message).remedy("there is no content to write")
        );
    };
    if if_present(file::digest(bytes)).doing("read", bytes)? != held.entry.digest() {
        return Err(Error::new(
            ErrorKind::StateDamaged,
            format!("the saved copy of {path} is missing or damaged"),
        )
        .remedy(format!("restore {} from a backup", bytes.display())));
    }
    Ok(bytes)
}
