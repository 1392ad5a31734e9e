//! Settings by precedence: a flag, then a variable, then a key of the settings file.

use std::collections::BTreeMap;
use std::env::VarError;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::file;
use super::raw::{GivenValue, HIDDEN, RawSetting, split_list};
use super::table::{Declared, SETTINGS, Setting, SettingGroup, SettingShape};
use crate::cni::Layout;
use crate::sys::{Error, ErrorKind, Result, Root};

const DEFAULT_STATE_DIR: &str = "/var/lib/cni-installer";
const DEFAULT_FILE: &str = "/etc/cni-installer/config.toml";

/// The settings that could be read, and what is wrong with the others. A fault leaves the rest
/// usable, so that `--keep-last-good` can find the record.
#[derive(Clone, Default)]
pub struct Layers {
    pub declared: Declared,
    /// Whether there is a settings file. `/dev/null` is none.
    pub has_file: bool,
    /// What is wrong with the settings file as a whole, or with a variable.
    pub faults: Vec<Error>,
    /// By the name of each setting that is given.
    pub stated: BTreeMap<&'static str, StatedSetting>,
}

/// A setting that is given, as it may be shown.
#[derive(Clone)]
pub struct StatedSetting {
    pub values: Vec<String>,
    /// The flag, variable or key.
    pub origin: String,
    /// Whether it was given on the command line.
    pub is_flag: bool,
    pub fault: Option<Error>,
}

impl Layers {
    /// The process's own flags and variables, which never change.
    pub fn of_process(flag: impl Fn(&str) -> Option<Vec<String>>) -> Self {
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
                &GivenValue {
                    value: RawSetting::Texts(texts),
                    origin,
                    base: base.clone(),
                },
                is_flag,
            );
        }
        layers
    }

    pub fn file(&self) -> PathBuf {
        self.declared.config.clone().unwrap_or(DEFAULT_FILE.into())
    }

    /// Adds what the settings file says now.
    pub fn with_file(&self) -> Self {
        let mut layers = self.clone();
        let is_absent =
            self.declared.config.is_none() && matches!(self.file().try_exists(), Ok(false));
        if is_absent {
            return layers;
        }

        layers.has_file = !self
            .file()
            .metadata()
            .is_ok_and(|file| file.file_type().is_char_device());
        let (keys, faults) = file::read(&self.file());
        layers.faults.extend(faults);
        for (setting, given) in keys {
            if !layers.stated.contains_key(setting.name) {
                layers.add(setting, &given, false);
            }
        }
        layers
    }

    fn add(&mut self, setting: &Setting, given: &GivenValue, is_flag: bool) {
        let is_blank =
            matches!(&given.value, RawSetting::Texts(texts) if texts.iter().all(String::is_empty));
        if is_blank && !matches!(setting.shape, SettingShape::List(..)) {
            return;
        }
        let fault = (setting.store)(given, &mut self.declared)
            .err()
            .map(|reason| {
                Error::new(
                    ErrorKind::Settings,
                    format!("bad value for {}: {reason}", given.origin),
                )
                .remedy("correct it, or leave it out")
            });
        // A bad value may be anything, such as a password in the wrong place.
        let values = if fault.is_some() {
            vec![HIDDEN.into()]
        } else {
            given.shown(setting.name == "var")
        };
        self.stated.insert(
            setting.name,
            StatedSetting {
                values,
                origin: given.origin.clone(),
                is_flag,
                fault,
            },
        );
    }

    /// Where the node and its directories are.
    pub fn layout(&self) -> Result<Layout> {
        self.check(&[SettingGroup::Node])?;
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
    pub fn check(&self, groups: &[SettingGroup]) -> Result<()> {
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
