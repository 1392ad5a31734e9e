//! Configs that wait for their vars file.
//!
//! The configs of one run are published together, so one that waits holds back the others. The
//! record keeps them all, and any later `install` takes them up again. Meanwhile the published
//! configs stay as they are.

use std::path::{Path, PathBuf};

use super::Resolver;
use super::templates::{ConfigInput, TemplateFiller, WaitingTemplate};
use crate::node::WaitReason;
use crate::state::{DeclaredConfig, DeclaredFile, Generation, PendingTemplates, Template};
use crate::sys::{Error, Result, Warning, WarningKind, base_name, text};

/// One config, and the name and mode that it is to have.
pub struct ChosenConfig {
    pub name: String,
    pub mode: u32,
    pub read: ConfigInput,
    /// An earlier run left it waiting.
    pub is_resumed: bool,
    /// It needed no values, and an earlier run left it waiting only with the others.
    pub is_companion: bool,
    /// Why it still waits, although its vars file has come.
    pub misfit: Option<Error>,
}

impl ChosenConfig {
    pub fn new(name: String, mode: u32, read: ConfigInput) -> Self {
        Self {
            name,
            mode,
            read,
            is_resumed: false,
            is_companion: false,
            misfit: None,
        }
    }

    /// The config, or as much of it as can be told without its values.
    pub fn outline(&self) -> Option<&DeclaredConfig> {
        match &self.read {
            ConfigInput::Filled(config) => Some(config),
            ConfigInput::Waiting(waiting) => waiting.sketch.as_ref(),
        }
    }

    fn waiting(&self) -> Option<&WaitingTemplate> {
        match &self.read {
            ConfigInput::Filled(_) => None,
            ConfigInput::Waiting(waiting) => Some(waiting),
        }
    }

    /// Whether it would take over from this config. The conflist may change its name.
    fn succeeds(&self, path: &Path, config: &DeclaredConfig) -> bool {
        let is_conflist = match &self.read {
            ConfigInput::Filled(filled) => filled.is_conflist,
            ConfigInput::Waiting(waiting) => waiting.is_conflist,
        };
        (is_conflist && config.is_conflist) || base_name(path) == self.name
    }

    /// Whether the generation has it already, but for what the vars file may say next time.
    fn is_in(&self, generation: &Generation) -> bool {
        let file = generation.files.get(&generation.conf_dir.join(&self.name));
        file.and_then(DeclaredFile::config)
            .is_some_and(|old| match &self.read {
                ConfigInput::Filled(new) => {
                    old.network == new.network && old.is_conflist == new.is_conflist
                }
                ConfigInput::Waiting(new) => {
                    old.template == Some(new.values.fingerprint(&new.text))
                }
            })
    }

