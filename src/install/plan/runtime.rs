//! Warnings that the runtime will not run just what a plan puts in place.

use super::builder::PlanBuilder;
use crate::cni::{NetworkConfig, RequiredPlugin};
use crate::node::{
    self, Analysis, ChainCheck, ChainProblem, Libcni, LibcniSupport, PluginFault, Runtime,
    RuntimeKind, Runtimes,
};
use crate::state::Role;
use crate::sys::{Result, Warning, WarningKind, base_name, parent};

/// What cannot be read draws no warning. Every repair asks this, so each part first rules out the
/// usual node by its settings alone, which spares it a look at the pods.
pub fn warnings(builder: &PlanBuilder<'_>, after: &Analysis) -> Vec<Warning> {
    let Ok(found) = after.snapshot.reads.runtimes.get(&()) else {
        return Vec::new();
    };
    let mut warnings = without_version(builder, after);
    warnings.extend(hidden_plugins(builder, after, found).unwrap_or_default());
    let other_network = after.other_default_network();
    warnings.extend(other_network.map(|text| Warning::new(WarningKind::OtherDefaultNetwork, text)));
    warnings.extend(lost_watch(builder, found));
    warnings.extend(too_new(builder, after));
    warnings
}

/// Warns of what cannot be told about each config of a change, because it depends on a libcni whose
/// release is unknown.
pub fn doubts(builder: &PlanBuilder<'_>) -> Result<Vec<Warning>> {
    let after = builder.analysis_after();
    let mut doubts = Vec::new();
    for (path, config) in builder.target.configs() {
        let (snapshot, runtime) = (&after.snapshot, after.runtime()?);
        doubts.extend(unsupported_on_version_list(&after, &config.network)?);
        if !after.is_run_by_runtime(config)? {
            continue;
        }
        if node::libcni_support(snapshot, runtime, &config.network) == LibcniSupport::Unknown {
            let example = match runtime.kind {
                RuntimeKind::Containerd => ", as on containerd 1.x",
                _ => "",
            };
            doubts.push(format!(
                "{} asks for CNI {}, which fails every pod before libcni 1.2{example}, and nothing here tells which the runtime has; if in doubt, set \"cniVersion\" to \"1.0.0\"",
                config.origin,
                config.network.ignoring_version_list().effective_cni_version()
            ));
        }
        let chain = node::runtime_chain(snapshot, runtime, &snapshot.config(path))?;
        if chain.is_some_and(|chain| chain.is_in_doubt) {
            doubts.push(format!(
                "{} holds drop-ins, which were not checked: only libcni 1.3 and later run them, and nothing here tells which the runtime has",
                parent(path).join(config.network.name()).display()
            ));
        }
    }
    let as_warning = |message| Warning::new(WarningKind::RuntimeUnknown, message);
    Ok(doubts.into_iter().map(as_warning).collect())
}

/// Returns a sentence for each plugin that lacks the CNI version which a recent libcni would pick
/// from the config's `cniVersions`.
fn unsupported_on_version_list(after: &Analysis, config: &NetworkConfig) -> Result<Vec<String>> {
    if !config.has_version_list()
        || node::libcni_range(&after.snapshot, after.runtime()?).newest == Libcni::V1_1
    {
        return Ok(Vec::new());
    }
    let check = ChainCheck::thorough(after, after.bin_dirs_for_our_configs()?);
    let problems = check.plugin_problems(&config.following_version_list().required_plugins());
    let describe = |problem| match problem {
        ChainProblem::PluginFault(path, PluginFault::LacksVersion { version, .. }) => {
            Some(format!(
                "{} does not support CNI {version}, which the runtime picks from \"cniVersions\" if it has libcni 1.2 or later; take it off that list",
                base_name(&path)
            ))
        }
        _ => None,
    };
    Ok(problems.found.into_iter().filter_map(describe).collect())
}

