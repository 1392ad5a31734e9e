//! A setting as it was written, before its type is known.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::location::Location;
use crate::cni;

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

/// A compiled glob takes up to a thousand times the room of its text.
const MAX_GLOB_BYTES: usize = 4096;

pub fn check_count(count: usize, limit: usize, what: &str) -> Parsed<()> {
    if count > limit {
        return Err(format!("it has {count} {what}, past the limit of {limit}"));
    }
    Ok(())
}

pub fn check_globs<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Parsed<()> {
    let bytes = patterns.into_iter().map(String::len).sum();
    check_count(bytes, MAX_GLOB_BYTES, "bytes of globs")
}

/// How far a path is followed past commas, which bounds the look-ups for a long list.
const MAX_COMMAS_IN_PATH: usize = 8;

/// What a list holds.
#[derive(Clone, Copy, PartialEq)]
pub enum ItemKind {
    /// Names, digests and globs. Only a glob's own syntax holds a comma.
    Words,
    /// A path keeps its commas if that file is there.
    Paths,
    /// The same for the path of a `NAME=PATH`.
    NamedPaths,
    /// Directories, and URLs. A URL runs on until another URL or a directory starts.
    Locations,
    /// A `NAME=VALUE` runs on until another `NAME=` starts.
    Variables,
}

/// The items of `text`, without the spaces around them. Relative paths start at `base`.
pub fn split_list(text: &str, items: ItemKind, base: &Path) -> Vec<String> {
    let pieces = cut(text, items);
    let mut rest = &pieces[..];
    let mut list = Vec::new();
    while !rest.is_empty() {
        let (item, after) = rest.split_at(first_item(rest, items, base));
        list.push(item.join(",").trim().to_owned());
        rest = after;
    }
    list
}

/// Cuts at each comma outside braces. In a glob, `[,]` and `\,` are no places to cut either.
fn cut(text: &str, items: ItemKind) -> Vec<&str> {
    let is_glob = items == ItemKind::Words;
    let (mut braces, mut in_class, mut is_escaped) = (0u32, false, false);
    let is_cut = |c: char| {
        match c {
            _ if is_escaped => is_escaped = false,
            _ if in_class => in_class = c != ']',
            '\\' if is_glob => is_escaped = true,
            '[' if is_glob => in_class = true,
            '{' => braces += 1,
            '}' => braces = braces.saturating_sub(1),
            ',' => return braces == 0,
            _ => {}
        }
        false
    };
    text.split(is_cut).collect()
}

/// How many of the pieces make up the first item. It is at least one.
fn first_item(pieces: &[&str], items: ItemKind, base: &Path) -> usize {
    let exists = |path: &str| base.join(path.trim()).exists();
    let is_dir = |path: &str| base.join(path.trim()).is_dir();
    match items {
        ItemKind::Words => 1,
        ItemKind::Variables => run_on(pieces, starts_variable),
        ItemKind::Locations if starts_url(pieces[0]) => run_on(pieces, |piece| {
            starts_url(piece) || starts_path(piece) || is_dir(piece)
        }),
        ItemKind::Locations => longest(pieces, is_dir),
        ItemKind::Paths => longest(pieces, exists),
        ItemKind::NamedPaths => longest(pieces, |item| {
            item.split_once('=').is_some_and(|(_, path)| exists(path))
        }),
    }
}

/// Up to the piece that starts another item. Commas at the end of an item only separate.
fn run_on(pieces: &[&str], starts_another: impl Fn(&str) -> bool) -> usize {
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

/// The most pieces that together name a file, or else one.
fn longest(pieces: &[&str], names_a_file: impl Fn(&str) -> bool) -> usize {
    let most = pieces.len().min(MAX_COMMAS_IN_PATH + 1);
    (2..=most)
        .rfind(|count| names_a_file(&pieces[..*count].join(",")))
        .unwrap_or(1)
}

fn starts_variable(piece: &str) -> bool {
    piece
        .split_once('=')
        .is_some_and(|(name, _)| cni::is_variable_name(name.trim()))
}

fn starts_url(piece: &str) -> bool {
    piece
        .trim()
        .split_once("://")
        .is_some_and(|(scheme, _)| scheme.chars().all(|c| c.is_ascii_alphanumeric()))
}

fn starts_path(piece: &str) -> bool {
    ["/", "./", "../"]
        .iter()
        .any(|start| piece.starts_with(start))
}
