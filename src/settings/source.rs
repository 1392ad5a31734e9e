//! `[source.NAME]`: plugins from anywhere, pinned by digest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::location::Location;
use super::raw::{GivenValue, ItemKind, Parsed, RawSetting, check_count, check_globs, split_list};
use crate::cni::Origin;
use crate::sys::checksum::{self, Checksum};
use crate::sys::{Arch, Globs, is_file_name};

const MAX_SOURCES: usize = 100;

#[derive(Clone, Default, PartialEq)]
pub struct SourceChoice {
    /// With `{version}` and `{arch}` still in them. They may hold credentials.
    urls: Vec<String>,
    base: PathBuf,
    pub version: Option<String>,
    pub pins: Vec<Checksum>,
    pub only: Globs,
}

impl SourceChoice {
    /// A recorded source: where the settings have it now, and where it came from.
    pub fn recorded(declared: Option<&Self>, version: Option<&str>, location: &str) -> Self {
        let mut choice = declared.cloned().unwrap_or_default();
        choice.version = version.map(String::from);
        choice
            .urls
            .retain(|url| version.is_some() || !url.contains("{version}"));
        choice.urls.push(location.into());
        choice
    }

    /// In the order in which they are tried.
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

    /// Where a mirror has it. The URL plays no part, so that only the machine that fetches must
    /// reach it.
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

pub fn parse(given: &GivenValue) -> Parsed<BTreeMap<String, SourceChoice>> {
    let RawSetting::Table(tables) = &given.value else {
        return Err("expected tables such as [source.whereabouts]".into());
    };
    check_count(tables.len(), MAX_SOURCES, "sources")?;

    let mut sources = BTreeMap::<String, SourceChoice>::new();
    let mut faults = Vec::new();
    for (name, table) in tables {
        if !is_plain(name) {
            return Err(format!(
                "{name:?} cannot be a source's name; use letters, digits, -, _ and ."
            ));
        }
        if !Origin::from(name.clone()).is_further() {
            return Err(format!(
                "the name {name} is taken by a built-in source; choose another"
            ));
        }
        match parse_one(table) {
            Ok(source) => {
                sources.insert(name.clone(), source);
            }
            Err(reason) => faults.push(format!("in [source.{name}], {reason}")),
        }
        check_globs(sources.values().flat_map(|source| source.only.patterns()))?;
    }
    if faults.is_empty() {
        Ok(sources)
    } else {
        Err(faults.join("; and "))
    }
}

fn is_plain(text: &str) -> bool {
    is_file_name(text)
        && !text.starts_with('.')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
}

fn parse_one(table: &GivenValue) -> Parsed<SourceChoice> {
    let RawSetting::Table(fields) = &table.value else {
        return Err("expected a table with url and sha256".into());
    };
    let mut source = SourceChoice {
        base: table.base.clone(),
        ..SourceChoice::default()
    };
    let texts = |given: &GivenValue| given.list(|text, _| Parsed::Ok(text.to_owned()));
    for (key, given) in fields {
        match key.as_str() {
            "url" => source.urls = texts(given)?,
            "version" => source.version = Some(given.one(|text, _| Parsed::Ok(text.to_owned()))?),
            "sha256" => {
                source.pins = given
                    .list(|text, _| {
                        checksum::parse(text).map_err(|reason| format!("sha256 {reason}"))
                    })?
                    .concat()
            }
            "only" => {
                let split =
                    |text: &str, base: &_| Parsed::Ok(split_list(text, ItemKind::Words, base));
                let mut patterns = given.list(split)?.concat();
                patterns.retain(|pattern| !pattern.is_empty());
                check_globs(&patterns)?;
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
        .is_some_and(|version| !is_plain(version))
    {
        return Err("version may have only letters, digits, -, _, + and .".into());
    }
    source.locations(Arch::HOST)?;
    Ok(source)
}
