//! A plan in the making: what the planner is given, and what each of its parts adds to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ownership::{self, Act, FoundAtPath, Holder, Then, Want};
use crate::cni::NetworkConfig;
use crate::install::drift::Drift;
use crate::node::{Analysis, NodeChange, Snapshot, WaitReason};
use crate::settings::TrialMode;
use crate::state::{
    Action, Claims, DeclaredFile, Entry, Generation, Operation, Record, Role, Step, StepCause,
    Taking, Verdict,
};
use crate::sys::{Digest, Error, Result, Warning, WarningKind};
use crate::trial::Trials;

/// All that a plan depends on, besides its goal.
#[derive(Clone, Copy)]
pub struct PlanInput<'a> {
    pub snapshot: &'a Snapshot,
    /// The verdicts so far. A plan that needs another asks for it here, and is made again.
    pub trials: &'a Trials,
    /// Paths that a repair leaves for now: still being written, contested, or failing.
    pub held: &'a BTreeSet<PathBuf>,
    pub force: bool,
    pub trial: TrialMode,
    pub refuses_regressions: bool,
}

pub struct PlanBuilder<'a> {
    pub input: PlanInput<'a>,
    pub operation: Operation,
    pub target: Generation,
    /// The node as it is, against the target.
    pub before: Analysis,
    pub drift: Drift,
    /// What is planned so far. Its record is filled in last.
    pub change: NodeChange,
    /// The row of the ownership table that each path has met.
    pub rules: Vec<(PathBuf, &'static str)>,
    /// Our configs as they will stand, chained entries included.
    pub published: BTreeMap<PathBuf, Arc<NetworkConfig>>,
    pub warnings: Vec<Warning>,
    /// Of the trials that this plan calls for.
    pub verdict: Option<Verdict>,
    /// Why the target's configs are not published yet.
    pub wait: Option<WaitReason>,
}

/// One path, from what is there to what is wanted. The ownership table says what comes of it.
pub struct PathChange<'a> {
    pub want: Want,
    pub role: Role,
    pub path: &'a Path,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    /// The bytes of `after`, if that is a config of ours.
    pub text: Option<Arc<str>>,
    pub cause: StepCause,
}

impl<'a> PlanInput<'a> {
    pub fn record(&self) -> Option<&'a Record> {
        self.snapshot.stored.record.as_ref()
    }

    pub fn current(&self) -> Option<&'a Generation> {
        self.snapshot.stored.current()
    }

    /// The current generation, if its configs are on the node.
    pub fn published(&self) -> Option<&'a Generation> {
        self.current().filter(|current| current.publishes())
    }

    /// Whether the current generation's `remove` names this path.
    pub fn keeps_empty(&self, path: &Path) -> bool {
        self.current().is_some_and(|current| current.removes(path))
    }

    pub fn may_hold_values(&self, target: &Generation) -> bool {
        target.may_hold_values() || self.current().is_some_and(Generation::may_hold_values)
    }

    pub fn claims(&self) -> &'a Claims {
        &self.snapshot.stored.claims
    }
}

impl<'a> PlanBuilder<'a> {
    pub fn new(given: PlanInput<'a>, operation: Operation, target: Generation) -> Self {
        let before = Analysis::against(given.snapshot, &target);
        Self {
            drift: Drift::of(&before),
            before,
            input: given,
            operation,
            target,
            change: NodeChange::default(),
            rules: Vec::new(),
            published: BTreeMap::new(),
            warnings: Vec::new(),
            verdict: None,
            wait: None,
        }
    }

    /// The node once all that is planned so far is done.
    pub fn afterwards(&self) -> Analysis {
        let record = Some(Record::advance(self.input.record(), self.target.clone()));
        let snapshot = self.input.snapshot.after(&NodeChange {
            record,
            ..self.change.clone()
        });
        Analysis::against(&snapshot, &self.target)
    }

    pub fn warn(&mut self, kind: WarningKind, message: impl Into<String>) {
        self.warnings.push(Warning::new(kind, message));
    }

    /// Fails with `objection` or, under `--force`, turns it into a warning.
    pub fn object(&mut self, objection: Error) -> Result<()> {
        if !self.input.force {
            return Err(objection);
        }
        self.warn(
            WarningKind::Forced,
            format!("going on because of --force: {}", objection.message),
        );
        Ok(())
    }

