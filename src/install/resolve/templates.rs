//! Reads the configs that the settings name, and fills in their variables. A template is a config's
//! text before its `${NAME}` placeholders are replaced.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::{self, ConfigBudget, NetworkConfig, SubstitutionError, Variables};
use crate::node::leads_nowhere;
use crate::state::{DeclaredConfig, Filling, TemplateValues};
use crate::sys::{
    Context, Error, ErrorKind, Result, Root, base_name, file, is_config_name, is_file_name,
    is_list_name, text,
};

/// Reads the configs of one run, and fills them in from `--var` and `--vars-file`.
#[derive(Clone, Debug, PartialEq)]
pub struct TemplateFiller {
    /// All the values, with `--var` winning over the vars file. `None` means that neither setting
    /// is given, and `${…}` is then published as it stands.
    variables: Option<Variables>,
    /// The values from `--var` alone.
    flag_values: Variables,
    vars_file: Option<PathBuf>,
    /// True if the vars file is missing or empty.
    awaits_vars_file: bool,
    /// Limits the size of the run's configs together.
    budget: ConfigBudget,
}

/// The result of reading one config: either it is complete, or it waits for the vars file.
pub enum ConfigInput {
    Filled(DeclaredConfig),
    Waiting(WaitingTemplate),
}

/// A template that cannot be filled in until the vars file is there.
pub struct WaitingTemplate {
    /// Where the text came from, for messages.
    pub origin: String,
    pub text: String,
    pub is_conflist: bool,
    pub values: TemplateValues,
    /// The config with `0` for each missing value, which may still tell which plugins it needs.
    /// `None` if that does not give a valid config.
    pub sketch: Option<DeclaredConfig>,
}

/// The kind of file that a config's text is published as.
#[derive(Clone, Copy, PartialEq)]
enum PublishAs {
    /// Our conflist.
    Conflist,
    /// A further network whose file name makes runtimes read it as a list of plugins.
    NetworkList,
    /// A further network whose file name makes runtimes read it as a single plugin. Its text is
    /// therefore not wrapped into a list.
    SingleNetwork,
}

