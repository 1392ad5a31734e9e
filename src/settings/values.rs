//! The parser for each type of setting, and the small types that only settings have. The rows of
//! `table.rs` name these functions.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use strum::VariantNames;

use super::location::Location;
use super::raw::{
    ItemKind, Parsed, RawContent, RawSetting, check_count, check_glob_size, split_list,
};
pub use super::source::parse as sources;
use crate::cni::{self, Variables, Version};
use crate::sys::checksum::{self, Checksum};
use crate::sys::{Arch, Globs, Root, is_file_name};

const MAX_NETWORKS: usize = 100;
const MAX_LOCAL_PLUGINS: usize = 1000;
/// Longer durations are cut to this, which keeps sums of instants and durations far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// Whether output is written for people or for programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum OutputFormat {
    #[default]
    Text,
    Json,
}

/// The value of `--trial`: whether a config is tried on a throwaway pod before it is published.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum TrialMode {
    /// Run the trial where that is possible.
    #[default]
    Auto,
    /// Treat a trial that cannot be run as an error.
    Require,
    Off,
}

/// The value of `--peer-check`: whether other nodes are probed.
#[derive(Clone, Copy, Debug, strum::EnumString, PartialEq)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum PeerCheck {
    Off,
    /// Probe them, and report the result.
    Report,
    /// Probe them, and let the result hold a rollout.
    Gate,
}

/// A path of the node, as a setting gives it. A relative path starts where it was written or, under
/// `--root`, at that root. Both readings are kept, since `--root` is a setting too.
#[derive(Clone, Debug, PartialEq)]
pub struct NodePath {
    /// The path if there is no `--root`.
    on_host: PathBuf,
    /// The path as the node names it if there is a `--root`.
    under_root: PathBuf,
}

impl NodePath {
    /// Returns the absolute node path that applies with this `root`. The root is not put in front.
    pub fn within(&self, root: &Root) -> PathBuf {
        if root.is_host() {
            self.on_host.clone()
        } else {
            self.under_root.clone()
        }
    }
}

/// Parses the path of a file or directory of the node.
pub fn node_path(raw: &RawSetting) -> Parsed<NodePath> {
    raw.parse_one(|text, base| {
        let on_host = without_parent_components(&base.join(text));
        if on_host.to_str().is_none() {
            return Err("the path is not valid UTF-8");
        }
        Ok(NodePath {
            on_host,
            under_root: without_parent_components(&Path::new("/").join(text)),
        })
    })
}

/// Resolves each `..` by dropping the component before it, without looking at the disk. The path
/// then stays under the root, and compares equal to other spellings of itself.
fn without_parent_components(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    plain
}

/// Parses the path of an input file, to which `--root` does not apply.
pub fn input_path(raw: &RawSetting) -> Parsed<PathBuf> {
    raw.parse_one(parse_file_path)
}

/// Parses the list of files for `--network`.
pub fn networks(raw: &RawSetting) -> Parsed<Vec<PathBuf>> {
    let files = raw.parse_list(parse_file_path)?;
    check_count(files.len(), MAX_NETWORKS, "networks")?;
    Ok(files)
}

/// Joins `text` to `base`, but refuses what looks like a URL or inline JSON unless such a file
/// exists. A later error would repeat that text as a path, credentials and all.
fn parse_file_path(text: &str, base: &Path) -> Result<PathBuf, &'static str> {
    let is_no_path = text.contains("://") || text.starts_with('{');
    if is_no_path && !base.join(text).exists() {
        Err("expected the path of a file, not a URL or its content")
    } else {
        Ok(base.join(text).components().collect())
    }
}

