//! Fits a first install to what is on the node already, where the settings leave a choice open.
//!
//! - Flannel's config is the default only where no other network is in use. Beside such a network
//!   only plugins are installed, and its own copies of them stay.
//! - A flannel config that pods get now is adopted, under its own name.
//! - Another installer's newer plugins stay, unless the run names a release.
//!
//! Each choice is remembered as a setting whose setter is the node. So `status` shows it, and a
//! later run can change it like any other.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde_json::Value;

use super::config::STOCK;
use super::{MergedSettings, Resolver};
use crate::cni::{self, Multus, MultusTarget, NetworkConfig, Origin, Version};
use crate::node::{
    Analysis, Build, ConfigFile, Node, PluginFiles, Program, ProgramResults, ask_programs,
    inspect_without_state,
};
use crate::settings::DEFAULT_CONFLIST_NAME;
use crate::state::{DeclaredSettings, Generation, Setter, SettingItem};
use crate::sys::{Result, Warning, WarningKind, base_name, text};

/// Returns `merged` with the conflist that suits the node, if the settings name none.
pub fn choose_conflist(node: &Node, mut merged: MergedSettings) -> Result<MergedSettings> {
    let MergedSettings {
        settings,
        declaration,
        warnings,
    } = &mut merged;
    let choice = &mut settings.config;
    if choice.source.is_some() || choice.name.is_some() || choice.disabled.is_some() {
        return Ok(merged);
    }
    let dirs: [PathBuf; 2] = settings.layout.directories(None).into();
    let found: Result<_> = inspect_without_state(node, |snapshot| {
        let analysis = Analysis::new(snapshot, None, dirs.clone());
        Ok((other_network(&analysis)?, flannel_conflist(&analysis)?))
    });
    let is_further = |name: &str| {
        settings
            .networks
            .iter()
            .flatten()
            .any(|file| base_name(file) == name)
    };
    match found? {
        // `--exclusive` asks for our config in place of all others.
        (Some(network), _) if choice.exclusive != Some(true) => {
            remember(declaration, "no-conflist", ["true".into()]);
            choice.disabled = Some(true);
            let message = format!(
                "{network} is in use, so only plugins are installed; for flannel's config instead, pass --no-conflist=false"
            );
            warnings.push(Warning::new(WarningKind::OtherNetwork, message));
        }
        (_, Some(name)) if name != DEFAULT_CONFLIST_NAME && !is_further(&name) => {
            remember(declaration, "conflist-name", [name.clone()]);
            choice.name = Some(name);
        }
        _ => {}
    }
    Ok(merged)
}

/// Returns the valid configs among `files`, each with its file. Multus is only as much of a network
/// as the config that it leads to, so it is left out unless it has its own copy of another
/// vendor's.
fn networks_in(files: &[Rc<ConfigFile>]) -> Vec<(&ConfigFile, NetworkConfig)> {
    let mut networks = Vec::new();
    for file in files {
        let Some(config) = file.valid() else { continue };
        match Multus::of(config).map(|multus| multus.target()) {
            Some(MultusTarget::Copy(copy)) if copy.flannel().is_none() => {
                networks.push((&**file, copy))
            }
            Some(_) => {}
            None => networks.push((file, (**config).clone())),
        }
    }
    networks
}