    /// Plans what the ownership table says for a path. `found` is how `wish.before` counts there.
    pub fn settle(&mut self, wish: PathChange<'_>, found: FoundAtPath) {
        let PathChange {
            want,
            role,
            path,
            before,
            after,
            text,
            cause,
        } = wish;
        let claim = self.input.claims().of(path);
        let rule = ownership::rule(
            want,
            Holder::of(
                claim,
                self.input.record().is_some(),
                self.input.keeps_empty(path),
            ),
            found,
        );
        self.rules.push((path.into(), rule.name));

        match (rule.then, claim.ours()) {
            (Then::Leftover, Some(ours)) => {
                self.target.leftovers.insert(path.into(), ours.clone());
            }
            (Then::Settled(backup), _) => {
                self.change.released.insert(path.into(), backup);
            }
            _ => {}
        }

        let action = match (rule.act, &before, &after) {
            (Act::Write, None, _) => Action::Create,
            (Act::Write, Some(_), _) => Action::Replace,
            (Act::Retire, _, _) => Action::Retire,
            (Act::Withdraw, _, Some(_)) => Action::Restore,
            (Act::Withdraw, Some(_), None) => Action::Remove,
            (Act::Withdraw, None, None) | (Act::Keep, _, _) => {
                return self.change.adopted.extend(rule.saved.map(|backup| Taking {
                    path: path.into(),
                    found: before,
                    backup,
                    reason: "was already as declared, and was taken over".into(),
                }));
            }
        };
        let mut step = Step {
            text_after: text,
            backup: rule.saved,
            cause,
            ..Step::new(action, role, path.into(), before, after)
        };

        // An undo must be able to bring back a config of ours, from its text or from a copy.
        if let (Role::Config, Some(digest)) = (role, step.before.as_ref().and_then(Entry::digest)) {
            step.text_before = self.our_text(path, digest);
            if step.text_before.is_none() {
                step.backup.get_or_insert(ownership::UNFORESEEN);
            }
        }
        self.change.steps.push(step);
    }

    /// The text with this digest, if we wrote it: from the record, or from a leftover at `path`.
    fn our_text(&self, path: &Path, digest: Digest) -> Option<Arc<str>> {
        let generations = self
            .input
            .record()
            .into_iter()
            .flat_map(Record::generations);
        let recorded = generations
            .flat_map(|it| it.files.values())
            .find(|file| file.sha256 == digest);
        if let Some(config) = recorded.and_then(DeclaredFile::config) {
            return Some(config.text.clone());
        }
        if self.input.claims().of(path).ours()?.sha256 != digest {
            return None;
        }
        let bytes = self.input.snapshot.content(path).ok()??;
        let text = str::from_utf8(&bytes).ok()?;
        (Digest::of(&bytes) == digest).then(|| text.into())
    }

    /// Whether a step takes out a plugin because `remove` names it.
    pub fn is_removal(&self, step: &Step) -> bool {
        step.removes_a_plugin() && self.target.removes(&step.path)
    }

    /// A further network goes when it is no longer declared, while a conflist stays for others to
    /// manage.
    pub fn is_dropped_network(&self, path: &Path) -> bool {
        let current = self.input.current();
        let recorded = current.and_then(|current| current.files.get(path)?.config());
        recorded.is_some_and(|config| !config.is_conflist) && !self.target.files.contains_key(path)
    }

    pub fn steps(&self) -> &[Step] {
        &self.change.steps
    }

    pub fn step_at(&self, path: &Path) -> Option<&Step> {
        self.steps().iter().find(|step| step.path == path)
    }

    /// Whether this plan is the first to publish in its conf dir since we last left it.
    pub fn is_first_publication(&self) -> bool {
        let has_published_here = self
            .input
            .published()
            .is_some_and(|it| it.conf_dir == self.target.conf_dir);
        self.target.publishes() && !has_published_here
    }

    /// Whether it adds a conflist to further networks. Those retire nothing, so only now do we meet
    /// the node's own config.
    pub fn is_first_conflist(&self) -> bool {
        let published = self.input.published();
        self.target.conflist().is_some() && published.is_some_and(|it| it.conflist().is_none())
    }
}
