//! Settings, validated once into types that cannot be wrong.

pub mod auth;
mod file;
mod layers;
pub mod location;
pub mod table;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use layers::Layers;
use table::Group;

use crate::error::{Error, Kind, Result};
use crate::model::arch::Arch;
use crate::model::checksum::{self, Checksum};
use crate::model::globs::Globs;
use crate::model::names::default_directories;
use crate::model::version::Version;
use crate::settings::location::Location;
use crate::sys::root::Root;

pub const DEFAULT_CONFLIST_NAME: &str = "10-flannel.conflist";
pub const DEFAULT_CONFLIST_MODE: u32 = 0o600;
const DEFAULT_MIRROR: &str = "https://github.com";

/// Where the node is. All that `status`, `doctor`, `rollback` and `uninstall` need.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub root: Root,
    pub bin_dir: Option<PathBuf>,
    pub conf_dir: Option<PathBuf>,
    pub state_dir: PathBuf,
}

/// Which release of one project is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct ReleaseChoice {
    pub version: Option<Version>,
    pub archive: Option<Location>,
    pub pins: Vec<Checksum>,
}

/// Which plugins are installed, and how.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub local: BTreeMap<String, PathBuf>,
    pub only: Globs,
    pub skip: Globs,
    pub if_missing: Globs,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConfigChoice {
    pub source: Option<PathBuf>,
    pub name: Option<String>,
    pub mode: Option<u32>,
    pub disabled: bool,
    pub after: Option<PathBuf>,
    pub exclusive: bool,
    pub keep_config: Globs,
    pub keep_chained: Globs,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub mirrors: Vec<Location>,
    pub declares_mirror: bool,
    pub require_pin: bool,
    pub ca_file: Option<PathBuf>,
    pub auth_file: Option<PathBuf>,
    pub retry_for: Duration,
}

/// What the operator declared. `None` leaves the choice to the record, and then to the default.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub layout: Layout,
    pub plugins: ReleaseChoice,
    pub flannel: ReleaseChoice,
    pub selection: Option<Selection>,
    pub prune: bool,
    pub config: ConfigChoice,
    pub declares_config: bool,
    pub network: Network,
}

