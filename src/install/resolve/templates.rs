//! Reads the configs that the settings name, and fills in their variables.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::{self, ConfigBudget, NetworkConfig, SubstitutionError, Variables};
use crate::node::leads_nowhere;
use crate::state::{DeclaredConfig, Template, TemplateValues};
use crate::sys::{
    Context, Error, ErrorKind, Result, Root, base_name, file, is_config_name, is_file_name,
    is_list_name, text,
};

#[derive(Clone, Debug, PartialEq)]
pub struct TemplateFiller {
    /// `None` publishes `${…}` as it stands.
    variables: Option<Variables>,
    /// The names from `--var` that no config has used so far.
    pub unused: BTreeSet<String>,
    /// The values from `--var` alone.
    given: Variables,
    vars_file: Option<PathBuf>,
    /// The vars file is not there, or is empty.
    is_awaited: bool,
    budget: ConfigBudget,
}

pub enum ConfigInput {
    Filled(DeclaredConfig),
    Waiting(WaitingTemplate),
}

/// A template that needs the vars file.
pub struct WaitingTemplate {
    pub origin: String,
    pub text: String,
    pub is_conflist: bool,
    pub values: TemplateValues,
    /// With stand-ins for the values it may still tell which plugins it needs.
    pub sketch: Option<DeclaredConfig>,
}

/// What a text is published as.
#[derive(Clone, Copy, PartialEq)]
enum PublishAs {
    Conflist,
    NetworkList,
    /// Under its name only a single plugin is read, so it is not wrapped into a list.
    SingleNetwork,
}

impl TemplateFiller {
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
                given: given.cloned().unwrap_or_default(),
                unused,
                vars_file: None,
                is_awaited: false,
                budget: ConfigBudget::default(),
            });
        };
        let real = root.follow(path);
        let bytes = match file::read(&real) {
            Err(cause) if leads_nowhere(&cause) => Vec::new(),
            read => read
                .doing("read", &real)
                .map_err(|error| error.of_input(ErrorKind::InvalidConfig, "check --vars-file"))?,
        };

        let invalid = |reason| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("{} {reason}", path.display()),
            )
            .remedy("correct the file")
        };
        let mut variables = cni::parse_vars_file(&bytes).map_err(invalid)?;
        variables.extend(given.cloned().unwrap_or_default());
        Ok(Self {
            variables: Some(variables),
            given: given.cloned().unwrap_or_default(),
            unused,
            vars_file: Some(path.clone()),
            is_awaited: bytes.is_empty(),
            budget: ConfigBudget::default(),
        })
    }

    pub fn conflist(&mut self, path: &Path) -> Result<ConfigInput> {
        let text = read_text(path, "--conflist")?;
        self.fill(text, path.display().to_string(), PublishAs::Conflist)
    }

    pub fn network(&mut self, path: &Path) -> Result<ConfigInput> {
        let name = base_name(path);
        if !is_file_name(&name) || !is_config_name(&name) {
            let message = format!(
                "--network names {}, which no runtime would load",
                path.display()
            );
            return Err(Error::new(ErrorKind::Settings, message)
                .remedy("give the file a name that ends in .conflist or .conf"));
        }
        let text = read_text(path, "--network")?;
        self.fill(
            text,
            path.display().to_string(),
            PublishAs::of_network(&name),
        )
    }

    /// Takes up a template that an earlier run has left waiting, with that run's values.
    pub fn resume(root: &Root, template: &Template) -> Result<ConfigInput> {
        let values = template.values.as_ref();
        let mut filler = Self::new(
            root,
            values.map(|it| &it.var),
            values.map(|it| &it.vars_file),
        )?;
        let form = if template.is_conflist {
            PublishAs::Conflist
        } else {
            PublishAs::of_network(&template.name)
        };
        filler.fill(template.text.clone(), template.source.clone(), form)
    }

    /// What a template is filled in from, if that includes the vars file.
    fn values_for(&self, template: &str) -> Option<TemplateValues> {
        let vars_file = self.vars_file.clone()?;
        if cni::variables_in(template).all(|name| self.given.contains_key(name)) {
            return None;
        }
        let var = cni::variables_in(template)
            .filter_map(|name| self.given.get_key_value(name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Some(TemplateValues { var, vars_file })
    }

    fn fill(&mut self, template: String, origin: String, form: PublishAs) -> Result<ConfigInput> {
        let values = self.values_for(&template);
        let too_large = |reason: String| invalid(&origin, &reason).remedy("shorten the configs");
        let mut parse = |text: &str| {
            self.budget.spend(text).map_err(too_large)?;
            let config = form.parse(text, &origin)?;
            cni::check_chain_length(&config.network).map_err(too_large)?;
            Ok(config)
        };
        let Some(variables) = &self.variables else {
            return parse(&template).map(ConfigInput::Filled);
        };
        for used in cni::variables_in(&template) {
            self.unused.remove(used);
        }

        let filled = cni::substitute(&template, |name| variables.get(name).cloned());
        match (filled, values) {
            (Ok(text), values) => Ok(ConfigInput::Filled(DeclaredConfig {
                template: values.map(|it| it.fingerprint(&template)),
                ..parse(&text)?
            })),
            (Err(SubstitutionError::Unknown(_)), Some(values)) if self.is_awaited => {
                let sketch = cni::substitute(&template, |name| {
                    variables.get(name).cloned().or(Some("0".into()))
                });
                let sketch = sketch.ok().and_then(|text| parse(&text).ok());
                Ok(ConfigInput::Waiting(WaitingTemplate {
                    origin,
                    text: template,
                    is_conflist: form == PublishAs::Conflist,
                    values,
                    sketch,
                }))
            }
            (Err(SubstitutionError::Unknown(mut reason)), _) => {
                for other in cni::variables_in(&template)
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
            (Err(SubstitutionError::Invalid(reason)), _) => Err(invalid(&origin, &reason)),
        }
    }
}

impl PublishAs {
    fn of_network(name: &str) -> Self {
        if is_list_name(name) {
            Self::NetworkList
        } else {
            Self::SingleNetwork
        }
    }

    fn parse(self, text: &str, origin: &str) -> Result<DeclaredConfig> {
        let config = DeclaredConfig {
            is_conflist: self == Self::Conflist,
            ..parse(text, origin)?
        };
        if self != Self::SingleNetwork {
            return Ok(config);
        }
        let network = NetworkConfig::load(text.as_bytes(), false)
            .map_err(|reason| invalid(origin, &reason.to_string()))?;
        Ok(DeclaredConfig {
            text: text.into(),
            network: Arc::new(network),
            ..config
        })
    }
}

fn read_text(path: &Path, flag: &str) -> Result<String> {
    let bytes = file::read_input(path)
        .doing("read", path)
        .map_err(|error| error.of_input(ErrorKind::InvalidConfig, &format!("check {flag}")))?;
    text::decode(&bytes).map_err(|reason| invalid(&path.display().to_string(), &reason))
}

pub fn parse(text: &str, origin: &str) -> Result<DeclaredConfig> {
    let (network, text) =
        NetworkConfig::from_input(text.as_bytes()).map_err(|reason| invalid(origin, &reason))?;
    Ok(DeclaredConfig {
        origin: origin.into(),
        text: text.into(),
        network: Arc::new(network),
        is_conflist: true,
        template: None,
    })
}

fn invalid(origin: &str, reason: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("{origin} {reason}")).remedy("correct the file")
}
