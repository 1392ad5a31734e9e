//! The steps that put our files in place, and retire stale configs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::draft::Draft;
use super::withdraw::is_dropped_network;
use crate::analysis::survey::{Compared, FileState};
use crate::cni::chain::{self, Chained};
use crate::cni::config::type_of;
use crate::error::Result;
use crate::model::claim::{BackupKind, Claim, Original};
use crate::model::digest::Digest;
use crate::model::entry::Entry;
use crate::model::generation::{Config, File, Role};
use crate::model::names::base_name;
use crate::model::step::{Action, Cause, Step};
use crate::model::warning::WarningKind;
use crate::state::originals::Taking;

/// Gives back the copies of another installer that a returning generation ran with.
pub fn yield_again(draft: &mut Draft<'_>) -> Result<()> {
    for path in std::mem::take(&mut draft.target.yielded) {
        let (claim, found) = (draft.given.claims.of(&path), draft.given.seen.entry(&path)?);
        let Some((backup, Original::Saved(theirs))) = claim.latest() else {
            continue;
        };
        if !claim.holds_ours(found.as_ref()) {
            continue;
        }

        if let Some(file) = draft.survey.files.get_mut(&path) {
            file.state = FileState::Kept;
        }
        draft.released.insert(path.clone(), backup);
        if !Entry::satisfies(found.as_ref(), Some(theirs)) {
            draft.add(
                Step::new(
                    Action::Restore,
                    Role::Plugin,
                    path,
                    found,
                    Some(theirs.clone()),
                ),
                None,
                Cause::Other("rollback".into()),
            );
        }
    }
    Ok(())
}

/// A file that could not be looked at gets no step.
pub fn plugins(draft: &mut Draft<'_>) {
    let plugins: Vec<(PathBuf, File)> = draft
        .target
        .plugins()
        .map(|(path, file)| (path.clone(), file.clone()))
        .collect();
    for (path, file) in plugins {
        let Compared {
            found: Ok(found),
            state,
        } = draft.survey.files[&path].clone()
        else {
            continue;
        };
        if state.is_drift() {
            place(draft, &path, found, state, file.sha256, None);
        } else if state == FileState::Ok {
            adopt(draft, &path, found);
        }
    }
}

/// With `sets_mode`, the declared mode is set even where another one is no drift.
pub fn configs(draft: &mut Draft<'_>, sets_mode: bool) {
    if !draft.target.publishes() {
        return;
    }
    let configs: Vec<(PathBuf, Config)> = draft
        .target
        .configs()
        .map(|(path, config)| (path.clone(), config.clone()))
        .collect();
    for (path, config) in configs {
        let Compared {
            found: Ok(found),
            mut state,
        } = draft.survey.files[&path].clone()
        else {
            continue;
        };
        let chained = entries_for(draft, &path, &config);
        let merged = chain::merge(&config.network, &chained);

        let mode = draft.target.files[&path].mode;
        let recorded_mode = draft
            .given
            .current()
            .filter(|current| current.publishes())
            .and_then(|it| it.files.get(&path));
        let is_new_mode = sets_mode || recorded_mode.is_none_or(|old| old.mode != mode);
        // An entry that we declared and now drop looks like a chained one, but is not among them.
        let has_extra = draft
            .given
            .seen
            .config(&path)
            .is_some_and(|live| live.plugins.len() != merged.plugins.len());
        if state == FileState::Ok && has_extra {
            state = FileState::Modified;
        }
        if state == FileState::Ok
            && is_new_mode
            && found.as_ref().is_some_and(|found| found.mode != mode)
        {
            state = FileState::WrongMode;
        }

        if config.is_conflist {
            draft.chained = Some(
                chain::split(
                    &merged,
                    Some(&config.network),
                    &draft.target.rules.keep_chained,
                )
                .1,
            );
        }
        if state.is_drift() {
            let text = if chained.is_empty() {
                config.text.clone()
            } else {
                merged.render().into()
            };
            warn_of_missing_plugins(draft, &chained);
            place(
                draft,
                &path,
                found,
                state,
                Digest::of(text.as_bytes()),
                Some(text),
            );
        } else {
            adopt(draft, &path, found);
        }
        draft.published.insert(path, Arc::new(merged));
    }
}

/// The entries that a config carries afterwards: those of the live file, else those last seen.
fn entries_for(draft: &Draft<'_>, path: &Path, config: &Config) -> Vec<Chained> {
    let given = draft.given;
    let published = given.current().filter(|current| current.publishes());
    let recorded = match published {
        Some(current) if config.is_conflist => current
            .conflist()
            .map(|(path, config)| (path.as_path(), config)),
        _ => published.and_then(|current| Some((path, current.files.get(path)?.config()?))),
    };
    let (live_path, declared) = recorded.unwrap_or((path, config));
    let also = &draft.target.rules.keep_chained;
    let live = given
        .seen
        .config(live_path)
        .and_then(|live| chain::entries_on(live, &declared.network, also));

    // After a restore only a rollback brings the entries back. An install starts afresh.
    let starts_afresh =
        given.current().is_some_and(|current| current.is_restored) && draft.target.number == 0;
    let mut chained = match live {
        Some(chained) => chained,
        None if starts_afresh || !config.is_conflist => Vec::new(),
        None => given
            .seen
            .chained
            .iter()
            .filter(|chained| has_plugin(draft, chained))
            .cloned()
            .collect(),
    };
    chained.retain(|chained| {
        config
            .network
            .types()
            .all(|name| name != type_of(&chained.entry))
    });
    chained
}

