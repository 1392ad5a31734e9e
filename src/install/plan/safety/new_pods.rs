//! The first and the third question: would new pods fail or get less than now, and would the node
//! be cut off?

use super::harm::{Harm, HarmKind};
use super::networks::NetworkChange;
use super::trials::{self, TrialSide};
use super::{Assessment, Comparison, refusals};
use crate::cni::{self, BridgeClash};
use crate::node::{Chain, ChainCheck, ChainProblem, NetworkConflict};
use crate::settings::TrialMode;
use crate::state::{EarlierFault, Operation, Verdict, VerdictKind};
use crate::sys::{Error, ErrorKind, Result, Warning, WarningKind, base_name};

/// What is known of one network on both sides of the change.
struct Findings<'a> {
    network: &'a NetworkChange<'a>,
    /// The problems of the chain that pods get now.
    old_problems: Vec<ChainProblem>,
    /// The problems of the chain that pods will get, whether or not they are new.
    problems: Vec<ChainProblem>,
    verdict: Option<Verdict>,
    /// What new pods would lose, each as a sentence.
    losses: Vec<String>,
}

/// Adds to `assessment` what the change would do to new pods on `network`, and to the node.
pub fn assess(
    comparison: &Comparison<'_>,
    network: &NetworkChange<'_>,
    assessment: &mut Assessment,
) -> Result<()> {
    let Some(findings) = examine(comparison, network)? else {
        assessment.is_pending = true;
        return Ok(());
    };
    assessment.alters_our_configs |= network.declared.is_some();
    findings.note_earlier_faults(assessment);
    let Some(chain) = &network.after else {
        assessment
            .harms
            .extend(findings.loss_of_network(comparison));
        return Ok(());
    };
    if !findings.pods_start_now() && findings.pods_will_start() {
        let names = network.before.iter().chain([chain]);
        let names = names.map(|chain| chain.config.name().to_owned());
        assessment.cured_networks.extend(names);
    }

    // If an undo takes our config away, pods get whichever config is next, as they did before.
    let hands_back_to_another =
        comparison.plan.is_undo() && network.declared.is_none() && !network.keeps_file();
    for harm in findings.harms(comparison, chain, assessment)? {
        assessment.harms.push(Harm {
            config: Some(base_name(&chain.path)),
            only_warns: harm.only_warns
                || (hands_back_to_another && harm.kind != HarmKind::NodeCutOff),
            ..harm
        });
    }
    findings.note_verdict(comparison, assessment);
    Ok(())
}

/// Only notes what is wrong with `network` now, for the undo of a change that takes it away.
pub fn note_faults(
    comparison: &Comparison<'_>,
    network: NetworkChange<'_>,
    assessment: &mut Assessment,
) -> Result<()> {
    match examine(
        comparison,
        &NetworkChange {
            after: None,
            ..network
        },
    )? {
        Some(findings) => findings.note_earlier_faults(assessment),
        None => assessment.is_pending = true,
    }
    Ok(())
}

