//! `fetch`: writes a verified mirror.

use std::process::ExitCode;

use super::invocation::Invocation;
use super::output;
use crate::cni::SourceName;
use crate::download;
use crate::settings::{OutputFormat, SettingGroup, Settings};
use crate::sys::{Arch, Result};

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let settings = Settings::read(&call.layers)?;
    call.layers.check(&[SettingGroup::Fetch])?;
    let mut architectures = call.layers.declared.arch.clone().unwrap_or_default();
    if architectures.is_empty() {
        architectures.push(Arch::HOST);
    }

    let mirror = download::write_mirror(
        &settings,
        &architectures,
        &call.destination(),
        call.is_on("unpacked"),
        &call.hooks(),
    )?;
    for warning in &mirror.warnings {
        warning.log();
    }
    if call.output == OutputFormat::Json {
        let mut report = output::changes(&mirror.written, &mirror.warnings);
        report["archives"] = serde_json::json!(mirror.archives);
        output::json(&report);
        return Ok(ExitCode::SUCCESS);
    }
    if call.is_quiet() {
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
    for project in mirror.archives.chunk_by(|a, b| a.project == b.project) {
        // A source is pinned already.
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
