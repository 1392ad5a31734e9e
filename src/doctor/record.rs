//! Checks that the node matches our record of what was installed.

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{ShellCommand, disable_file, install, sh};
use crate::cni::{BridgeClash, NetworkConfig, interfaces};
use crate::install::{FileState, Status, StatusRow, refused_settings};
use crate::node::{self, WaitReason};
use crate::sys::text;

/// Reports an unfinished run, files that another writer keeps changing, and drift. It also puts
/// into the report why the latest settings were refused, if they were.
pub fn check_against_record(diagnosis: &mut Diagnosis<'_>) {
    diagnosis.report.refused = refused_settings(diagnosis.snapshot);
    let Some(status) = diagnosis.ok_or_not_checked("our record", Status::of(diagnosis.analysis))
    else {
        return;
    };
    if status.record.is_some() {
        diagnosis.mark_checked("our record");
    }
    if let Some(problem) = &status.problem {
        diagnosis.add_finding(
            FindingCode::UnfinishedRun,
            problem.clone(),
            install().comment("with the node's usual settings"),
        );
    }

    let (contested, mut drifted): (Vec<_>, Vec<_>) = status
        .rows
        .iter()
        .filter(|row| row.state.is_drift())
        .partition(|row| row.state == FileState::Contested);
    for row in contested {
        let evidence = format!(
            "{} {}",
            row.path.display(),
            row.detail.as_deref().unwrap_or_default()
        );
        let remedy = sh!("cni-installer status")
            .comment("then stop the other writer, or give way with the setting named above");
        diagnosis.add_finding(FindingCode::Contested, evidence, remedy);
    }
    // `install` does not publish our configs during a bridge clash. So their absence is reported as
    // that clash, and not as drift.
    if let Ok(Some(WaitReason::Clash(clash))) = diagnosis.analysis.config_wait_reason() {
        let is_config = |row: &StatusRow| {
            let mut configs = diagnosis.installed.iter().flat_map(|ours| ours.configs());
            configs.any(|(path, _)| *path == row.path)
        };
        drifted.retain(|row| !is_config(row));
        if !diagnosis.has_finding(FindingCode::NoConfig) {
            report_config_held_back(diagnosis, &clash);
        }
    }
    if !drifted.is_empty() {
        let files = text::first_few(
            drifted
                .iter()
                .map(|row| format!("{} ({})", row.path.display(), row.state)),
        );
        let evidence = format!("these files differ from what was installed: {files}");
        diagnosis.add_finding(FindingCode::Drift, evidence, diagnosis.repair_remedy());
    }
}

/// Reports that our config stays unpublished because of `clash`, while pods join another network.
///
/// That network may be a runtime's sample that uses our bridge's name, as CRI-O's does. Its next
/// pod would bring the clash back, so the remedy disables the sample first.
fn report_config_held_back(diagnosis: &mut Diagnosis<'_>, clash: &BridgeClash) {
    let link = clash.obstacle();
    let uses_link = |config: &NetworkConfig| {
        let interfaces = interfaces(config, None);
        interfaces
            .iter()
            .any(|interface| interface.bridge() == Some(link))
    };
    let is_sample = |config: &NetworkConfig| {
        config.flannel().is_none()
            && !node::may_serve_other_containers(diagnosis.snapshot, config.name())
    };
    let mut holders = diagnosis.analysis.load_order().unwrap_or_default();
    holders.retain(|file| file.valid().is_some_and(|config| uses_link(config)));
    let are_samples = holders
        .iter()
        .all(|file| file.valid().is_some_and(|config| is_sample(config)));

    let mut evidence = format!("the config is not written while {clash}");
    let can_clear_link = !holders.is_empty() && are_samples && !clash.is_obstacle_vital();
    let remedy = if can_clear_link {
        let names = text::list(holders.iter().map(|file| file.name()));
        evidence += &format!("; that comes from {names}");
        let set_aside = holders.iter().map(|file| disable_file(&file.path));
        let steps = set_aside.chain([sh!("ip address flush dev {link}", link), install()]);
        ShellCommand::join(steps, " && ").comment("then recreate the pods")
    } else {
        sh!("ip -d address show {link}", link).comment(clash.remedy())
    };
    diagnosis.add_finding(FindingCode::BridgeClash, evidence, remedy);
}