    fn into_template(self) -> Template {
        let (source, text, is_conflist, values) = match self.read {
            ConfigInput::Filled(filled) => (
                filled.origin,
                filled.text.to_string(),
                filled.is_conflist,
                None,
            ),
            ConfigInput::Waiting(waiting) => (
                waiting.origin,
                waiting.text,
                waiting.is_conflist,
                Some(waiting.values),
            ),
        };
        Template {
            name: self.name,
            mode: self.mode,
            source,
            text,
            is_conflist,
            values,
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

    /// Whether a run that still waits has stopped declaring this published config.
    pub(super) fn is_leaving(&self, path: &Path) -> bool {
        self.pending_templates()
            .is_some_and(|pending| pending.leaving.contains(&base_name(path)))
    }

    /// Values that do not fit are no reason to refuse a run that is about something else.
    pub(super) fn resume(&self, template: &Template) -> Result<ChosenConfig> {
        let (read, misfit) = match (
            TemplateFiller::resume(&self.node.root, template),
            &template.values,
        ) {
            (Err(error), Some(values)) if !error.is_resource_error() => {
                let waiting = WaitingTemplate {
                    origin: template.source.clone(),
                    text: template.text.clone(),
                    is_conflist: template.is_conflist,
                    values: values.clone(),
                    sketch: None,
                };
                (ConfigInput::Waiting(waiting), Some(error))
            }
            (read, _) => (read?, None),
        };
        Ok(ChosenConfig {
            name: template.name.clone(),
            mode: self.settings.config.mode.unwrap_or(template.mode),
            read,
            is_resumed: true,
            is_companion: template.values.is_none(),
            misfit,
        })
    }

    /// Splits the configs into those that wait and those that can be published. A further network
    /// from an earlier run holds back none that has been declared since.
    pub(super) fn hold_back(
        &self,
        choices: Vec<ChosenConfig>,
    ) -> (Vec<ChosenConfig>, Vec<ChosenConfig>) {
        let has_moved_on = self.settings.config_files().next().is_some()
            || self.installed().is_some_and(Generation::has_configs);
        let holds_all = choices.iter().any(|choice| {
            let waiting = choice.waiting();
            waiting
                .is_some_and(|template| template.is_conflist || !choice.is_resumed || !has_moved_on)
        });
        let any_waits = choices.iter().any(|choice| choice.waiting().is_some());
        choices.into_iter().partition(|choice| {
            holds_all || choice.waiting().is_some() || (any_waits && choice.is_companion)
        })
    }

    /// Once configs are published, a vars file that is missing, as after a reboot, changes nothing.
    /// Only what differs from them is kept for later.
    pub(super) fn wait_for_values(
        &self,
        generation: &mut Generation,
        held: Vec<ChosenConfig>,
        warnings: &mut Vec<Warning>,
    ) {
        let Some(first) = held.iter().find_map(ChosenConfig::waiting) else {
            return;
        };
        let vars_file = first.values.vars_file.clone();
        let until = WaitReason::Values(vars_file.clone());
        let misfits: Vec<String> = held
            .iter()
            .filter_map(|choice| Some(choice.misfit.as_ref()?.one_line()))
            .collect();
        let has_default_conflist = self.wants_default_conflist();

        let leaving = self.keep_as_they_are(generation, &held);
        let has_changes =
            !leaving.is_empty() || held.iter().any(|choice| !choice.is_in(generation));
        let templates: Vec<Template> = held
            .into_iter()
            .filter(|choice| {
                has_changes && (choice.waiting().is_some() || !choice.is_in(generation))
            })
            .map(ChosenConfig::into_template)
            .collect();

        let names: Vec<String> = templates
            .iter()
            .map(|template| template.name.clone())
            .collect();
        let message = match (text::list(&names), misfits.first()) {
            (names, Some(misfit)) => format!("{names} is not published: {misfit}"),
            (names, None) if names.is_empty() => format!("the configs stay as they are {until}"),
            (names, None) => format!("{names} is not published {until}"),
        };
        warnings.push(Warning::new(WarningKind::ConfigWaiting, message));

        let after = generation
            .waits_for
            .clone()
            .or_else(|| self.resumed_after());
        generation.pending_templates = (!names.is_empty()).then(|| PendingTemplates {
            vars_file,
            names,
            has_default_conflist: has_default_conflist && !generation.has_configs(),
            templates,
            leaving,
            after,
        });
    }

    /// For a run that leaves no config waiting.
    pub(super) fn end_the_wait(&self, generation: &mut Generation, warnings: &mut Vec<Warning>) {
        generation.pending_templates = None;
        generation.waits_for = generation.waits_for.take().or_else(|| self.resumed_after());

        let Some(pending) = self
            .pending_templates()
            .filter(|pending| pending.has_only_names())
        else {
            return;
        };
        if !self.settings.keeps_recorded_sources_and_networks() || self.settings.networks.is_some()
        {
            return;
        }
        if !generation.has_configs() {
            if self.settings.config.disabled.is_some() {
                return;
            }
            generation.pending_templates = Some(pending.clone());
        }
        for name in &pending.names {
            if !generation
                .files
                .contains_key(&generation.conf_dir.join(name))
            {
                let message = format!(
                    "{name} was waiting for its values, and the record has only its name; name its file again"
                );
                warnings.push(Warning::new(WarningKind::SettingsDropped, message));
            }
        }
    }

    /// What the waiting configs were to be published after, unless this run names its own.
    fn resumed_after(&self) -> Option<PathBuf> {
        match self.settings.config_files().next() {
            Some(_) => None,
            None => self.pending_templates()?.after.clone(),
        }
    }

    fn wants_default_conflist(&self) -> bool {
        let has_named_one = self.settings.config.source.is_some()
            || self
                .pending_templates()
                .is_some_and(|pending| !pending.has_default_conflist);
        self.wants_conflist() && !has_named_one
    }

    /// Adds the published configs whose change is held back. Returns the names of those that are to
    /// go without a successor.
    fn keep_as_they_are(&self, generation: &mut Generation, held: &[ChosenConfig]) -> Vec<String> {
        let Some(published) = self
            .installed()
            .filter(|installed| installed.has_published_configs())
        else {
            return Vec::new();
        };
        let is_all_held = !generation.has_configs();

        let mut leaving = Vec::new();
        for (path, config) in published.configs() {
            let name = base_name(path);
            let is_replaced = generation
                .files
                .contains_key(&generation.conf_dir.join(&name))
                || (config.is_conflist && generation.conflist().is_some());
            let has_successor = held.iter().any(|choice| choice.succeeds(path, config));
            let stays = is_all_held || has_successor || self.is_leaving(path);
            if is_replaced || !stays {
                continue;
            }

            let file = published.files[path].clone();
            let mode = self.settings.config.mode.unwrap_or(file.mode);
            generation.add(&name, DeclaredFile { mode, ..file });
            if !has_successor {
                leaving.push(name);
            }
        }
        leaving
    }
}
