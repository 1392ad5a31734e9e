//! Text: decoded as editors save it, and made safe to print.

use std::fmt;

/// The most that a config, settings or checksum file may hold.
pub const LIMIT: u64 = 1 << 20;

pub const HTML_PAGE: &str = "an HTML page, probably a login or error page of the server or a proxy";

/// Decodes UTF-8 or UTF-16, without the BOM and with LF line ends. The error completes "it ...".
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

/// The line and column, from 1, of a byte offset.
pub fn position(bytes: &[u8], offset: usize) -> (usize, usize) {
    let lines = || bytes[..offset.min(bytes.len())].split(|byte| *byte == b'\n');
    (
        lines().count(),
        lines().next_back().map_or(0, <[u8]>::len) + 1,
    )
}

pub fn is_html(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&start[..start.len().min(1024)]).to_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    start.starts_with('<')
        && ["<!doctype html", "<html", "<head", "<body", "<form"]
            .iter()
            .any(|tag| start.contains(tag))
}

/// Names what a copy from a web page or a chat has left in a line that does not parse.
pub fn paste_slip(line: &str) -> Option<&'static str> {
    if line.starts_with("```") {
        return Some("remove the Markdown fences (```)");
    }
    line.contains('\u{a0}')
        .then_some("replace the no-break space in that line with a plain one")
}

/// Escapes what could steer a terminal or forge a line of output.
pub fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::new();
    for c in text.chars() {
        if steers(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Joins names for a message.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// The start of another program's message, which may be of any length.
pub fn excerpt(message: &str) -> String {
    const MAX_CHARACTERS: usize = 400;
    let mut start: String = message.trim().chars().take(MAX_CHARACTERS).collect();
    if start.len() < message.trim().len() {
        start.push_str("...");
    }
    start
}

/// Like `list`, for names of which there may be thousands.
pub fn first_few<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown = list(items.by_ref().take(SHOWN));
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more, {} in all", SHOWN + more),
    }
}

/// One line of bounded length, with no value and no words of a plugin in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PublicText(String);

impl PublicText {
    /// For our own words, with names of files and figures. Nothing from inside a config may be
    /// passed here unless it is known to hold no value.
    pub fn vetted(words: impl AsRef<str>) -> Self {
        Self(excerpt(&printable(words.as_ref())))
    }

    /// With a few words of our own in front.
    pub fn after(&self, lead: impl fmt::Display) -> Self {
        Self::vetted(format!("{lead}: {self}"))
    }
}

impl fmt::Display for PublicText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
