//! Defines the command line for clap. The flags of settings are built from the table of settings.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::help;
use crate::settings::{Memory, SETTINGS, Setting, SettingGroup, SettingShape};

/// Builds the whole command line: every command, with its flags and help.
pub fn command() -> Command {
    use SettingGroup::*;

    let switch =
        |name: &'static str, help: &'static str| as_switch(Arg::new(name).long(name).help(help));
    let dry_run = switch("dry-run", "Show what would change, and change nothing").short('n');
    let force = switch("force", "Go ahead even if that would harm pods");
    let restore = switch(
        "restore",
        "Go back to the files from before the first install",
    );
    let to = Arg::new("to")
        .long("to")
        .value_name("DIR")
        .required(true)
        .value_parser(NonEmptyStringValueParser::new());
    let path = Arg::new("path")
        .value_name("PATH")
        .value_parser(value_parser!(PathBuf))
        .help("Print the backup of this file");
    let sha256 = Arg::new("sha256")
        .long("sha256")
        .value_name("DIGEST")
        .value_parser(NonEmptyStringValueParser::new())
        .requires("path");
    let sha256 = sha256.help(
        "Choose a backup by the start of its SHA-256 [default: the oldest, or all to discard]",
    );
    let discard = switch("discard", "Delete the backups of PATH for good").requires("path");
    let last = Arg::new("last")
        .long("last")
        .value_name("N")
        .value_parser(value_parser!(usize))
        .help("List only the newest N events");
    let installing = [Release, Plugins, Config, Download, Failure, Peers, Node];
    Command::new("cni-installer")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help(help::FIRST_STEPS)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .max_term_width(110)
        .subcommands([
            subcommand(
                "install",
                "Install, upgrade or change the plugins and the network config",
                &installing,
            )
            .args([&dry_run, &force]),
            subcommand(
                "watch",
                "Install, then keep running and repair any damage",
                &[&installing[..], &[Watch]].concat(),
            ),
            subcommand(
                "check",
                "Check settings and configs without a node, as in a CI job",
                &[&installing[..], &[Watch, Fetch]].concat(),
            )
            .arg(switch(
                "offline",
                "Download nothing, and say what stays unchecked",
            )),
            subcommand(
                "status",
                "Show what is installed, and whether it is intact",
                &[Node],
            ),
            subcommand(
                "doctor",
                "Find out whether pods work on this node, and why not",
                &[Peers, Node],
            ),
            subcommand(
                "history",
                "List the changes, repairs and refusals on this node",
                &[Node],
            )
            .arg(last),
            subcommand(
                "originals",
                "List, print or delete the backups of replaced files",
                &[Node],
            )
            .args([path, sha256, discard, dry_run.clone().requires("discard")]),
            subcommand("rollback", "Undo the last change", &[Node]).args([&dry_run, &force]),
            subcommand(
                "uninstall",
                "Remove the plugins and configs that were installed",
                &[Node],
            )
            .args([restore, dry_run, force]),
            subcommand(
                "fetch",
                "Download the releases into a directory, for use as a mirror",
                &[Fetch, Release, Download],
            )
            .arg(to.clone().help("The mirror directory"))
            .arg(switch(
                "unpacked",
                "Write the plugins instead of their archives, to build the container image",
            )),
            #[cfg(feature = "generate")]
            Command::new("generate")
                .about("Write man pages and shell completions, for packaging")
                .hide(true)
                .arg(to),
        ])
        .mut_subcommands(help::shorten)
}

/// Builds a command with a flag for each setting in `groups` and in the general group, and with
/// `--output`, `--quiet` and `--verbose`. Settings that are tables get no flag.
fn subcommand(name: &'static str, about: &'static str, groups: &[SettingGroup]) -> Command {
    let settings = groups
        .iter()
        .chain([&SettingGroup::General])
        .flat_map(|group| {
            SETTINGS.iter().filter(move |setting| {
                setting.group == *group && setting.shape != SettingShape::Tables
            })
        });
    let output = Arg::new("output")
        .long("output")
        .short('o')
        .value_name("FORMAT")
        .value_parser(["text", "json"])
        .hide_possible_values(true);
    let verbosity_switch = |name: &'static str, short: char, help: &'static str| {
        let arg = Arg::new(name).long(name).short(short).help(help);
        as_switch(arg).help_heading(SettingGroup::General.to_string())
    };
    let quiet = verbosity_switch(
        "quiet",
        'q',
        "Print no report, and log only warnings and errors",
    );
    let verbose = verbosity_switch("verbose", 'v', "Say more: every setting, file and check");
    Command::new(name)
        .about(about)
        .args_override_self(true)
        .args(settings.map(setting_flag))
        .arg(
            output
                .help("Print the result as `text` or `json` [default: text]")
                .help_heading(SettingGroup::General.to_string()),
        )
        .args([quiet.overrides_with("verbose"), verbose])
}

/// Builds the flag of a setting. Its values stay text here, because the settings check them in the
/// same way whether they come from a flag, a variable or the file.
fn setting_flag(setting: &Setting) -> Arg {
    let arg = Arg::new(setting.name)
        .long(setting.name)
        .help(setting.help)
        .help_heading(setting.group.to_string());
    match setting.shape {
        SettingShape::Switch => as_switch(arg).value_parser(value_parser!(String)),
        // An empty value clears what the node remembers.
        SettingShape::One(value) if setting.memory == Some(Memory::Replaced) => {
            arg.value_name(value).action(ArgAction::Append)
        }
        // An unset shell variable must not turn `--root "$DIR"` into the real root.
        SettingShape::One(value) => arg
            .value_name(value)
            .value_parser(NonEmptyStringValueParser::new())
            .action(ArgAction::Append),
        SettingShape::List(value, _) => arg.value_name(value).action(ArgAction::Append),
        SettingShape::Tables => arg,
    }
}

/// Makes `arg` a switch: `--name` means true, and `--name=false` turns it off.
fn as_switch(arg: Arg) -> Arg {
    let arg = arg
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true");
    arg.value_parser(value_parser!(bool))
        .hide_possible_values(true)
}

/// Returns the values of a flag, or `None` if it was not given or this command does not have it.
pub fn values(matches: &ArgMatches, name: &str) -> Option<Vec<String>> {
    Some(
        matches
            .try_get_many::<String>(name)
            .ok()??
            .cloned()
            .collect(),
    )
}

/// Returns true if this command has the switch `name`, and it is on.
pub fn is_on(matches: &ArgMatches, name: &str) -> bool {
    matches!(matches.try_get_one::<bool>(name), Ok(Some(true)))
}

/// Runs `generate`, which writes man pages and shell completions into `dir` for packaging. The
/// command is hidden, and not part of the promised interface.
#[cfg(feature = "generate")]
pub fn generate(dir: &std::path::Path) -> crate::sys::Result<()> {
    use clap_complete::Shell;

    use crate::sys::Context;

    std::fs::create_dir_all(dir).doing("create the directory", dir)?;
    clap_mangen::generate_to(command(), dir).doing("write to", dir)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command(), "cni-installer", dir)
            .doing("write to", dir)?;
    }
    Ok(())
}
