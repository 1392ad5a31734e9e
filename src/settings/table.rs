//! Every setting, once: its name serves as the flag, the variable and the key.

/// What a setting takes. The text names the value in `--help`.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Switch,
    One(&'static str),
    List(&'static str),
}

/// The heading that a setting stands under, which also decides the commands that take it.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Group {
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
    #[strum(to_string = "Watching")]
    Watch,
    #[strum(to_string = "Mirror")]
    Fetch,
    #[strum(to_string = "General")]
    General,
}

pub struct Setting {
    pub name: &'static str,
    pub shape: Shape,
    pub group: Group,
    pub help: &'static str,
}

impl Setting {
    pub fn variable(&self) -> String {
        format!("CNI_INSTALLER_{}", self.name.to_uppercase().replace('-', "_"))
    }

    /// The settings file cannot name itself.
    pub fn is_key(&self) -> bool {
        self.name != "config"
    }
}

const fn setting(group: Group, name: &'static str, shape: Shape, help: &'static str) -> Setting {
    Setting { name, shape, group, help }
}

#[rustfmt::skip]
pub const SETTINGS: &[Setting] = {
    use Group::*;
    use Shape::*;
    &[
        setting(Node, "root", One("DIR"), "Prefix of every node path, but not of input files [default: /]"),
        setting(Node, "bin-dir", One("DIR"), "Where plugins go [default: as recorded, else /opt/cni/bin]"),
        setting(Node, "conf-dir", One("DIR"), "Where the conflist goes [default: as recorded, else /etc/cni/net.d]"),
        setting(Node, "state-dir", One("DIR"), "Where the record, store and originals are kept [default: /var/lib/cni-installer]"),
        setting(Release, "plugins-version", One("TAG"), "Release of containernetworking/plugins [default: as installed, else v1.9.1]"),
        setting(Release, "plugins-sha256", List("DIGEST"), "Accepted digests of the plugins archive [default: the built-in catalog]"),
        setting(Release, "flannel-version", One("TAG"), "Release of flannel-io/cni-plugin, used if the config needs it [default: as installed, else v1.9.1-flannel3]"),
        setting(Release, "flannel-sha256", List("DIGEST"), "Accepted digests of the flannel archive [default: the built-in catalog]"),
        setting(Release, "skip", List("GLOB"), "Never touch these plugins; `flannel` also leaves out its release"),
        setting(Plugins, "plugins-archive", One("URL|PATH"), "The plugins archive itself, instead of a version and mirrors"),
        setting(Plugins, "plugin", List("NAME=PATH"), "Install a local file as a plugin; wins over the archives"),
        setting(Plugins, "only", List("GLOB"), "Install just these plugins from the archives"),
        setting(Plugins, "if-missing", List("GLOB"), "Keep another installer's copy of these plugins"),
        setting(Plugins, "prune", Switch, "Remove plugins of ours that are no longer wanted"),
        setting(Config, "conflist", One("FILE"), "Source of the network config [default: as recorded, else a valid one under our name, else flannel's]"),
        setting(Config, "conflist-name", One("NAME"), "Its name in the conf dir [default: 10-flannel.conflist]"),
        setting(Config, "conflist-mode", One("OCTAL"), "Its mode [default: 0600]"),
        setting(Config, "no-conflist", Switch, "Install plugins only, and leave the conf dir alone"),
        setting(Config, "conflist-after", One("FILE"), "Put off the first publication until this node file is there and not empty"),
        setting(Config, "exclusive", Switch, "Retire every other config"),
        setting(Config, "keep-config", List("GLOB"), "Never retire configs with these names"),
        setting(Config, "keep-chained", List("TYPE"), "Plugin types that others may add to our conflist, besides the known meshes"),
        setting(Download, "mirror", List("URL|DIR"), "Sources with GitHub's path layout, tried in order [default: https://github.com]"),
        setting(Download, "require-pin", Switch, "Never trust a .sha256 that came over the network"),
        setting(Download, "ca-file", One("FILE"), "Extra root certificates, in PEM"),
        setting(Download, "auth-file", One("FILE"), "Credentials by origin, in TOML"),
        setting(Download, "retry-for", One("DURATION"), "How long a failing download is retried [default: 30s]"),
        setting(Failure, "keep-last-good", Switch, "If the settings are bad or cannot be met, repair to the record and warn"),
        setting(Watch, "listen", One("ADDR"), "Serve /healthz, /readyz and /metrics here"),
        setting(Watch, "resync", One("DURATION"), "Look this often even without an event [default: 60s]"),
        setting(Watch, "annotate-node", One("NAME"), "Put the installed version and config digest on this Kubernetes Node"),
        setting(Fetch, "arch", List("ARCH"), "Architectures to fetch [default: this machine's]"),
        setting(General, "config", One("FILE"), "Settings file [default: /etc/cni-installer/config.toml, if there]"),
        setting(General, "log-format", One("FORMAT"), "Logs on stderr as `text` or `json` [default: text]"),
    ]
};
