//! Reaches the verdict on a config: by a trial if this process can make a sandbox, and otherwise
//! from the latest one that could.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::callable::callable;
use super::run::Run;
use crate::error::Result;
use crate::model::digest::Digest;
use crate::model::program::Build;
use crate::model::verdict::{Verdict, VerdictKind};
use crate::snapshot::trial::{Declared, Trial};
use crate::trial::{self, Outcome};

/// The file of each plugin, by its name.
type Files = BTreeMap<String, PathBuf>;

/// Adds to `to_keep` what the state dir is to remember.
pub fn reach(
    run: Run<'_>,
    question: &Trial,
    to_keep: &mut BTreeMap<Digest, Verdict>,
) -> Result<Verdict> {
    let files = files_of(run, question)?;
    let outcome = try_one(run, question, &files)?;
    let mut verdict = outcome.verdict();
    verdict.losses.clone_from(&question.foreseen_losses);
    if let (Outcome::Passed(now), Some(live)) = (&outcome, &question.baseline)
        && (live.job != question.job || live.programs != question.programs)
        && let Outcome::Passed(before) = try_one(run, live, &files_of(run, live)?)?
    {
        verdict.losses.extend(now.losses_since(&before));
    }
    let Some(declared) = &question.declared else {
        return Ok(verdict);
    };

    let keys = Keys::of(run, question, declared, &files)?;
    if verdict.kind == VerdictKind::NotTried {
        let kept = keys.look_up(run)?;
        if kept.is_none() && !verdict.objects() {
            return Ok(verdict);
        }
        // A process that can try goes by the node as it is now, even where that allows no trial.
        if matches!(outcome, Outcome::CannotTry(_)) || !trial::is_possible()? {
            return Ok(kept.unwrap_or(verdict));
        }
    }
    to_keep.extend([keys.exact, keys.ours_only].map(|key| (key, verdict.clone())));
    Ok(verdict)
}

fn files_of(run: Run<'_>, question: &Trial) -> Result<Files> {
    let mut files = Files::new();
    for (name, program) in &question.programs {
        files.insert(name.clone(), callable(run, program)?.file);
    }
    Ok(files)
}

fn try_one(run: Run<'_>, question: &Trial, files: &Files) -> Result<Outcome> {
    let cancel = run.options.cancel.as_ref();
    match &question.job {
        Ok(job) => trial::run(job, files, &|| {
            cancel.is_some_and(|it| it.has_changed().is_err())
        }),
        Err(reason) => Ok(Outcome::Unfair(reason.clone())),
    }
}

/// The two digests under which the state dir keeps a verdict.
struct Keys {
    /// Of the config, its role and all of its plugins.
    exact: Digest,
    /// The same with only the plugins that nobody else writes. So an objection stands even once
    /// another installer has replaced a plugin of its own.
    ours_only: Digest,
}

impl Keys {
    fn of(run: Run<'_>, question: &Trial, declared: &Declared, files: &Files) -> Result<Self> {
        let role = if declared.is_conflist { "" } else { " network" };
        let mut exact = format!("{}{role}", declared.config);
        let mut ours_only = exact.clone();
        for (name, program) in &question.programs {
            let digest = match program.build {
                Build::Coming(digest) => Some(digest),
                Build::InPlace(_) => run
                    .node
                    .entries
                    .read(&files[name])?
                    .and_then(|it| it.digest()),
            };
            let name_and_digest =
                format!(" {name} {}", digest.map(String::from).unwrap_or_default());
            exact += &name_and_digest;
            if declared.guarded.contains(name) {
                ours_only += &name_and_digest;
            }
        }
        Ok(Self {
            exact: Digest::of(exact.as_bytes()),
            ours_only: Digest::of(ours_only.as_bytes()),
        })
    }

    fn look_up(&self, run: Run<'_>) -> Result<Option<Verdict>> {
        let kept: BTreeMap<Digest, Verdict> = run.node.state.verdicts()?.into_iter().collect();
        let objection = kept.get(&self.ours_only).filter(|it| it.objects());
        Ok(kept.get(&self.exact).or(objection).cloned())
    }
}
