//! The steps for files that were ours and are no longer declared: left, removed, or given back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::draft::Draft;
use crate::error::{Error, Kind, Result};
use crate::model::claim::{BackupKind, Claim, Original};
use crate::model::entry::Entry;
use crate::model::generation::{Owned, Role};
use crate::model::intent::Operation;
use crate::model::names::{base_name, is_config_name, parent};
use crate::model::step::{Action, Cause, Step};
use crate::model::warning::WarningKind;
use crate::snapshot::config_file::Reading;
use crate::text;

type Files = BTreeMap<PathBuf, Owned>;

/// Adds the steps, and narrows the target's leftovers to the files that really stay.
pub fn dropped_files(draft: &mut Draft<'_>) -> Result<()> {
    let may_stay = std::mem::take(&mut draft.target.leftovers);
    let mut going = Files::new();
    for path in unplanned(draft, draft.given.claims.owned().map(|(path, _)| path)) {
        let Some(ours) = draft.given.claims.of(&path).ours().cloned() else {
            continue;
        };
        if may_stay.contains_key(&path) && !is_dropped_network(draft, &path) {
            draft.target.leftovers.insert(path, ours);
        } else {
            going.insert(path, ours);
        }
    }

    let (configs, plugins): (Files, Files) = going
        .into_iter()
        .partition(|(_, ours)| ours.role == Role::Config);
    withdraw_configs(draft, configs)?;
    withdraw_plugins(draft, plugins)
}

/// A further network goes when it is no longer declared, while a conflist stays for others to
/// manage.
pub fn is_dropped_network(draft: &Draft<'_>, path: &Path) -> bool {
    let recorded = draft
        .given
        .current()
        .and_then(|current| current.files.get(path)?.config());
    recorded.is_some_and(|config| !config.is_conflist) && !draft.target.files.contains_key(path)
}

/// Those of `paths` that the plan does not provide for yet. Of two names for one file, the one in
/// the present directories counts.
fn unplanned<'p>(draft: &Draft<'_>, paths: impl Iterator<Item = &'p PathBuf>) -> Vec<PathBuf> {
    let seen = draft.given.seen;
    let planned = draft
        .target
        .due_files()
        .map(|(path, _)| path)
        .chain(draft.steps.iter().map(|step| &step.path));
    let mut taken: BTreeSet<PathBuf> = planned.map(|path| seen.real(path)).collect();
    let is_present = |path: &Path| {
        draft.given.current().is_some_and(|current| {
            parent(path) == current.bin_dir || parent(path) == current.conf_dir
        })
    };

    let mut paths: Vec<PathBuf> = paths.cloned().collect();
    paths.sort_by_key(|path| !is_present(path));
    paths.retain(|path| taken.insert(seen.real(path)));
    paths
}

fn withdraw_configs(draft: &mut Draft<'_>, configs: Files) -> Result<()> {
    let given = draft.given;
    let has_conflist = given
        .current()
        .is_some_and(|current| current.conflist().is_some());
    let mut leaving = BTreeSet::new();
    for (path, ours) in configs {
        // After --no-conflist the file is someone else's to manage, whoever wrote it.
        let is_guarded = matches!(given.claims.of(&path), Claim::Guarded(..));
        if is_guarded || (has_conflist && ours.is(given.seen.entry(&path)?.as_ref())) {
            leaving.insert(path);
        } else {
            draft.target.leftovers.insert(path, ours);
        }
    }

    let returning = returning_configs(draft, &leaving)?;
    for path in leaving.union(&returning) {
        let is_network = is_dropped_network(draft, path);
        match given.claims.of(path).latest() {
            Some((backup, original)) if returning.contains(path) || is_network => {
                draft.target.leftovers.remove(path);
                give_back(draft, Role::Config, path, original, Some(backup))?;
            }
            _ => give_back(draft, Role::Config, path, &Original::Vacant, None)?,
        }
    }
    Ok(())
}

/// A rollback of our first publication brings back the configs that made way for it. And one to
/// plugins alone must not leave the node with no config, whenever those were retired.
fn returning_configs(draft: &Draft<'_>, leaving: &BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>> {
    let (given, target) = (draft.given, &draft.target);
    let Some(current) = given.current() else {
        return Ok(BTreeSet::new());
    };
    let keeps_publishing = target.has_configs() && target.conf_dir == current.conf_dir;
    if draft.operation != Operation::Rollback || keeps_publishing {
        return Ok(BTreeSet::new());
    }

    // A conflist that the target gave up with --no-conflist is its config still.
    let mut keeps_a_config = target.has_configs();
    for (path, ours) in &target.leftovers {
        let is_config = ours.role == Role::Config && parent(path) == current.conf_dir;
        keeps_a_config |= is_config && given.seen.entry(path)?.is_some();
    }

    let wants_all = !leaving.is_empty() && !target.is_empty() && !keeps_a_config;
    let mut returning = BTreeSet::new();
    for (path, claim) in given.claims.iter() {
        let is_config = parent(path) == current.conf_dir && is_config_name(&base_name(path));
        if !is_config || !(wants_all || current.displaced.contains(path)) {
            continue;
        }
        if matches!(claim, Claim::Guarded(..))
            || leaving.contains(path)
            || given.seen.entry(path)?.is_none()
        {
            returning.insert(path.clone());
        }
    }
    Ok(returning)
}

