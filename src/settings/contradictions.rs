//! Refuses settings that contradict `--remove` or `--skip`.
//!
//! `--remove` wins over a glob in another setting, so that `if-missing = ["*"]` can have
//! exceptions. But a plugin that both settings name is a mistake. The error says which of the two
//! the node remembers from an earlier run.

use std::collections::BTreeMap;

use super::memory::Provenance;
use super::table::Declared;
use crate::sys::{Error, ErrorKind, Result};

/// Fails if `--skip` matches a plugin that `--plugin` installs.
pub fn check_skip(declared: &Declared, provenance: &Provenance) -> Result<()> {
    let (Some(local), Some(skip)) = (&declared.plugin, &declared.skip) else {
        return Ok(());
    };
    let Some(name) = local.keys().find(|name| skip.matches(name)) else {
        return Ok(());
    };
    let message = format!("--plugin installs {name}, but --skip says never to touch it");
    let error = Error::new(ErrorKind::Settings, message).remedy("drop one of the two");
    Err(provenance
        .about_plugin(name)
        .explain(error, &["plugin", "skip"]))
}

/// Fails if `--remove` matches a plugin that another setting names: `--plugin`, `--skip`, `--only`,
/// `--if-missing` or the `only` of a source.
pub fn check_declared_remove(declared: &Declared, provenance: &Provenance) -> Result<()> {
    let Some(remove) = &declared.remove else {
        return Ok(());
    };
    let mut local = declared.plugin.iter().flat_map(BTreeMap::keys);
    if let Some(name) = local.find(|name| remove.matches(name)) {
        let error = contradiction(name, "--plugin", "installs it");
        return Err(provenance
            .about_plugin(name)
            .explain(error, &["plugin", "remove"]));
    }
    for (setting, globs, effect) in [
        ("skip", &declared.skip, "says never to touch it"),
        ("only", &declared.only, "installs it"),
        ("if-missing", &declared.if_missing, "keeps a copy of it"),
    ] {
        if let Some(name) = globs
            .as_ref()
            .and_then(|globs| remove.first_shared_name(globs))
        {
            let error = contradiction(name, &format!("--{setting}"), effect);
            return Err(provenance
                .about_plugin(name)
                .explain(error, &[setting, "remove"]));
        }
    }
    for (source, choice) in declared.source.iter().flatten() {
        if let Some(name) = remove.first_shared_name(&choice.only) {
            let setting = format!("`only` in [source.{source}]");
            let error = contradiction(name, &setting, "installs it");
            return Err(provenance.about_plugin(name).explain(error, &["remove"]));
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
