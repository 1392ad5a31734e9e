//! Chooses the plugins, from the archives and from local files.

use std::path::Path;

use super::Resolver;
use crate::cni::FLANNEL;
use crate::cni::config::NetworkConfig;
use crate::error::{Context, Error, Kind, Result};
use crate::model::digest::Digest;
use crate::model::warning::Warning;
use crate::source::catalog::Project;
use crate::state::record::{Generation, LOCAL_ORIGIN, PLUGIN_MODE, Plugin, Unknown};
use crate::sys::file;
use crate::text;

impl Resolver<'_> {
    pub(super) fn choose_plugins(
        &self,
        generation: &mut Generation,
        config: Option<&NetworkConfig>,
        warnings: &mut Vec<Warning>,
    ) -> Result<()> {
        let rules = &mut generation.rules;
        match (self.settings.declares_plugins().then_some(&self.settings.selection), self.installed()) {
            (Some(selection), _) => {
                (rules.only, rules.skip, rules.if_missing) = (
                    selection.only.clone().unwrap_or_default(),
                    selection.skip.clone().unwrap_or_default(),
                    selection.if_missing.clone().unwrap_or_default(),
                );
                for (name, path) in selection.local.iter().flatten() {
                    let plugin =
                        Plugin { source: Some(path.clone()), ..plugin(self.local_digest(path)?, LOCAL_ORIGIN) };
                    generation.plugins.insert(name.clone(), plugin);
                }
                self.add_archive(Project::Plugins, generation, warnings)?;
            }
            // A run that declares only the config leaves the plugins as they are.
            (None, Some(installed)) => generation.take_plugins_of(installed),
            (None, None) => self.add_archive(Project::Plugins, generation, warnings)?,
        }
        let needs_flannel = config.is_some_and(|config| config.needs().iter().any(|need| need.name == FLANNEL));
        if needs_flannel && !generation.plugins.contains_key(FLANNEL) && generation.rules.selects(FLANNEL) {
            self.add_archive(Project::Flannel, generation, warnings)?;
        }
        check_only(generation)
    }

    fn add_archive(&self, project: Project, generation: &mut Generation, warnings: &mut Vec<Warning>) -> Result<()> {
        let archive = self.archive(project, generation, warnings)?;
        for (name, digest) in archive.members.iter().filter(|(name, _)| generation.rules.selects(name)) {
            generation.plugins.entry(name.clone()).or_insert_with(|| plugin(*digest, &project.to_string()));
        }
        generation.archives.insert(project.to_string(), archive);
        Ok(())
    }

    /// Copies the file in, unless the record already has these bytes.
    fn local_digest(&self, path: &Path) -> Result<Digest> {
        let digest = file::digest(path).doing("read", path);
        let digest = digest.map_err(|error| error.of_input(Kind::InvalidPlugin, "check the path given to --plugin"))?;
        if self.record.is_some_and(|record| record.blobs().contains(&digest)) {
            Ok(digest)
        } else {
            self.workspace.import(path)
        }
    }
}

fn plugin(sha256: Digest, origin: &str) -> Plugin {
    Plugin { sha256, mode: PLUGIN_MODE, origin: origin.into(), source: None, was_kept: false, unknown: Unknown::new() }
}

/// A plain name in `--only` that no source has is a slip, and would pass unnoticed.
fn check_only(generation: &Generation) -> Result<()> {
    let offered: Vec<&String> = generation.archives.values().flat_map(|archive| archive.members.keys()).collect();
    let is_unknown = |name: &&String| {
        !name.contains(['*', '?', '[', '{'])
            && *name != FLANNEL
            && !offered.contains(name)
            && !generation.plugins.contains_key(*name)
    };
    let Some(name) = generation.rules.only.patterns().iter().find(is_unknown) else { return Ok(()) };
    Err(Error::new(Kind::MissingPlugin, format!("--only names {name}, which the archive does not hold"))
        .detail(format!("it holds {}", text::list(offered)))
        .remedy("correct the name"))
}
