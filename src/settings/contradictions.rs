//! Refuses settings that contradict `--remove` or `--skip`.
//!
//! `--remove` wins over a glob in another setting, so that `if-missing = ["*"]` can have
//! exceptions. But a plugin that both settings name is a mistake.

use std::collections::BTreeMap;

use super::table::Declared;
use crate::sys::{Error, ErrorKind, Result};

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

/// Fails if `--remove` matches a plugin that another setting names: `--plugin`, `--skip`, `--only`,
/// `--if-missing` or the `only` of a source.
pub fn check_declared_remove(declared: &Declared) -> Result<()> {
    let Some(remove) = &declared.remove else {
        return Ok(());
    };
    let mut local = declared.plugin.iter().flat_map(BTreeMap::keys);
    if let Some(name) = local.find(|name| remove.matches(name)) {
        return Err(contradiction(name, "--plugin", "installs it"));
    }
    for (setting, globs, effect) in [
        ("--skip", &declared.skip, "says never to touch it"),
        ("--only", &declared.only, "installs it"),
        ("--if-missing", &declared.if_missing, "keeps a copy of it"),
    ] {
        if let Some(name) = globs
            .as_ref()
            .and_then(|globs| remove.first_shared_name(globs))
        {
            return Err(contradiction(name, setting, effect));
        }
    }
    for (source, choice) in declared.source.iter().flatten() {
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
