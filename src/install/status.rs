//! Compares the node with its record, for `status` and `doctor` to show. It writes nothing.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::drift::{Drift, FileState, way_to_end_contest};
use crate::node::{Analysis, Snapshot, WaitReason};
use crate::settings::{HIDDEN, SETTINGS};
use crate::state::{Content, Contest, DeclaredFile, Generation, Record, Setter};
use crate::sys::{Digest, Result};

/// The detail for a config that is not published, although it has nothing left to wait for.
const DUE: &str = "due to be written";

/// One file in the table that `status` prints.
pub struct StatusRow {
    pub path: PathBuf,
    /// The recorded digest. Another program's file has none, nor has a template that still waits.
    pub sha256: Option<Digest>,
    /// Where the file comes from, in words.
    pub origin: String,
    pub state: FileState,
    pub detail: Option<String>,
}

/// A setting as it is in force, with no credential and no variable's value in it.
#[derive(Serialize)]
pub struct SettingRow {
    pub name: String,
    pub value: String,
    /// The flag, variable or file that gave the value.
    pub origin: String,
}

/// Lists the settings that the node remembers. A list has a row for each who added to it.
pub fn setting_rows(record: &Record) -> Vec<SettingRow> {
    let declaration = record.settings_in_force();
    let mut rows: Vec<SettingRow> = Vec::new();
    for setting in SETTINGS {
        let name = setting.name;
        for item in declaration.items(name) {
            let value = if name == "var" {
                format!("{}={HIDDEN}", setting.key_of(&item.text))
            } else {
                item.text.clone()
            };
            let origin = match &item.set_by {
                Setter::Flag => format!("--{name}"),
                Setter::Variable => setting.variable(),
                Setter::File(path) => path.display().to_string(),
                Setter::OutsideFile(path) => format!("{} (not on the node)", path.display()),
                Setter::Node => "what the first install found on the node".into(),
                Setter::Unknown | Setter::FromLaterRelease(_) => {
                    "another version of cni-installer".into()
                }
            };
            match rows
                .iter_mut()
                .find(|row| row.name == name && row.origin == origin)
            {
                Some(row) => row.value += &format!(", {value}"),
                None => rows.push(SettingRow {
                    name: name.into(),
                    value,
                    origin,
                }),
            }
        }
    }
    rows
}

/// How the node compares with its record, and which config its runtime uses.
#[derive(Default)]
pub struct Status {
    pub record: Option<Record>,
    pub rows: Vec<StatusRow>,
    /// The name of the config that the runtime has loaded first, or would load.
    pub active_config: Option<String>,
    /// Why the runtime has no config, if so.
    pub why_no_config: String,
    /// What keeps pods from getting our conflist, with the remedy.
    pub shadow: Option<String>,
    /// What is damaged or unfinished in the state dir.
    pub problem: Option<String>,
    /// True if the state dir shows no sign that we have ever written to the node.
    pub is_untouched: bool,
    /// Why the latest settings are not in force, if they were refused.
    pub refused: Option<String>,
}

