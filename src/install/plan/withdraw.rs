//! Plans the paths that the target does not declare: our files there stay, go, or make room for a
//! saved file.
//!
//! Each command follows one kind of pointer. `rollback` wants back what the last change took away,
//! `uninstall --restore` wants each path's first original, and `uninstall` and `--prune` want what
//! each file of ours last displaced.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::builder::PlanBuilder;
use super::paths::Want;
use super::plugin_users::{self, PluginUsers};
use crate::install::drift::Drift;
use crate::node::{Analysis, ConfigClass, NodeChange};
use crate::state::{Action, Availability, Operation, Original, Role, Step, StepCause};
use crate::sys::{Error, ErrorKind, Result, WarningKind, base_name, is_config_name, parent, text};

/// What each path is to get back.
pub type Returns = BTreeMap<PathBuf, Original>;

/// Returns what a rollback puts back: all that the last change took away, except where another
/// program has written since, and except what the returning generation would call drift.
pub fn taken_by_last_change(builder: &PlanBuilder<'_>) -> Result<Returns> {
    let (snapshot, target) = (builder.input.snapshot, &builder.target);
    let undo = builder
        .input
        .record()
        .into_iter()
        .flat_map(|record| &record.undo);
    let guarded: BTreeSet<PathBuf> = target
        .due_files()
        .map(|(path, _)| path)
        .filter(|path| !target.accepts_other_copy(path))
        .map(|path| snapshot.real_entry(path))
        .collect();
    let undo: Vec<_> = undo
        .filter(|(path, _)| !guarded.contains(&snapshot.real_entry(path)) && !target.removes(path))
        .collect();
    read_entries(builder, undo.iter().map(|(path, _)| *path))?;

    let mut returns = Returns::new();
    for (path, change) in undo {
        if builder.is_as_left(path, snapshot.entry(path)?.as_ref()) {
            returns.insert(path.clone(), Original::of(change.before.clone()));
        }
    }
    let drift = Drift::of(&analysis_with(builder, &returns)).by_path();
    snapshot.check_all_read()?;
    returns.retain(|path, _| !drift.contains_key(path));
    Ok(returns)
}

/// Plans the steps for `uninstall --restore`, which gives every path its first original back.
///
/// Two kinds of plugin stay: another program's copy that `skip` or `if-missing` names and, except
/// under `--force`, one that another network in use would otherwise lack.
pub fn restore_first_originals(builder: &mut PlanBuilder<'_>) -> Result<()> {
    let firsts = &builder.input.claims().firsts;
    for description in &firsts.nameless {
        let what = format!(
            "{}, which describes a saved original,",
            description.display()
        );
        builder.refuse_unless_forced(damaged(&what))?;
    }
    let paths = unplanned(builder, firsts.by_path.keys())?;
    read_entries(builder, paths.iter())?;
    // A restore must work on a node that cannot be read in full.
    let needed = plugin_users::of_others_network(builder).unwrap_or_default();
    builder.input.snapshot.check_all_read()?;
    let mut left = Vec::new();
    for path in paths {
        let (found, first) = (builder.input.snapshot.entry(&path)?, &firsts.by_path[&path]);
        let is_anothers = found.is_some()
            && !first.is_back(found.as_ref())
            && !builder.input.claims().of(&path).holds_ours(found.as_ref());
        let (rules, name) = (&builder.target.rules, base_name(&path));
        let is_plugin = parent(&path) == builder.target.bin_dir;
        let is_spared = rules.skip.matches(&name) || rules.if_missing.matches(&name);
        if is_plugin && is_anothers && is_spared {
            continue;
        }
        let would_vanish = is_plugin && found.is_some() && *first == Original::Vacant;
        if would_vanish && needed.contains(&name) && !builder.input.force {
            leave(builder, &path);
            left.push(path);
        } else {
            give_back(builder, &path, first.clone())?;
        }
    }
    if !left.is_empty() {
        let names = text::list(left.iter().map(|path| base_name(path)));
        let message = format!(
            "left in place, because the node's network needs them: {names}; to remove them too, add --force"
        );
        builder.warn(WarningKind::PluginLeft, message);
    }

    // A path that was empty before us is released even if it needs no step, as a second path to
    // the same file does not.
    let vacant = firsts
        .by_path
        .iter()
        .filter(|(path, first)| **first == Original::Vacant && !left.contains(path));
    builder
        .change
        .released
        .extend(vacant.map(|(path, _)| path.clone()));
    Ok(())
}