/// Names a network that is in use and is not flannel's. Returns `None` if there is none, or if pods
/// get the config that we would adopt anyway.
fn other_network(analysis: &Analysis) -> Result<Option<String>> {
    let pods = analysis.pod_groups()?;
    let files = [
        analysis.loaded_configs()?.files.clone(),
        analysis.load_order()?,
    ]
    .concat();
    let networks = networks_in(&files);
    let is_adoptable = |(file, config): &(&ConfigFile, NetworkConfig)| {
        config.flannel().is_some() || file.path == analysis.conf_dir.join(DEFAULT_CONFLIST_NAME)
    };
    if networks.first().is_some_and(is_adoptable) {
        return Ok(None);
    }
    let mut others = networks.iter().filter(|network| !is_adoptable(network));
    if let Some((file, config)) = others.find(|(_, config)| analysis.is_in_use(config, &pods)) {
        return Ok(Some(format!(
            "the network {:?} of {}",
            config.name(),
            file.name()
        )));
    }

    if let Some(template) = &analysis.runtime()?.conf_template {
        let template = template.display();
        return Ok(Some(format!("containerd's conf_template {template}")));
    }

    // A config that is built into its runtime shows only in the cache of its pods.
    let running = pods
        .iter()
        .filter(|pods| pods.is_running && !pods.is_loopback());
    let built_in = running.map(|pods| &pods.config).find(|config| {
        let has_file = networks
            .iter()
            .any(|(_, other)| other.name() == config.name());
        !has_file && config.flannel().is_none() && Multus::of(config).is_none()
    });
    Ok(built_in.map(|config| format!("the network {:?}", config.name())))
}

/// Returns the name of the flannel conflist to adopt: the one that pods get now, or else the first
/// that has settings of its own.
fn flannel_conflist(analysis: &Analysis) -> Result<Option<String>> {
    let files = analysis.load_order()?;
    let adopted = networks_in(&files)
        .into_iter()
        .enumerate()
        .find(|(index, (file, config))| {
            let is_wanted = || *index == 0 || differs_from_stock(config);
            file.name() == DEFAULT_CONFLIST_NAME
                || (file.is_list() && config.flannel().is_some() && is_wanted())
        });
    Ok(adopted.map(|(_, (file, _))| file.name()))
}

/// Returns the path of the old-style flannel config that pods get now, if flannel's stock config
/// would take something from them: a setting, or the network that they are on.
pub fn old_style_flannel_config(analysis: &Analysis) -> Result<Option<PathBuf>> {
    let files = analysis.load_order()?;
    let first = networks_in(&files).into_iter().next();
    let Some((file, config)) =
        first.filter(|(file, config)| !file.is_list() && config.flannel().is_some())
    else {
        return Ok(None);
    };
    let has_other_pods = stock()["name"] != config.name()
        && analysis
            .pod_groups()?
            .iter()
            .any(|pods| pods.config.name() == config.name());
    Ok((has_other_pods || differs_from_stock(&config)).then(|| file.path.clone()))
}

fn stock() -> Value {
    serde_json::from_str(STOCK).unwrap_or_default()
}

/// Returns true if some entry of `config` sets what flannel's stock config does not.
fn differs_from_stock(config: &NetworkConfig) -> bool {
    let stock = stock();
    let mut entries = config.plugins.iter().enumerate();
    entries.any(|(index, entry)| has_own_settings(entry, &stock["plugins"][index]))
}

/// Returns true if `entry` sets anything that `stock` does not set alike.
fn has_own_settings(entry: &Value, stock: &Value) -> bool {
    match entry.as_object() {
        Some(fields) => fields
            .iter()
            .filter(|(key, _)| !matches!(key.as_str(), "name" | "cniVersion"))
            .any(|(key, value)| has_own_settings(value, &stock[key])),
        None => entry != stock,
    }
}

/// Adds `texts` to the remembered setting `name`, as chosen for the node.
fn remember(
    declaration: &mut DeclaredSettings,
    name: &str,
    texts: impl IntoIterator<Item = String>,
) {
    let mut items = declaration.items(name).to_vec();
    items.extend(texts.into_iter().map(|text| SettingItem {
        text,
        set_by: Setter::Node,
        had_credentials: false,
    }));
    items.sort_by(|left, right| left.text.cmp(&right.text));
    declaration.set(name, items);
}

