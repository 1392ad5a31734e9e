//! The settings and the files that they name, and whether their meaning has changed.

use std::path::PathBuf;

use crate::cni::config::NetworkConfig;
use crate::error::Result;
use crate::model::digest::Digest;
use crate::settings::location::Location;
use crate::settings::{Layers, Settings, Watching};
use crate::sys::file;
use crate::sys::stamp::Stamp;

/// Equal for inputs that would install the same, so that a mere touch does not undo a rollback.
#[derive(PartialEq)]
struct Meaning {
    settings: Result<Settings>,
    config: Option<std::result::Result<NetworkConfig, String>>,
    files: Vec<Option<Digest>>,
}

pub struct Inputs {
    process: Layers,
    stamps: Vec<Option<Stamp>>,
    meaning: Meaning,
    /// The settings file, then the files that it names.
    pub paths: Vec<PathBuf>,
    pub layers: Layers,
    pub watching: Watching,
}

impl Inputs {
    pub fn read(process: Layers) -> Self {
        // Each file is stamped before it is read, so that a write in between is seen next time.
        let file = process.file();
        let mut stamps = vec![stamp(&file)];
        let layers = process.with_file();
        let watching = Watching::read(&layers);
        let settings = Settings::read(&layers).and_then(|settings| Watching::check(&layers).map(|()| settings));
        let conflist = match &settings {
            Ok(settings) if settings.config.disabled != Some(true) => settings.config.source.clone(),
            _ => None,
        };
        let others: Vec<PathBuf> = settings.iter().flat_map(named_files).collect();
        stamps.extend(conflist.iter().chain(&others).map(|path| stamp(path)));
        let config = conflist.as_ref().map(|path| {
            let bytes = file::read(path).map_err(|error| error.to_string())?;
            NetworkConfig::from_input(&bytes).map(|(config, _)| config)
        });
        let files = others.iter().map(|path| file::digest(path).ok()).collect();
        let paths = [file].into_iter().chain(conflist).chain(others).collect();
        Self { process, stamps, meaning: Meaning { settings, config, files }, paths, layers, watching }
    }

    /// Reads everything again if a file was touched, and returns whether the meaning changed.
    pub fn refresh(&mut self, force: bool) -> bool {
        if !force && self.paths.iter().map(|path| stamp(path)).eq(self.stamps.iter().copied()) {
            return false;
        }
        let old = std::mem::replace(self, Self::read(self.process.clone()));
        old.meaning != self.meaning
    }

    pub fn settings(&self) -> &Result<Settings> {
        &self.meaning.settings
    }

    pub fn keeps_last_good(&self) -> bool {
        self.layers.declared.keep_last_good == Some(true)
    }
}

/// Local plugins, and the checksum file that says what an unpinned local archive is.
fn named_files(settings: &Settings) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = settings.selection.local.iter().flat_map(|local| local.values().cloned()).collect();
    if let Some(Location::Local(checksum)) = settings.plugins.archive.as_ref().map(Location::checksum_file) {
        files.push(checksum);
    }
    files
}

fn stamp(path: &std::path::Path) -> Option<Stamp> {
    path.metadata().ok().map(|metadata| Stamp::of(&metadata))
}
