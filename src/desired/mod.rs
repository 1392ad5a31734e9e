//! From settings to a generation, with what it lacks downloaded: step 1 of the commit protocol.

mod archives;
mod config;
pub mod mirror;
mod plugins;

use std::collections::BTreeSet;

pub use crate::source::download::Hooks;

use crate::error::{Kind, Result};
use crate::model::digest::Digest;
use crate::model::warning::{Warning, WarningKind};
use crate::observe::runtime::Runtimes;
use crate::reconcile::{Goal, Inherited};
use crate::settings::Settings;
use crate::state::State;
use crate::state::record::{Generation, LOCAL_ORIGIN, Record, Rules};
use crate::state::workspace::Workspace;
use crate::sys::durable;

/// Works out what the settings mean for one node.
pub struct Resolver<'a> {
    pub settings: &'a Settings,
    /// The record, which supplies defaults and spares downloads.
    pub record: Option<&'a Record>,
    pub workspace: &'a Workspace,
    pub hooks: &'a Hooks,
}

pub struct Desired {
    pub goal: Goal,
    pub warnings: Vec<Warning>,
}

pub fn default_plugins_version() -> crate::model::version::Version {
    crate::source::catalog::Project::Plugins.default_version()
}

impl Resolver<'_> {
    pub fn resolve(&self) -> Result<Desired> {
        let Settings { layout, prune, config, .. } = self.settings;
        let (bin_dir, conf_dir) = layout.directories(self.installed().map(Generation::directories));
        let mut warnings = Vec::new();
        let declares_nothing = !self.settings.declares_plugins() && !self.settings.declares_config();
        let generation = match self.installed() {
            Some(installed) if declares_nothing => Generation { bin_dir, conf_dir, ..installed.clone() },
            _ => {
                let rules = Rules {
                    exclusive: config.exclusive == Some(true),
                    keep_config: config.keep_config.clone().unwrap_or_default(),
                    keep_chained: config.keep_chained.clone().unwrap_or_default(),
                    ..Rules::default()
                };
                let mut generation = Generation {
                    bin_dir,
                    conf_dir,
                    uid: nix::unistd::geteuid().as_raw(),
                    rules,
                    ..Generation::default()
                };
                // The config comes first, so that a mistake in it costs no download.
                let parsed = self.choose_config(&mut generation)?;
                self.choose_plugins(&mut generation, parsed.as_ref(), &mut warnings)?;
                generation
            }
        };
        let conf_dir = generation.config.as_ref().map(|_| generation.conf_dir.as_path());
        if let Some((_, mismatch)) = Runtimes::read(&layout.root).mismatch(&layout.root, &generation.bin_dir, conf_dir)
        {
            warnings.push(Warning::new(
                WarningKind::RuntimeDirectories,
                format!("{mismatch}; set --bin-dir and --conf-dir to match"),
            ));
        }
        let keeps = declares_nothing && !prune && self.installed() == Some(&generation);
        let inherited = Inherited {
            plugins: self
                .installed()
                .is_some_and(|installed| !self.settings.declares_plugins() && installed.plugins == generation.plugins),
            config: config.source.is_none() && config.name.is_none() && config.mode.is_none(),
        };
        let goal =
            if keeps { Goal::Keep(Some(generation)) } else { Goal::Declare { generation, prune: *prune, inherited } };
        Ok(Desired { goal, warnings })
    }

    /// Gets again the plugins of `generation` of which the node has no good copy.
    pub fn replenish(&self, generation: &Generation, lacking: &BTreeSet<Digest>) -> Result<()> {
        for plugin in generation.plugins.values().filter(|plugin| lacking.contains(&plugin.sha256)) {
            if self.workspace.blob(plugin.sha256).is_some() {
                continue;
            }
            match (&plugin.source, generation.archives.get(&plugin.origin)) {
                (Some(source), _) if plugin.origin == LOCAL_ORIGIN => self.workspace.import(source).map(drop)?,
                (_, Some(archive)) => self.fetch_again(&plugin.origin, archive, generation)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn installed(&self) -> Option<&Generation> {
        self.record?.installed()
    }

    /// Spares a download to a user who could not install it. A read-only mount is left for later,
    /// since it may already be right.
    fn check_access(&self, generation: &Generation) -> Result<()> {
        let layout = &self.settings.layout;
        let dirs = [Some(&generation.bin_dir), generation.config.as_ref().map(|_| &generation.conf_dir)];
        let dirs =
            dirs.into_iter().flatten().map(|dir| layout.root.follow(dir)).chain([State::of(layout).dir().into()]);
        let mut refusals = dirs.filter_map(|dir| durable::check_writable(&dir).err());
        refusals.find(|error| error.kind == Kind::PermissionDenied).map_or(Ok(()), Err)
    }
}
