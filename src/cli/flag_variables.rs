//! Refuses a variable that is named after a flag which has none, such as `CNI_INSTALLER_DRY_RUN`.
//!
//! Every setting has a variable, so it is natural to expect one for `--dry-run` too. Ignoring it
//! would change a node that the operator meant only to look at. Other unknown variables are still
//! ignored, because Kubernetes injects `CNI_INSTALLER_PORT` and the like for a Service.

use clap::Arg;

use super::args;
use super::invocation::Invocation;
use crate::settings::SETTINGS;
use crate::sys::{Error, ErrorKind, Result};

/// The commands that write nothing, so that every run of them is as good as a dry run.
const READ_ONLY_COMMANDS: [&str; 4] = ["check", "status", "doctor", "history"];

/// The words that turn a switch off.
const OFF: [&str; 4] = ["false", "0", "no", "off"];

/// Fails if a variable asks for something that this run would not do.
///
/// That is a variable named after one of the command's flags that is not a setting, unless the flag
/// is given too, since a flag wins over a variable. It is also `CNI_INSTALLER_DRY_RUN` with a
/// command that writes and has no dry run.
pub fn check(invocation: &Invocation<'_>) -> Result<()> {
    let name = invocation.name;
    let command_line = args::command();
    let flags = command_line
        .find_subcommand(name)
        .into_iter()
        .flat_map(clap::Command::get_arguments);

    let mut has_dry_run = false;
    for flag in flags {
        let Some(long) = flag.get_long() else {
            continue;
        };
        has_dry_run |= long == "dry-run";
        let is_setting = SETTINGS.iter().any(|setting| setting.name == long);
        if is_setting || invocation.matches.contains_id(flag.get_id().as_str()) {
            continue;
        }
        if value_of(long).is_some_and(|value| !is_default(flag, &value)) {
            return Err(refusal(
                format!("{} is set, but --{long} has no variable", variable(long)),
                format!("unset it, and pass --{long} instead"),
            ));
        }
    }

    let asks_for_dry_run = value_of("dry-run").is_some_and(|value| !OFF.contains(&value.as_str()));
    if asks_for_dry_run && !has_dry_run && !READ_ONLY_COMMANDS.contains(&name) {
        return Err(refusal(
            format!(
                "{} is set, but `{name}` has no dry run",
                variable("dry-run")
            ),
            "unset it; to see what would change on a node, run `install --dry-run`".into(),
        ));
    }
    Ok(())
}

/// Returns the name that the variable of this flag would have.
fn variable(long: &str) -> String {
    format!("CNI_INSTALLER_{}", long.to_uppercase().replace('-', "_"))
}

/// Returns the value of the variable named after this flag, in lower case, unless it is empty.
fn value_of(long: &str) -> Option<String> {
    let value = std::env::var_os(variable(long))?;
    Some(value.to_string_lossy().trim().to_lowercase()).filter(|value| !value.is_empty())
}

/// Returns true if `value` only says what happens without the flag: that a switch is off, or what
/// the flag's help gives as its default.
fn is_default(flag: &Arg, value: &str) -> bool {
    let is_switch = flag.get_value_parser().type_id() == clap::value_parser!(bool).type_id();
    if is_switch {
        return OFF.contains(&value);
    }
    flag.get_long_help()
        .or(flag.get_help())
        .is_some_and(|help| help.to_string().ends_with(&format!("[default: {value}]")))
}

/// Builds the error. It never quotes the variable's value, which may be anything.
fn refusal(message: String, remedy: String) -> Error {
    Error::new(ErrorKind::Settings, message)
        .remedy(remedy)
        .aftermath("nothing was changed")
}
