//! A file of a conf dir, and what a runtime would make of its bytes.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;

use crate::cni::{ConfigError, NetworkConfig};
use crate::sys::{Error, base_name, is_list_name};

/// A file that a runtime would try to load.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    /// On the node.
    pub path: PathBuf,
    pub reading: ConfigContent,
    /// A program has it open for writing, although it is valid as it stands.
    pub has_writer: bool,
    /// It is a link, so its bytes may change with another file.
    pub is_link: bool,
    /// The bytes of a list with no plugins of its own. It is valid if its drop-ins bring some.
    pub hollow: Option<Rc<[u8]>>,
}

#[derive(Clone, Debug)]
pub enum ConfigContent {
    Absent,
    /// This says nothing about what the runtime sees.
    Unreadable(Error),
    /// It is no config yet, but a program has it open for writing.
    BeingWritten,
    /// It is too large to be judged, or comes after too many others.
    Skipped,
    Invalid(ConfigError),
    Valid(Arc<NetworkConfig>),
}

/// One file of `<conf dir>/<network name>/`, which libcni 1.3 appends to the chain.
#[derive(Clone, Debug)]
pub struct DropIn {
    pub path: PathBuf,
    /// The error says why it fails the whole config.
    pub plugin: Result<Value, String>,
}

impl ConfigFile {
    pub fn new(path: &Path, reading: ConfigContent) -> Self {
        Self {
            path: path.into(),
            reading,
            has_writer: false,
            is_link: false,
            hollow: None,
        }
    }

    pub fn invalid(path: &Path, reason: &str) -> Self {
        Self::new(
            path,
            ConfigContent::Invalid(ConfigError::Other(reason.into())),
        )
    }

    /// What these bytes mean under this name. `ours` is the text that belongs there, if any does.
    pub fn parse(path: &Path, bytes: &[u8], ours: &str) -> Self {
        let is_list = is_list_name(&base_name(path));
        match NetworkConfig::load_foreign(bytes, is_list, ours) {
            Ok(config) => Self::new(path, ConfigContent::Valid(Arc::new(config))),
            Err(fault) => Self {
                hollow: (is_list && fault == ConfigError::NoPlugins).then(|| bytes.into()),
                ..Self::new(path, ConfigContent::Invalid(fault))
            },
        }
    }

    pub fn is_filled_by_drop_ins(&self) -> bool {
        self.hollow.is_some() && self.valid().is_some()
    }

    /// As a libcni that reads no drop-ins sees it.
    pub fn without_drop_ins(&self) -> Rc<Self> {
        Rc::new(Self {
            reading: ConfigContent::Invalid(ConfigError::NoPlugins),
            ..self.clone()
        })
    }

    pub fn name(&self) -> String {
        base_name(&self.path)
    }

    pub fn is_list(&self) -> bool {
        is_list_name(&self.name())
    }

    pub fn valid(&self) -> Option<&Arc<NetworkConfig>> {
        match &self.reading {
            ConfigContent::Valid(config) => Some(config),
            _ => None,
        }
    }

    /// Whether we cannot tell what it says.
    pub fn is_unread(&self) -> bool {
        matches!(
            self.reading,
            ConfigContent::Unreadable(_) | ConfigContent::BeingWritten | ConfigContent::Skipped
        )
    }

    /// Why it is not known to be valid. This completes the sentence "it ...".
    pub fn fault(&self) -> Option<String> {
        match &self.reading {
            ConfigContent::Valid(_) => None,
            ConfigContent::Absent => Some("is not there".into()),
            ConfigContent::Unreadable(error) => Some(format!("cannot be read ({})", error.message)),
            ConfigContent::BeingWritten => Some("is still being written".into()),
            ConfigContent::Skipped => {
                Some("was not read, being too large or one of too many".into())
            }
            ConfigContent::Invalid(reason) => Some(reason.to_string()),
        }
    }
}
