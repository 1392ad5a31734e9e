//! Checks that the config can run with the plugins that will be in place, and picks the order of
//! the switch that keeps the live config running too.

use std::path::Path;

use super::plan::Plan;
use super::stage::Staged;
use super::{Node, Outcome, Run, guard};
use crate::cni::config::{Need, NetworkConfig};
use crate::error::{Context, Error, Kind, Result};
use crate::model::names::base_name;
use crate::model::warning::WarningKind;
use crate::observe::binary::{self, Defect};
use crate::observe::directory::{self, ConfigFile};
use crate::observe::probe::{self, Answer, Program};
use crate::state::entry::Entry;
use crate::state::intent::{Action, Operation};
use crate::state::record::{Generation, Role};
use crate::sys::{durable, parallel};
use crate::text;

/// Fails if `config` needs a plugin that is neither installed nor `coming`.
pub fn check_present(
    node: &Node,
    target: &Generation,
    config: &NetworkConfig,
    coming: impl Fn(&Path) -> bool,
) -> Result<()> {
    let is_missing = |need: &Need| {
        !coming(&target.bin_dir.join(&need.name))
            && directory::find_plugin(&node.root, &target.bin_dir, &need.name).is_none()
    };
    let missing: Vec<Need> = config.needs().into_iter().filter(is_missing).collect();
    let Some(first) = missing.first() else { return Ok(()) };
    let names = text::list(missing.iter().map(|need| format!("{} ({})", need.name, need.reason)));
    let is_left_out = target.archives.values().any(|archive| archive.members.contains_key(&first.name))
        || target.rules.skip.matches(&first.name);
    let remedy = if is_left_out {
        "check --only and --skip, or have its own installer put it there first".into()
    } else {
        format!("correct the config, or supply it with --plugin {}=PATH", first.name)
    };
    Err(Error::new(
        Kind::MissingPlugin,
        format!("the config needs plugins that are missing from {}: {names}", target.bin_dir.display()),
    )
    .remedy(remedy))
}

pub fn check_executable(node: &Node, target: &Generation) -> Result<()> {
    let bin_dir = node.root.follow(&target.bin_dir);
    if target.plugins.is_empty() || !durable::is_noexec(&bin_dir) {
        return Ok(());
    }
    Err(Error::new(Kind::Noexec, format!("{} is on a noexec mount, so no plugin can run there", bin_dir.display()))
        .remedy("remount it with exec, or choose another --bin-dir"))
}

/// The plugins as they are, and as they will be.
pub struct Plugins<'a> {
    pub run: &'a Run<'a>,
    pub plan: &'a Plan,
    pub staged: &'a [Staged],
}

