//! Checks that each config can run with the plugins that will be in place, and picks the order of
//! the switch that keeps the live config running too.

use std::path::Path;

use super::builder::PlanBuilder;
use crate::cni::{FLANNEL, Multus, RequiredPlugin};
use crate::install::drift::FileState;
use crate::node::{
    self, Analysis, Chain, ConfigContent, Libcni, LibcniSupport, Program, ProgramDefect,
    RuntimeKind, VersionReply,
};
use crate::state::{DeclaredConfig, Generation, Role};
use crate::sys::{Arch, Error, ErrorKind, Result, WarningKind, parent, text};

/// Which plugins are asked for their CNI versions.
#[derive(Clone, Copy, PartialEq)]
pub enum PluginsToAsk {
    All,
    /// In a repair: our own builds were asked when the config was first published, and no mesh may
    /// hold it up.
    OnlyForeign,
}

/// Fails if the config that is published at `path` cannot run. Returns whether that is certain, or
/// some plugin has yet to answer.
pub fn check_config(
    builder: &mut PlanBuilder<'_>,
    after: &Analysis,
    path: &Path,
    config: &DeclaredConfig,
    ask: PluginsToAsk,
) -> Result<bool> {
    let own = config.network.required_plugins();
    check_present(builder, after, &own)?;

    let published = builder
        .published
        .get(path)
        .unwrap_or(&config.network)
        .clone();
    let as_called = node::with_version_in_use(&after.snapshot, after.runtime()?, &published);
    let (mut is_certain, mut unprobed) = (true, Vec::new());
    for need in as_called.required_plugins() {
        let Some(program) = after.plugin_for_our_configs(&need.name)? else {
            continue;
        };
        // A mesh's plugin may need what only the host has, and is not ours to judge.
        let is_own = own.iter().any(|own| own.name == need.name);
        if ask == PluginsToAsk::OnlyForeign && (is_our_build(builder, &program) || !is_own) {
            continue;
        }
        let Some(answer) = versions_of(after, &program)? else {
            is_certain = false;
            continue;
        };

        if let Some(error) = unsupported(&need, answer, &config.origin) {
            return Err(naming_the_copy(error, after, &program));
        }
        if let Some(version) = answer.first_unsupported(&[published.effective_cni_version()])
            && published.has_version_list()
            && node::libcni_range(&after.snapshot, after.runtime()?).newest > Libcni::V1_1
        {
            let message = format!(
                "{} does not support CNI {version}, which the runtime picks from \"cniVersions\" if it has libcni 1.2 or later; take it off that list",
                need.name
            );
            builder.warn(WarningKind::RuntimeUnknown, message);
        }
        match answer {
            VersionReply::Supports(_) => {}
            VersionReply::Defective(defect) if is_own => {
                return Err(naming_the_copy(
                    defective_plugin_error(&need.name, defect),
                    after,
                    &program,
                ));
            }
            VersionReply::Failed(reason) if is_own => {
                let message = format!("the plugin {} {reason}", need.name);
                let error = Error::new(ErrorKind::InvalidPlugin, message)
                    .remedy("replace it with a working build");
                return Err(naming_the_copy(error, after, &program));
            }
            _ => unprobed.push(need.name),
        }
    }

    if !unprobed.is_empty() {
        let names = text::list(unprobed);
        let message = format!(
            "not probed, because they or their interpreter cannot start here, so their CNI versions are unchecked: {names}"
        );
        builder.warn(WarningKind::NotProbed, message);
    }
    Ok(is_certain)
}

/// An error about a plugin must say so if it is not about the one in our bin dir.
fn naming_the_copy(error: Error, analysis: &Analysis, program: &Program) -> Error {
    if parent(&program.path) == analysis.bin_dir {
        return error;
    }
    let (copy, ours) = (program.path.display(), analysis.bin_dir.display());
    error
        .detail(format!(
            "that is {copy}, the first copy in the runtime's bin dirs"
        ))
        .remedy(format!(
            "replace {copy}, or have the runtime find one in {ours} first"
        ))
}

