//! The steps for files that were ours and are no longer declared: left, removed, or given back.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::builder::{PathChange, PlanBuilder};
use super::ownership::{FoundAtPath, Want};
use super::revival;
use crate::install::drift::FileState;
use crate::node::{self, Analysis, ConfigClass, NodeChange};
use crate::state::{
    Action, BackupKind, Claim, Entry, Generation, Operation, Original, Role, Step, StepCause,
};
use crate::sys::{Error, ErrorKind, Result, WarningKind, base_name, is_config_name, parent, text};

/// Gives back the copies of another installer that a returning generation ran with.
pub fn yield_again(builder: &mut PlanBuilder<'_>) -> Result<()> {
    for path in std::mem::take(&mut builder.target.yielded) {
        let claim = builder.input.claims().of(&path);
        let Some((backup, original)) = claim.latest() else {
            continue;
        };
        let theirs = builder
            .input
            .snapshot
            .verify_backup(&path, backup, original)?;
        if matches!(theirs, Original::Saved(_))
            && !is_kept_away(builder, &path, backup)
            && claim.holds_ours(builder.input.snapshot.entry(&path)?.as_ref())
        {
            builder
                .drift
                .files
                .entry(path.clone())
                .and_modify(|file| file.state = FileState::Kept);
            withdraw(builder, Role::Plugin, &path, Want::Back(backup), &theirs)?;
        }
    }
    Ok(())
}

/// Adds the steps, and narrows the target's leftovers to the files that really stay.
pub fn dropped_files(builder: &mut PlanBuilder<'_>) -> Result<()> {
    let claims = builder.input.claims();
    let may_stay = std::mem::take(&mut builder.target.leftovers);
    let (mut configs, mut plugins) = (Vec::new(), Vec::new());
    let owned = claims.owned().map(|(path, _)| path);
    for path in unplanned(builder, owned.filter(|path| !builder.target.removes(path)))? {
        if may_stay.contains_key(&path) && !builder.is_dropped_network(&path) {
            leave(builder, &path);
        } else if role_at(claims.of(&path), &path) == Role::Config {
            configs.push(path);
        } else {
            plugins.push(path);
        }
    }

    read_entries(builder, configs.iter().chain(&plugins))?;
    withdraw_configs(builder, configs)?;
    withdraw_plugins(builder, plugins)
}

/// Those of `paths` that the plan does not provide for yet. Of two names for one file, the one in
/// the present directories counts.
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

/// Asks for all of them at once, so that they are hashed in parallel.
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

fn role_at(claim: &Claim, path: &Path) -> Role {
    match claim.ours() {
        Some(ours) => ours.role,
        None if is_config_name(&base_name(path)) => Role::Config,
        None => Role::Plugin,
    }
}

fn withdraw_configs(builder: &mut PlanBuilder<'_>, configs: Vec<PathBuf>) -> Result<()> {
    let input = builder.input;
    let has_conflist = input
        .current()
        .is_some_and(|current| current.conflist().is_some());
    let mut leaving = BTreeSet::new();
    for path in configs {
        // After --no-conflist the file is someone else's to manage, whoever wrote it.
        let claim = input.claims().of(&path);
        let is_guarded = matches!(claim, Claim::Guarded(..));
        if is_guarded || (has_conflist && claim.holds_ours(input.snapshot.entry(&path)?.as_ref())) {
            leaving.insert(path);
        } else {
            leave(builder, &path);
        }
    }

    let returning = revival::returning_configs(builder, &leaving)?;
    for path in leaving.union(&returning) {
        match input.claims().of(path).latest() {
            Some((backup, original))
                if returning.contains(path) || may_return(builder, path, original)? =>
            {
                // It may have been meant to stay.
                builder.target.leftovers.remove(path);
                builder.rules.retain(|(planned, _)| planned != path);
                withdraw(builder, Role::Config, path, Want::Back(backup), original)?;
            }
            _ => withdraw(
                builder,
                Role::Config,
                path,
                Want::Removed,
                &Original::Vacant,
            )?,
        }
    }
    Ok(())
}

