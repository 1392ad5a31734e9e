//! Reads the places where runtimes keep their settings: TOML files, and the command lines of
//! systemd services.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use globset::Glob;
use toml::{Table, Value};

use crate::sys::{Root, base_name, file, if_present, parent};

/// Reads settings files, and collects the problems that it meets instead of failing.
pub struct SettingsReader<'a> {
    pub root: &'a Root,
    /// A message for each file or directory that could not be read.
    pub unreadable: Vec<String>,
    /// Each file that is not valid TOML, and what is wrong in it. A runtime will not start with
    /// such a file.
    pub invalid: Vec<(PathBuf, String)>,
}

impl<'a> SettingsReader<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self {
            root,
            unreadable: Vec::new(),
            invalid: Vec::new(),
        }
    }

    /// Reads a file. Returns `None` if it is absent or unreadable, and notes the latter.
    fn bytes(&mut self, file: &Path) -> Option<Vec<u8>> {
        if_present(file::read(&self.root.follow(file)))
            .map_err(|cause| self.unreadable.push(format!("{}: {cause}", file.display())))
            .ok()?
    }

    /// Reads a file as text. Returns `None` if it is absent or unreadable, and notes the latter.
    pub fn text(&mut self, file: &Path) -> Option<String> {
        Some(String::from_utf8_lossy(&self.bytes(file)?).into())
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.root.follow(path.as_ref()).exists()
    }

    /// Reads a TOML file. Returns `None` if it is absent, unreadable or invalid, and notes the last
    /// two.
    pub fn table(&mut self, file: &Path) -> Option<Table> {
        let bytes = self.bytes(file)?;
        let parsed = toml::from_slice(&bytes).map_err(|error| {
            (
                file.into(),
                format!("is not valid TOML: {}", error.message()),
            )
        });
        parsed.map_err(|fault| self.invalid.push(fault)).ok()
    }

    /// Lists the paths that match `pattern`, which may have a glob in its last component only.
    pub fn expand(&mut self, pattern: &Path) -> Vec<PathBuf> {
        let Ok(glob) = Glob::new(&base_name(pattern)).map(|glob| glob.compile_matcher()) else {
            return Vec::new();
        };
        let names = self
            .root
            .list_dir(parent(pattern))
            .map_err(|error| self.unreadable.push(error.message));
        names
            .into_iter()
            .flatten()
            .filter(|name| glob.is_match(name))
            .map(|name| parent(pattern).join(name))
            .collect()
    }
}

/// Returns the paths in a TOML value that is one string or a list of strings. Empty strings are
/// left out.
pub fn paths(value: Option<&Value>) -> Vec<PathBuf> {
    let items = value.map_or(&[][..], |value| {
        value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
    });
    items
        .iter()
        .filter_map(Value::as_str)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .collect()
}

/// The directories of systemd's units. A file in an earlier one overrides its namesake in a later
/// one.
const UNIT_DIRS: [&str; 4] = [
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// The `ExecStart` of a systemd service, for the runtimes that take their directories from flags.
pub struct CommandLine {
    /// The unit or the drop-in that sets the command line.
    pub file: PathBuf,
    words: Vec<String>,
}

impl CommandLine {
    /// Reads the command line of the service `unit`, from the last drop-in that sets one, or else
    /// from the unit file. Returns `None` if there is no such unit.
    pub fn of_service(files: &mut SettingsReader<'_>, unit: &str) -> Option<Self> {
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

    /// Parses the last `ExecStart` in a unit file's text. Words are split at whitespace, and quotes
    /// are dropped.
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

    /// Returns the last value of the flag `name`, written as `--flag value` or `--flag=value`.
    /// Returns `None` if that value is empty or comes from a variable, which is not looked up.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let value_at = |index: usize| match self.words[index].strip_prefix(name)? {
            "" => self.words.get(index + 1).map(String::as_str),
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
