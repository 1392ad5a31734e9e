//! The parsed command line that every command receives, and the exit statuses that it may end with.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgMatches;

use super::args;
use crate::cni::Layout;
use crate::download::DownloadHooks;
use crate::install::RunOptions;
use crate::settings::{Layer, Layers, OutputFormat, SettingGroup};
use crate::sys::Result;

/// The exit status of a command that failed.
pub const FAILED: u8 = 1;
/// The exit status for bad flags or settings.
pub const BAD_USAGE: u8 = 2;
/// The exit status when `status` or `doctor` ran, and found something wrong.
pub const FOUND_A_PROBLEM: u8 = 3;

/// One run of a command, with its flags and settings.
pub struct Invocation<'a> {
    /// The command's name, such as `install`.
    pub name: &'a str,
    pub matches: &'a ArgMatches,
    /// The settings from the flags, the variables and the settings file.
    pub layers: Layers,
    /// The format of the results on stdout.
    pub output: OutputFormat,
    /// The format of the log and of errors on stderr.
    pub log_format: OutputFormat,
}

impl Invocation<'_> {
    /// Returns the node's root and directories, without requiring the other settings to be valid.
    ///
    /// A fault in the settings file or in a variable is an error if a settings file was named.
    /// Otherwise it only draws a warning, because an operator reaches for commands such as `status`
    /// and `rollback` when the default file is broken.
    pub fn layout(&self) -> Result<Layout> {
        self.layers.check_groups(&[SettingGroup::General])?;
        match (self.layers.faults.first(), &self.layers.declared.config) {
            (Some(fault), Some(_)) => return Err(fault.clone()),
            (Some(fault), None) => tracing::warn!("{}", fault.one_line()),
            (None, _) => {}
        }
        self.layers.layout()
    }

    /// Returns true if this command has the switch `flag`, and it is on.
    pub fn is_on(&self, flag: &str) -> bool {
        args::is_on(self.matches, flag)
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_on("dry-run")
    }

    /// Returns true if text that only reports is to be left out. A list, a file and JSON are still
    /// printed, because they are what was asked for.
    pub fn is_quiet(&self) -> bool {
        self.is_on("quiet")
    }

    pub fn is_verbose(&self) -> bool {
        self.is_on("verbose")
    }

    /// Returns the options for a run that changes the node, as the flags and settings give them.
    pub fn run_options(&self) -> RunOptions {
        let trial = self.layers.declared.trial.unwrap_or_default();
        RunOptions {
            cause: self.command_line(),
            dry_run: self.is_dry_run(),
            force: self.is_on("force"),
            trial,
            refuses_regressions: self.layers.declared.refuse_regressions != Some(false),
            ..RunOptions::default()
        }
    }

    /// Returns the command with its flags, for the history. It holds no credential.
    fn command_line(&self) -> String {
        let mut line = self.name.to_owned();
        for flag in ["restore", "force", "discard"]
            .into_iter()
            .filter(|flag| self.is_on(flag))
        {
            line += &format!(" --{flag}");
        }
        for (name, stated) in self
            .layers
            .stated
            .iter()
            .filter(|(_, stated)| stated.layer == Layer::Flag)
        {
            let is_plain_switch = stated.values == ["true"];
            line += &if is_plain_switch {
                format!(" --{name}")
            } else {
                format!(" --{name}={}", stated.values.join(","))
            };
        }
        line
    }

    /// Returns the hooks for a download. They show a progress bar if the log is text on a terminal
    /// and `--quiet` is off.
    pub fn download_hooks(&self) -> DownloadHooks {
        let logs_to_terminal =
            self.log_format == OutputFormat::Text && std::io::stderr().is_terminal();
        DownloadHooks {
            show_bar: logs_to_terminal && !self.is_quiet(),
            ..DownloadHooks::default()
        }
    }

    /// Returns the directory that `--to` names, made absolute if possible.
    pub fn destination(&self) -> PathBuf {
        let dir = PathBuf::from(
            args::values(self.matches, "to")
                .unwrap_or_default()
                .concat(),
        );
        std::path::absolute(&dir).unwrap_or(dir)
    }
}

/// Returns the exit status of `status` or `doctor`: success, or `FOUND_A_PROBLEM`.
pub fn health_exit_code(is_healthy: bool) -> ExitCode {
    if is_healthy {
        ExitCode::SUCCESS
    } else {
        FOUND_A_PROBLEM.into()
    }
}