/// What stood in the place of a dropped network comes back, unless it would then be stale, sort
/// ahead of our conflist, or share its name with a network that we declare.
fn may_return(builder: &PlanBuilder<'_>, path: &Path, original: &Original) -> Result<bool> {
    if !builder.is_dropped_network(path) {
        return Ok(false);
    }
    let Original::Saved(entry) = original else {
        return Ok(true);
    };
    let target = Generation {
        waits_for: None,
        ..builder.target.clone()
    };
    let step = Step::new(
        Action::Restore,
        Role::Config,
        path.into(),
        None,
        Some(entry.clone()),
    );
    let without_it = builder.analysis_after().snapshot;
    let record = without_it.stored.record.clone();
    let change = NodeChange {
        steps: vec![step],
        record,
        ..NodeChange::default()
    };
    let with_it = Analysis::against(&without_it.after(&change), &target);

    let file = with_it.snapshot.config(path);
    let has_our_name = file.valid().is_some_and(|theirs| {
        target
            .configs()
            .any(|(_, ours)| ours.network.name() == theirs.name())
    });
    let is_in_the_way = with_it
        .classified_configs()
        .iter()
        .any(|(file, class)| file.path == path && *class != ConfigClass::Behind);
    builder.input.snapshot.check_all_read()?;
    Ok(!has_our_name && !is_in_the_way)
}

fn withdraw_plugins(builder: &mut PlanBuilder<'_>, plugins: Vec<PathBuf>) -> Result<()> {
    if plugins.is_empty() {
        return Ok(());
    }
    let needed = needed_afterwards(builder)?;
    let mut left = Vec::new();
    for path in plugins {
        let (name, claim) = (base_name(&path), builder.input.claims().of(&path));
        let found = builder.input.snapshot.entry(&path)?;
        let holds_ours = claim.holds_ours(found.as_ref());
        if holds_ours && needed.contains(&name) {
            leave(builder, &path);
            left.push(name);
        } else if holds_ours && builder.target.rules.skip.matches(&name) {
            leave(builder, &path);
        } else if let Some((backup, original)) = claim.latest() {
            let would_return = holds_ours || found.is_none();
            let (want, original) = if would_return && is_kept_away(builder, &path, backup) {
                (Want::Removed, &Original::Vacant)
            } else {
                (Want::BackIfOurs(backup), original)
            };
            withdraw(builder, Role::Plugin, &path, want, original)?;
        }
    }

    if !left.is_empty() {
        let message = format!(
            "left in place, because a remaining config needs them: {}",
            text::list(left)
        );
        builder.warn(WarningKind::PluginLeft, message);
    }
    Ok(())
}

/// The plugins that the configs will need once the plan's steps are done.
fn needed_afterwards(builder: &mut PlanBuilder<'_>) -> Result<BTreeSet<String>> {
    let snapshot = builder.analysis_after().snapshot;
    let files = snapshot.load_order(&builder.target.conf_dir)?;
    snapshot.check_all_read()?;
    if let Some(file) = files
        .iter()
        .find(|file| file.is_unread() && builder.step_at(&file.path).is_none())
    {
        let (path, fault) = (
            file.path.display(),
            file.why_not_valid().unwrap_or_default(),
        );
        let message = format!("{path} {fault}, and may need the plugins that would be removed");
        builder.refuse_unless_forced(
            Error::new(ErrorKind::Io, message)
                .remedy("run again if that may pass, else move it away")
                .bypass("pass --force"),
        )?;
    }

    let chains: Vec<_> = files
        .iter()
        .map(|file| node::chain_with_all_drop_ins(&snapshot, file))
        .collect();
    let mut needed = BTreeSet::new();
    for chain in chains {
        needed.extend(
            chain?
                .iter()
                .flat_map(|chain| chain.config.required_plugins())
                .map(|need| need.name),
        );
    }
    Ok(needed)
}

