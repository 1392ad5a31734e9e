//! The settings and the files that they name, and whether their meaning has changed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::NetworkConfig;
use crate::install::{ConfigInput, TemplateFiller};
use crate::settings::{Layers, Location, Settings, WatchSettings};
use crate::sys::{Digest, Result, Root, Stamp, file};

/// Equal for inputs that would install the same, so that a mere touch does not undo a rollback.
#[derive(PartialEq)]
struct InputFingerprint {
    settings: Result<Settings>,
    /// Filled in. `None` while a config waits for the vars file.
    configs: Vec<Result<Option<Arc<NetworkConfig>>>>,
    /// `None` for one that cannot be read, which applying the settings will report.
    files: Vec<Option<Digest>>,
}

pub struct Inputs {
    process: Layers,
    stamps: Vec<Option<Stamp>>,
    meaning: InputFingerprint,
    /// The settings file, then the files that it names, each under its root.
    pub paths: Vec<(Root, PathBuf)>,
    pub layers: Layers,
    pub watching: WatchSettings,
}

impl Inputs {
    pub fn read(process: Layers) -> Self {
        // Each file is stamped before it is read, so that a write in between is seen next time.
        let mut paths = vec![(Root::host(), process.file())];
        let mut stamps = stamps_of(&paths);
        let layers = process.with_file();
        let settings = Settings::read(&layers)
            .and_then(|settings| WatchSettings::check(&layers).map(|()| settings));

        let (mut configs, mut files) = (Vec::new(), Vec::new());
        if let Ok(settings) = &settings {
            let others = other_files(settings);
            let inputs = conflist(settings)
                .into_iter()
                .chain(settings.networks.iter().flatten())
                .chain(&others);
            paths.extend(inputs.map(|path| (Root::host(), path.clone())));
            paths.extend(
                settings
                    .vars_file
                    .clone()
                    .map(|file| (settings.layout.root.clone(), file)),
            );
            stamps.extend(stamps_of(&paths[1..]));
            configs = read_configs(settings);
            files = others.iter().map(|path| file::digest(path).ok()).collect();
        }
        let watching = WatchSettings::read(&layers);
        Self {
            process,
            stamps,
            meaning: InputFingerprint {
                settings,
                configs,
                files,
            },
            paths,
            layers,
            watching,
        }
    }

    /// Reads everything again if a file was touched, and returns whether the meaning changed.
    pub fn refresh(&mut self, force: bool) -> bool {
        if !force && stamps_of(&self.paths) == self.stamps {
            return false;
        }
        let old = std::mem::replace(self, Self::read(self.process.clone()));

        // A vars file that goes, and comes back as it was, changes nothing.
        if old.meaning.settings == self.meaning.settings
            && old.meaning.files == self.meaning.files
            && self.meaning.configs.contains(&Ok(None))
        {
            self.meaning = old.meaning;
            return false;
        }
        old.meaning != self.meaning
    }

    pub fn settings(&self) -> &Result<Settings> {
        &self.meaning.settings
    }

    pub fn keeps_last_good(&self) -> bool {
        self.layers.declared.keep_last_good == Some(true)
    }
}

fn conflist(settings: &Settings) -> Option<&PathBuf> {
    if settings.config.disabled == Some(true) {
        None
    } else {
        settings.config.source.as_ref()
    }
}

fn read_configs(settings: &Settings) -> Vec<Result<Option<Arc<NetworkConfig>>>> {
    let mut filler = match TemplateFiller::new(
        &settings.layout.root,
        settings.variables.as_ref(),
        settings.vars_file.as_ref(),
    ) {
        Ok(filler) => filler,
        Err(error) => return vec![Err(error)],
    };
    // A pipe would be used up, and the loop must never wait for one.
    let is_file = |path: &&PathBuf| path.is_file();
    let conflist = conflist(settings)
        .filter(is_file)
        .map(|path| filler.conflist(path));
    let networks = settings
        .networks
        .iter()
        .flatten()
        .filter(is_file)
        .map(|path| filler.network(path));
    let meaning = |read| {
        if let ConfigInput::Filled(config) = read {
            Some(config.network)
        } else {
            None
        }
    };
    conflist
        .into_iter()
        .chain(networks)
        .map(|read| read.map(meaning))
        .collect()
}

/// Local plugins, and the checksum file that says what an unpinned local archive is.
fn other_files(settings: &Settings) -> Vec<PathBuf> {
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

fn stamps_of(paths: &[(Root, PathBuf)]) -> Vec<Option<Stamp>> {
    let stamp = |real: &Path| real.metadata().ok().map(|metadata| Stamp::of(&metadata));
    paths
        .iter()
        .map(|(root, path)| stamp(&root.follow(path)))
        .collect()
}
