//! Collects settings by precedence: a flag, then an environment variable, then a key of the
//! settings file. A flag for a list that grows adds to the layer below it.

use std::collections::BTreeMap;
use std::env::VarError;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::file;
use super::memory::Memory;
use super::raw::{HIDDEN, RawContent, RawSetting, ValueVisibility};
use super::table::{Declared, SETTINGS, Setting, SettingGroup, SettingShape};
use crate::cni::Layout;
use crate::sys::{Error, ErrorKind, Result, Root};

const DEFAULT_STATE_DIR: &str = "/var/lib/cni-installer";
const DEFAULT_FILE: &str = "/etc/cni-installer/config.toml";

/// The settings that could be read, and what is wrong with the others. A fault leaves the rest
/// usable, so that `--keep-last-good` can find the record.
#[derive(Clone, Default)]
pub struct Layers {
    /// The parsed value of each setting that is given and valid.
    pub declared: Declared,
    pub file_content: FileContent,
    /// The settings that the file has a key for, even if a flag or a variable overrules it.
    pub file_keys: Vec<&'static str>,
    /// Each pair of variables that `var` gave with only a comma between them.
    pub variables_around_commas: Vec<(String, String)>,
    /// What is wrong with the settings file or its keys, and the variables that are not UTF-8. A
    /// value that its parser refuses is in `StatedSetting::fault` instead.
    pub faults: Vec<Error>,
    /// Every setting that is given, valid or not, by its name.
    pub stated: BTreeMap<&'static str, StatedSetting>,
}

/// What the settings file held.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum FileContent {
    /// There is no file. A device such as `/dev/null` does not count as one.
    #[default]
    Absent,
    /// The file has zero bytes, so it was probably cut short.
    Empty,
    /// The file has only comments or blank lines.
    NoKeys,
    Keys,
}

/// The layer that gave a setting.
#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    Flag,
    Variable,
    File,
}

/// How one setting was given.
#[derive(Clone)]
pub struct StatedSetting {
    /// The values as text, with secrets hidden.
    pub values: Vec<String>,
    /// The flag, variable or key that gave the setting.
    pub origin: String,
    pub layer: Layer,
    /// True if a flag had an empty value, which clears what the lower layers and the node have.
    pub clears: bool,
    /// The variable or key that a flag adds to, if the setting is a list that grows.
    pub lower_layer: Option<Box<StatedSetting>>,
    /// This layer's own items, if the setting is a list that grows. They may be secrets.
    items: Vec<String>,
    /// The error, if the value did not parse.
    pub fault: Option<Error>,
}

impl Layers {
    /// Collects the settings from this process's flags and environment variables, which never
    /// change. `flag` returns the values that the command line gives for a setting's name. The
    /// settings file is added later, by `with_file`.
    pub fn from_flags_and_environment(flag: impl Fn(&str) -> Option<Vec<String>>) -> Self {
        let base = std::env::current_dir().unwrap_or_else(|_| "/".into());
        let mut layers = Self::default();
        for setting in SETTINGS
            .iter()
            .filter(|setting| setting.shape != SettingShape::Tables)
        {
            let raw = |texts: Vec<String>, origin| match setting.shape {
                SettingShape::List(_, kind) => RawSetting::of_lists(&texts, kind, origin, &base),
                _ => RawSetting::of_texts(texts, origin, &base),
            };
            if let Some(texts) = flag(setting.name) {
                let clears =
                    setting.memory.is_some() && texts.iter().any(|text| text.trim().is_empty());
                layers.add(
                    setting,
                    &raw(texts, format!("--{}", setting.name)),
                    Layer::Flag,
                    clears,
                );
            }
            if !layers.takes_lower_layer(setting) {
                continue;
            }
            let variable = setting.variable();
            match std::env::var(&variable) {
                Ok(text) if !text.trim().is_empty() => {
                    layers.add(
                        setting,
                        &raw(vec![text.trim().into()], variable),
                        Layer::Variable,
                        false,
                    );
                }
                Err(VarError::NotUnicode(_)) => layers.faults.push(Error::new(
                    ErrorKind::Settings,
                    format!("{variable} is not valid UTF-8"),
                )),
                _ => {}
            }
        }
        layers
    }

    /// Returns the path of the settings file: that of `--config`, or else the default.
    pub fn settings_file(&self) -> PathBuf {
        self.declared.config.clone().unwrap_or(DEFAULT_FILE.into())
    }

    /// Reads the settings file afresh, and returns a copy with those of its settings that no flag
    /// or variable gives. A missing file is a fault only if `--config` names it.
    pub fn with_file(&self) -> Self {
        let mut layers = self.clone();
        let is_absent = self.declared.config.is_none()
            && matches!(self.settings_file().try_exists(), Ok(false));
        if is_absent {
            return layers;
        }

        let (keys, faults) = file::read(&self.settings_file());
        layers.file_content = match self.settings_file().metadata() {
            Ok(file) if file.file_type().is_char_device() => FileContent::Absent,
            _ if !keys.is_empty() => FileContent::Keys,
            Ok(file) if file.len() == 0 => FileContent::Empty,
            _ => FileContent::NoKeys,
        };
        layers.faults.extend(faults);
        layers.file_keys = keys.iter().map(|(setting, _)| setting.name).collect();
        for (setting, raw) in keys {
            if layers.takes_lower_layer(setting) {
                layers.add(setting, &raw, Layer::File, false);
            }
        }
        layers
    }