/// Plans the steps for `returns`, and for the files of ours that the target does not declare. It
/// narrows the target's leftovers to the files that really stay.
pub fn withdraw_undeclared(builder: &mut PlanBuilder<'_>, mut returns: Returns) -> Result<()> {
    let claims = builder.input.claims();
    let may_stay = builder.target.leftovers.clone();
    builder.target.leftovers.retain(|path, ours| {
        returns
            .get(path)
            .is_some_and(|original| ours.matches(original.entry()))
    });
    returns.retain(|path, _| builder.step_at(path).is_none());

    let owned = claims.owned().map(|(path, _)| path);
    let owned = owned.filter(|path| !builder.target.removes(path) && !returns.contains_key(*path));
    let mut going = Vec::new();
    for path in unplanned(builder, owned)? {
        if may_stay.contains_key(&path) && !builder.is_dropped_network(&path) {
            leave(builder, &path);
        } else {
            going.push(path);
        }
    }
    read_entries(builder, going.iter())?;

    // The configs come first, because those that remain decide which plugins must stay.
    let is_config = |path: &PathBuf| role_at(builder, path) == Role::Config;
    let (configs, plugins): (Vec<_>, Vec<_>) = going.into_iter().partition(is_config);
    let (mut config_returns, mut plugin_returns): (Returns, Returns) =
        returns.into_iter().partition(|(path, _)| is_config(path));
    config_returns.extend(returns_for_configs(builder, configs)?);
    for (path, original) in config_returns {
        give_back(builder, &path, original)?;
    }

    let users = if plugins.is_empty() && plugin_returns.is_empty() {
        PluginUsers::default()
    } else {
        PluginUsers::find(builder)?
    };
    let mut left = Vec::new();
    for (path, original) in &plugin_returns {
        if *original == Original::Vacant && outlasts_rollback(builder, path, &users) {
            left.push(path.clone());
        }
    }
    plugin_returns.retain(|path, _| !left.contains(path));
    for path in plugins {
        let found = builder.input.snapshot.entry(&path)?;
        let holds_ours = claims.of(&path).holds_ours(found.as_ref());
        // `uninstall` is refused under pods, rather than done by halves.
        let is_for_pods =
            builder.operation != Operation::Uninstall && users.of_pods.contains(&base_name(&path));
        if holds_ours && (is_for_pods || users.of_configs.contains(&base_name(&path))) {
            left.push(path);
        } else if holds_ours && builder.target.rules.skip.matches(&base_name(&path)) {
            leave(builder, &path);
        } else if holds_ours || found.is_none() {
            let displaced = last_displaced(builder, &path);
            plugin_returns.insert(path, displaced);
        }
    }
    for (path, original) in plugin_returns {
        give_back(builder, &path, original)?;
    }

    for path in &left {
        leave(builder, path);
    }
    let names = left.iter().map(|path| base_name(path));
    let (for_configs, for_pods): (Vec<_>, Vec<_>) =
        names.partition(|name| users.of_configs.contains(name));
    for (names, who) in [
        (for_configs, "a remaining config needs"),
        (for_pods, "running pods need"),
    ] {
        if !names.is_empty() {
            let message = format!("left in place, because {who} them: {}", text::list(names));
            builder.warn(WarningKind::PluginLeft, message);
        }
    }
    Ok(())
}

