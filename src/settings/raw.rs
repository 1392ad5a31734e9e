//! A setting as it was written, before it is parsed, and the helpers that all parsers share.
//!
//! This file also splits a list at its commas. What the list holds decides which commas separate
//! items, and which belong to an item.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::location::Location;
use crate::cni;

/// What is shown in the place of a value that may be a secret.
pub const HIDDEN: &str = "<hidden>";

/// The result of parsing a setting. The error says what was expected, and never repeats the value,
/// which may be a secret.
pub type Parsed<T> = Result<T, String>;

/// The unparsed value of one setting, and where it was written.
#[derive(Clone, Debug)]
pub struct RawSetting {
    pub value: RawContent,
    /// The flag, variable or key, as an error names it.
    pub origin: String,
    /// The directory at which relative paths start: that of the settings file, or else the working
    /// directory.
    pub base: PathBuf,
    /// The places of the items that follow a comma, and so may be the rest of the item before.
    pub after_comma: Vec<usize>,
}

/// The text of a `RawSetting`.
#[derive(Clone, Debug)]
pub enum RawContent {
    /// One text for each use of a flag, or for each item of a list.
    Texts(Vec<String>),
    /// The fields of a TOML table, which only the settings file can give.
    Table(Vec<(String, RawSetting)>),
}

/// Whether the values in a setting's `NAME=VALUE` items may be shown.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueVisibility {
    Shown,
    Hidden,
}

impl RawSetting {
    /// Makes a setting from texts that are not split any further.
    pub fn of_texts(texts: Vec<String>, origin: String, base: &Path) -> Self {
        Self {
            value: RawContent::Texts(texts),
            origin,
            base: base.into(),
            after_comma: Vec::new(),
        }
    }

    /// Makes a setting from comma-separated lists.
    pub fn of_lists(lists: &[String], kind: ItemKind, origin: String, base: &Path) -> Self {
        let (mut texts, mut after_comma) = (Vec::new(), Vec::new());
        for list in lists {
            let start = texts.len();
            texts.extend(
                split_list(list, kind, base)
                    .into_iter()
                    .filter(|item| !item.is_empty()),
            );
            after_comma.extend(start + 1..texts.len());
        }
        Self {
            after_comma,
            ..Self::of_texts(texts, origin, base)
        }
    }

    /// Returns the name of each `NAME=VALUE` item that follows a comma, after the name of the item
    /// before it.
    pub fn names_around_commas(&self) -> Vec<(String, String)> {
        let RawContent::Texts(texts) = &self.value else {
            return Vec::new();
        };
        let name = |place: usize| {
            texts[place]
                .split('=')
                .next()
                .unwrap_or_default()
                .trim()
                .to_owned()
        };
        self.after_comma
            .iter()
            .map(|place| (name(place - 1), name(*place)))
            .collect()
    }

