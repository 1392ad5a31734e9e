//! Whether the node matches our record.

use super::exam::Exam;
use super::finding::Code;
use super::shell::{install, sh};
use crate::analysis::survey::FileState;
use crate::status::Status;
use crate::text;

pub fn check(exam: &mut Exam<'_>) {
    let Some(status) = exam.readable("our record", Status::of(exam.analysis)) else {
        return;
    };
    if status.record.is_some() {
        exam.examined("our record");
    }
    if let Some(problem) = &status.problem {
        exam.find(
            Code::UnfinishedRun,
            problem.clone(),
            install().comment("with the node's usual settings"),
        );
    }

    let (contested, drifted): (Vec<_>, Vec<_>) = status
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
        let remedy = sh!("cni-installer status").comment(
            "then stop the other writer, or yield with --skip, --if-missing or --keep-config",
        );
        exam.find(Code::Contested, evidence, remedy);
    }
    if !drifted.is_empty() {
        let files = text::first_few(
            drifted
                .iter()
                .map(|row| format!("{} ({})", row.path.display(), row.state)),
        );
        let evidence = format!("these files differ from our record: {files}");
        exam.find(
            Code::Drift,
            evidence,
            install().comment("repairs to the record, offline"),
        );
    }
}
