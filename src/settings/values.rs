//! The parser of each type of setting.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use strum::VariantNames;

use super::location::Location;
use super::raw::{GivenValue, ItemKind, Parsed, RawSetting, check_count, check_globs, split_list};
pub use super::source::parse as sources;
use crate::cni::{self, Variables, Version};
use crate::sys::checksum::{self, Checksum};
use crate::sys::{Arch, Globs, Root, is_file_name};

const MAX_NETWORKS: usize = 100;
const MAX_LOCAL_PLUGINS: usize = 1000;
/// Keeps sums of instants and durations far from overflow.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum OutputFormat {
    #[default]
    Text,
    Json,
}

/// `--trial`.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum TrialMode {
    #[default]
    Auto,
    Require,
    Off,
}

/// `--peer-check`.
#[derive(Clone, Copy, Debug, strum::EnumString, PartialEq)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum PeerCheck {
    Off,
    Report,
    Gate,
}

/// A path of the node. A relative one starts where it was written or, under `--root`, at that root.
#[derive(Clone, Debug, PartialEq)]
pub struct NodePath {
    on_host: PathBuf,
    under_root: PathBuf,
}

impl NodePath {
    pub fn within(&self, root: &Root) -> PathBuf {
        if root.is_host() {
            self.on_host.clone()
        } else {
            self.under_root.clone()
        }
    }
}

pub fn node_path(given: &GivenValue) -> Parsed<NodePath> {
    given.one(|text, base| {
        let on_host = without_climbing(&base.join(text));
        if on_host.to_str().is_none() {
            return Err("the path is not valid UTF-8");
        }
        Ok(NodePath {
            on_host,
            under_root: without_climbing(&Path::new("/").join(text)),
        })
    })
}

/// With no `..`, a path stays under the root and compares equal to itself.
fn without_climbing(path: &Path) -> PathBuf {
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

pub fn input_path(given: &GivenValue) -> Parsed<PathBuf> {
    given.one(file_name)
}

pub fn networks(given: &GivenValue) -> Parsed<Vec<PathBuf>> {
    let files = given.list(file_name)?;
    check_count(files.len(), MAX_NETWORKS, "networks")?;
    Ok(files)
}

/// A later error would repeat it as a path, credentials and all.
fn file_name(text: &str, base: &Path) -> Result<PathBuf, &'static str> {
    let is_no_path = text.contains("://") || text.starts_with('{');
    if is_no_path && !base.join(text).exists() {
        Err("expected the path of a file, not a URL or its content")
    } else {
        Ok(base.join(text))
    }
}

