//! Checks that each config can run with the plugins that will be in place, and picks the order of
//! the switch that keeps the live config running too.

use std::path::Path;

use super::draft::Draft;
use crate::analysis::survey::FileState;
use crate::cni::FLANNEL;
use crate::cni::config::Need;
use crate::cni::multus::Multus;
use crate::error::{Error, Kind, Result};
use crate::model::arch::Arch;
use crate::model::generation::{Config, Generation, Role};
use crate::model::step::Action;
use crate::model::warning::WarningKind;
use crate::observe::binary::Defect;
use crate::observe::probe::Answer;
use crate::snapshot::config_file::{ConfigFile, Reading};
use crate::text;

/// Which plugins are asked for their CNI versions.
#[derive(Clone, Copy, PartialEq)]
pub enum Ask {
    All,
    /// In a repair: our own builds were asked when the config was first published, and no mesh may
    /// hold it up.
    OnlyForeign,
}

/// Fails if the config that is published at `path` cannot run.
pub fn check_config(draft: &mut Draft<'_>, path: &Path, config: &Config, ask: Ask) -> Result<()> {
    let own = config.network.needs();
    check_present(draft, &own)?;

    let Some(whole) = draft.published.get(path).cloned() else {
        return Ok(());
    };
    let mut unprobed = Vec::new();
    for need in whole.needs() {
        let Some(program) = draft.future(&need.name)? else {
            continue;
        };
        let is_our_build = draft.coming(&need.name).is_some()
            || draft
                .survey
                .files
                .get(&program.path)
                .is_some_and(|file| file.state == FileState::Ok);
        // A mesh's plugin may need what only the host has, and is not ours to judge.
        let is_own = own.iter().any(|own| own.name == need.name);
        if ask == Ask::OnlyForeign && (is_our_build || !is_own) {
            continue;
        }
        let Some(answer) = draft.ask(program) else {
            continue;
        };

        if let Some(error) = unsupported(&need, answer, &config.origin) {
            return Err(error);
        }
        match answer {
            Answer::Supports(_) => {}
            Answer::Defective(defect) if is_own => return Err(defective(&need.name, defect)),
            Answer::Failed(reason) if is_own => {
                let message = format!("the plugin {} {reason}", need.name);
                return Err(Error::new(Kind::InvalidPlugin, message)
                    .remedy("replace it with a working build"));
            }
            _ => unprobed.push(need.name),
        }
    }

    if !unprobed.is_empty() {
        let names = text::list(unprobed);
        let message = format!(
            "not probed, because they or their interpreter cannot start here, so their CNI versions are unchecked: {names}"
        );
        draft.warn(WarningKind::NotProbed, message);
    }
    Ok(())
}

pub fn check_present(draft: &Draft<'_>, needs: &[Need]) -> Result<()> {
    let mut missing = Vec::new();
    for need in needs {
        let is_coming = draft
            .step_at(&draft.target.bin_dir.join(&need.name))
            .is_some_and(|step| step.after.is_some());
        if !is_coming && draft.future(&need.name)?.is_none() {
            missing.push(need);
        }
    }
    match missing.first() {
        Some(first) => Err(missing_plugins(&draft.target, first, &missing)),
        None => Ok(()),
    }
}

/// Objects if the new plugins cannot run the config that stays in use. Returns whether our config
/// must be published before they are replaced.
pub fn check_live_config(draft: &mut Draft<'_>) -> Result<bool> {
    let Some((live, objection)) = live_objection(draft)? else {
        return Ok(false);
    };
    if draft.target.is_empty() {
        return Ok(true);
    }

    let replaces_live = draft.steps.iter().any(|step| {
        step.role == Role::Config
            && (step.path == live.path || (step.after.is_some() && step.path < live.path))
    });
    if !replaces_live {
        draft.object(objection)?;
        return Ok(false);
    }

    // Going first helps only if the old plugins can run the new configs.
    let needs: Vec<Need> = draft
        .published
        .values()
        .flat_map(|config| config.needs())
        .collect();
    let mut can_go_first = true;
    for need in needs {
        if draft.coming(&need.name).is_some()
            && let Some(old) = draft.installed(&need.name)?
            && let Some(answer) = draft.ask(old)
        {
            can_go_first &= matches!(answer, Answer::Supports(_) | Answer::NoInterpreter);
            can_go_first &= answer.lacks(&need.versions).is_none();
        }
    }
    Ok(can_go_first)
}