/// Objects if the runtime's libcni is known not to run a config that is new to the node, and warns
/// of what cannot be told.
pub fn check_runtime(
    builder: &mut PlanBuilder<'_>,
    after: &Analysis,
    path: &Path,
    config: &DeclaredConfig,
) -> Result<()> {
    if !after.is_run_by_runtime(config)? {
        return Ok(());
    }
    let (snapshot, runtime, origin) = (&after.snapshot, after.runtime()?, &config.origin);
    // What is in place already is `doctor`'s to find, and must not hold up a change of plugins.
    let is_new = !builder.target.has_published_configs() || builder.step_at(path).is_some();

    let version = config
        .network
        .ignoring_version_list()
        .effective_cni_version();
    let remedy = "set \"cniVersion\" to \"1.0.0\"";
    let (newer, older) = match runtime.kind {
        RuntimeKind::Containerd => (", as in containerd 2.0", ", as on containerd 1.x"),
        _ => ("", ""),
    };
    match node::libcni_support(snapshot, runtime, &config.network) {
        LibcniSupport::No(evidence) if is_new => {
            let message = format!(
                "the runtime cannot read results of CNI {version}, which {origin} asks for"
            );
            let objection = Error::new(ErrorKind::UnsupportedCniVersion, message)
                .detail(format!("that takes libcni 1.2{newer}, and {evidence}"))
                .remedy(remedy)
                .bypass("pass --force");
            builder.refuse_unless_forced(objection)?;
        }
        LibcniSupport::Unknown => {
            let message = format!(
                "{origin} asks for CNI {version}, which fails every pod before libcni 1.2{older}, and nothing here tells which the runtime has; if in doubt, {remedy}"
            );
            builder.warn(WarningKind::RuntimeUnknown, message);
        }
        LibcniSupport::Yes | LibcniSupport::No(_) => {}
    }

    let Some(chain) = node::runtime_chain(snapshot, runtime, &snapshot.config(path))? else {
        return Ok(());
    };
    if chain.is_in_doubt {
        let message = format!(
            "{} holds drop-ins, which were not checked: only libcni 1.3 and later run them, and nothing here tells which the runtime has",
            parent(path).join(chain.config.name()).display()
        );
        builder.warn(WarningKind::RuntimeUnknown, message);
    } else if is_new && let Some((file, reason)) = chain.broken_drop_ins.first() {
        let message = format!(
            "{} {reason}, so the runtime would not load {origin}",
            file.display()
        );
        let objection = Error::new(ErrorKind::InvalidConfig, message)
            .remedy("correct that file, or move it away")
            .bypass("pass --force");
        builder.refuse_unless_forced(objection)?;
    } else if is_new {
        check_drop_ins_plugins(builder, after, &chain)?;
    }
    Ok(())
}

/// The trial cannot tell: it is not fair to a chain whose plugins it does not have.
fn check_drop_ins_plugins(
    builder: &mut PlanBuilder<'_>,
    after: &Analysis,
    chain: &Chain,
) -> Result<()> {
    // A mesh's entry in the file itself has a warning of its own.
    let inlined = after.snapshot.config(&chain.path);
    let inlined = inlined
        .valid()
        .map(|config| config.required_plugins())
        .unwrap_or_default();

    for RequiredPlugin { name, .. } in chain.config.required_plugins() {
        if inlined.iter().any(|need| need.name == name)
            || after.plugin_for_our_configs(&name)?.is_some()
        {
            continue;
        }
        let message = format!(
            "a drop-in in {} needs the plugin {name}, which is missing, so every pod would fail",
            parent(&chain.path).join(chain.config.name()).display()
        );
        let objection = Error::new(ErrorKind::MissingPlugin, message)
            .remedy(format!(
                "move that file away, or supply it with --plugin {name}=PATH"
            ))
            .bypass("pass --force");
        builder.refuse_unless_forced(objection)?;
    }
    Ok(())
}

fn is_our_build(builder: &PlanBuilder<'_>, program: &Program) -> bool {
    let compared = builder.drift.files.get(&program.path);
    builder.step_at(&program.path).is_some()
        || compared.is_some_and(|file| file.state == FileState::Ok)
}

/// What a plugin says to `VERSION`. If it has yet to be asked, the plan is only provisional.
fn versions_of<'a>(analysis: &'a Analysis, program: &Program) -> Result<Option<&'a VersionReply>> {
    analysis
        .snapshot
        .programs
        .versions
        .get_if_known(program)
        .transpose()
}

fn check_present(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
    needs: &[RequiredPlugin],
) -> Result<()> {
    let programs: Vec<_> = needs
        .iter()
        .map(|need| after.plugin_for_our_configs(&need.name))
        .collect();
    let mut missing = Vec::new();
    for (need, program) in needs.iter().zip(programs) {
        if program?.is_none() {
            missing.push(need);
        }
    }
    match missing.first() {
        Some(first) => Err(missing_plugins(&builder.target, first, &missing)),
        None => Ok(()),
    }
}

/// Objects if the new plugins cannot run a config that stays in use. Returns whether our config
/// must be published before they are replaced.
pub fn check_live_chains(builder: &mut PlanBuilder<'_>, after: &Analysis) -> Result<bool> {
    if !builder
        .steps()
        .iter()
        .any(|step| step.role == Role::Plugin && step.before.is_some())
    {
        return Ok(false);
    }
    let live = match readable_live_chains(&builder.before) {
        Ok(live) => live,
        Err(doubt) => {
            builder.refuse_unless_forced(doubt.detail(
                "so nobody knows whether the config in use can run with the new plugins",
            ))?;
            return Ok(false);
        }
    };

    let mut must_go_first = false;
    for chain in live {
        let Some(objection) = broken_by_new_plugins(&chain, &builder.before, after)? else {
            must_go_first |= gets_a_failing_plugin(&chain, &builder.before, after)?;
            continue;
        };
        if builder.target.is_empty() {
            return Ok(true);
        }
        if after.live_chains()?.contains(&chain) {
            builder.refuse_unless_forced(with_remedy_for_multus(objection, &chain, after))?;
        } else {
            must_go_first = true;
        }
    }
    Ok(must_go_first && old_plugins_run_new_configs(builder, after)?)
}

