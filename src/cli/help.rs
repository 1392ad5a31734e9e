//! The short help of each command. `-h` fits a screen: it has the flags that most jobs need, and
//! examples. `--help` has every flag.

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, Command};

pub const FIRST_STEPS: &str = "\
Examples:
  sudo cni-installer install   # the plugins and, by default, flannel's config
  sudo cni-installer doctor    # find out why pods have no network

`cni-installer COMMAND -h` shows a command's main flags, and `--help` all.";

const ABOUT_SETTINGS: &str = "\
Most flags can also be a variable (CNI_INSTALLER_BIN_DIR) or a key in the settings file (bin-dir). \
A flag wins over a variable, and a variable over the file. Repeat a flag, or use commas, to give a \
list. Add =false to turn a switch off.

The node remembers its settings, so a run changes only those that you name. An empty value, as in \
--skip= or --mirror=, clears one.

Exit status: 0 done, 1 failed, 2 bad flags or settings, 3 status or doctor found a problem.";

/// What to type in place of a command or a flag that people guess.
const GUESSES: &[(&[&str], &str)] = &[
    (
        &["upgrade", "update", "--version"],
        "to choose the plugins' release, run `install --plugins-version TAG`",
    ),
    (&["undo", "revert"], "`rollback` undoes the last change"),
    (
        &["remove", "delete"],
        "`uninstall` removes all that was installed",
    ),
    (
        &["repair", "fix"],
        "`install` repairs the node once, and `watch` keeps it repaired",
    ),
    (
        &["list", "show", "verify"],
        "`status` shows what is installed, and whether it is intact",
    ),
    (
        &["--mtu"],
        "edit \"mtu\" in your config and install that again; with flannel, set \"MTU\" under \"Backend\" in its net-conf.json",
    ),
];

/// Returns the flags that `-h` shows for a command, in that order, and its examples.
fn main_flags_and_examples(command: &str) -> Option<(&'static str, [&'static str; 2])> {
    Some(match command {
        "install" => (
            "plugins-version mirror plugins-sha256 flannel-sha256 conflist conflist-name no-conflist network if-missing conf-dir dry-run force",
            [
                "install --no-conflist --if-missing '*' # only the plugins, beside Calico",
                "install --no-conflist --network FILE --conf-dir /opt/cni/config # a network for Nomad",
            ],
        ),
        "watch" => (
            "config plugins-version mirror plugins-sha256 conflist no-conflist listen peer-check log-format",
            [
                "watch # keep the node repaired",
                "watch --listen 127.0.0.1:9740 # also serve metrics",
            ],
        ),
        "check" => (
            "config conflist plugins-version mirror arch offline output",
            [
                "check --config config.toml # check a settings file",
                "check --conflist net.conflist # try a config on a pod",
            ],
        ),
        "status" => (
            "output verbose root",
            [
                "status # exits 3 if something is wrong",
                "status -o json # for scripts",
            ],
        ),
        "doctor" => (
            "verbose output peer-check root",
            [
                "doctor # the verdict, then each cause and its remedy",
                "doctor -v # also all that was checked",
            ],
        ),
        "history" => ("last output root", ["history", "history --last 5"]),
        "originals" => (
            "discard sha256 output root",
            [
                "originals",
                "originals /etc/cni/net.d/05-old.conf >05-old.conf",
            ],
        ),
        "rollback" => (
            "dry-run force output root",
            [
                "rollback --dry-run # see what would be undone",
                "rollback # a second one redoes the change",
            ],
        ),
        "uninstall" => (
            "restore dry-run force output root",
            [
                "uninstall # leaves the plugins that another network needs",
                "uninstall --restore # back to before the first install",
            ],
        ),
        "fetch" => (
            "to arch plugins-version flannel-version mirror",
            [
                "fetch --to mirror",
                "fetch --to mirror --arch amd64,arm64 --plugins-version v1.9.1",
            ],
        ),
        _ => return None,
    })
}

/// Puts a command's main flags first, hides the others from `-h`, and adds its examples.
pub fn shorten(command: Command) -> Command {
    let Some((flags, examples)) = main_flags_and_examples(command.get_name()) else {
        return command;
    };
    let arrange = |arg: Arg| match flags.split(' ').position(|name| arg.get_id() == name) {
        Some(place) => with_short_help(arg).help_heading(None).display_order(place),
        None if arg.is_positional() => arg,
        None => arg.hide_short_help(true),
    };
    let with_comment_above = |example: &str| match example.split_once('#') {
        Some((words, comment)) => format!("  #{comment}\n  cni-installer {}", words.trim()),
        None => format!("  cni-installer {example}"),
    };
    let examples = examples.map(with_comment_above).join("\n");
    command
        .mut_args(arrange)
        .after_help(format!("Examples:\n{examples}"))
        .after_long_help(format!("Examples:\n{examples}\n\n{ABOUT_SETTINGS}"))
}

/// Keeps a flag's first sentence for `-h`, and leaves the rest and its default to `--help`.
fn with_short_help(arg: Arg) -> Arg {
    let full = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let end = full.find(". ").or(full.find(" [default"));
    let short = full[..end.unwrap_or(full.len())].to_owned();
    arg.help(short).long_help(full)
}

/// If `error` is about a command or a flag that people guess, replaces clap's tips, which go by
/// spelling, with what to type instead.
pub fn advise_on_guess(mut error: clap::Error) -> clap::Error {
    let unknown = error
        .get(ContextKind::InvalidSubcommand)
        .or(error.get(ContextKind::InvalidArg));
    let typed = unknown.map(ToString::to_string).unwrap_or_default();
    if let Some((_, tip)) = GUESSES
        .iter()
        .find(|(guesses, _)| guesses.contains(&&*typed))
    {
        error.remove(ContextKind::SuggestedSubcommand);
        error.remove(ContextKind::SuggestedArg);
        error.insert(
            ContextKind::Suggested,
            ContextValue::StyledStrs(vec![(*tip).into()]),
        );
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_short_help_fits_a_screen_and_its_flags_and_examples_are_real() {
        let program = crate::cli::args::command();
        for command in program
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
        {
            let (flags, examples) = main_flags_and_examples(command.get_name()).unwrap();
            let help = command.clone().render_help().to_string();
            assert!(help.lines().count() <= 24, "{help}");
            assert!(help.lines().all(|line| line.len() <= 80), "{help}");
            for flag in flags.split(' ') {
                assert!(help.contains(&format!("--{flag}")), "{flag}: {help}");
            }
            for example in examples {
                let words = example.split(['#', '>']).next().unwrap().split_whitespace();
                let line = ["cni-installer"].into_iter().chain(words);
                program.clone().try_get_matches_from(line).unwrap();
            }
        }
    }
}
