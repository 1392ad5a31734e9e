//! The plan: every rename that takes the node from what was observed to a generation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::goal::Goal;
use super::stale::Standing;
use super::survey::{FileState, Managed, Survey};
use super::{Node, Run, withdraw};
use crate::cni::chain;
use crate::cni::config::{NetworkConfig, type_of};
use crate::error::Result;
use crate::model::digest::Digest;
use crate::model::warning::{Warning, WarningKind};
use crate::observe::directory;
use crate::state::entry::{AnyPath, Entry};
use crate::state::intent::{Action, Operation, Step};
use crate::state::notes::Chained;
use crate::state::record::{Generation, Owned, Record, Role};
use crate::text;

pub struct Plan {
    pub operation: Operation,
    /// The record to commit.
    pub record: Record,
    pub survey: Survey,
    pub steps: Vec<Step>,
    pub released: Vec<AnyPath>,
    /// The entries that our conflist carries afterwards.
    pub chained: Vec<Chained>,
    pub warnings: Vec<Warning>,
}

impl Plan {
    /// `None` if the goal asks for nothing, as on a node where nothing was ever installed.
    pub fn make(run: &Run<'_>, goal: &Goal, record: Option<&Record>) -> Result<Option<Self>> {
        let node = run.node;
        let Some((target, operation)) = goal.target(run, record)? else { return Ok(None) };
        let current = record.map(|record| &record.current);
        let survey = Survey::take(node, &target, current)?;
        let mut plan = Self {
            operation,
            record: Record::advance(record, target),
            survey,
            steps: Vec::new(),
            released: Vec::new(),
            chained: Vec::new(),
            warnings: Vec::new(),
        };
        let owned = plan.survey.owned.clone();
        plan.track_kept_copies(node, current, &owned)?;
        plan.place_plugins(&owned);
        plan.place_config(node, current, &owned)?;
        plan.retire_configs(node, &owned)?;
        withdraw::plan(run, &mut plan, current, owned)?;
        plan.warn(current);
        Ok(Some(plan))
    }

    pub fn target(&self) -> &Generation {
        &self.record.current
    }

    /// Our config as it is published, chained entries included.
    pub fn config(&self) -> Option<NetworkConfig> {
        self.survey.ours.as_ref().map(|ours| chain::merge(ours, &self.chained))
    }

    /// Notes which copies of another installer the outgoing generation ran with, and plans their
    /// return if the incoming one did.
    fn track_kept_copies(
        &mut self,
        node: &Node,
        current: Option<&Generation>,
        owned: &BTreeMap<PathBuf, Owned>,
    ) -> Result<()> {
        let Record { current: incoming, previous, .. } = &mut self.record;
        if let Some(outgoing) = previous.as_mut().filter(|previous| Some(&**previous) == current) {
            for (name, plugin) in &mut outgoing.plugins {
                plugin.was_kept = !owned.contains_key(&outgoing.bin_dir.join(name));
            }
        }
        for (plugin, file) in incoming.plugins.values_mut().zip(&mut self.survey.files) {
            let found = file.found.clone().unwrap_or_default();
            let holds_ours = owned.get(&file.path).is_some_and(|ours| ours.is(found.as_ref()));
            if std::mem::take(&mut plugin.was_kept)
                && holds_ours
                && let Some(original) = node.state.originals().first(&file.path)?
            {
                let step = Step::new(
                    Action::Restore,
                    Role::Plugin,
                    file.path.clone(),
                    found,
                    Some(original.entry),
                    "rollback",
                );
                self.steps.push(Step { displaces: false, ..step });
                self.released.push(AnyPath(file.path.clone()));
                file.state = FileState::Kept;
            }
        }
        Ok(())
    }

    fn place_plugins(&mut self, owned: &BTreeMap<PathBuf, Owned>) {
        let drifted = self.survey.files.iter().filter(|file| file.role == Role::Plugin && file.state.is_drift());
        self.steps.extend(drifted.map(|file| place(file, file.wanted.clone(), owned)));
    }

