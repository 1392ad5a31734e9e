//! Checks the archives of one architecture, and whether each config can run with their plugins.

use std::sync::Arc;

use super::configs::SingleConfig;
use super::report::CheckReport;
use crate::cni::{FLANNEL, REFERENCE_PLUGINS};
use crate::download::DownloadHooks;
use crate::install::{self, DownloadContext, Goal, Installer, RunOptions, RunOutcome};
use crate::node::{self, Node, ProgramDefect, ProgramKind};
use crate::settings::{Location, Settings, TrialMode};
use crate::state::{DeclaredSettings, Generation, Verdict};
use crate::sys::{Arch, Context, Error, ErrorKind, Result, WarningKind, base_name, text};

/// Gets the plugins for `settings.arch`, and checks that they are built for it and that each config
/// has those it needs. On this machine's architecture, each such config also gets a dry run.
///
/// If the plugins cannot all be had, the configs are checked by the plugins' names alone.
pub fn check_plugins(
    settings: &Settings,
    configs: &[SingleConfig],
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    let (installer, arch) = (
        Installer::new(Arc::new(Node::new(&settings.layout)), true),
        settings.arch,
    );
    let Some(generation) = resolve_generation(
        &installer,
        DownloadContext { settings, hooks },
        configs,
        report,
    ) else {
        check_by_name(settings, configs, hooks, report);
        report.not_checked.push(format!(
            "the plugins' CNI versions and the trial on {arch}: the plugins are not all there"
        ));
        return;
    };
    for (name, source) in &generation.sources {
        report.checked.push(format!(
            "{name} for {arch}: sha256 {}, checked against {}",
            source.sha256.short(),
            source.trust.in_words()
        ));
    }

    let are_builds_valid = report
        .ok_or_add_mistake(check_architecture(&installer, &generation, arch))
        .is_some();
    for config in configs {
        let has_plugins = check_needed_plugins(
            config,
            &generation,
            |name| generation.plugin_named(name).is_some(),
            report,
        );
        if arch != Arch::HOST {
            let label = &config.label;
            report.not_checked.push(format!(
                "CNI versions and the trial of {label} on {arch}: those plugins cannot run here"
            ));
        } else if has_plugins && are_builds_valid {
            dry_run_install(
                &installer,
                DownloadContext {
                    settings: &config.applied_to(settings),
                    hooks,
                },
                &config.label,
                report,
            );
        }
    }
}

/// Checks the local plugins, and that each plugin which a config needs could come from somewhere.
/// Without the archives, only a name that no release or source could supply is known to be wrong.
pub fn check_by_name(
    settings: &Settings,
    configs: &[SingleConfig],
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    let installer = Installer::new(Arc::new(Node::new(&settings.layout)), true);
    let resolver = installer.resolver(DownloadContext { settings, hooks }, None);
    for mistake in resolver.local_plugin_errors() {
        report.add_mistake(mistake);
    }

    let blank = resolver.empty_generation();
    let may_be_supplied = |name: &str| {
        let is_released = name == FLANNEL
            || REFERENCE_PLUGINS.contains(&name)
            || settings.plugins.archive.is_some();
        let is_local = settings
            .selection
            .local
            .as_ref()
            .is_some_and(|local| local.contains_key(name));
        let may_be_in_source = settings
            .sources
            .iter()
            .flatten()
            .any(|(_, source)| source.only.is_empty() || source.only.matches(name));
        (is_released && blank.rules.selects(name)) || is_local || may_be_in_source
    };
    for config in configs {
        check_needed_plugins(config, &blank, may_be_supplied, report);
    }
}

/// Checks what can be checked of the archives without a network: those that are local files, and
/// that the required pins are there.
pub fn check_offline(
    settings: &Settings,
    configs: &[SingleConfig],
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    let installer = Installer::new(Arc::new(Node::new(&settings.layout)), true);
    for mistake in installer
        .resolver(DownloadContext { settings, hooks }, None)
        .archive_errors(needs_flannel(configs), true)
    {
        report.add_mistake(mistake);
    }
}

/// Returns true if any mirror, archive or source that these settings could use is remote.
pub fn may_download(settings: &Settings, configs: &[SingleConfig]) -> bool {
    let Settings {
        plugins,
        selection,
        downloading,
        sources,
        arch,
        ..
    } = settings;
    let has_flannel = selection
        .local
        .as_ref()
        .is_some_and(|local| local.contains_key(FLANNEL));
    let uses_mirrors = downloading.declares_mirror
        || plugins.archive.is_none()
        || (needs_flannel(configs) && !has_flannel);

    let mut locations = if uses_mirrors {
        downloading.mirrors.clone()
    } else {
        Vec::new()
    };
    locations.extend(plugins.archive.clone());
    locations.extend(
        sources
            .iter()
            .flatten()
            .flat_map(|(_, source)| source.locations(*arch).unwrap_or_default()),
    );
    locations
        .iter()
        .any(|location| matches!(location, Location::Remote(_)))
}

/// Returns true if any of the configs needs the `flannel` plugin.
fn needs_flannel(configs: &[SingleConfig]) -> bool {
    configs
        .iter()
        .flat_map(|config| config.network.required_plugins())
        .any(|need| need.name == FLANNEL)
}

