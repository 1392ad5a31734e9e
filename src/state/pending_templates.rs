//! Configs that are declared, and cannot be published until a vars file is there.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cni::Variables;
use crate::sys::Digest;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PendingTemplates {
    pub vars_file: PathBuf,
    pub names: Vec<String>,
    /// One of them is the conflist that a node gets when none is named.
    #[serde(default)]
    pub has_default_conflist: bool,
    /// One for each name, so that a later run need not name their files again. An older record
    /// may have none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<Template>,
    /// Published configs that are no longer declared. They stay until the wait is over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<String>,
    /// What `--conflist-after` named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Template {
    pub name: String,
    pub mode: u32,
    /// Where the text came from, for people.
    pub source: String,
    pub text: String,
    pub is_conflist: bool,
    /// `None` if the text is final, and only waits with the others.
    pub values: Option<TemplateValues>,
}

/// What a template is filled in from.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TemplateValues {
    /// Only those that it uses.
    pub var: Variables,
    pub vars_file: PathBuf,
}

impl PendingTemplates {
    /// Returns true if the record has the configs' names but not their text. Only a run that names
    /// their files can publish such configs.
    pub fn has_only_names(&self) -> bool {
        self.templates.is_empty()
    }

    /// Without the templates, any name may be the conflist's.
    pub fn may_have_conflist(&self) -> bool {
        self.has_only_names() || self.templates.iter().any(|it| it.is_conflist)
    }
}

impl TemplateValues {
    /// Tells whether a template is the one that a config came from, without the vars file.
    pub fn fingerprint(&self, template: &str) -> Digest {
        let inputs = json!([template, self.var, self.vars_file.to_string_lossy()]);
        Digest::of(inputs.to_string().as_bytes())
    }
}
