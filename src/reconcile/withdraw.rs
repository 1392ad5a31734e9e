//! Plans for files that were ours and are no longer declared: left, removed, or given back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::plan::{Plan, own_text};
use super::{Run, guard};
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Kind, Result};
use crate::model::names::{base_name, parent};
use crate::model::warning::{Warning, WarningKind};
use crate::observe::directory;
use crate::state::entry::{AnyPath, Entry};
use crate::state::intent::{Action, Operation, Step};
use crate::state::originals::Originals;
use crate::state::record::{Generation, Owned, Role};
use crate::sys::file;
use crate::text;

type Files = BTreeMap<PathBuf, Owned>;

struct Withdrawal<'a> {
    run: &'a Run<'a>,
    plan: &'a mut Plan,
    current: Option<&'a Generation>,
    originals: Originals,
    /// What was ours, and is neither declared nor planned for.
    dropped: Files,
}

/// Adds the steps, and narrows the target's leftovers to the files that really stay.
pub fn plan(run: &Run<'_>, plan: &mut Plan, current: Option<&Generation>, mut dropped: Files) -> Result<()> {
    let may_stay = std::mem::take(&mut plan.record.current.leftovers);
    let declared = plan.target().declared();
    let spoken_for = || declared.keys().chain(plan.steps.iter().map(|step| &step.path));
    spoken_for().for_each(|path| drop(dropped.remove(path)));
    if dropped.is_empty() && plan.operation != Operation::Restore {
        return Ok(());
    }
    // An earlier directory may have become a link to the present one.
    let real: BTreeSet<PathBuf> = spoken_for().map(|path| run.node.root.entry(path)).collect();
    dropped.retain(|path, _| !real.contains(&run.node.root.entry(path)));
    let mut withdrawal = Withdrawal { run, plan, current, originals: run.node.state.originals(), dropped };
    if withdrawal.plan.operation == Operation::Restore {
        return withdrawal.restore();
    }
    let (staying, going): (Files, Files) =
        withdrawal.dropped.clone().into_iter().partition(|(path, _)| may_stay.contains_key(path));
    withdrawal.plan.record.current.leftovers = staying;
    let (configs, plugins) = going.into_iter().partition(|(_, owned)| owned.role == Role::Config);
    withdrawal.configs(configs)?;
    withdrawal.plugins(plugins)
}

