//! The archives of one architecture, and whether each config can run with their plugins.

use std::sync::Arc;

use super::configs::SingleConfig;
use super::report::CheckReport;
use crate::cni::{FLANNEL, REFERENCE_PLUGINS};
use crate::download::DownloadHooks;
use crate::install::{self, DownloadContext, Goal, Installer, RunOptions, RunOutcome};
use crate::node::{self, Node, ProgramDefect, ProgramKind};
use crate::settings::{Location, Settings, TrialMode};
use crate::state::{Generation, Verdict};
use crate::sys::{Arch, Context, Error, ErrorKind, Result, WarningKind, base_name, text};

pub fn judge(
    settings: &Settings,
    configs: &[SingleConfig],
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    let (flow, arch) = (
        Installer::new(Arc::new(Node::new(&settings.layout)), true),
        settings.arch,
    );
    let Some(generation) = obtain(&flow, DownloadContext { settings, hooks }, configs, report)
    else {
        judge_by_name(settings, configs, hooks, report);
        report.not_checked.push(format!(
            "the plugins' CNI versions and the trial on {arch}: the plugins are not all there"
        ));
        return;
    };
    for (name, source) in &generation.sources {
        report.checked.push(format!(
            "{name} for {arch}: sha256 {}, trusted by {}",
            source.sha256.short(),
            source.trust
        ));
    }

    let is_whole = report
        .note(check_builds(&flow, &generation, arch))
        .is_some();
    for config in configs {
        let has_plugins = has_plugins(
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
        } else if has_plugins && is_whole {
            rehearse(
                &flow,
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

/// Without the archives, only a name that is in no release is known to be wrong.
pub fn judge_by_name(
    settings: &Settings,
    configs: &[SingleConfig],
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    let flow = Installer::new(Arc::new(Node::new(&settings.layout)), true);
    let resolver = flow.resolver(DownloadContext { settings, hooks }, None);
    for mistake in resolver.local_faults() {
        report.add(mistake);
    }

    let blank = resolver.blank();
    let may_be_supplied = |name: &str| {
        let is_released = name == FLANNEL
            || REFERENCE_PLUGINS.contains(&name)
            || settings.plugins.archive.is_some();
        (is_released && blank.rules.selects(name))
            || settings
                .selection
                .local
                .as_ref()
                .is_some_and(|local| local.contains_key(name))
            || settings
                .sources
                .iter()
                .flatten()
                .any(|(_, source)| source.only.is_empty() || source.only.matches(name))
    };
    for config in configs {
        has_plugins(config, &blank, may_be_supplied, report);
    }
}

/// The archives that are local files, and the pins that are required.
pub fn judge_offline(
    settings: &Settings,
    configs: &[SingleConfig],
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    let flow = Installer::new(Arc::new(Node::new(&settings.layout)), true);
    for mistake in flow
        .resolver(DownloadContext { settings, hooks }, None)
        .archive_faults(needs_flannel(configs), true)
    {
        report.add(mistake);
    }
}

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

fn needs_flannel(configs: &[SingleConfig]) -> bool {
    configs
        .iter()
        .flat_map(|config| config.network.needs())
        .any(|need| need.name == FLANNEL)
}

fn obtain(
    flow: &Installer,
    supply: DownloadContext<'_>,
    configs: &[SingleConfig],
    report: &mut CheckReport,
) -> Option<Generation> {
    let resolver = flow.resolver(supply, None);
    let mistakes = [
        resolver.local_faults(),
        resolver.archive_faults(needs_flannel(configs), false),
    ]
    .concat();
    if !mistakes.is_empty() {
        for mistake in mistakes {
            report.add(mistake);
        }
        return None;
    }

    let mut desired = report.note(resolver.resolve())?;
    // Made-up values, and configs that were left out for a mistake, would make these untrue.
    desired
        .warnings
        .retain(|warning| warning.kind != WarningKind::SettingsDropped);
    report.warn(desired.warnings);
    let Goal::Declare(declaration) = desired.goal else {
        return None;
    };
    Some(declaration.generation)
}

fn check_builds(flow: &Installer, generation: &Generation, arch: Arch) -> Result<()> {
    let mut misfits = Vec::new();
    for (path, file) in generation.plugins() {
        let Some(blob) = flow.workspace.blob(file.sha256) else {
            continue;
        };
        match node::read_program_header(&blob).doing("read", &blob)? {
            Ok(ProgramKind::Script) => {}
            Ok(_) if arch == Arch::HOST => {}
            Err(ProgramDefect::Foreign(built_for)) if built_for == Some(arch) => {}
            Ok(_) | Err(ProgramDefect::Foreign(_)) => misfits.push(base_name(path)),
            Err(defect) => return Err(install::defective_plugin_error(&base_name(path), &defect)),
        }
    }
    if misfits.is_empty() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::WrongArchitecture,
        format!(
            "these plugins are not built for {arch}: {}",
            text::first_few(misfits)
        ),
    )
    .remedy("use {arch} in the source's url, or give each architecture its own settings"))
}

/// A plugin that is skipped is another installer's to bring.
fn has_plugins(
    config: &SingleConfig,
    generation: &Generation,
    is_supplied: impl Fn(&str) -> bool,
    report: &mut CheckReport,
) -> bool {
    let lacking: Vec<_> = config
        .network
        .needs()
        .into_iter()
        .filter(|need| !is_supplied(&need.name) || generation.rules.remove.matches(&need.name))
        .collect();
    for need in &lacking {
        let (label, name) = (&config.label, &need.name);
        if generation.rules.remove.matches(name) {
            report.add(install::removed_plugin_error(label, need));
            continue;
        }
        if generation.rules.skip.matches(name) {
            report.not_checked.push(format!(
                "whether {label} can run: {name} is left to another installer"
            ));
            continue;
        }
        report.add(
            Error::new(ErrorKind::MissingPlugin, format!("{label} needs {name} ({}), which nothing supplies", need.reason))
                .remedy(format!("correct the config or `only`, add a source, or say with `skip` that another installer brings {name}")),
        );
    }
    lacking.is_empty()
}

/// A dry run of the install, which asks the plugins for their versions and has the config tried.
fn rehearse(flow: &Installer, supply: DownloadContext<'_>, label: &str, report: &mut CheckReport) {
    let options = RunOptions {
        dry_run: true,
        trial: supply.settings.trial,
        ..RunOptions::default()
    };
    let mut outcome = RunOutcome::default();
    flow.start_over();
    let reached = flow
        .resolve(supply, None)
        .and_then(|desired| flow.reach(&desired.goal, &options, Some(supply), &mut outcome));

    if let Err(mistake) = reached.and_then(|()| outcome.check()) {
        report.add_verdict(Verdict::of_refusal(&mistake));
        report.add(if mistake.kind == ErrorKind::TrialFailed {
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
    report.warn(outcome.warnings);
}
