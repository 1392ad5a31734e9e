//! Parses the `[source.NAME]` tables, which declare plugins from anywhere, pinned by digest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::location::Location;
use super::raw::{
    ItemKind, Parsed, RawContent, RawSetting, check_count, check_glob_size, split_list,
};
use crate::cni::Origin;
use crate::sys::checksum::{self, Checksum};
use crate::sys::{Arch, Globs, is_file_name};

const MAX_SOURCES: usize = 100;

/// One `[source.NAME]` table: where an archive or a plugin is, and which digests it may have.
#[derive(Clone, Default, PartialEq)]
pub struct SourceChoice {
    /// The URLs or paths, with `{version}` and `{arch}` still in them. They may hold credentials.
    urls: Vec<String>,
    /// The directory at which relative paths start.
    base: PathBuf,
    pub version: Option<String>,
    /// The accepted digests, one for each architecture.
    pub pins: Vec<Checksum>,
    /// The table's `only`, which selects plugins from the archive.
    pub only: Globs,
}

impl SourceChoice {
    /// Describes how to fetch a recorded source again, at its recorded `version`. The URLs that the
    /// settings declare are tried first, and then the `location` that it once came from. URLs that
    /// need a version are dropped if the record has none.
    pub fn recorded(declared: Option<&Self>, version: Option<&str>, location: &str) -> Self {
        let mut choice = declared.cloned().unwrap_or_default();
        choice.version = version.map(String::from);
        choice
            .urls
            .retain(|url| version.is_some() || !url.contains("{version}"));
        choice.urls.push(location.into());
        choice
    }

    /// Returns the URLs with `{version}` and `{arch}` filled in, in the order in which they are
    /// tried.
    pub fn locations(&self, arch: Arch) -> Parsed<Vec<Location>> {
        let mut locations = Vec::new();
        for url in &self.urls {
            let mut url = url.replace("{arch}", &arch.to_string());
            if let Some(version) = &self.version {
                url = url.replace("{version}", version);
            }
            if url.contains("{version}") {
                return Err("its url has {version}, so it needs a version".into());
            }
            if url
                .split('?')
                .next()
                .is_some_and(|path| path.contains(['{', '}']))
            {
                return Err("its url may have only {version} and {arch} in braces".into());
            }
            locations.push(Location::parse(&url, &self.base)?);
        }
        Ok(locations)
    }

    /// Returns the path of this source's file within a mirror. The URL plays no part in it, so that
    /// only the machine that fills the mirror must reach the URL.
    pub fn path_in_mirror(&self, name: &str, arch: Arch) -> String {
        format!(
            "sources/{name}/{}/{name}-{arch}",
            self.version.as_deref().unwrap_or("unversioned")
        )
    }
}

impl std::fmt::Debug for SourceChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {:?}", self.version, self.locations(Arch::HOST))
    }
}

/// Parses all `[source.NAME]` tables. A bad name or a passed limit fails at once, while the errors
/// inside the tables are reported together.
pub fn parse(raw: &RawSetting) -> Parsed<BTreeMap<String, SourceChoice>> {
    let RawContent::Table(tables) = &raw.value else {
        return Err("expected tables such as [source.whereabouts]".into());
    };
    check_count(tables.len(), MAX_SOURCES, "sources")?;

    let mut sources = BTreeMap::<String, SourceChoice>::new();
    let mut faults = Vec::new();
    for (name, table) in tables {
        if !is_plain_name(name) {
            return Err(format!(
                "{name:?} cannot be a source's name; use letters, digits, -, _ and ."
            ));
        }
        if !Origin::from(name.clone()).is_declared_source_table() {
            return Err(format!(
                "the name {name} is taken by a built-in source; choose another"
            ));
        }
        match parse_source(table) {
            Ok(source) => {
                sources.insert(name.clone(), source);
            }
            Err(reason) => faults.push(format!("in [source.{name}], {reason}")),
        }
        check_glob_size(sources.values().flat_map(|source| source.only.patterns()))?;
    }
    if faults.is_empty() {
        Ok(sources)
    } else {
        Err(faults.join("; and "))
    }
}

/// Returns true if `text` is safe in a path and a URL, as a source's name and version must be.
fn is_plain_name(text: &str) -> bool {
    is_file_name(text)
        && !text.starts_with('.')
        && text
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-_.+".contains(character))
}

/// Parses one `[source.NAME]` table, which must have `url` and `sha256`.
fn parse_source(table: &RawSetting) -> Parsed<SourceChoice> {
    let RawContent::Table(fields) = &table.value else {
        return Err("expected a table with url and sha256".into());
    };
    let mut source = SourceChoice {
        base: table.base.clone(),
        ..SourceChoice::default()
    };
    let texts = |raw: &RawSetting| raw.parse_list(|text, _| Parsed::Ok(text.to_owned()));
    for (key, raw) in fields {
        match key.as_str() {
            "url" => source.urls = texts(raw)?,
            "version" => {
                source.version = Some(raw.parse_one(|text, _| Parsed::Ok(text.to_owned()))?)
            }
            "sha256" => {
                source.pins = raw
                    .parse_list(|text, _| {
                        checksum::parse(text).map_err(|reason| format!("sha256 {reason}"))
                    })?
                    .concat()
            }
            "only" => {
                let split =
                    |text: &str, base: &_| Parsed::Ok(split_list(text, ItemKind::Words, base));
                let mut patterns = raw.parse_list(split)?.concat();
                patterns.retain(|pattern| !pattern.is_empty());
                check_glob_size(&patterns)?;
                source.only = Globs::try_from(patterns).map_err(|error| error.to_string())?;
            }
            _ => {
                return Err(format!(
                    "`{key}` is unknown; a source has url, version, sha256 and only, and other keys go above the first [table]"
                ));
            }
        }
    }

    if source.urls.is_empty() {
        return Err("url is missing".into());
    }
    if source.pins.is_empty() {
        return Err(
            "sha256 is missing; give the digest of the file, one for each architecture".into(),
        );
    }
    if source
        .version
        .as_deref()
        .is_some_and(|version| !is_plain_name(version))
    {
        return Err("version may have only letters, digits, -, _, + and .".into());
    }
    source.locations(Arch::HOST)?;
    Ok(source)
}
