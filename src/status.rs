//! The node against its record, read-only, as `status` and `doctor` show it.

use std::path::PathBuf;

use crate::analysis::selection;
use crate::analysis::standing::Standing;
use crate::analysis::survey::{FileState, Survey};
use crate::error::{Kind, Result};
use crate::model::claim::Claims;
use crate::model::contest::Contest;
use crate::model::digest::Digest;
use crate::model::generation::{Content, File, Generation, Unfilled};
use crate::model::names::base_name;
use crate::model::record::Record;
use crate::observe::configs;
use crate::observe::look::{Depth, Look};
use crate::observe::node::Node;
use crate::observe::runtime::{self, Runtime};

pub struct Row {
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
    pub rows: Vec<Row>,
    /// The config that the runtime loads first, and why that or none.
    pub active_config: Option<String>,
    pub why_active: String,
    /// The config that wins over ours, and what to do about it.
    pub shadow: Option<(String, &'static str)>,
    /// What is wrong with the state dir itself.
    pub problem: Option<String>,
    /// Whether that is more than there being no record.
    pub is_unfinished: bool,
}

impl Status {
    pub fn read(node: &Node) -> Result<Self> {
        let _lock = node.state.pause_writers();
        let mut problems = Vec::new();
        let intent = note_damage(node.state.intent(), &mut problems)?;
        problems.extend(
            intent
                .as_ref()
                .map(|intent| format!("an interrupted {} is unfinished", intent.operation)),
        );
        let record = note_damage(node.state.record(), &mut problems)?;
        note_damage(node.state.originals().check_ledger(), &mut problems)?;
        let backups = node
            .state
            .originals()
            .backups(record.as_ref(), intent.is_some())?;

        let mut status = Self {
            is_unfinished: !problems.is_empty(),
            ..Self::default()
        };
        let skipped =
            status.find_active_config(node, record.as_ref().and_then(Record::installed))?;
        match &record {
            Some(Record { current, .. }) => {
                status.compare(
                    node,
                    current,
                    &Claims::new(Some(current), backups),
                    &skipped,
                )?;
            }
            None => problems.push(format!(
                "there is no record in {}",
                node.state.dir().display()
            )),
        }
        Ok(Self {
            record,
            problem: problems.into_iter().next(),
            ..status
        })
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn is_in_sync(&self) -> bool {
        self.problem.is_none() && self.rows.iter().all(|row| !row.state.is_drift())
    }

    /// Returns the configs that the runtime skips on its way to that one.
    fn find_active_config(
        &mut self,
        node: &Node,
        installed: Option<&Generation>,
    ) -> Result<Vec<PathBuf>> {
        let (bin_dir, conf_dir) = node.directories(installed);
        let our_conf_dir = installed
            .is_none_or(Generation::has_configs)
            .then_some(conf_dir);
        let runtime = runtime::find(node, bin_dir, our_conf_dir, true).runtime;
        let runtime = runtime.unwrap_or_else(|| Runtime::assumed(bin_dir, conf_dir));

        let files = configs::load_order(node, &runtime.conf_dir)?;
        let loaded = selection::load(node, &runtime, &files, true);
        self.active_config = loaded.files.first().map(|file| file.name());
        self.why_active = loaded.reason;

        let Some(active) = loaded.files.first() else {
            return Ok(Vec::new());
        };
        Ok(files
            .iter()
            .map(|file| file.path.clone())
            .take_while(|path| *path != active.path)
            .collect())
    }

    fn compare(
        &mut self,
        node: &Node,
        current: &Generation,
        claims: &Claims,
        skipped: &[PathBuf],
    ) -> Result<()> {
        let look = Look {
            node,
            target: current,
            current: Some(current),
            claims,
            depth: Depth::Guard,
            pretended: &[],
        };
        let seen = look.take()?;
        let mut survey = Survey::take(current, claims, &seen);
        survey.standings.retain(|(path, standing)| {
            !matches!(standing, Standing::Shadowing(_)) || !skipped.contains(path)
        });
        self.shadow = survey
            .shadow()
            .map(|(path, remedy)| (base_name(path), remedy));

        for (path, file) in current.plugins().chain(
            current
                .files
                .iter()
                .filter(|(_, file)| file.config().is_some()),
        ) {
            let compared = &survey.files[path];
            let (state, detail) = match (compared.state, &current.waits_for) {
                (FileState::Waiting, _) if seen.is_due => {
                    (FileState::Missing, Some("due to be published".into()))
                }
                (FileState::Waiting, Some(file)) => {
                    (FileState::Waiting, Some(format!("for {}", file.display())))
                }
                (state, _) => (
                    state,
                    compared
                        .found
                        .as_ref()
                        .err()
                        .map(|error| error.message.clone()),
                ),
            };
            self.rows.push(Row {
                path: path.clone(),
                sha256: Some(file.sha256),
                origin: origin(current, file),
                state,
                detail,
            });
        }
        if let Some(Unfilled {
            vars_file, names, ..
        }) = &current.unfilled
        {
            let (state, detail) = match node.has_content(vars_file) {
                true => (
                    FileState::Missing,
                    "due to be published; run `install` with the node's settings".into(),
                ),
                false => (FileState::Waiting, format!("for {}", vars_file.display())),
            };
            for path in names.iter().map(|name| current.conf_dir.join(name)) {
                self.rows.push(Row {
                    path,
                    sha256: None,
                    origin: "a template".into(),
                    state,
                    detail: Some(detail.clone()),
                });
            }
        }
        for (path, reason) in survey.stale() {
            self.rows
                .push(foreign_row(path.clone(), FileState::Stale, reason.into()));
        }
        if !current.is_empty() {
            for contest in node.state.contests()? {
                self.mark_contested(contest);
            }
        }
        Ok(())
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

fn note_damage<T>(read: Result<Option<T>>, problems: &mut Vec<String>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == Kind::StateDamaged => {
            problems.push(error.message);
            Ok(None)
        }
        other => other,
    }
}

fn foreign_row(path: PathBuf, state: FileState, detail: String) -> Row {
    Row {
        path,
        sha256: None,
        origin: "another program".into(),
        state,
        detail: Some(detail),
    }
}

fn origin(current: &Generation, file: &File) -> String {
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
