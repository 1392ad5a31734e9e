//! Release tags, such as `v1.9.1` and `v1.9.1-flannel3`.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

/// The words that mark a tag as coming before its release, earliest first.
const PRE_RELEASES: [&str; 7] = ["snapshot", "dev", "alpha", "beta", "pre", "preview", "rc"];

/// A release tag: three numbers and an optional suffix.
///
/// Tags are ordered as they are released: `v1.9.1-rc2`, `-rc10`, `v1.9.1`, `-flannel2`,
/// `-flannel10`. Of two tags that differ only in a `+build`, neither is the earlier.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Version {
    pub numbers: [u32; 3],
    /// The rest of the tag, with its leading `-` or `+`. It may be empty.
    suffix: String,
}

/// A run of letters or of digits in a suffix. They compare in the order of these variants.
#[derive(PartialEq, PartialOrd)]
enum SuffixPart {
    /// A word of `PRE_RELEASES`, by its index there.
    PreRelease(usize),
    /// The suffix has no more parts.
    End,
    Number(u64),
    /// Any other word marks a later build of the release, as `flannel` does.
    Word(String),
}

impl Version {
    pub fn new(numbers: [u32; 3], suffix: &str) -> Self {
        Self {
            numbers,
            suffix: suffix.into(),
        }
    }

    pub fn without_suffix(&self) -> Self {
        Self::new(self.numbers, "")
    }

    /// Splits the suffix into the runs of letters and digits by which tags are ordered. A `+build`
    /// is left out, and the last part is always `End`.
    fn suffix_parts(&self) -> Vec<SuffixPart> {
        let before_build = self.suffix.split('+').next().unwrap_or_default();
        let mut parts = Vec::new();
        for field in before_build.to_lowercase().split(['-', '.', '_']) {
            let runs = field
                .as_bytes()
                .chunk_by(|left, right| left.is_ascii_digit() == right.is_ascii_digit());
            parts.extend(runs.map(|run| SuffixPart::parse(&String::from_utf8_lossy(run))));
        }
        parts.push(SuffixPart::End);
        parts
    }
}

impl SuffixPart {
    fn parse(run: &str) -> Self {
        if let Some(place) = PRE_RELEASES.iter().position(|word| *word == run) {
            return Self::PreRelease(place);
        }
        run.parse()
            .map_or_else(|_| Self::Word(run.into()), Self::Number)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let key = |version: &Self| (version.numbers, version.suffix_parts());
        let order = key(self).partial_cmp(&key(other))?;
        (order.is_ne() || self == other).then_some(order)
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let (numbers, suffix) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
        let numbers: Option<Vec<u32>> = numbers.split('.').map(|part| part.parse().ok()).collect();
        // The suffix must be plain, because the tag becomes part of a path and a URL.
        let is_plain = suffix
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-+._".contains(character));
        match numbers.and_then(|numbers| numbers.try_into().ok()) {
            Some(numbers) if is_plain => Ok(Self::new(numbers, suffix)),
            _ => Err("expected a release tag with three numbers, such as v1.9.1".into()),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(f, "v{major}.{minor}.{patch}{}", self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffixes_are_ordered_as_they_are_released() {
        let tags = [
            "1.9.0-flannel1",
            "1.9.1-beta.3",
            "1.9.1-rc2",
            "1.9.1-RC.10",
            "1.9.1+build",
            "1.9.1-flannel2-rc1",
            "1.9.1-flannel2",
            "1.9.1-flannel10",
            "1.10.0-rc1",
        ];
        let versions = tags.map(|tag| tag.parse::<Version>().unwrap());
        for pair in versions.windows(2) {
            assert!(pair[0] < pair[1], "{pair:?}");
        }
    }

    #[test]
    fn tags_are_ordered_by_number_and_keep_their_suffix() {
        let parse = |text: &str| text.parse::<Version>();
        assert!(parse("1.10.0").unwrap() > parse("v1.9.1").unwrap());
        assert_eq!(
            parse("1.9.1-flannel3").unwrap().to_string(),
            "v1.9.1-flannel3"
        );
        for bad in ["latest", "1.9", "v1.9.1-../x", "1.2.3.4", ""] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
