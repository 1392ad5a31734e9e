//! Brings a node's plugins and configs to what is asked for, and tells how far the node is from
//! that. `install`, `rollback`, `uninstall` and the watcher all go through this folder.
//!
//! # Words
//!
//! - A **generation** is one declared state: the file that belongs at each path, with its sources
//!   and rules. The **record** in the state dir holds the current generation and the previous one.
//! - A **goal** is what a run is asked for, such as "install these settings" or "roll back".
//! - The **target** is the generation that a goal comes to on this node.
//! - A **plan** is the ordered list of steps that leads to the target, with the record to commit.
//! - A **step** is one rename, with what its path holds before and after.
//! - A **change** is a plan that alters the record, or withdraws files of ours. It happens whole or
//!   not at all.
//! - A **repair** is a plan that keeps the record and only removes drift. Each of its steps
//!   succeeds or fails by itself.
//! - **Drift** is a difference between the node and a generation: a file of ours that is missing or
//!   modified, a stale config, or a plugin that `--remove` names.
//! - A **leftover** is a file that we wrote and no longer declare, and that is still on the node.
//! - To **refill** is to fetch a plugin again when no good copy is left in the store or on the
//!   node.
//!
//! # The way of one `install`
//!
//! 1. `Installer::recover` finishes or undoes an interrupted change, and returns the record.
//! 2. `resolve/` merges the run's settings with those that the record remembers, and turns them
//!    into a goal. It reads the configs and downloads the plugins that are new, without the lock.
//!    If another run changes the record meanwhile, this step is done again.
//! 3. `apply::attempt` takes the lock, works out the goal's target, and hands a snapshot of the
//!    node to `plan/`.
//! 4. `plan/` compares the snapshot with the target, and returns a plan or refuses. It does no I/O.
//! 5. If the plan needs slow work (a plugin's CNI versions, a trial or a refill), the attempt
//!    releases the lock and returns `Prerequisites`. The `Installer` does that work and goes back
//!    to step 3.
//! 6. `apply/` stages the new files and renames them into place. For a change it writes an intent
//!    first, so that it can recover from a crash, and commits the record last.
//!
//! `rollback` and `uninstall` have no settings to resolve, and start at step 3.
//!
//! # Files
//!
//! - `installer.rs` drives the steps above. Start there.
//! - `drift.rs` compares the node with a generation, for the planner and for `status.rs`.
//! - `status.rs` builds the table that `status` and `doctor` show.
//! - `inventory.rs` lists every plugin on the node, whoever installed it.
//! - `preview.rs` describes a change to an operator.

mod apply;
mod drift;
mod installer;
mod inventory;
mod plan;
mod preview;
mod resolve;
mod status;

pub use apply::{
    Prerequisites, Run, RunOptions, RunOutcome, discard_saved_files, forget_refused_settings,
    list_saved_files, note_refusal, note_refused_settings,
};
#[cfg(test)]
pub use drift::Drift;
pub use drift::{FileState, way_to_end_contest};
pub use installer::{DownloadContext, Installer};
pub use inventory::{InventoryItem, inventory};
#[cfg(test)]
pub use plan::{Declaration, Plan, PlanInput, make_plan};
pub use plan::{Goal, defective_plugin_error, removed_plugin_error};
pub use preview::{
    ConfigDiff, ReleaseChange, config_diffs, describe_change, release_changes, setting_changes,
    still_needed,
};
pub use resolve::{ConfigInput, ResolvedGoal, TemplateFiller, merge};
pub use status::{SettingRow, Status, StatusRow, refusal_line, refused_settings, setting_rows};