fn withdraw_plugins(draft: &mut Draft<'_>, plugins: Files) -> Result<()> {
    if plugins.is_empty() {
        return Ok(());
    }
    let needed = needed_afterwards(draft)?;
    let mut left = Vec::new();
    for (path, ours) in plugins {
        let (name, found) = (base_name(&path), draft.given.seen.entry(&path)?);
        let holds_ours = ours.is(found.as_ref());
        if holds_ours && needed.contains(&name) {
            draft.target.leftovers.insert(path, ours);
            left.push(name);
        } else if holds_ours && draft.target.rules.skip.matches(&name) {
            draft.target.leftovers.insert(path, ours);
        } else if (holds_ours || found.is_none())
            && let Some((backup, original)) = draft.given.claims.of(&path).latest()
        {
            give_back(draft, Role::Plugin, &path, original, Some(backup))?;
        }
    }

    if !left.is_empty() {
        let message = format!(
            "left in place, because a remaining config needs them: {}",
            text::list(left)
        );
        draft.warn(WarningKind::PluginLeft, message);
    }
    Ok(())
}

/// The plugins that the configs will need once the plan's steps are done.
fn needed_afterwards(draft: &mut Draft<'_>) -> Result<BTreeSet<String>> {
    let seen = draft.given.seen;
    let unknown = seen.load_order(&draft.target.conf_dir).find(|file| {
        matches!(
            file.reading,
            Reading::Unreadable(_) | Reading::BeingWritten | Reading::Skipped
        ) && draft.step_at(&file.path).is_none()
    });
    if let Some(file) = unknown {
        let (path, fault) = (file.path.display(), file.fault().unwrap_or_default());
        let doubt = Error::new(
            Kind::Io,
            format!("{path} {fault}, and may need the plugins that would be removed"),
        );
        draft.object(
            doubt
                .remedy("run again if that may pass, else move it away")
                .bypass("pass --force"),
        )?;
    }

    let mut needed = BTreeSet::new();
    for network in draft.networks_afterwards() {
        needed.extend(network.needs().into_iter().map(|need| need.name));
        needed.extend(
            seen.appended
                .get(network.name())
                .cloned()
                .transpose()?
                .unwrap_or_default(),
        );
    }
    Ok(needed)
}

/// Returns every path that we took or retired to what stood there before the first install.
pub fn restore(draft: &mut Draft<'_>) -> Result<()> {
    let claims = draft.given.claims;
    draft.target.leftovers.clear();
    for description in &claims.nameless {
        draft.object(damaged(&format!(
            "{}, which describes a saved original,",
            description.display()
        )))?;
    }

    for path in unplanned(draft, claims.iter().map(|(path, _)| path)) {
        let claim = claims.of(&path);
        let by_name = if is_config_name(&base_name(&path)) {
            Role::Config
        } else {
            Role::Plugin
        };
        match claim.first() {
            Some(first) => give_back(
                draft,
                claim.ours().map_or(by_name, |ours| ours.role),
                &path,
                first,
                Some(BackupKind::First),
            )?,
            None => drop(draft.released.insert(path, BackupKind::First)),
        }
    }
    // Another name for one of those files has nothing of its own to give back.
    for (path, claim) in claims.iter() {
        if claim.first() == Some(&Original::Vacant) {
            draft.released.insert(path.clone(), BackupKind::First);
        }
    }
    Ok(())
}

/// Plans for `path` to hold `original`, which is then released from `backup`.
fn give_back(
    draft: &mut Draft<'_>,
    role: Role,
    path: &Path,
    original: &Original,
    backup: Option<BackupKind>,
) -> Result<()> {
    let (claim, found) = (draft.given.claims.of(path), draft.given.seen.entry(path)?);
    let wanted = match original {
        Original::Vacant => None,
        Original::Saved(entry) => Some(entry.clone()),
        Original::Damaged(file) => {
            draft.object(damaged(&format!(
                "{}, the saved original of {},",
                file.display(),
                path.display()
            )))?;
            draft
                .target
                .leftovers
                .extend(claim.ours().map(|ours| (path.into(), ours.clone())));
            return Ok(());
        }
    };
    draft
        .released
        .extend(backup.map(|backup| (path.into(), backup)));
    if Entry::satisfies(found.as_ref(), wanted.as_ref()) {
        return Ok(());
    }

    let action = if wanted.is_some() {
        Action::Restore
    } else {
        Action::Remove
    };
    let cause = match (draft.operation, role) {
        (Operation::Install, Role::Plugin) => "pruned".into(),
        (Operation::Install, Role::Config) => "no longer declared".into(),
        (operation, _) => operation.to_string(),
    };
    let is_foreign = found.is_some() && !claim.holds_ours(found.as_ref());
    draft.add(
        Step::new(action, role, path.into(), found, wanted),
        is_foreign.then_some(BackupKind::Later),
        Cause::Other(cause),
    );
    Ok(())
}

fn damaged(what: &str) -> Error {
    Error::new(Kind::StateDamaged, format!("{what} is damaged"))
        .remedy("put a good copy there")
        .bypass("pass --force to leave that file as it is")
}