    /// Returns true if a further layer may give `setting`: either none has given it yet, or only a
    /// flag that adds to a list.
    fn takes_lower_layer(&self, setting: &Setting) -> bool {
        self.stated.get(setting.name).is_none_or(|stated| {
            let adds = setting.memory == Some(Memory::Grows)
                && stated.layer == Layer::Flag
                && !stated.clears;
            adds && stated.lower_layer.is_none() && stated.fault.is_none()
        })
    }

    /// Parses one setting into `declared`, and notes in `stated` how it was given and any error. An
    /// empty value counts as not given, unless it `clears` the setting or makes a list empty.
    fn add(&mut self, setting: &Setting, raw: &RawSetting, layer: Layer, clears: bool) {
        let is_blank =
            matches!(&raw.value, RawContent::Texts(texts) if texts.iter().all(String::is_empty));
        let has_value = !is_blank || matches!(setting.shape, SettingShape::List(..));
        if !has_value && !clears {
            return;
        }
        let fault = has_value.then(|| self.store(setting, raw).err()).flatten();
        // A bad value is hidden, since it may be anything, such as a password in the wrong place.
        let values = if fault.is_some() {
            vec![HIDDEN.into()]
        } else if setting.name == "var" {
            self.variables_around_commas
                .extend(raw.names_around_commas());
            raw.shown(ValueVisibility::Hidden)
        } else {
            raw.shown(ValueVisibility::Shown)
        };
        let items = match setting.memory {
            Some(Memory::Grows) => (setting.texts)(&self.declared, &Root::host()),
            _ => Vec::new(),
        };
        let mut stated = StatedSetting {
            values,
            origin: raw.origin.clone(),
            layer,
            clears,
            lower_layer: None,
            items,
            fault,
        };

        if let Some(mut flag) = self.stated.remove(setting.name) {
            let is_replaced = |item: &&String| {
                flag.items
                    .iter()
                    .any(|own| setting.key_of(own) == setting.key_of(item))
            };
            let lower_items = stated.items.iter().filter(|item| !is_replaced(item));
            let both = lower_items.chain(&flag.items).cloned().collect();
            flag.fault = stated
                .fault
                .take()
                .or_else(|| self.restore(setting, both).err());
            flag.lower_layer = Some(Box::new(stated));
            stated = flag;
        }
        self.stated.insert(setting.name, stated);
    }

    /// Parses `raw` into the setting's field of `declared`.
    fn store(&mut self, setting: &Setting, raw: &RawSetting) -> Result<()> {
        (setting.store)(raw, &mut self.declared).map_err(|reason| {
            Error::new(
                ErrorKind::Settings,
                format!("bad value for {}: {reason}", raw.origin),
            )
            .remedy("correct it, or leave it out")
        })
    }

    /// Sets the value of `setting` from texts in the form that a node remembers.
    pub fn restore(&mut self, setting: &Setting, texts: Vec<String>) -> Result<()> {
        let origin = format!("--{}, with its earlier items", setting.name);
        self.store(
            setting,
            &RawSetting::of_texts(texts, origin, Path::new("/")),
        )
    }

    /// Returns the items that this run gives for `setting`, in the form that a node remembers, each
    /// with the layer that gave it.
    pub fn items(&self, setting: &Setting, root: &Root) -> Vec<(String, Layer)> {
        let Some(stated) = self.stated.get(setting.name) else {
            return Vec::new();
        };
        let layer_of = |text: &String| match &stated.lower_layer {
            Some(lower) if !stated.items.contains(text) => lower.layer,
            _ => stated.layer,
        };
        let texts = (setting.texts)(&self.declared, root);
        texts
            .iter()
            .map(|text| (text.clone(), layer_of(text)))
            .collect()
    }

    /// Returns a copy that says how a run behaves, but names nothing that a node remembers.
    pub fn naming_nothing(&self) -> Self {
        let Declared {
            root,
            state_dir,
            trial,
            refuse_regressions,
            retry_for,
            ..
        } = self.declared.clone();
        Self {
            declared: Declared {
                root,
                state_dir,
                trial,
                refuse_regressions,
                retry_for,
                ..Declared::default()
            },
            ..Self::default()
        }
    }

    /// Returns where the node and its directories are. Fails only if one of those settings has a
    /// bad value.
    pub fn layout(&self) -> Result<Layout> {
        self.check_groups(&[SettingGroup::Node])?;
        let declared = &self.declared;
        let root = Root::new(declared.root.as_deref().unwrap_or(Path::new("/")));
        Ok(Layout {
            bin_dir: declared.bin_dir.as_ref().map(|dir| dir.within(&root)),
            conf_dir: declared.conf_dir.as_ref().map(|dir| dir.within(&root)),
            state_dir: declared
                .state_dir
                .as_ref()
                .map_or(DEFAULT_STATE_DIR.into(), |dir| dir.within(&root)),
            root,
        })
    }

    /// Fails if a setting of one of these groups has a bad value.
    pub fn check_groups(&self, groups: &[SettingGroup]) -> Result<()> {
        for setting in SETTINGS
            .iter()
            .filter(|setting| groups.contains(&setting.group))
        {
            if let Some(StatedSetting {
                fault: Some(fault), ..
            }) = self.stated.get(setting.name)
            {
                return Err(fault.clone());
            }
        }
        Ok(())
    }
}