/// Lists the problems on both sides, and looks up the trial. Returns `None` while a plugin or the
/// trial has yet to answer.
fn examine<'a>(
    comparison: &Comparison<'_>,
    network: &'a NetworkChange<'a>,
) -> Result<Option<Findings<'a>>> {
    let Comparison { before, after, .. } = comparison;
    let mut findings = Findings {
        network,
        old_problems: Vec::new(),
        problems: Vec::new(),
        verdict: None,
        losses: Vec::new(),
    };
    let mut is_pending = false;
    // The runtime may be running drop-ins although we cannot tell, so their plugins must stay.
    let counts_doubtful_drop_ins = network.keeps_file() && network.keeps_config();
    let old_dirs = &before.runtime()?.bin_dirs;
    if let Some(chain) = &network.before {
        let check = ChainCheck {
            is_run_by_runtime: match network.declared {
                Some(config) if !config.is_conflist => before.is_run_by_runtime(config)?,
                _ => before.is_loaded_by_runtime(chain)?,
            },
            counts_doubtful_drop_ins,
            ..comparison.chain_check(before, old_dirs)
        };
        let problems = check.problems(chain).if_all_read()?;
        is_pending |= problems.is_pending;
        findings.old_problems = problems.found;
    }
    let Some(chain) = &network.after else {
        return Ok((!is_pending).then_some(findings));
    };

    // Until a network works, a runtime that does not look in our bin dir may yet be pointed there.
    let works_now = network.is_for_every_pod && findings.pods_start_now();
    let new_dirs = match network.declared {
        Some(_) if !works_now => after.bin_dirs_for_our_configs()?,
        _ => &after.runtime()?.bin_dirs,
    };
    let mut old_chain = network.before.iter();
    let was_quoted_before = old_chain.any(|chain| chain.config.has_quoted_disable_check());
    let check = ChainCheck {
        is_run_by_runtime: match network.declared {
            Some(config) => after.is_run_by_runtime(config)?,
            None => after.is_loaded_by_runtime(chain)?,
        },
        // If the present plugins start, a new one whose loader is missing counts as broken. Only in
        // a container may the loader merely be out of our sight.
        sees_loaders: after.snapshot.sees_loaders()
            || (findings.pods_start_now() && !after.snapshot.is_in_bare_container),
        counts_doubtful_drop_ins,
        wants_portable_spelling: network.declared.is_some() && !was_quoted_before,
        ..comparison.chain_check(after, new_dirs)
    };
    let problems = check.problems(chain).if_all_read()?;
    is_pending |= problems.is_pending;
    findings.problems = problems.found;
    findings.losses = findings.foreseen_losses(comparison, chain)?;

    let lacks_plugin =
        |problems: &[ChainProblem]| problems.iter().any(|problem| problem.plugin().is_some());
    if comparison.runs_trials() && !lacks_plugin(&findings.problems) {
        let present = if lacks_plugin(&findings.old_problems) {
            None
        } else {
            network.before.as_ref()
        };
        let side = |analysis, bin_dirs, chain: &'a Chain| TrialSide {
            analysis,
            bin_dirs,
            config: &chain.config,
        };
        let trial = trials::of_new_pod(
            comparison,
            network,
            side(after, new_dirs, chain),
            present.map(|chain| side(before, old_dirs, chain)),
            findings.losses.clone(),
        )?;
        match comparison.plan.input.trials.verdicts.get_if_known(&trial) {
            Some(verdict) => {
                let verdict = verdict?.clone();
                findings.losses.clone_from(&verdict.losses);
                findings.verdict = Some(verdict);
            }
            None => is_pending = true,
        }
    }
    Ok((!is_pending).then_some(findings))
}

