//! The chain that a runtime really runs for a config, and which copy of each plugin it calls.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::libcni;
use crate::cni::{Multus, MultusTarget, NetworkConfig};
use crate::node::program::Program;
use crate::node::snapshot::{ConfigFile, Runtime, Snapshot};
use crate::sys::{Result, base_name, is_config_name, parent};

/// The plugins that a runtime runs for one config file.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// The config file that the chain comes from.
    pub path: PathBuf,
    /// The config with the CNI version that the runtime picks, and the drop-ins that the runtime is
    /// known to append.
    pub config: Arc<NetworkConfig>,
    /// The drop-ins that fail the whole config, and what is wrong with each.
    pub broken_drop_ins: Vec<(PathBuf, String)>,
    /// True if the config has drop-ins, and nothing tells whether the runtime reads them.
    pub is_in_doubt: bool,
}

impl Chain {
    /// Makes the chain of only those plugins that `config` itself lists, with no drop-ins.
    pub fn without_drop_ins(path: &Path, config: Arc<NetworkConfig>) -> Self {
        Self {
            path: path.into(),
            config,
            broken_drop_ins: Vec::new(),
            is_in_doubt: false,
        }
    }
}

/// Returns the chain that `runtime` runs for `file`, or `None` if the file is not valid for that
/// runtime. Drop-ins are appended only if its libcni is known to read them.
pub fn runtime_chain(
    snapshot: &Snapshot,
    runtime: &Runtime,
    file: &ConfigFile,
) -> Result<Option<Chain>> {
    let (Some(inlined), Some(mut chain)) = (file.valid(), chain_with_all_drop_ins(snapshot, file)?)
    else {
        return Ok(None);
    };
    let is_pluginless = file.pluginless_list.is_some();
    let depends_on_drop_ins =
        is_pluginless || chain.config != *inlined || !chain.broken_drop_ins.is_empty();
    if depends_on_drop_ins {
        match libcni::merges_drop_ins(snapshot, runtime) {
            Some(true) => {}
            Some(false) if is_pluginless => return Ok(None),
            Some(false) => chain = Chain::without_drop_ins(&file.path, inlined.clone()),
            None => {
                chain.config = inlined.clone();
                chain.is_in_doubt = true;
            }
        }
    }
    if chain.config.has_version_list() {
        chain.config = Arc::new(libcni::with_version_in_use(
            snapshot,
            runtime,
            &chain.config,
        ));
    }
    Ok(Some(chain))
}

/// Returns the longest chain that any runtime runs for `file`, which has all its drop-ins appended.
/// Returns `None` if the file is not valid.
pub fn chain_with_all_drop_ins(snapshot: &Snapshot, file: &ConfigFile) -> Result<Option<Chain>> {
    let Some(config) = file.valid() else {
        return Ok(None);
    };
    let mut chain = Chain::without_drop_ins(&file.path, config.clone());
    if !file.is_list() {
        return Ok(Some(chain));
    }
    for drop_in in snapshot.drop_ins(parent(&file.path), config)? {
        match &drop_in.plugin {
            // A list with no plugins of its own has been read with these already.
            Ok(_) if file.pluginless_list.is_some() => {}
            Ok(plugin) => Arc::make_mut(&mut chain.config)
                .plugins
                .push(plugin.clone()),
            Err(reason) => chain
                .broken_drop_ins
                .push((drop_in.path.clone(), reason.clone())),
        }
    }
    Ok(Some(chain))
}

/// Returns the configs of a conf dir in load order, each valid or invalid as `runtime` sees it.
pub fn load_order(
    snapshot: &Snapshot,
    runtime: &Runtime,
    conf_dir: &Path,
) -> Result<Vec<Rc<ConfigFile>>> {
    let files = snapshot.load_order(conf_dir)?.into_iter();
    Ok(files
        .map(|file| as_loaded(snapshot, runtime, file))
        .collect())
}

/// Returns `file` as `runtime` sees it. The only difference is that a list with no plugins of its
/// own is invalid for a runtime that is known to read no drop-ins.
pub fn as_loaded(snapshot: &Snapshot, runtime: &Runtime, file: Rc<ConfigFile>) -> Rc<ConfigFile> {
    if file.is_filled_by_drop_ins() && libcni::merges_drop_ins(snapshot, runtime) == Some(false) {
        file.without_drop_ins()
    } else {
        file
    }
}

/// Returns the chain that Multus hands pods on to, or `None` if `front` is not Multus or leads to
/// no valid config. `files` are the configs in the conf dir of `front`, in load order.
pub fn chain_behind_multus(
    snapshot: &Snapshot,
    runtime: &Runtime,
    front: &Chain,
    files: &[Rc<ConfigFile>],
) -> Result<Option<Chain>> {
    let Some(multus) = Multus::of(&front.config) else {
        return Ok(None);
    };
    let mut others = files.iter().filter(|file| {
        file.valid()
            .is_some_and(|config| Multus::of(config).is_none())
    });
    let file = match multus.target() {
        MultusTarget::Copy(config) => {
            return Ok(Some(Chain::without_drop_ins(&front.path, Arc::new(config))));
        }
        MultusTarget::Name(name) => others
            .find(|file| file.valid().is_some_and(|config| config.name() == name))
            .cloned(),
        MultusTarget::Path(path) if is_config_name(&base_name(path)) => {
            let places = places_on_node(path, parent(&front.path));
            let found = places.iter().find(|place| snapshot.exists(place));
            found.map(|place| snapshot.config(place))
        }
        MultusTarget::Path(_) | MultusTarget::Unknown => others.next().cloned(),
    };
    file.map_or(Ok(None), |file| runtime_chain(snapshot, runtime, &file))
}

/// Lists the paths on the node that `path` may stand for, where a container such as Multus has the
/// node's files mounted below `/host` or `/hostroot`. The first is `path` itself.
pub fn places_on_node(path: &Path, conf_dir: &Path) -> Vec<PathBuf> {
    let mut places = vec![path.to_path_buf()];
    for mount in ["/host", "/hostroot"] {
        places.extend(
            path.strip_prefix(mount)
                .map(|rest| Path::new("/").join(rest)),
        );
    }
    if path.starts_with("/host") && is_config_name(&base_name(path)) {
        places.push(conf_dir.join(base_name(path)));
    }
    places
}

/// Finds the plugin `name` as a runtime does: it is the first regular file of that name in
/// `bin_dirs`.
pub fn find_plugin(
    snapshot: &Snapshot,
    bin_dirs: &[PathBuf],
    name: &str,
) -> Result<Option<Program>> {
    for dir in bin_dirs {
        if let Some(program) = snapshot.program(&dir.join(name))? {
            return Ok(Some(program));
        }
    }
    Ok(None)
}

/// Returns the copy of the plugin `name` that hides ours: it is in a bin dir that the runtime
/// searches before `our_bin_dir`, and its bytes differ from our copy's.
pub fn hiding_copy(
    snapshot: &Snapshot,
    runtime: &Runtime,
    our_bin_dir: &Path,
    name: &str,
) -> Result<Option<Program>> {
    let our_index = runtime.bin_dirs.iter().position(|dir| dir == our_bin_dir);
    let Some(theirs) = find_plugin(snapshot, &runtime.bin_dirs[..our_index.unwrap_or(0)], name)?
    else {
        return Ok(None);
    };
    let our_digest = snapshot.digest(&our_bin_dir.join(name))?;
    let differs = our_digest.is_some() && our_digest != snapshot.digest(&theirs.path)?;
    Ok(differs.then_some(theirs))
}