/// Parses `--var`, from `NAME=VALUE` items or from a table. A name may be repeated only with the
/// same value.
pub fn variables(raw: &RawSetting) -> Parsed<Variables> {
    const EXPECTED: &str = "expected NAME=VALUE, with a name of letters, digits and _";
    let mut pairs: Vec<(String, String)> = Vec::new();
    match &raw.value {
        RawContent::Table(fields) => {
            for (name, value) in fields {
                pairs.push((
                    name.clone(),
                    value
                        .parse_list(|text, _| Parsed::Ok(text.to_owned()))?
                        .join(","),
                ));
            }
        }
        RawContent::Texts(items) => {
            for item in items.iter().filter(|item| !item.is_empty()) {
                let (name, value) = item.split_once('=').ok_or(EXPECTED)?;
                pairs.push((name.trim().into(), value.into()));
            }
        }
    }

    let mut variables = Variables::new();
    for (name, value) in pairs {
        if !cni::is_variable_name(&name) {
            return Err(EXPECTED.into());
        }
        if variables
            .insert(name.clone(), value.clone())
            .is_some_and(|other| other != value)
        {
            return Err(format!("it gives {name} two values"));
        }
    }
    check_count(variables.len(), cni::MAX_VARIABLES, "variables")?;
    Ok(variables)
}

/// Parses `true` or `false`, also spelled `1`, `yes`, `on` and `0`, `no`, `off`.
pub fn switch(raw: &RawSetting) -> Parsed<bool> {
    raw.parse_one(|text, _| match text.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    })
}

/// Parses `text` or `json`. If several are given, the last wins.
pub fn format(raw: &RawSetting) -> Parsed<OutputFormat> {
    raw.parse_last(|text, _| text.parse().or(Err("expected text or json")))
}

pub fn trial_mode(raw: &RawSetting) -> Parsed<TrialMode> {
    raw.parse_one(|text, _| text.parse().or(Err("expected auto, require or off")))
}

pub fn peer_check(raw: &RawSetting) -> Parsed<PeerCheck> {
    raw.parse_one(|text, _| text.parse().or(Err("expected off, report or gate")))
}

pub fn version(raw: &RawSetting) -> Parsed<Version> {
    raw.parse_one(|text, _| text.parse::<Version>())
}

/// Parses a list of SHA-256 digests, each in any form that a checksum file may have.
pub fn pins(raw: &RawSetting) -> Parsed<Vec<Checksum>> {
    let lists =
        raw.parse_list(|text, _| checksum::parse(text).map_err(|reason| format!("it {reason}")))?;
    Ok(lists.concat())
}

pub fn location(raw: &RawSetting) -> Parsed<Location> {
    raw.parse_one(Location::parse)
}

pub fn locations(raw: &RawSetting) -> Parsed<Vec<Location>> {
    raw.parse_list(Location::parse)
}

/// Parses a list of names or globs, within the limit on their size.
pub fn globs(raw: &RawSetting) -> Parsed<Globs> {
    let patterns = raw.parse_list(|text, _| Parsed::Ok(text.to_owned()))?;
    check_glob_size(&patterns)?;
    Globs::try_from(patterns).map_err(|error| error.to_string())
}

/// Parses the globs of `--remove`, and refuses likely slips such as a directory or a wrong
/// separator. A slip would match nothing, and so leave a plugin on the node unnoticed.
pub fn removals(raw: &RawSetting) -> Parsed<Globs> {
    raw.parse_list(|text, base| {
        if matches!(text, "true" | "false") {
            Err("expected the plugins' names; this is no switch")
        } else if split_list(text, ItemKind::Words, base).len() > 1 {
            Err("expected each name in quotes of its own")
        } else if text.contains('/') {
            Err("expected a plugin's name or a glob, with no directory")
        } else if text.contains(|character: char| {
            character.is_whitespace() || matches!(character, ';' | '"' | '\'')
        }) {
            Err("expected names or globs with commas between them, and no quotes")
        } else {
            Ok(())
        }
    })?;
    globs(raw)
}

/// Parses a file name that has no directory and ends in `.conflist`.
pub fn conflist_name(raw: &RawSetting) -> Parsed<String> {
    raw.parse_one(|text, _| {
        if !is_file_name(text) {
            return Err("expected a file name, with no directory");
        }
        if !text.ends_with(".conflist") {
            return Err(
                "the name must end in .conflist, or the runtime will not read it as a list",
            );
        }
        Ok(text.into())
    })
}

