//! The auth file: a TOML table of credentials for each origin.

use std::path::Path;

use toml::de::DeTable;
use url::{Origin, Url};

use super::file;
use crate::sys::{Error, ErrorKind, Result};

/// Has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub enum Credential {
    Basic { username: String, password: String },
    Bearer(String),
}

pub fn read_credentials(path: &Path) -> Result<Vec<(Origin, Credential)>> {
    let source = file::read_text(path)?;
    let origins =
        DeTable::parse(&source).map_err(|error| file::syntax_error(path, &source, &error))?;
    let read_one = |(key, fields): (&toml::Spanned<_>, &toml::Spanned<toml::de::DeValue<'_>>)| {
        let key_text: &std::borrow::Cow<'_, str> = key.get_ref();
        let url = Url::parse(key_text)
            .ok()
            .filter(|url| url.origin().is_tuple() && url.path() == "/");
        let credential = fields.get_ref().as_table().and_then(credential);
        url.map(|url| url.origin()).zip(credential).ok_or_else(|| {
            let (line, _) = crate::sys::text::position(source.as_bytes(), key.span().start);
            Error::new(ErrorKind::Settings, format!("{}, line {line}: not an origin with its credentials", path.display()))
                .remedy("write [\"https://host:port\"], then either token = \"...\", or username = \"...\" and password = \"...\"")
        })
    };
    origins.get_ref().iter().map(read_one).collect()
}

fn credential(fields: &DeTable<'_>) -> Option<Credential> {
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
