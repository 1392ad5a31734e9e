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
    #[strum(to_string = "Failure")]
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
    /// Prefix of every node path, but not of input files [default: /]
    root: PathBuf = "root", Node, One("DIR"), input_path;
    /// Where plugins go [default: as recorded, else /opt/cni/bin]
    bin_dir: NodePath = "bin-dir", Node, One("DIR"), node_path, Stays;
    /// Where the conflist goes [default: as recorded, else /etc/cni/net.d]
    conf_dir: NodePath = "conf-dir", Node, One("DIR"), node_path, Stays;
    /// Where the record, store and originals are kept [default: /var/lib/cni-installer]
    state_dir: NodePath = "state-dir", Node, One("DIR"), node_path;
    /// Release of containernetworking/plugins [default: as installed, else v1.9.1]
    plugins_version: Version = "plugins-version", Release, One("TAG"), version, Stays;
    /// Accepted digests of the plugins archive [default: the built-in catalog]
    plugins_sha256: Vec<Checksum> = "plugins-sha256", Release, List("DIGEST", ItemKind::Words), pins, Stays;
    /// Release of flannel-io/cni-plugin, used if the config needs it [default: as installed, else
    /// v1.9.1-flannel3]
    flannel_version: Version = "flannel-version", Release, One("TAG"), version, Stays;
    /// Accepted digests of the flannel archive [default: the built-in catalog]
    flannel_sha256: Vec<Checksum> = "flannel-sha256", Release, List("DIGEST", ItemKind::Words), pins, Stays;
    /// Never touch these plugins; `flannel` also leaves out its release
    skip: Globs = "skip", Release, List("GLOB", ItemKind::Words), globs, Grows;
    /// Further plugins, as [source.NAME] tables
    source: BTreeMap<String, SourceChoice> = "source", Release, Tables, sources, Replaced;
    /// The plugins archive itself, instead of a version and mirrors
    plugins_archive: Location = "plugins-archive", Plugins, One("URL|PATH"), location, Stays;
    /// Install a local file as a plugin; wins over the archives
    plugin: BTreeMap<String, PathBuf> = "plugin", Plugins, List("NAME=PATH", ItemKind::NamedPaths), local_plugins, Grows;
    /// Install just these plugins from the archives
    only: Globs = "only", Release, List("GLOB", ItemKind::Words), globs, Replaced;
    /// Keep another installer's copy of these plugins
    if_missing: Globs = "if-missing", Plugins, List("GLOB", ItemKind::Words), globs, Grows;
    /// Keep these plugins out of the bin dir, whoever wrote them
    remove: Globs = "remove", Plugins, List("GLOB", ItemKind::Words), removals, Grows;
    /// Remove plugins of ours that are no longer wanted
    prune: bool = "prune", Plugins, Switch, switch;
    /// Keep the node's settings that this run does not name; false resets them [default: true]
    reuse_settings: bool = "reuse-settings", Plugins, Switch, switch;
    /// Source of the network config [default: as recorded, else a valid one under our name, else
    /// flannel's]
    conflist: PathBuf = "conflist", Config, One("FILE"), input_path, Stays;
    /// Its name in the conf dir [default: 10-flannel.conflist]
    conflist_name: String = "conflist-name", Config, One("NAME"), conflist_name, Stays;
    /// Its mode [default: 0600]
    conflist_mode: u32 = "conflist-mode", Config, One("OCTAL"), mode, Stays;
    /// Install plugins only, and leave the conf dir alone
    no_conflist: bool = "no-conflist", Config, Switch, switch, Stays;
    /// Put off the first publication until this node file is there and not empty
    conflist_after: NodePath = "conflist-after", Config, One("FILE"), node_path, Replaced;
    /// Publish these further configs too, under their own file names
    network: Vec<PathBuf> = "network", Config, List("FILE", ItemKind::Paths), networks, Grows;
    /// Replace ${NAME} in our configs
    var: Variables = "var", Config, List("NAME=VALUE", ItemKind::Variables), variables, Grows;
    /// A node file with more such lines. The first publication waits for it
    vars_file: NodePath = "vars-file", Config, One("FILE"), node_path, Replaced;
    /// Retire every other config
    exclusive: bool = "exclusive", Config, Switch, switch, Replaced;
    /// Never retire configs with these names
    keep_config: Globs = "keep-config", Config, List("GLOB", ItemKind::Words), globs, Grows;
    /// Plugin types that others may add to our conflist, besides the known meshes
    keep_chained: Globs = "keep-chained", Config, List("TYPE", ItemKind::Words), globs, Grows;
    /// Sources with GitHub's path layout, tried in order [default: https://github.com]
    mirror: Vec<Location> = "mirror", Download, List("URL|DIR", ItemKind::Locations), locations, Replaced;
    /// Never trust a .sha256 that came over the network
    require_pin: bool = "require-pin", Download, Switch, switch, Replaced;
    /// Extra root certificates, in PEM
    ca_file: PathBuf = "ca-file", Download, One("FILE"), input_path, Replaced;
    /// Credentials by origin, in TOML
    auth_file: PathBuf = "auth-file", Download, One("FILE"), input_path, Replaced;
    /// How long a failing download is retried [default: 30s]
    retry_for: Duration = "retry-for", Download, One("DURATION"), duration;
    /// Give a trial pod a network before publishing: `auto`, `require` or `off` [default: auto]
    trial: TrialMode = "trial", Failure, One("MODE"), trial_mode;
    /// Refuse a change that takes something from pods, such as their default route [default: true]
    refuse_regressions: bool = "refuse-regressions", Failure, Switch, switch;
    /// If the settings are bad or cannot be met, repair to the record and warn
    keep_last_good: bool = "keep-last-good", Failure, Switch, switch;
    /// Probe other nodes: off, report, or gate to hold a rollout [default: off; doctor: report]
    peer_check: PeerCheck = "peer-check", Peers, One("MODE"), peer_check;
    /// Serve /healthz, /readyz and /metrics here
    listen: SocketAddr = "listen", Watch, One("ADDR"), address;
    /// Look this often even without an event [default: 60s]
    resync: Duration = "resync", Watch, One("DURATION"), interval;
    /// Put the installed version and config digest on this Kubernetes Node
    annotate_node: String = "annotate-node", Watch, One("NAME"), node_name;
    /// Keep the condition CNIProblem on that Node
    node_condition: bool = "node-condition", Watch, Switch, switch;
    /// Architectures to fetch or check [default: this machine's]
    arch: Vec<Arch> = "arch", Fetch, List("ARCH", ItemKind::Words), architectures;
    /// Settings file [default: /etc/cni-installer/config.toml, if there]
    config: PathBuf = "config", General, One("FILE"), input_path;
    /// Logs on stderr as `text` or `json` [default: text]
    log_format: OutputFormat = "log-format", General, One("FORMAT"), format;
}
