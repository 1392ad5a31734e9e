//! Chooses the conflist and the further networks.

use std::path::Path;
use std::sync::Arc;

use super::templates::{self, ConfigInput, TemplateFiller};
use super::waiting::ChosenConfig;
use super::{Resolver, dropped_rules};
use crate::cni::{self, NetworkConfig};
use crate::node::{NodeChange, inspect_without_state};
use crate::settings::{DEFAULT_CONFLIST_MODE, DEFAULT_CONFLIST_NAME};
use crate::state::{DeclaredConfig, DeclaredFile, Generation, Role};
use crate::sys::{Error, ErrorKind, Result, Root, Warning, base_name, parent, text};

const STOCK: &str = include_str!("../../../data/flannel.conflist");

impl Resolver<'_> {
    /// Takes the rules for the other configs in the conf dir from the run at hand.
    pub(super) fn choose_config_rules(&self, generation: &mut Generation) {
        let choice = self.settings.config.clone();
        let reused = self
            .reused()
            .map(|reused| reused.rules.clone())
            .unwrap_or_default();
        generation.rules.exclusive = choice.exclusive.unwrap_or(reused.exclusive);
        generation.rules.keep_config = choice.keep_config.unwrap_or(reused.keep_config);
        generation.rules.keep_chained = choice.keep_chained.unwrap_or(reused.keep_chained);
        generation.waits_for = choice.after.or_else(|| self.reused()?.waits_for.clone());
    }

    /// Sets the generation's configs. Returns every network that it has, or will have once it can
    /// be filled in.
    pub(super) fn choose_configs(
        &self,
        generation: &mut Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<Vec<Arc<NetworkConfig>>> {
        let mut filler = self.choose_variables(generation)?;
        let mut choices = Vec::new();
        if self.wants_conflist() {
            choices.push(self.choose_conflist(generation, &mut filler)?);
        }
        self.choose_networks(&mut filler, &mut choices)?;
        check_together(&choices)?;
        generation.rules.inherits_values = !generation.rules.has_variables()
            && self.installed().is_some_and(Generation::may_hold_values)
            && self.inherits_a_config(&choices);
        warnings.extend(dropped_rules::unused_values(self.settings, &filler.unused));

        let mut networks = Vec::new();
        for choice in &choices {
            networks.extend(choice.outline().map(|config| config.network.clone()));
        }
        generation
            .files
            .retain(|_, file| file.role() != Role::Config);
        let (held, free) = self.hold_back(choices);
        for ChosenConfig {
            name, mode, read, ..
        } in free
        {
            if let ConfigInput::Filled(config) = read {
                generation.add(
                    &name,
                    DeclaredFile::of_config(self.as_recorded(&name, config), mode),
                );
            }
        }
        if !held.is_empty() {
            self.wait_for_values(generation, held, warnings);
            check_those_that_stay(generation)?;
            return Ok(networks);
        }
        self.end_the_wait(generation, warnings);
        if generation.has_configs()
            && generation.waits_for.is_none()
            && !self
                .installed()
                .is_some_and(Generation::has_published_configs)
        {
            let reused = || self.reused()?.rules.vars_file.clone();
            generation.waits_for = self.settings.vars_file.clone().or_else(reused);
        }
        Ok(networks)
    }

    fn inherits_a_config(&self, choices: &[ChosenConfig]) -> bool {
        choices.len() > self.settings.config_files().count()
    }

    /// A change of formatting alone is no change.
    fn as_recorded(&self, name: &str, config: DeclaredConfig) -> DeclaredConfig {
        let is_its_place = |path: &Path, old: &DeclaredConfig| {
            if config.is_conflist {
                old.is_conflist
            } else {
                !old.is_conflist && base_name(path) == name
            }
        };
        let mut recorded = self.installed().into_iter().flat_map(Generation::configs);
        let same =
            recorded.find(|(path, old)| is_its_place(path, old) && old.network == config.network);
        match same {
            Some((_, old)) => DeclaredConfig {
                template: config.template,
                ..old.clone()
            },
            None => config,
        }
    }

    /// A node that was installed without one has a network of its own, which flannel's must not
    /// take over.
    pub(super) fn wants_conflist(&self) -> bool {
        let choice = &self.settings.config;
        if let Some(disabled) = choice.disabled {
            return !disabled;
        }
        let Some(installed) = self.installed() else {
            return true;
        };
        // The default one may be waiting with the networks that this run names again.
        let is_default_waiting = self
            .pending_templates()
            .is_some_and(|pending| pending.has_default_conflist);
        choice.source.is_some()
            || installed
                .conflist()
                .is_some_and(|(path, _)| !self.is_leaving(path))
            || self
                .waiting_templates()
                .any(|template| template.is_conflist)
            || (is_default_waiting && self.settings.networks.is_some())
    }

    fn choose_conflist(
        &self,
        generation: &mut Generation,
        filler: &mut TemplateFiller,
    ) -> Result<ChosenConfig> {
        for source in self.settings.config_files() {
            self.spare_source(source, generation);
        }

        let choice = &self.settings.config;
        let waiting = self
            .waiting_templates()
            .find(|template| template.is_conflist);
        if let (None, Some(template)) = (&choice.source, waiting) {
            let name = choice.name.clone().unwrap_or(template.name.clone());
            return Ok(ChosenConfig {
                name,
                ..self.resume(template)?
            });
        }
        let recorded = self.installed().and_then(|installed| {
            let (path, config) = installed.conflist()?;
            Some((base_name(path), installed.files[path].mode, config))
        });

        // The recorded config comes with its name and mode.
        let (name, mode) = match &recorded {
            Some((name, mode, _)) if choice.source.is_none() || self.settings.reuse_settings => {
                (name.clone(), *mode)
            }
            _ => (DEFAULT_CONFLIST_NAME.into(), DEFAULT_CONFLIST_MODE),
        };
        let (name, mode) = (
            choice.name.clone().unwrap_or(name),
            choice.mode.unwrap_or(mode),
        );

        let read = match (&choice.source, recorded) {
            (Some(path), _) => filler.read_conflist(path)?,
            (None, Some((_, _, recorded))) => ConfigInput::Filled(recorded.clone()),
            (None, None) => match self.adopt(generation, &name)? {
                Some(adopted) => ConfigInput::Filled(adopted),
                None => ConfigInput::Filled(templates::parse(STOCK, "flannel's stock config")?),
            },
        };
        Ok(ChosenConfig::new(name, mode, read))
    }

    fn choose_networks(
        &self,
        filler: &mut TemplateFiller,
        choices: &mut Vec<ChosenConfig>,
    ) -> Result<()> {
        let declared_mode = self.settings.config.mode;
        if let Some(paths) = &self.settings.networks {
            for path in paths {
                let mode = declared_mode
                    .or(choices.first().map(|first| first.mode))
                    .unwrap_or(DEFAULT_CONFLIST_MODE);
                choices.push(ChosenConfig::new(
                    base_name(path),
                    mode,
                    filler.read_network(path)?,
                ));
            }
        } else if self.settings.keeps_recorded_sources_and_networks()
            && let Some(installed) = self.installed()
        {
            for (path, config) in installed
                .configs()
                .filter(|(_, config)| !config.is_conflist)
            {
                let name = base_name(path);
                if self.is_leaving(path)
                    || self
                        .waiting_templates()
                        .any(|template| template.name == name)
                {
                    continue;
                }
                let mode = declared_mode.unwrap_or(installed.files[path].mode);
                choices.push(ChosenConfig::new(
                    name,
                    mode,
                    ConfigInput::Filled(config.clone()),
                ));
            }
            for template in self
                .waiting_templates()
                .filter(|template| !template.is_conflist)
            {
                choices.push(self.resume(template)?);
            }
        }
        Ok(())
    }

    /// A source that lies in the conf dir is never retired, or the same command would fail next
    /// time.
    fn spare_source(&self, source: &Path, generation: &mut Generation) {
        let conf_dir = self.node.root.follow(&generation.conf_dir);
        Root::host().walk(source, |entry| {
            if parent(entry) == conf_dir {
                generation.rules.keep_config =
                    generation.rules.keep_config.with_name(&base_name(entry));
            }
        });
    }

    /// A valid config that already stands under our name, without its chained entries.
    fn adopt(&self, generation: &Generation, name: &str) -> Result<Option<DeclaredConfig>> {
        let path = generation.conf_dir.join(name);
        let recovery = NodeChange {
            steps: self.unfinished.to_vec(),
            ..NodeChange::default()
        };
        let bytes = inspect_without_state(self.node, |node| node.after(&recovery).content(&path))?;
        let text = bytes.and_then(|bytes| text::decode(&bytes).ok());
        let text = text.unwrap_or_default();
        let Ok(found) = templates::parse(&text, &path.display().to_string()) else {
            return Ok(None);
        };

        let (own, chained) =
            cni::split_mesh_entries(&found.network, None, &generation.rules.keep_chained);
        if chained.is_empty() {
            return Ok(Some(found));
        }
        Ok(Some(DeclaredConfig {
            text: own.render().into(),
            network: Arc::new(own),
            ..found
        }))
    }
}