/// How `watch` runs, as opposed to what it installs.
#[derive(Clone, Debug, PartialEq)]
pub struct Watching {
    pub listen: Option<SocketAddr>,
    pub resync: Duration,
    pub annotate_node: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Layout {
    pub fn read(layers: &Layers) -> Result<Self> {
        let root = Root::new(&layers.path("root")?.unwrap_or_else(|| "/".into()));
        Ok(Self {
            bin_dir: node_path(layers, &root, "bin-dir")?,
            conf_dir: node_path(layers, &root, "conf-dir")?,
            state_dir: node_path(layers, &root, "state-dir")?.unwrap_or_else(|| "/var/lib/cni-installer".into()),
            root,
        })
    }

    /// The bin and conf dirs: as declared, else as recorded, else the usual ones. Another name for a
    /// recorded directory is no change.
    pub fn directories(&self, recorded: Option<(&Path, &Path)>) -> (PathBuf, PathBuf) {
        let choose = |declared: &Option<PathBuf>, fallback: &Path| {
            let is_other = |dir: &PathBuf| recorded.is_none() || self.root.follow(dir) != self.root.follow(fallback);
            declared.clone().filter(is_other).unwrap_or(fallback.into())
        };
        let (bin_dir, conf_dir) = recorded.unwrap_or(default_directories());
        (choose(&self.bin_dir, bin_dir), choose(&self.conf_dir, conf_dir))
    }
}

impl Settings {
    pub fn read(layers: &Layers) -> Result<Self> {
        if let Some(fault) = &layers.fault {
            return Err(fault.clone());
        }
        // Read elsewhere and leniently, so a bad value is reported here.
        layers.switch("keep-last-good")?;
        log_format(layers)?;
        let layout = Layout::read(layers)?;
        let selection = Selection {
            local: layers.list("plugin", values::local_plugin)?.into_iter().collect(),
            only: globs(layers, "only")?,
            skip: globs(layers, "skip")?,
            if_missing: globs(layers, "if-missing")?,
        };
        if let Some(name) = selection.local.keys().find(|name| selection.skip.matches(name)) {
            return Err(Error::new(
                Kind::Settings,
                format!("--plugin installs {name}, but --skip says never to touch it"),
            )
            .remedy("drop one of the two"));
        }
        Ok(Self {
            plugins: release_choice(layers, "plugins")?,
            flannel: release_choice(layers, "flannel")?,
            selection: layers.declares(&[Group::Release, Group::Plugins], &["prune"]).then_some(selection),
            prune: layers.switch("prune")?,
            config: ConfigChoice {
                source: layers.path("conflist")?,
                name: layers.one("conflist-name", values::conflist_name)?,
                mode: layers.one("conflist-mode", values::mode)?,
                disabled: layers.switch("no-conflist")?,
                after: node_path(layers, &layout.root, "conflist-after")?,
                exclusive: layers.switch("exclusive")?,
                keep_config: globs(layers, "keep-config")?,
                keep_chained: globs(layers, "keep-chained")?,
            },
            declares_config: layers.declares(&[Group::Config], &[]),
            network: network(layers)?,
            layout,
        })
    }
}

impl Default for Watching {
    fn default() -> Self {
        Self { listen: None, resync: Duration::from_secs(60), annotate_node: None }
    }
}

impl Watching {
    /// Each value that is valid, and the first fault.
    pub fn read(layers: &Layers) -> (Self, Option<Error>) {
        let listen = layers.one("listen", values::address);
        let resync = layers.one("resync", values::interval);
        let node = layers.one("annotate-node", values::node_name);
        let fault = listen.as_ref().err().or(resync.as_ref().err()).or(node.as_ref().err()).cloned();
        let resync = resync.ok().flatten().unwrap_or(Self::default().resync);
        (Self { listen: listen.ok().flatten(), resync, annotate_node: node.ok().flatten() }, fault)
    }
}

pub fn keeps_last_good(layers: &Layers) -> bool {
    layers.switch("keep-last-good").unwrap_or(false)
}

pub fn log_format(layers: &Layers) -> Result<Format> {
    Ok(layers.one("log-format", |text, _| text.parse().map_err(|_| "expected text or json"))?.unwrap_or_default())
}

pub fn architectures(layers: &Layers) -> Result<Vec<Arch>> {
    let listed = layers.list("arch", values::arch)?;
    Ok(if listed.is_empty() { vec![Arch::HOST] } else { listed })
}

fn node_path(layers: &Layers, root: &Root, name: &str) -> Result<Option<PathBuf>> {
    layers.one(name, |text, base| {
        let path = values::node_path(text, if root.is_host() { base } else { Path::new("/") });
        if path.to_str().is_some() { Ok(path) } else { Err("the path is not valid UTF-8") }
    })
}

fn globs(layers: &Layers, name: &str) -> Result<Globs> {
    let parse = |values: &[String], _: &Path| {
        Globs::try_from(values.iter().filter(|value| !value.is_empty()).cloned().collect::<Vec<_>>())
    };
    Ok(layers.all(name, parse)?.unwrap_or_default())
}

fn release_choice(layers: &Layers, project: &str) -> Result<ReleaseChoice> {
    let pins = |text: &str, _: &Path| checksum::parse(text).map_err(|reason| format!("it {reason}"));
    Ok(ReleaseChoice {
        version: layers.one(&format!("{project}-version"), |text, _| text.parse::<Version>())?,
        archive: layers.one(&format!("{project}-archive"), Location::parse)?,
        pins: layers.list(&format!("{project}-sha256"), pins)?.concat(),
    })
}

fn network(layers: &Layers) -> Result<Network> {
    let mut mirrors = layers.list("mirror", Location::parse)?;
    let declares_mirror = !mirrors.is_empty();
    if !declares_mirror {
        mirrors.extend(Location::parse(DEFAULT_MIRROR, Path::new("/")));
    }
    Ok(Network {
        mirrors,
        declares_mirror,
        require_pin: layers.switch("require-pin")?,
        ca_file: layers.path("ca-file")?,
        auth_file: layers.path("auth-file")?,
        retry_for: layers.one("retry-for", values::duration)?.unwrap_or(Duration::from_secs(30)),
    })
}