/// The config in use, if it runs now and would not with the new plugins.
fn live_objection<'a>(draft: &mut Draft<'a>) -> Result<Option<(&'a ConfigFile, Error)>> {
    let Some(live) = live_config(draft)? else {
        return Ok(None);
    };
    for need in live
        .valid()
        .map(|config| config.needs())
        .unwrap_or_default()
    {
        let (Some(new), Some(old)) = (draft.coming(&need.name), draft.installed(&need.name)?)
        else {
            continue;
        };
        let Some(answer) = draft.ask(new) else {
            continue;
        };
        let Some(objection) = unsupported(&need, answer, &live.path.display().to_string()) else {
            continue;
        };
        if draft
            .ask(old)
            .is_some_and(|old| old.lacks(&need.versions).is_none())
        {
            return Ok(Some((live, objection)));
        }
    }
    Ok(None)
}

/// The first valid config that is not Multus's. If that cannot be told, replacing plugins is a
/// risk.
fn live_config<'a>(draft: &mut Draft<'a>) -> Result<Option<&'a ConfigFile>> {
    let replaces_plugins = draft.steps.iter().any(|step| {
        step.role == Role::Plugin && step.before.is_some() && step.action != Action::Create
    });
    let seen = draft.given.seen;
    let mut doubt = seen.unlisted.clone();
    let mut live = None;
    for file in seen
        .configs
        .values()
        .filter(|file| file.path.parent() == Some(&draft.target.conf_dir))
    {
        match &file.reading {
            Reading::Unreadable(error) if error.is_of_machine() => {
                doubt = doubt.or(Some(error.clone()))
            }
            Reading::Valid(config) if Multus::of(config).is_none() => {
                live = Some(file);
                break;
            }
            _ => {}
        }
    }

    if let Some(error) = doubt
        && replaces_plugins
    {
        draft.object(
            error.detail("so nobody knows whether the config in use can run with the new plugins"),
        )?;
    }
    Ok(live)
}

fn missing_plugins(target: &Generation, first: &Need, missing: &[&Need]) -> Error {
    let names = text::list(
        missing
            .iter()
            .map(|need| format!("{} ({})", need.name, need.reason)),
    );
    let is_left_out = target
        .sources
        .values()
        .any(|source| source.members.contains_key(&first.name))
        || target.rules.skip.matches(&first.name)
        || (first.name == FLANNEL && !target.rules.selects(FLANNEL));
    let remedy = if is_left_out {
        "check --only and --skip, or have its own installer put it there first".into()
    } else {
        format!(
            "correct the config, or supply it with --plugin {}=PATH",
            first.name
        )
    };
    let message = format!(
        "the config needs plugins that are missing from {}: {names}",
        target.bin_dir.display()
    );
    Error::new(Kind::MissingPlugin, message).remedy(remedy)
}

fn unsupported(need: &Need, answer: &Answer, origin: &str) -> Option<Error> {
    let version = answer.lacks(&need.versions)?;
    let Answer::Supports(supported) = answer else {
        return None;
    };
    let highest = supported.last().map_or("", String::as_str);
    let message = format!(
        "{} does not support CNI {version}, which {origin} asks for",
        need.name
    );
    Some(
        Error::new(Kind::UnsupportedCniVersion, message)
            .detail(format!("it supports {}", text::list(supported)))
            .remedy(format!(
                "set \"cniVersion\" to \"{highest}\", or install a release that supports {version}"
            )),
    )
}

pub fn defective(name: &str, defect: &Defect) -> Error {
    let (kind, remedy) = match defect {
        Defect::Foreign(_) => (
            Kind::WrongArchitecture,
            format!("use the build for {}", Arch::HOST),
        ),
        _ => (
            Kind::InvalidPlugin,
            "replace it with a working build".into(),
        ),
    };
    Error::new(kind, format!("the plugin {name} {defect}")).remedy(remedy)
}
