//! Configs that are declared, but cannot be filled in and published until a vars file exists.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::declaration::Filling;
use crate::cni::Variables;
use crate::sys::Digest;

/// The configs of a generation that wait for `vars_file` to appear.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PendingTemplates {
    pub vars_file: PathBuf,
    /// The file names under which the configs will be published.
    pub names: Vec<String>,
    /// True if one of the configs is the conflist that a node gets when none is named.
    #[serde(default)]
    pub has_default_conflist: bool,
    /// A template for each name, so that a later run need not be given their files again. An older
    /// record may have none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<Template>,
    /// Published configs that are no longer declared. They stay until the wait is over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<String>,
    /// The file that `--conflist-after` named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<PathBuf>,
}

/// The text of one waiting config, with what is needed to publish it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Template {
    pub name: String,
    pub mode: u32,
    /// Where the text came from, in words for messages.
    pub source: String,
    pub text: String,
    pub is_conflist: bool,
    /// What to fill the text in from. It is `None` if the text is final, and only waits for the
    /// other configs.
    pub values: Option<TemplateValues>,
    /// What a final text was filled in from, if it had placeholders.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filling: Option<Filling>,
}

/// What a template is filled in from.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TemplateValues {
    /// Those of the `--var` variables that the template uses.
    pub var: Variables,
    pub vars_file: PathBuf,
}

impl PendingTemplates {
    /// Returns true if the record has the configs' names but not their text. Only a run that names
    /// their files can publish such configs.
    pub fn has_only_names(&self) -> bool {
        self.templates.is_empty()
    }

    /// Returns true if the conflist may be among the waiting configs. If the record has only their
    /// names, any of them may be the conflist.
    pub fn may_have_conflist(&self) -> bool {
        self.has_only_names() || self.templates.iter().any(|template| template.is_conflist)
    }
}

impl TemplateValues {
    /// Returns a digest of the text `template`, the variables and the vars file's path. It tells
    /// whether a config came from this template, even while the vars file is missing.
    pub fn fingerprint(&self, template: &str) -> Digest {
        let inputs = json!([template, self.var, self.vars_file.to_string_lossy()]);
        Digest::of(inputs.to_string().as_bytes())
    }
}