impl Withdrawal<'_> {
    fn configs(&mut self, configs: Files) -> Result<()> {
        let node = self.run.node;
        let guarded = self.current.and_then(Generation::config_path);
        let mut wanted = BTreeMap::new();
        for (path, owned) in configs {
            // After --no-conflist the file is someone else's to manage, whoever wrote it.
            if guarded.as_ref().is_some_and(|guarded| *guarded == path)
                || (guarded.is_some() && owned.is(node.entry(&path)?.as_ref()))
            {
                wanted.insert(path, None);
            } else {
                self.plan.record.current.leftovers.insert(path, owned);
            }
        }
        // A rollback to a time with no config of ours must not leave the node without any.
        let target = self.plan.target();
        if !wanted.is_empty()
            && self.plan.operation == Operation::Rollback
            && target.config.is_none()
            && !target.is_empty()
        {
            for (path, original) in self.originals.before_us()? {
                let is_free = wanted.contains_key(&path) || node.entry(&path)?.is_none();
                if is_free && guarded.as_deref().map(parent) == Some(parent(&path)) {
                    self.plan.released.push(AnyPath(path.clone()));
                    wanted.insert(path, original);
                }
            }
        }
        wanted.into_iter().try_for_each(|(path, original)| self.give_back(Role::Config, path, original))
    }

    fn plugins(&mut self, plugins: Files) -> Result<()> {
        if plugins.is_empty() {
            return Ok(());
        }
        let needed = self.needed_afterwards()?;
        let mut left = Vec::new();
        for (path, owned) in self.present_directories_first(plugins) {
            let (name, found) = (base_name(&path), self.run.node.entry(&path)?);
            if owned.is(found.as_ref()) && (needed.contains(&name) || self.plan.target().rules.skip.matches(&name)) {
                left.extend(needed.contains(&name).then_some(name));
                self.plan.record.current.leftovers.insert(path, owned);
            } else if owned.is(found.as_ref()) || found.is_none() {
                let original = self.originals.first(&path)?.map(|original| original.entry);
                self.plan.released.push(AnyPath(path.clone()));
                self.give_back(Role::Plugin, path, original)?;
            }
        }
        if !left.is_empty() {
            let message = format!("left in place, because a remaining config needs them: {}", text::list(left));
            self.plan.warnings.push(Warning::new(WarningKind::PluginLeft, message));
        }
        Ok(())
    }

    /// The plugins that the configs will need once the plan's steps are done.
    fn needed_afterwards(&self) -> Result<BTreeSet<String>> {
        let (root, steps, conf_dir) = (&self.run.node.root, &self.plan.steps, &self.plan.target().conf_dir);
        let mut files = directory::load_order(root, conf_dir)?;
        files.retain(|file| steps.iter().all(|step| step.path != file.path));
        let returning = steps
            .iter()
            .filter(|step| step.role == Role::Config && step.action == Action::Restore)
            .filter_map(|step| {
                let [copy, _] = self.originals.copies(&step.path, step.after.as_ref()?.digest()?);
                Some(NetworkConfig::from_input(&file::read(&copy).ok()?).ok()?.0)
            });
        let mut needed = BTreeSet::new();
        for mut config in
            files.into_iter().filter_map(|file| file.config.ok()).chain(returning).chain(self.plan.config())
        {
            let appended = directory::appended(root, conf_dir, &config)?;
            config.plugins.extend(appended.into_iter().filter_map(|(_, plugin)| plugin.ok()));
            needed.extend(config.needs().into_iter().map(|need| need.name));
        }
        Ok(needed)
    }

    /// Returns every path that we took or retired to what stood there before the first install.
    fn restore(&mut self) -> Result<()> {
        let mut wanted = self.originals.before_us()?;
        // If the originals were lost, our own files still go.
        for (path, ours) in &self.dropped {
            if ours.is(self.run.node.entry(path)?.as_ref()) {
                wanted.entry(path.clone()).or_default();
            }
        }
        self.plan.released.extend(wanted.keys().cloned().map(AnyPath));
        for (path, original) in self.present_directories_first(wanted) {
            let role = if directory::is_config_name(&base_name(&path)) { Role::Config } else { Role::Plugin };
            self.give_back(role, path, original)?;
        }
        Ok(())
    }

    /// Of two names for one file, keeps the one in the present directories.
    fn present_directories_first<T>(&self, files: BTreeMap<PathBuf, T>) -> Vec<(PathBuf, T)> {
        let is_present = |path: &Path| {
            self.current
                .is_some_and(|current| [&current.bin_dir, &current.conf_dir].iter().any(|dir| *dir == parent(path)))
        };
        let mut files: Vec<_> = files.into_iter().collect();
        files.sort_by_key(|(path, _)| !is_present(path));
        let mut seen = BTreeSet::new();
        files.retain(|(path, _)| seen.insert(self.run.node.root.entry(path)));
        files
    }

    /// Plans for `path` to hold `original`, or nothing.
    fn give_back(&mut self, role: Role, path: PathBuf, original: Option<Entry>) -> Result<()> {
        let found = self.run.node.entry(&path)?;
        if Entry::satisfies(found.as_ref(), original.as_ref()) {
            return Ok(());
        }
        if let Some(digest) = original.as_ref().and_then(Entry::digest)
            && let [copy, _] = self.originals.copies(&path, digest)
            && file::digest(&copy).ok() != Some(digest)
        {
            let damaged = Error::new(
                Kind::StateDamaged,
                format!("{}, the saved original of {}, is damaged", copy.display(), path.display()),
            );
            return guard::refuse(
                self.run,
                damaged.remedy("put a good copy there, or pass --force to leave that file as it is"),
                &mut self.plan.warnings,
            );
        }
        let holds_ours = self.dropped.get(&path).is_some_and(|ours| ours.is(found.as_ref()));
        let action = if original.is_some() { Action::Restore } else { Action::Remove };
        let cause =
            if self.plan.operation == Operation::Install { "pruned".into() } else { self.plan.operation.to_string() };
        let mut step = Step::new(action, role, path, found, original, cause);
        step.text_before = own_text(&step, self.current);
        step.displaces &= !holds_ours;
        self.plan.steps.push(step);
        Ok(())
    }
}