/// Decides what takes the place of each of our `configs` that goes.
///
/// A conflist leaves nothing behind, so retired configs stay retired. A further network gives back
/// what it displaced, unless that would be stale, sort ahead of our conflist, or share its name
/// with a network that we declare.
fn returns_for_configs(builder: &mut PlanBuilder<'_>, configs: Vec<PathBuf>) -> Result<Returns> {
    let input = builder.input;
    let has_conflist = input
        .current()
        .is_some_and(|current| current.conflist().is_some());
    let mut returns = Returns::new();
    for path in configs {
        // After --no-conflist the file is someone else's to manage, whoever wrote it.
        let claim = input.claims().of(&path);
        let is_untouched = claim.holds_ours(input.snapshot.entry(&path)?.as_ref());
        if !(claim.is_guarded() || (has_conflist && is_untouched)) {
            leave(builder, &path);
        } else if builder.is_dropped_network(&path) {
            returns.insert(path.clone(), last_displaced(builder, &path));
        } else {
            returns.insert(path, Original::Vacant);
        }
    }

    if returns.values().all(|original| original.entry().is_none()) {
        return Ok(returns);
    }
    let with_them = analysis_with(builder, &returns);
    for (path, original) in returns
        .iter_mut()
        .filter(|(_, original)| original.entry().is_some())
    {
        let file = with_them.snapshot.config(path);
        let has_our_name = file.valid().is_some_and(|theirs| {
            let mut ours = builder.target.configs();
            ours.any(|(_, ours)| ours.network.name() == theirs.name())
        });
        let mut classes = with_them.classified_configs().iter();
        let is_in_the_way =
            classes.any(|(file, class)| file.path == *path && *class != ConfigClass::Behind);
        if has_our_name || is_in_the_way {
            *original = Original::Vacant;
        }
    }
    input.snapshot.check_all_read()?;
    Ok(returns)
}

/// Returns what our file at `path` last displaced.
fn last_displaced(builder: &PlanBuilder<'_>, path: &Path) -> Original {
    let current = builder.input.current();
    match current.and_then(|current| current.displaced.get(path)) {
        Some(displaced) => Original::of(displaced.clone()),
        None => {
            let first = builder.input.claims().first(path);
            first.cloned().unwrap_or(Original::Vacant)
        }
    }
}

/// Returns the node with the steps so far done and `returns` in place, against the target as it
/// will be once its configs no longer wait.
fn analysis_with(builder: &PlanBuilder<'_>, returns: &Returns) -> Analysis {
    let without_them = builder.analysis_after().snapshot;
    let step = |(path, original): (&PathBuf, &Original)| {
        let (role, after) = (role_at(builder, path), original.entry().cloned());
        Step::new(Action::Restore, role, path.clone(), None, after)
    };
    let change = NodeChange {
        steps: returns.iter().map(step).collect(),
        record: without_them.stored.record.clone(),
        ..NodeChange::default()
    };
    let mut target = builder.target.clone();
    if builder.operation != Operation::Rollback {
        target.waits_for = None;
    }
    Analysis::against(&without_them.after(&change), &target)
}

/// Returns true if a rollback must leave the plugin at `path`, which the undone change added.
///
/// It stays for running pods, and for a config that has come to need it since. A config that lacked
/// it before the change goes without it again.
fn outlasts_rollback(builder: &PlanBuilder<'_>, path: &Path, users: &PluginUsers) -> bool {
    let last_change = builder
        .input
        .record()
        .and_then(|record| record.undo.get(path));
    let was_missed = last_change.is_some_and(|change| change.was_missed);
    let name = base_name(path);
    users.of_pods.contains(&name) || (users.of_configs.contains(&name) && !was_missed)
}

