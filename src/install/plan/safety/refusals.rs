//! The words of each refusal: who would suffer and how, and the way forward.

use std::path::{Path, PathBuf};

use super::Comparison;
use super::networks::NetworkChange;
use crate::cni::{AddressRange, FLANNEL, Multus, NetworkConfig, RequiredPlugin};
use crate::install::plan::builder::PlanBuilder;
use crate::node::{Chain, ChainProblem, PluginFault, PodGroup, ProgramDefect, RESULTS_DIR};
use crate::state::{DeclaredConfig, Generation, Operation, Step, Verdict};
use crate::sys::{Arch, Error, ErrorKind, Result, base_name, parent, text};

const FORCE: &str = "pass --force";
const IF_MEANT: &str = "if it is meant, turn refuse-regressions off for this change";

/// Fails with the first of `problems`, which are those of the plugins of a config of ours.
pub fn for_own_config(
    plan: &PlanBuilder<'_>,
    config: &DeclaredConfig,
    problems: &[ChainProblem],
) -> Result<()> {
    let target = &plan.target;
    let missing = Vec::from_iter(problems.iter().filter_map(|problem| match problem {
        ChainProblem::PluginMissing(need) => Some(need),
        _ => None,
    }));
    if let Some(removed) = missing
        .iter()
        .find(|need| target.rules.remove.matches(&need.name))
    {
        return Err(removed_plugin_error(&config.origin, removed));
    }
    if !missing.is_empty() {
        return Err(missing_plugins(target, &missing));
    }
    match problems.first() {
        Some(ChainProblem::PluginFault(path, fault)) => {
            Err(faulty_plugin(target, path, fault, &config.origin))
        }
        _ => Ok(()),
    }
}

fn missing_plugins(target: &Generation, missing: &[&RequiredPlugin]) -> Error {
    let first = &missing[0].name;
    let names = text::list(
        missing
            .iter()
            .map(|need| format!("{} ({})", need.name, need.reason)),
    );
    let mut sources = target.sources.values();
    let is_left_out = sources.any(|source| source.members.contains_key(first))
        || target.rules.skip.matches(first)
        || (first == FLANNEL && !target.rules.selects(FLANNEL));
    let remedy = if is_left_out {
        "check --only and --skip, or have its own installer put it there first".into()
    } else {
        format!("correct the config, or supply it with --plugin {first}=PATH")
    };
    let message = format!(
        "the config needs plugins that are missing from {}: {names}",
        target.bin_dir.display()
    );
    Error::new(ErrorKind::MissingPlugin, message).remedy(remedy)
}

/// Returns the error for a plugin that `--remove` names and a config of ours needs.
pub fn removed_plugin_error(config: &str, need: &RequiredPlugin) -> Error {
    let RequiredPlugin { name, reason, .. } = need;
    let message = format!("--remove names {name}, which {config} needs ({reason})");
    Error::new(ErrorKind::MissingPlugin, message).remedy(format!(
        "take {name} out of --remove, or use a config that does without it"
    ))
}

pub fn defective_plugin_error(name: &str, defect: &ProgramDefect) -> Error {
    let (kind, remedy) = match defect {
        ProgramDefect::WrongArch(_) => (
            ErrorKind::WrongArchitecture,
            format!("use the build for {}", Arch::HOST),
        ),
        _ => (
            ErrorKind::InvalidPlugin,
            "replace it with a working build".into(),
        ),
    };
    Error::new(kind, format!("the plugin {name} {defect}")).remedy(remedy)
}

/// Returns the error for the plugin at `path`, which the config from `origin` calls. It says so if
/// that is not the copy in our bin dir.
fn faulty_plugin(target: &Generation, path: &Path, fault: &PluginFault, origin: &str) -> Error {
    let name = base_name(path);
    let error = match fault {
        PluginFault::Defective(defect) => defective_plugin_error(&name, defect),
        PluginFault::LacksVersion { version, supported } => {
            let highest = supported.last().map_or("", String::as_str);
            let message = format!("{name} does not support CNI {version}, which {origin} asks for");
            Error::new(ErrorKind::UnsupportedCniVersion, message)
                .detail(format!("it supports {}", text::list(supported)))
                .remedy(format!(
                    "set \"cniVersion\" to \"{highest}\", or install a release that supports {version}"
                ))
        }
        PluginFault::OnNoexecMount => {
            Error::new(ErrorKind::Noexec, format!("the plugin {name} {fault}"))
                .remedy("remount it with exec, or choose another --bin-dir")
        }
        PluginFault::NotExecutable | PluginFault::Fails(_) => Error::new(
            ErrorKind::InvalidPlugin,
            format!("the plugin {name} {fault}"),
        )
        .remedy("replace it with a working build"),
    };
    if parent(path) == target.bin_dir {
        return error;
    }
    let (copy, ours) = (path.display(), target.bin_dir.display());
    error
        .detail(format!(
            "that is {copy}, the first copy in the runtime's bin dirs"
        ))
        .remedy(format!(
            "replace {copy}, or have the runtime find one in {ours} first"
        ))
}