impl Plugins<'_> {
    /// Returns whether the config must be published before the plugins are replaced.
    pub fn check(&self, outcome: &mut Outcome) -> Result<bool> {
        for staged in self.staged.iter().filter(|staged| matches!(staged.step.action, Action::Create | Action::Replace))
        {
            check_binary(&base_name(&staged.target), &staged.temp)?;
        }
        if matches!(self.plan.operation, Operation::Uninstall | Operation::Restore) {
            return Ok(self.live_objection(None)?.is_some());
        }
        let config = self.plan.config();
        if let Some(config) = &config {
            self.check_config(config, outcome)?;
        }
        let Some((live, objection)) = self.live_objection(config.as_ref())? else { return Ok(false) };
        let replaces_live = self.plan.steps.iter().any(|step| {
            step.role == Role::Config && (step.path == live.path || step.after.is_some() && step.path < live.path)
        });
        let Some(config) = config.filter(|_| replaces_live) else {
            return guard::refuse(self.run, objection, &mut outcome.warnings).map(|()| false);
        };
        let old = |need: &Need| self.installed(&need.name).filter(|_| self.replacement(&need.name).is_some());
        Ok(ask(config.needs(), old)?
            .iter()
            .all(|(need, answer)| !matches!(answer, Answer::Failed(_)) && answer.lacks(&need.versions).is_none()))
    }

    fn check_config(&self, config: &NetworkConfig, outcome: &mut Outcome) -> Result<()> {
        let target = self.plan.target();
        let future = |need: &Need| self.replacement(&need.name).or_else(|| self.installed(&need.name));
        let own = self.plan.survey.ours.iter().flat_map(NetworkConfig::needs).collect::<Vec<_>>();
        own.iter().try_for_each(|need| future(need).map_or(Ok(()), |path| check_binary(&need.name, &path.file)))?;
        let mut unprobed = Vec::new();
        for (need, answer) in ask(config.needs(), future)? {
            let source = target.config.as_ref().map_or("", |config| &config.source);
            if let Some(error) = unsupported(&need, &answer, source) {
                return Err(error);
            }
            match answer {
                Answer::Supports(_) => {}
                // A mesh's plugin may need what only the host has, and is not ours to judge.
                Answer::Failed(reason) if own.iter().any(|own| own.name == need.name) => {
                    return Err(Error::new(Kind::InvalidPlugin, format!("the plugin {} {reason}", need.name))
                        .remedy("replace it with a working build"));
                }
                Answer::Failed(_) | Answer::NoInterpreter => unprobed.push(need.name),
            }
        }
        if !unprobed.is_empty() {
            let message = format!(
                "not probed, because they or their interpreter cannot start here, so their CNI versions are unchecked: {}",
                text::list(unprobed)
            );
            outcome.warn(WarningKind::NotProbed, message);
        }
        Ok(())
    }

    /// The config in use, if it runs now and would not with the new plugins.
    fn live_objection(&self, checked: Option<&NetworkConfig>) -> Result<Option<(ConfigFile, Error)>> {
        let configs = directory::load_order(&self.run.node.root, &self.plan.target().conf_dir).unwrap_or_default();
        let Some(live) = configs.into_iter().find(|file| file.config.as_ref().is_ok_and(|config| !config.is_multus()))
        else {
            return Ok(None);
        };
        let mut needs: Vec<Need> = live.config.iter().flat_map(NetworkConfig::needs).collect();
        let checked: Vec<Need> = checked.iter().flat_map(|config| config.needs()).collect();
        needs.retain(|need| !checked.iter().any(|done| done.name == need.name && done.versions == need.versions));
        let runs_now = |need: &Need| {
            self.installed(&need.name)
                .is_some_and(|old| probe::versions(&old).ok().is_none_or(|old| old.lacks(&need.versions).is_none()))
        };
        let source = live.path.display().to_string();
        let answers = ask(needs, |need| self.replacement(&need.name))?;
        let objection =
            answers.iter().find_map(|(need, answer)| unsupported(need, answer, &source).filter(|_| runs_now(need)));
        Ok(objection.map(|objection| (live, objection)))
    }

    fn replacement(&self, name: &str) -> Option<Program> {
        let path = self.plan.target().bin_dir.join(name);
        self.staged
            .iter()
            .find(|staged| staged.step.path == path && staged.step.after.as_ref().and_then(Entry::digest).is_some())
            .map(|staged| Program::staged(&staged.temp))
    }

    fn installed(&self, name: &str) -> Option<Program> {
        let program = Program::on_node(&self.run.node.root, &self.plan.target().bin_dir.join(name));
        program.file.is_file().then_some(program)
    }
}

/// Runs `VERSION` on each needed plugin that `locate` finds.
fn ask(needs: Vec<Need>, locate: impl Fn(&Need) -> Option<Program>) -> Result<Vec<(Need, Answer)>> {
    let located: Vec<(Need, Program)> =
        needs.into_iter().filter_map(|need| locate(&need).map(|path| (need, path))).collect();
    parallel::map(&located, |(need, path)| Ok((need.clone(), probe::versions(path)?))).into_iter().collect()
}

fn unsupported(need: &Need, answer: &Answer, source: &str) -> Option<Error> {
    let version = answer.lacks(&need.versions)?;
    let Answer::Supports(supported) = answer else { return None };
    let highest = supported.last().map_or("", String::as_str);
    Some(
        Error::new(
            Kind::UnsupportedCniVersion,
            format!("{} does not support CNI {version}, which {source} asks for", need.name),
        )
        .detail(format!("it supports {}", text::list(supported)))
        .remedy(format!("set \"cniVersion\" to \"{highest}\", or install a release that supports {version}")),
    )
}

fn check_binary(name: &str, path: &Path) -> Result<()> {
    let Some(defect) = binary::defect(path).doing("read", path)? else { return Ok(()) };
    let (kind, remedy) = match defect {
        Defect::Foreign(_) => {
            (Kind::WrongArchitecture, format!("use the build for {}", crate::model::arch::Arch::HOST))
        }
        _ => (Kind::InvalidPlugin, "replace it with a working build".into()),
    };
    Err(Error::new(kind, format!("the plugin {name} {defect}")).remedy(remedy))
}
