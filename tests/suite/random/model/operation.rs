//! What can happen to a node. A new kind needs a variant here, a weight in `generate` and an arm in
//! `World::perform`.

use std::fmt;

pub use crate::random::foreign_files::Content;
use crate::support::*;

pub const OTHER_NAME: &str = "30-ours.conflist";
/// The node file that `--conflist-after` waits for, and the vars file.
pub const SUBNET_FILE: &str = "run/flannel/subnet.env";
/// The file name of most further networks.
pub const FURTHER: &str = "40-further.conflist";

/// The version of each plugin that `--plugin` gives.
pub const GIVEN_VERSION: &str = "v8.0.0";
/// The settings file that most runs with one read.
pub const SETTINGS: &str = "settings.toml";
/// Another name for the node's local mirror.
pub const SECOND_MIRROR: &str = "second-mirror";

const TEMPLATED_MTU: &str = r#""mtu":${FLANNEL_MTU}"#;
const OTHER_DATA_DIR: &str = r#""ipam":{"type":"host-local","dataDir":"/var/lib/cni/elsewhere"}"#;

#[derive(Clone, Debug)]
pub enum Operation {
    Run(Command, Manner),
    /// Another program writes a file.
    Write(Place, Content),
    /// Another program puts a link there, to a file outside both directories.
    Symlink(Place, Content),
    Delete(Place),
    Chmod(Place, u32),
    MeshJoins,
    FlanneldStarts,
    /// The subnet file goes, as at a reboot.
    FlanneldStops,
    PodStarts(Joins, Trace),
    /// Every pod is torn down.
    Drain,
    /// The file holds `{` from now on.
    Damage(StateFile),
    /// Installs with these flags, and has a watcher running during the operations.
    Watch(Vec<Flag>, Vec<Operation>),
}

/// The config that gives a pod its network.
#[derive(Clone, Copy, Debug)]
pub enum Joins {
    LiveConfig,
    /// The one with this file name.
    Config(&'static str),
}

/// What shows that a pod is attached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trace {
    Lease,
    CachedResult,
    Both,
}