/// Returns where the operator has to correct `chain`.
fn origin(network: &NetworkChange<'_>, chain: &Chain) -> String {
    match network.declared {
        Some(config) => config.origin.clone(),
        None if chain.path == Path::new(RESULTS_DIR) => network.label(),
        None => chain.path.display().to_string(),
    }
}

/// Returns the step by which `--remove` takes away the plugin that `need` names, with the words for
/// why the plugin is needed.
fn removal_of<'a>(
    comparison: &Comparison<'a>,
    need: &RequiredPlugin,
) -> Result<Option<(&'a Step, String)>> {
    let step = comparison.step_for_plugin(&need.name, &comparison.before.runtime()?.bin_dirs);
    let removal = step.filter(|step| comparison.plan.is_removal(step));
    Ok(removal.map(|step| {
        if base_name(&step.path) == need.name {
            (step, need.reason.clone())
        } else {
            (step, format!("{} is a link to it", need.name))
        }
    }))
}

/// Returns the refusal for a new `problem` of `chain`, and the plugin that `--remove` takes from it
/// if that is the cause.
pub fn for_new_pods(
    comparison: &Comparison<'_>,
    network: &NetworkChange<'_>,
    chain: &Chain,
    problem: &ChainProblem,
) -> Result<(Error, Option<PathBuf>)> {
    let (origin, label) = (origin(network, chain), network.label());
    let error = match problem {
        ChainProblem::PluginMissing(need) => {
            if let Some((step, reason)) = removal_of(comparison, need)? {
                let name = base_name(&step.path);
                let message = format!("--remove names {name}, which {origin} needs ({reason})");
                let error = Error::new(ErrorKind::MissingPlugin, message)
                    .remedy(format!(
                        "take {name} out of --remove, or first change or delete that config"
                    ))
                    .bypass(FORCE);
                return Ok((error, Some(step.path.clone())));
            }
            plugin_out_of_reach(comparison, need, &label)?
        }
        ChainProblem::PluginFault(path, fault) => {
            let error = faulty_plugin(&comparison.plan.target, path, fault, &origin);
            let file = comparison.after.snapshot.config(&chain.path);
            let is_multus_copy = file
                .valid()
                .is_some_and(|config| Multus::of(config).is_some());
            match fault {
                // Thin Multus goes on running its copy, whatever the config that it copied says.
                PluginFault::LacksVersion { .. } if is_multus_copy => error.remedy(
                    "that is Multus's copy of a config: first install only a config with a lower \"cniVersion\", then restart Multus, and then change the plugins",
                ),
                _ => error,
            }
            .detail(format!("so every new pod on {label} would fail"))
        }
        ChainProblem::RuntimeTooOld { version, evidence } => {
            let message = format!(
                "the runtime cannot read results of CNI {version}, which {origin} asks for"
            );
            Error::new(ErrorKind::UnsupportedCniVersion, message)
                .detail(format!(
                    "that takes libcni 1.2, as in containerd 2.0, and {evidence}"
                ))
                .remedy("set \"cniVersion\" to \"1.0.0\"")
        }
        ChainProblem::BrokenDropIn { file, reason } => {
            let message = format!(
                "{} {reason}, so the runtime would not load {origin}",
                file.display()
            );
            Error::new(ErrorKind::InvalidConfig, message)
                .remedy("correct that file, or move it away")
        }
        ChainProblem::NameTooLong
        | ChainProblem::QuotedDisableCheck
        | ChainProblem::ResolvConfMissing(_) => {
            Error::new(ErrorKind::InvalidConfig, format!("with {label}, {problem}"))
                .remedy(format!("correct {origin}"))
        }
        ChainProblem::Conflict(_) => {
            return Ok((regression(network, chain, &problem.to_string()), None));
        }
        _ => {
            let advice = match problem {
                ChainProblem::SubnetFileMissing(file) => format!(
                    "start flanneld first, or pass --conflist-after {} at a first install",
                    text::shell_quote(file)
                ),
                ChainProblem::LeasesExhausted(_) => format!("widen the range in {origin}"),
                _ => format!("put that right on the node first, or correct {origin}"),
            };
            Error::new(
                ErrorKind::Regression,
                format!("with the new {label}, {problem}"),
            )
            .remedy(format!("{advice}; {IF_MEANT}"))
        }
    };
    Ok((error.bypass(FORCE), None))
}

