//! Refuses settings that contradict `--remove` or `--skip`.
//!
//! `--remove` wins over a glob in another setting, so that `if-missing = ["*"]` can have
//! exceptions. But a plugin that both settings name is a mistake.

use std::collections::BTreeMap;

use super::source::SourceChoice;
use super::table::Declared;
use crate::sys::{Error, ErrorKind, Globs, Result};

/// The settings that choose among the plugins by name.
pub struct PluginLists<'a> {
    pub only: &'a Globs,
    pub skip: &'a Globs,
    pub if_missing: &'a Globs,
    pub remove: &'a Globs,
}

/// Fails if `--skip` matches a plugin that `--plugin` installs.
pub fn check_skip(declared: &Declared) -> Result<()> {
    let (Some(local), Some(skip)) = (&declared.plugin, &declared.skip) else {
        return Ok(());
    };
    let Some(name) = local.keys().find(|name| skip.matches(name)) else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Settings,
        format!("--plugin installs {name}, but --skip says never to touch it"),
    )
    .remedy("drop one of the two"))
}

/// Runs `check_remove` on the settings that this run declares, with no regard to recorded ones.
pub fn check_declared_remove(declared: &Declared) -> Result<()> {
    let none = Globs::default();
    let lists = PluginLists {
        only: declared.only.as_ref().unwrap_or(&none),
        skip: declared.skip.as_ref().unwrap_or(&none),
        if_missing: declared.if_missing.as_ref().unwrap_or(&none),
        remove: declared.remove.as_ref().unwrap_or(&none),
    };
    let local = declared.plugin.iter().flat_map(BTreeMap::keys);
    check_remove(&lists, local, declared.source.as_ref())
}

/// Fails if `--remove` matches a plugin that another setting names: `--plugin`, `--skip`, `--only`,
/// `--if-missing` or the `only` of a source. `local` holds the names that `--plugin` gives.
pub fn check_remove<'a>(
    lists: &PluginLists<'_>,
    mut local: impl Iterator<Item = &'a String>,
    sources: Option<&BTreeMap<String, SourceChoice>>,
) -> Result<()> {
    let remove = lists.remove;
    if let Some(name) = local.find(|name| remove.matches(name)) {
        return Err(contradiction(name, "--plugin", "installs it"));
    }
    for (setting, globs, effect) in [
        ("--skip", lists.skip, "says never to touch it"),
        ("--only", lists.only, "installs it"),
        ("--if-missing", lists.if_missing, "keeps a copy of it"),
    ] {
        if let Some(name) = remove.first_shared_name(globs) {
            return Err(contradiction(name, setting, effect));
        }
    }
    for (source, choice) in sources.into_iter().flatten() {
        if let Some(name) = remove.first_shared_name(&choice.only) {
            let setting = format!("`only` in [source.{source}]");
            return Err(contradiction(name, &setting, "installs it"));
        }
    }
    Ok(())
}

/// Makes the error for the plugin `name`, which `--remove` and `setting` disagree about. `effect`
/// says what `setting` does with it.
fn contradiction(name: &str, setting: &str, effect: &str) -> Error {
    let message = format!("--remove takes {name} off the node, but {setting} {effect}");
    Error::new(ErrorKind::Settings, message).remedy(format!(
        "to be rid of {name}, take it out of {setting}; to keep it, out of --remove"
    ))
}
