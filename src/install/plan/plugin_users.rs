//! Finds the plugins that will still be called after a plan, so that it can leave them in place.

use std::collections::BTreeSet;

use super::builder::PlanBuilder;
use crate::cni::RequiredPlugin;
use crate::node::{self, Analysis};
use crate::sys::{Error, ErrorKind, Result, base_name};

/// The names of the plugin files that are needed. If a plugin is a link, its target counts too.
#[derive(Default)]
pub struct PluginUsers {
    /// Those of the configs that the conf dir will hold, with all their drop-ins.
    pub of_configs: BTreeSet<String>,
    /// Those that the running pods need in order to be torn down.
    pub of_pods: BTreeSet<String>,
}

impl PluginUsers {
    /// Looks at the node as the plan's steps so far leave it. Refuses if a config cannot be read.
    pub fn find(builder: &mut PlanBuilder<'_>) -> Result<Self> {
        let (before, after) = (builder.analysis_before(), builder.analysis_after());
        let snapshot = &after.snapshot;
        let files = snapshot.load_order(&builder.target.conf_dir)?;
        snapshot.check_all_read()?;
        let mut unread = files.iter().filter(|file| file.is_unread());
        if let Some(file) = unread.find(|file| builder.step_at(&file.path).is_none()) {
            let (path, fault) = (
                file.path.display(),
                file.why_not_valid().unwrap_or_default(),
            );
            let message = format!("{path} {fault}, and may need the plugins that would be removed");
            builder.refuse_unless_forced(
                Error::new(ErrorKind::Io, message)
                    .remedy("run again if that may pass, else move it away")
                    .bypass("pass --force"),
            )?;
        }

        // All chains are asked for before the first error is passed on, so that one round reads
        // them.
        let chains = Vec::from_iter(
            files
                .iter()
                .map(|file| node::chain_with_all_drop_ins(snapshot, file)),
        );
        let pods = before.pod_groups()?;
        let mut users = Self::default();
        for chain in chains {
            let Some(chain) = chain? else { continue };
            let names = file_names(&before, chain.config.required_plugins())?;
            if pods
                .iter()
                .any(|pods| pods.config.name() == chain.config.name())
            {
                users.of_pods.extend(names.clone());
            }
            users.of_configs.extend(names);
        }
        for pods in &pods {
            users.of_pods.extend(file_names(
                &before,
                before.plugins_needed_by(pods, &pods.config),
            )?);
        }
        Ok(users)
    }
}

/// Returns the names of the plugin files that new pods need, if they join a network in use whose
/// config we have never touched, as on a node with Calico.
pub fn of_others_network(builder: &PlanBuilder<'_>) -> Result<BTreeSet<String>> {
    let (node, claims) = (builder.analysis_before(), builder.input.claims());
    let pods = node.pod_groups()?;
    let mut names = BTreeSet::new();
    for chain in node.live_chains()? {
        let is_anothers = claims.first(&chain.path).is_none();
        if is_anothers && node.is_in_use(&chain.config, &pods) {
            names.extend(file_names(&node, chain.config.required_plugins())?);
        }
    }
    Ok(names)
}

/// Returns the names of `needs`, and of the files that those plugins are links to.
fn file_names(node: &Analysis, needs: Vec<RequiredPlugin>) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for need in needs {
        if let Some(program) = node.plugin(&need.name)? {
            let hops = node.snapshot.symlink_hops(&program.path);
            names.extend(hops.iter().map(|hop| base_name(hop)));
        }
        names.push(need.name);
    }
    Ok(names)
}
