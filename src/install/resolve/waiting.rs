//! Holds back the configs while their vars file is missing.
//!
//! The configs of a declaration are published together, so one that waits holds back the others.
//! Meanwhile the published configs stay as they are, and the record keeps the texts that wait. A
//! newer declaration replaces those whole, and any later run completes them.

use std::sync::Arc;

use super::templates::{ConfigInput, WaitingTemplate};
use super::{CONFIG_SETTINGS, Resolver, VALUE_SETTINGS};
use crate::cni::NetworkConfig;
use crate::node::WaitReason;
use crate::state::{DeclaredConfig, DeclaredFile, Generation, PendingTemplates, Template};
use crate::sys::{Error, Result, Warning, WarningKind, base_name, text};

/// One config, and the name and mode that it is to have.
pub struct ChosenConfig {
    pub name: String,
    pub mode: u32,
    pub read: ConfigInput,
}

impl ChosenConfig {
    /// Returns the config, or as much of it as can be told without its values.
    pub fn outline(&self) -> Option<&DeclaredConfig> {
        match &self.read {
            ConfigInput::Filled(config) => Some(config),
            ConfigInput::Waiting(waiting) => waiting.sketch.as_ref(),
        }
    }

    pub fn waiting(&self) -> Option<&WaitingTemplate> {
        match &self.read {
            ConfigInput::Filled(_) => None,
            ConfigInput::Waiting(waiting) => Some(waiting),
        }
    }

    fn is_conflist(&self) -> bool {
        match &self.read {
            ConfigInput::Filled(filled) => filled.is_conflist,
            ConfigInput::Waiting(waiting) => waiting.is_conflist,
        }
    }

    /// Returns true if the generation has this config already, apart from what the vars file may
    /// say next time.
    fn is_in(&self, generation: &Generation) -> bool {
        let file = generation.files.get(&generation.conf_dir.join(&self.name));
        let old = file
            .filter(|file| file.mode == self.mode)
            .and_then(DeclaredFile::config);
        old.is_some_and(|old| match &self.read {
            ConfigInput::Filled(new) => {
                old.network == new.network && old.is_conflist == new.is_conflist
            }
            ConfigInput::Waiting(new) => old.template == Some(new.values.fingerprint(&new.text)),
        })
    }

    fn into_template(self) -> Template {
        let is_conflist = self.is_conflist();
        let (source, text, values, filling) = match self.read {
            ConfigInput::Filled(filled) => {
                (filled.origin, filled.text.to_string(), None, filled.filling)
            }
            ConfigInput::Waiting(waiting) => {
                (waiting.origin, waiting.text, Some(waiting.values), None)
            }
        };
        Template {
            name: self.name,
            mode: self.mode,
            source,
            text,
            is_conflist,
            values,
            filling,
        }
    }
}

