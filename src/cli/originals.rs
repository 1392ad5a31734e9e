//! `originals`: lists the backups of the files that we displaced, writes one to stdout, or discards
//! it.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::{Value, json};

use super::invocation::Invocation;
use super::{args, output};
use crate::install::{self, Run, RunOutcome};
use crate::node::Node;
use crate::settings::OutputFormat;
use crate::state::{BackupKind, EntryKind, Record, SavedFile};
use crate::sys::{Context, Error, ErrorKind, Result, base_name, clock, file, if_present, text};

/// Runs `originals`. Without a path it lists the backups. With a path it writes that file's oldest
/// matching backup to stdout, or with `--discard` deletes the matching backups.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let node = Node::new(&invocation.layout()?);
    let path = invocation.matches.get_one::<PathBuf>("path").cloned();
    let digest =
        args::values(invocation.matches, "sha256").map(|digest| digest.concat().to_lowercase());
    if invocation.is_on("discard")
        && let Some(path) = &path
    {
        return discard(invocation, &node, path, digest.as_deref());
    }

    let lock = node.state.pause_writers();
    let (all, damaged) = install::list_saved_files(&node)?;
    // A slow reader of our output must not hold up a repair.
    drop(lock);
    for description in damaged {
        tracing::warn!(
            "{} is damaged; the file beside it may still hold the bytes",
            description.display()
        );
    }

    match (path, invocation.output) {
        (None, OutputFormat::Json) => {
            output::json(&json!({"originals": all.iter().map(as_json).collect::<Vec<_>>()}))
        }
        (None, OutputFormat::Text) if all.is_empty() => {
            output::line(format!("{} holds no originals", node.state.dir().display()))
        }
        (None, OutputFormat::Text) => {
            let heading = ["PATH", "SAVED", "SHA-256", "REASON"].map(String::from);
            output::table(
                "",
                [heading].into_iter().chain(all.iter().map(backup_cells)),
            );
        }
        (Some(path), format) => write_to_stdout(
            &oldest_version(matching_versions(all, &path, digest.as_deref())?),
            format,
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

fn as_json(original: &SavedFile) -> Value {
    json!({
        "path": original.path.to_string_lossy(),
        "time": clock::format(original.time),
        "reason": original.reason,
        "sha256": original.entry.digest(),
        "mode": format!("{:04o}", original.entry.mode),
        "restorable": original.kind == BackupKind::First,
    })
}

/// Returns the table cells of a backup: its path, when it was saved, its digest or else its type of
/// file, and the reason.
fn backup_cells(original: &SavedFile) -> [String; 4] {
    let content = original
        .entry
        .digest()
        .map_or(original.entry.form.to_string(), |digest| digest.short());
    [
        original.path.display().to_string(),
        clock::format(original.time),
        content,
        original.reason.clone(),
    ]
}

/// Returns the backups of the file at `path`, oldest first, and with `digest` only those whose
/// digest starts so. The end of a path, such as the file's name, is enough.
///
/// Fails if no backup matches, or if the matches are of different files.
fn matching_versions(
    mut all: Vec<SavedFile>,
    path: &Path,
    digest: Option<&str>,
) -> Result<Vec<SavedFile>> {
    let has_digest = |original: &SavedFile, start| {
        original
            .entry
            .digest()
            .is_some_and(|full| full.to_string().starts_with(start))
    };
    // A name that is not UTF-8 may be given as its bytes, or as the list shows it.
    let is_meant = |original: &SavedFile| {
        let as_listed = original.path.to_string_lossy();
        original.path.ends_with(path) || Path::new(&*as_listed).ends_with(path)
    };
    all.retain(|original| {
        is_meant(original) && digest.is_none_or(|start| has_digest(original, start))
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
        return Err(Error::new(ErrorKind::Settings, message)
            .remedy("give the whole path, or choose with --sha256"));
    }
    Ok(all)
}

/// Returns the first of `versions`, which must not be empty, and warns if a later one differs.
fn oldest_version(mut versions: Vec<SavedFile>) -> SavedFile {
    let oldest = versions.remove(0);
    versions.retain(|other| other.entry.form != oldest.entry.form);
    if !versions.is_empty() {
        let later = text::first_few(
            versions
                .iter()
                .map(|other| backup_cells(other)[1..3].join(" ")),
        );
        tracing::warn!("this is the oldest version; choose a later one with --sha256: {later}");
    }
    oldest
}

/// Deletes the backups of `path` for good, and prints them. With `digest`, it deletes only the
/// version whose digest starts so, and fails if several different ones do.
fn discard(
    invocation: &Invocation<'_>,
    node: &Node,
    path: &Path,
    digest: Option<&str>,
) -> Result<ExitCode> {
    let choose = |all| {
        let chosen = matching_versions(all, path, digest)?;
        let differ = chosen
            .iter()
            .any(|version| version.entry.form != chosen[0].entry.form);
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
        workspace: &node.state.workspace(&node.root, invocation.is_dry_run()),
        options: &invocation.run_options(),
    };
    let mut outcome = RunOutcome::default();
    let result = install::discard_saved_files(run, choose, &mut outcome);

    // This is said even if there is no backup, as when the only copy of the file was ours.
    let record = outcome.record.as_ref();
    if let Some(note) = record.and_then(|record| stored_copy_notice(record, path)) {
        tracing::warn!("{note}");
    }
    let discarded =
        result.map_err(|error| outcome.add_progress_to(error.aftermath("nothing was changed")))?;

    for warning in &outcome.warnings {
        warning.log();
    }
    match invocation.output {
        OutputFormat::Json => output::json(&json!({
            "originals": discarded.iter().map(as_json).collect::<Vec<_>>(),
            "dry_run": invocation.is_dry_run(),
        })),
        OutputFormat::Text if invocation.is_quiet() => {}
        OutputFormat::Text => {
            let verb = if invocation.is_dry_run() {
                "would discard "
            } else {
                "discarded "
            };
            output::table(verb, discarded.iter().map(backup_cells));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns a notice if the store keeps, only for `rollback`, our own plugin of this path. A scanner
/// would find that copy too, although the plugin is not installed.
fn stored_copy_notice(record: &Record, path: &Path) -> Option<String> {
    let mut earlier = record.previous.as_ref()?.plugins();
    let (path, file) = earlier.find(|(full, _)| full.ends_with(path))?;
    let is_for_rollback = !record.current.files.contains_key(path);
    is_for_rollback.then(|| {
        format!(
            "store/{} in the state dir is our own {}, kept for `rollback` until the next generation",
            file.sha256,
            base_name(path)
        )
    })
}

/// Writes the content of a backup to stdout. A pipe or a file gets the exact bytes. A terminal gets
/// only text, escaped. In JSON, the content is null unless it is text.
fn write_to_stdout(original: &SavedFile, format: OutputFormat) -> Result<()> {
    let saved = verified_content_path(original)?;
    // Only what is small enough to be a config is looked at as text.
    let text = file::read(saved)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    match (format, text) {
        (OutputFormat::Json, text) => {
            output::json(&json!({"originals": [as_json(original)], "content": text}))
        }
        (OutputFormat::Text, Some(text)) if io::stdout().is_terminal() => {
            for line in text.lines() {
                output::line(line.replace('\t', "    "));
            }
        }
        (OutputFormat::Text, None) if io::stdout().is_terminal() => {
            let message = format!(
                "{} is no text, so it is not written to a terminal",
                original.path.display()
            );
            return Err(
                Error::new(ErrorKind::Settings, message).remedy("redirect it into a file with >")
            );
        }
        (OutputFormat::Text, _) => {
            let mut source = file::open_regular(saved).doing("read", saved)?;
            let copied =
                io::copy(&mut source, &mut io::stdout()).and_then(|_| io::stdout().flush());
            let is_pipe_closed = copied
                .as_ref()
                .is_err_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe);
            if !is_pipe_closed {
                copied.doing("write to", Path::new("stdout"))?;
            }
        }
    }
    Ok(())
}

/// Returns the path of the file that holds a backup's content, after checking its digest. Fails if
/// the original was not a regular file, or the copy is missing or damaged.
fn verified_content_path(original: &SavedFile) -> Result<&PathBuf> {
    let path = original.path.display();
    let Some(bytes) = &original.bytes else {
        let message = match &original.entry.form {
            EntryKind::Symlink(target) => format!("{path} was a symlink to {}", target.display()),
            other => format!("{path} was a {other}"),
        };
        return Err(
            Error::new(ErrorKind::NoOriginal, message).remedy("there is no content to write")
        );
    };
    if if_present(file::digest(bytes)).doing("read", bytes)? != original.entry.digest() {
        return Err(Error::new(
            ErrorKind::StateDamaged,
            format!("the saved copy of {path} is missing or damaged"),
        )
        .remedy(format!("restore {} from a backup", bytes.display())));
    }
    Ok(bytes)
}
