//! Reads the settings and the files that they name, and tells whether their meaning has changed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::NetworkConfig;
use crate::install::{ConfigInput, TemplateFiller};
use crate::settings::{Layers, Location, Settings, WatchSettings};
use crate::sys::{Digest, Result, Root, Stamp, file};

/// What the inputs mean. It is equal for inputs that would install the same, so that merely
/// touching a file does not undo a rollback.
#[derive(PartialEq)]
struct InputFingerprint {
    settings: Result<Settings>,
    /// Each config with its variables filled in, or `None` while it waits for the vars file.
    configs: Vec<Result<Option<Arc<NetworkConfig>>>>,
    /// The digest of each local plugin and checksum file. It is `None` for a file that cannot be
    /// read, which applying the settings will report.
    files: Vec<Option<Digest>>,
}

/// The settings and the files that they name, as last read.
pub struct Inputs {
    /// The flags and variables, which cannot change while the watcher runs.
    process: Layers,
    /// The stamp of each of `paths`, or `None` for a file that could not be examined.
    stamps: Vec<Option<Stamp>>,
    fingerprint: InputFingerprint,
    /// The settings file, then the files that it names, each under its root.
    pub paths: Vec<(Root, PathBuf)>,
    /// The flags and variables together with the settings file.
    pub layers: Layers,
    pub watching: WatchSettings,
    /// True if the last change was only that a missing vars file has come.
    pub has_only_gained_values: bool,
}

impl Inputs {
    /// Reads the settings file and the files that it names. Invalid settings are no failure here:
    /// `settings` returns their error.
    pub fn read(process: Layers) -> Self {
        // Each file is stamped before it is read, so that a write in between is seen next time.
        let mut paths = vec![(Root::host(), process.settings_file())];
        let mut stamps = stamps_of(&paths);
        let layers = process.with_file();
        let settings = Settings::read(&layers)
            .and_then(|settings| WatchSettings::check(&layers).map(|()| settings));

        let (mut configs, mut files) = (Vec::new(), Vec::new());
        if let Ok(settings) = &settings {
            let digested = digested_files(settings);
            let inputs = conflist_path(settings)
                .into_iter()
                .chain(settings.networks.iter().flatten())
                .chain(&digested);
            paths.extend(inputs.map(|path| (Root::host(), path.clone())));
            paths.extend(
                settings
                    .vars_file
                    .clone()
                    .map(|file| (settings.layout.root.clone(), file)),
            );
            stamps.extend(stamps_of(&paths[1..]));
            configs = read_configs(settings);
            // A template may need values that only the node remembers, and then fails here in the
            // same way whatever it says. Its digest still tells of an edit.
            let has_failed = configs.iter().any(Result::is_err);
            let unparsed = settings
                .config_files()
                .filter(|path| has_failed && path.is_file());
            files = digested
                .iter()
                .chain(unparsed)
                .map(|path| file::digest(path).ok())
                .collect();
        }
        let watching = WatchSettings::read(&layers);
        Self {
            process,
            stamps,
            fingerprint: InputFingerprint {
                settings,
                configs,
                files,
            },
            paths,
            layers,
            watching,
            has_only_gained_values: false,
        }
    }

    /// Reads everything again if a file was touched or `force` is set, and returns true if the
    /// meaning of the inputs has changed.
    pub fn refresh(&mut self, force: bool) -> bool {
        if !force && stamps_of(&self.paths) == self.stamps {
            return false;
        }
        let old = std::mem::replace(self, Self::read(self.process.clone()));

        // A vars file that goes, and comes back as it was, changes nothing.
        let is_same_but_for_configs = old.fingerprint.settings == self.fingerprint.settings
            && old.fingerprint.files == self.fingerprint.files;
        self.has_only_gained_values =
            is_same_but_for_configs && old.fingerprint.configs.contains(&Ok(None));
        if is_same_but_for_configs && self.fingerprint.configs.contains(&Ok(None)) {
            self.fingerprint = old.fingerprint;
            return false;
        }
        old.fingerprint != self.fingerprint
    }

    pub fn settings(&self) -> &Result<Settings> {
        &self.fingerprint.settings
    }

    pub fn keeps_last_good(&self) -> bool {
        self.layers.declared.keep_last_good == Some(true)
    }
}

/// Returns the file that the settings name as the conflist, unless the conflist is disabled.
fn conflist_path(settings: &Settings) -> Option<&PathBuf> {
    if settings.config.disabled == Some(true) {
        None
    } else {
        settings.config.source.as_ref()
    }
}

/// Reads each config file that the settings name, and fills in its variables. A config that waits
/// for the vars file gives `None`.
fn read_configs(settings: &Settings) -> Vec<Result<Option<Arc<NetworkConfig>>>> {
    let mut filler = match TemplateFiller::new(
        &settings.layout.root,
        settings.variables.as_ref(),
        settings.vars_file.as_ref(),
    ) {
        Ok(filler) => filler,
        Err(error) => return vec![Err(error)],
    };
    // Read regular files only. A pipe would be used up, and the loop must never wait for one.
    let is_file = |path: &&PathBuf| path.is_file();
    let conflist = conflist_path(settings)
        .filter(is_file)
        .map(|path| filler.read_conflist(path));
    let networks = settings
        .networks
        .iter()
        .flatten()
        .filter(is_file)
        .map(|path| filler.read_network(path));
    let filled_config = |read| {
        if let ConfigInput::Filled(config) = read {
            Some(config.network)
        } else {
            None
        }
    };
    conflist
        .into_iter()
        .chain(networks)
        .map(|read| read.map(filled_config))
        .collect()
}

/// Lists the inputs that are compared by digest: the local plugins, and the checksum file that says
/// what an unpinned local archive is.
fn digested_files(settings: &Settings) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = settings
        .selection
        .local
        .iter()
        .flat_map(|local| local.values().cloned())
        .collect();
    if let Some(Location::Local(checksum)) = settings
        .plugins
        .archive
        .as_ref()
        .map(Location::checksum_file)
    {
        files.push(checksum);
    }
    files
}

/// Returns the stamp of each file, following symlinks, or `None` where that fails.
fn stamps_of(paths: &[(Root, PathBuf)]) -> Vec<Option<Stamp>> {
    let stamp = |real: &Path| real.metadata().ok().map(|metadata| Stamp::of(&metadata));
    paths
        .iter()
        .map(|(root, path)| stamp(&root.follow(path)))
        .collect()
}