    /// Returns the value as texts for people, without what may be a credential. A URL loses its
    /// user, password and query. With `ValueVisibility::Hidden`, all after the first `=` is hidden
    /// too. A table gives one text for each of its fields.
    pub fn shown(&self, visibility: ValueVisibility) -> Vec<String> {
        let is_secret = visibility == ValueVisibility::Hidden;
        let show = |text: &String| match Location::parse(text, Path::new("")) {
            Ok(location @ Location::Remote(_)) => location.to_string(),
            _ if text.contains("://") && text.contains(['@', '?']) => HIDDEN.into(),
            _ => text.clone(),
        };
        let fields = match &self.value {
            RawContent::Texts(texts) if is_secret => {
                // After a comma, what looks like the next name may be the rest of a value.
                let first = texts.iter().find_map(|text| text.split_once('='));
                return Vec::from_iter(first.map(|(name, _)| format!("{name}={HIDDEN}")));
            }
            RawContent::Texts(texts) => {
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
            RawContent::Table(fields) => fields,
        };

        let mut shown = Vec::new();
        for (name, raw) in fields {
            match raw.value {
                _ if is_secret => shown.push(format!("{name}={HIDDEN}")),
                RawContent::Texts(_) => shown.push(format!(
                    "{name}={}",
                    raw.shown(ValueVisibility::Shown).join(",")
                )),
                RawContent::Table(_) => shown.extend(
                    raw.shown(ValueVisibility::Shown)
                        .iter()
                        .map(|field| format!("{name}.{field}")),
                ),
            }
        }
        shown
    }

    /// Parses each item of a list, and skips empty items. `parse` gets the item's text and the
    /// directory at which relative paths start.
    pub fn parse_list<T, E: Display>(
        &self,
        parse: impl Fn(&str, &Path) -> Result<T, E>,
    ) -> Parsed<Vec<T>> {
        let RawContent::Texts(texts) = &self.value else {
            return Err("expected values in quotes, not a table".into());
        };
        let texts = texts.iter().filter(|text| !text.is_empty());
        texts
            .map(|text| parse(text, &self.base).map_err(|reason| reason.to_string()))
            .collect()
    }

    /// Parses a setting that takes one value. Repeating that value is allowed, but two different
    /// values are an error.
    pub fn parse_one<T, E: Display>(
        &self,
        parse: impl Fn(&str, &Path) -> Result<T, E>,
    ) -> Parsed<T> {
        let mut texts = self.parse_list(|text, _| Parsed::Ok(text.to_owned()))?;
        texts.dedup();
        match &texts[..] {
            [text] => parse(text, &self.base).map_err(|reason| reason.to_string()),
            _ => Err("it takes one value, but is given more than once".into()),
        }
    }

    /// Parses a setting that takes one value, of which the last one given wins. This is for
    /// settings that decide nothing on the node, so that a later flag may override an earlier one.
    pub fn parse_last<T, E: Display>(
        &self,
        parse: impl Fn(&str, &Path) -> Result<T, E>,
    ) -> Parsed<T> {
        self.parse_list(parse)?
            .pop()
            .ok_or("expected a value".into())
    }
}

/// The limit on a setting's globs. A compiled glob takes up to a thousand times the room of its
/// text.
const MAX_GLOB_BYTES: usize = 4096;

/// Fails if `count` is past `limit`. `what` names the counted things, in the plural.
pub fn check_count(count: usize, limit: usize, what: &str) -> Parsed<()> {
    if count > limit {
        return Err(format!("it has {count} {what}, past the limit of {limit}"));
    }
    Ok(())
}

/// Fails if the patterns together are longer than `MAX_GLOB_BYTES`.
pub fn check_glob_size<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Parsed<()> {
    let bytes = patterns.into_iter().map(String::len).sum();
    check_count(bytes, MAX_GLOB_BYTES, "bytes of globs")
}

/// How far a path is followed past commas, which bounds the look-ups for a long list.
const MAX_COMMAS_IN_PATH: usize = 8;

/// What a list holds.
#[derive(Clone, Copy, PartialEq)]
pub enum ItemKind {
    /// Names, digests and globs. A comma belongs to an item only within a glob's own syntax.
    Words,
    /// Paths. A path keeps its commas if a file of that name exists.
    Paths,
    /// `NAME=PATH` items. The path keeps its commas if a file of that name exists.
    NamedPaths,
    /// Directories, and URLs. A URL runs on until another URL or a directory starts.
    Locations,
    /// A `NAME=VALUE` runs on until another `NAME=` starts. `\,` is a comma in the value.
    Variables,
}

/// Splits a comma-separated list into its items, without the spaces around them. It may look at the
/// disk to tell whether a comma is part of a path, and relative paths then start at `base`.
pub fn split_list(text: &str, kind: ItemKind, base: &Path) -> Vec<String> {
    let pieces = split_at_commas(text, kind);
    let mut rest = &pieces[..];
    let mut list = Vec::new();
    while !rest.is_empty() {
        let (item, after) = rest.split_at(pieces_in_first_item(rest, kind, base));
        let item = item.join(",").trim().to_owned();
        list.push(if kind == ItemKind::Variables {
            item.replace("\\,", ",")
        } else {
            item
        });
        rest = after;
    }
    list
}

/// Cuts `text` into pieces at each comma outside braces. The commas in a glob's `[,]` and in `\,`
/// do not cut either. One item may span several pieces.
fn split_at_commas(text: &str, kind: ItemKind) -> Vec<&str> {
    let is_glob = kind == ItemKind::Words;
    let (mut braces, mut in_class, mut is_escaped) = (0u32, false, false);
    let is_separator = |character: char| {
        match character {
            _ if is_escaped => is_escaped = false,
            _ if in_class => in_class = character != ']',
            '\\' if is_glob || kind == ItemKind::Variables => is_escaped = true,
            '[' if is_glob => in_class = true,
            '{' => braces += 1,
            '}' => braces = braces.saturating_sub(1),
            ',' => return braces == 0,
            _ => {}
        }
        false
    };
    text.split(is_separator).collect()
}

/// Returns how many of the leading pieces make up the first item. That is at least one.
fn pieces_in_first_item(pieces: &[&str], kind: ItemKind, base: &Path) -> usize {
    let exists = |path: &str| base.join(path.trim()).exists();
    let is_dir = |path: &str| base.join(path.trim()).is_dir();
    match kind {
        ItemKind::Words => 1,
        ItemKind::Variables => pieces_until_next_item(pieces, starts_variable),
        ItemKind::Locations if starts_url(pieces[0]) => pieces_until_next_item(pieces, |piece| {
            starts_url(piece) || starts_path(piece) || is_dir(piece)
        }),
        ItemKind::Locations => pieces_in_longest_path(pieces, is_dir),
        ItemKind::Paths => pieces_in_longest_path(pieces, exists),
        ItemKind::NamedPaths => pieces_in_longest_path(pieces, |item| {
            item.split_once('=').is_some_and(|(_, path)| exists(path))
        }),
    }
}

/// Counts the leading pieces up to the one that starts another item. Empty pieces at the end are
/// not counted, since commas there only separate.
fn pieces_until_next_item(pieces: &[&str], starts_another: impl Fn(&str) -> bool) -> usize {
    if pieces[0].trim().is_empty() {
        return 1;
    }
    let mut count = 1;
    for (index, piece) in pieces.iter().enumerate().skip(1) {
        let piece = piece.trim();
        if piece.is_empty() {
            continue;
        }
        if starts_another(piece) {
            break;
        }
        count = index + 1;
    }
    count
}

/// Returns the largest number of leading pieces that name a file when joined by commas, or 1 if no
/// such number is found.
fn pieces_in_longest_path(pieces: &[&str], names_a_file: impl Fn(&str) -> bool) -> usize {
    let most = pieces.len().min(MAX_COMMAS_IN_PATH + 1);
    (2..=most)
        .rfind(|count| names_a_file(&pieces[..*count].join(",")))
        .unwrap_or(1)
}

/// Returns true if `piece` starts with `NAME=`.
fn starts_variable(piece: &str) -> bool {
    piece
        .split_once('=')
        .is_some_and(|(name, _)| cni::is_variable_name(name.trim()))
}

/// Returns true if `piece` starts with a scheme and `://`.
fn starts_url(piece: &str) -> bool {
    piece.trim().split_once("://").is_some_and(|(scheme, _)| {
        scheme
            .chars()
            .all(|character| character.is_ascii_alphanumeric())
    })
}

/// Returns true if `piece` starts with `/`, `./` or `../`.
fn starts_path(piece: &str) -> bool {
    ["/", "./", "../"]
        .iter()
        .any(|start| piece.starts_with(start))
}
