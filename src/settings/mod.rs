//! Turns flags, environment variables and the settings file into checked types.
//!
//! # Rules
//!
//! - Each setting is declared once, in `table.rs`. Its row gives its flag, variable, key and help.
//! - A flag wins over a variable, and a variable over the file. The exception is a flag for a list
//!   that grows, which adds to the layer below it.
//! - A bad value leaves the other settings usable, and fails only a caller that asks for its group.
//! - A setting that is left out stays `None`. Nothing here reads the record:
//!   `install/resolve/merge.rs` adds the settings that the node remembers.
//! - A value may be a secret. `Location` prints without credentials, and `RawSetting::shown` hides
//!   them.
//! - Sizes are limited, so that a run stays quick and within its pod's memory. Each limit stands
//!   beside its parser, and docs/settings.md states them all.
//!
//! # Files
//!
//! Start with `table.rs`, and then follow a value:
//!
//! - `layers.rs` collects it from a flag, a variable or the settings file, which `file.rs` reads.
//! - `raw.rs` holds it as text, and splits a list at its commas.
//! - `values.rs` parses it into a field of `Declared`. `location.rs` does so for URLs and paths,
//!   and `source.rs` for `[source.NAME]` tables.
//! - `memory.rs` turns it back into text, for the node to remember.
//! - `contradictions.rs` refuses settings that cannot both be met.
//! - `Settings::read`, below, turns `Declared` into what `install` is asked for.
//!
//! # Adding a setting
//!
//! 1. Add a row to `settings!` in `table.rs`. That makes the flag, the variable, the key and the
//!    field of `Declared`. The row's doc comment is its `--help` text, and its group decides which
//!    commands take it (see `cli/args.rs`).
//! 2. Name a parser from `values.rs` in the row. If none fits, write one there. Its error must say
//!    what was expected, and not repeat the value.
//! 3. Add a field to `Settings`, to one of its parts or to `WatchSettings`, and fill it in where
//!    that type is read, below. Apply the default there.
//! 4. If the setting says what belongs on the node, or where that may come from, end its row with a
//!    `Memory`. The node then remembers it, and `status` shows it.
//! 5. List the setting in docs/interface.md and in the chart's `values.schema.json`. Tests fail
//!    until you do.

mod contradictions;
mod file;
mod layers;
mod location;
mod memory;
mod raw;
mod source;
mod table;
mod values;

pub use contradictions::{check_declared_remove, check_skip};
pub use file::{Credential, read_credentials};
pub use layers::{FileContent, Layer, Layers, StatedSetting};
pub use location::{Location, is_loopback, percent_decoded};
pub use memory::{Memory, Provenance};
pub use raw::HIDDEN;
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

/// Everything that `install` is asked for. Here and in the parts, `None` means that the setting is
/// not set, so that what is installed or the default decides.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub layout: Layout,
    /// The architecture of the plugins. It is this machine's, except in the `check` command.
    pub arch: Arch,
    /// The release of containernetworking/plugins.
    pub plugins: ReleaseChoice,
    /// The release of flannel-io/cni-plugin.
    pub flannel: ReleaseChoice,
    pub selection: PluginSelection,
    /// The `[source.NAME]` tables, by name.
    pub sources: Option<BTreeMap<String, SourceChoice>>,
    /// Whether to remove plugins of ours that are not wanted any more.
    pub prune: bool,
    pub config: ConfigChoice,
    /// The files of `--network`: further configs to publish beside the conflist.
    pub networks: Option<Vec<PathBuf>>,
    /// The values of `--var`.
    pub variables: Option<Variables>,
    /// The node path of a file with more variables.
    pub vars_file: Option<PathBuf>,
    /// Each pair of variables that were given with only a comma between them.
    pub variables_around_commas: Vec<(String, String)>,
    pub downloading: DownloadSettings,
    pub trial: TrialMode,
    /// Whether to refuse a config that takes something from pods, such as their default route.
    pub refuses_regressions: bool,
    pub provenance: Provenance,
}

/// Which release of one project is wanted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReleaseChoice {
    pub version: Option<Version>,
    /// The archive itself, instead of a version and mirrors.
    pub archive: Option<Location>,
    /// The digests that the archive may have.
    pub pins: Option<Vec<Checksum>>,
}

/// Which plugins are installed, and how.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PluginSelection {
    /// The files of `--plugin`, by the name that each is installed under.
    pub local: Option<BTreeMap<String, PathBuf>>,
    /// The only plugins to install from the archives.
    pub only: Option<Globs>,
    /// The plugins that are never touched.
    pub skip: Option<Globs>,
    /// The plugins of which another installer's copy is kept.
    pub if_missing: Option<Globs>,
    /// The plugins that are kept out of the bin dir, whoever wrote them.
    pub remove: Option<Globs>,
}