/// Thin Multus goes on running its copy, whatever the config that it was made from says by then.
fn with_remedy_for_multus(objection: Error, chain: &Chain, analysis: &Analysis) -> Error {
    let file = analysis.snapshot.config(&chain.path);
    if file
        .valid()
        .is_none_or(|config| Multus::of(config).is_none())
    {
        return objection;
    }
    objection.remedy(
        "that is Multus's copy of a config: first install only a config with a lower \"cniVersion\", then restart Multus, and then change the plugins",
    )
}

/// Fails if trouble of the machine hides a config that may be the live one.
pub fn readable_live_chains(analysis: &Analysis) -> Result<Vec<Chain>> {
    let live = analysis.live_chains()?;
    let is_live = |path: &Path| live.iter().any(|chain| chain.path == path);
    for file in analysis
        .loaded_configs()?
        .files
        .iter()
        .take_while(|file| !is_live(&file.path))
    {
        if let ConfigContent::Unreadable(error) = &file.content
            && error.is_resource_error()
        {
            return Err(error.clone());
        }
    }
    Ok(live)
}

/// Why a chain that runs now would not with the new plugins.
fn broken_by_new_plugins(
    chain: &Chain,
    before: &Analysis,
    after: &Analysis,
) -> Result<Option<Error>> {
    for need in chain.config.required_plugins() {
        if let (Some(old), Some(new)) = (before.plugin(&need.name)?, after.plugin(&need.name)?)
            && old != new
            && let Some(answer) = versions_of(after, &new)?
            && let Some(objection) = unsupported(&need, answer, &chain.path.display().to_string())
            && versions_of(before, &old)?
                .is_some_and(|old| old.first_unsupported(&need.versions).is_none())
        {
            return Ok(Some(objection));
        }
    }
    Ok(None)
}

/// Returns true if the plan puts a plugin that does not run in the place of one that `chain` calls.
/// A rollback does so when it gives back another installer's broken copy.
fn gets_a_failing_plugin(chain: &Chain, before: &Analysis, after: &Analysis) -> Result<bool> {
    for need in chain.config.required_plugins() {
        if let Some(new) = after.plugin(&need.name)?
            && before.plugin(&need.name)?.as_ref() != Some(&new)
            && versions_of(after, &new)?.is_some_and(|answer| answer.is_failure())
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn old_plugins_run_new_configs(builder: &PlanBuilder<'_>, after: &Analysis) -> Result<bool> {
    let mut can_run = true;
    for need in builder
        .published
        .values()
        .flat_map(|config| config.required_plugins())
    {
        if let Some(old) = builder.before.plugin(&need.name)?
            && after.plugin(&need.name)?.as_ref() != Some(&old)
            && let Some(answer) = versions_of(after, &old)?
        {
            can_run &= !answer.is_failure() && answer.first_unsupported(&need.versions).is_none();
        }
    }
    Ok(can_run)
}

fn missing_plugins(
    target: &Generation,
    first: &RequiredPlugin,
    missing: &[&RequiredPlugin],
) -> Error {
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
    Error::new(ErrorKind::MissingPlugin, message).remedy(remedy)
}

/// For a config of ours, which is never published without its plugins.
pub fn removed_plugin_error(config: &str, need: &RequiredPlugin) -> Error {
    let RequiredPlugin { name, reason, .. } = need;
    let message = format!("--remove names {name}, which {config} needs ({reason})");
    Error::new(ErrorKind::MissingPlugin, message).remedy(format!(
        "take {name} out of --remove, or use a config that does without it"
    ))
}

fn unsupported(need: &RequiredPlugin, answer: &VersionReply, origin: &str) -> Option<Error> {
    let version = answer.first_unsupported(&need.versions)?;
    let VersionReply::Supports(supported) = answer else {
        return None;
    };
    let highest = supported.last().map_or("", String::as_str);
    let message = format!(
        "{} does not support CNI {version}, which {origin} asks for",
        need.name
    );
    Some(
        Error::new(ErrorKind::UnsupportedCniVersion, message)
            .detail(format!("it supports {}", text::list(supported)))
            .remedy(format!(
                "set \"cniVersion\" to \"{highest}\", or install a release that supports {version}"
            )),
    )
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
