//! Checks that docs/interface.md lists exactly the commands, flags and public values that the code
//! has. The black-box suite checks the JSON fields.

use std::collections::BTreeSet;

use strum::{IntoEnumIterator, VariantNames};

use super::args;
use super::invocation::{BAD_USAGE, FAILED, FOUND_A_PROBLEM};
use crate::doctor::{FindingCode, Severity};
use crate::settings::{self, Credential, SETTINGS};
use crate::watch::{self, Metrics};

const INTERFACE: &str = include_str!("../../docs/interface.md");

/// Returns the cells of each table row in the section with this heading.
fn rows(heading: &str) -> Vec<Vec<&'static str>> {
    let mut sections = INTERFACE.split("\n## ");
    let section = sections
        .find(|section| section.lines().next() == Some(heading))
        .expect(heading);
    section
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|row| row.split('|').skip(1).map(str::trim).collect())
        .collect()
}

/// Asserts that the first column of a section's table lists exactly `names`.
#[track_caller]
fn assert_lists<T: ToString>(heading: &str, names: impl IntoIterator<Item = T>) {
    let listed: BTreeSet<String> = rows(heading)
        .iter()
        .flat_map(|row| row[0].split('`').skip(1).step_by(2))
        .map(str::to_owned)
        .collect();
    assert_eq!(
        listed,
        names.into_iter().map(|name| name.to_string()).collect(),
        "{heading}"
    );
}

#[test]
fn each_command_takes_the_listed_flags() {
    let command = args::command();
    let commands = || {
        command
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
    };
    assert_lists("Commands", commands().map(clap::Command::get_name));
    assert_lists("Settings", SETTINGS.iter().map(|setting| setting.name));
    for command in commands() {
        let name = command.get_name();
        let applies = |row: &Vec<&str>| {
            row[1].starts_with("all") != row[1].split([' ', ',']).any(|word| word == name)
        };
        let listed: BTreeSet<&str> = [rows("Settings"), rows("Flags only")]
            .concat()
            .into_iter()
            .filter(applies)
            .map(|row| row[0].trim_matches('`'))
            .collect();
        assert_eq!(
            listed,
            command
                .get_arguments()
                .filter_map(clap::Arg::get_long)
                .collect(),
            "{name}"
        );
    }
}

#[test]
fn each_public_value_is_listed() {
    assert_lists("Exit statuses", [0, FAILED, BAD_USAGE, FOUND_A_PROBLEM]);
    assert_lists("Actions", crate::state::Action::VARIANTS);
    assert_lists("Events", crate::state::EventKind::VARIANTS);
    assert_lists("File states", crate::install::FileState::VARIANTS);
    assert_lists("Verdicts", crate::state::VerdictKind::VARIANTS);
    assert_lists("Error kinds", crate::sys::ErrorKind::VARIANTS);
    assert_lists("Warnings", crate::sys::WarningKind::VARIANTS);
    assert_lists("Finding codes", FindingCode::VARIANTS);
    assert_lists("Endpoints", watch::Endpoint::VARIANTS);
    assert_lists(
        "Annotations",
        [watch::PLUGINS_VERSION, watch::CONFIG_SHA256],
    );
    assert_lists(
        "Metrics",
        Metrics::new()
            .render()
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.split([' ', '{']).next()),
    );
}

/// Alert rules outlive the release that they came with. Those of 0.3.0 page for a code that they
/// do not know.
#[test]
fn a_finding_that_released_alerts_do_not_know_is_an_error() {
    let known = [
        "unfinished-run",
        "contested",
        "drift",
        "empty-state-file",
        "no-cni-version",
        "leases-low",
        "pods-on-other-network",
        "plugin-hidden",
        "plugin-advisory",
        "fallback-config",
    ];
    for code in FindingCode::iter().filter(|code| code.severity() != Severity::Error) {
        assert!(known.contains(&code.to_string().as_str()), "{code}");
    }
}

#[test]
fn the_listed_auth_file_gives_both_kinds_of_credential() {
    let (_, section) = INTERFACE.split_once("\n## Auth file").unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        section
            .split("```")
            .nth(1)
            .unwrap()
            .trim_start_matches("toml"),
    )
    .unwrap();
    let read = settings::read_credentials(file.path()).unwrap();
    let credential_for = |wanted: &str| {
        read.iter()
            .find(|(origin, _)| origin.ascii_serialization() == wanted)
    };
    assert!(matches!(
        credential_for("https://mirror.example.com"),
        Some((_, Credential::Bearer(_)))
    ));
    assert!(matches!(
        credential_for("https://artifacts.example.com:8443"),
        Some((_, Credential::Basic { .. }))
    ));
}