/// Reads the local plugins, downloads and unpacks the archives, and returns the generation that an
/// install would write. After a mistake, which goes into `report`, it returns `None`.
fn resolve_generation(
    installer: &Installer,
    downloads: DownloadContext<'_>,
    configs: &[SingleConfig],
    report: &mut CheckReport,
) -> Option<Generation> {
    let resolver = installer.resolver(downloads, None);
    let mistakes = [
        resolver.local_plugin_errors(),
        resolver.archive_errors(needs_flannel(configs), false),
    ]
    .concat();
    if !mistakes.is_empty() {
        for mistake in mistakes {
            report.add_mistake(mistake);
        }
        return None;
    }

    let mut resolved = report.ok_or_add_mistake(resolver.resolve(DeclaredSettings::default()))?;
    // Warnings of dropped settings would be untrue here, where values are made up and configs with
    // a mistake are left out.
    resolved
        .warnings
        .retain(|warning| warning.kind != WarningKind::SettingsDropped);
    report.add_warnings(resolved.warnings);
    let Goal::Declare(declaration) = resolved.goal else {
        return None;
    };
    Some(declaration.generation)
}

/// Fails if a plugin of `generation` is defective, or is not built for `arch`. A script suits every
/// architecture.
fn check_architecture(installer: &Installer, generation: &Generation, arch: Arch) -> Result<()> {
    let mut wrong_arch = Vec::new();
    for (path, file) in generation.plugins() {
        let Some(blob) = installer.workspace.blob(file.sha256) else {
            continue;
        };
        match node::read_program_header(&blob).doing("read", &blob)? {
            Ok(ProgramKind::Script) => {}
            Ok(_) if arch == Arch::HOST => {}
            Err(ProgramDefect::WrongArch(built_for)) if built_for == Some(arch) => {}
            Ok(_) | Err(ProgramDefect::WrongArch(_)) => wrong_arch.push(base_name(path)),
            Err(defect) => return Err(install::defective_plugin_error(&base_name(path), &defect)),
        }
    }
    if wrong_arch.is_empty() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::WrongArchitecture,
        format!(
            "these plugins are not built for {arch}: {}",
            text::first_few(wrong_arch)
        ),
    )
    .remedy("use {arch} in the source's url, or give each architecture its own settings"))
}

/// Returns true if every plugin that `config` needs is supplied, and none is to be removed.
///
/// Each plugin that is lacking is added to `report` as a mistake. The exception is a skipped
/// plugin, which another installer is to bring: it is listed as not checked.
fn check_needed_plugins(
    config: &SingleConfig,
    generation: &Generation,
    is_supplied: impl Fn(&str) -> bool,
    report: &mut CheckReport,
) -> bool {
    let lacking: Vec<_> = config
        .network
        .required_plugins()
        .into_iter()
        .filter(|need| !is_supplied(&need.name) || generation.rules.remove.matches(&need.name))
        .collect();
    for need in &lacking {
        let (label, name) = (&config.label, &need.name);
        if generation.rules.remove.matches(name) {
            report.add_mistake(install::removed_plugin_error(label, need));
            continue;
        }
        if generation.rules.skip.matches(name) {
            report.not_checked.push(format!(
                "whether {label} can run: {name} is left to another installer"
            ));
            continue;
        }
        report.add_mistake(
            Error::new(ErrorKind::MissingPlugin, format!("{label} needs {name} ({}), which nothing supplies", need.reason))
                .remedy(format!("correct the config or `only`, add a source, or say with `skip` that another installer brings {name}")),
        );
    }
    lacking.is_empty()
}

/// Does a dry run of the install for the one config called `label`, and adds the results to
/// `report`. The run asks the plugins for their CNI versions, and has the config tried.
fn dry_run_install(
    installer: &Installer,
    downloads: DownloadContext<'_>,
    label: &str,
    report: &mut CheckReport,
) {
    let options = RunOptions {
        dry_run: true,
        trial: downloads.settings.trial,
        ..RunOptions::default()
    };
    let mut outcome = RunOutcome::default();
    installer.start_over();
    let reached = installer
        .resolver(downloads, None)
        .resolve(DeclaredSettings::default())
        .and_then(|resolved| {
            installer.reach_goal(&resolved.goal, &options, Some(downloads), &mut outcome)
        });

    if let Err(mistake) = reached.and_then(|()| outcome.ensure_no_failures()) {
        report.add_verdict(Verdict::from_error(&mistake));
        report.add_mistake(if mistake.kind == ErrorKind::TrialFailed {
            mistake.remedy(format!("correct {label}"))
        } else {
            mistake
        });
        return;
    }
    if !outcome
        .warnings
        .iter()
        .any(|warning| warning.kind == WarningKind::NotProbed)
    {
        report
            .checked
            .push(format!("the plugins of {label} support its CNI version"));
    }
    if options.trial == TrialMode::Off {
        report
            .not_checked
            .push(format!("the trial of {label}: `trial` is off"));
    }
    report.add_verdict(outcome.verdict);
    report.add_warnings(outcome.warnings);
}
