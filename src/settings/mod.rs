//! Settings: turns flags, variables and the settings file into types that cannot be wrong.
//!
//! - Each setting is declared once, in `table.rs`. That gives its flag, variable, key and help.
//! - A flag wins over a variable, and a variable over the file. Lists are replaced, not merged.
//! - A bad value leaves the other settings usable, and fails only a caller that asks for its group.
//! - What is not given stays `None` if the record may decide it. Nothing here reads the record.
//! - A value may be a secret. `Location` prints without credentials, and `Given::shown` hides them.
//!
//! Start at `table.rs`. Then follow a value: `layers.rs` collects it as a `Given`, `values.rs`
//! parses it into `Declared`, and `Settings::read` below makes of that what `install` is asked for.

mod contradictions;
mod file;
mod layers;
mod location;
mod raw;
mod source;
mod table;
mod values;

pub use contradictions::{PluginLists, check_declared_remove, check_remove, check_skip};
pub use file::{Credential, read_credentials};
pub use layers::{Layers, StatedSetting};
pub use location::{Location, is_loopback, percent_decoded};
pub use source::SourceChoice;
pub use table::{SETTINGS, Setting, SettingGroup, SettingShape};
pub use values::{OutputFormat, PeerCheck, TrialMode};

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::cni::{Layout, Variables, Version};
use crate::sys::checksum::Checksum;
use crate::sys::{Arch, Error, ErrorKind, Globs, Result};
use table::Declared;

pub const DEFAULT_CONFLIST_NAME: &str = "10-flannel.conflist";
pub const DEFAULT_CONFLIST_MODE: u32 = 0o600;
const DEFAULT_MIRROR: &str = "https://github.com";

/// What `install` is asked for. `None` leaves a choice to the record, or to the default.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub layout: Layout,
    /// This machine's, except in `check`.
    pub arch: Arch,
    pub plugins: ReleaseChoice,
    pub flannel: ReleaseChoice,
    pub selection: PluginSelection,
    pub sources: Option<BTreeMap<String, SourceChoice>>,
    pub prune: bool,
    pub config: ConfigChoice,
    /// The files of the further networks.
    pub networks: Option<Vec<PathBuf>>,
    pub variables: Option<Variables>,
    pub vars_file: Option<PathBuf>,
    /// A settings file declares the sources and the further networks in full.
    pub has_file: bool,
    pub downloading: DownloadSettings,
    pub trial: TrialMode,
    pub refuses_regressions: bool,
    /// `--reuse-settings`: every recorded rule that is not named stays.
    pub reuses: bool,
}

/// Which release of one project is wanted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReleaseChoice {
    pub version: Option<Version>,
    pub archive: Option<Location>,
    pub pins: Option<Vec<Checksum>>,
}

/// Which plugins are installed, and how.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PluginSelection {
    pub local: Option<BTreeMap<String, PathBuf>>,
    pub only: Option<Globs>,
    pub skip: Option<Globs>,
    pub if_missing: Option<Globs>,
    pub remove: Option<Globs>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigChoice {
    pub source: Option<PathBuf>,
    pub name: Option<String>,
    pub mode: Option<u32>,
    pub disabled: Option<bool>,
    pub after: Option<PathBuf>,
    pub exclusive: Option<bool>,
    pub keep_config: Option<Globs>,
    pub keep_chained: Option<Globs>,
}

/// How archives are downloaded.
#[derive(Clone, Debug, PartialEq)]
pub struct DownloadSettings {
    pub mirrors: Vec<Location>,
    pub declares_mirror: bool,
    pub require_pin: bool,
    pub ca_file: Option<PathBuf>,
    pub auth_file: Option<PathBuf>,
    pub retry_for: Duration,
}

/// How `watch` runs, as opposed to what it installs.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchSettings {
    pub listen: Option<SocketAddr>,
    pub resync: Duration,
    pub annotate_node: Option<String>,
    pub node_condition: bool,
    pub peer_check: PeerCheck,
}

