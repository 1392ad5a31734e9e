//! Refuses changes that would harm running pods, unless they are forced.

use super::plan::Plan;
use super::stale::Standing;
use super::survey::parse;
use super::{Outcome, Run};
use crate::cni::config::NetworkConfig;
use crate::cni::pods;
use crate::error::{Error, Kind, Result};
use crate::state::intent::Operation;
use crate::state::record::Generation;
use crate::warning::Concern;

pub fn check(run: &Run<'_>, plan: &Plan, current: Option<&Generation>, outcome: &mut Outcome) -> Result<()> {
    let published = current.and_then(Generation::published).map(parse).transpose()?;
    let objection = match &plan.survey.ours {
        Some(new) => renaming(run, plan, published, new)?,
        None if plan.operation == Operation::Install => None,
        None => leaving(run, published)?,
    };
    objection.map_or(Ok(()), |objection| refuse(run, objection, outcome))
}

/// Fails with `objection` or, under `--force`, turns it into a warning.
pub fn refuse(run: &Run<'_>, objection: Error, outcome: &mut Outcome) -> Result<()> {
    if !run.force {
        return Err(objection);
    }
    outcome.warn(Concern::Forced, format!("going on because of --force: {}", objection.message));
    Ok(())
}

fn renaming(
    run: &Run<'_>,
    plan: &Plan,
    published: Option<NetworkConfig>,
    new: &NetworkConfig,
) -> Result<Option<Error>> {
    // Before our first publication, the live network is that of the config which ours displaces.
    let displaced = || {
        let (file, _) = plan
            .survey
            .configs
            .iter()
            .find(|(_, standing)| *standing != Standing::Front)
            .filter(|(_, standing)| *standing != Standing::Shadowing)?;
        file.config.clone().ok().filter(|old| old.flannel().is_some() && new.flannel().is_some())
    };
    let Some(old) = published.or_else(displaced).filter(|old| old.name() != new.name()) else { return Ok(None) };
    let leases = pods::leases(&run.node.root, &old)?;
    Ok((leases > 0).then(|| {
        Error::new(
            Kind::NetworkInUse,
            format!(
                "renaming the network from {:?} to {:?} would hand out the addresses of running pods again",
                old.name(),
                new.name()
            ),
        )
        .detail(format!("{} holds {leases} lease(s)", pods::lease_dir(&old).display()))
        .remedy("keep the name, or drain the node first, or pass --force")
    }))
}

fn leaving(run: &Run<'_>, published: Option<NetworkConfig>) -> Result<Option<Error>> {
    let Some(ours) = published else { return Ok(None) };
    let attached =
        pods::attachments(&run.node.root)?.iter().filter(|attachment| attachment.network == ours.name()).count();
    let count = attached.max(pods::leases(&run.node.root, &ours)?);
    Ok((count > 0).then(|| {
        Error::new(
            Kind::NetworkInUse,
            format!(
                "{count} pod(s) are attached to the network {:?}, and could not be torn down without it",
                ours.name()
            ),
        )
        .detail(format!("see {} and {}", pods::RESULTS_DIR, pods::lease_dir(&ours).display()))
        .remedy("drain the node first, or pass --force")
    }))
}
