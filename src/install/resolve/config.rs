//! Chooses the conflist and the further networks.

use std::path::Path;
use std::sync::Arc;

use super::templates::{self, ConfigInput, TemplateFiller};
use super::waiting::ChosenConfig;
use super::{CONFIG_SETTINGS, Resolver, VALUE_SETTINGS, defaults};
use crate::cni::{self, NetworkConfig};
use crate::node::{Analysis, NodeChange, inspect_without_state};
use crate::settings::{DEFAULT_CONFLIST_MODE, DEFAULT_CONFLIST_NAME, Settings};
use crate::state::{DeclaredConfig, DeclaredFile, Filling, Generation};
use crate::sys::{Error, ErrorKind, Result, Root, Warning, base_name, file, parent, text};

pub const STOCK: &str = include_str!("../../../data/flannel.conflist");

/// Two configs often clash because one was meant to replace the other.
const TO_CHANGE_A_CONFIG: &str = "to change an installed config instead, give it the same file name and the same flag as before, --conflist or --network";

impl Resolver<'_> {
    /// Sets the generation's configs. Returns every network that it has, or will have once it can
    /// be filled in.
    pub(super) fn choose_configs(
        &self,
        generation: &mut Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<Vec<Arc<NetworkConfig>>> {
        let choices = match self.read_configs(generation) {
            Ok(choices) if !self.is_wait_stuck() => choices,
            other => return self.go_on_waiting(generation, other.err(), warnings),
        };
        let networks = choices
            .iter()
            .filter_map(|choice| Some(choice.outline()?.network.clone()))
            .collect();

        if choices.iter().any(|choice| choice.waiting().is_some()) {
            self.wait_for_values(generation, choices, warnings);
        } else {
            for ChosenConfig { name, mode, read } in choices {
                if let ConfigInput::Filled(config) = read {
                    generation.add(
                        &name,
                        DeclaredFile::of_config(self.as_recorded(&name, config), mode),
                    );
                }
            }
            if generation.has_configs()
                && !self
                    .installed()
                    .is_some_and(Generation::has_published_configs)
            {
                generation.waits_for = self
                    .settings
                    .config
                    .after
                    .clone()
                    .or(self.settings.vars_file.clone());
            }
        }
        let holds_values = generation
            .configs()
            .any(|(_, config)| config.filling.is_some());
        generation.rules.inherits_values = holds_values && !generation.rules.has_variables();
        Ok(networks)
    }

    /// Returns the conflist, if one is wanted, and then each further network. Fails if they cannot
    /// be published together.
    fn read_configs(&self, generation: &mut Generation) -> Result<Vec<ChosenConfig>> {
        let Settings {
            config,
            variables,
            vars_file,
            networks,
            ..
        } = self.settings;
        let vars_file = if self.fills_in_templates() {
            vars_file.as_ref()
        } else {
            None
        };
        let mut filler = TemplateFiller::new(&self.node.root, variables.as_ref(), vars_file)
            .map_err(|error| self.settings.provenance.explain(error, &["vars-file"]))?;

        let mut choices = Vec::new();
        if self.wants_conflist() {
            for source in self.settings.config_files() {
                self.spare_source(source, generation);
            }
            let name = config.name.as_deref().unwrap_or(DEFAULT_CONFLIST_NAME);
            choices.push(self.read_config(
                generation,
                config.source.as_deref(),
                name,
                true,
                &mut filler,
            )?);
        }
        for path in networks.iter().flatten() {
            choices.push(self.read_config(
                generation,
                Some(path),
                &base_name(path),
                false,
                &mut filler,
            )?);
        }
        check_together(&choices)?;
        Ok(choices)
    }

    /// Returns true if the run fills in the recorded templates again. It does if it names or unsets
    /// a config or a value, or if configs still wait.
    pub(super) fn fills_in_templates(&self) -> bool {
        let provenance = &self.settings.provenance;
        provenance.touches(CONFIG_SETTINGS)
            || provenance.touches(VALUE_SETTINGS)
            || self
                .installed()
                .is_none_or(|installed| installed.pending_templates.is_some())
    }

    /// Returns the config to publish as `name`. It comes from `file` if the run names that, and
    /// otherwise from the record. A conflist that has neither is adopted, or else flannel's.
    fn read_config(
        &self,
        generation: &Generation,
        file: Option<&Path>,
        name: &str,
        is_conflist: bool,
        filler: &mut TemplateFiller,
    ) -> Result<ChosenConfig> {
        let provenance = &self.settings.provenance;
        let setting = if is_conflist { "conflist" } else { "network" };
        let is_named =
            file.is_some_and(|file| !provenance.is_remembered(setting, &file.to_string_lossy()));
        let recorded = if is_named {
            None
        } else {
            self.recorded_config(name, is_conflist, filler)?
        };
        let read = match (recorded, file) {
            (Some(recorded), _) => recorded,
            (None, Some(file)) => {
                check_template_survives(
                    file,
                    &self.node.root.entry_path(&generation.conf_dir.join(name)),
                    generation,
                )?;
                let read = if is_conflist {
                    filler.read_conflist(file)
                } else {
                    filler.read_network(file)
                };
                read.map_err(|error| {
                    if is_named {
                        error
                    } else {
                        provenance.explain(error, &[setting])
                    }
                })?
            }
            (None, None) => ConfigInput::Filled(match self.adopt(generation, name)? {
                Some(adopted) => adopted,
                None => templates::parse(STOCK, "flannel's stock config")?,
            }),
        };

        let keeps_its_mode = !is_named
            && !provenance.touches(&["conflist-mode"])
            && self.pending_templates().is_none();
        let mode = match self.published_file(name, is_conflist) {
            Some(published) if keeps_its_mode => published.mode,
            _ => self.settings.config.mode.unwrap_or(DEFAULT_CONFLIST_MODE),
        };
        Ok(ChosenConfig {
            name: name.into(),
            mode,
            read,
        })
    }

    /// Returns the installed generation's conflist, or its further network `name`.
    pub(super) fn published_file(&self, name: &str, is_conflist: bool) -> Option<&DeclaredFile> {
        let installed = self.installed()?;
        let (path, _) = installed.configs().find(|(path, config)| {
            config.is_conflist == is_conflist && (is_conflist || base_name(path) == name)
        })?;
        installed.files.get(path)
    }

    /// Returns the record's copy of a config, filled in again if this run does that. A copy that
    /// waits for values is later than the published one.
    fn recorded_config(
        &self,
        name: &str,
        is_conflist: bool,
        filler: &mut TemplateFiller,
    ) -> Result<Option<ConfigInput>> {
        let waiting = self.waiting_templates().find(|template| {
            template.is_conflist == is_conflist && (is_conflist || template.name == name)
        });
        let published = self
            .published_file(name, is_conflist)
            .and_then(DeclaredFile::config);
        let config = match (waiting, self.installed().zip(published)) {
            (Some(template), _) if template.values.is_some() => {
                return filler
                    .refill(&template.text, &template.source, name, is_conflist)
                    .map(Some);
            }
            (Some(template), _) => DeclaredConfig {
                filling: template.filling.clone(),
                ..templates::parse_as(&template.text, &template.source, name, is_conflist)?
            },
            (None, Some((installed, config))) => DeclaredConfig {
                filling: installed.filling_of(config),
                ..config.clone()
            },
            (None, None) => return Ok(None),
        };

        let provenance = &self.settings.provenance;
        let setting = if is_conflist { "conflist" } else { "network" };
        let has_file = provenance.is_remembered(setting, &config.origin);
        let has_new_values = provenance.touches(VALUE_SETTINGS) && has_file;
        let has_values = self.settings.variables.is_some() || self.settings.vars_file.is_some();
        let template = match &config.filling {
            Some(Filling {
                template: Some(template),
                ..
            }) if self.fills_in_templates() => template.clone(),
            // An earlier release kept no template, so only its file can take new values.
            Some(Filling { template: None, .. }) if has_new_values => {
                templates::read_config_text(Path::new(&config.origin), &format!("--{setting}"))
                    .map_err(|error| provenance.explain(error, &[setting]))?
            }
            // The config was published with its placeholders, before there were any values.
            None if has_new_values && has_values && config.text.contains("${") => {
                config.text.to_string()
            }
            _ => return Ok(Some(ConfigInput::Filled(config))),
        };
        filler
            .refill(&template, &config.origin, name, is_conflist)
            .map(Some)
    }

    /// Returns `config` with the recorded text if both mean the same, so that a change of
    /// formatting alone publishes nothing.
    fn as_recorded(&self, name: &str, config: DeclaredConfig) -> DeclaredConfig {
        let recorded = self
            .published_file(name, config.is_conflist)
            .and_then(DeclaredFile::config);
        match recorded {
            Some(old) if old.network == config.network => DeclaredConfig {
                text: old.text.clone(),
                network: old.network.clone(),
                ..config
            },
            _ => config,
        }
    }

    /// Returns true if the node is to have a conflist of ours. A node that was installed without
    /// one has a network of its own, which flannel's must not take over unasked.
    pub(super) fn wants_conflist(&self) -> bool {
        let choice = &self.settings.config;
        if let Some(disabled) = choice.disabled {
            return !disabled;
        }
        let Some(installed) = self.installed() else {
            return true;
        };
        let pending = self.pending_templates();
        let is_leaving =
            |path| pending.is_some_and(|pending| pending.leaving.contains(&base_name(path)));
        choice.source.is_some()
            || installed
                .conflist()
                .is_some_and(|(path, _)| !is_leaving(path))
            || self
                .waiting_templates()
                .any(|template| template.is_conflist)
            || pending.is_some_and(|pending| pending.has_default_conflist)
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

    /// Returns the valid config that already stands under our name, without its mesh entries. If
    /// there is none, an old-style flannel config with settings of its own is adopted instead.
    fn adopt(&self, generation: &Generation, name: &str) -> Result<Option<DeclaredConfig>> {
        let recovery = NodeChange {
            steps: self.unfinished.to_vec(),
            ..NodeChange::default()
        };
        let (path, bytes) = inspect_without_state(self.node, |node| {
            let (node, mut path) = (node.after(&recovery), generation.conf_dir.join(name));
            if node.content(&path)?.is_none() {
                let analysis = Analysis::against(&node, generation);
                path = defaults::old_style_flannel_config(&analysis)?.unwrap_or(path);
            }
            node.content(&path).map(|bytes| (path, bytes))
        })?;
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

/// Fails if `template` is the very file that its filled-in text would be published as.
fn check_template_survives(
    template: &Path,
    published_at: &Path,
    generation: &Generation,
) -> Result<()> {
    let is_overwritten =
        generation.rules.has_variables() && Root::host().follow(template) == published_at;
    if is_overwritten
        && file::read(template).is_ok_and(|bytes| bytes.windows(2).any(|pair| pair == b"${"))
    {
        let message = format!(
            "{} would be overwritten by its own filled-in text",
            template.display()
        );
        return Err(Error::new(ErrorKind::Settings, message)
            .remedy("keep the template outside the conf dir"));
    }
    Ok(())
}

/// The conflist, if there is one, comes first.
fn check_together(choices: &[ChosenConfig]) -> Result<()> {
    for (place, later) in choices.iter().enumerate() {
        for earlier in &choices[..place] {
            let (one, other) = (&earlier.name, &later.name);
            if one == other {
                return Err(Error::new(
                    ErrorKind::Settings,
                    format!("two configs would be written as {one}"),
                )
                .remedy(format!("rename one of them; {TO_CHANGE_A_CONFIG}")));
            }
            let (ConfigInput::Filled(first), ConfigInput::Filled(second)) =
                (&earlier.read, &later.read)
            else {
                continue;
            };
            if first.is_conflist && first.origin == second.origin {
                let message = format!(
                    "{} would be installed twice, by --conflist and by --network",
                    first.origin
                );
                return Err(Error::new(ErrorKind::InvalidConfig, message)
                    .remedy("pass it only with the flag that installed it, which `status` shows"));
            }
            if first.is_conflist && other < one {
                let message = format!(
                    "the additional network {other} sorts ahead of {one}, so every pod would join it instead"
                );
                return Err(Error::new(ErrorKind::Settings, message)
                    .remedy("give it a name that sorts later, or use --no-conflist"));
            }
            if first.network.name() == second.network.name() {
                let message = format!(
                    "{one} and {other} both have the network name {:?}, and would share their leases",
                    first.network.name()
                );
                return Err(
                    Error::new(ErrorKind::InvalidConfig, message).remedy(format!(
                        "give each network a name of its own; {TO_CHANGE_A_CONFIG}"
                    )),
                );
            }
        }
    }
    Ok(())
}