impl Settings {
    pub fn read(layers: &Layers) -> Result<Self> {
        use SettingGroup::*;

        if let Some(fault) = layers.faults.first() {
            return Err(fault.clone());
        }
        layers.check(&[General, Failure, Release, Plugins, Config, Download, Peers])?;
        let layout = layers.layout()?;
        let downloading = downloading(&layers.declared);
        let declared = layers.declared.clone();
        check_skip(&declared)?;
        check_declared_remove(&declared)?;

        Ok(Self {
            plugins: ReleaseChoice {
                version: declared.plugins_version,
                archive: declared.plugins_archive,
                pins: declared.plugins_sha256,
            },
            flannel: ReleaseChoice {
                version: declared.flannel_version,
                archive: None,
                pins: declared.flannel_sha256,
            },
            selection: PluginSelection {
                local: declared.plugin,
                only: declared.only,
                skip: declared.skip,
                if_missing: declared.if_missing,
                remove: declared.remove,
            },
            prune: declared.prune == Some(true),
            config: ConfigChoice {
                source: declared.conflist,
                name: declared.conflist_name,
                mode: declared.conflist_mode,
                disabled: declared.no_conflist,
                after: declared
                    .conflist_after
                    .map(|file| file.within(&layout.root)),
                exclusive: declared.exclusive,
                keep_config: declared.keep_config,
                keep_chained: declared.keep_chained,
            },
            sources: declared.source,
            networks: declared.network,
            variables: declared.var,
            vars_file: declared.vars_file.map(|file| file.within(&layout.root)),
            has_file: layers.has_file,
            downloading,
            trial: declared.trial.unwrap_or_default(),
            refuses_regressions: declared.refuse_regressions == Some(true),
            layout,
            arch: Arch::HOST,
            reuses: false,
        })
    }

    pub fn declares_plugins(&self) -> bool {
        self.selection != PluginSelection::default()
            || self.plugins != ReleaseChoice::default()
            || self.flannel != ReleaseChoice::default()
    }

    /// Whether the recorded sources and further networks stay if the run names none.
    pub fn keeps_extras(&self) -> bool {
        self.reuses || !self.has_file
    }

    /// The conflist's source and the further networks, as far as the run names them.
    pub fn config_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.config
            .source
            .iter()
            .chain(self.networks.iter().flatten())
    }

    pub fn declares_config(&self) -> bool {
        self.config != ConfigChoice::default()
    }
}

impl ReleaseChoice {
    pub fn pins(&self) -> &[Checksum] {
        self.pins.as_deref().unwrap_or_default()
    }
}

impl WatchSettings {
    /// Whether both agree in what is set up once, at the start.
    pub fn serves_like(&self, other: &Self) -> bool {
        *self
            == Self {
                resync: self.resync,
                peer_check: self.peer_check,
                ..other.clone()
            }
    }

    /// A bad value falls to its default here. `check` reports it.
    pub fn read(layers: &Layers) -> Self {
        let Declared {
            listen,
            resync,
            annotate_node,
            node_condition,
            peer_check,
            ..
        } = layers.declared.clone();
        Self {
            listen,
            resync: resync.unwrap_or(Duration::from_secs(60)),
            annotate_node,
            node_condition: node_condition == Some(true),
            peer_check: peer_check.unwrap_or(PeerCheck::Off),
        }
    }

    pub fn check(layers: &Layers) -> Result<()> {
        layers.check(&[SettingGroup::Watch])?;
        if layers.declared.node_condition == Some(true) && layers.declared.annotate_node.is_none() {
            return Err(Error::new(
                ErrorKind::Settings,
                "--node-condition does not know which Node this is",
            )
            .remedy("name it with --annotate-node"));
        }
        Ok(())
    }
}

fn downloading(declared: &Declared) -> DownloadSettings {
    let mut mirrors = declared.mirror.clone().unwrap_or_default();
    let declares_mirror = !mirrors.is_empty();
    if !declares_mirror {
        mirrors.extend(Location::parse(DEFAULT_MIRROR, Path::new("/")));
    }
    DownloadSettings {
        mirrors,
        declares_mirror,
        require_pin: declared.require_pin == Some(true),
        ca_file: declared.ca_file.clone(),
        auth_file: declared.auth_file.clone(),
        retry_for: declared.retry_for.unwrap_or(Duration::from_secs(30)),
    }
}
