//! Checks each config by itself, and then whether the valid ones can be installed together.

use std::path::PathBuf;
use std::sync::Arc;

use super::report::CheckReport;
use crate::cni::NetworkConfig;
use crate::download::DownloadHooks;
use crate::install::{DownloadContext, Installer};
use crate::node::Node;
use crate::settings::{ConfigChoice, Settings};
use crate::sys::{Result, Warning, WarningKind};

/// The configs that have passed.
pub struct CheckedConfigs {
    /// Every config that is valid by itself.
    pub each: Vec<SingleConfig>,
    /// The settings, cut down to the configs that can be installed together.
    pub together: Settings,
}

/// One valid config, with the values of `config` and `networks` that publish it and no other.
pub struct SingleConfig {
    /// The config's name in the report: its path, or "flannel's stock config".
    pub label: String,
    pub network: Arc<NetworkConfig>,
    pub config: ConfigChoice,
    pub networks: Option<Vec<PathBuf>>,
}

impl SingleConfig {
    /// Returns a copy of `settings` that publishes only this config.
    pub fn applied_to(&self, settings: &Settings) -> Settings {
        Settings {
            config: self.config.clone(),
            networks: self.networks.clone(),
            // The variable after a comma may be for another config.
            variables_around_commas: Vec::new(),
            ..settings.clone()
        }
    }
}

/// Checks the conflist and each further network, and adds their mistakes to `report`. A network
/// that conflicts with the configs before it is left out of `together`.
pub fn check_configs(
    settings: &Settings,
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) -> CheckedConfigs {
    let no_conflist = ConfigChoice {
        disabled: Some(true),
        source: None,
        ..settings.config.clone()
    };
    let mut each = Vec::new();
    let mut together = Settings {
        config: no_conflist.clone(),
        networks: Some(Vec::new()),
        ..settings.clone()
    };

    if settings.config.disabled != Some(true) {
        let label = settings
            .config
            .source
            .as_ref()
            .map_or("flannel's stock config".into(), |file| {
                file.display().to_string()
            });
        if let Some(conflist) = check_single_config(
            label,
            Settings {
                networks: None,
                ..settings.clone()
            },
            hooks,
            report,
        ) {
            together.config = conflist.config.clone();
            each.push(conflist);
        }
    }
    for file in settings.networks.iter().flatten() {
        let alone = Settings {
            config: no_conflist.clone(),
            networks: Some(vec![file.clone()]),
            ..settings.clone()
        };
        let Some(network) = check_single_config(file.display().to_string(), alone, hooks, report)
        else {
            continue;
        };
        each.push(network);

        let mut with_network = together.clone();
        with_network
            .networks
            .get_or_insert_default()
            .push(file.clone());
        if report
            .ok_or_add_mistake(resolve_configs(&with_network, hooks))
            .is_some()
        {
            together = with_network;
        }
    }
    CheckedConfigs { each, together }
}

/// Checks the one config that the settings `alone` publish. Returns `None`, with the reason in
/// `report`, if the config is invalid or needs values from a node's vars file.
fn check_single_config(
    label: String,
    alone: Settings,
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) -> Option<SingleConfig> {
    let (mut networks, warnings) = report.ok_or_add_mistake(resolve_configs(&alone, hooks))?;
    let is_waiting = warnings
        .iter()
        .any(|warning| warning.kind == WarningKind::ConfigWaiting);
    if is_waiting && let Some(file) = &alone.vars_file {
        report.not_checked.push(format!(
            "{label}: it needs values from a node's {}; give samples with --var",
            file.display()
        ));
        return None;
    }
    report.checked.push(format!("{label} is a valid config"));
    Some(SingleConfig {
        label,
        network: networks.pop()?,
        config: alone.config,
        networks: alone.networks,
    })
}

/// Reads and validates the configs that `settings` name, as `install` would, and returns them with
/// any warnings. It downloads nothing.
fn resolve_configs(
    settings: &Settings,
    hooks: &DownloadHooks,
) -> Result<(Vec<Arc<NetworkConfig>>, Vec<Warning>)> {
    let installer = Installer::new(Arc::new(Node::new(&settings.layout)), true);
    let mut warnings = Vec::new();
    let networks = installer
        .resolver(DownloadContext { settings, hooks }, None)
        .resolve_networks(&mut warnings)?;
    Ok((networks, warnings))
}
