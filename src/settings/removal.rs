//! Finds settings that contradict `remove`. It wins over a glob in another setting, so that
//! `if-missing = ["*"]` can have exceptions. But a plugin that both name is a mistake.

use std::collections::BTreeMap;

use super::source::SourceChoice;
use super::table::Declared;
use crate::error::{Error, Kind, Result};
use crate::model::generation::Rules;

pub fn check_declared(declared: &Declared) -> Result<()> {
    let rules = Rules {
        only: declared.only.clone().unwrap_or_default(),
        skip: declared.skip.clone().unwrap_or_default(),
        if_missing: declared.if_missing.clone().unwrap_or_default(),
        remove: declared.remove.clone().unwrap_or_default(),
        ..Rules::default()
    };
    let local = declared.plugin.iter().flat_map(BTreeMap::keys);
    check(&rules, local, declared.source.as_ref())
}

/// `local` are the names that `--plugin` gives.
pub fn check<'a>(
    rules: &Rules,
    mut local: impl Iterator<Item = &'a String>,
    sources: Option<&BTreeMap<String, SourceChoice>>,
) -> Result<()> {
    let remove = &rules.remove;
    if let Some(name) = local.find(|name| remove.matches(name)) {
        return Err(contradiction(name, "--plugin", "installs it"));
    }
    for (setting, globs, effect) in [
        ("--skip", &rules.skip, "says never to touch it"),
        ("--only", &rules.only, "installs it"),
        ("--if-missing", &rules.if_missing, "keeps a copy of it"),
    ] {
        if let Some(name) = remove.named_in(globs) {
            return Err(contradiction(name, setting, effect));
        }
    }
    for (source, choice) in sources.into_iter().flatten() {
        if let Some(name) = remove.named_in(&choice.only) {
            let setting = format!("`only` in [source.{source}]");
            return Err(contradiction(name, &setting, "installs it"));
        }
    }
    Ok(())
}

fn contradiction(name: &str, setting: &str, effect: &str) -> Error {
    let message = format!("--remove takes {name} off the node, but {setting} {effect}");
    Error::new(Kind::Settings, message).remedy(format!(
        "to be rid of {name}, take it out of {setting}; to keep it, out of --remove"
    ))
}
