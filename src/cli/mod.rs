//! The commands: reads the command line, calls the other folders, and prints what they return.
//!
//! - The flag of a setting comes from `settings/table.rs`. `args.rs` adds the commands, and the
//!   flags that are not settings. `help.rs` chooses what `-h` shows.
//! - Results go to stdout, as text or as JSON. Errors and logs go to stderr.
//! - The exit status is 1 for a failure, 2 for bad flags or settings, and 3 for a problem found.
//! - docs/interface.md lists what is promised, and `interface_tests.rs` holds the code to it.
//!
//! `install.rs` has the commands that change the generation: `install`, `rollback` and `uninstall`.
//! `run_report.rs` prints what they did. `check/`, `doctor.rs`, `fetch.rs`, `history.rs`,
//! `originals.rs` and `status.rs` each have the command of that name, and `watch` is in
//! `crate::watch`. Every command in this folder reads its flags through `invocation.rs` or
//! `args.rs`, and prints through `output.rs`.
//!
//! Start at `run` below, which hands an `Invocation` to the command. `status.rs` is a typical one.

mod args;
mod check;
mod doctor;
mod fetch;
mod flag_variables;
mod help;
mod history;
mod install;
#[cfg(test)]
mod interface_tests;
mod invocation;
mod originals;
mod output;
mod run_report;
mod status;

use std::ffi::OsString;
use std::process::ExitCode;

use crate::install::Goal;
use crate::settings::{Layers, OutputFormat};
use crate::sys::{Error, ErrorKind, log};
use invocation::{BAD_USAGE, FAILED, Invocation};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// Parses the command line, runs the command, prints its error if it fails, and returns the exit
/// status.
pub fn run() -> ExitCode {
    // Directories that we create get the same mode whoever starts us.
    umask(Mode::from_bits_truncate(0o022));
    let matches = match args::command().try_get_matches() {
        Ok(matches) => matches,
        Err(error) => return print_help_or_mistake(&help::advise_on_guess(error)),
    };
    let Some((name, matches)) = matches.subcommand() else {
        return BAD_USAGE.into();
    };
    let process = Layers::from_flags_and_environment(|flag| args::values(matches, flag));
    let layers = process.with_file();
    let output = if args::values(matches, "output").is_some_and(|format| format == ["json"]) {
        OutputFormat::Json
    } else {
        OutputFormat::Text
    };
    let invocation = Invocation {
        name,
        matches,
        output,
        log_format: layers.declared.log_format.unwrap_or_default(),
        layers,
    };
    start_logging(&invocation);
    for (setting, stated) in &invocation.layers.stated {
        let value = stated.values.join(",");
        tracing::debug!(setting, value, origin = stated.origin, "given");
    }
    if name != "watch" {
        exit_on_signals_as_pid_1();
    }
    let unchanged = |error: Error| error.aftermath("nothing was changed");
    let result = flag_variables::check(&invocation).and_then(|()| match name {
        "install" => install::run(&invocation).map_err(unchanged),
        "watch" => crate::watch::run(process).map(|()| ExitCode::SUCCESS),
        "check" => check::run(&invocation),
        "status" => status::run(&invocation),
        "doctor" => doctor::run(&invocation),
        "rollback" => install::undo(&invocation, &Goal::Rollback).map_err(unchanged),
        "uninstall" if invocation.is_on("restore") => {
            install::undo(&invocation, &Goal::Restore).map_err(unchanged)
        }
        "uninstall" => install::undo(&invocation, &Goal::Uninstall).map_err(unchanged),
        "history" => history::run(&invocation),
        "originals" => originals::run(&invocation),
        "fetch" => fetch::run(&invocation),
        #[cfg(feature = "generate")]
        "generate" => args::generate(&invocation.destination()).map(|()| ExitCode::SUCCESS),
        _ => Ok(BAD_USAGE.into()),
    });
    let status = result.unwrap_or_else(|error| {
        output::failure(&error, invocation.output, invocation.log_format);
        if error.kind == ErrorKind::Settings {
            BAD_USAGE
        } else {
            FAILED
        }
        .into()
    });
    log::flush();
    status
}

/// Prints what clap returned in place of a command: the help, the version, or a mistake in the
/// flags. A mistake is also printed as JSON if the arguments ask for JSON.
fn print_help_or_mistake(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        // A closed pipe is no reason to fail.
        let _ = error.print();
        return ExitCode::SUCCESS;
    }
    // clap echoes a stray argument, and a URL may hold a password or a signature.
    let redact = |word: &str| {
        if word.contains("://") && word.contains(['@', '?']) {
            "<URL> ".to_owned()
        } else {
            word.to_owned()
        }
    };
    let message: String = error
        .render()
        .to_string()
        .split_inclusive(char::is_whitespace)
        .map(redact)
        .collect();
    output::to_stderr(&message);
    if arguments_ask_for_json() {
        output::json_failure(&Error::new(
            ErrorKind::Settings,
            message
                .lines()
                .next()
                .unwrap_or_default()
                .trim_start_matches("error: "),
        ));
    }
    BAD_USAGE.into()
}

/// Returns true if the raw arguments ask for JSON output. It serves when clap cannot parse them.
fn arguments_ask_for_json() -> bool {
    let words: Vec<_> = std::env::args_os().collect();
    let is_joined_flag =
        |word: &OsString| word == "--output=json" || word == "-ojson" || word == "-o=json";
    let is_split_flag = |pair: &[OsString]| pair == ["--output", "json"] || pair == ["-o", "json"];
    words.iter().any(is_joined_flag) || words.windows(2).any(is_split_flag)
}

/// Sends the log to stderr, at the level and in the format that the invocation asks for.
fn start_logging(invocation: &Invocation<'_>) {
    let level = if invocation.is_quiet() {
        Level::WARN
    } else if invocation.is_verbose() {
        Level::DEBUG
    } else {
        Level::INFO
    };
    // Libraries never log below INFO, because their details may hold a URL with its credentials.
    let filter = Targets::new()
        .with_default(Level::INFO)
        .with_target(env!("CARGO_CRATE_NAME"), level);
    let logs = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(|| log::Stderr)
        .with_target(false)
        .log_internal_errors(false);

    // It fails only if logging has been started before.
    let _ = match invocation.log_format {
        OutputFormat::Json => logs
            .json()
            .flatten_event(true)
            .finish()
            .with(filter)
            .try_init(),
        // A terminal needs no times, and the journal and the kubelet add their own.
        OutputFormat::Text => logs.without_time().finish().with(filter).try_init(),
    };
}

/// Makes SIGTERM and SIGINT end the process when it is PID 1.
///
/// The first process of a container ignores any signal that it does not handle. Ending at once is
/// safe at every point of a change.
fn exit_on_signals_as_pid_1() {
    let signals: SigSet = [Signal::SIGTERM, Signal::SIGINT].into_iter().collect();
    if std::process::id() == 1 && signals.thread_block().is_ok() {
        // With no thread to spare, the runtime's SIGKILL ends us instead.
        let _ = std::thread::Builder::new().spawn(move || {
            signals
                .wait()
                .map(|signal| std::process::exit(128 + signal as i32))
        });
    }
}
