//! Raw values by precedence: a flag, then a variable, then a key of the settings file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::file;
use super::table::{Group, SETTINGS, Shape};
use crate::error::{Error, Kind, Result};

const DEFAULT_FILE: &str = "/etc/cni-installer/config.toml";

/// A setting as it was written.
#[derive(Clone)]
pub struct Given {
    pub values: Vec<String>,
    /// Names the flag, variable or key in an error.
    pub origin: String,
    /// Where its relative paths start.
    pub base: PathBuf,
}

#[derive(Clone, Default)]
pub struct Layers {
    given: BTreeMap<&'static str, Given>,
    /// The first thing wrong with the sources. What else they hold is still usable, so that
    /// `--keep-last-good` can find the record.
    pub fault: Option<Error>,
}

impl Layers {
    /// The process's own flags and variables, which never change.
    pub fn of_process(flag: impl Fn(&str) -> Option<Vec<String>>) -> Self {
        let base = std::env::current_dir().unwrap_or_else(|_| "/".into());
        let mut layers = Self::default();
        for setting in SETTINGS {
            let variable = setting.variable();
            let (values, origin) = match (flag(setting.name), std::env::var(&variable)) {
                (Some(values), _) => (values, format!("--{}", setting.name)),
                (None, Ok(value)) if !value.trim().is_empty() => (vec![value.trim().into()], variable),
                (None, Err(std::env::VarError::NotUnicode(_))) => {
                    layers.fault = Some(Error::new(Kind::Settings, format!("{variable} is not valid UTF-8")));
                    continue;
                }
                _ => continue,
            };
            let values = match setting.shape {
                Shape::List(_) => values.iter().flat_map(|value| split_list(value)).collect(),
                _ => values,
            };
            layers.given.insert(setting.name, Given { values, origin, base: base.clone() });
        }
        layers
    }

    /// The settings file, and whether the operator named it.
    pub fn file(&self) -> (PathBuf, bool) {
        match self.path("config") {
            Ok(Some(path)) => (path, true),
            _ => (DEFAULT_FILE.into(), false),
        }
    }

    /// Adds what the settings file says now.
    pub fn with_file(&self) -> Self {
        let mut layers = self.clone();
        let (path, is_named) = self.file();
        if is_named || path.exists() {
            let (keys, fault) = file::read(&path);
            layers.fault = layers.fault.or(fault);
            for (name, given) in keys {
                layers.given.entry(name).or_insert(given);
            }
        }
        layers
    }

    /// Whether any setting of `groups` has a value, other than those in `except`.
    pub fn declares(&self, groups: &[Group], except: &[&str]) -> bool {
        let mut settings = SETTINGS.iter().filter(|s| groups.contains(&s.group) && !except.contains(&s.name));
        settings.any(|setting| self.given.contains_key(setting.name))
    }

    /// Parses all the values of a setting together.
    pub fn all<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&[String], &Path) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(given) = self.given.get(name) else { return Ok(None) };
        parse(&given.values, &given.base).map(Some).map_err(|reason| {
            Error::new(Kind::Settings, format!("bad value for {}: {reason}", given.origin))
                .remedy("correct it, or leave it out")
        })
    }

    pub fn list<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str, &Path) -> std::result::Result<T, E>,
    ) -> Result<Vec<T>> {
        let parse_each = |values: &[String], base: &Path| {
            values
                .iter()
                .filter(|value| !value.is_empty())
                .map(|value| parse(value, base))
                .collect::<std::result::Result<Vec<T>, E>>()
        };
        Ok(self.all(name, parse_each)?.unwrap_or_default())
    }

    pub fn one<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str, &Path) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        Ok(self.list(name, parse)?.pop())
    }

    /// An input file.
    pub fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        self.one(name, |text, base| Ok::<_, String>(base.join(text)))
    }

    pub fn switch(&self, name: &str) -> Result<bool> {
        let parse = |text: &str, _: &Path| match text.to_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err("expected true or false"),
        };
        Ok(self.one(name, parse)?.unwrap_or(false))
    }
}

/// Splits at commas, except inside a glob's braces.
pub fn split_list(text: &str) -> Vec<String> {
    let mut depth = 0u32;
    let separates = |c: char| {
        match c {
            '{' => depth += 1,
            '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    };
    text.split(separates).map(|item| item.trim().to_owned()).collect()
}
