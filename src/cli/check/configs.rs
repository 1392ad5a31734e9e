//! Reads each config by itself, and then the good ones together.

use std::path::PathBuf;
use std::sync::Arc;

use super::report::CheckReport;
use crate::cni::NetworkConfig;
use crate::download::DownloadHooks;
use crate::install::{DownloadContext, Installer};
use crate::node::Node;
use crate::settings::{ConfigChoice, Settings};
use crate::sys::{Result, Warning, WarningKind};

pub struct CheckedConfigs {
    pub each: Vec<SingleConfig>,
    /// The settings with the configs that can stand together.
    pub together: Settings,
}

/// One valid config, and the settings that publish no other.
pub struct SingleConfig {
    pub label: String,
    pub network: Arc<NetworkConfig>,
    pub config: ConfigChoice,
    pub networks: Option<Vec<PathBuf>>,
}

impl SingleConfig {
    pub fn applied_to(&self, settings: &Settings) -> Settings {
        Settings {
            config: self.config.clone(),
            networks: self.networks.clone(),
            ..settings.clone()
        }
    }
}

pub fn read(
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
        if let Some(conflist) = read_one(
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
        let Some(network) = read_one(file.display().to_string(), alone, hooks, report) else {
            continue;
        };
        each.push(network);

        let mut with_it = together.clone();
        with_it.networks.get_or_insert_default().push(file.clone());
        if report.note(networks(&with_it, hooks)).is_some() {
            together = with_it;
        }
    }
    CheckedConfigs { each, together }
}

fn read_one(
    label: String,
    alone: Settings,
    hooks: &DownloadHooks,
    report: &mut CheckReport,
) -> Option<SingleConfig> {
    let (mut networks, warnings) = report.note(networks(&alone, hooks))?;
    let is_waiting = warnings
        .iter()
        .any(|it| it.kind == WarningKind::ConfigWaiting);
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

fn networks(
    settings: &Settings,
    hooks: &DownloadHooks,
) -> Result<(Vec<Arc<NetworkConfig>>, Vec<Warning>)> {
    let flow = Installer::new(Arc::new(Node::new(&settings.layout)), true);
    let mut warnings = Vec::new();
    let networks = flow
        .resolver(DownloadContext { settings, hooks }, None)
        .networks(&mut warnings)?;
    Ok((networks, warnings))
}