/// Which conflist is published, and what happens to the other configs in the conf dir.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigChoice {
    /// The input file of `--conflist`.
    pub source: Option<PathBuf>,
    /// The conflist's file name in the conf dir.
    pub name: Option<String>,
    pub mode: Option<u32>,
    /// `--no-conflist`: install plugins only.
    pub disabled: Option<bool>,
    /// A node file that must exist and not be empty before the first publication.
    pub after: Option<PathBuf>,
    /// Whether every other config is retired.
    pub exclusive: Option<bool>,
    /// The names of configs that are never retired.
    pub keep_config: Option<Globs>,
    /// The plugin types that others may add to our conflist, besides the known meshes.
    pub keep_chained: Option<Globs>,
}

/// How archives are downloaded.
#[derive(Clone, Debug, PartialEq)]
pub struct DownloadSettings {
    /// The mirrors to try, in order. It holds GitHub alone if the settings name none.
    pub mirrors: Vec<Location>,
    /// Whether `mirrors` comes from the settings and not from the default.
    pub declares_mirror: bool,
    /// Whether to distrust a `.sha256` file that came over the network.
    pub require_pin: bool,
    pub ca_file: Option<PathBuf>,
    pub auth_file: Option<PathBuf>,
    /// How long a failing download is retried.
    pub retry_for: Duration,
}

/// How `watch` runs, as opposed to what it installs.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchSettings {
    /// Where to serve health and metrics. `None` serves nothing.
    pub listen: Option<SocketAddr>,
    /// How often to look at the node even without an event.
    pub resync: Duration,
    /// The name of the Kubernetes Node to annotate.
    pub annotate_node: Option<String>,
    /// Whether to keep the condition `CNIProblem` on that Node.
    pub node_condition: bool,
    pub peer_check: PeerCheck,
}

impl Settings {
    /// Builds the settings of an install from `layers`. Fails on the first fault in the settings
    /// file, on a bad value in a group that `install` takes, and on settings that contradict each
    /// other.
    pub fn read(layers: &Layers) -> Result<Self> {
        Self::read_merged(layers, Provenance::default())
    }

    /// Like `read`, for `layers` to which the remembered settings have been added. `provenance`
    /// says which those are.
    pub fn read_merged(layers: &Layers, provenance: Provenance) -> Result<Self> {
        use SettingGroup::*;

        if let Some(fault) = layers.faults.first() {
            return Err(fault.clone());
        }
        layers.check_groups(&[General, Failure, Release, Plugins, Config, Download, Peers])?;
        let layout = layers.layout()?;
        let downloading = download_settings(&layers.declared);
        let declared = layers.declared.clone();
        check_skip(&declared, &provenance)?;
        check_declared_remove(&declared, &provenance)?;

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
            variables: declared.var.filter(|values| !values.is_empty()),
            vars_file: declared.vars_file.map(|file| file.within(&layout.root)),
            variables_around_commas: layers.variables_around_commas.clone(),
            downloading,
            trial: declared.trial.unwrap_or_default(),
            refuses_regressions: declared.refuse_regressions != Some(false),
            layout,
            arch: Arch::HOST,
            provenance,
        })
    }

    /// Returns the input files of `--conflist` and `--network`, remembered or not.
    pub fn config_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.config
            .source
            .iter()
            .chain(self.networks.iter().flatten())
    }
}

impl ReleaseChoice {
    /// Returns the digests that the settings accept for the archive, which may be none.
    pub fn pins(&self) -> &[Checksum] {
        self.pins.as_deref().unwrap_or_default()
    }
}

impl WatchSettings {
    /// Returns true if both agree in the settings that the watcher applies only at its start. Those
    /// are all but `resync` and `peer_check`.
    pub fn has_same_startup_settings(&self, other: &Self) -> bool {
        *self
            == Self {
                resync: self.resync,
                peer_check: self.peer_check,
                ..other.clone()
            }
    }

    /// Builds the watcher's settings from `layers`. A bad value falls back to its default here, and
    /// `WatchSettings::check` reports it.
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

    /// Fails if a setting of the watcher has a bad value, or if `--node-condition` is given without
    /// `--annotate-node`.
    pub fn check(layers: &Layers) -> Result<()> {
        layers.check_groups(&[SettingGroup::Watch])?;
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

/// Collects the settings for downloads, and fills in their defaults.
fn download_settings(declared: &Declared) -> DownloadSettings {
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
