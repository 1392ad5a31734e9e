//! Resolves each part of the settings by itself, so that the `check` command can report the faults
//! of all parts rather than stop at the first.

use std::sync::Arc;

use super::Resolver;
use crate::cni::{FLANNEL, NetworkConfig, Project};
use crate::download::WantedArchive;
use crate::sys::{Error, Result, Warning};

impl Resolver<'_> {
    /// Resolves only the configs, and returns their networks. This downloads nothing.
    pub fn resolve_networks(&self, warnings: &mut Vec<Warning>) -> Result<Vec<Arc<NetworkConfig>>> {
        self.choose_configs(&mut self.empty_generation(), warnings)
    }

    /// Reads the file of each `--plugin`, and returns the errors.
    pub fn local_plugin_errors(&self) -> Vec<Error> {
        let files = self.settings.selection.local.iter().flatten();
        files
            .filter_map(|(_, file)| self.local_digest(file).err())
            .collect()
    }

    /// Fetches and unpacks each archive, and returns the errors. If `is_offline`, it skips the
    /// archives that need the network.
    ///
    /// flannel's own archive is included only if a config needs that plugin (`needs_flannel`), the
    /// rules select it, and no other source may supply it.
    pub fn archive_errors(&self, needs_flannel: bool, is_offline: bool) -> Vec<Error> {
        let (settings, blank) = (self.settings, self.empty_generation());
        let find_if_due = |wanted: WantedArchive| {
            let is_due = !is_offline || !wanted.request.needs_network(&settings.downloading);
            is_due.then(|| self.find_archive(&wanted, &blank, &mut Vec::new()))
        };
        let release = |project| find_if_due(WantedArchive::upstream(settings, project, None));

        let mut results = Vec::from_iter(release(Project::Plugins));
        // A custom archive that we could not look into may hold flannel's plugin.
        let is_unknown_archive =
            settings.plugins.archive.is_some() && !matches!(results.first(), Some(Ok(_)));
        for (name, choice) in settings.sources.iter().flatten() {
            let wanted = WantedArchive::from_source_setting(settings, name, choice, settings.arch);
            results.extend(wanted.ok().and_then(find_if_due));
        }

        let may_have_flannel = is_unknown_archive
            || results
                .iter()
                .flatten()
                .any(|source| source.members.contains_key(FLANNEL))
            || settings
                .selection
                .local
                .as_ref()
                .is_some_and(|local| local.contains_key(FLANNEL));
        if needs_flannel && !may_have_flannel && blank.rules.selects(FLANNEL) {
            results.extend(release(Project::Flannel));
        }
        results.into_iter().filter_map(Result::err).collect()
    }
}
