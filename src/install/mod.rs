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
pub use plan::{
    Goal, ReleaseChange, defective_plugin_error, describe_change, release_changes,
    removed_plugin_error,
};
pub use preview::{ConfigDiff, config_diffs, still_needed};
pub use resolve::{ConfigInput, ResolvedGoal, TemplateFiller};
pub use status::{Status, StatusRow, refusal_line, refused_settings};
