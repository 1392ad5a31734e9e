//! Names the sources of plugins. The record stores each of these types as its text.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::release_tag::Version;
use crate::sys::Digest;

/// The text of `Origin::Local`.
const LOCAL: &str = "file";
/// Stands between the name and the digest in the text of `Origin::Earlier`.
const EARLIER: char = '@';

/// An upstream project whose releases we know. Its name also starts its flags.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Project {
    /// containernetworking/plugins
    Plugins,
    /// flannel-io/cni-plugin
    Flannel,
}

/// The name of a source of plugins in the settings. The upstream projects sort first.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "String")]
pub enum SourceName {
    Upstream(Project),
    /// A source that the operator declares in a `[source.NAME]` table.
    Further(String),
}

/// Where a plugin came from. All but `Local` are keys of a generation's `sources`.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(from = "String", into = "String")]
pub enum Origin {
    /// Stored as `file`. The plugin came from `--plugin`, or is a leftover whose source is unknown.
    Local,
    /// Stored as `NAME`. The plugin came from a source that the settings declare.
    Declared(SourceName),
    /// Stored as `NAME@DIGEST`. The plugin came from an archive that the settings have ceased to
    /// declare, and stays because a config needs it.
    Earlier {
        name: SourceName,
        short_digest: String,
    },
}

impl Project {
    /// Returns the release to install if neither the settings nor the record name one.
    pub fn default_version(self) -> Version {
        match self {
            Self::Plugins => Version::new([1, 9, 1], ""),
            Self::Flannel => Version::new([1, 9, 1], "-flannel3"),
        }
    }
}

impl Origin {
    pub const PLUGINS: Self = Self::Declared(SourceName::Upstream(Project::Plugins));
    pub const FLANNEL: Self = Self::Declared(SourceName::Upstream(Project::Flannel));

    /// Returns the name that the source is, or was, declared under. A local file has none.
    pub fn name(&self) -> Option<&SourceName> {
        match self {
            Self::Local => None,
            Self::Declared(name) | Self::Earlier { name, .. } => Some(name),
        }
    }

    /// Returns true if this is a `[source.NAME]` table that is still declared.
    pub fn is_declared_source_table(&self) -> bool {
        matches!(self, Self::Declared(SourceName::Further(_)))
    }

    /// Returns the origin that a plugin gets once the settings stop declaring its archive, whose
    /// digest is `archive`. A local file stays local.
    pub fn as_earlier(&self, archive: Digest) -> Self {
        match self.name() {
            None => Self::Local,
            Some(name) => Self::Earlier {
                name: name.clone(),
                short_digest: archive.short(),
            },
        }
    }
}

impl From<&str> for SourceName {
    fn from(text: &str) -> Self {
        match text.parse() {
            Ok(project) => Self::Upstream(project),
            Err(_) => Self::Further(text.into()),
        }
    }
}

impl From<String> for Origin {
    fn from(text: String) -> Self {
        match text.split_once(EARLIER) {
            Some((name, short_digest)) => Self::Earlier {
                name: name.into(),
                short_digest: short_digest.into(),
            },
            None if text == LOCAL => Self::Local,
            None => Self::Declared(text.as_str().into()),
        }
    }
}

impl From<Project> for Origin {
    fn from(project: Project) -> Self {
        Self::Declared(SourceName::Upstream(project))
    }
}

impl From<SourceName> for String {
    fn from(name: SourceName) -> Self {
        name.to_string()
    }
}

impl From<Origin> for String {
    fn from(origin: Origin) -> Self {
        origin.to_string()
    }
}

impl fmt::Display for SourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Upstream(project) => project.fmt(f),
            Self::Further(name) => name.fmt(f),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => LOCAL.fmt(f),
            Self::Declared(name) => name.fmt(f),
            Self::Earlier { name, short_digest } => write!(f, "{name}{EARLIER}{short_digest}"),
        }
    }
}

/// Origins sort by their text, which is the order in which every release writes the record's
/// archives.
impl Ord for Origin {
    fn cmp(&self, other: &Self) -> Ordering {
        self.to_string().cmp(&other.to_string())
    }
}

impl PartialOrd for Origin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_read_from_its_text_and_written_the_same() {
        let earlier = Origin::Earlier {
            name: SourceName::Upstream(Project::Plugins),
            short_digest: "0123456789ab".into(),
        };
        for (text, origin) in [
            ("file", Origin::Local),
            ("plugins", Origin::PLUGINS),
            ("flannel", Origin::FLANNEL),
            ("kuma", Origin::Declared(SourceName::Further("kuma".into()))),
            ("plugins@0123456789ab", earlier),
        ] {
            assert_eq!(Origin::from(text.to_owned()), origin);
            assert_eq!(origin.to_string(), text);
        }
    }
}
