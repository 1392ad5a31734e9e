//! Collects settings by precedence: a flag, then an environment variable, then a key of the
//! settings file.

use std::collections::BTreeMap;
use std::env::VarError;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::file;
use super::raw::{HIDDEN, RawContent, RawSetting, ValueVisibility, split_list};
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
    /// Whether there is a settings file. A device such as `/dev/null` does not count as one.
    pub has_settings_file: bool,
    /// What is wrong with the settings file or its keys, and the variables that are not UTF-8. A
    /// value that its parser refuses is in `StatedSetting::fault` instead.
    pub faults: Vec<Error>,
    /// Every setting that is given, valid or not, by its name.
    pub stated: BTreeMap<&'static str, StatedSetting>,
}

/// How one setting was given, in a form that is safe to show.
#[derive(Clone)]
pub struct StatedSetting {
    /// The values as text, with secrets hidden.
    pub values: Vec<String>,
    /// The flag, variable or key that gave the setting.
    pub origin: String,
    /// Whether it was given on the command line.
    pub is_flag: bool,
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
            let variable = setting.variable();
            let flag_texts = flag(setting.name);
            let is_flag = flag_texts.is_some();
            let (mut texts, origin) = match (flag_texts, std::env::var(&variable)) {
                (Some(texts), _) => (texts, format!("--{}", setting.name)),
                (None, Ok(text)) if !text.trim().is_empty() => (vec![text.trim().into()], variable),
                (None, Err(VarError::NotUnicode(_))) => {
                    layers.faults.push(Error::new(
                        ErrorKind::Settings,
                        format!("{variable} is not valid UTF-8"),
                    ));
                    continue;
                }
                _ => continue,
            };
            if let SettingShape::List(_, items) = setting.shape {
                texts = texts
                    .iter()
                    .flat_map(|text| split_list(text, items, &base))
                    .collect();
            }
            layers.add(
                setting,
                &RawSetting {
                    value: RawContent::Texts(texts),
                    origin,
                    base: base.clone(),
                },
                is_flag,
            );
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

        layers.has_settings_file = !self
            .settings_file()
            .metadata()
            .is_ok_and(|file| file.file_type().is_char_device());
        let (keys, faults) = file::read(&self.settings_file());
        layers.faults.extend(faults);
        for (setting, raw) in keys {
            if !layers.stated.contains_key(setting.name) {
                layers.add(setting, &raw, false);
            }
        }
        layers
    }

    /// Parses one setting into `declared`, and notes in `stated` how it was given and any error. An
    /// empty value counts as not given, except for a list, which it makes empty.
    fn add(&mut self, setting: &Setting, raw: &RawSetting, is_flag: bool) {
        let is_blank =
            matches!(&raw.value, RawContent::Texts(texts) if texts.iter().all(String::is_empty));
        if is_blank && !matches!(setting.shape, SettingShape::List(..)) {
            return;
        }
        let fault = (setting.store)(raw, &mut self.declared)
            .err()
            .map(|reason| {
                Error::new(
                    ErrorKind::Settings,
                    format!("bad value for {}: {reason}", raw.origin),
                )
                .remedy("correct it, or leave it out")
            });
        // A bad value is hidden, since it may be anything, such as a password in the wrong place.
        let values = if fault.is_some() {
            vec![HIDDEN.into()]
        } else if setting.name == "var" {
            raw.shown(ValueVisibility::Hidden)
        } else {
            raw.shown(ValueVisibility::Shown)
        };
        self.stated.insert(
            setting.name,
            StatedSetting {
                values,
                origin: raw.origin.clone(),
                is_flag,
                fault,
            },
        );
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
