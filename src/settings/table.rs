//! Declares every setting, once. A setting's name serves as its flag, its environment variable and
//! its key in the settings file, and its doc comment is its line in `--help`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::location::Location;
use super::memory::{Memory, ToTexts};
use super::raw::{ItemKind, Parsed, RawSetting};
use super::source::SourceChoice;
use super::values::{self, NodePath, OutputFormat, PeerCheck, TrialMode};
use crate::cni::{Variables, Version};
use crate::sys::checksum::Checksum;
use crate::sys::{Arch, Globs, Root};

/// What kind of value a setting takes. The text in a variant names the value in `--help`.
#[derive(Clone, Copy, PartialEq)]
pub enum SettingShape {
    /// True or false.
    Switch,
    /// A single value.
    One(&'static str),
    /// Several values, separated by commas or given one by one.
    List(&'static str, ItemKind),
    /// TOML tables, which only the settings file can give.
    Tables,
}

/// The heading that a setting stands under in `--help`. It also decides which commands take the
/// setting.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum SettingGroup {
    #[strum(to_string = "Node")]
    Node,
    #[strum(to_string = "Releases")]
    Release,
    #[strum(to_string = "Plugins")]
    Plugins,
    #[strum(to_string = "Network config")]
    Config,
    #[strum(to_string = "Download")]
    Download,
    #[strum(to_string = "Safety")]
    Failure,
    #[strum(to_string = "Other nodes")]
    Peers,
    #[strum(to_string = "Watching")]
    Watch,
    #[strum(to_string = "Architectures")]
    Fetch,
    #[strum(to_string = "General")]
    General,
}

/// The description of one setting, made from its row in `settings!`.
pub struct Setting {
    /// The flag without its dashes, which is also the key in the settings file.
    pub name: &'static str,
    pub shape: SettingShape,
    pub group: SettingGroup,
    pub help: &'static str,
    /// Parses a raw value, and stores it in the setting's field of `Declared`.
    pub store: fn(&RawSetting, &mut Declared) -> Parsed<()>,
    /// How a node remembers the setting. It is `None` for one that only says how a run behaves.
    pub memory: Option<Memory>,
    /// Returns the texts under which a node remembers the setting's value in `Declared`.
    pub texts: fn(&Declared, &Root) -> Vec<String>,
}

impl Setting {
    /// Returns the setting of this name, if there is one.
    pub fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name == name)
    }

    /// Returns the name of the setting's environment variable, such as `CNI_INSTALLER_BIN_DIR`.
    pub fn variable(&self) -> String {
        format!(
            "CNI_INSTALLER_{}",
            self.name.to_uppercase().replace('-', "_")
        )
    }

    /// Returns the default as the help text words it, if that ends in `[default: ...]`.
    pub fn default(&self) -> Option<&'static str> {
        self.help.split_once("[default: ")?.1.strip_suffix(']')
    }

    /// Returns true if the settings file may give this setting. It may give all but `config`, since
    /// the file cannot name itself.
    pub fn is_key(&self) -> bool {
        self.name != "config"
    }
}

/// Makes a field of `Declared` and an item of `SETTINGS` from each row.
///
/// A row reads `field: Type = "name", group, shape, parser;`. The group is a `SettingGroup`, the
/// shape is a `SettingShape`, and the parser is a function of `values.rs`. A setting that the node
/// remembers has its `Memory` after the parser.
macro_rules! settings {
    (@memory) => { None };
    (@memory $memory:ident) => { Some(Memory::$memory) };
    (@texts $field:ident) => { |_, _| Vec::new() };
    (@texts $field:ident $memory:ident) => {
        |declared, root| declared.$field.iter().flat_map(|value| value.to_texts(root)).collect()
    };
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $name:literal, $group:ident, $shape:expr, $parse:ident $(, $memory:ident)?;)*) => {
        /// What the operator declared. A setting that was left out is `None`.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Declared {
            $($(#[doc = $help])+ pub $field: Option<$type>,)*
        }

        /// Every setting, in the order of the rows.
        pub const SETTINGS: &[Setting] = {
            use SettingShape::*;
            &[$(Setting {
                name: $name,
                shape: $shape,
                group: SettingGroup::$group,
                help: concat!($($help),+).trim_ascii(),
                store: |raw, declared| {
                    declared.$field = Some(values::$parse(raw)?);
                    Ok(())
                },
                memory: settings!(@memory $($memory)?),
                texts: settings!(@texts $field $($memory)?),
            },)*]
        };
    };
}

