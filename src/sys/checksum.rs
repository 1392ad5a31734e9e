//! Checksum files and digest flags, in the forms that common tools write.

use super::digest::Digest;
use super::text;

/// One digest, with the base name of its file if the line gives one.
#[derive(Clone, Debug, PartialEq)]
pub struct Checksum {
    pub digest: Digest,
    pub name: Option<String>,
}

/// Parses every line of `input` that holds a SHA-256 digest, and fails if there is none. The error
/// completes the sentence "it ...".
pub fn parse(input: &str) -> Result<Vec<Checksum>, String> {
    let input = input.trim_start_matches('\u{feff}');
    if text::is_html(input.as_bytes()) {
        return Err(format!("is {}", text::HTML_PAGE));
    }
    let found: Vec<Checksum> = input.lines().filter_map(parse_line).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let longest = input
        .split(|character: char| !character.is_ascii_hexdigit())
        .map(str::len)
        .max();
    Err(match longest {
        Some(length) if length >= 32 && length != 64 => {
            format!("has a digest of {length} hex digits, where SHA-256 has 64")
        }
        _ => "holds no SHA-256 digest (64 hex digits)".into(),
    })
}

/// Parses one line in the BSD form `SHA256 (NAME) = HEX` or the GNU form `HEX  NAME`. In the GNU
/// form the name is optional, and `sha256:` may come first.
fn parse_line(line: &str) -> Option<Checksum> {
    // GNU tools start the line with a backslash when they had to escape the name.
    let line = line.trim().trim_start_matches('\\');
    let bsd = line.split_once('(').filter(|(tag, _)| is_sha256_tag(tag));
    let (hex, name) = match bsd {
        Some((_, rest)) => {
            let (name, hex) = rest.rsplit_once('=')?;
            (hex.trim(), name.trim_end().strip_suffix(')')?)
        }
        None => {
            let tagged = line.split_once(':').filter(|(tag, _)| is_sha256_tag(tag));
            let line = tagged.map_or(line, |(_, rest)| rest.trim_start());
            line.split_once(char::is_whitespace).unwrap_or((line, ""))
        }
    };
    let name = name
        .trim()
        .trim_start_matches('*')
        .rsplit(['/', '\\'])
        .next();
    let name = name
        .filter(|name| !matches!(*name, "" | "-"))
        .map(str::to_owned);
    Some(Checksum {
        digest: hex.parse().ok()?,
        name,
    })
}

fn is_sha256_tag(tag: &str) -> bool {
    ["sha256", "sha2-256", "sha-256"]
        .iter()
        .any(|known| tag.trim().eq_ignore_ascii_case(known))
}

/// Returns the digests that are accepted for `file`. If some line names `file`, lines that name
/// other files are left out. Otherwise every line counts.
pub fn digests_for(checksums: &[Checksum], file: &str) -> Vec<Digest> {
    let is_listed = has_line_for(checksums, file);
    let applies =
        |line: &&Checksum| !is_listed || line.name.as_deref().is_none_or(|name| name == file);
    checksums
        .iter()
        .filter(applies)
        .map(|line| line.digest)
        .collect()
}

fn has_line_for(checksums: &[Checksum], file: &str) -> bool {
    checksums
        .iter()
        .any(|line| line.name.as_deref() == Some(file))
}

/// Parses the content of a checksum file, and returns its digests for `file`. A file of several
/// lines must name `file`. A single line counts whatever name it carries, since archives get
/// renamed.
pub fn read_file(bytes: &[u8], file: &str) -> Result<Vec<Digest>, String> {
    let checksums = parse(&text::decode(bytes)?)?;
    if checksums.len() > 1 && !has_line_for(&checksums, file) {
        return Err(format!("lists {} files, but not {file}", checksums.len()));
    }
    Ok(digests_for(&checksums, file))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_style_gives_the_digest(
            content: Vec<u8>, style in 0..8usize, upper: bool, crlf: bool, bom: bool, listed: bool,
            folder in "(|\\./|/tmp/out/|dist\\\\)",
        ) {
            let digest = Digest::of(&content);
            let hex = if upper { digest.to_string().to_uppercase() } else { digest.to_string() };
            let name = format!("{folder}a.tgz");
            let styles = [
                format!("{hex}  {name}"), format!("{hex} *{name}"), format!("SHA256 ({name}) = {hex}"),
                format!("SHA2-256({name})= {hex}"), format!("sha256:{hex}\t{name}"),
                hex.clone(), format!("sha256:{hex}"), format!("{hex}  -"),
            ];
            let other = if listed && style < 5 { format!("# sums\n{}  b.tgz\n", Digest::of(b"other file")) } else { String::new() };
            let text = format!("{}{other}{}\n", if bom { "\u{feff}" } else { "" }, styles[style]);
            let text = if crlf { text.replace('\n', "\r\n") } else { text };
            prop_assert_eq!(read_file(text.as_bytes(), "a.tgz"), Ok(vec![digest]));
        }

        #[test]
        fn noise_is_refused(bytes: Vec<u8>, line in "(SHA256|sha256:|\\(|\\)|=| |é|ab){0,12}") {
            prop_assert!(read_file(&bytes, "a.tgz").is_err());
            prop_assert!(parse(&line).is_err());
        }
    }

    #[test]
    fn near_misses_are_named() {
        assert!(
            parse(&"a".repeat(128))
                .unwrap_err()
                .contains("128 hex digits")
        );
        assert!(
            parse("\n<!DOCTYPE html><p>Sign in")
                .unwrap_err()
                .contains("HTML")
        );
        let list = format!("{0}  b.tgz\n{0}  c.tgz\n", Digest::of(b""));
        assert!(
            read_file(list.as_bytes(), "a.tgz")
                .unwrap_err()
                .contains("not a.tgz")
        );
    }
}