    fn place_config(
        &mut self,
        node: &Node,
        current: Option<&Generation>,
        owned: &BTreeMap<PathBuf, Owned>,
    ) -> Result<()> {
        let target = &self.record.current;
        let (Some(config), Some(ours), Some(file)) = (target.published(), &self.survey.ours, self.survey.files.last())
        else {
            return Ok(());
        };
        let has_plugin =
            |chained: &Chained| directory::find_plugin(&node.root, &target.bin_dir, type_of(&chained.entry)).is_some();
        self.chained = self
            .survey
            .chained
            .clone()
            .unwrap_or_else(|| node.state.chained().into_iter().filter(has_plugin).collect());
        self.chained.retain(|chained| ours.types().all(|name| name != type_of(&chained.entry)));

        let is_new_mode = current.and_then(Generation::published).is_none_or(|old| old.mode != config.mode);
        let has_mode = matches!(&file.found, Ok(Some(found)) if found.mode == config.mode);
        // An entry that we declared and now drop looks like a chained one, but is not among them.
        let live = self
            .survey
            .configs
            .iter()
            .find(|(live, _)| live.path == file.path)
            .and_then(|(live, _)| live.config.as_ref().ok());
        let has_extra = live.is_some_and(|live| live.plugins.len() != ours.plugins.len() + self.chained.len());
        if file.state == FileState::Ok && !has_extra && (has_mode || !is_new_mode) {
            return Ok(());
        }
        let text =
            if self.chained.is_empty() { config.text.clone() } else { chain::merge(ours, &self.chained).render() };
        let mut step = place(file, Entry::file(Digest::of(text.as_bytes()), config.mode, target.uid), owned);
        step.text_after = Some(text);
        step.text_before = own_text(&step, current);
        for chained in self.chained.iter().filter(|chained| !has_plugin(chained)) {
            let message = format!(
                "{} is chained into our conflist, but its plugin is not in {}",
                type_of(&chained.entry),
                target.bin_dir.display()
            );
            self.warnings.push(Warning::new(WarningKind::ChainedPluginMissing, message));
        }
        self.steps.push(step);
        Ok(())
    }

    fn retire_configs(&mut self, node: &Node, owned: &BTreeMap<PathBuf, Owned>) -> Result<()> {
        for (file, reason) in self.survey.stale() {
            if let Some(found) = node.entry(&file.path)? {
                let is_ours = owned.get(&file.path).is_some_and(|ours| ours.is(Some(&found)));
                let mut step = Step::new(Action::Retire, Role::Config, file.path.clone(), Some(found), None, reason);
                step.text_before = own_text(&step, self.record.previous.as_ref());
                step.displaces = !is_ours || step.text_before.is_none();
                self.steps.push(step);
            }
        }
        Ok(())
    }

    fn warn(&mut self, current: Option<&Generation>) {
        let target = &self.record.current;
        let mut warn = |kind, message| self.warnings.push(Warning::new(kind, message));
        let version =
            |generation: &Generation| generation.plugins_version()?.parse::<crate::model::version::Version>().ok();
        if let Some((old, new)) = current.and_then(version).zip(version(target))
            && new < old
            && self.operation == Operation::Install
        {
            warn(WarningKind::Downgrade, format!("this is a downgrade of the plugins from {old} to {new}"));
        }
        for step in &self.steps {
            if let Some(odd) =
                step.before.as_ref().filter(|before| before.digest().is_none() && step.action != Action::Restore)
            {
                warn(
                    WarningKind::OddFile,
                    format!("{} is a {}; it is noted among the originals", step.path.display(), odd.form),
                );
            }
        }
        let Some(config) = &target.config else { return };
        if let Some(file) = &config.after {
            return warn(
                WarningKind::ConfigWaiting,
                format!("{} is not published until {} is there and not empty", config.name, file.display()),
            );
        }
        if let Some(shadow) = self.survey.shadow() {
            let message = format!(
                "{} shadows {}, so the runtime uses it and not ours; remove it, or pass --exclusive",
                shadow.name, config.name
            );
            warn(WarningKind::Shadowed, message);
        }
        let behind = text::first_few(
            self.survey
                .configs
                .iter()
                .filter(|(_, standing)| *standing == Standing::Behind)
                .map(|(file, _)| &file.name),
        );
        if !behind.is_empty() {
            warn(
                WarningKind::ConfigsBehind,
                format!("waiting behind {}, to take over if it is ever missing: {behind}", config.name),
            );
        }
    }
}

/// The step that puts `wanted` in a declared file's place.
fn place(file: &Managed, wanted: Entry, owned: &BTreeMap<PathBuf, Owned>) -> Step {
    let found = file.found.clone().unwrap_or_default();
    let ours = owned.get(&file.path);
    let holds_ours = ours.is_some_and(|ours| ours.is(found.as_ref()));
    let action = if file.state == FileState::Missing { Action::Create } else { Action::Replace };
    let cause = if ours.is_some_and(|ours| ours.sha256 == file.sha256) && file.state.is_drift() {
        file.state.to_string()
    } else {
        "declared".into()
    };
    let mut step = Step::new(action, file.role, file.path.clone(), found, Some(wanted), cause);
    step.displaces &= !holds_ours;
    step
}

/// The text of the generation's config, if that is what the step removes.
pub fn own_text(step: &Step, generation: Option<&Generation>) -> Option<String> {
    let config = generation?.config.as_ref()?;
    (step.before.as_ref()?.digest()? == config.sha256).then(|| config.text.clone())
}
