//! TOUR

mod apply;
mod drift;
mod installer;
mod plan;
mod preview;
mod resolve;
mod status;

pub use apply::{
    Prerequisites, Run, RunOptions, RunOutcome, discard, forget_refused_settings, note_refusal,
    note_refused_settings,
};
#[cfg(test)]
pub use drift::Drift;
pub use drift::FileState;
pub use installer::{DownloadContext, Installer};
#[cfg(test)]
pub use plan::{Declaration, Plan, PlanInput, make_plan};
pub use plan::{Goal, defective_plugin_error, removed_plugin_error};
pub use preview::{
    ConfigDiff, ReleaseChange, config_diffs, describe_change, release_changes, still_needed,
};
pub use resolve::{ConfigInput, ResolvedGoal, TemplateFiller};
pub use status::{Status, StatusRow, refusal_line, refused_settings};
