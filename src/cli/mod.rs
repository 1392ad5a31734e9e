//! The commands: reads the command line, calls the layers below, and prints what they return.
//!
//! - The flag of a setting comes from `settings/table.rs`. `args.rs` adds the commands, and the
//!   flags that are no settings.
//! - Results go to stdout, as text or as JSON. Errors and logs go to stderr.
//! - The exit status is 1 for a failure, 2 for bad flags or settings, and 3 for a problem found.
//! - docs/interface.md lists what is promised, and `interface_tests.rs` holds the code to it.
//!
//! Start at `run` below, which hands an `Invocation` to the command's file. `install.rs` is a typical one.
//! `rollback` and `uninstall` share `undo.rs`, and `watch` is in `crate::watch`.

mod args;
mod check;
mod doctor;
mod fetch;
mod history;
mod install;
#[cfg(test)]
mod interface_tests;
mod invocation;
mod originals;
mod output;
mod run_report;
mod status;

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

pub fn run() -> ExitCode {
    // Directories that we create get the same mode whoever starts us.
    umask(Mode::from_bits_truncate(0o022));
    let matches = match args::command().try_get_matches() {
        Ok(matches) => matches,
        Err(error) => return usage(&error),
    };
    let Some((name, matches)) = matches.subcommand() else {
        return BAD_USAGE.into();
    };
    let process = Layers::of_process(|flag| args::values(matches, flag));
    let layers = process.with_file();
    let output = if args::values(matches, "output").is_some_and(|format| format == ["json"]) {
        OutputFormat::Json
    } else {
        OutputFormat::Text
    };
    let call = Invocation {
        name,
        matches,
        output,
        log_format: layers.declared.log_format.unwrap_or_default(),
        layers,
    };
    start_logging(&call);
    for (setting, stated) in &call.layers.stated {
        let value = stated.values.join(",");
        tracing::debug!(setting, value, origin = stated.origin, "given");
    }
    if name != "watch" {
        obey_signals_as_init();
    }
    let unchanged = |error: Error| error.aftermath("nothing was changed");
    let result = match name {
        "install" => install::run(&call).map_err(unchanged),
        "watch" => crate::watch::run(process).map(|()| ExitCode::SUCCESS),
        "check" => check::run(&call),
        "status" => status::run(&call),
        "doctor" => doctor::run(&call),
        "rollback" => install::undo(&call, &Goal::Rollback).map_err(unchanged),
        "uninstall" if call.is_on("restore") => {
            install::undo(&call, &Goal::Restore).map_err(unchanged)
        }
        "uninstall" => install::undo(&call, &Goal::Uninstall).map_err(unchanged),
        "history" => history::run(&call),
        "originals" => originals::run(&call),
        "fetch" => fetch::run(&call),
        #[cfg(feature = "generate")]
        "generate" => args::generate(&call.destination()).map(|()| ExitCode::SUCCESS),
        _ => return BAD_USAGE.into(),
    };
    let status = result.unwrap_or_else(|error| {
        output::failure(&error, call.output, call.log_format);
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

/// Prints help, or a mistake in the flags.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        // A closed pipe is no reason to fail.
        let _ = error.print();
        return ExitCode::SUCCESS;
    }
    // A stray URL is echoed, and may hold a password or a signature.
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
    let words: Vec<_> = std::env::args_os().collect();
    if words
        .iter()
        .any(|word| word == "--output=json" || word == "-ojson" || word == "-o=json")
        || words
            .windows(2)
            .any(|pair| pair == ["--output", "json"] || pair == ["-o", "json"])
    {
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

fn start_logging(call: &Invocation<'_>) {
    let level = match (call.is_quiet(), call.is_verbose()) {
        (true, _) => Level::WARN,
        (_, true) => Level::DEBUG,
        _ => Level::INFO,
    };
    // A library's details may hold a URL with its credentials.
    let filter = Targets::new()
        .with_default(Level::INFO)
        .with_target(env!("CARGO_CRATE_NAME"), level);
    let logs = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(|| log::Stderr)
        .with_target(false)
        .log_internal_errors(false);

    // It fails only if logging has been started before.
    let _ = match call.log_format {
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

/// The first process of a container ignores any signal that it does not handle. Ending at once is
/// safe at every point of the commit protocol.
fn obey_signals_as_init() {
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