#[derive(Clone, Debug)]
pub enum Command {
    Install(Vec<Flag>),
    Rollback,
    Uninstall { restore: bool, force: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    Once,
    AfterDryRun,
    Twice,
    KilledAt(&'static str),
    FailingAt(&'static str),
    /// The undo fails too.
    StuckAt(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flag {
    Version(&'static str),
    Only(&'static str),
    Skip(&'static str),
    IfMissing(&'static str),
    Remove(&'static str),
    Prune,
    Plugin(&'static str),
    /// Its CNI version and plugin types.
    Conflist(&'static str, &'static [&'static str]),
    /// A conflist that needs an MTU: this one by `--var`, or else that of flanneld's subnet file.
    Template(Option<u32>),
    /// A conflist that keeps its leases in another `ipam.dataDir`.
    MovedLeases,
    /// Its file name and plugin type. The network is named as the file is.
    Network(&'static str, &'static str),
    /// A further network with this file name that needs the MTU of flanneld's subnet file.
    NetworkTemplate(&'static str),
    /// A further network with this file name that keeps its leases in another `ipam.dataDir`.
    NetworkWithMovedLeases(&'static str),
    /// A settings file with a source of this version.
    Source(&'static str),
    /// A settings file with this name and these keys. A value is `true`, or a list with commas.
    File(&'static str, &'static [(&'static str, &'static str)]),
    /// A settings file with this name and no bytes.
    EmptyFile(&'static str),
    /// The environment variable of this setting, and its value.
    Variable(&'static str, &'static str),
    /// An empty value for this setting. It is never the mirror, since GitHub would take its place.
    Clear(&'static str),
    /// `--reuse-settings=false`. The mirror stays, because a variable names it in every run.
    WholeTruth,
    SecondMirror,
    Name(&'static str),
    Mode(u32),
    NoConflist,
    Exclusive,
    KeepConfig(&'static str),
    ConflistAfter,
    Force,
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Bin(&'static str),
    Conf(&'static str),
}

/// A number picks one of the files in that folder.
#[derive(Clone, Copy, Debug)]
pub enum StateFile {
    Record,
    Ledger,
    Intent,
    Chained,
    Contests,
    Stored(usize),
    Original(usize),
}

impl Place {
    pub fn name(self) -> &'static str {
        let (Self::Bin(name) | Self::Conf(name)) = self;
        name
    }

    pub fn path(self) -> String {
        match self {
            Self::Bin(name) => format!("/{BIN}/{name}"),
            Self::Conf(name) => format!("/{CONF}/{name}"),
        }
    }
}

/// A conflist whose one entry, a bridge, has this field too.
fn bridge_with(network: &str, field: &str) -> String {
    conflist(network, "1.0.0", &["bridge"]).replace("}]", &format!(",{field}}}]"))
}

impl Flag {
    /// Whether a run with it may drop a further network.
    pub fn drops_networks(self) -> bool {
        matches!(self, Self::Clear("network") | Self::WholeTruth)
    }

    pub fn settings_file(self) -> Option<&'static str> {
        match self {
            Self::Source(_) => Some(SETTINGS),
            Self::File(name, _) | Self::EmptyFile(name) => Some(name),
            _ => None,
        }
    }

    /// The file name of the further network that it declares.
    pub fn network(self) -> Option<&'static str> {
        match self {
            Self::Network(name, _)
            | Self::NetworkTemplate(name)
            | Self::NetworkWithMovedLeases(name) => Some(name),
            _ => None,
        }
    }

    pub fn names_conflist(self) -> bool {
        matches!(
            self,
            Self::Conflist(..) | Self::Template(_) | Self::MovedLeases
        )
    }

    pub fn reads_vars_file(self) -> bool {
        matches!(self, Self::Template(None) | Self::NetworkTemplate(_))
    }

    /// Writes the input file, if the flag names one.
    pub fn args(self, node: &Node) -> String {
        match self {
            Self::Version(version) => release(version),
            Self::Only(globs) => format!("--only {globs}"),
            Self::Skip(globs) => format!("--skip {globs}"),
            Self::IfMissing(globs) => format!("--if-missing {globs}"),
            Self::Remove(globs) => format!("--remove {globs}"),
            Self::Prune => "--prune".into(),
            Self::Plugin(name) => format!(
                "--plugin {name}={}",
                node.input(name, plugin(name, GIVEN_VERSION))
            ),
            Self::Conflist(version, types) => {
                let name = format!("{version}-{}.json", types.join("-"));
                format!(
                    "--conflist {}",
                    node.input(&name, conflist("cbr0", version, types))
                )
            }
            Self::Template(mtu) => {
                let file = node.input("template.json", bridge_with("cbr0", TEMPLATED_MTU));
                let value = mtu.map(|mtu| format!("--var FLANNEL_MTU={mtu}"));
                format!("--conflist {file} {}", value.unwrap_or_default())
            }
            Self::MovedLeases => {
                let file = node.input("moved.json", bridge_with("cbr0", OTHER_DATA_DIR));
                format!("--conflist {file}")
            }
            Self::NetworkTemplate(name) => {
                let text = bridge_with(name, TEMPLATED_MTU);
                format!(
                    "--network {}",
                    node.input(&format!("templates/{name}"), text)
                )
            }
            Self::NetworkWithMovedLeases(name) => {
                let text = bridge_with(name, OTHER_DATA_DIR);
                format!("--network {}", node.input(&format!("moved/{name}"), text))
            }
            Self::Network(name, plugin) => {
                format!(
                    "--network {}",
                    node.input(name, conflist(name, "1.0.0", &[plugin]))
                )
            }
            Self::Source(version) => {
                let archive = archive_of(&["extra", "spare"], version);
                let url = format!("{:?}", node.input("more.tgz", &archive));
                let table = source("more", &url, &archive, "");
                format!("--config {}", node.input(SETTINGS, table))
            }
            Self::File(name, keys) => {
                let mut text = String::from("# The settings of this node.\n");
                for (key, value) in keys {
                    text += &match *value {
                        "true" => format!("{key} = true\n"),
                        list => format!("{key} = {:?}\n", Vec::from_iter(list.split(','))),
                    };
                }
                format!("--config {}", node.input(name, text))
            }
            Self::EmptyFile(name) => format!("--config {}", node.input(name, "")),
            Self::Variable(..) => String::new(),
            Self::Clear(name) => format!("--{name}="),
            Self::WholeTruth => "--reuse-settings=false".into(),
            Self::SecondMirror => format!("--mirror {}", node.outside(SECOND_MIRROR)),
            Self::Name(name) => format!("--conflist-name {name}"),
            Self::Mode(mode) => format!("--conflist-mode 0{mode:o}"),
            Self::NoConflist => "--no-conflist".into(),
            Self::Exclusive => "--exclusive".into(),
            Self::KeepConfig(globs) => format!("--keep-config {globs}"),
            Self::ConflistAfter => format!("--conflist-after /{SUBNET_FILE}"),
            Self::Force => "--force".into(),
        }
    }
}

impl Command {
    pub fn args(&self, node: &Node) -> String {
        match self {
            Self::Install(flags) => {
                let mut args: Vec<String> = flags.iter().map(|flag| flag.args(node)).collect();
                if flags.iter().any(|flag| flag.reads_vars_file()) {
                    args.push(format!("--vars-file /{SUBNET_FILE}"));
                }
                format!("install {}", args.join(" "))
            }
            Self::Rollback => "rollback".into(),
            Self::Uninstall { restore, force } => {
                format!(
                    "uninstall {} {}",
                    if *restore { "--restore" } else { "" },
                    if *force { "--force" } else { "" }
                )
            }
        }
    }

    /// The process that runs it with these further arguments, and reports in JSON.
    pub fn process(&self, node: &Node, more: &str) -> std::process::Command {
        self.process_of(&binary_under_test(), node, more)
    }

    pub fn process_of(&self, binary: &str, node: &Node, more: &str) -> std::process::Command {
        let args = format!("{} {more} --output json", self.args(node));
        let mut process = node.command_of(binary, &args);
        for flag in self.flags() {
            if let Flag::Variable(name, value) = flag {
                let name = name.to_uppercase().replace('-', "_");
                process.env(format!("CNI_INSTALLER_{name}"), value);
            }
        }
        process
    }

    pub fn flags(&self) -> &[Flag] {
        if let Self::Install(flags) = self {
            flags
        } else {
            &[]
        }
    }

    pub fn is_restore(&self) -> bool {
        matches!(self, Self::Uninstall { restore: true, .. })
    }

    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Uninstall { force: true, .. }) || self.flags().contains(&Flag::Force)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run(command, Manner::Once) => write!(out, "{command:?}"),
            Self::Run(command, manner) => write!(out, "{command:?}, {manner:?}"),
            Self::Chmod(place, mode) => write!(out, "Chmod({place:?}, 0o{mode:o})"),
            other => write!(out, "{other:?}"),
        }
    }
}
