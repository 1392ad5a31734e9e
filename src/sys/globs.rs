//! Lists of names or globs, as `--skip` and `--keep-config` take.

use globset::{Glob, GlobSet};
use serde::{Deserialize, Serialize};

/// A sorted set of glob patterns. It is stored and compared by the text of the patterns.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Globs {
    patterns: Vec<String>,
    set: GlobSet,
}

impl Globs {
    /// Returns true if any pattern matches `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.set.is_match(name)
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Returns a copy with one more pattern, which matches exactly `name`.
    pub fn with_name(&self, name: &str) -> Self {
        let patterns = [self.patterns(), &[globset::escape(name)]].concat();
        // An escaped name is always a valid glob.
        patterns.try_into().unwrap_or_else(|_| self.clone())
    }

    /// Returns the first pattern of `other` that both sets name: either `self` has the same
    /// pattern, or it is a plain name that `self` matches. Two different globs that merely overlap
    /// do not count.
    pub fn first_shared_name<'a>(&self, other: &'a Self) -> Option<&'a String> {
        other.patterns.iter().find(|pattern| {
            let is_plain = !pattern.contains(['*', '?', '[', '{']);
            self.patterns.contains(pattern) || (is_plain && self.matches(pattern))
        })
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }
}

impl TryFrom<Vec<String>> for Globs {
    type Error = globset::Error;

    fn try_from(mut patterns: Vec<String>) -> Result<Self, Self::Error> {
        patterns.sort();
        patterns.dedup();
        let globs: Result<Vec<Glob>, _> =
            patterns.iter().map(|pattern| Glob::new(pattern)).collect();
        Ok(Self {
            set: GlobSet::new(globs?)?,
            patterns,
        })
    }
}

impl From<Globs> for Vec<String> {
    fn from(globs: Globs) -> Self {
        globs.patterns
    }
}

impl PartialEq for Globs {
    fn eq(&self, other: &Self) -> bool {
        self.patterns == other.patterns
    }
}
