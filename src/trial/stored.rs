//! Keeps verdicts in the state dir, so that a process which cannot make a sandbox, such as the
//! sidecar, refuses what the init container has refused.

use std::collections::{BTreeMap, BTreeSet};

use super::protocol::TrialOutcome;
use super::verdicts::Trial;
use crate::node::{Build, PluginFiles};
use crate::state::{Verdict, VerdictKind};
use crate::sys::{Digest, Result};

/// What identifies a trial among the stored verdicts, apart from its plugins.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct StoredAs {
    /// The digests of the configs, and the role in which they are tried.
    pub subject: String,
    /// The names of the plugins that only we write.
    pub guarded: BTreeSet<String>,
}

/// Returns the verdict that counts for `trial`, and adds to `to_store` what the state dir should
/// store. `verdict` is what this process has made of `outcome`.
///
/// 1. "Not tried" is not stored if it has no losses and there is no stored verdict to replace.
/// 2. A process that cannot run the trial reuses the stored verdict.
/// 3. Any other process stores its own, since the stored verdict may be out of date.
pub fn reconcile(
    plugins: PluginFiles<'_>,
    trial: &Trial,
    outcome: &TrialOutcome,
    verdict: Verdict,
    to_store: &mut BTreeMap<Digest, Verdict>,
) -> Result<Verdict> {
    let Some(stored_as) = &trial.stored_as else {
        return Ok(verdict);
    };
    let keys = VerdictKeys::new(plugins, trial, stored_as)?;
    if verdict.kind == VerdictKind::NotTried {
        let stored = keys.look_up(plugins)?;
        if stored.is_none() && !verdict.is_reason_to_refuse() {
            return Ok(verdict);
        }
        if matches!(outcome, TrialOutcome::CannotTry(_)) || !super::can_make_sandbox()? {
            return Ok(stored.unwrap_or(verdict));
        }
    }
    to_store.extend([keys.exact, keys.ours_only].map(|key| (key, verdict.clone())));
    Ok(verdict)
}

/// The two digests under which the state dir keeps a verdict.
struct VerdictKeys {
    /// The digest of the subject and all of its plugins.
    exact: Digest,
    /// The same digest, but of only those plugins that nobody else writes. With it an objection
    /// still stands after another installer has replaced a plugin of its own.
    ours_only: Digest,
}

impl VerdictKeys {
    /// Computes both digests for `trial`. A plugin that is already on the node is hashed.
    fn new(plugins: PluginFiles<'_>, trial: &Trial, stored_as: &StoredAs) -> Result<Self> {
        let mut exact = stored_as.subject.clone();
        let mut ours_only = exact.clone();
        for (name, program) in &trial.files.programs {
            let digest = match program.build {
                Build::Planned(digest) => Some(digest),
                Build::Installed(_) => {
                    let node = plugins.node;
                    let entry = node.entries.read(&node.root.follow(&program.file))?;
                    entry.and_then(|entry| entry.digest())
                }
            };
            let name_and_digest =
                format!(" {name} {}", digest.map(String::from).unwrap_or_default());
            exact += &name_and_digest;
            if stored_as.guarded.contains(name) {
                ours_only += &name_and_digest;
            }
        }
        Ok(Self {
            exact: Digest::of(exact.as_bytes()),
            ours_only: Digest::of(ours_only.as_bytes()),
        })
    }

    /// Returns the stored verdict for exactly this subject and these plugins. Failing that, it
    /// returns the verdict under `ours_only`, if that is a reason to refuse the change.
    fn look_up(&self, plugins: PluginFiles<'_>) -> Result<Option<Verdict>> {
        let stored: BTreeMap<Digest, Verdict> =
            plugins.node.state.verdicts()?.into_iter().collect();
        let objection = stored
            .get(&self.ours_only)
            .filter(|verdict| verdict.is_reason_to_refuse());
        Ok(stored.get(&self.exact).or(objection).cloned())
    }
}