/// `NAME=VALUE` items, or a table.
pub fn variables(given: &GivenValue) -> Parsed<Variables> {
    const EXPECTED: &str = "expected NAME=VALUE, with a name of letters, digits and _";
    let mut pairs: Vec<(String, String)> = Vec::new();
    match &given.value {
        RawSetting::Table(fields) => {
            for (name, value) in fields {
                pairs.push((
                    name.clone(),
                    value.list(|text, _| Parsed::Ok(text.to_owned()))?.join(","),
                ));
            }
        }
        RawSetting::Texts(items) => {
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

pub fn switch(given: &GivenValue) -> Parsed<bool> {
    given.one(|text, _| match text.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    })
}

pub fn format(given: &GivenValue) -> Parsed<OutputFormat> {
    given.last(|text, _| text.parse().or(Err("expected text or json")))
}

pub fn trial_mode(given: &GivenValue) -> Parsed<TrialMode> {
    given.one(|text, _| text.parse().or(Err("expected auto, require or off")))
}

pub fn peer_check(given: &GivenValue) -> Parsed<PeerCheck> {
    given.one(|text, _| text.parse().or(Err("expected off, report or gate")))
}

pub fn version(given: &GivenValue) -> Parsed<Version> {
    given.one(|text, _| text.parse::<Version>())
}

pub fn pins(given: &GivenValue) -> Parsed<Vec<Checksum>> {
    let lists =
        given.list(|text, _| checksum::parse(text).map_err(|reason| format!("it {reason}")))?;
    Ok(lists.concat())
}

pub fn location(given: &GivenValue) -> Parsed<Location> {
    given.one(Location::parse)
}

pub fn locations(given: &GivenValue) -> Parsed<Vec<Location>> {
    given.list(Location::parse)
}

pub fn globs(given: &GivenValue) -> Parsed<Globs> {
    let patterns = given.list(|text, _| Parsed::Ok(text.to_owned()))?;
    check_globs(&patterns)?;
    Globs::try_from(patterns).map_err(|error| error.to_string())
}

/// A slip here would match nothing, and leave a plugin on the node unnoticed.
pub fn removals(given: &GivenValue) -> Parsed<Globs> {
    given.list(|text, base| {
        if matches!(text, "true" | "false") {
            Err("expected the plugins' names; this is no switch")
        } else if split_list(text, ItemKind::Words, base).len() > 1 {
            Err("expected each name in quotes of its own")
        } else if text.contains('/') {
            Err("expected a plugin's name or a glob, with no directory")
        } else if text.contains(|c: char| c.is_whitespace() || matches!(c, ';' | '"' | '\'')) {
            Err("expected names or globs with commas between them, and no quotes")
        } else {
            Ok(())
        }
    })?;
    globs(given)
}

pub fn conflist_name(given: &GivenValue) -> Parsed<String> {
    given.one(|text, _| {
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

pub fn mode(given: &GivenValue) -> Parsed<u32> {
    given.one(
        |text, _| match u32::from_str_radix(text.trim_start_matches("0o"), 8) {
            Ok(mode) if mode <= 0o777 && mode & 0o400 != 0 => Ok(mode),
            _ => Err("expected an octal mode that its owner can read, such as 0644"),
        },
    )
}

/// `NAME=PATH` items, or a table of paths by name.
pub fn local_plugins(given: &GivenValue) -> Parsed<BTreeMap<String, PathBuf>> {
    const EXPECTED: &str = "expected NAME=PATH, such as flannel=/tmp/flannel-amd64";
    let pairs = match &given.value {
        RawSetting::Table(fields) => fields
            .iter()
            .map(|(name, path)| Ok((name.clone(), input_path(path)?)))
            .collect::<Parsed<_>>()?,
        RawSetting::Texts(_) => given.list(|text, base| match text.split_once('=') {
            Some((name, path)) if !path.trim().is_empty() => {
                Ok((name.trim().to_owned(), file_name(path.trim(), base)?))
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

pub fn duration(given: &GivenValue) -> Parsed<Duration> {
    given.last(|text, _| {
        let parsed = text
            .parse()
            .map(Duration::from_secs)
            .or_else(|_| humantime::parse_duration(text));
        parsed
            .map(|duration| duration.min(LONGEST))
            .or(Err("expected a duration, such as 30s or 5m"))
    })
}

pub fn interval(given: &GivenValue) -> Parsed<Duration> {
    let interval = duration(given)?;
    if interval.is_zero() {
        Err("expected a duration above zero, such as 60s".into())
    } else {
        Ok(interval)
    }
}

pub fn address(given: &GivenValue) -> Parsed<SocketAddr> {
    given.last(|text, _| {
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

pub fn node_name(given: &GivenValue) -> Parsed<String> {
    given.one(|text, _| {
        let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        if is_name {
            Ok(text.to_lowercase())
        } else {
            Err("expected the name of a Kubernetes Node")
        }
    })
}

pub fn architectures(given: &GivenValue) -> Parsed<Vec<Arch>> {
    let expected = format!("expected one of {}", Arch::VARIANTS.join(", "));
    given.list(|text, _| text.trim_start_matches("linux/").parse().or(Err(&expected)))
}