/// Returns every path that we took or retired to what stood there before the first install.
pub fn restore(builder: &mut PlanBuilder<'_>) -> Result<()> {
    let claims = builder.input.claims();
    builder.target.leftovers.clear();
    for description in &claims.nameless {
        builder.refuse_unless_forced(damaged(&format!(
            "{}, which describes a saved original,",
            description.display()
        )))?;
    }

    let paths = unplanned(builder, claims.iter().map(|(path, _)| path))?;
    read_entries(builder, paths.iter())?;
    for path in paths {
        let claim = claims.of(&path);
        match claim.first() {
            Some(first) => withdraw(
                builder,
                role_at(claim, &path),
                &path,
                Want::Back(BackupKind::First),
                first,
            )?,
            None => {
                builder.change.released.insert(path, BackupKind::First);
            }
        }
    }
    // Another name for one of those files has nothing of its own to give back.
    for (path, claim) in claims.iter() {
        if claim.first() == Some(&Original::Vacant) {
            builder
                .change
                .released
                .insert(path.clone(), BackupKind::First);
        }
    }
    Ok(())
}

fn leave(builder: &mut PlanBuilder<'_>, path: &Path) {
    let role = role_at(builder.input.claims().of(path), path);
    let path_change = PathChange {
        want: Want::Left,
        role,
        path,
        before: None,
        after: None,
        text: None,
        cause: StepCause::Declared,
    };
    builder.plan_path(path_change, FoundAtPath::Ours);
}

/// Plans for `path` to hold `original`.
pub fn withdraw(
    builder: &mut PlanBuilder<'_>,
    role: Role,
    path: &Path,
    want: Want,
    original: &Original,
) -> Result<()> {
    let snapshot = builder.input.snapshot;
    let (claim, before) = (builder.input.claims().of(path), snapshot.entry(path)?);
    let original = match want {
        Want::BackIfOurs(_) if before.is_some() && !claim.holds_ours(before.as_ref()) => {
            Original::Vacant
        }
        Want::Back(backup) | Want::BackIfOurs(backup) => {
            snapshot.verify_backup(path, backup, original)?
        }
        _ => original.clone(),
    };
    let after = match original {
        Original::Vacant => None,
        Original::Saved(entry) => Some(entry),
        Original::Damaged(file) => {
            let what = format!(
                "{}, the saved original of {},",
                file.display(),
                path.display()
            );
            builder.refuse_unless_forced(damaged(&what))?;
            leave(builder, path);
            return Ok(());
        }
    };

    let is_due = matches!(
        want,
        Want::Back(BackupKind::First) | Want::BackIfOurs(BackupKind::First)
    );
    if is_due && builder.input.claims().has_discarded(path) {
        warn_of_discarded(builder, path);
    }

    let cause = StepCause::Other(match (builder.operation, role) {
        (Operation::Install, Role::Plugin) => "pruned".into(),
        (Operation::Install, Role::Config) => "no longer declared".into(),
        (operation, _) => operation.to_string(),
    });
    let found = FoundAtPath::of(
        claim,
        before.as_ref(),
        Entry::satisfies(before.as_ref(), after.as_ref()),
    );
    builder.plan_path(
        PathChange {
            want,
            role,
            path,
            before,
            after,
            text: None,
            cause,
        },
        found,
    );
    Ok(())
}

pub fn warn_of_discarded(builder: &mut PlanBuilder<'_>, path: &Path) {
    let message = format!(
        "what stood at {} does not come back, since its saved copy was discarded",
        path.display()
    );
    builder.warn(WarningKind::Discarded, message);
}

fn damaged(what: &str) -> Error {
    Error::new(ErrorKind::StateDamaged, format!("{what} is damaged"))
        .remedy("put a good copy there")
        .bypass("pass --force to leave that file as it is")
}

/// Whether this backup is one that `remove` took out, rather than one that our plugin displaced.
fn is_kept_away(builder: &PlanBuilder<'_>, path: &Path, backup: BackupKind) -> bool {
    let current = builder.input.current();
    backup == BackupKind::First && current.is_some_and(|current| current.kept_away.contains(path))
}
