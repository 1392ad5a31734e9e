//! Judges settings with no node: as an install would go on an empty one, which is a temporary folder.
//! Each part is judged apart from the others, so that one mistake hides no other.

mod configs;
mod plugins;
mod report;
mod settings;

pub use report::Report;
pub use settings::{Effective, effective};

use crate::desired::Hooks;
use crate::error::Result;
use crate::model::arch::Arch;
use crate::settings::{Layers, Settings};
use crate::state::workspace::Workspace;

pub fn run(layers: &Layers, is_offline: bool, hooks: &Hooks) -> Result<Report> {
    let mut report = Report::default();
    let scratch = Workspace::new(std::env::temp_dir(), 0o700);
    let settings = settings::usable(layers, &scratch.dir()?, &mut report)?;
    let has_access = settings::can_read_access_files(&settings, &mut report);
    let configs = configs::read(&settings, hooks, &mut report);

    let may_download = plugins::may_download(&settings, &configs.each);
    let obstacle = if is_offline && may_download {
        Some("--offline is on")
    } else if !has_access || settings::has_doubtful_sources(layers, &settings, may_download) {
        Some("a setting that they may depend on is bad")
    } else {
        None
    };
    if let Some(reason) = obstacle {
        plugins::judge_by_name(&configs.together, &configs.each, hooks, &mut report);
        report
            .not_checked
            .push(format!("the archives and their digests, the plugins' CNI versions and the trial: {reason}"));
        return Ok(report);
    }

    let architectures = layers.declared.arch.clone().filter(|list| !list.is_empty()).unwrap_or(vec![Arch::HOST]);
    for arch in architectures {
        plugins::judge(&Settings { arch, ..configs.together.clone() }, &configs.each, hooks, &mut report);
    }
    Ok(report)
}
