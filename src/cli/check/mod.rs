//! `check`: validates the settings without a node, for a pipeline. It goes as an install would on
//! an empty node, for which a temporary folder stands in.
//!
//! - Each part is checked apart from the others, so that one mistake hides no other. A mistake goes
//!   into the `CheckReport`, and the rest carries on.
//! - Configs and archives go through the code that `install` uses, as a dry run.
//! - No default stands in for a version or a mirror that may be mistyped: the archives are then
//!   left out. The report lists what was not checked, and why.
//!
//! Start at `check_all` below. It checks the settings themselves with `settings.rs`, the configs
//! with `configs.rs`, and then the archives of each architecture with `plugins.rs`. `report.rs`
//! collects and prints the results.

mod configs;
mod plugins;
mod report;
mod settings;

use std::process::ExitCode;

use super::invocation::{BAD_USAGE, FAILED, Invocation};
use super::output;
use crate::download::DownloadHooks;
use crate::settings::{Layers, OutputFormat, Settings, TrialMode};
use crate::state::Workspace;
use crate::sys::{Arch, Error, ErrorKind, Result};
use configs::CheckedConfigs;
use report::CheckReport;

/// Runs `check`, and prints its report. It exits with `BAD_USAGE` if any mistake is in the settings
/// themselves, and with `FAILED` if there are only other mistakes.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let report = check_all(
        &invocation.layers,
        invocation.is_on("offline"),
        &invocation.download_hooks(),
    )?;
    let settings = settings::effective_settings(&invocation.layers);
    for warning in &report.warnings {
        warning.log();
    }
    match invocation.output {
        OutputFormat::Json => output::json(&report::as_json(&settings, &report)),
        OutputFormat::Text if invocation.is_quiet() => {
            for mistake in &report.mistakes {
                output::failure(mistake, OutputFormat::Text, invocation.log_format);
            }
        }
        OutputFormat::Text => report::print(settings, &report, invocation.log_format),
    }

    let has_bad_setting = report
        .mistakes
        .iter()
        .any(|mistake| mistake.kind == ErrorKind::Settings);
    Ok(if report.mistakes.is_empty() {
        ExitCode::SUCCESS
    } else if has_bad_setting {
        BAD_USAGE.into()
    } else {
        FAILED.into()
    })
}

/// Runs every check that the settings and `--offline` allow, and returns all that was found. A
/// mistake goes into the report; an error means that checking could not go on.
fn check_all(layers: &Layers, is_offline: bool, hooks: &DownloadHooks) -> Result<CheckReport> {
    let mut report = CheckReport::default();
    let scratch = Workspace::new(std::env::temp_dir(), 0o700);
    let settings = settings::usable_settings(layers, &scratch.dir()?, &mut report)?;
    let has_access = settings::can_read_access_files(&settings, &mut report);
    let configs = configs::check_configs(&settings, hooks, &mut report);

    let may_download = plugins::may_download(&settings, &configs.each);
    let is_doubtful = !has_access
        || settings::has_doubtful_sources(layers, &settings, may_download && !is_offline);
    let architectures = layers
        .declared
        .arch
        .clone()
        .filter(|list| !list.is_empty())
        .unwrap_or(vec![Arch::HOST]);
    let settings_by_arch = architectures.into_iter().map(|arch| Settings {
        arch,
        ..configs.together.clone()
    });
    if is_doubtful {
        check_without_archives(
            &configs,
            "a setting that they may depend on is bad",
            hooks,
            &mut report,
        );
    } else if is_offline && may_download {
        for settings in settings_by_arch {
            plugins::check_offline(&settings, &configs.each, hooks, &mut report);
        }
        check_without_archives(&configs, "--offline is on", hooks, &mut report);
    } else {
        for settings in settings_by_arch {
            plugins::check_plugins(&settings, &configs.each, hooks, &mut report);
        }
    }

    let lacks_trial =
        report.mistakes.is_empty() && report.verdict.is_none() && !configs.each.is_empty();
    if settings.trial == TrialMode::Require && lacks_trial {
        let message = "`trial` is require, and no config was tried";
        report.add_mistake(
            Error::new(ErrorKind::NotTried, message)
                .remedy("see what was not checked, or pass --trial auto"),
        );
    }
    Ok(report)
}

/// Checks the configs' plugins by name alone, and notes that whatever needs the archives was not
/// checked, for `reason`.
fn check_without_archives(
    configs: &CheckedConfigs,
    reason: &str,
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    plugins::check_by_name(&configs.together, &configs.each, hooks, report);
    report.not_checked.push(format!(
        "the downloads and their digests, the plugins' CNI versions and the trial: {reason}"
    ));
}
