//! Derives the declaration of a generation that release 0.3.0 or an earlier one wrote or changed.
//!
//! Those releases keep no declaration, but most of it shows in their rules and files. They note
//! nothing about mirrors, and nothing about who set a rule.

use std::path::Path;

use serde_json::json;

use super::declaration::{DeclaredSettings, Filling, Setter, SettingItem};
use super::generation::{DeclaredConfig, Generation};
use super::record::Record;
use crate::sys::{Digest, base_name};

/// The conflist's name and mode where those releases were given none.
const USUAL_NAME: &str = "10-flannel.conflist";
const USUAL_MODE: u32 = 0o600;
const DOWNLOAD_SETTINGS: [&str; 4] = ["mirror", "require-pin", "ca-file", "auth-file"];

impl Record {
    /// Returns the settings that the node remembers, which are none after `uninstall`.
    ///
    /// If an earlier release wrote the current generation on top of one of ours, the settings for
    /// downloads come from that one.
    pub fn settings_in_force(&self) -> DeclaredSettings {
        let Some(installed) = self.installed() else {
            return DeclaredSettings::default();
        };
        let mut settings = installed.settings();
        let earlier = self
            .previous
            .as_ref()
            .filter(|previous| previous.number < installed.number);
        if installed.declaration.is_none()
            && let Some(earlier) = earlier.and_then(|earlier| earlier.declaration.as_ref())
        {
            for name in DOWNLOAD_SETTINGS {
                settings.set(name, earlier.items(name).to_vec());
            }
        }
        settings
    }
}

impl Generation {
    /// Returns the generation's declaration, or derives one if it has none.
    pub fn settings(&self) -> DeclaredSettings {
        self.declaration.clone().unwrap_or_else(|| {
            let mut settings = DeclaredSettings::default();
            let after = self.waits_for.as_ref().or(self
                .pending_templates
                .as_ref()
                .and_then(|pending| pending.after.as_ref()));
            settings.set(
                "conflist-after",
                items_of(after.map(|file| file.display().to_string())),
            );
            apply_rules(&mut settings, self);
            settings
        })
    }

    /// Returns what `config` was filled in from. If an earlier release may have filled it in, the
    /// result has no template.
    pub fn filling_of(&self, config: &DeclaredConfig) -> Option<Filling> {
        let may_be_filled = self.rules.has_variables() || self.rules.inherits_values;
        config.filling.clone().or_else(|| {
            (self.declaration.is_none() && may_be_filled).then(|| Filling {
                template: None,
                values: self.rules.var.clone().unwrap_or_default(),
            })
        })
    }
}

/// Returns a digest of the settings that show in a generation's rules and files. It is stored with
/// the declaration, because 0.3.0 may change those and carry the declaration along unchanged.
pub(super) fn rules_digest(generation: &Generation) -> Digest {
    Digest::of(json!(visible_settings(generation)).to_string().as_bytes())
}

/// Makes `settings` agree with the rules and files of `generation`, wherever they differ.
pub(super) fn apply_rules(settings: &mut DeclaredSettings, generation: &Generation) {
    for (name, texts) in visible_settings(generation) {
        if settings.texts(name) != texts {
            settings.set(name, items_of(texts));
        }
    }
    if generation.conflist().is_some() {
        settings.set("no-conflist", Vec::new());
    }
}

fn items_of(texts: impl IntoIterator<Item = String>) -> Vec<SettingItem> {
    let item = |text| SettingItem {
        text,
        set_by: Setter::Unknown,
        had_credentials: false,
    };
    texts.into_iter().map(item).collect()
}

/// A config that is declared, whether it is published or waits for its values.
struct ConfigOutline<'a> {
    name: String,
    mode: u32,
    origin: &'a str,
    is_conflist: bool,
}

/// Lists the declared configs of a generation by name. One that waits replaces the published one.
fn declared_configs(generation: &Generation) -> Vec<ConfigOutline<'_>> {
    let pending = generation.pending_templates.as_ref();
    let mut configs = Vec::new();
    for template in pending.iter().flat_map(|pending| &pending.templates) {
        configs.push(ConfigOutline {
            name: template.name.clone(),
            mode: template.mode,
            origin: &template.source,
            is_conflist: template.is_conflist,
        });
    }
    for (path, config) in generation.configs() {
        let name = base_name(path);
        let is_replaced = configs
            .iter()
            .any(|other| other.name == name || (other.is_conflist && config.is_conflist));
        let is_leaving = pending.is_some_and(|pending| pending.leaving.contains(&name));
        if !is_replaced && !is_leaving {
            configs.push(ConfigOutline {
                name,
                mode: generation.files[path].mode,
                origin: &config.origin,
                is_conflist: config.is_conflist,
            });
        }
    }
    configs.sort_by(|one, other| one.name.cmp(&other.name));
    configs
}

/// Returns the texts of each setting that shows in a generation's rules and files.
fn visible_settings(generation: &Generation) -> Vec<(&'static str, Vec<String>)> {
    let (rules, pending) = (&generation.rules, generation.pending_templates.as_ref());
    let mut variables = rules.var.clone().unwrap_or_default();
    for template in pending.iter().flat_map(|pending| &pending.templates) {
        variables.extend(template.values.iter().flat_map(|values| values.var.clone()));
    }
    let vars_file = pending
        .map(|pending| &pending.vars_file)
        .or(rules.vars_file.as_ref());

    let configs = declared_configs(generation);
    let conflist = configs.iter().find(|config| config.is_conflist);
    // Flannel's stock config has no file, and an adopted one has its own place as its origin.
    let has_file = |config: &&ConfigOutline<'_>| {
        let origin = Path::new(config.origin);
        origin.is_absolute() && origin != generation.conf_dir.join(&config.name)
    };
    let networks = configs.iter().filter(|config| !config.is_conflist);
    let mode = conflist.or(configs.first()).map(|config| config.mode);
    let local_plugins = generation.plugins().filter_map(|(path, file)| {
        let local_file = file.plugin()?.local_file.as_ref()?;
        Some(format!("{}={}", base_name(path), local_file.display()))
    });
    let sources = generation
        .sources
        .keys()
        .filter(|origin| origin.is_declared_source_table());

    vec![
        ("only", rules.only.patterns().to_vec()),
        ("skip", rules.skip.patterns().to_vec()),
        ("if-missing", rules.if_missing.patterns().to_vec()),
        ("remove", rules.remove.patterns().to_vec()),
        ("keep-config", rules.keep_config.patterns().to_vec()),
        ("keep-chained", rules.keep_chained.patterns().to_vec()),
        (
            "exclusive",
            Vec::from_iter(rules.exclusive.then(|| "true".into())),
        ),
        (
            "var",
            variables
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect(),
        ),
        (
            "vars-file",
            Vec::from_iter(vars_file.map(|file| file.display().to_string())),
        ),
        ("plugin", local_plugins.collect()),
        ("source", sources.map(ToString::to_string).collect()),
        (
            "conflist",
            Vec::from_iter(conflist.filter(has_file).map(|config| config.origin.into())),
        ),
        (
            "conflist-name",
            Vec::from_iter(
                conflist
                    .map(|config| config.name.clone())
                    .filter(|name| name != USUAL_NAME),
            ),
        ),
        (
            "conflist-mode",
            Vec::from_iter(
                mode.filter(|mode| *mode != USUAL_MODE)
                    .map(|mode| format!("{mode:04o}")),
            ),
        ),
        (
            "network",
            networks.map(|config| config.origin.into()).collect(),
        ),
    ]
}
