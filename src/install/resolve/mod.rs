//! Turns the settings into a goal, and downloads the plugins that are new to the node. This is step
//! 1 of the commit protocol in `apply/mod.rs`.
//!
//! # Rules
//!
//! - Resolving does not take the node's lock, and writes only to the run's workspace.
//! - `merge.rs` adds the remembered settings to those of the run, and the rest sees one value.
//! - A file is read only when a run names it. For a remembered file the record's copy counts, so
//!   that a bare `install` cannot undo a rollback. An archive that the record knows is not
//!   downloaded.
//! - The configs are read before the plugins are fetched, so that a mistake in a config costs no
//!   download.
//!
//! # Files
//!
//! Start with `merge.rs`, and then `Resolver::resolve` below. Most files add methods to `Resolver`.
//!
//! - `defaults.rs` fits a first install to the networks and plugins that the node already has.
//! - `config.rs` chooses the conflist and the further networks.
//! - `templates.rs` reads a config and fills in its variables.
//! - `waiting.rs` holds back the configs whose vars file has not come yet.
//! - `plugins.rs` chooses the plugins, and refills lost ones.
//! - `archives.rs` finds or downloads the archive of each source of plugins.
//! - `notices.rs` warns where the settings do less than the operator may expect.
//! - `validate.rs` resolves each part by itself, for the `check` command.

mod archives;
mod config;
mod defaults;
mod merge;
mod notices;
mod plugins;
mod templates;
mod validate;
mod waiting;

pub use archives::UnpackedArchives;
pub use defaults::choose_conflist;
pub use merge::{MergedSettings, merge};
pub use templates::{ConfigInput, TemplateFiller};

use super::plan::{Declaration, Goal};
use crate::download::DownloadHooks;
use crate::node::{self, Analysis, Node, RuntimeSummary, inspect_without_state};
use crate::settings::Settings;
use crate::state::{DeclaredSettings, Generation, Record, Rules, Step, Workspace};
use crate::sys::{Result, Warning, WarningKind};

/// The settings that decide which upstream and local plugins are installed.
const PLUGIN_SETTINGS: &[&str] = &[
    "plugins-version",
    "plugins-sha256",
    "plugins-archive",
    "flannel-version",
    "flannel-sha256",
    "plugin",
    "only",
    "skip",
    "if-missing",
    "remove",
];
/// The settings that decide which configs are published.
const CONFIG_SETTINGS: &[&str] = &["conflist", "no-conflist", "network"];
/// The settings that templates are filled in from.
const VALUE_SETTINGS: &[&str] = &["var", "vars-file"];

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
    /// The runtime that the goal was compared with, and how we know of it.
    pub runtime: Option<RuntimeSummary>,
}