impl TemplateFiller {
    /// Reads the vars file, if one is named, and adds the values from `--var`. A missing or empty
    /// file is no error: the templates that need it will wait.
    pub fn new(
        root: &Root,
        flag_values: Option<&Variables>,
        vars_file: Option<&PathBuf>,
    ) -> Result<Self> {
        let Some(path) = vars_file else {
            return Ok(Self {
                variables: flag_values.cloned(),
                flag_values: flag_values.cloned().unwrap_or_default(),
                vars_file: None,
                awaits_vars_file: false,
                budget: ConfigBudget::default(),
            });
        };
        let real = root.follow(path);
        let bytes = match file::read(&real) {
            Err(cause) if leads_nowhere(&cause) => Vec::new(),
            read => read.doing("read", &real).map_err(|error| {
                error.blame_input(ErrorKind::InvalidConfig, "check --vars-file")
            })?,
        };

        let invalid = |reason| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("{} {reason}", path.display()),
            )
            .remedy("correct the file")
        };
        let mut variables = cni::parse_vars_file(&bytes).map_err(invalid)?;
        variables.extend(flag_values.cloned().unwrap_or_default());
        Ok(Self {
            variables: Some(variables),
            flag_values: flag_values.cloned().unwrap_or_default(),
            vars_file: Some(path.clone()),
            awaits_vars_file: bytes.is_empty(),
            budget: ConfigBudget::default(),
        })
    }

    /// Reads the file that `--conflist` names, and fills it in.
    pub fn read_conflist(&mut self, path: &Path) -> Result<ConfigInput> {
        let text = read_config_text(path, "--conflist")?;
        self.fill(text, path.display().to_string(), PublishAs::Conflist)
    }

    /// Reads a file that `--network` names, and fills it in. Fails if no runtime would load a file
    /// of that name, since the network is published under it.
    pub fn read_network(&mut self, path: &Path) -> Result<ConfigInput> {
        let name = base_name(path);
        if !is_file_name(&name) || !is_config_name(&name) {
            let message = format!(
                "--network names {}, which no runtime would load",
                path.display()
            );
            return Err(Error::new(ErrorKind::Settings, message)
                .remedy("give the file a name that ends in .conflist or .conf"));
        }
        let text = read_config_text(path, "--network")?;
        self.fill(
            text,
            path.display().to_string(),
            PublishAs::of_network(&name),
        )
    }

    /// Fills in a template from the record, which is published as `name`. Unlike a file that a run
    /// names, it never keeps its placeholders, because they were meant to be filled in.
    pub fn refill(
        &mut self,
        template: &str,
        origin: &str,
        name: &str,
        is_conflist: bool,
    ) -> Result<ConfigInput> {
        let had_variables = self.variables.is_some();
        self.variables.get_or_insert_default();
        let filled = self.fill(
            template.into(),
            origin.into(),
            PublishAs::of(name, is_conflist),
        );
        self.variables.take_if(|_| !had_variables);
        filled
    }

    /// Returns true if any of `values` has another value now. A missing vars file changes none.
    pub fn has_other_values(&self, values: &Variables) -> bool {
        let value_now = |name| self.variables.as_ref()?.get(name);
        !self.awaits_vars_file
            && values
                .iter()
                .any(|(name, value)| value_now(name) != Some(value))
    }

    /// Returns what to record about the inputs of `template`: the vars file's path and the `--var`
    /// values that it uses. Returns `None` if the template needs nothing from a vars file.
    fn values_for(&self, template: &str) -> Option<TemplateValues> {
        let vars_file = self.vars_file.clone()?;
        if cni::variables_in(template).all(|name| self.flag_values.contains_key(name)) {
            return None;
        }
        let var = cni::variables_in(template)
            .filter_map(|name| self.flag_values.get_key_value(name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Some(TemplateValues { var, vars_file })
    }

    /// Replaces the variables in `template` and parses the result. A variable without a value is an
    /// error, unless the vars file has yet to come. In that case the template waits.
    fn fill(
        &mut self,
        template: String,
        origin: String,
        publish_as: PublishAs,
    ) -> Result<ConfigInput> {
        let values = self.values_for(&template);
        let too_large =
            |reason: String| invalid_config(&origin, &reason).remedy("shorten the configs");
        let mut parse = |text: &str| {
            self.budget.spend(text).map_err(too_large)?;
            let config = publish_as.parse(text, &origin)?;
            cni::check_chain_length(&config.network).map_err(too_large)?;
            Ok(config)
        };
        let Some(variables) = &self.variables else {
            return parse(&template).map(ConfigInput::Filled);
        };

        let filled = cni::substitute(&template, |name| variables.get(name).cloned());
        match (filled, values) {
            (Ok(text), values) => Ok(ConfigInput::Filled(DeclaredConfig {
                template: values.map(|values| values.fingerprint(&template)),
                filling: template.contains("${").then(|| Filling {
                    values: cni::variables_in(&template)
                        .filter_map(|name| Some((name.into(), variables.get(name)?.clone())))
                        .collect(),
                    template: Some(template.clone()),
                }),
                ..parse(&text)?
            })),
            (Err(SubstitutionError::Unknown(_)), Some(values)) if self.awaits_vars_file => {
                let sketch = cni::substitute(&template, |name| {
                    variables.get(name).cloned().or(Some("0".into()))
                });
                let sketch = sketch.ok().and_then(|text| parse(&text).ok());
                Ok(ConfigInput::Waiting(WaitingTemplate {
                    origin,
                    text: template,
                    is_conflist: publish_as == PublishAs::Conflist,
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
                    "no variable has a value".into()
                } else {
                    format!("these have one: {}", text::first_few(variables.keys()))
                };
                Err(invalid_config(&origin, &reason)
                    .detail(known)
                    .remedy("correct the name, or set it with --var"))
            }
            (Err(SubstitutionError::Invalid(reason)), _) => Err(invalid_config(&origin, &reason)),
        }
    }
}

impl PublishAs {
    fn of(name: &str, is_conflist: bool) -> Self {
        if is_conflist {
            Self::Conflist
        } else {
            Self::of_network(name)
        }
    }

    /// Returns how a further network with this file name is published.
    fn of_network(name: &str) -> Self {
        if is_list_name(name) {
            Self::NetworkList
        } else {
            Self::SingleNetwork
        }
    }

    /// Parses `text` as this kind of file. `origin` names the text in errors.
    fn parse(self, text: &str, origin: &str) -> Result<DeclaredConfig> {
        let config = DeclaredConfig {
            is_conflist: self == Self::Conflist,
            ..parse(text, origin)?
        };
        if self != Self::SingleNetwork {
            return Ok(config);
        }
        let network = NetworkConfig::load(text.as_bytes(), false)
            .map_err(|reason| invalid_config(origin, &reason.to_string()))?;
        Ok(DeclaredConfig {
            text: text.into(),
            network: Arc::new(network),
            ..config
        })
    }
}

/// Reads and decodes a config file. An error points to `flag`, the setting that named the file.
pub fn read_config_text(path: &Path, flag: &str) -> Result<String> {
    let bytes = file::read_input(path)
        .doing("read", path)
        .map_err(|error| error.blame_input(ErrorKind::InvalidConfig, &format!("check {flag}")))?;
    text::decode(&bytes).map_err(|reason| invalid_config(&path.display().to_string(), &reason))
}

/// Parses `text` as our conflist, wrapping a single plugin into a list. `origin` names the text in
/// errors and in the record.
pub fn parse(text: &str, origin: &str) -> Result<DeclaredConfig> {
    let (network, text) = NetworkConfig::from_input(text.as_bytes())
        .map_err(|reason| invalid_config(origin, &reason))?;
    Ok(DeclaredConfig {
        origin: origin.into(),
        text: text.into(),
        network: Arc::new(network),
        is_conflist: true,
        template: None,
        filling: None,
    })
}

/// Parses the final text of a config that is published as `name`.
pub fn parse_as(text: &str, origin: &str, name: &str, is_conflist: bool) -> Result<DeclaredConfig> {
    PublishAs::of(name, is_conflist).parse(text, origin)
}

/// Returns the error for an invalid config. `reason` completes a sentence that starts with
/// `origin`.
fn invalid_config(origin: &str, reason: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("{origin} {reason}")).remedy("correct the file")
}
