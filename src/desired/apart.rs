//! Resolves the parts of the settings apart from each other, so that `check` finds the fault in each.

use std::sync::Arc;

use super::resolver::Resolver;
use crate::cni::FLANNEL;
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Result};
use crate::model::generation::Generation;
use crate::model::warning::Warning;
use crate::source::catalog::Project;

impl Resolver<'_> {
    /// The configs alone, which takes no download.
    pub fn networks(&self, warnings: &mut Vec<Warning>) -> Result<Vec<Arc<NetworkConfig>>> {
        self.choose_configs(&mut self.blank(), warnings)
    }

    /// Reads each `--plugin`, and returns what is wrong with them.
    pub fn local_faults(&self) -> Vec<Error> {
        let files = self.settings.selection.local.iter().flatten();
        files.filter_map(|(_, file)| self.local_digest(file).err()).collect()
    }

    /// Downloads and unpacks each archive, and returns what is wrong with them.
    pub fn archive_faults(&self, needs_flannel: bool) -> Vec<Error> {
        let blank = self.blank();
        let mut results = vec![self.release(Project::Plugins, &blank, &mut Vec::new())];
        for (name, choice) in self.settings.sources.iter().flatten() {
            results.push(self.source(name, choice, &blank));
        }

        let selection = &self.settings.selection;
        let may_have_flannel = results.iter().flatten().any(|source| source.members.contains_key(FLANNEL))
            || selection.local.as_ref().is_some_and(|local| local.contains_key(FLANNEL))
            || (self.settings.plugins.archive.is_some() && results[0].is_err());
        if needs_flannel && !may_have_flannel && blank.rules.selects(FLANNEL) {
            results.push(self.release(Project::Flannel, &blank, &mut Vec::new()));
        }
        results.into_iter().filter_map(Result::err).collect()
    }

    /// A generation with the declared directories and selection, and no files.
    pub fn blank(&self) -> Generation {
        let (bin_dir, conf_dir) = self.settings.layout.directories(None);
        let mut blank = Generation { bin_dir, conf_dir, ..Generation::default() };
        blank.rules.only = self.settings.selection.only.clone().unwrap_or_default();
        blank.rules.skip = self.settings.selection.skip.clone().unwrap_or_default();
        blank
    }
}
