//! From settings to a generation, with what it lacks downloaded: step 1 of the commit protocol.
//!
//! - It takes no lock, and writes only to the run's workspace.
//! - The record supplies what the settings leave out, and spares downloads.
//! - The configs come first, so that a mistake in one costs no download.
//!
//! Start with `Resolver::resolve`. `config.rs` chooses the configs, and `plugins.rs` the plugins.
//! `sources.rs` says which archive each source of plugins stands for, and `archives.rs` finds it.

mod archives;
mod config;
mod dropped_rules;
mod plugins;
mod templates;
mod validate;
mod values;
mod waiting;

pub use archives::UnpackedArchives;
pub use templates::{ConfigInput, TemplateFiller};

use super::plan::{Declaration, Goal};
use crate::download::DownloadHooks;
use crate::node::{self, Analysis, Node, consult};
use crate::settings::Settings;
use crate::state::{Generation, Record, Step, Workspace};
use crate::sys::{Result, Warning, WarningKind};

/// Works out what the settings mean for one node.
pub struct Resolver<'a> {
    pub settings: &'a Settings,
    /// The record, which supplies defaults and spares downloads.
    pub record: Option<&'a Record>,
    pub node: &'a Node,
    /// In a dry run: the steps of an interrupted change, which count as done.
    pub unfinished: &'a [Step],
    pub workspace: &'a Workspace,
    pub unpacked: &'a UnpackedArchives,
    pub hooks: &'a DownloadHooks,
}

pub struct ResolvedGoal {
    pub goal: Goal,
    pub warnings: Vec<Warning>,
}

impl Resolver<'_> {
    pub fn resolve(&self) -> Result<ResolvedGoal> {
        let Settings {
            layout,
            prune,
            config,
            ..
        } = self.settings;
        let recorded_dirs = self.installed().map(Generation::directories);
        layout.check_apart(recorded_dirs)?;
        let (bin_dir, conf_dir) = layout.directories(recorded_dirs);
        let declares_nothing =
            !self.settings.declares_plugins() && !self.settings.declares_config();

        let mut generation = match self.installed() {
            Some(installed) if declares_nothing => installed.moved_to(bin_dir, conf_dir),
            _ => {
                let mut fresh = Generation {
                    bin_dir,
                    conf_dir,
                    uid: nix::unistd::geteuid().as_raw(),
                    ..Generation::default()
                };
                self.choose_config_rules(&mut fresh);
                fresh
            }
        };

        let mut warnings = Vec::new();
        let networks = self.choose_configs(&mut generation, &mut warnings);
        let networks = networks.map_err(|error| error.private_if(self.may_use_values()))?;
        self.choose_plugins(&mut generation, &networks, &mut warnings)?;
        if let Some(old) = self.installed() {
            warnings.extend(dropped_rules::warning(self.settings, old, &generation));
            warnings.extend(dropped_rules::removals(old, &generation));
        }
        warnings.extend(dropped_rules::without_effect(self.settings, &generation));
        warnings.extend(self.runtime_mismatch(&generation));

        if declares_nothing && !prune && self.installed() == Some(&generation) {
            return Ok(ResolvedGoal {
                goal: Goal::Keep(Some(generation)),
                warnings,
            });
        }
        let has_recorded_plugins = self.installed().is_some_and(|old| {
            old.plugins().eq(generation.plugins()) && old.sources == generation.sources
        });
        let declaration = Declaration {
            prune: *prune,
            sets_mode: config.mode.is_some(),
            inherits_plugins: has_recorded_plugins && !self.settings.declares_plugins(),
            inherits_conflist: config.source.is_none()
                && config.name.is_none()
                && config.mode.is_none()
                && !self.waiting_templates().any(|it| it.is_conflist),
            generation,
        };
        Ok(ResolvedGoal {
            goal: Goal::Declare(declaration),
            warnings,
        })
    }

    fn may_use_values(&self) -> bool {
        self.settings.variables.is_some()
            || self.settings.vars_file.is_some()
            || self.installed().is_some_and(Generation::may_hold_values)
    }

    fn runtime_mismatch(&self, generation: &Generation) -> Option<Warning> {
        let mismatch = consult(self.node, |snapshot| {
            let node = Analysis::against(snapshot, generation);
            let (found, ours) = (node.runtime().ok()?, node.our_files());
            node::directory_mismatch(snapshot, found, ours.bin_dir, ours.conf_dir_for(found))
        })?;
        Some(Warning::new(
            WarningKind::RuntimeDirectories,
            format!("{mismatch}; set --bin-dir and --conf-dir to match"),
        ))
    }

    fn installed(&self) -> Option<&Generation> {
        self.record?.installed()
    }

    /// The generation whose rules stand in for those that the run leaves out.
    fn reused(&self) -> Option<&Generation> {
        if self.settings.reuses {
            self.installed()
        } else {
            None
        }
    }
}
