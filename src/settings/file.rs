//! Reads the two TOML files: the settings file, and the auth file with credentials for downloads.
//! Errors give a position but never quote a value, which may be a secret.

use std::path::Path;

use toml::de::{DeTable, DeValue};
use url::{Origin, Url};

use super::raw::{RawContent, RawSetting};
use super::table::{SETTINGS, Setting, SettingShape};
use crate::sys::{Context, Error, ErrorKind, Result, parent, text};

/// The limit on either file's size. Parsing TOML takes up to 70 times the room of its text.
const MAX_FILE_KIB: usize = 128;

/// Reads the settings file, and returns the settings that could be read and the errors for the
/// rest. Only the first syntax error is reported, since later ones may merely follow from it.
pub fn read(path: &Path) -> (Vec<(&'static Setting, RawSetting)>, Vec<Error>) {
    let source = match read_text(path) {
        Ok(source) => source,
        Err(error) => return (Vec::new(), vec![error]),
    };
    let (table, errors) = DeTable::parse_recoverable(&source);
    let mut faults = Vec::from_iter(
        errors
            .first()
            .map(|error| syntax_error(path, &source, error)),
    );
    let line_ends: Vec<usize> = source.match_indices('\n').map(|(end, _)| end).collect();
    let mut keys = Vec::new();
    for (key, value) in table.get_ref() {
        let line = 1 + line_ends.partition_point(|end| *end < key.span().start);
        let origin = format!("`{}` in {}, line {line}", key.get_ref(), path.display());
        let read = find_setting(key.get_ref(), &origin).and_then(|setting| {
            Ok((
                setting,
                raw_setting(setting.shape, value.get_ref(), origin, parent(path))?,
            ))
        });
        match read {
            Ok(key) => keys.push(key),
            Err(error) => faults.push(error),
        }
    }
    (keys, faults)
}

/// Reads and decodes a TOML file that a setting names, within the limit on its size.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = crate::sys::file::read_input(path)
        .doing("read", path)
        .map_err(|error| {
            error.blame_input(ErrorKind::Settings, "check the path, and who may read it")
        })?;
    if bytes.len() > MAX_FILE_KIB << 10 {
        let message = format!(
            "{} is larger than the limit of {MAX_FILE_KIB} KiB",
            path.display()
        );
        return Err(
            Error::new(ErrorKind::Settings, message).remedy("check the path, or shorten the file")
        );
    }
    text::decode(&bytes).map_err(|reason| {
        Error::new(ErrorKind::Settings, format!("{} {reason}", path.display()))
            .remedy("save it as UTF-8")
    })
}

/// Makes the error for invalid TOML in `source`, with its position. The remedy names the likely
/// mistake, such as YAML or a trailing comma.
pub fn syntax_error(path: &Path, source: &str, error: &toml::de::Error) -> Error {
    let (line, column) =
        text::position(source.as_bytes(), error.span().map_or(0, |span| span.start));
    let content = source.lines().nth(line - 1).unwrap_or_default().trim();
    let key = content.split('=').next().unwrap_or_default();
    let is_foreign_comment =
        content.starts_with("//") || content.starts_with("/*") || content.starts_with(';');
    let looks_like_yaml = content == "---" || key.contains(": ") || key.ends_with(':');
    let has_trailing_comma =
        content.ends_with(',') && content.contains('=') && !content.contains('[');
    let remedy = if source.trim_start().starts_with('{') {
        "this looks like JSON, but the file must be TOML: key = \"value\""
    } else if is_foreign_comment {
        "comments in TOML start with #"
    } else if looks_like_yaml {
        "this looks like YAML, but the file must be TOML: key = \"value\""
    } else if let Some(advice) =
        text::paste_advice(source.lines().nth(line - 1).unwrap_or_default())
    {
        advice
    } else if has_trailing_comma {
        "remove the trailing comma"
    } else {
        "write each setting as key = \"value\", with text in straight double quotes"
    };
    let message = format!(
        "{} is not valid TOML: line {line}, column {column}: {}",
        path.display(),
        error.message()
    );
    Error::new(ErrorKind::Settings, message).remedy(remedy)
}

/// Finds the setting for a key of the settings file. The error for an unknown key suggests a
/// similar key, or says that it must be given as a flag.
fn find_setting(key: &str, origin: &str) -> Result<&'static Setting> {
    let keys = || SETTINGS.iter().filter(|setting| setting.is_key());
    keys().find(|setting| setting.name == key).ok_or_else(|| {
        let plain = key.to_lowercase().replace('_', "-");
        let scored = keys().map(|setting| (strsim::jaro_winkler(&plain, setting.name), setting.name));
        let remedy = match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
            _ if ["output", "config", "dry-run", "force", "restore", "to", "offline", "unpacked"]
                .contains(&key) =>
            {
                format!("--{key} cannot be set in this file; give it as a flag")
            }
            Some((score, name)) if score > 0.75 => format!("did you mean `{name}`?"),
            _ => "keys are the flags of `cni-installer watch --help`, without the dashes and in no [table]".into(),
        };
        Error::new(ErrorKind::Settings, format!("unknown key {origin}")).remedy(remedy)
    })
}

