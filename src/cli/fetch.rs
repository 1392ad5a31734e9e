//! `fetch`: downloads and verifies the releases, and writes them into a mirror directory.

use std::process::ExitCode;

use super::invocation::Invocation;
use super::output;
use crate::cni::SourceName;
use crate::download;
use crate::settings::{OutputFormat, SettingGroup, Settings};
use crate::sys::{Arch, Result};

/// Runs `fetch` for each architecture that `--arch` names, or else for this machine's. Prints the
/// archives' digests, and the settings that would pin them.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let settings = Settings::read(&invocation.layers)?;
    invocation.layers.check_groups(&[SettingGroup::Fetch])?;
    let mut architectures = invocation.layers.declared.arch.clone().unwrap_or_default();
    if architectures.is_empty() {
        architectures.push(Arch::HOST);
    }

    let mirror = download::write_mirror(
        &settings,
        &architectures,
        &invocation.destination(),
        invocation.is_on("unpacked"),
        &invocation.download_hooks(),
    )?;
    for warning in &mirror.warnings {
        warning.log();
    }
    if invocation.output == OutputFormat::Json {
        let mut report = output::changes_as_json(&mirror.written, &mirror.warnings);
        report["archives"] = serde_json::json!(mirror.archives);
        output::json(&report);
        return Ok(ExitCode::SUCCESS);
    }
    if invocation.is_quiet() {
        return Ok(ExitCode::SUCCESS);
    }
    output::table(
        "",
        mirror
            .archives
            .iter()
            .map(|archive| [archive.sha256.to_string(), archive.path.clone()]),
    );
    output::line("");
    output::line("To pin these, put in the settings file:");
    for project in mirror
        .archives
        .chunk_by(|left, right| left.project == right.project)
    {
        // Only upstream projects need this advice. Any other source is pinned already.
        let Some(first) = project
            .first()
            .filter(|first| matches!(first.project, SourceName::Upstream(_)))
        else {
            continue;
        };
        output::line(format!("{}-version = \"{}\"", first.project, first.version));
        let digests = crate::sys::text::list(
            project
                .iter()
                .map(|archive| format!("\"{}\"", archive.sha256)),
        );
        output::line(format!("{}-sha256 = [{digests}]", first.project));
    }
    Ok(ExitCode::SUCCESS)
}
