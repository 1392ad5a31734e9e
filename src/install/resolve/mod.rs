//! Turns the settings into a goal, and downloads the plugins that are new to the node. This is step
//! 1 of the commit protocol in `apply/mod.rs`.
//!
//! # Rules
//!
//! - Resolving does not take the node's lock, and writes only to the run's workspace.
//! - The record supplies what the settings leave out, and an archive that it knows is not
//!   downloaded.
//! - The configs are read before the plugins are fetched, so that a mistake in a config costs no
//!   download.
//!
//! # Files
//!
//! Start with `Resolver::resolve` below. Most files add methods to `Resolver`.
//!
//! - `config.rs` chooses the conflist and the further networks.
//! - `templates.rs` reads a config and fills in its variables, whose values `values.rs` chooses.
//! - `waiting.rs` holds back the configs whose vars file has not come yet.
//! - `plugins.rs` chooses the plugins, and refills lost ones.
//! - `archives.rs` finds or downloads the archive of each source of plugins.
//! - `dropped_rules.rs` warns when a run drops a recorded setting by leaving it out.
//! - `validate.rs` resolves each part by itself, for the `check` command.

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
use crate::node::{self, Analysis, Node, inspect_without_state};
use crate::settings::Settings;
use crate::state::{Generation, Record, Step, Workspace};
use crate::sys::{Result, Warning, WarningKind};

/// Works out what the settings mean for one node.
pub struct Resolver<'a> {
    pub settings: &'a Settings,
    /// The node's record, if it has one. It supplies defaults and spares downloads.
    pub record: Option<&'a Record>,
    pub node: &'a Node,
    /// In a dry run, the steps that would deal with an interrupted change. They count as done.
    pub unfinished: &'a [Step],
    pub workspace: &'a Workspace,
    pub unpacked: &'a UnpackedArchives,
    pub hooks: &'a DownloadHooks,
}

/// The goal that the settings come to, with the warnings that resolving them gave.
pub struct ResolvedGoal {
    pub goal: Goal,
    pub warnings: Vec<Warning>,
}

impl Resolver<'_> {
    /// Builds the generation that the settings declare, with its new plugins in the workspace.
    ///
    /// The goal is `Goal::Declare`, unless the settings declare no plugins and no config, do not
    /// prune, and come to the installed generation. Then it is `Goal::Keep`.
    pub fn resolve(&self) -> Result<ResolvedGoal> {
        let Settings {
            layout,
            prune,
            config,
            ..
        } = self.settings;
        let recorded_dirs = self.installed().map(Generation::directories);
        layout.check_no_overlap(recorded_dirs)?;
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

        let keeps_the_record = declares_nothing && !prune && self.installed() == Some(&generation);
        if keeps_the_record {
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
                && !self
                    .waiting_templates()
                    .any(|template| template.is_conflist),
            generation,
        };
        Ok(ResolvedGoal {
            goal: Goal::Declare(declaration),
            warnings,
        })
    }

    /// Returns true if a config may hold values of variables. Errors about the configs are then
    /// marked private, since a value may be a secret.
    fn may_use_values(&self) -> bool {
        self.settings.variables.is_some()
            || self.settings.vars_file.is_some()
            || self.installed().is_some_and(Generation::may_hold_values)
    }

    /// Returns a warning if the runtime uses other directories than `generation` does.
    fn runtime_mismatch(&self, generation: &Generation) -> Option<Warning> {
        let mismatch = inspect_without_state(self.node, |snapshot| {
            let analysis = Analysis::against(snapshot, generation);
            let (runtime, ours) = (analysis.runtime().ok()?, analysis.our_files());
            node::directory_mismatch(snapshot, runtime, ours.bin_dir, ours.conf_dir_for(runtime))
        })?;
        Some(Warning::new(
            WarningKind::RuntimeDirectories,
            format!("{mismatch}; set --bin-dir and --conf-dir to match"),
        ))
    }

    /// Returns the generation that is installed according to the record, if any.
    fn installed(&self) -> Option<&Generation> {
        self.record?.installed()
    }

    /// Returns the installed generation under `--reuse-settings`, and otherwise `None`. Its rules
    /// stand in for those that the run leaves out.
    fn reused(&self) -> Option<&Generation> {
        if self.settings.reuse_settings {
            self.installed()
        } else {
            None
        }
    }
}
