//! Reads the configs that the settings name, and fills in their variables.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::budget::{self, Budget};
use crate::cni::config::NetworkConfig;
use crate::cni::variables::{self, Unfilled, Variables};
use crate::error::{Context, Error, Kind, Result};
use crate::model::generation::Config;
use crate::model::names::{base_name, is_config_name, is_file_name, is_list_name};
use crate::observe::node::leads_nowhere;
use crate::sys::file;
use crate::sys::root::Root;
use crate::text;

#[derive(Clone, Debug, PartialEq)]
pub struct Filler {
    /// `None` publishes `${…}` as it stands.
    variables: Option<Variables>,
    /// The names from `--var` that no config has used so far.
    pub unused: BTreeSet<String>,
    /// The vars file, while it is not there or is empty.
    pub awaited: Option<PathBuf>,
    budget: Budget,
}

pub enum Read {
    Filled(Config),
    /// It needs the vars file. With stand-ins for the values it may still tell which plugins it
    /// needs.
    Waiting(Option<Config>),
}

impl Filler {
    pub fn new(
        root: &Root,
        given: Option<&Variables>,
        vars_file: Option<&PathBuf>,
    ) -> Result<Self> {
        let unused = given
            .into_iter()
            .flat_map(Variables::keys)
            .cloned()
            .collect();
        let Some(path) = vars_file else {
            return Ok(Self {
                variables: given.cloned(),
                unused,
                awaited: None,
                budget: Budget::default(),
            });
        };
        let real = root.follow(path);
        let bytes = match file::read(&real) {
            Err(cause) if leads_nowhere(&cause) => Vec::new(),
            read => read
                .doing("read", &real)
                .map_err(|error| error.of_input(Kind::InvalidConfig, "check --vars-file"))?,
        };

        let invalid = |reason| {
            Error::new(Kind::InvalidConfig, format!("{} {reason}", path.display()))
                .remedy("correct the file")
        };
        let mut variables = variables::parse_file(&bytes).map_err(invalid)?;
        variables.extend(given.cloned().unwrap_or_default());
        Ok(Self {
            variables: Some(variables),
            unused,
            awaited: bytes.is_empty().then(|| path.clone()),
            budget: Budget::default(),
        })
    }

    pub fn conflist(&mut self, path: &Path) -> Result<Read> {
        self.read(path, "--conflist", |text| {
            parse(text, &path.display().to_string())
        })
    }

    pub fn network(&mut self, path: &Path) -> Result<Read> {
        let name = base_name(path);
        if !is_file_name(&name) || !is_config_name(&name) {
            let message = format!(
                "--network names {}, which no runtime would load",
                path.display()
            );
            return Err(Error::new(Kind::Settings, message)
                .remedy("give the file a name that ends in .conflist or .conf"));
        }
        self.read(path, "--network", |text| {
            let config = Config {
                is_conflist: false,
                ..parse(text, &path.display().to_string())?
            };
            if is_list_name(&name) {
                return Ok(config);
            }
            // Under this name only a single plugin is read, so it is not wrapped into a list.
            let network = NetworkConfig::load(text.as_bytes(), false)
                .map_err(|reason| invalid(&config.origin, &reason.to_string()))?;
            Ok(Config {
                text: text.into(),
                network: Arc::new(network),
                ..config
            })
        })
    }

    fn read(
        &mut self,
        path: &Path,
        flag: &str,
        parse: impl Fn(&str) -> Result<Config>,
    ) -> Result<Read> {
        let bytes = file::read_input(path).doing("read", path);
        let bytes =
            bytes.map_err(|error| error.of_input(Kind::InvalidConfig, &format!("check {flag}")))?;
        let origin = path.display().to_string();
        let template = text::decode(&bytes).map_err(|reason| invalid(&origin, &reason))?;
        let too_large = |reason: String| invalid(&origin, &reason).remedy("shorten the configs");
        let mut parse = |text: &str| {
            self.budget.spend(text).map_err(too_large)?;
            let config = parse(text)?;
            budget::check_chain(&config.network).map_err(too_large)?;
            Ok(config)
        };
        let Some(variables) = &self.variables else {
            return parse(&template).map(Read::Filled);
        };
        for used in variables::names_in(&template) {
            self.unused.remove(used);
        }

        match variables::substitute(&template, |name| variables.get(name).cloned()) {
            Ok(text) => parse(&text).map(Read::Filled),
            Err(Unfilled::Unknown(_)) if self.awaited.is_some() => {
                let sketch = variables::substitute(&template, |name| {
                    variables.get(name).cloned().or(Some("0".into()))
                });
                Ok(Read::Waiting(
                    sketch.ok().and_then(|text| parse(&text).ok()),
                ))
            }
            Err(Unfilled::Unknown(mut reason)) => {
                for other in variables::names_in(&template)
                    .filter(|name| !variables.contains_key(*name))
                    .skip(1)
                    .take(10)
                {
                    reason += &format!(", nor does {other} have one");
                }
                let known = if variables.is_empty() {
                    "none".into()
                } else {
                    text::first_few(variables.keys())
                };
                Err(invalid(&origin, &reason)
                    .detail(format!("these have one: {known}"))
                    .remedy("correct the name, or set it with --var"))
            }
            Err(Unfilled::Invalid(reason)) => Err(invalid(&origin, &reason)),
        }
    }
}

pub fn parse(text: &str, origin: &str) -> Result<Config> {
    let (network, text) =
        NetworkConfig::from_input(text.as_bytes()).map_err(|reason| invalid(origin, &reason))?;
    Ok(Config {
        origin: origin.into(),
        text: text.into(),
        network: Arc::new(network),
        is_conflist: true,
    })
}

fn invalid(origin: &str, reason: &str) -> Error {
    Error::new(Kind::InvalidConfig, format!("{origin} {reason}")).remedy("correct the file")
}