/// Returns the error for a plugin that the runtime would not find for the config called `label`.
fn plugin_out_of_reach(
    comparison: &Comparison<'_>,
    need: &RequiredPlugin,
    label: &str,
) -> Result<Error> {
    let (runtime, name) = (comparison.after.runtime()?, &need.name);
    let message = format!(
        "{label} needs the plugin {name} ({}), which would be missing from {}, so every new pod would fail",
        need.reason,
        text::list(runtime.bin_dirs.iter().map(|dir| dir.display()))
    );
    let remedy = match runtime.bin_dirs.first() {
        Some(theirs) if !runtime.bin_dirs.contains(&comparison.after.bin_dir) => {
            format!(
                "install where {} looks, with --bin-dir {}",
                runtime.kind,
                text::shell_quote(theirs)
            )
        }
        _ => format!(
            "change that config or its drop-ins, or supply the plugin with --plugin {name}=PATH"
        ),
    };
    Ok(Error::new(ErrorKind::MissingPlugin, message).remedy(remedy))
}

/// Returns the refusal for a change after which pods or the node would have less than now.
pub fn regression(network: &NetworkChange<'_>, chain: &Chain, loss: &str) -> Error {
    let label = network.label();
    let (message, correction) = if network.keeps_config() && network.declared.is_none() {
        (
            format!("with the new plugins for {label}, {loss}"),
            "check the plugins' source".into(),
        )
    } else {
        (
            format!("with the new {label}, {loss}"),
            format!("correct {}", origin(network, chain)),
        )
    };
    Error::new(ErrorKind::Regression, message)
        .remedy(format!("{correction}; {IF_MEANT}"))
        .bypass(FORCE)
}

/// Returns the refusal for a failed trial. It lists what went into the trial that the settings do
/// not show: drop-ins, and plugins from another bin dir.
pub fn failed_trial(
    comparison: &Comparison<'_>,
    network: &NetworkChange<'_>,
    chain: &Chain,
    verdict: &Verdict,
) -> Result<Error> {
    let message = format!("{} gave a trial pod no network", network.label());
    let mut error = Error::new(ErrorKind::TrialFailed, message).quoting(&verdict.reason());
    let after = &comparison.after;
    let published = comparison.plan.published.get(&chain.path);
    let own = published.or(network.declared.map(|config| &config.network));
    if let Some(own) = own.filter(|own| chain.config.plugins.len() > own.plugins.len()) {
        error = error.detail(format!(
            "the runtime appends the drop-ins in {} after entry {}",
            parent(&chain.path).join(own.name()).display(),
            own.plugins.len()
        ));
    }
    for need in chain.config.required_plugins() {
        if let Some(program) = after.plugin(&need.name)?
            && parent(&program.path) != after.bin_dir
        {
            error = error.detail(format!(
                "the runtime finds {} at {}",
                need.name,
                program.path.display()
            ));
        }
    }
    Ok(if network.keeps_config() && verdict.before.is_some() {
        error
            .detail("the config is the one in use, so the new plugins are at fault")
            .remedy("check where they come from")
            .bypass(FORCE)
    } else {
        error
            .remedy(format!("correct {}", origin(network, chain)))
            .bypass("pass --force to install it all the same")
    })
}

