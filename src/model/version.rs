//! Release tags, such as `v1.9.1` and `v1.9.1-flannel3`.

use std::fmt;
use std::str::FromStr;

/// Ordered by number, then by suffix.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Version {
    pub numbers: [u32; 3],
    suffix: String,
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
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let (numbers, suffix) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
        let numbers: Option<Vec<u32>> = numbers.split('.').map(|part| part.parse().ok()).collect();
        // The tag becomes part of a path and a URL.
        let is_plain = suffix
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-+._".contains(c));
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
