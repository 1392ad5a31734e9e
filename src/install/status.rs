//! The node against its record, read-only, as `status` and `doctor` show it.

use std::path::{Path, PathBuf};

use super::drift::{Drift, FileState};
use crate::node::{Analysis, ShadowKind, Snapshot, WaitReason};
use crate::state::{Content, Contest, DeclaredFile, Generation, Record};
use crate::sys::{Digest, Result};

const DUE: &str = "due to be published";

pub struct StatusRow {
    pub path: PathBuf,
    /// As recorded. A stale config has none.
    pub sha256: Option<Digest>,
    pub origin: String,
    pub state: FileState,
    pub detail: Option<String>,
}

#[derive(Default)]
pub struct Status {
    pub record: Option<Record>,
    pub rows: Vec<StatusRow>,
    /// The config that the runtime loads first, and why that or none.
    pub active_config: Option<String>,
    pub why_active: String,
    /// The config that wins over ours, and what to do about it.
    pub shadow: Option<(String, ShadowKind)>,
    /// What is damaged or unfinished in the state dir.
    pub problem: Option<String>,
    /// Why the latest settings are not in force, if they were refused.
    pub refused: Option<String>,
}

impl Status {
    pub fn of(node: &Analysis) -> Result<Self> {
        let books = &node.snapshot.stored;
        if let Some(error) = &books.unreadable {
            return Err(error.clone());
        }
        let mut status = Self {
            record: books.record.clone(),
            problem: books.problems.first().cloned(),
            refused: refused_settings(&node.snapshot),
            ..Self::default()
        };
        if let Some(current) = &node.generation {
            status.compare(node, current)?;
        }

        let selection = node.loaded_configs()?;
        Ok(Self {
            active_config: selection.loaded.first().map(|file| file.name()),
            why_active: selection.reason.clone(),
            shadow: node.shadow().map(|(file, shadow)| (file.name(), shadow)),
            ..status
        })
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn is_in_sync(&self) -> bool {
        self.record.is_some()
            && self.problem.is_none()
            && self.rows.iter().all(|row| !row.state.is_drift())
    }

    fn compare(&mut self, node: &Analysis, current: &Generation) -> Result<()> {
        let survey = Drift::of(node);
        let configs = current
            .files
            .iter()
            .filter(|(_, file)| file.config().is_some());
        for (path, file) in current.plugins().chain(configs) {
            let compared = &survey.files[path];
            let (state, detail) = match (compared.state, &compared.found) {
                (FileState::Waiting, _) => unpublished(node.wait_of_configs()?, DUE),
                (state, Err(error)) => (state, Some(error.message.clone())),
                (state, Ok(_)) => (state, None),
            };
            self.rows.push(StatusRow {
                path: path.clone(),
                sha256: Some(file.sha256),
                origin: origin(current, file),
                state,
                detail,
            });
        }

        if let Some(unfilled) = &current.unfilled {
            let due = if unfilled.has_only_names() {
                "due to be published, by an `install` that names its file again"
            } else {
                DUE
            };
            for name in &unfilled.names {
                self.mark_unfilled(current.conf_dir.join(name), node.wait_of_templates(), due);
            }
            for name in &unfilled.leaving {
                self.mark_leaving(&current.conf_dir.join(name), node.wait_of_templates());
            }
        }
        for (path, reason) in survey.stale() {
            self.rows.push(foreign_row(
                path.clone(),
                FileState::Stale,
                reason.to_string(),
            ));
        }
        for (path, found) in survey.unwanted {
            self.rows.push(match found {
                Ok(_) => foreign_row(path, FileState::Unwanted, "`remove` names it".into()),
                Err(error) => foreign_row(path, FileState::Unreadable, error.message),
            });
        }
        for contest in node.snapshot.reads.contests.get(&())? {
            self.mark_contested(contest.clone());
        }
        Ok(())
    }

    /// A template has a row of its own, unless it is to replace a published config.
    fn mark_unfilled(&mut self, path: PathBuf, wait: Option<WaitReason>, due: &str) {
        let published = self.rows.iter_mut().find(|row| row.path == path);
        match (published, wait) {
            (Some(row), _) if row.state != FileState::Ok => {}
            (Some(row), Some(wait)) => row.detail = Some(format!("a change waits {wait}")),
            (Some(row), None) => {
                row.state = FileState::Modified;
                row.detail = Some(format!("a change is {due}"));
            }
            (None, wait) => {
                let (state, detail) = unpublished(wait, due);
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

    /// A published config that goes once the templates have their values.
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

    fn mark_contested(&mut self, contest: Contest) {
        let detail = format!(
            "keeps being {} by {}; seen {}",
            contest.difference, contest.rival, contest.observed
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

/// Only a config that waits for a file is as it should be. `due` describes one that waits no more.
fn unpublished(wait: Option<WaitReason>, due: &str) -> (FileState, Option<String>) {
    let (state, detail) = match wait {
        Some(WaitReason::After(file) | WaitReason::Values(file)) => {
            (FileState::Waiting, format!("for {}", file.display()))
        }
        Some(clash @ WaitReason::Clash(_)) => {
            (FileState::Missing, format!("not published {clash}"))
        }
        None => (FileState::Missing, due.into()),
    };
    (state, Some(detail))
}

fn foreign_row(path: PathBuf, state: FileState, detail: String) -> StatusRow {
    StatusRow {
        path,
        sha256: None,
        origin: "another program".into(),
        state,
        detail: Some(detail),
    }
}

fn origin(current: &Generation, file: &DeclaredFile) -> String {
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

/// The label and the sentence with which `status` and `doctor` print a refusal.
pub fn refusal_line(summary: &str) -> (&'static str, String) {
    let text = format!(
        "the latest settings are not in force ({summary}); correct them, or go back to the earlier ones"
    );
    ("Refused", text)
}