/// Returns the refusal for a change that takes away `old`, which every pod needs.
pub fn no_network(comparison: &Comparison<'_>, old: &Chain) -> Error {
    let name = base_name(&old.path);
    let blocker = comparison
        .after
        .loaded_configs()
        .ok()
        .and_then(|loaded| loaded.blocker.clone());
    let (message, remedy) = match blocker {
        Some(blocker) => (
            format!(
                "without {name}, new pods would get no network, because the runtime would stop at the invalid {}",
                blocker.name()
            ),
            format!("correct {}, or move it away", blocker.path.display()),
        ),
        None if comparison.has_multus() => (
            format!(
                "without {name}, new pods would get no network, because Multus opens it for each pod"
            ),
            "keep that config under its name; if it must go, restart Multus right afterwards"
                .into(),
        ),
        None => (
            format!("without {name}, new pods would get no network"),
            "keep a config where the runtime looks for one, or use `uninstall`".into(),
        ),
    };
    Error::new(ErrorKind::NetworkInUse, message)
        .remedy(remedy)
        .bypass(FORCE)
}

/// Returns the refusal for a plugin that could no longer tear down `pods`, and the plugin that
/// `--remove` takes from them if that is the cause.
pub fn for_running_pods(
    comparison: &Comparison<'_>,
    pods: &PodGroup,
    problem: &ChainProblem,
) -> Result<(Error, Option<PathBuf>)> {
    let how = match problem {
        ChainProblem::PluginMissing(need) => {
            if let Some((step, reason)) = removal_of(comparison, need)? {
                let message = format!(
                    "--remove names {}, without which {} could not be torn down ({reason})",
                    base_name(&step.path),
                    pods.describe()
                );
                let error = Error::new(ErrorKind::NetworkInUse, message)
                    .remedy("delete those pods or drain the node first")
                    .bypass(FORCE);
                return Ok((error, Some(step.path.clone())));
            }
            format!("without the plugin {}", need.name)
        }
        ChainProblem::PluginFault(path, PluginFault::LacksVersion { version, .. }) => format!(
            "with a {} that does not support CNI {version}, which they were set up with",
            base_name(path)
        ),
        problem => format!("once {problem}"),
    };
    Ok((cannot_be_deleted(pods, &how), None))
}

/// Returns the refusal for pods that could not be torn down. `how` ends that sentence.
pub fn cannot_be_deleted(pods: &PodGroup, how: &str) -> Error {
    let message = format!(
        "{} pod(s) are attached to {}, and could not be torn down {how}",
        pods.count,
        pods.whereabouts()
    );
    Error::new(ErrorKind::NetworkInUse, message)
        .detail(format!(
            "see the runtime's cache, usually {RESULTS_DIR}, and {}",
            pods.config.lease_dir().display()
        ))
        .remedy("drain the node first")
        .bypass(FORCE)
}

/// Returns the refusal for pods of which `what` would stay on the node.
pub fn leaves_behind(comparison: &Comparison<'_>, pods: &PodGroup, what: &str) -> Error {
    let message = format!(
        "{} would leave their {what} behind for good when they are deleted",
        pods.describe()
    );
    let drain = "delete those pods or drain the node first";
    let error = match comparison.plan.operation {
        Operation::Install => {
            Error::new(ErrorKind::Regression, message).remedy(format!("{drain}; {IF_MEANT}"))
        }
        _ => Error::new(ErrorKind::NetworkInUse, message).remedy(drain),
    };
    error.bypass(FORCE)
}

/// Returns the refusal for a config that does not know the `count` leases of the `old` one.
pub fn forgets_leases(old: &NetworkConfig, new: &NetworkConfig, count: usize) -> Error {
    let (from, to) = (old.name(), new.name());
    let (change, setting) = if from == to {
        let dir = new.lease_dir();
        (
            format!("moving the leases of {from:?} to {}", dir.display()),
            "ipam.dataDir",
        )
    } else {
        (
            format!("renaming the network from {from:?} to {to:?}"),
            "the name",
        )
    };
    let message = format!("{change} would hand out the addresses of running pods again");
    Error::new(ErrorKind::NetworkInUse, message)
        .detail(format!(
            "{} holds {count} lease(s)",
            old.lease_dir().display()
        ))
        .remedy(format!("keep {setting}, or drain the node first"))
        .bypass(FORCE)
}

/// Returns the refusal for a config that would give `bridge` the gateway of `range`, in place of
/// the one that `pods` use.
pub fn takes_gateway(pods: &PodGroup, bridge: &str, range: &AddressRange) -> Error {
    let message = format!(
        "{} would lose their network when the next pod starts, because \"forceAddress\" would change the address of {bridge} to {}",
        pods.describe(),
        range.gateway_address()
    );
    Error::new(ErrorKind::NetworkInUse, message)
        .remedy("keep the range and its gateway, or drain the node first")
        .bypass(FORCE)
}
