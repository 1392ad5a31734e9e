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
    /// The path on the node, without `--root`.
    pub path: PathBuf,
    pub content: ConfigContent,
    /// True if the file is valid as it stands, but a program has it open for writing.
    pub has_writer: bool,
    /// True if the file is a symlink, so that its bytes may change with another file.
    pub is_link: bool,
    /// The file's bytes, if it is a list with no plugins of its own. They are kept because such a
    /// list is valid if its drop-ins supply some.
    pub pluginless_list: Option<Rc<[u8]>>,
}

/// The outcome of reading and parsing a config file.
#[derive(Clone, Debug)]
pub enum ConfigContent {
    /// Nothing is at the path, or a directory is.
    Absent,
    /// This process cannot read the file. The runtime may still be able to.
    Unreadable(Error),
    /// The file is not a valid config yet, but a program is still writing it.
    BeingWritten,
    /// The file was not parsed, because it is too large or comes after too many others.
    Skipped,
    Invalid(ConfigError),
    Valid(Arc<NetworkConfig>),
}

/// One file of `<conf dir>/<network name>/`, which libcni 1.3 appends to the chain.
#[derive(Clone, Debug)]
pub struct DropIn {
    pub path: PathBuf,
    /// The plugin entry in the file, or the reason why the file makes the whole config fail.
    pub plugin: Result<Value, String>,
}

impl ConfigFile {
    pub fn new(path: &Path, reading: ConfigContent) -> Self {
        Self {
            path: path.into(),
            content: reading,
            has_writer: false,
            is_link: false,
            pluginless_list: None,
        }
    }

    /// Makes an invalid config file. `reason` completes the sentence "it ...".
    pub fn invalid(path: &Path, reason: &str) -> Self {
        Self::new(
            path,
            ConfigContent::Invalid(ConfigError::Other(reason.into())),
        )
    }

    /// Parses `bytes` as the config at `path`, whose extension says whether it is a list.
    /// `our_text` is the text that we write there, or is empty for another program's file.
    pub fn parse(path: &Path, bytes: &[u8], our_text: &str) -> Self {
        let is_list = is_list_name(&base_name(path));
        match NetworkConfig::load_foreign(bytes, is_list, our_text) {
            Ok(config) => Self::new(path, ConfigContent::Valid(Arc::new(config))),
            Err(fault) => Self {
                pluginless_list: (is_list && fault == ConfigError::NoPlugins).then(|| bytes.into()),
                ..Self::new(path, ConfigContent::Invalid(fault))
            },
        }
    }

    /// Returns true if this is a valid list whose plugins all come from drop-ins.
    pub fn is_filled_by_drop_ins(&self) -> bool {
        self.pluginless_list.is_some() && self.valid().is_some()
    }

    /// Returns a list whose plugins all come from drop-ins as a libcni before 1.3 sees it: invalid,
    /// for lack of plugins.
    pub fn without_drop_ins(&self) -> Rc<Self> {
        Rc::new(Self {
            content: ConfigContent::Invalid(ConfigError::NoPlugins),
            ..self.clone()
        })
    }

    /// Returns the name of the file, not that of its network.
    pub fn name(&self) -> String {
        base_name(&self.path)
    }

    /// Returns true if the file's extension makes it a list of plugins.
    pub fn is_list(&self) -> bool {
        is_list_name(&self.name())
    }

    /// Returns the parsed config, if the file is valid.
    pub fn valid(&self) -> Option<&Arc<NetworkConfig>> {
        match &self.content {
            ConfigContent::Valid(config) => Some(config),
            _ => None,
        }
    }

    /// Returns true if we cannot tell what the file says.
    pub fn is_unread(&self) -> bool {
        matches!(
            self.content,
            ConfigContent::Unreadable(_) | ConfigContent::BeingWritten | ConfigContent::Skipped
        )
    }

    /// Says why the file is not known to be valid, to complete the sentence "it ...". Returns
    /// `None` for a valid file.
    pub fn why_not_valid(&self) -> Option<String> {
        match &self.content {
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