impl Status {
    /// Builds the status from an analysis of the node. Fails if the state dir cannot be read.
    pub fn of(analysis: &Analysis) -> Result<Self> {
        let stored = &analysis.snapshot.stored;
        if let Some(error) = &stored.unreadable {
            return Err(error.clone());
        }
        let mut status = Self {
            record: stored.record.clone(),
            is_untouched: stored.record.is_none() && stored.claims.firsts.is_empty(),
            problem: stored.problems.first().cloned(),
            refused: refused_settings(&analysis.snapshot),
            ..Self::default()
        };
        if let Some(current) = &analysis.generation {
            status.add_rows(analysis, current)?;
        }

        let active = analysis.active_config()?;
        let sorts_ahead = analysis
            .shadowing_config()
            .map(|(file, remedy)| format!("{} sorts ahead of ours; {remedy}", file.name()));
        Ok(Self {
            active_config: active.as_ref().ok().map(|file| file.name()),
            why_no_config: active.err().unwrap_or_default(),
            shadow: analysis.other_default_network().or(sorts_ahead),
            ..status
        })
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    /// Returns true if the node has a record, its state dir has no problem, and no file has
    /// drifted.
    pub fn is_in_sync(&self) -> bool {
        self.record.is_some()
            && self.problem.is_none()
            && self.rows.iter().all(|row| !row.state.is_drift())
    }

    /// Adds a row for each declared plugin and config, and then covers the waiting templates, stale
    /// configs, unwanted plugins and contested files.
    fn add_rows(&mut self, analysis: &Analysis, current: &Generation) -> Result<()> {
        let drift = Drift::of(analysis);
        let configs = current
            .files
            .iter()
            .filter(|(_, file)| file.config().is_some());
        for (path, file) in current.plugins().chain(configs) {
            let compared = &drift.files[path];
            let (state, detail) = match (compared.state, &compared.found) {
                (FileState::Waiting, _) => unpublished_state(analysis.config_wait_reason()?, DUE),
                (state, Err(error)) => (state, Some(error.message.clone())),
                (state, Ok(_)) => (state, None),
            };
            self.rows.push(StatusRow {
                path: path.clone(),
                sha256: Some(file.sha256),
                origin: describe_origin(current, file),
                state,
                detail,
            });
        }

        if let Some(pending) = &current.pending_templates {
            let due_text = if pending.has_only_names() {
                "due to be written, by an `install` that names its file again"
            } else {
                DUE
            };
            for name in &pending.names {
                self.mark_pending_template(
                    current.conf_dir.join(name),
                    analysis.template_wait_reason(),
                    due_text,
                );
            }
            for name in &pending.leaving {
                self.mark_leaving(
                    &current.conf_dir.join(name),
                    analysis.template_wait_reason(),
                );
            }
        }
        for (path, reason) in drift.stale() {
            self.rows.push(foreign_row(
                path.clone(),
                FileState::Stale,
                reason.to_string(),
            ));
        }
        for (path, found) in drift.unwanted {
            self.rows.push(match found {
                Ok(_) => foreign_row(path, FileState::Unwanted, "`remove` names it".into()),
                Err(error) => foreign_row(path, FileState::Unreadable, error.message),
            });
        }
        for contest in analysis.snapshot.reads.contests.get(&())? {
            self.mark_contested(contest.clone(), current);
        }
        Ok(())
    }

    /// Shows that a template is yet to be published at `path`. It gets a row of its own, unless it
    /// is to replace a published config. That config's row then tells of the change, if it shows no
    /// drift.
    fn mark_pending_template(&mut self, path: PathBuf, wait: Option<WaitReason>, due_text: &str) {
        let published = self.rows.iter_mut().find(|row| row.path == path);
        match (published, wait) {
            (Some(row), _) if row.state != FileState::Ok => {}
            (Some(row), Some(wait)) => row.detail = Some(format!("a change waits {wait}")),
            (Some(row), None) => {
                row.state = FileState::Modified;
                row.detail = Some(format!("a change is {due_text}"));
            }
            (None, wait) => {
                let (state, detail) = unpublished_state(wait, due_text);
                self.rows.push(StatusRow {
                    path,
                    sha256: None,
                    origin: "a template".into(),
                    state,
                    detail,
                });
            }
        }
    }

    /// Notes on the row of a published config that it will be removed once the templates have their
    /// values. A row that shows drift is left as it is.
    fn mark_leaving(&mut self, path: &Path, wait: Option<WaitReason>) {
        let is_intact = |row: &&mut StatusRow| row.path == path && row.state == FileState::Ok;
        let Some(row) = self.rows.iter_mut().find(is_intact) else {
            return;
        };
        match wait {
            Some(wait) => row.detail = Some(format!("a change waits {wait}, and removes it")),
            None => {
                row.state = FileState::Modified;
                row.detail = Some("it is due to be removed".into());
            }
        }
    }

    /// Marks the row of a file that another program keeps changing, or adds a row if there is none.
    fn mark_contested(&mut self, contest: Contest, current: &Generation) {
        let detail = format!(
            "keeps being {} by {}; seen {}; {}",
            contest.difference,
            contest.rival,
            contest.observed,
            way_to_end_contest(current, Path::new(&contest.path))
        );
        match self.rows.iter_mut().find(|row| contest.is_about(&row.path)) {
            Some(row) => {
                row.state = FileState::Contested;
                row.detail = Some(detail);
            }
            None => self.rows.push(foreign_row(
                contest.path.into(),
                FileState::Contested,
                detail,
            )),
        }
    }
}

/// Returns the state and the detail for a config that is not published. Waiting for a file is no
/// drift. A config that is held up by a clash counts as missing, and so does one that waits for
/// nothing, which `due_text` describes.
fn unpublished_state(wait: Option<WaitReason>, due_text: &str) -> (FileState, Option<String>) {
    let (state, detail) = match wait {
        Some(WaitReason::After(file) | WaitReason::Values(file)) => {
            (FileState::Waiting, format!("for {}", file.display()))
        }
        Some(clash @ WaitReason::Clash(_)) => (FileState::Missing, format!("not written {clash}")),
        None => (FileState::Missing, due_text.into()),
    };
    (state, Some(detail))
}

/// Returns a row for a file that another program wrote.
fn foreign_row(path: PathBuf, state: FileState, detail: String) -> StatusRow {
    StatusRow {
        path,
        sha256: None,
        origin: "another program".into(),
        state,
        detail: Some(detail),
    }
}

/// Says where a declared file comes from: a config's source, a local file or a release.
fn describe_origin(current: &Generation, file: &DeclaredFile) -> String {
    let plugin = match &file.content {
        Content::Config(config) => return config.origin.clone(),
        Content::Plugin(plugin) => plugin,
    };
    match (&plugin.local_file, current.sources.get(&plugin.origin)) {
        (Some(file), _) => file.display().to_string(),
        (None, Some(source)) => {
            format!(
                "{} {}",
                plugin
                    .origin
                    .name()
                    .map(ToString::to_string)
                    .unwrap_or_default(),
                source.version.as_deref().unwrap_or("archive")
            )
        }
        (None, None) => "an earlier install".into(),
    }
}

/// Returns why the latest settings were refused, unless the node has changed since. A note that
/// cannot be read counts as none. A refusal is no fault of the node, so it decides no exit status.
pub fn refused_settings(snapshot: &Snapshot) -> Option<String> {
    let generation = snapshot.stored.current().map(|current| current.number);
    let refusal = snapshot.reads.refusal.get(&()).ok()?.as_ref()?;
    (refusal.generation == generation).then(|| refusal.summary.clone())
}

/// Returns the label and the sentence with which `status` and `doctor` print a refusal.
pub fn refusal_line(summary: &str) -> (&'static str, String) {
    let text = format!(
        "the latest settings are not in force ({summary}); correct them, or go back to the earlier ones"
    );
    ("Refused", text)
}
