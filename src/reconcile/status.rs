//! The node against its record, read-only, as `status` and `doctor` show it.

use std::path::PathBuf;

use super::Node;
use super::survey::{FileState, Managed, Survey};
use crate::error::{Kind, Result};
use crate::model::digest::Digest;
use crate::model::names::base_name;
use crate::observe::directory;
use crate::settings::Layout;
use crate::state::record::{Generation, Record, Role};

pub struct Row {
    pub path: PathBuf,
    /// As recorded. A stale config has none.
    pub sha256: Option<Digest>,
    pub origin: String,
    pub state: FileState,
    pub detail: Option<String>,
}

pub struct Status {
    pub record: Option<Record>,
    pub rows: Vec<Row>,
    /// The first config in load order.
    pub active_config: Option<String>,
    pub shadow: Option<String>,
    /// What is wrong with the state dir itself.
    pub problem: Option<String>,
    /// Whether that is more than there being no record.
    pub is_unfinished: bool,
}

impl Status {
    pub fn read(node: &Node, layout: &Layout) -> Result<Self> {
        let _lock = node.state.pause_writers();
        let (record, damage) = match node.state.record() {
            Err(error) if error.kind == Kind::StateDamaged => (None, Some(error.message)),
            other => (other?, None),
        };
        let interrupted = match node.state.intent() {
            Ok(intent) => intent.map(|intent| format!("an interrupted {} is unfinished", intent.operation)),
            Err(error) => Some(error.message),
        };
        let unfinished = interrupted.or(damage);
        let absent = || record.is_none().then(|| format!("there is no record in {}", node.state.dir().display()));
        let current = record.as_ref().map(|record| &record.current);
        let conf_dir = current.map_or_else(|| layout.directories(None).1, |current| current.conf_dir.clone());
        let survey = current.map(|current| Survey::take(node, current, Some(current))).transpose()?;
        Ok(Self {
            rows: current.zip(survey.as_ref()).map(|(current, survey)| rows(node, current, survey)).unwrap_or_default(),
            active_config: directory::load_order(&node.root, &conf_dir)?.into_iter().next().map(|file| file.name),
            shadow: survey.as_ref().and_then(Survey::shadow).map(|file| file.name.clone()),
            is_unfinished: unfinished.is_some(),
            problem: unfinished.or_else(absent),
            record,
        })
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn is_in_sync(&self) -> bool {
        self.problem.is_none() && self.rows.iter().all(|row| !row.state.is_drift())
    }
}

fn rows(node: &Node, current: &Generation, survey: &Survey) -> Vec<Row> {
    let managed = survey.files.iter().map(|file| {
        let (state, detail) = match current.config.as_ref().filter(|_| file.state == FileState::Waiting) {
            Some(config) if config.is_due(&node.root) => (FileState::Missing, Some("due to be published".into())),
            Some(config) => (file.state, config.after.as_ref().map(|file| format!("for {}", file.display()))),
            None => (file.state, file.found.as_ref().err().map(|error| error.message.clone())),
        };
        Row { path: file.path.clone(), sha256: Some(file.sha256), origin: origin(current, file), state, detail }
    });
    let foreign =
        |path, state, detail| Row { path, sha256: None, origin: "another program".into(), state, detail: Some(detail) };
    let mut rows: Vec<Row> = managed
        .chain(survey.stale().map(|(file, reason)| foreign(file.path.clone(), FileState::Stale, reason.into())))
        .collect();
    for contest in node.state.contests().into_iter().filter(|_| !current.is_empty()) {
        let detail = format!("keeps being {}, probably by {}", contest.difference, contest.rival);
        match rows.iter_mut().find(|row| contest.is_about(&row.path)) {
            Some(row) => (row.state, row.detail) = (FileState::Contested, Some(detail)),
            None => rows.push(foreign(contest.path.into(), FileState::Contested, detail)),
        }
    }
    rows
}

fn origin(current: &Generation, file: &Managed) -> String {
    let Some(plugin) = current.plugins.get(&base_name(&file.path)).filter(|_| file.role == Role::Plugin) else {
        return current.config.as_ref().map(|config| config.source.clone()).unwrap_or_default();
    };
    let version = current.archives.get(&plugin.origin).and_then(|archive| archive.version.as_deref());
    plugin.source.as_ref().map_or_else(
        || format!("{} {}", plugin.origin, version.unwrap_or("archive")),
        |source| source.display().to_string(),
    )
}