/// In doubt it has, so that no entry is forgotten for an error.
fn has_plugin(draft: &Draft<'_>, chained: &Chained) -> bool {
    !matches!(draft.future(type_of(&chained.entry)), Ok(None))
}

fn warn_of_missing_plugins(draft: &mut Draft<'_>, chained: &[Chained]) {
    for chained in chained {
        if !has_plugin(draft, chained) {
            let (name, bin_dir) = (type_of(&chained.entry), draft.target.bin_dir.display());
            let message =
                format!("{name} is chained into our conflist, but its plugin is not in {bin_dir}");
            draft.warn(WarningKind::ChainedPluginMissing, message);
        }
    }
}

/// Notes the entries of a conflist that is about to go, for a rollback to bring back.
pub fn remember_entries(draft: &mut Draft<'_>) {
    let Some(current) = draft.given.current() else {
        return;
    };
    let Some((path, conflist)) = current.published_conflist() else {
        return;
    };
    if draft.chained.is_none()
        && let Some(live) = draft.given.seen.config(path)
    {
        draft.chained = chain::entries_on(live, &conflist.network, &current.rules.keep_chained);
    }
}

fn place(
    draft: &mut Draft<'_>,
    path: &Path,
    found: Option<Entry>,
    state: FileState,
    sha256: Digest,
    text: Option<Arc<str>>,
) {
    let file = &draft.target.files[path];
    let is_repair = draft
        .given
        .claims
        .of(path)
        .ours()
        .is_some_and(|ours| ours.sha256 == file.sha256);
    let recorded = draft
        .given
        .current()
        .and_then(|current| current.files.get(path));
    let cause = if is_repair && recorded.is_none_or(|recorded| recorded.mode == file.mode) {
        Cause::Other(state.to_string())
    } else {
        Cause::Declared
    };
    let action = if found.is_none() {
        Action::Create
    } else {
        Action::Replace
    };
    let backup = backup_for(draft, path, found.as_ref());

    let wanted = Entry::file(sha256, file.mode, draft.target.uid);
    let step = Step {
        text_after: text,
        ..Step::new(action, file.role(), path.into(), found, Some(wanted))
    };
    draft.add(step, backup, cause);
}

fn backup_for(draft: &Draft<'_>, path: &Path, found: Option<&Entry>) -> Option<BackupKind> {
    let claim = draft.given.claims.of(path);
    // With no record, what stands at a path that we took is most likely ours. And a shared plugin
    // that we replace cannot run, so nobody wants it back.
    let is_drift = match claim {
        Claim::Vacated(_) => draft.given.record.is_none(),
        Claim::Unguarded(..) => draft.target.shares(path) && !is_declared(draft, path, found),
        _ => false,
    };
    match claim.backup_for(found) {
        Some(BackupKind::Retaken) if is_drift => found.and(Some(BackupKind::Later)),
        backup => backup,
    }
}

fn is_declared(draft: &Draft<'_>, path: &Path, found: Option<&Entry>) -> bool {
    found.and_then(Entry::digest) == Some(draft.target.files[path].sha256)
}

/// A file that is right already is taken too, so that uninstalling leaves it there.
fn adopt(draft: &mut Draft<'_>, path: &Path, found: Option<Entry>) {
    let stays_theirs = draft.target.shares(path) && *draft.given.claims.of(path) == Claim::Foreign;
    if let Some(backup @ (BackupKind::First | BackupKind::Retaken)) =
        backup_for(draft, path, found.as_ref())
        && !stays_theirs
    {
        draft.adopted.push(Taking {
            path: path.into(),
            found,
            backup,
            reason: "was already as declared, and was taken over".into(),
        });
    }
}

pub fn retirements(draft: &mut Draft<'_>) {
    let stale: Vec<(PathBuf, &str)> = draft
        .survey
        .stale()
        .map(|(path, reason)| (path.clone(), reason))
        .collect();
    for (path, reason) in stale {
        if is_dropped_network(draft, &path) && original_may_return(draft, &path) {
            continue;
        }
        // A file is judged stale only once it has been read, so its entry is known.
        let Ok(Some(found)) = draft.given.seen.entry(&path) else {
            continue;
        };
        let backup = backup_for_retired(draft, &path, &found);
        draft.add(
            Step::new(Action::Retire, Role::Config, path, Some(found), None),
            backup,
            Cause::Other(reason.into()),
        );
    }
}

/// Whether what stood at `path` before us can wait behind our conflist without being stale in its
/// turn.
fn original_may_return(draft: &Draft<'_>, path: &Path) -> bool {
    let Some((ours, conflist)) = draft.target.conflist() else {
        return true;
    };
    let mut saved = draft
        .given
        .seen
        .saved_configs
        .iter()
        .filter(|saved| saved.path == path);
    !draft.target.rules.exclusive
        && path > ours
        && !saved.any(|saved| saved.network.name() == conflist.network.name())
}

/// `--restore` brings back only what was there before our first publication.
fn backup_for_retired(draft: &Draft<'_>, path: &Path, found: &Entry) -> Option<BackupKind> {
    let claim = draft.given.claims.of(path);
    let is_first_publication = draft.is_first_publication()
        && (draft.given.record.is_some() || draft.given.claims.is_empty());
    let was_there = match draft.given.claims.listings.get(&draft.target.conf_dir) {
        Some(names) => names.contains(&base_name(path)),
        None => draft.is_first_publication(),
    };
    match claim {
        _ if claim.holds_ours(Some(found)) => None,
        Claim::Guarded(..) => Some(BackupKind::Later),
        _ if was_there && claim.first().is_none() => Some(BackupKind::First),
        _ if is_first_publication => Some(BackupKind::Retaken),
        _ => Some(BackupKind::Later),
    }
}
