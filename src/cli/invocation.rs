//! What every command is given, and the statuses that it may end with.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgMatches;

use super::args;
use crate::cni::Layout;
use crate::download::DownloadHooks;
use crate::install::RunOptions;
use crate::settings::{Layers, OutputFormat, SettingGroup};
use crate::sys::Result;

pub const FAILED: u8 = 1;
pub const BAD_USAGE: u8 = 2;
pub const FOUND_A_PROBLEM: u8 = 3;

pub struct Invocation<'a> {
    pub name: &'a str,
    pub matches: &'a ArgMatches,
    pub layers: Layers,
    pub output: OutputFormat,
    pub log_format: OutputFormat,
}

impl Invocation<'_> {
    /// For the commands that need nothing else. They are what an operator reaches for when the
    /// default settings file is broken, so that draws only a warning.
    pub fn layout(&self) -> Result<Layout> {
        self.layers.check(&[SettingGroup::General])?;
        match (self.layers.faults.first(), &self.layers.declared.config) {
            (Some(fault), Some(_)) => return Err(fault.clone()),
            (Some(fault), None) => tracing::warn!("{}", fault.line()),
            (None, _) => {}
        }
        self.layers.layout()
    }

    pub fn is_on(&self, flag: &str) -> bool {
        args::is_on(self.matches, flag)
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_on("dry-run")
    }

    /// Text that only reports is left out. A list, a file and JSON are what was asked for.
    pub fn is_quiet(&self) -> bool {
        self.is_on("quiet")
    }

    pub fn is_verbose(&self) -> bool {
        self.is_on("verbose")
    }

    pub fn options(&self) -> RunOptions {
        let trial = self.layers.declared.trial.unwrap_or_default();
        RunOptions {
            cause: self.command_line(),
            dry_run: self.is_dry_run(),
            force: self.is_on("force"),
            trial,
            refuses_regressions: self.layers.declared.refuse_regressions == Some(true),
            ..RunOptions::default()
        }
    }

    /// The command with its flags, and with no credential.
    fn command_line(&self) -> String {
        let mut line = self.name.to_owned();
        for flag in ["restore", "force", "reuse-settings", "discard"]
            .into_iter()
            .filter(|flag| self.is_on(flag))
        {
            line += &format!(" --{flag}");
        }
        for (name, stated) in self
            .layers
            .stated
            .iter()
            .filter(|(_, stated)| stated.is_flag)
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

    pub fn hooks(&self) -> DownloadHooks {
        DownloadHooks {
            show_bar: self.log_format == OutputFormat::Text
                && std::io::stderr().is_terminal()
                && !self.is_quiet(),
            ..DownloadHooks::default()
        }
    }

    pub fn destination(&self) -> PathBuf {
        let dir = PathBuf::from(
            args::values(self.matches, "to")
                .unwrap_or_default()
                .concat(),
        );
        std::path::absolute(&dir).unwrap_or(dir)
    }
}

pub fn verdict(is_healthy: bool) -> ExitCode {
    if is_healthy {
        ExitCode::SUCCESS
    } else {
        FOUND_A_PROBLEM.into()
    }
}