/// Parses an octal file mode, which must let the owner read the file.
pub fn mode(raw: &RawSetting) -> Parsed<u32> {
    raw.parse_one(
        |text, _| match u32::from_str_radix(text.trim_start_matches("0o"), 8) {
            Ok(mode) if mode <= 0o777 && mode & 0o400 != 0 => Ok(mode),
            _ => Err("expected an octal mode that its owner can read, such as 0644"),
        },
    )
}

/// Parses `--plugin`, from `NAME=PATH` items or from a table of paths by name. A name may be
/// repeated only with the same path.
pub fn local_plugins(raw: &RawSetting) -> Parsed<BTreeMap<String, PathBuf>> {
    const EXPECTED: &str = "expected NAME=PATH, such as flannel=/tmp/flannel-amd64";
    let pairs = match &raw.value {
        RawContent::Table(fields) => fields
            .iter()
            .map(|(name, path)| Ok((name.clone(), input_path(path)?)))
            .collect::<Parsed<_>>()?,
        RawContent::Texts(_) => raw.parse_list(|text, base| match text.split_once('=') {
            Some((name, path)) if !path.trim().is_empty() => {
                Ok((name.trim().to_owned(), parse_file_path(path.trim(), base)?))
            }
            _ => Err(EXPECTED),
        })?,
    };

    let mut plugins = BTreeMap::new();
    for (name, path) in pairs {
        if !is_file_name(&name) {
            return Err(EXPECTED.into());
        }
        if plugins
            .insert(name.clone(), path.clone())
            .is_some_and(|other| other != path)
        {
            return Err(format!("it names two files for {name}"));
        }
    }
    check_count(plugins.len(), MAX_LOCAL_PLUGINS, "plugins")?;
    Ok(plugins)
}

/// Parses a duration such as `30s` or `5m`. A bare number is seconds.
pub fn duration(raw: &RawSetting) -> Parsed<Duration> {
    raw.parse_last(|text, _| {
        let parsed = text
            .parse()
            .map(Duration::from_secs)
            .or_else(|_| humantime::parse_duration(text));
        parsed
            .map(|duration| duration.min(MAX_DURATION))
            .or(Err("expected a duration, such as 30s or 5m"))
    })
}

/// Parses a duration that must be above zero.
pub fn interval(raw: &RawSetting) -> Parsed<Duration> {
    let interval = duration(raw)?;
    if interval.is_zero() {
        Err("expected a duration above zero, such as 60s".into())
    } else {
        Ok(interval)
    }
}

/// Parses an address to listen on. `:PORT` means every IPv4 address, and `localhost:PORT` means
/// 127.0.0.1.
pub fn address(raw: &RawSetting) -> Parsed<SocketAddr> {
    raw.parse_last(|text, _| {
        let whole = match text.split_once(':') {
            Some(("", port)) => format!("{}:{port}", Ipv4Addr::UNSPECIFIED),
            Some(("localhost", port)) => format!("{}:{port}", Ipv4Addr::LOCALHOST),
            _ => text.into(),
        };
        whole.parse().or(Err(
            "expected an address and port, such as 127.0.0.1:9740, [::]:9740 or :9740",
        ))
    })
}

/// Parses the name of a Kubernetes Node, and turns it to lower case.
pub fn node_name(raw: &RawSetting) -> Parsed<String> {
    raw.parse_one(|text, _| {
        let is_name = text.starts_with(|character: char| character.is_ascii_alphanumeric())
            && text
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-.".contains(character));
        if is_name {
            Ok(text.to_lowercase())
        } else {
            Err("expected the name of a Kubernetes Node")
        }
    })
}

/// Parses a list of architectures. Each may start with `linux/`, as an image's platform does.
pub fn architectures(raw: &RawSetting) -> Parsed<Vec<Arch>> {
    let expected = format!("expected one of {}", Arch::VARIANTS.join(", "));
    raw.parse_list(|text, _| text.trim_start_matches("linux/").parse().or(Err(&expected)))
}