/// Plans for `path` to hold `original`. A saved file that was discarded leaves the path empty. One
/// that is damaged is a refusal, and under `--force` leaves the path as it is.
fn give_back(builder: &mut PlanBuilder<'_>, path: &Path, original: Original) -> Result<()> {
    let (snapshot, firsts) = (builder.input.snapshot, &builder.input.claims().firsts);
    let found = snapshot.entry(path)?;
    let availability = match &original {
        Original::Saved(entry) => snapshot.availability(path, entry)?.clone(),
        Original::Damaged(file) => Availability::Damaged(file.clone()),
        Original::Vacant if firsts.discarded.contains(path) && is_first_wanted(builder, path) => {
            Availability::Gone
        }
        Original::Vacant => Availability::Intact,
    };
    let want = match (availability, original) {
        (Availability::Damaged(file), _) => {
            let what = format!(
                "{}, the saved original of {},",
                file.display(),
                path.display()
            );
            builder.refuse_unless_forced(damaged(&what))?;
            leave(builder, path);
            return Ok(());
        }
        (Availability::Gone, _) => {
            let message = format!(
                "what stood at {} does not come back, since its saved copy was discarded",
                path.display()
            );
            builder.warn(WarningKind::Discarded, message);
            Want::Nothing
        }
        (Availability::Intact, Original::Saved(entry)) => Want::Saved(entry),
        (Availability::Intact, _) => Want::Nothing,
    };

    let role = role_at(builder, path);
    let cause = StepCause::Other(match (builder.operation, role) {
        (Operation::Install, Role::Plugin) => "pruned".into(),
        (Operation::Install, Role::Config) => "no longer in the settings".into(),
        (operation, _) => operation.to_string(),
    });
    builder.plan_path(role, path, found, want, cause);
    Ok(())
}

/// Returns true if the command would give `path` its first original, had that not been discarded.
fn is_first_wanted(builder: &PlanBuilder<'_>, path: &Path) -> bool {
    let current = builder.input.current();
    let follows_first = current.is_none_or(|current| !current.displaced.contains_key(path));
    let gives_back = role_at(builder, path) == Role::Plugin || builder.is_dropped_network(path);
    match builder.operation {
        Operation::Restore => true,
        Operation::Rollback => false,
        Operation::Install | Operation::Uninstall => follows_first && gives_back,
    }
}

/// Lets our file at `path` stay as a leftover, unless the target declares that path.
fn leave(builder: &mut PlanBuilder<'_>, path: &Path) {
    if let Some(ours) = builder.input.claims().of(path).ours()
        && !builder.target.accepts_other_copy(path)
    {
        builder.target.leftovers.insert(path.into(), ours.clone());
    }
}

/// Returns those of `paths` that the plan does not provide for yet. Of two names for one file, the
/// one in the present directories counts.
fn unplanned<'p>(
    builder: &PlanBuilder<'_>,
    paths: impl Iterator<Item = &'p PathBuf>,
) -> Result<Vec<PathBuf>> {
    let snapshot = builder.input.snapshot;
    let declared = builder.target.due_files().map(|(path, _)| path);
    let planned = declared.chain(builder.steps().iter().map(|step| &step.path));
    let mut taken: BTreeSet<PathBuf> = planned.map(|path| snapshot.real_entry(path)).collect();
    let is_present = |path: &Path| {
        builder.input.current().is_some_and(|current| {
            parent(path) == current.bin_dir || parent(path) == current.conf_dir
        })
    };

    let mut paths: Vec<PathBuf> = paths.cloned().collect();
    paths.sort_by_key(|path| !is_present(path));
    paths.retain(|path| taken.insert(snapshot.real_entry(path)));
    snapshot.check_all_read()?;
    Ok(paths)
}

/// Asks for the entries of all `paths` at once, so that they are hashed in parallel.
fn read_entries<'p>(
    builder: &PlanBuilder<'_>,
    paths: impl Iterator<Item = &'p PathBuf>,
) -> Result<()> {
    for path in paths {
        // Whoever depends on an entry meets its error again.
        let _ = builder.input.snapshot.entry(path);
    }
    builder.input.snapshot.check_all_read()
}

fn role_at(builder: &PlanBuilder<'_>, path: &Path) -> Role {
    match builder.input.claims().of(path).ours() {
        Some(ours) => ours.role,
        None if is_config_name(&base_name(path)) => Role::Config,
        None => Role::Plugin,
    }
}

fn damaged(what: &str) -> Error {
    Error::new(ErrorKind::StateDamaged, format!("{what} is damaged"))
        .remedy("put a good copy there")
        .bypass("pass --force to leave that file as it is")
}
