//! Refuses changes that would harm running pods, unless they are forced.

use super::plan::Plan;
use super::survey::parse;
use super::{Outcome, Run};
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Kind, Result};
use crate::model::warning::{Warning, WarningKind};
use crate::observe::directory::ConfigFile;
use crate::observe::pods;
use crate::state::intent::Operation;
use crate::state::record::{Generation, Role};
use crate::sys::root::Root;

pub fn check(run: &Run<'_>, plan: &Plan, current: Option<&Generation>, outcome: &mut Outcome) -> Result<()> {
    let root = &run.node.root;
    let published = current.and_then(Generation::published).map(parse).transpose()?;
    let objections: Vec<Result<Option<Error>>> = match (&plan.survey.ours, published) {
        (Some(new), Some(old)) => vec![renaming(root, &old, new)],
        // Before our first publication, any flannel config may be the one that pods are on.
        (Some(new), None) => {
            let others = plan.survey.configs.iter().filter_map(|(file, _)| file.config.as_ref().ok());
            others
                .filter(|old| old.flannel().and(new.flannel()).is_some())
                .map(|old| renaming(root, old, new))
                .collect()
        }
        (None, _) if plan.operation == Operation::Install => Vec::new(),
        (None, published) => {
            let going = plan.steps.iter().filter(|step| step.role == Role::Config);
            let going = going.filter_map(|step| ConfigFile::read(root, &step.path).config.ok());
            published.into_iter().chain(going).map(|config| leaving(root, &config)).collect()
        }
    };
    let objection = objections.into_iter().find_map(Result::transpose).transpose()?;
    objection.map_or(Ok(()), |objection| refuse(run, objection, &mut outcome.warnings))
}

/// Fails with `objection` or, under `--force`, turns it into a warning.
pub fn refuse(run: &Run<'_>, objection: Error, warnings: &mut Vec<Warning>) -> Result<()> {
    if !run.force {
        return Err(objection);
    }
    warnings.push(Warning::new(WarningKind::Forced, format!("going on because of --force: {}", objection.message)));
    Ok(())
}

fn renaming(root: &Root, old: &NetworkConfig, new: &NetworkConfig) -> Result<Option<Error>> {
    let leases = if old.name() == new.name() { 0 } else { pods::leases(root, old)? };
    Ok((leases > 0).then(|| {
        Error::new(
            Kind::NetworkInUse,
            format!(
                "renaming the network from {:?} to {:?} would hand out the addresses of running pods again",
                old.name(),
                new.name()
            ),
        )
        .detail(format!("{} holds {leases} lease(s)", pods::lease_dir(old).display()))
        .remedy("keep the name, or drain the node first, or pass --force")
    }))
}

fn leaving(root: &Root, config: &NetworkConfig) -> Result<Option<Error>> {
    let attached = pods::attachments(root)?.iter().filter(|attachment| attachment.network == config.name()).count();
    let count = attached.max(pods::leases(root, config)?);
    Ok((count > 0).then(|| {
        Error::new(
            Kind::NetworkInUse,
            format!(
                "{count} pod(s) are attached to the network {:?}, and could not be torn down without it",
                config.name()
            ),
        )
        .detail(format!("see {} and {}", pods::RESULTS_DIR, pods::lease_dir(config).display()))
        .remedy("drain the node first, or pass --force")
    }))
}