impl Resolver<'_> {
    /// Builds the generation that the settings declare, with its new plugins in the workspace.
    /// `declaration` is what the generation will remember.
    ///
    /// The goal is `Goal::Declare`, unless the run names nothing to install, does not prune, and
    /// comes to the installed generation. Then it is `Goal::Keep`.
    pub fn resolve(&self, declaration: DeclaredSettings) -> Result<ResolvedGoal> {
        let Settings {
            layout,
            prune,
            config,
            provenance,
            ..
        } = self.settings;
        layout.check_no_overlap(self.installed().map(Generation::directories))?;
        let mut generation = Generation {
            declaration: Some(declaration),
            ..self.empty_generation()
        };

        let mut warnings = Vec::new();
        let networks = self.choose_configs(&mut generation, &mut warnings);
        let networks = networks.map_err(|error| error.private_if(self.may_use_values()))?;
        self.check_commas(&generation)?;
        // This comes before the download, which makes the bin dir.
        let (runtime, about_directories) = self.compare_with_runtime(&generation);
        warnings.extend(about_directories);
        self.choose_plugins(&mut generation, &networks, &mut warnings)?;
        if self.installed().is_none() {
            warnings.extend(self.spare_others_plugins(&mut generation));
        }
        warnings.extend(self.notices(&generation));

        if let Some(installed) = self.installed() {
            let names_no_file = ![
                PLUGIN_SETTINGS,
                CONFIG_SETTINGS,
                &["conflist-name", "conflist-mode"],
            ]
            .iter()
            .any(|names| provenance.touches(names));
            if names_no_file {
                generation.uid = installed.uid;
            }
            if names_no_file && !prune && self.changes_nothing(&generation, installed) {
                return Ok(ResolvedGoal {
                    goal: Goal::Keep(Some(installed.clone())),
                    warnings,
                    runtime,
                });
            }
            if generation.has_same_files(installed) {
                generation.trial.clone_from(&installed.trial);
            }
            if waiting::completes(&generation, installed) {
                generation.number = installed.number;
            }
        }
        let current = self.record.map(|record| record.current.clone());
        let goal = Goal::Declare(Declaration {
            generation,
            prune: *prune,
            sets_mode: config.mode.is_some() && provenance.touches(&["conflist-mode"]),
            merged_with: Some(Box::new(current.unwrap_or_default())),
        });
        Ok(ResolvedGoal {
            goal,
            warnings,
            runtime,
        })
    }

    /// Returns a generation with the declared directories and rules, but no files.
    pub fn empty_generation(&self) -> Generation {
        let Settings {
            layout,
            selection,
            config,
            ..
        } = self.settings;
        let (bin_dir, conf_dir) = layout.directories(self.installed().map(Generation::directories));
        let rules = Rules {
            only: selection.only.clone().unwrap_or_default(),
            skip: selection.skip.clone().unwrap_or_default(),
            if_missing: selection.if_missing.clone().unwrap_or_default(),
            remove: selection.remove.clone().unwrap_or_default(),
            exclusive: config.exclusive == Some(true),
            keep_config: config.keep_config.clone().unwrap_or_default(),
            keep_chained: config.keep_chained.clone().unwrap_or_default(),
            var: self.settings.variables.clone(),
            vars_file: self.settings.vars_file.clone(),
            ..Rules::default()
        };
        Generation {
            bin_dir,
            conf_dir,
            rules,
            uid: nix::unistd::geteuid().as_raw(),
            ..Generation::default()
        }
    }

    /// Returns true if `generation` would add nothing to the record. A record of an earlier release
    /// is left without a declaration until a run names a setting.
    fn changes_nothing(&self, generation: &Generation, installed: &Generation) -> bool {
        let has_same_declaration = match installed.declaration {
            Some(_) => generation.declaration == installed.declaration,
            None => self.settings.provenance.touched.is_empty(),
        };
        has_same_declaration
            && generation.has_same_files(installed)
            && generation.directories() == installed.directories()
            && generation.sources == installed.sources
            && generation.pending_templates == installed.pending_templates
    }

    /// Returns true if a config may hold values of variables. Errors about the configs are then
    /// marked private, since a value may be a secret.
    fn may_use_values(&self) -> bool {
        self.settings.variables.is_some()
            || self.settings.vars_file.is_some()
            || self.installed().is_some_and(Generation::may_hold_values)
    }

    /// Returns the node's runtime, and warnings if it uses other directories than `generation`
    /// does, or if a link on the way to ours leads nowhere.
    fn compare_with_runtime(
        &self,
        generation: &Generation,
    ) -> (Option<RuntimeSummary>, Vec<Warning>) {
        inspect_without_state(self.node, |snapshot| {
            let analysis = Analysis::against(snapshot, generation);
            let ours = analysis.our_files();
            let mismatch = analysis.runtime().ok().and_then(|runtime| {
                node::directory_mismatch(
                    snapshot,
                    runtime,
                    ours.bin_dir,
                    ours.conf_dir_for(runtime),
                )
            });
            let mismatch =
                mismatch.map(|text| format!("{text}; set --bin-dir and --conf-dir to match"));
            let conf_dir = generation.has_configs().then_some(ours.conf_dir);
            let links = [ours.bin_dir].into_iter().chain(conf_dir).filter_map(|dir| {
                let (text, _) = node::dangling_link(snapshot, dir)?;
                Some(format!("{text}, so that directory is made; if a disk belongs there, mount it and run again"))
            });
            let warn = |message| Warning::new(WarningKind::RuntimeDirectories, message);
            let warnings = mismatch.into_iter().chain(links).map(warn).collect();
            (analysis.runtime_source().ok(), warnings)
        })
    }

    /// Returns the generation that is installed according to the record, if any.
    fn installed(&self) -> Option<&Generation> {
        self.record?.installed()
    }
}
