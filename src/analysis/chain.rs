//! The chain that a runtime really runs for a config, and which copy of each plugin it calls.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use crate::cni::config::NetworkConfig;
use crate::cni::multus::{Lead, Multus};
use crate::error::Result;
use crate::model::names::{base_name, is_config_name, parent};
use crate::model::program::Program;
use crate::snapshot::Snapshot;
use crate::snapshot::config_file::ConfigFile;

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// The file that it comes from.
    pub path: PathBuf,
    /// With the drop-ins appended.
    pub config: Arc<NetworkConfig>,
    /// The drop-ins that fail the whole config, and what is wrong with each.
    pub broken: Vec<(PathBuf, String)>,
}

/// `None` unless the file is valid.
pub fn of(snapshot: &Snapshot, file: &ConfigFile) -> Result<Option<Chain>> {
    let Some(config) = file.valid() else {
        return Ok(None);
    };
    let mut chain = Chain {
        path: file.path.clone(),
        config: config.clone(),
        broken: Vec::new(),
    };
    if !file.is_list() {
        return Ok(Some(chain));
    }
    for drop_in in snapshot.drop_ins(parent(&file.path), config)? {
        match &drop_in.plugin {
            // A list with no plugins of its own has been read with these already.
            Ok(_) if file.hollow.is_some() => {}
            Ok(plugin) => Arc::make_mut(&mut chain.config)
                .plugins
                .push(plugin.clone()),
            Err(reason) => chain.broken.push((drop_in.path.clone(), reason.clone())),
        }
    }
    Ok(Some(chain))
}

/// The chain that Multus hands pods on to, if `front` is Multus's. `files` are its conf dir's.
pub fn behind_multus(
    snapshot: &Snapshot,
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
    let file = match multus.lead() {
        Lead::Copy(config) => {
            return Ok(Some(Chain {
                path: front.path.clone(),
                config: Arc::new(config),
                broken: Vec::new(),
            }));
        }
        Lead::Name(name) => others
            .find(|file| file.valid().is_some_and(|config| config.name() == name))
            .cloned(),
        Lead::Path(path) if is_config_name(&base_name(path)) => {
            let places = places_on_node(path, parent(&front.path));
            let found = places.iter().find(|place| snapshot.exists(place));
            found.map(|place| snapshot.config(place))
        }
        Lead::Path(_) | Lead::Unknown => others.next().cloned(),
    };
    file.map_or(Ok(None), |file| of(snapshot, &file))
}

/// Where on the node a path may be that a container has mounted below `/host` or the like.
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

/// The first regular file of that name in the bin dirs.
pub fn plugin(snapshot: &Snapshot, bin_dirs: &[PathBuf], name: &str) -> Result<Option<Program>> {
    for dir in bin_dirs {
        if let Some(program) = snapshot.program(&dir.join(name))? {
            return Ok(Some(program));
        }
    }
    Ok(None)
}
