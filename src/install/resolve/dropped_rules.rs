//! Notices the recorded rules that a run drops merely by leaving them out.

use std::collections::BTreeSet;

use crate::settings::Settings;
use crate::state::{Generation, PendingTemplates};
use crate::sys::{Globs, Warning, WarningKind, base_name, text};

pub fn warning(settings: &Settings, old: &Generation, new: &Generation) -> Option<Warning> {
    let (selection, choice) = (&settings.selection, &settings.config);
    let mut dropped = Vec::new();
    let mut compare = |name: &str, declared: &Option<Globs>, old: &Globs, new: &Globs| {
        if declared.is_none()
            && old
                .patterns()
                .iter()
                .any(|pattern| !new.patterns().contains(pattern))
        {
            dropped.push(format!("--{name} {}", old.patterns().join(",")));
        }
    };
    compare("only", &selection.only, &old.rules.only, &new.rules.only);
    compare("skip", &selection.skip, &old.rules.skip, &new.rules.skip);
    compare(
        "if-missing",
        &selection.if_missing,
        &old.rules.if_missing,
        &new.rules.if_missing,
    );
    compare(
        "remove",
        &selection.remove,
        &old.rules.remove,
        &new.rules.remove,
    );
    if new.conflist().is_some() {
        compare(
            "keep-config",
            &choice.keep_config,
            &old.rules.keep_config,
            &new.rules.keep_config,
        );
        compare(
            "keep-chained",
            &choice.keep_chained,
            &old.rules.keep_chained,
            &new.rules.keep_chained,
        );
    }

    for (path, file) in old.plugins() {
        let name = base_name(path);
        if let Some(local_file) = file.plugin().and_then(|plugin| plugin.local_file.as_ref())
            && selection.local.is_none()
            && new
                .plugin_named(&name)
                .is_none_or(|kept| kept.content != file.content)
        {
            dropped.push(format!("--plugin {name}={}", local_file.display()));
        }
    }

    if let (Some((old_path, _)), Some((new_path, _))) = (old.conflist(), new.conflist()) {
        if choice.exclusive.is_none() && old.rules.exclusive && !new.rules.exclusive {
            dropped.push("--exclusive".into());
        }
        // A conflist that has waited brings its name and mode from the run that named it.
        let is_named = choice.source.is_some();
        if is_named && choice.name.is_none() && old_path.file_name() != new_path.file_name() {
            dropped.push(format!("--conflist-name {}", base_name(old_path)));
        }
        let old_mode = old.files[old_path].mode;
        if is_named && choice.mode.is_none() && old_mode != new.files[new_path].mode {
            dropped.push(format!("--conflist-mode {old_mode:04o}"));
        }
    }

    let has_placeholders = new.configs().any(|(_, config)| config.text.contains("${"));
    if has_placeholders && new.rules.var.is_none() && new.rules.vars_file.is_none() {
        dropped.extend(
            old.rules
                .var
                .iter()
                .flatten()
                .map(|(name, _)| format!("--var {name}")),
        );
        dropped.extend(
            old.rules
                .vars_file
                .iter()
                .map(|file| format!("--vars-file {}", file.display())),
        );
    }

    let message = format!(
        "this run leaves out what the node was installed with, so that no longer applies: {}; \
         give it again, or pass --reuse-settings",
        text::list(&dropped)
    );
    (!dropped.is_empty()).then(|| Warning::new(WarningKind::SettingsDropped, message))
}

/// Naming one more plugin to be rid of would otherwise bring the earlier ones back unnoticed. An
/// empty list says that this is meant.
pub fn removals(old: &Generation, new: &Generation) -> Option<Warning> {
    let (before, after) = (&old.rules.remove, &new.rules.remove);
    let is_covered =
        |pattern: &String| after.patterns().contains(pattern) || after.matches(pattern);
    let dropped: Vec<&String> = before
        .patterns()
        .iter()
        .filter(|pattern| !is_covered(pattern))
        .collect();
    if after.is_empty() || dropped.is_empty() {
        return None;
    }

    let message = format!(
        "--remove replaces the recorded list, so it no longer keeps {} away; name all that must stay away",
        text::list(dropped)
    );
    Some(Warning::new(WarningKind::SettingsDropped, message))
}

/// A name or mode alone does not bring a conflist to a node that has none.
pub fn without_effect(settings: &Settings, new: &Generation) -> Option<Warning> {
    let choice = &settings.config;
    let awaits_conflist = new
        .pending_templates
        .as_ref()
        .is_some_and(PendingTemplates::may_have_conflist);
    let is_ignored = (choice.name.is_some() || choice.mode.is_some())
        && choice.disabled.is_none()
        && new.conflist().is_none()
        && !awaits_conflist;
    let message = "the conflist's name and mode have no effect, since this node was installed without one; \
                   add --conflist FILE, or --no-conflist=false for flannel's";
    is_ignored.then(|| Warning::new(WarningKind::SettingsDropped, message))
}

/// The record holds filled-in text, so values reach only the configs that the run names.
pub fn unused_values(settings: &Settings, unused: &BTreeSet<String>) -> Option<Warning> {
    let message = if settings.config_files().next().is_none()
        && (settings.vars_file.is_some() || !unused.is_empty())
    {
        "--var and --vars-file fill nothing in, since this run names no config; add --conflist or --network".into()
    } else if !unused.is_empty() {
        format!(
            "no config of this run uses --var {}; a comma before NAME= starts another variable",
            text::list(unused)
        )
    } else {
        return None;
    };
    Some(Warning::new(WarningKind::SettingsDropped, message))
}