/// A config that stays while its successor waits must fit with those that are published meanwhile.
fn check_those_that_stay(generation: &Generation) -> Result<()> {
    let networks = generation
        .configs()
        .filter(|(_, config)| !config.is_conflist);
    let mut choices = Vec::new();
    for (path, config) in generation.conflist().into_iter().chain(networks) {
        let read = ConfigInput::Filled(config.clone());
        choices.push(ChosenConfig::new(
            base_name(path),
            generation.files[path].mode,
            read,
        ));
    }
    check_together(&choices)
}

/// The conflist, if there is one, comes first.
fn check_together(choices: &[ChosenConfig]) -> Result<()> {
    for (place, later) in choices.iter().enumerate() {
        for earlier in &choices[..place] {
            let (one, other) = (&earlier.name, &later.name);
            if one == other {
                return Err(Error::new(
                    ErrorKind::Settings,
                    format!("two configs would be published as {one}"),
                )
                .remedy("rename one of them"));
            }
            let (ConfigInput::Filled(first), ConfigInput::Filled(second)) =
                (&earlier.read, &later.read)
            else {
                continue;
            };
            if first.is_conflist && other < one {
                let message = format!(
                    "the further network {other} sorts ahead of {one}, so every pod would join it instead"
                );
                return Err(Error::new(ErrorKind::Settings, message)
                    .remedy("give it a name that sorts later, or use --no-conflist"));
            }
            if first.network.name() == second.network.name() {
                let message = format!(
                    "{one} and {other} both have the network name {:?}, and would share their leases",
                    first.network.name()
                );
                return Err(Error::new(ErrorKind::InvalidConfig, message)
                    .remedy("give each network a name of its own"));
            }
        }
    }
    Ok(())
}
