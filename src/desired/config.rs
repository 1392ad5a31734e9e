//! Chooses the network config.

use std::path::Path;
use std::sync::Arc;

use super::resolver::Resolver;
use crate::cni::chain;
use crate::cni::config::NetworkConfig;
use crate::error::{Context, Error, Kind, Result};
use crate::model::generation::{Config, File, Generation};
use crate::model::names::{base_name, parent};
use crate::observe::node::leads_nowhere;
use crate::settings::{DEFAULT_CONFLIST_MODE, DEFAULT_CONFLIST_NAME};
use crate::sys::file;
use crate::sys::root::Root;

const STOCK: &str = include_str!("../../data/flannel.conflist");

impl Resolver<'_> {
    /// Sets the generation's configs, and the rules for the others in the conf dir.
    pub(super) fn choose_configs(&self, generation: &mut Generation) -> Result<()> {
        let choice = self.settings.config.clone();
        let reused = self.reused().map(|reused| reused.rules.clone()).unwrap_or_default();
        generation.rules.exclusive = choice.exclusive.unwrap_or(reused.exclusive);
        generation.rules.keep_config = choice.keep_config.unwrap_or(reused.keep_config);
        generation.rules.keep_chained = choice.keep_chained.unwrap_or(reused.keep_chained);
        generation.waits_for = choice.after.or_else(|| self.reused()?.waits_for.clone());

        if self.wants_conflist() {
            self.choose_conflist(generation)?;
        }
        Ok(())
    }

    /// A node that was installed without one has a network of its own, which flannel's must not take over.
    fn wants_conflist(&self) -> bool {
        let choice = &self.settings.config;
        match choice.disabled {
            Some(disabled) => !disabled,
            None => choice.source.is_some() || self.installed().is_none_or(|installed| installed.conflist().is_some()),
        }
    }

    fn choose_conflist(&self, generation: &mut Generation) -> Result<()> {
        let choice = &self.settings.config;
        let recorded = self.installed().and_then(|installed| {
            let (path, config) = installed.conflist()?;
            Some((base_name(path), installed.files[path].mode, config))
        });

        // The recorded config comes with its name and mode.
        let (mut name, mut mode) = (DEFAULT_CONFLIST_NAME.to_owned(), DEFAULT_CONFLIST_MODE);
        if let Some((recorded_name, recorded_mode, _)) = &recorded
            && (choice.source.is_none() || self.settings.reuses)
        {
            name.clone_from(recorded_name);
            mode = *recorded_mode;
        }
        let name = choice.name.clone().unwrap_or(name);

        let recorded = recorded.map(|(_, _, config)| config.clone());
        let config = match (&choice.source, recorded) {
            (Some(path), recorded) => {
                let given = read(path)?;
                self.spare_source(path, generation);
                // A change of formatting alone is no change.
                recorded.filter(|recorded| recorded.network == given.network).unwrap_or(given)
            }
            (None, Some(recorded)) => recorded,
            (None, None) => match self.adopt(generation, &name)? {
                Some(adopted) => adopted,
                None => parse(STOCK.as_bytes(), "flannel's stock config")?,
            },
        };
        generation.add(&name, File::of_config(config, choice.mode.unwrap_or(mode)));
        Ok(())
    }

    /// A source that lies in the conf dir is never retired, or the same command would fail next time.
    fn spare_source(&self, source: &Path, generation: &mut Generation) {
        let conf_dir = self.node.root.follow(&generation.conf_dir);
        Root::host().walk(source, |entry| {
            if parent(entry) == conf_dir {
                generation.rules.keep_config = generation.rules.keep_config.with_name(&base_name(entry));
            }
        });
    }

    /// A valid config that already stands under our name, without its chained entries.
    fn adopt(&self, generation: &Generation, name: &str) -> Result<Option<Config>> {
        let path = generation.conf_dir.join(name);
        let real = self.node.root.follow(&path);
        let bytes = match file::read(&real) {
            Ok(bytes) => bytes,
            // What is absent, too large or no regular file is no config.
            Err(cause) if leads_nowhere(&cause) || cause.raw_os_error().is_none() => return Ok(None),
            Err(cause) => return Err(cause).doing("read", &real),
        };
        let Ok(found) = parse(&bytes, &path.display().to_string()) else { return Ok(None) };

        let (own, chained) = chain::split(&found.network, None, &generation.rules.keep_chained);
        if chained.is_empty() {
            return Ok(Some(found));
        }
        Ok(Some(Config { text: own.render().into(), network: Arc::new(own), ..found }))
    }
}

fn read(path: &Path) -> Result<Config> {
    let bytes = file::read_input(path).doing("read", path);
    let bytes = bytes.map_err(|error| error.of_input(Kind::InvalidConfig, "check --conflist"))?;
    parse(&bytes, &path.display().to_string())
}

fn parse(bytes: &[u8], origin: &str) -> Result<Config> {
    let (network, text) = NetworkConfig::from_input(bytes)
        .map_err(|reason| Error::new(Kind::InvalidConfig, format!("{origin} {reason}")).remedy("correct the file"))?;
    Ok(Config { origin: origin.into(), text: text.into(), network: Arc::new(network), is_conflist: true })
}
