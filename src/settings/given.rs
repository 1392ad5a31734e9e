//! A setting as it was written, before its type is known.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::location::Location;

pub const HIDDEN: &str = "<hidden>";

/// The error says what was expected, and never repeats the value, which may be a secret.
pub type Parsed<T> = Result<T, String>;

#[derive(Clone, Debug)]
pub struct GivenValue {
    pub value: RawSetting,
    /// Names the flag, variable or key in an error.
    pub origin: String,
    /// Where its relative paths start.
    pub base: PathBuf,
}

#[derive(Clone, Debug)]
pub enum RawSetting {
    /// One for each use of a flag, or each item of a list.
    Texts(Vec<String>),
    /// Only the settings file has tables.
    Table(Vec<(String, GivenValue)>),
}

impl GivenValue {
    /// The value for people, without what may be a credential: parts of a URL, and all after the
    /// first `=` if `is_secret`. A table gives a text for each of its fields.
    pub fn shown(&self, is_secret: bool) -> Vec<String> {
        let show = |text: &String| match Location::parse(text, Path::new("")) {
            Ok(location @ Location::Remote(_)) => location.to_string(),
            _ if text.contains("://") && text.contains(['@', '?']) => HIDDEN.into(),
            _ => text.clone(),
        };
        let fields = match &self.value {
            RawSetting::Texts(texts) if is_secret => {
                // After a comma, what looks like the next name may be the rest of a value.
                let first = texts.iter().find_map(|text| text.split_once('='));
                return Vec::from_iter(first.map(|(name, _)| format!("{name}={HIDDEN}")));
            }
            RawSetting::Texts(texts) => {
                // A comma in a query string makes its tail look like one more item.
                let first_query = texts
                    .iter()
                    .position(|text| text.contains("://") && text.contains('?'));
                let (sure, doubtful) =
                    texts.split_at(first_query.map_or(texts.len(), |place| place + 1));
                return sure
                    .iter()
                    .chain(doubtful.iter().filter(|text| text.contains("://")))
                    .map(show)
                    .collect();
            }
            RawSetting::Table(fields) => fields,
        };

        let mut shown = Vec::new();
        for (name, given) in fields {
            match given.value {
                _ if is_secret => shown.push(format!("{name}={HIDDEN}")),
                RawSetting::Texts(_) => {
                    shown.push(format!("{name}={}", given.shown(false).join(",")))
                }
                RawSetting::Table(_) => shown.extend(
                    given
                        .shown(false)
                        .iter()
                        .map(|field| format!("{name}.{field}")),
                ),
            }
        }
        shown
    }

    /// The items of a list.
    pub fn list<T, E: Display>(
        &self,
        parse: impl Fn(&str, &Path) -> Result<T, E>,
    ) -> Parsed<Vec<T>> {
        let RawSetting::Texts(texts) = &self.value else {
            return Err("expected values in quotes, not a table".into());
        };
        let texts = texts.iter().filter(|text| !text.is_empty());
        texts
            .map(|text| parse(text, &self.base).map_err(|reason| reason.to_string()))
            .collect()
    }

    /// The value of a setting that is no list.
    pub fn one<T, E: Display>(&self, parse: impl Fn(&str, &Path) -> Result<T, E>) -> Parsed<T> {
        let mut texts = self.list(|text, _| Parsed::Ok(text.to_owned()))?;
        texts.dedup();
        match &texts[..] {
            [text] => parse(text, &self.base).map_err(|reason| reason.to_string()),
            _ => Err("it takes one value, but is given more than once".into()),
        }
    }

    /// Like `one`, for a setting that decides nothing on the node, so that a later flag may
    /// override it.
    pub fn last<T, E: Display>(&self, parse: impl Fn(&str, &Path) -> Result<T, E>) -> Parsed<T> {
        self.list(parse)?.pop().ok_or("expected a value".into())
    }
}
