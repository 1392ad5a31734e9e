//! `generate`: man pages and shell completions, for packaging. It is hidden, and not promised.

use std::process::ExitCode;

use clap_complete::Shell;

use super::args;
use super::invocation::Invocation;
use crate::sys::{Context, Result};

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let dir = call.destination();
    std::fs::create_dir_all(&dir).doing("create the directory", &dir)?;
    clap_mangen::generate_to(args::command(), &dir).doing("write to", &dir)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut args::command(), "cni-installer", &dir)
            .doing("write to", &dir)?;
    }
    Ok(ExitCode::SUCCESS)
}