/// A config that is new to the node has been refused for this, or forced. Asking here also gets the
/// watcher's findings their answer from containerd.
fn too_new(builder: &PlanBuilder<'_>, after: &Analysis) -> Option<Warning> {
    let (path, config) = builder.target.published_conflist()?;
    let may_be_too_new = config
        .network
        .has_cni_version_at_least(node::NEEDS_LIBCNI_1_2);
    if !may_be_too_new || !after.is_run_by_runtime(config).ok()? {
        return None;
    }
    let LibcniSupport::No(evidence) =
        node::libcni_support(&after.snapshot, after.runtime().ok()?, &config.network)
    else {
        return None;
    };
    let message = format!(
        "the \"cniVersion\" of {} fails every pod before libcni 1.2, and {evidence}; set it to \"1.0.0\"",
        base_name(path)
    );
    Some(Warning::new(WarningKind::RuntimeCniVersion, message))
}

fn without_version(builder: &PlanBuilder<'_>, after: &Analysis) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for (path, config) in builder.target.configs() {
        let mut version = config.network.effective_cni_version();
        if config.network.has_version_list()
            && let Ok(runtime) = after.runtime()
        {
            version = node::with_version_in_use(&after.snapshot, runtime, &config.network)
                .effective_cni_version();
        }
        if version.is_empty() {
            let message = format!(
                "{} has no \"cniVersion\", so DEL fails under libcni 1.0, and leases leak; add one to {}",
                base_name(path),
                config.origin
            );
            warnings.push(Warning::new(WarningKind::NoCniVersion, message));
        }
    }
    warnings
}

fn hidden_plugins(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
    found: &Runtimes,
) -> Option<Vec<Warning>> {
    let mut lists = found
        .installations
        .iter()
        .map(|runtime| &runtime.bin_dirs)
        .chain(&found.nomad.bin_dirs);
    if !lists.any(|bin_dirs| bin_dirs.len() > 1) {
        return None;
    }
    let (snapshot, runtime) = (&after.snapshot, after.runtime().ok()?);
    let configs = builder.target.configs();
    let needs: Vec<RequiredPlugin> = configs
        .flat_map(|(_, config)| config.network.required_plugins())
        .collect();

    let mut warnings = Vec::new();
    for (path, _) in builder.target.plugins() {
        let name = base_name(path);
        let need = needs.iter().find(|need| need.name == name);
        // With no config of ours, any plugin may be the one that matters.
        if need.is_none() && !needs.is_empty() {
            continue;
        }
        let Ok(Some(theirs)) = node::hiding_copy(snapshot, runtime, &after.bin_dir, &name) else {
            continue;
        };
        // The watcher's findings have no other way to this answer.
        if need.is_some() {
            snapshot.programs.versions.get_if_known(&theirs);
        }
        let message = format!(
            "{} runs {}, a different copy than our {}; remove it, or put our bin dir first in {}",
            runtime.kind,
            theirs.path.display(),
            path.display(),
            runtime.file.display()
        );
        warnings.push(Warning::new(WarningKind::PluginHidden, message));
    }
    Some(warnings)
}

fn lost_watch(builder: &PlanBuilder<'_>, found: &Runtimes) -> Option<Warning> {
    let snapshot = builder.input.snapshot;
    let has_lost_it = |runtime: &Runtime| node::lost_conf_dir_watch(snapshot, runtime).is_some();
    let publishes = builder
        .steps()
        .iter()
        .any(|step| step.role == Role::Config && step.after.is_some());
    if !publishes || !found.installations.iter().any(has_lost_it) {
        return None;
    }
    let live = builder
        .before
        .runtime()
        .ok()
        .filter(|runtime| runtime.conf_dir == builder.target.conf_dir)?;
    let message = format!("{}; restart it", node::lost_conf_dir_watch(snapshot, live)?);
    Some(Warning::new(WarningKind::RuntimeNotWatching, message))
}