settings! {
    /// Treat this directory as the node's root. It may be a mounted image [default: /]
    root: PathBuf = "root", Node, One("DIR"), input_path;
    /// Where the plugins go [default: as last time, else /opt/cni/bin]
    bin_dir: NodePath = "bin-dir", Node, One("DIR"), node_path, Stays;
    /// Where the network configs go [default: as last time, else /etc/cni/net.d]
    conf_dir: NodePath = "conf-dir", Node, One("DIR"), node_path, Stays;
    /// Where cni-installer keeps its state and backups [default: /var/lib/cni-installer]
    state_dir: NodePath = "state-dir", Node, One("DIR"), node_path;
    /// The release of the CNI plugins [default: as installed, else v1.9.1]
    plugins_version: Version = "plugins-version", Release, One("TAG"), version, Stays;
    /// The SHA-256 of the plugins archive [default: the built-in one]
    plugins_sha256: Vec<Checksum> = "plugins-sha256", Release, List("DIGEST", ItemKind::Words), pins, Stays;
    /// The release of flannel's plugin [default: as installed, else v1.9.1-flannel3]
    flannel_version: Version = "flannel-version", Release, One("TAG"), version, Stays;
    /// The SHA-256 of flannel's archive [default: the built-in one]
    flannel_sha256: Vec<Checksum> = "flannel-sha256", Release, List("DIGEST", ItemKind::Words), pins, Stays;
    /// Never touch these plugins
    skip: Globs = "skip", Release, List("GLOB", ItemKind::Words), globs, Grows;
    /// More plugins, as [source.NAME] tables
    source: BTreeMap<String, SourceChoice> = "source", Release, Tables, sources, Replaced;
    /// Install the plugins from this archive
    plugins_archive: Location = "plugins-archive", Plugins, One("URL|PATH"), location, Stays;
    /// Install a local file as a plugin, in place of an archive's
    plugin: BTreeMap<String, PathBuf> = "plugin", Plugins, List("NAME=PATH", ItemKind::NamedPaths), local_plugins, Grows;
    /// Install just these plugins from the archives
    only: Globs = "only", Release, List("GLOB", ItemKind::Words), globs, Replaced;
    /// Keep other installers' copies of these plugins. Give '*' for all
    if_missing: Globs = "if-missing", Plugins, List("GLOB", ItemKind::Words), globs, Grows;
    /// Delete these plugins, whoever wrote them, and keep them deleted
    remove: Globs = "remove", Plugins, List("GLOB", ItemKind::Words), removals, Grows;
    /// Remove the plugins that earlier runs installed and that are no longer wanted
    prune: bool = "prune", Plugins, Switch, switch;
    /// Keep the node's settings that this run does not name; false resets them [default: true]
    reuse_settings: bool = "reuse-settings", Plugins, Switch, switch;
    /// The main network's config, for Kubernetes [default: as last time, else the node's flannel config, else
    /// flannel's stock one]
    conflist: PathBuf = "conflist", Config, One("FILE"), input_path, Stays;
    /// The file name that it gets on the node [default: 10-flannel.conflist]
    conflist_name: String = "conflist-name", Config, One("NAME"), conflist_name, Stays;
    /// The file mode of the configs [default: 0600]
    conflist_mode: u32 = "conflist-mode", Config, One("OCTAL"), mode, Stays;
    /// Write no main network, not even flannel's
    no_conflist: bool = "no-conflist", Config, Switch, switch, Stays;
    /// Write no config until this file on the node is there and not empty
    conflist_after: NodePath = "conflist-after", Config, One("FILE"), node_path, Replaced;
    /// Add a network that containers choose by name. That suits Nomad, podman and Multus
    network: Vec<PathBuf> = "network", Config, List("FILE", ItemKind::Paths), networks, Grows;
    /// Replace ${NAME} in the configs with VALUE
    var: Variables = "var", Config, List("NAME=VALUE", ItemKind::Variables), variables, Grows;
    /// A file on the node with more NAME=VALUE lines. The configs wait for it
    vars_file: NodePath = "vars-file", Config, One("FILE"), node_path, Replaced;
    /// Move every other config into the backups
    exclusive: bool = "exclusive", Config, Switch, switch, Replaced;
    /// Never move configs with these names into the backups
    keep_config: Globs = "keep-config", Config, List("GLOB", ItemKind::Words), globs, Grows;
    /// Let other programs add these plugins to the pods' config, as service meshes do
    keep_chained: Globs = "keep-chained", Config, List("TYPE", ItemKind::Words), globs, Grows;
    /// Download from this copy of GitHub's releases [default: https://github.com]
    mirror: Vec<Location> = "mirror", Download, List("URL|DIR", ItemKind::Locations), locations, Replaced;
    /// Accept only built-in or given digests, and no downloaded .sha256
    require_pin: bool = "require-pin", Download, Switch, switch, Replaced;
    /// Extra root certificates, in PEM
    ca_file: PathBuf = "ca-file", Download, One("FILE"), input_path, Replaced;
    /// A TOML file with credentials for the mirrors
    auth_file: PathBuf = "auth-file", Download, One("FILE"), input_path, Replaced;
    /// How long a failing download is retried [default: 30s]
    retry_for: Duration = "retry-for", Download, One("DURATION"), duration;
    /// Try each change on a throwaway pod first: `auto`, `require` or `off` [default: auto]
    trial: TrialMode = "trial", Failure, One("MODE"), trial_mode;
    /// Refuse a change that takes something from pods, such as their default route [default: true]
    refuse_regressions: bool = "refuse-regressions", Failure, Switch, switch;
    /// If the settings cannot be applied, keep what is installed, repair it, and only warn
    keep_last_good: bool = "keep-last-good", Failure, Switch, switch;
    /// Probe other nodes: `off`, `report` or `gate`. With `gate`, a rollout stops if it cuts this
    /// node off [default: off; doctor: report]
    peer_check: PeerCheck = "peer-check", Peers, One("MODE"), peer_check;
    /// Serve /healthz, /readyz and /metrics here
    listen: SocketAddr = "listen", Watch, One("ADDR"), address;
    /// Check the files this often, even if no change is reported [default: 60s]
    resync: Duration = "resync", Watch, One("DURATION"), interval;
    /// Put the installed version and config digest on this Kubernetes Node
    annotate_node: String = "annotate-node", Watch, One("NAME"), node_name;
    /// Keep the condition CNIProblem on that Node
    node_condition: bool = "node-condition", Watch, Switch, switch;
    /// Architectures to fetch or check [default: this machine's]
    arch: Vec<Arch> = "arch", Fetch, List("ARCH", ItemKind::Words), architectures;
    /// Read settings from this TOML file [default: /etc/cni-installer/config.toml, if there]
    config: PathBuf = "config", General, One("FILE"), input_path;
    /// Logs on stderr as `text` or `json` [default: text]
    log_format: OutputFormat = "log-format", General, One("FORMAT"), format;
}
