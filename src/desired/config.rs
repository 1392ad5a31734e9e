//! Chooses the conflist and the further networks.

use std::path::Path;
use std::sync::Arc;

use super::dropped;
use super::resolver::Resolver;
use super::templates::{self, Filler, Read};
use crate::cni::chain;
use crate::cni::config::NetworkConfig;
use crate::commit;
use crate::error::{Error, Kind, Result};
use crate::model::generation::{Config, File, Generation, Role, Rules, Unfilled};
use crate::model::names::{base_name, parent};
use crate::model::warning::{Warning, WarningKind};
use crate::snapshot::change::Change;

use crate::settings::{DEFAULT_CONFLIST_MODE, DEFAULT_CONFLIST_NAME};
use crate::sys::file;
use crate::sys::root::Root;
use crate::text;

const STOCK: &str = include_str!("../../data/flannel.conflist");

/// One config, and the name and mode that it is to have.
struct Choice {
    name: String,
    mode: u32,
    read: Read,
}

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
        warnings.extend(dropped::unused_values(self.settings, &filler.unused));

        let mut networks = Vec::new();
        for choice in &choices {
            if let Read::Filled(config) | Read::Waiting(Some(config)) = &choice.read {
                networks.push(config.network.clone());
            }
        }
        generation
            .files
            .retain(|_, file| file.role() != Role::Config);
        generation.unfilled = None;
        if let Some(vars_file) = filler.awaited
            && choices
                .iter()
                .any(|choice| matches!(choice.read, Read::Waiting(_)))
        {
            self.check_nothing_is_forgotten()?;
            let has_default_conflist =
                self.wants_conflist() && self.settings.config.source.is_none();
            let names = choices.into_iter().map(|choice| choice.name).collect();
            let unfilled = Unfilled {
                vars_file,
                names,
                has_default_conflist,
            };
            warnings.push(self.wait_for_variables(generation, unfilled));
            return Ok(networks);
        }

        for Choice { name, mode, read } in choices {
            let Read::Filled(config) = read else { continue };
            generation.add(
                &name,
                File::of_config(self.as_recorded(&name, config), mode),
            );
        }
        if generation.has_configs() {
            if generation.waits_for.is_none()
                && !self.installed().is_some_and(Generation::publishes)
            {
                generation.waits_for = self
                    .settings
                    .vars_file
                    .clone()
                    .or_else(|| self.reused()?.rules.vars_file.clone());
            }
        } else if self.settings.config.disabled.is_none() && self.settings.keeps_extras() {
            generation.unfilled = self
                .installed()
                .and_then(|installed| installed.unfilled.clone());
        }
        Ok(networks)
    }

    /// A run that names no config fills nothing in, so the recorded values still describe the node.
    fn choose_variables(&self, generation: &mut Generation) -> Result<Filler> {
        let settings = self.settings;
        let keeps = if settings.config_files().next().is_some() {
            self.reused()
        } else {
            self.installed()
        };
        let Rules {
            mut var,
            mut vars_file,
            ..
        } = keeps.map(|kept| kept.rules.clone()).unwrap_or_default();
        if settings.config_files().next().is_none() {
            generation.rules = Rules {
                var,
                vars_file,
                ..generation.rules.clone()
            };
            return Filler::new(&self.node.root, settings.variables.as_ref(), None);
        }

        var = settings.variables.clone().or(var);
        vars_file = settings.vars_file.clone().or(vars_file);
        if var.is_some() || vars_file.is_some() {
            self.check_templates_survive(generation)?;
        }
        let filler = Filler::new(&self.node.root, var.as_ref(), vars_file.as_ref());
        generation.rules = Rules {
            var,
            vars_file,
            ..generation.rules.clone()
        };
        filler
    }

    fn check_templates_survive(&self, generation: &Generation) -> Result<()> {
        let choice = &self.settings.config;
        let conflist = choice.source.iter().map(|file| {
            (
                file,
                choice.name.clone().unwrap_or(DEFAULT_CONFLIST_NAME.into()),
            )
        });
        for (template, name) in conflist.chain(
            self.settings
                .networks
                .iter()
                .flatten()
                .map(|file| (file, base_name(file))),
        ) {
            let is_template = || {
                file::read(template).is_ok_and(|bytes| bytes.windows(2).any(|pair| pair == b"${"))
            };
            if Root::host().follow(template)
                == self.node.root.entry(&generation.conf_dir.join(name))
                && is_template()
            {
                let message = format!(
                    "{} would be overwritten by its own filled-in text",
                    template.display()
                );
                return Err(Error::new(Kind::Settings, message)
                    .remedy("keep the template outside the conf dir"));
            }
        }
        Ok(())
    }

    /// While configs wait for their values the record holds only their names, so the run must say
    /// where they are.
    fn check_nothing_is_forgotten(&self) -> Result<()> {
        let Some(installed) = self.installed().filter(|installed| !installed.publishes()) else {
            return Ok(());
        };
        for (path, config) in installed.configs() {
            let (is_inherited, flag) = if config.is_conflist {
                let is_default = &*config.text == STOCK && base_name(path) == DEFAULT_CONFLIST_NAME;
                (
                    self.wants_conflist() && self.settings.config.source.is_none() && !is_default,
                    "--conflist",
                )
            } else {
                (
                    self.settings.networks.is_none() && self.settings.keeps_extras(),
                    "--network",
                )
            };
            if is_inherited {
                let name = base_name(path);
                let message = format!(
                    "{name} is not published yet, and would be forgotten while values are awaited"
                );
                return Err(Error::new(Kind::Settings, message)
                    .remedy(format!("name its file with {flag} again")));
            }
        }
        Ok(())
    }

    /// Once configs are published, a vars file that is missing, as after a reboot, changes nothing.
    fn wait_for_variables(&self, generation: &mut Generation, unfilled: Unfilled) -> Warning {
        let (names, file) = (
            text::list(&unfilled.names),
            unfilled.vars_file.display().to_string(),
        );
        let Some(installed) = self.installed().filter(|installed| installed.publishes()) else {
            generation.unfilled = Some(unfilled);
            return Warning::new(
                WarningKind::ConfigWaiting,
                format!("{names} is not published until {file} is there and not empty"),
            );
        };
        for (path, _) in installed.configs() {
            let file = installed.files[path].clone();
            generation.add(
                &base_name(path),
                File {
                    mode: self.settings.config.mode.unwrap_or(file.mode),
                    ..file
                },
            );
        }
        Warning::new(
            WarningKind::ConfigWaiting,
            format!("the configs stay as they are until {file} is there and not empty"),
        )
    }

    /// A change of formatting alone is no change.
    fn as_recorded(&self, name: &str, config: Config) -> Config {
        let is_its_place = |path: &Path, old: &Config| {
            if config.is_conflist {
                old.is_conflist
            } else {
                !old.is_conflist && base_name(path) == name
            }
        };
        let mut recorded = self.installed().into_iter().flat_map(Generation::configs);
        let same =
            recorded.find(|(path, old)| is_its_place(path, old) && old.network == config.network);
        same.map_or(config.clone(), |(_, old)| old.clone())
    }

    /// A node that was installed without one has a network of its own, which flannel's must not
    /// take over.
    fn wants_conflist(&self) -> bool {
        let choice = &self.settings.config;
        if let Some(disabled) = choice.disabled {
            return !disabled;
        }
        let Some(installed) = self.installed() else {
            return true;
        };
        // The default one may be waiting with the networks that this run names again.
        let is_waiting = installed
            .unfilled
            .as_ref()
            .is_some_and(|unfilled| unfilled.has_default_conflist);
        choice.source.is_some()
            || installed.conflist().is_some()
            || (is_waiting && self.settings.networks.is_some())
    }

    fn choose_conflist(&self, generation: &mut Generation, filler: &mut Filler) -> Result<Choice> {
        let choice = &self.settings.config;
        let recorded = self.installed().and_then(|installed| {
            let (path, config) = installed.conflist()?;
            Some((base_name(path), installed.files[path].mode, config))
        });

        // The recorded config comes with its name and mode.
        let (name, mode) = match &recorded {
            Some((name, mode, _)) if choice.source.is_none() || self.settings.reuses => {
                (name.clone(), *mode)
            }
            _ => (DEFAULT_CONFLIST_NAME.into(), DEFAULT_CONFLIST_MODE),
        };
        let (name, mode) = (
            choice.name.clone().unwrap_or(name),
            choice.mode.unwrap_or(mode),
        );

        let read = match (&choice.source, recorded) {
            (Some(path), _) => filler.conflist(path)?,
            (None, Some((_, _, recorded))) => Read::Filled(recorded.clone()),
            (None, None) => match self.adopt(generation, &name)? {
                Some(adopted) => Read::Filled(adopted),
                None => Read::Filled(templates::parse(STOCK, "flannel's stock config")?),
            },
        };
        for source in self.settings.config_files() {
            self.spare_source(source, generation);
        }
        Ok(Choice { name, mode, read })
    }

    fn choose_networks(&self, filler: &mut Filler, choices: &mut Vec<Choice>) -> Result<()> {
        let declared_mode = self.settings.config.mode;
        if let Some(paths) = &self.settings.networks {
            for path in paths {
                let mode = declared_mode
                    .or(choices.first().map(|first| first.mode))
                    .unwrap_or(DEFAULT_CONFLIST_MODE);
                choices.push(Choice {
                    name: base_name(path),
                    mode,
                    read: filler.network(path)?,
                });
            }
        } else if let (Some(installed), true) = (self.installed(), self.settings.keeps_extras()) {
            for (path, config) in installed
                .configs()
                .filter(|(_, config)| !config.is_conflist)
            {
                let mode = declared_mode.unwrap_or(installed.files[path].mode);
                choices.push(Choice {
                    name: base_name(path),
                    mode,
                    read: Read::Filled(config.clone()),
                });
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
    fn adopt(&self, generation: &Generation, name: &str) -> Result<Option<Config>> {
        let path = generation.conf_dir.join(name);
        let recovery = Change {
            steps: self.unfinished.to_vec(),
            ..Change::default()
        };
        let bytes = commit::consult(self.node, |node| node.after(&recovery).content(&path))?;
        let text = bytes.and_then(|bytes| text::decode(&bytes).ok());
        let text = text.unwrap_or_default();
        let Ok(found) = templates::parse(&text, &path.display().to_string()) else {
            return Ok(None);
        };

        let (own, chained) = chain::split(&found.network, None, &generation.rules.keep_chained);
        if chained.is_empty() {
            return Ok(Some(found));
        }
        Ok(Some(Config {
            text: own.render().into(),
            network: Arc::new(own),
            ..found
        }))
    }
}

/// The conflist, if there is one, comes first.
fn check_together(choices: &[Choice]) -> Result<()> {
    for (place, later) in choices.iter().enumerate() {
        for earlier in &choices[..place] {
            let (one, other) = (&earlier.name, &later.name);
            if one == other {
                return Err(Error::new(
                    Kind::Settings,
                    format!("two configs would be published as {one}"),
                )
                .remedy("rename one of them"));
            }
            let (Read::Filled(first), Read::Filled(second)) = (&earlier.read, &later.read) else {
                continue;
            };
            if first.is_conflist && other < one {
                let message = format!(
                    "the further network {other} sorts ahead of {one}, so every pod would join it instead"
                );
                return Err(Error::new(Kind::Settings, message)
                    .remedy("give it a name that sorts later, or use --no-conflist"));
            }
            if first.network.name() == second.network.name() {
                let message = format!(
                    "{one} and {other} both have the network name {:?}, and would share their leases",
                    first.network.name()
                );
                return Err(Error::new(Kind::InvalidConfig, message)
                    .remedy("give each network a name of its own"));
            }
        }
    }
    Ok(())
}
