//! The directories that this node's container runtimes are set to use.

use std::path::{Path, PathBuf};

use globset::Glob;
use toml::{Table, Value};

use crate::error::if_present;
use crate::sys::file;
use crate::sys::root::Root;
use crate::text;

/// Each distribution that embeds containerd writes its settings elsewhere.
const CONTAINERD_FILES: &[&str] = &[
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/k0s/containerd.toml",
    "/etc/containerd/config.toml",
];
const CRI_PLUGINS: &[&str] = &["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];

#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub name: &'static str,
    /// The settings file that has the last word on the directories.
    pub file: PathBuf,
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
}

/// The runtimes whose settings were found, and what could not be read.
#[derive(Default)]
pub struct Runtimes {
    pub found: Vec<Runtime>,
    pub unreadable: Vec<String>,
}

impl Runtime {
    fn with_defaults(name: &'static str, file: &Path) -> Self {
        let (bin_dir, conf_dir) = crate::model::names::default_directories();
        Self { name, file: file.into(), bin_dirs: vec![bin_dir.into()], conf_dir: conf_dir.into() }
    }

    /// Takes the directories that one table of `file` sets.
    fn apply(&mut self, file: &Path, table: &Value, bin_keys: &[&str], conf_key: &str) {
        for bin_dirs in bin_keys.iter().map(|key| paths(table.get(key))).filter(|dirs| !dirs.is_empty()) {
            self.bin_dirs = bin_dirs;
            self.file = file.into();
        }
        if let Some(conf_dir) = paths(table.get(conf_key)).pop() {
            self.conf_dir = conf_dir;
            self.file = file.into();
        }
    }

    /// Says how this runtime misses what is in our directories, if it does.
    pub fn mismatch(&self, root: &Root, bin_dir: &Path, conf_dir: Option<&Path>) -> Option<String> {
        let is_same = |a: &Path, b: &Path| root.follow(a) == root.follow(b);
        let mut misses = Vec::new();
        if !self.bin_dirs.iter().any(|dir| is_same(dir, bin_dir)) {
            misses.push(format!(
                "plugins in {}, not in {}",
                text::list(self.bin_dirs.iter().map(|dir| dir.display())),
                bin_dir.display()
            ));
        }
        if let Some(conf_dir) = conf_dir.filter(|dir| !is_same(dir, &self.conf_dir)) {
            misses.push(format!("configs in {}, not in {}", self.conf_dir.display(), conf_dir.display()));
        }
        (!misses.is_empty())
            .then(|| format!("by {}, {} looks for {}", self.file.display(), self.name, misses.join(", and for ")))
    }
}

impl Runtimes {
    pub fn read(root: &Root) -> Self {
        let mut runtimes = Self::default();
        runtimes.read_containerd(root);
        runtimes.read_crio(root);
        runtimes
    }

    /// How the first runtime misses our directories, unless some runtime uses them.
    pub fn mismatch(&self, root: &Root, bin_dir: &Path, conf_dir: Option<&Path>) -> Option<(&Runtime, String)> {
        let misses: Option<Vec<_>> =
            self.found.iter().map(|runtime| Some((runtime, runtime.mismatch(root, bin_dir, conf_dir)?))).collect();
        misses?.into_iter().next()
    }

    fn read_containerd(&mut self, root: &Root) {
        for file in CONTAINERD_FILES.iter().map(Path::new) {
            let Some(main) = self.table(root, file) else { continue };
            // Docker's own containerd has its CRI plugin switched off, and runs no pods.
            if paths(main.get("disabled_plugins"))
                .iter()
                .any(|name| CRI_PLUGINS.iter().any(|cri| name == Path::new(cri)))
            {
                continue;
            }
            let imports: Vec<PathBuf> = paths(main.get("imports"))
                .iter()
                .flat_map(|pattern| expand(root, &file.with_file_name("").join(pattern)))
                .collect();
            let imported: Vec<_> =
                imports.into_iter().filter_map(|import| Some((self.table(root, &import)?, import))).collect();
            let mut runtime = Runtime::with_defaults("containerd", file);
            for (table, file) in [(main, file.into())].into_iter().chain(imported) {
                for cni in CRI_PLUGINS.iter().filter_map(|cri| table.get("plugins")?.get(cri)?.get("cni")) {
                    runtime.apply(&file, cni, &["bin_dir", "bin_dirs"], "conf_dir");
                }
            }
            // An embedded containerd runs the pods, whatever else is installed.
            return self.found.push(runtime);
        }
    }

    fn read_crio(&mut self, root: &Root) {
        let mut runtime = None;
        for file in
            [PathBuf::from("/etc/crio/crio.conf")].into_iter().chain(expand(root, Path::new("/etc/crio/crio.conf.d/*")))
        {
            let Some(table) = self.table(root, &file) else { continue };
            let runtime = runtime.get_or_insert_with(|| Runtime::with_defaults("CRI-O", &file));
            if let Some(network) = table.get("crio").and_then(|crio| crio.get("network")) {
                runtime.apply(&file, network, &["plugin_dirs"], "network_dir");
            }
        }
        self.found.extend(runtime);
    }

    fn table(&mut self, root: &Root, file: &Path) -> Option<Table> {
        let bytes = if_present(file::read(&root.follow(file))).transpose()?.map_err(|error| error.to_string());
        let table = bytes
            .and_then(|bytes| toml::from_slice(&bytes).map_err(|error| format!("not valid TOML: {}", error.message())));
        table.map_err(|reason| self.unreadable.push(format!("{}: {reason}", file.display()))).ok()
    }
}

/// One path or a list of them.
fn paths(value: Option<&Value>) -> Vec<PathBuf> {
    let items = value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    items.iter().filter_map(Value::as_str).filter(|path| !path.is_empty()).map(PathBuf::from).collect()
}

/// The files that match a glob in the last component.
fn expand(root: &Root, pattern: &Path) -> Vec<PathBuf> {
    let dir = crate::model::names::parent(pattern);
    let Ok(glob) = Glob::new(&crate::model::names::base_name(pattern)).map(|glob| glob.compile_matcher()) else {
        return Vec::new();
    };
    root.names(dir)
        .unwrap_or_default()
        .into_iter()
        .filter(|name| glob.is_match(name))
        .map(|name| dir.join(name))
        .collect()
}
