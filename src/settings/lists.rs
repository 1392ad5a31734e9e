//! Splits a list at its commas. What the list holds decides which commas belong to an item.

use std::path::Path;

use crate::cni;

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
pub fn split(text: &str, items: ItemKind, base: &Path) -> Vec<String> {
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