impl Resolver<'_> {
    /// At a first install, lets another installer's plugins stay if its network is in use, or if
    /// they are newer than a release that nobody has named. Returns what the operator should know.
    pub(super) fn spare_others_plugins(&self, generation: &mut Generation) -> Vec<Warning> {
        let theirs = self.others_plugins(generation);
        let mut declaration = generation.declaration.take().unwrap_or_default();
        let is_beside_other = declaration
            .items("no-conflist")
            .iter()
            .any(|item| item.set_by == Setter::Node);
        let mut warnings = Vec::new();
        let mut kept = Vec::new();
        if is_beside_other {
            kept.extend(theirs.iter().map(|program| base_name(&program.path)));
            if !kept.is_empty() {
                let message = format!(
                    "the working copies of these plugins stay, since that network's installer may write them: {}; to replace them, pass --if-missing=",
                    text::first_few(&kept)
                );
                warnings.push(Warning::new(WarningKind::OtherNetwork, message));
            }
        } else if let Some(downgrade) = self.downgrade_of(generation, &theirs) {
            let Downgrade { names, from, to } = downgrade;
            let list = text::first_few(&names);
            let plugins = &self.settings.plugins;
            let message = if plugins.version.is_some() || plugins.archive.is_some() {
                format!(
                    "this is a downgrade of another installer's plugins from {from} to {to}: {list}"
                )
            } else {
                kept = names;
                format!(
                    "another installer's plugins of {from} are newer than {to}, so they stay: {list}; to replace them, name a --plugins-version"
                )
            };
            warnings.push(Warning::new(WarningKind::Downgrade, message));
        }

        for name in &kept {
            generation.rules.if_missing = generation.rules.if_missing.with_name(name);
        }
        remember(&mut declaration, "if-missing", kept);
        generation.declaration = Some(declaration);
        warnings
    }

    /// Returns the programs that stand where `generation` would put a plugin of an upstream
    /// release. One that cannot be looked at is left for the planner to report.
    fn others_plugins(&self, generation: &Generation) -> Vec<Program> {
        let is_upstreams = |origin: &Origin| [Origin::PLUGINS, Origin::FLANNEL].contains(origin);
        let paths = Vec::from_iter(generation.plugins().filter_map(|(path, file)| {
            let is_replaced =
                is_upstreams(&file.plugin()?.origin) && !generation.accepts_other_copy(path);
            is_replaced.then_some(path)
        }));
        inspect_without_state(self.node, |snapshot| {
            let programs = paths.iter().map(|path| snapshot.program(path));
            programs.flatten().flatten().collect()
        })
    }

    /// Asks `theirs` for their releases, and returns those that are newer than the generation's.
    fn downgrade_of(&self, generation: &Generation, theirs: &[Program]) -> Option<Downgrade> {
        let is_reference = |program: &&Program| {
            cni::REFERENCE_PLUGINS.contains(&base_name(&program.path).as_str())
        };
        let theirs = Vec::from_iter(theirs.iter().filter(is_reference));
        let ours = planned_program(generation, &theirs.first()?.path)?;

        let mut results = ProgramResults::default();
        let named: Option<Version> = generation
            .plugins_version()
            .and_then(|version| version.parse().ok());
        for program in theirs
            .iter()
            .copied()
            .chain(named.is_none().then_some(&ours))
        {
            results.releases.get_if_known(program);
        }
        ask_programs(
            PluginFiles {
                node: self.node,
                workspace: self.workspace,
            },
            &mut results,
        );
        let release_of = |program: &Program| results.releases.get(program).ok()?.clone();

        let to = named.or_else(|| release_of(&ours))?;
        let newer = theirs.iter().filter_map(|program| {
            let release = release_of(program).filter(|release| *release > to)?;
            Some((base_name(&program.path), release))
        });
        let (names, releases): (Vec<String>, Vec<Version>) = newer.unzip();
        let from = releases.into_iter().max_by_key(|release| release.numbers)?;
        Some(Downgrade { names, from, to })
    }
}

/// Another installer's plugins that are newer than ours.
struct Downgrade {
    names: Vec<String>,
    /// The newest release among them.
    from: Version,
    to: Version,
}

fn planned_program(generation: &Generation, path: &Path) -> Option<Program> {
    Some(Program {
        path: path.into(),
        file: path.into(),
        build: Build::Planned(generation.files.get(path)?.sha256),
    })
}