impl Resolver<'_> {
    pub(super) fn pending_templates(&self) -> Option<&PendingTemplates> {
        self.installed()?.pending_templates.as_ref()
    }

    pub(super) fn waiting_templates(&self) -> impl Iterator<Item = &Template> {
        self.pending_templates()
            .into_iter()
            .flat_map(|pending| &pending.templates)
    }

    /// Keeps the published configs, and notes in `generation` how the `declared` ones differ from
    /// them. If they do not differ, as after a reboot, the missing vars file changes nothing.
    pub(super) fn wait_for_values(
        &self,
        generation: &mut Generation,
        declared: Vec<ChosenConfig>,
        warnings: &mut Vec<Warning>,
    ) {
        let Some(first) = declared.iter().find_map(ChosenConfig::waiting) else {
            return;
        };
        let vars_file = first.values.vars_file.clone();
        if self
            .installed()
            .is_some_and(Generation::has_published_configs)
        {
            self.keep_recorded_configs(generation);
        }

        let mut leaving = Vec::new();
        for (path, config) in generation.configs() {
            let succeeds = |choice: &ChosenConfig| {
                choice.name == base_name(path) || (choice.is_conflist() && config.is_conflist)
            };
            if !declared.iter().any(succeeds) {
                leaving.push(base_name(path));
            }
        }
        let has_changes =
            !leaving.is_empty() || declared.iter().any(|choice| !choice.is_in(generation));
        let waits = |choice: &ChosenConfig| {
            has_changes && (choice.waiting().is_some() || !choice.is_in(generation))
        };
        let templates: Vec<Template> = declared
            .into_iter()
            .filter(waits)
            .map(ChosenConfig::into_template)
            .collect();
        let names: Vec<String> = templates
            .iter()
            .map(|template| template.name.clone())
            .collect();

        let until = WaitReason::Values(vars_file.clone());
        let message = if has_changes {
            let verb = if names.len() == 1 { "is" } else { "are" };
            format!("{} {verb} not written {until}", text::list(&names))
        } else {
            format!("the configs stay as they are {until}")
        };
        warnings.push(Warning::new(WarningKind::ConfigWaiting, message));

        let config = &self.settings.config;
        let has_default_conflist =
            self.wants_conflist() && config.source.is_none() && !generation.has_configs();
        generation.pending_templates = has_changes.then(|| PendingTemplates {
            vars_file,
            names,
            has_default_conflist,
            templates,
            leaving,
            after: config.after.clone(),
        });
    }

    /// Returns true if configs wait of which the record has only the names, and the run names no
    /// config. `state/older.rs` says where such records come from.
    pub(super) fn is_wait_stuck(&self) -> bool {
        self.pending_templates()
            .is_some_and(PendingTemplates::has_only_names)
            && !self.settings.provenance.touches(CONFIG_SETTINGS)
    }

    /// Leaves the configs and their wait as they are, and returns the recorded networks. `misfit`
    /// says why the values that have come do not fit. It is an error only for a run that is about
    /// the configs, so that it holds up no upgrade of the plugins.
    pub(super) fn go_on_waiting(
        &self,
        generation: &mut Generation,
        misfit: Option<Error>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Vec<Arc<NetworkConfig>>> {
        let provenance = &self.settings.provenance;
        let is_about_configs = [CONFIG_SETTINGS, VALUE_SETTINGS, &["conflist-name"]]
            .iter()
            .any(|names| provenance.touches(names));
        let pending = self.pending_templates();
        let reason = match misfit {
            Some(error) if pending.is_none() || is_about_configs || error.is_resource_error() => {
                return Err(error);
            }
            Some(error) => error.one_line(),
            None => "only its name was kept; name its file again".into(),
        };
        let names = text::list(pending.iter().flat_map(|pending| &pending.names));
        warnings.push(Warning::new(
            WarningKind::ConfigWaiting,
            format!("{names} is not written: {reason}"),
        ));

        self.keep_recorded_configs(generation);
        generation.pending_templates = pending.cloned();
        Ok(generation
            .configs()
            .map(|(_, config)| config.network.clone())
            .collect())
    }

    /// Gives `generation` the configs of the installed generation, unchanged.
    fn keep_recorded_configs(&self, generation: &mut Generation) {
        let Some(installed) = self.installed() else {
            return;
        };
        generation.waits_for.clone_from(&installed.waits_for);
        for (path, config) in installed.configs() {
            let config = DeclaredConfig {
                filling: installed.filling_of(config),
                ..config.clone()
            };
            generation.add(
                &base_name(path),
                DeclaredFile::of_config(config, installed.files[path].mode),
            );
        }
    }
}

/// Returns true if `next` only ends the wait of `installed`: it has the same settings and plugins,
/// and its configs come from the texts that waited. It then takes the place of `installed`, so that
/// a rollback goes to the generation before those configs were declared.
pub fn completes(next: &Generation, installed: &Generation) -> bool {
    let (Some(pending), None) = (&installed.pending_templates, &next.pending_templates) else {
        return false;
    };
    let is_published = |template: &Template| {
        let file = next.files.get(&next.conf_dir.join(&template.name));
        file.and_then(DeclaredFile::config).is_some_and(|config| {
            let source_text = config
                .filling
                .as_ref()
                .and_then(|filling| filling.template.as_deref());
            source_text == Some(&template.text) || *config.text == template.text
        })
    };
    let has_same_plugins = installed.plugins().all(|(path, old)| {
        next.files
            .get(path)
            .is_some_and(|new| new.sha256 == old.sha256)
    });
    let has_same_settings = installed
        .declaration
        .as_ref()
        .is_some_and(|old| old.differences(&next.settings()).is_empty());
    has_same_settings && has_same_plugins && pending.templates.iter().all(is_published)
}
