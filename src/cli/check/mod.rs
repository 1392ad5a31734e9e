//! `check`: judges settings with no node, as an install would go on an empty one. A temporary
//! folder stands in for that node.
//!
//! - Each part is judged apart from the others, so that one mistake hides no other. A mistake goes
//!   into the `CheckReport`, and the rest carries on.
//! - Configs and archives go through the code that `install` uses, as a dry run.
//! - No default stands in for a version or a mirror that may be mistyped: the archives are then
//!   left out. The report lists what was not checked, and why.
//!
//! Start at `check_all` below. It goes through `settings.rs`, then `configs.rs`, then `plugins.rs` once
//! for each architecture.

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

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let report = check_all(&call.layers, call.is_on("offline"), &call.hooks())?;
    let settings = settings::effective(&call.layers);
    for warning in &report.warnings {
        warning.log();
    }
    match call.output {
        OutputFormat::Json => output::json(&report::as_json(&settings, &report)),
        OutputFormat::Text if call.is_quiet() => {
            for mistake in &report.mistakes {
                output::failure(mistake, OutputFormat::Text, call.log_format);
            }
        }
        OutputFormat::Text => report::print(settings, &report, call.log_format),
    }

    Ok(match &report.mistakes[..] {
        [] => ExitCode::SUCCESS,
        mistakes
            if mistakes
                .iter()
                .any(|mistake| mistake.kind == ErrorKind::Settings) =>
        {
            BAD_USAGE.into()
        }
        _ => FAILED.into(),
    })
}

fn check_all(layers: &Layers, is_offline: bool, hooks: &DownloadHooks) -> Result<CheckReport> {
    let mut report = CheckReport::default();
    let scratch = Workspace::new(std::env::temp_dir(), 0o700);
    let settings = settings::usable(layers, &scratch.dir()?, &mut report)?;
    let has_access = settings::can_read_access_files(&settings, &mut report);
    let configs = configs::read(&settings, hooks, &mut report);

    let may_download = plugins::may_download(&settings, &configs.each);
    let is_doubtful = !has_access
        || settings::has_doubtful_sources(layers, &settings, may_download && !is_offline);
    let architectures = layers
        .declared
        .arch
        .clone()
        .filter(|list| !list.is_empty())
        .unwrap_or(vec![Arch::HOST]);
    if is_doubtful {
        do_without_archives(
            &configs,
            "a setting that they may depend on is bad",
            hooks,
            &mut report,
        );
    } else if is_offline && may_download {
        for arch in architectures {
            plugins::judge_offline(
                &Settings {
                    arch,
                    ..configs.together.clone()
                },
                &configs.each,
                hooks,
                &mut report,
            );
        }
        do_without_archives(&configs, "--offline is on", hooks, &mut report);
    } else {
        for arch in architectures {
            plugins::judge(
                &Settings {
                    arch,
                    ..configs.together.clone()
                },
                &configs.each,
                hooks,
                &mut report,
            );
        }
    }

    let lacks_trial =
        report.mistakes.is_empty() && report.verdict.is_none() && !configs.each.is_empty();
    if settings.trial == TrialMode::Require && lacks_trial {
        let message = "`trial` is require, and no config was tried";
        report.add(
            Error::new(ErrorKind::NotTried, message)
                .remedy("see what was not checked, or pass --trial auto"),
        );
    }
    Ok(report)
}

fn do_without_archives(
    configs: &CheckedConfigs,
    reason: &str,
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) {
    plugins::judge_by_name(&configs.together, &configs.each, hooks, report);
    report.not_checked.push(format!(
        "the downloads and their digests, the plugins' CNI versions and the trial: {reason}"
    ));
}
