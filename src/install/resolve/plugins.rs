//! Chooses the plugins, from the archives and from local files.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::archives::selects;
use super::{PLUGIN_SETTINGS, Resolver};
use crate::cni::{FLANNEL, NetworkConfig, Origin, Project, SourceName};
use crate::download::{WantedArchive, check_only_names};
use crate::state::{DeclaredFile, Generation, RecordedArchive};
use crate::sys::{Context, Digest, Error, ErrorKind, Result, Warning, file, text};

impl Resolver<'_> {
    /// `networks` are those that the plugins must serve.
    pub(super) fn choose_plugins(
        &self,
        generation: &mut Generation,
        networks: &[Arc<NetworkConfig>],
        warnings: &mut Vec<Warning>,
    ) -> Result<()> {
        match self.installed() {
            // A run that says nothing about plugins leaves them as they are, even those that its
            // configs no longer need.
            Some(installed) if !self.settings.provenance.touches(PLUGIN_SETTINGS) => {
                generation.take_plugins_of(installed)
            }
            _ => {
                self.add_local_plugins(generation)?;
                self.add_release(Project::Plugins, generation, warnings)?;
            }
        }

        self.choose_sources(generation, warnings)?;

        let needs_flannel = networks
            .iter()
            .flat_map(|network| network.required_plugins())
            .any(|need| need.name == FLANNEL);
        if needs_flannel
            && generation.plugin_named(FLANNEL).is_none()
            && generation.rules.selects(FLANNEL)
        {
            self.add_release(Project::Flannel, generation, warnings)?;
        }
        check_only(generation)
    }

    /// Adds the files of `--plugin`. A remembered one stays as it is installed.
    fn add_local_plugins(&self, generation: &mut Generation) -> Result<()> {
        for (name, path) in self.settings.selection.local.iter().flatten() {
            let file = match self.remembered_plugin(name, path) {
                Some(file) => file.clone(),
                None => DeclaredFile::of_plugin(
                    self.local_digest(path)?,
                    Origin::Local,
                    Some(path.clone()),
                ),
            };
            generation.add(name, file);
        }
        Ok(())
    }

    /// Returns the installed plugin `name`, if only the record says that it comes from `path`.
    pub(super) fn remembered_plugin(&self, name: &str, path: &Path) -> Option<&DeclaredFile> {
        let is_remembered = self
            .settings
            .provenance
            .is_remembered("plugin", &format!("{name}={}", path.display()));
        if !is_remembered {
            return None;
        }
        self.installed()?.plugin_named(name)
    }

    fn add_release(
        &self,
        project: Project,
        generation: &mut Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<()> {
        let source = self.find_release(project, generation, warnings)?;
        for (name, digest) in &source.members {
            if generation.rules.selects(name) && generation.plugin_named(name).is_none() {
                generation.add(name, DeclaredFile::of_plugin(*digest, project.into(), None));
            }
        }
        generation.sources.insert(project.into(), source);
        Ok(())
    }

    /// Adds the plugins of each `[source.NAME]`, in place of those that `generation` has.
    fn choose_sources(
        &self,
        generation: &mut Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<()> {
        generation
            .sources
            .retain(|origin, _| !origin.is_declared_source_table());
        generation.files.retain(|_, file| {
            file.plugin()
                .is_none_or(|plugin| !plugin.origin.is_declared_source_table())
        });

        if let Some(choices) = &self.settings.sources {
            for (name, choice) in choices {
                let wanted = WantedArchive::from_source_setting(
                    self.settings,
                    name,
                    choice,
                    self.settings.arch,
                )?;
                let source = RecordedArchive {
                    only: choice.only.clone(),
                    ..self.find_archive(&wanted, generation, warnings)?
                };
                add_further(generation, name, source)?;
            }
        } else if let Some(installed) = self.installed() {
            for (origin, source) in &installed.sources {
                if let Origin::Declared(SourceName::Further(name)) = origin {
                    add_further(generation, name, source.clone())?;
                }
            }
        }
        Ok(())
    }

    /// Copies the file in, unless the record already has these bytes.
    pub(super) fn local_digest(&self, path: &Path) -> Result<Digest> {
        let digest = file::digest(path).doing("read", path);
        let digest = digest.map_err(|error| {
            error.blame_input(ErrorKind::InvalidPlugin, "check the path given to --plugin")
        })?;
        if self
            .record
            .is_some_and(|record| record.plugin_digests().contains(&digest))
        {
            Ok(digest)
        } else {
            self.workspace.import(path)
        }
    }

    /// Gets again the plugins of `generation` of which the node has no good copy.
    pub fn refill(&self, generation: &Generation, lacking: &BTreeSet<Digest>) -> Result<()> {
        for (_, file) in generation.plugins() {
            let Some(plugin) = file.plugin() else {
                continue;
            };
            if !lacking.contains(&file.sha256) || self.workspace.blob(file.sha256).is_some() {
                continue;
            }
            if let Some(local_file) = &plugin.local_file {
                self.workspace
                    .import(local_file)
                    .map_err(|error| self.settings.provenance.explain(error, &["plugin"]))?;
            } else if let Some(source) = generation.sources.get(&plugin.origin)
                && let Some(name) = plugin.origin.name()
            {
                self.unpack_again(name, source, generation, lacking)?;
            }
        }
        Ok(())
    }
}

/// Adds the plugins of a `[source.NAME]`. A plugin that another declared source supplies too is an
/// error, but a `--plugin` of that name wins.
fn add_further(generation: &mut Generation, name: &str, source: RecordedArchive) -> Result<()> {
    let source_name = SourceName::Further(name.into());
    let origin = Origin::Declared(source_name.clone());
    let is_plain = |pattern: &&String| !pattern.contains(['*', '?', '[', '{']);
    if let Some(absent) = source
        .only
        .patterns()
        .iter()
        .filter(is_plain)
        .find(|plugin| !source.members.contains_key(*plugin))
    {
        return Err(Error::new(
            ErrorKind::MissingPlugin,
            format!("`only` in [source.{name}] names {absent}, which it does not hold"),
        )
        .detail(format!("it holds {}", text::list(source.members.keys())))
        .remedy("correct the name"));
    }

    for (plugin, digest) in &source.members {
        if !selects(&source_name, &source.only, generation, plugin) {
            continue;
        }
        match generation
            .plugin_named(plugin)
            .and_then(DeclaredFile::plugin)
            .cloned()
        {
            Some(other) if other.local_file.is_some() => continue,
            // flannel's own release only stands in where nothing else supplies the plugin.
            Some(other) if other.origin == Origin::FLANNEL => {
                generation.sources.remove(&Origin::FLANNEL);
            }
            Some(other) if matches!(other.origin, Origin::Declared(_)) => {
                let message = format!(
                    "two sources supply the plugin {plugin}: {} and {name}",
                    other.origin
                );
                return Err(Error::new(ErrorKind::Settings, message)
                    .remedy("leave it out of one of them with `only`"));
            }
            _ => {}
        }
        generation.add(
            plugin,
            DeclaredFile::of_plugin(*digest, origin.clone(), None),
        );
    }
    generation.sources.insert(origin, source);
    Ok(())
}

/// A plain name in `--only` that no source has is a slip, and would pass unnoticed.
fn check_only(generation: &Generation) -> Result<()> {
    let offered: Vec<&String> = generation
        .sources
        .values()
        .flat_map(|source| source.members.keys())
        .collect();
    let is_local = |name: &str| generation.plugin_named(name).is_some();
    check_only_names(&generation.rules.only, &offered, is_local)
}