/// Turns a TOML value into a `RawSetting`, and fails if its TOML type does not suit `shape`. A list
/// may be an array, one comma-separated string or a table.
fn raw_setting(
    shape: SettingShape,
    value: &DeValue<'_>,
    origin: String,
    base: &Path,
) -> Result<RawSetting> {
    let texts = match (shape, value) {
        (SettingShape::List(..) | SettingShape::Tables, DeValue::Table(table)) => {
            let mut fields = Vec::new();
            for (key, value) in table {
                let value = value.get_ref();
                let is_many = matches!(value, DeValue::Array(_) | DeValue::Table(_));
                let shape = if is_many {
                    shape
                } else if value.is_bool() {
                    SettingShape::Switch
                } else {
                    SettingShape::One("VALUE")
                };
                fields.push((
                    key.get_ref().to_string(),
                    raw_setting(shape, value, origin.clone(), base)?,
                ));
            }
            return Ok(RawSetting {
                value: RawContent::Table(fields),
                origin,
                base: base.into(),
                after_comma: Vec::new(),
            });
        }
        (SettingShape::List(..) | SettingShape::Tables, DeValue::Array(items)) => items
            .iter()
            .map(|item| scalar_text(item.get_ref()))
            .collect(),
        (SettingShape::List(_, kind), DeValue::String(list)) => {
            return Ok(RawSetting::of_lists(
                &[list.to_string()],
                kind,
                origin,
                base,
            ));
        }
        (SettingShape::One(_), DeValue::Boolean(_)) => None,
        _ => scalar_text(value).map(|text| vec![text]),
    };

    let Some(texts) = texts else {
        let expected = match shape {
            SettingShape::Switch => "true or false",
            SettingShape::One(_) => "one value in quotes",
            SettingShape::List(..) => "a list of values in quotes",
            SettingShape::Tables => "a [source.NAME] table, with each value in quotes",
        };
        return Err(
            Error::new(ErrorKind::Settings, format!("bad value for {origin}"))
                .remedy(format!("write {expected}")),
        );
    };
    Ok(RawSetting::of_texts(texts, origin, base))
}

/// Returns a string, a boolean, or an octal or decimal integer as text. Any other TOML value gives
/// `None`.
fn scalar_text(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.trim().into()),
        DeValue::Boolean(switch) => Some(switch.to_string()),
        // Keep the digits as written, so that the modes 644 and 0o644 mean the same.
        DeValue::Integer(number) if matches!(number.radix(), 8 | 10) => {
            Some(number.as_str().into())
        }
        _ => None,
    }
}

/// What authenticates us to a server. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub enum Credential {
    Basic { username: String, password: String },
    Bearer(String),
}

/// Reads the auth file, which has one TOML table of credentials for each origin, such as
/// `["https://host:port"]`.
pub fn read_credentials(path: &Path) -> Result<Vec<(Origin, Credential)>> {
    let source = read_text(path)?;
    let origins = DeTable::parse(&source).map_err(|error| syntax_error(path, &source, &error))?;
    let read_one = |(key, fields): (&toml::Spanned<_>, &toml::Spanned<toml::de::DeValue<'_>>)| {
        let key_text: &std::borrow::Cow<'_, str> = key.get_ref();
        let url = Url::parse(key_text)
            .ok()
            .filter(|url| url.origin().is_tuple() && url.path() == "/");
        let credential = fields.get_ref().as_table().and_then(parse_credential);
        url.map(|url| url.origin()).zip(credential).ok_or_else(|| {
            let (line, _) = text::position(source.as_bytes(), key.span().start);
            Error::new(ErrorKind::Settings, format!("{}, line {line}: not an origin with its credentials", path.display()))
                .remedy("write [\"https://host:port\"], then either token = \"...\", or username = \"...\" and password = \"...\"")
        })
    };
    origins.get_ref().iter().map(read_one).collect()
}

/// Reads a table that holds exactly a `token`, or exactly a `username` and a `password`.
fn parse_credential(fields: &DeTable<'_>) -> Option<Credential> {
    let field = |name: &str| fields.get(name)?.get_ref().as_str().map(str::to_owned);
    match fields.len() {
        1 => Some(Credential::Bearer(field("token")?.trim().into())),
        2 => Some(Credential::Basic {
            username: field("username")?,
            password: field("password")?,
        }),
        _ => None,
    }
}