impl Findings<'_> {
    /// Returns how a trial pod has fared with the present files, if it was tried.
    fn old_verdict(&self) -> Option<VerdictKind> {
        self.verdict.as_ref()?.before
    }

    fn has_failed_trial(&self) -> bool {
        self.verdict
            .iter()
            .any(|verdict| verdict.kind == VerdictKind::Failed)
    }

    /// Returns true unless something is known to stop pods now.
    fn pods_start_now(&self) -> bool {
        self.network.before.is_some()
            && !self.old_problems.iter().any(ChainProblem::stops_pods)
            && self.old_verdict() != Some(VerdictKind::Failed)
    }

    /// Returns true unless something is known to stop pods after the change. At a first install, a
    /// file that a daemon has yet to write does not count.
    fn pods_will_start(&self) -> bool {
        let is_awaited = |problem: &ChainProblem| {
            problem.can_be_provided_later() && self.network.before.is_none()
        };
        let mut problems = self.problems.iter();
        !self.has_failed_trial()
            && !problems.any(|problem| problem.stops_pods() && !is_awaited(problem))
    }

    fn new_problems(&self) -> impl Iterator<Item = &ChainProblem> {
        self.problems.iter().filter(|problem| {
            let mut old = self.old_problems.iter();
            !old.any(|old| problem.is_no_worse_than(old))
        })
    }

    /// Returns true if somebody would miss the chain that pods get now. Nobody misses a runtime's
    /// sample config when ours takes over from it, unless it has pods.
    fn is_relied_on(&self, comparison: &Comparison<'_>) -> bool {
        self.network.before.as_ref().is_some_and(|chain| {
            let is_ours = comparison
                .before
                .published_networks()
                .contains(&chain.config)
                || comparison
                    .plan
                    .input
                    .published()
                    .is_some_and(|ours| ours.files.contains_key(&chain.path));
            let stays_foreign = self.network.declared.is_none() && self.network.keeps_file();
            is_ours || stays_foreign || comparison.before.is_in_use(&chain.config, &comparison.pods)
        })
    }

    /// Returns the losses that show without a trial: too large an MTU, and masquerading.
    fn foreseen_losses(&self, comparison: &Comparison<'_>, chain: &Chain) -> Result<Vec<String>> {
        let is_mtu = |problem: &&ChainProblem| {
            matches!(
                problem,
                ChainProblem::Conflict(NetworkConflict::MtuTooLarge { .. })
            )
        };
        let mut losses =
            Vec::from_iter(self.new_problems().filter(is_mtu).map(ToString::to_string));
        if let Some(old) = &self.network.before {
            let snapshot = &comparison.before.snapshot;
            let subnet_file = snapshot
                .subnet_file(&chain.config)?
                .or(snapshot.subnet_file(&old.config)?);
            let [was, is] =
                [old, chain].map(|chain| cni::is_masqueraded(&chain.config, subnet_file.as_ref()));
            if (was, is) == (Some(true), Some(false)) {
                losses.push("new pods lose their masquerading (\"ipMasq\"), so replies from outside the cluster do not reach them".into());
            }
        }
        Ok(losses)
    }

    /// Returns every harm to new pods on `chain` and to the node, with the most telling first.
    fn harms(
        &self,
        comparison: &Comparison<'_>,
        chain: &Chain,
        assessment: &mut Assessment,
    ) -> Result<Vec<Harm>> {
        let (network, name) = (self.network, chain.config.name());
        let mut harms = Vec::new();
        for problem in &self.problems {
            if let ChainProblem::BridgeClash(clash) = problem {
                harms.extend(self.clash_harm(comparison, clash, name, assessment)?);
            }
        }

        // If the same config fails its trial now too, the change is not to blame.
        let fails_anyway =
            network.keeps_config() && self.old_verdict() == Some(VerdictKind::Failed);
        if let Some(verdict) = &self.verdict
            && self.has_failed_trial()
        {
            let error = refusals::failed_trial(comparison, network, chain, verdict)?;
            harms.push(Harm {
                only_warns: fails_anyway,
                ..Harm::new(HarmKind::NewPodsFail, name, error)
            });
        }

        let is_relied_on = self.is_relied_on(comparison);
        let has_users = network
            .before
            .iter()
            .any(|old| comparison.before.is_in_use(&old.config, &comparison.pods));
        let is_seen_working = self.pods_start_now()
            && (has_users || (is_relied_on && self.old_verdict() == Some(VerdictKind::Passed)));
        let is_waiting = network.declared.is_some() && comparison.plan.wait.is_some();
        for problem in self.new_problems() {
            let only_warns = problem.can_be_provided_later() && (is_waiting || !is_seen_working);
            let kind = match problem {
                ChainProblem::BridgeClash(_)
                | ChainProblem::Conflict(NetworkConflict::MtuTooLarge { .. }) => continue,
                // The report of every run says when pods still need flanneld.
                ChainProblem::SubnetFileMissing(_) | ChainProblem::SubnetFileBroken(..)
                    if only_warns =>
                {
                    continue;
                }
                ChainProblem::Conflict(_) => HarmKind::NodeCutOff,

                _ if problem.can_be_provided_later() => HarmKind::NewPodsWait,
                _ => HarmKind::NewPodsFail,
            };
            let (error, lost_plugin) = refusals::for_new_pods(comparison, network, chain, problem)?;
            harms.push(Harm {
                lost_plugin,
                only_warns,
                ..Harm::new(kind, name, error)
            });
        }

        if !self.losses.is_empty() {
            let error = refusals::regression(network, chain, &self.losses.join("; "));
            harms.push(Harm {
                only_warns: !is_relied_on,
                ..Harm::new(HarmKind::NewPodsLose, name, error)
            });
        }
        harms.extend(self.untried_harm(comparison, name));
        Ok(harms)
    }

    /// Returns the harm of a bridge that clashes with the node's links. A clash that a network in
    /// use has already makes nothing worse. A config that waits goes on waiting while it clashes.
    fn clash_harm(
        &self,
        comparison: &Comparison<'_>,
        clash: &BridgeClash,
        name: &str,
        assessment: &mut Assessment,
    ) -> Result<Option<Harm>> {
        if self.network.declared.is_some() && comparison.plan.wait.is_some() {
            return Ok(None);
        }
        let is_old = self
            .old_problems
            .contains(&ChainProblem::BridgeClash(clash.clone()));
        if is_old || comparison.before.has_clash_already(clash)? {
            let message = format!(
                "{clash}; that is so for the config in use too, and `doctor` has the remedy"
            );
            assessment
                .warnings
                .push(Warning::new(WarningKind::NetworkInUse, message));
            return Ok(None);
        }
        let message = format!(
            "{} clashes with the node's network: {clash}",
            self.network.label()
        );
        let error = Error::new(ErrorKind::NetworkInUse, message)
            .remedy(clash.remedy())
            .bypass("pass --force");
        Ok(Some(Harm::new(HarmKind::NewPodsFail, name, error)))
    }

    /// Returns the harm if pods would be left with no network. A further network may go if the
    /// settings drop it, and any network may go with the change that brought it.
    fn loss_of_network(&self, comparison: &Comparison<'_>) -> Option<Harm> {
        let (plan, old) = (comparison.plan, self.network.before.as_ref()?);
        let is_meant =
            plan.is_undo() || (plan.is_dropped_network(&old.path) && !comparison.has_multus());
        if is_meant || !self.pods_start_now() {
            return None;
        }
        let error = refusals::no_network(comparison, old);
        Some(Harm::new(HarmKind::NewPodsFail, old.config.name(), error))
    }

    /// Returns the reason why a config that `install` declares could not be tried, if so.
    fn not_tried(&self, comparison: &Comparison<'_>) -> Option<String> {
        let verdict = self.verdict.as_ref()?;
        let is_installed =
            self.network.declared.is_some() && comparison.plan.operation == Operation::Install;
        (is_installed && verdict.kind == VerdictKind::NotTried).then(|| {
            format!(
                "{} was not tried on a pod: {}",
                self.network.label(),
                verdict.reason()
            )
        })
    }

    /// Returns the refusal of an untried config under `--trial require`.
    fn untried_harm(&self, comparison: &Comparison<'_>, name: &str) -> Option<Harm> {
        let message = self.not_tried(comparison)?;
        let error = Error::new(ErrorKind::NotTried, message)
            .remedy("run where it can be tried, or use --trial auto");
        (comparison.plan.input.trial == TrialMode::Require)
            .then(|| Harm::new(HarmKind::NewPodsFail, name, error))
    }

    /// Adds the verdict to that of the whole run. "Not tried" is worth a word only for a config
    /// that the run installs.
    fn note_verdict(&self, comparison: &Comparison<'_>, assessment: &mut Assessment) {
        let Some(verdict) = &self.verdict else { return };
        match self.not_tried(comparison) {
            Some(_) if comparison.plan.input.trial == TrialMode::Require => {}
            Some(message) => assessment
                .warnings
                .push(Warning::new(WarningKind::NotTried, message)),
            None if verdict.kind == VerdictKind::NotTried => return,
            None => {}
        }
        let verdict = Verdict {
            before: None,
            ..verdict.clone()
        };
        assessment.verdict = Some(match assessment.verdict.take() {
            Some(earlier) => earlier.combine(verdict),
            None => verdict,
        });
    }

    /// Notes why pods fail now, if they do, so that an undo may bring that back.
    fn note_earlier_faults(&self, assessment: &mut Assessment) {
        let Some(old) = &self.network.before else {
            return;
        };
        let mut faults = Vec::new();
        for problem in &self.old_problems {
            match problem {
                ChainProblem::Conflict(_) => {}
                _ if problem.can_be_provided_later() => faults.push(EarlierFault::PodsWaited),
                _ => faults.push(EarlierFault::PodsFailed),
            }
        }
        if self.old_verdict() == Some(VerdictKind::Failed) {
            faults.push(EarlierFault::PodsFailed);
        }
        let named = faults
            .into_iter()
            .map(|fault| (base_name(&old.path), fault));
        assessment.earlier_faults.extend(named);
    }
}
