//! Decodes text as editors save it, and makes text safe to print or to publish.

use std::fmt;
use std::path::Path;

/// The most bytes that a config, settings or checksum file may hold.
pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// What an error message calls content for which `is_html` is true.
pub const HTML_PAGE: &str = "an HTML page, probably a login or error page of the server or a proxy";

/// Decodes UTF-8 or UTF-16, drops the byte order mark, and turns all line ends into LF. The error
/// completes the sentence "it ...".
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        match text {
            Ok(text) if rest.is_empty() => Ok(text),
            _ => Err("is not valid UTF-16".to_owned()),
        }
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let (line, column) = position(bytes, error.utf8_error().valid_up_to());
            format!("is neither UTF-8 nor UTF-16 text (line {line}, column {column})")
        })?,
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// Returns the line and column of a byte offset. Both count from 1, and the column counts bytes.
pub fn position(bytes: &[u8], offset: usize) -> (usize, usize) {
    let lines = || bytes[..offset.min(bytes.len())].split(|byte| *byte == b'\n');
    (
        lines().count(),
        lines().next_back().map_or(0, <[u8]>::len) + 1,
    )
}

/// Returns true if content that starts with these bytes looks like an HTML page.
pub fn is_html(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&start[..start.len().min(1024)]).to_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    start.starts_with('<')
        && ["<!doctype html", "<html", "<head", "<body", "<form"]
            .iter()
            .any(|tag| start.contains(tag))
}

/// Returns advice if a line that does not parse holds a leftover of copying from a web page or a
/// chat: a Markdown fence or a no-break space.
pub fn paste_advice(line: &str) -> Option<&'static str> {
    if line.starts_with("```") {
        return Some("remove the Markdown fences (```)");
    }
    line.contains('\u{a0}')
        .then_some("replace the no-break space in that line with a plain one")
}

/// Escapes control characters and bidirectional overrides, which could steer a terminal or forge a
/// line of output.
pub fn printable(text: &str) -> String {
    let is_unsafe = |character: char| {
        character.is_control()
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let mut safe = String::new();
    for character in text.chars() {
        if is_unsafe(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Joins items with commas, for a message.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Trims a message and cuts it to 400 characters, with "..." if it was longer. Another program's
/// message may be of any length.
pub fn excerpt(message: &str) -> String {
    const MAX_CHARACTERS: usize = 400;
    let mut start: String = message.trim().chars().take(MAX_CHARACTERS).collect();
    if start.len() < message.trim().len() {
        start.push_str("...");
    }
    start
}

/// Joins the first five items with commas and counts the rest, for lists that may have thousands.
pub fn first_few<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown = list(items.by_ref().take(SHOWN));
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more, {} in all", SHOWN + more),
    }
}

/// One line of bounded length that is safe to show to those who are not root on the node. The
/// history, the health probes, systemd's status line and the Node's condition take only this type.
///
/// It holds no variable's value and no words of a plugin. A value may be a secret, and so may a
/// config that a plugin quotes. No escaping makes such text harmless, so it is left out. The log,
/// which only root reads, has all of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PublicText(String);

impl PublicText {
    /// Escapes and shortens text that the caller knows to be safe: our own words, file names and
    /// figures. Pass nothing from inside a config unless it is known to hold no variable's value.
    pub fn vetted(words: impl AsRef<str>) -> Self {
        Self(excerpt(&printable(words.as_ref())))
    }

    /// Returns this text with `lead` and a colon in front. `lead` must be safe to publish too.
    pub fn with_prefix(&self, lead: impl fmt::Display) -> Self {
        Self::vetted(format!("{lead}: {self}"))
    }
}

impl fmt::Display for PublicText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Quotes `word` so that the shell reads it as one word, whatever bytes it holds. Bytes other than
/// printable ASCII are written as octal escapes for `printf`.
pub fn shell_quote(word: impl AsRef<Path>) -> String {
    let bytes = word.as_ref().as_os_str().as_encoded_bytes();
    let text = word.as_ref().to_string_lossy();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    if !bytes.is_empty() && bytes.iter().all(is_plain) {
        return text.into();
    }
    if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let escape = |byte: &u8| {
        if is_plain(byte) {
            char::from(*byte).into()
        } else {
            format!("\\{byte:03o}")
        }
    };
    format!(
        "\"$(printf '{}')\"",
        bytes.iter().map(escape).collect::<String>()
    )
}
