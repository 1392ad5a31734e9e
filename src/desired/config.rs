//! Chooses the network config.

use std::path::Path;

use super::Resolver;
use crate::cni::chain;
use crate::cni::config::NetworkConfig;
use crate::error::{Context, Error, Kind, Result};
use crate::model::digest::Digest;
use crate::model::names::{base_name, parent};
use crate::settings::{DEFAULT_CONFLIST_MODE, DEFAULT_CONFLIST_NAME};
use crate::state::record::{Config, Generation, Unknown};
use crate::sys::file;
use crate::sys::root::Root;

const STOCK: &str = include_str!("../../data/flannel.conflist");

/// A valid config, the text to publish, and where it came from.
struct Source {
    parsed: NetworkConfig,
    text: String,
    origin: String,
}

impl Resolver<'_> {
    /// Sets the generation's config, and returns it parsed.
    pub(super) fn choose_config(&self, generation: &mut Generation) -> Result<Option<NetworkConfig>> {
        let choice = &self.settings.config;
        if choice.disabled == Some(true) {
            return Ok(None);
        }
        let recorded = self.installed().and_then(|installed| installed.config.as_ref());
        // The recorded config comes with its name and mode.
        let inherited = recorded.filter(|_| choice.source.is_none());
        let name =
            choice.name.clone().or(inherited.map(|config| config.name.clone())).unwrap_or(DEFAULT_CONFLIST_NAME.into());
        let recorded = recorded.map(|config| parse(config.text.as_bytes(), &config.source)).and_then(Result::ok);
        let Source { parsed, text, origin } = match (&choice.source, recorded) {
            (Some(path), recorded) => {
                let given = read(path)?;
                self.spare_source(path, generation);
                // A change of formatting alone is no change.
                recorded.filter(|recorded| recorded.parsed == given.parsed).unwrap_or(given)
            }
            (None, Some(recorded)) => recorded,
            (None, None) => {
                self.adopt(generation, &name).map_or_else(|| parse(STOCK.as_bytes(), "flannel's stock config"), Ok)?
            }
        };
        generation.config = Some(Config {
            name,
            sha256: Digest::of(text.as_bytes()),
            mode: choice.mode.or(inherited.map(|config| config.mode)).unwrap_or(DEFAULT_CONFLIST_MODE),
            source: origin,
            text,
            after: choice.after.clone(),
            unknown: Unknown::new(),
        });
        Ok(Some(parsed))
    }

    /// A source that lies in the conf dir is never retired, or the same command would fail next time.
    fn spare_source(&self, source: &Path, generation: &mut Generation) {
        if Root::host().follow(parent(source)) == self.settings.layout.root.follow(&generation.conf_dir) {
            let rules = &mut generation.rules;
            let patterns = [rules.keep_config.patterns(), &[globset::escape(&base_name(source))]].concat();
            rules.keep_config = patterns.try_into().unwrap_or(rules.keep_config.clone());
        }
    }

    /// A valid config that already stands under our name, without its chained entries.
    fn adopt(&self, generation: &Generation, name: &str) -> Option<Source> {
        let path = generation.conf_dir.join(name);
        let found =
            parse(&file::read(&self.settings.layout.root.follow(&path)).ok()?, &path.display().to_string()).ok()?;
        let (own, chained) = chain::split(&found.parsed, None, &generation.rules.keep_chained);
        Some(if chained.is_empty() { found } else { Source { text: own.render(), parsed: own, ..found } })
    }
}

fn read(path: &Path) -> Result<Source> {
    let bytes = file::read_input(path)
        .doing("read", path)
        .map_err(|error| error.of_input(Kind::InvalidConfig, "check --conflist"))?;
    parse(&bytes, &path.display().to_string())
}

fn parse(bytes: &[u8], origin: &str) -> Result<Source> {
    let invalid = |reason| Error::new(Kind::InvalidConfig, format!("{origin} {reason}")).remedy("correct the file");
    NetworkConfig::from_input(bytes)
        .map(|(parsed, text)| Source { parsed, text, origin: origin.into() })
        .map_err(invalid)
}
