//! The command line of a systemd service, for the runtimes that take their folders from flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::files::SettingsReader;
use crate::sys::base_name;

/// The first has the last word.
const UNIT_DIRS: [&str; 4] = [
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

pub struct CommandLine {
    /// The unit or the drop-in that sets it.
    pub file: PathBuf,
    words: Vec<String>,
}

impl CommandLine {
    pub fn of(files: &mut SettingsReader<'_>, unit: &str) -> Option<Self> {
        let places = UNIT_DIRS.map(|dir| Path::new(dir).join(unit));
        let main = places.iter().find(|place| files.exists(place))?;
        let mut drop_ins = BTreeMap::new();
        for place in places.iter().rev() {
            for file in files.expand(&place.with_added_extension("d").join("*.conf")) {
                drop_ins.insert(base_name(&file), file);
            }
        }

        let mut last_first = drop_ins.values().rev().chain([main]);
        last_first.find_map(|file| Self::parse(file, &files.text(file)?))
    }

    fn parse(file: &Path, text: &str) -> Option<Self> {
        let lines: Vec<&str> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.starts_with(['#', ';']))
            .collect();
        let joined = lines.join("\n").replace("\\\n", " ");
        let command = joined
            .lines()
            .filter_map(|line| line.split_once('='))
            .rfind(|(key, _)| key.trim() == "ExecStart")?
            .1;
        let words = command
            .split_whitespace()
            .map(|word| word.replace(['"', '\''], ""));
        Some(Self {
            file: file.into(),
            words: words.collect(),
        })
    }

    /// The last value of a flag, unless it comes from a variable, which is not looked up.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let value_at = |place: usize| match self.words[place].strip_prefix(name)? {
            "" => self.words.get(place + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        };
        let value = (0..self.words.len()).rev().find_map(value_at)?;
        (!value.is_empty() && !value.contains('$')).then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_found_however_it_is_written() {
        for (text, value) in [
            ("ExecStart=/bin/x --dir=/a", Some("/a")),
            (
                "ExecStart=/bin/x \\\n\t'--dir' \\\n\t'/a' \\\n\n",
                Some("/a"),
            ),
            (
                "ExecStart=\nExecStart=/bin/x --dir /a --dir=\"/b\"",
                Some("/b"),
            ),
            (
                "ExecStart=/bin/x --dirs=/a\n#ExecStart=/bin/x --dir=/b",
                None,
            ),
            ("ExecStart=/bin/x --dir=${DIR}", None),
        ] {
            let command = CommandLine::parse(Path::new(""), text).unwrap();
            assert_eq!(command.flag("--dir"), value, "{text}");
        }
    }
}
