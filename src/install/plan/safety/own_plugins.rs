//! A config of ours is never written without working plugins, even by force or in a repair.

use std::path::Path;

use super::refusals;
use crate::install::drift::FileState;
use crate::install::plan::builder::PlanBuilder;
use crate::node::{self, Analysis, ChainCheck, ChainProblem, ChainProblems, PluginDepth, Program};
use crate::state::{DeclaredConfig, EarlierFault};
use crate::sys::{Result, Warning, WarningKind, base_name, text};

/// Fails if the plan writes a config of ours, or changes one of its plugins, and that config then
/// lacks a working plugin. Returns a warning for each config whose plugins cannot start here.
///
/// A config that waits is checked now too, since nobody may be watching when its time comes.
pub fn check(plan: &PlanBuilder<'_>) -> Result<Vec<Warning>> {
    let after = plan.analysis_after();
    let mut warnings = Vec::new();
    for (path, config) in plan.target.configs() {
        let is_written = plan.step_at(path).is_some() || plan.declares_anew(path);
        let has_step = |name: &str| plan.step_at(&plan.target.bin_dir.join(name)).is_some();
        let needs = config.network.required_plugins();
        let is_touched = is_written || needs.iter().any(|need| has_step(&need.name));
        if !is_touched || plan.restores_fault(&base_name(path), EarlierFault::PodsFailed) {
            continue;
        }

        let mut problems = problems_of(&after, config, &|_| PluginDepth::Run)?;
        let is_caused_by_plan = |problem: &ChainProblem| {
            is_written || problem.plugin().is_some_and(|name| has_step(&name))
        };
        problems.found.retain(is_caused_by_plan);
        refusals::for_own_config(plan, config, &problems.found)?;
        if !problems.unprobed.is_empty() {
            let message = format!(
                "not probed, because they or their interpreter cannot start here, so their CNI versions are unchecked: {}",
                text::list(problems.unprobed)
            );
            warnings.push(Warning::new(WarningKind::NotProbed, message));
        }
    }
    Ok(warnings)
}

/// Returns true if a repair may write the config at `path`, and false while a plugin has yet to
/// answer. Fails if the config lacks a working plugin.
///
/// Our own builds are not run again: they were asked when the config was first published.
pub fn can_repair_config(plan: &PlanBuilder<'_>, config: &DeclaredConfig) -> Result<bool> {
    let is_our_build = |path: &Path| {
        let compared = plan.drift.files.get(path);
        plan.step_at(path).is_some() || compared.is_some_and(|file| file.state == FileState::Ok)
    };
    let depth = |program: &Program| {
        if is_our_build(&program.path) {
            PluginDepth::Presence
        } else {
            PluginDepth::Run
        }
    };
    let problems = problems_of(&plan.analysis_after(), config, &depth)?;
    refusals::for_own_config(plan, config, &problems.found)?;
    Ok(!problems.is_pending)
}

/// Returns the problems of the plugins that `config` itself calls. A mesh's are not ours to judge.
fn problems_of(
    after: &Analysis,
    config: &DeclaredConfig,
    depth: &dyn Fn(&Program) -> PluginDepth,
) -> Result<ChainProblems> {
    let as_called = node::with_version_in_use(&after.snapshot, after.runtime()?, &config.network);
    let check = ChainCheck {
        depth,
        ..ChainCheck::thorough(after, after.bin_dirs_for_our_configs()?)
    };
    check
        .plugin_problems(&after.plugins_called_for(&as_called))
        .if_all_read()
}
