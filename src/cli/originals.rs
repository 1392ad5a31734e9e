//! `originals`: lists what we displaced, and gives a file back.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::{Value, json};

use super::call::Call;
use super::{args, output};
use crate::error::{Context, Error, Kind, Result, if_present};
use crate::model::claim::BackupKind;
use crate::model::entry::Form;
use crate::observe::node::Node;
use crate::settings::Format;
use crate::state::originals::Held;
use crate::sys::{clock, file};
use crate::text;

pub fn run(call: &Call<'_>) -> Result<ExitCode> {
    let node = Node::new(&call.layout()?);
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

    match (args::values(call.matches, "path"), call.output) {
        (None, Format::Json) => {
            output::json(&json!({"originals": all.iter().map(as_json).collect::<Vec<_>>()}))
        }
        (None, Format::Text) if all.is_empty() => {
            output::line(format!("{} holds no originals", node.state.dir().display()))
        }
        (None, Format::Text) => {
            let heading = ["PATH", "SAVED", "SHA-256", "REASON"].map(String::from);
            output::table("", [heading].into_iter().chain(all.iter().map(cells)));
        }
        (Some(path), format) => {
            let digest =
                args::values(call.matches, "sha256").map(|digest| digest.concat().to_lowercase());
            give_back(
                choose(&all, Path::new(&path.concat()), digest.as_deref())?,
                format,
            )?;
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

/// A file's name alone will do, if only one path ends so.
fn choose<'a>(all: &'a [Held], path: &Path, digest: Option<&str>) -> Result<&'a Held> {
    let has_digest = |held: &Held, start| {
        held.entry
            .digest()
            .is_some_and(|whole| whole.to_string().starts_with(start))
    };
    let is_wanted = |held: &&Held| {
        held.path.ends_with(path) && digest.is_none_or(|start| has_digest(held, start))
    };
    let versions: Vec<&Held> = all.iter().filter(is_wanted).collect();

    let Some((oldest, others)) = versions.split_first() else {
        let which = digest
            .map(|digest| format!(" with the digest {digest}"))
            .unwrap_or_default();
        return Err(Error::new(
            Kind::NoOriginal,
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
        return Err(Error::new(Kind::Settings, message).remedy("give the whole path"));
    }
    let later: Vec<_> = others
        .iter()
        .filter(|other| other.entry.form != oldest.entry.form)
        .collect();
    if !later.is_empty() {
        let later = text::first_few(later.into_iter().map(|other| cells(other)[1..3].join(" ")));
        tracing::warn!("this is the oldest version; choose a later one with --sha256: {later}");
    }
    Ok(oldest)
}

fn give_back(held: &Held, format: Format) -> Result<()> {
    let bytes = intact_bytes(held)?;
    // Only what is small enough to be a config is looked at as text.
    let text = file::read(bytes)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    match (format, text) {
        (Format::Json, text) => {
            output::json(&json!({"originals": [as_json(held)], "content": text}))
        }
        (Format::Text, Some(text)) if io::stdout().is_terminal() => {
            for line in text.lines() {
                output::line(line.replace('\t', "    "));
            }
        }
        (Format::Text, None) if io::stdout().is_terminal() => {
            let message = format!(
                "{} is no text, so it is not written to a terminal",
                held.path.display()
            );
            return Err(
                Error::new(Kind::Settings, message).remedy("redirect it into a file with >")
            );
        }
        (Format::Text, _) => {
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
            Form::Symlink(target) => format!("{path} was a symlink to {}", target.display()),
            other => format!("{path} was a {other}"),
        };
        return Err(Error::new(Kind::NoOriginal, message).remedy("there is no content to write"));
    };
    if if_present(file::digest(bytes)).doing("read", bytes)? != held.entry.digest() {
        return Err(Error::new(
            Kind::StateDamaged,
            format!("the saved copy of {path} is missing or damaged"),
        )
        .remedy(format!("restore {} from a backup", bytes.display())));
    }
    Ok(bytes)
}
