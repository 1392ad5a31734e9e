//! A part of the second question: what would new pods do to the running ones beside them? They may
//! take their addresses or their gateway, or come with another MTU.

use std::sync::Arc;

use super::harm::{Harm, HarmKind};
use super::networks::NetworkChange;
use super::{Assessment, Comparison, refusals};
use crate::cni::{NetworkConfig, interfaces};
use crate::node::{self, PodGroup};
use crate::state::Action;
use crate::sys::{Result, Warning, WarningKind};

/// Adds to `assessment` what new pods on each of `networks` would do to the running pods.
pub fn assess(
    comparison: &Comparison<'_>,
    networks: &[NetworkChange<'_>],
    assessment: &mut Assessment,
) -> Result<()> {
    let snapshot = &comparison.before.snapshot;
    for network in networks {
        let Some(new) = &network.after else { continue };
        assessment
            .warnings
            .extend(mtu_warning(comparison, network, &new.config)?);
        if !network.keeps_config() {
            assessment
                .harms
                .extend(lost_gateways(comparison, &new.config)?);
        }
        let ranges = new
            .config
            .ranges(snapshot.subnet_file(&new.config)?.as_ref());
        for (old, is_same_network) in predecessors(comparison, network, &new.config)? {
            if node::share_leases(snapshot, &old, &new.config) {
                continue;
            }
            // If the new ranges are not known yet, the same network is taken to keep its own.
            let mut leases = node::leases(snapshot, &old)?;
            leases.retain(|address| match &ranges[..] {
                [] => is_same_network,
                ranges => ranges.iter().any(|range| range.hands_out(*address)),
            });
            if !leases.is_empty() {
                let error = refusals::forgets_leases(&old, &new.config, leases.len());
                assessment
                    .harms
                    .push(Harm::new(HarmKind::AddressesReused, old.name(), error));
                break;
            }
        }
    }
    Ok(())
}

/// Returns the configs whose pods `new` takes over, each with whether it is the same network as
/// `new`, or merely the one that pods got until now.
fn predecessors(
    comparison: &Comparison<'_>,
    network: &NetworkChange<'_>,
    new: &NetworkConfig,
) -> Result<Vec<(Arc<NetworkConfig>, bool)>> {
    let (plan, snapshot) = (comparison.plan, &comparison.before.snapshot);
    let mut found = Vec::new();
    if let Some((declared, chain)) = network.declared.zip(network.after.as_ref()) {
        let published = plan.input.published();
        let recorded =
            published.and_then(|published| published.predecessor_of(&chain.path, declared));
        let recorded = recorded.map(|(_, config)| config.network.clone());
        let keeps_its_leases = recorded
            .iter()
            .any(|old| node::share_leases(snapshot, old, new));

        // Pods may be on any config of this name or at this path, and on any of flannel's if our
        // conflist is. If ours keeps its own leases, such a config counts only when it is retired.
        let is_flannels = declared.is_conflist && new.flannel().is_some();
        for file in snapshot.load_order(&plan.target.conf_dir)? {
            let Some(other) = file.valid() else { continue };
            let is_same_network = other.name() == new.name()
                || (is_flannels && other.flannel().is_some())
                || (file.path == chain.path && recorded.is_none());
            let is_retired = plan
                .step_at(&file.path)
                .is_some_and(|step| step.action == Action::Retire);
            if is_same_network && (is_retired || !keeps_its_leases) {
                found.push((other.clone(), true));
            }
        }
        found.splice(..0, recorded.map(|old| (old, true)));
    }
    if comparison.changes_configs() {
        found.extend(
            network
                .before
                .iter()
                .map(|chain| (chain.config.clone(), false)),
        );
    }
    Ok(found)
}

/// Returns the warning that names the running pods whose MTU is not the one that `new` gives.
fn mtu_warning(
    comparison: &Comparison<'_>,
    network: &NetworkChange<'_>,
    new: &NetworkConfig,
) -> Result<Option<Warning>> {
    /// The MTU of a pod whose config sets none.
    const DEFAULT_MTU: u32 = 1500;
    let snapshot = &comparison.before.snapshot;
    let mtu_of = |config: &NetworkConfig| -> Result<Option<u32>> {
        let mtu = config.pod_mtu(snapshot.subnet_file(config)?.as_ref());
        Ok(mtu.or(config.flannel().is_none().then_some(DEFAULT_MTU)))
    };
    let mtu = mtu_of(new)?;
    let Some(old) = &network.before else {
        return Ok(None);
    };
    if mtu == mtu_of(&old.config)? {
        return Ok(None);
    }

    let mut outdated: Option<PodGroup> = None;
    for pods in &comparison.pods {
        if pods.is_running && pods.config.name() == new.name() && mtu_of(&pods.config)? != mtu {
            match &mut outdated {
                None => outdated = Some(pods.clone()),
                Some(all) => {
                    all.count += pods.count;
                    all.names.extend(pods.names.iter().cloned());
                }
            }
        }
    }
    Ok(outdated.map(|pods| {
        let message = format!(
            "{} keep their old MTU, so their large packets may be lost; recreate them, or drain the node",
            pods.describe()
        );
        Warning::new(WarningKind::RecreatePods, message)
    }))
}

/// Returns a harm for each group of running pods whose gateway `new` would take off their bridge.
/// With `forceAddress`, the bridge plugin replaces the IPv4 address that the bridge has.
fn lost_gateways(comparison: &Comparison<'_>, new: &NetworkConfig) -> Result<Vec<Harm>> {
    let snapshot = &comparison.before.snapshot;
    let gateway_of = |config: &NetworkConfig, must_force: bool| -> Result<_> {
        let subnet_file = snapshot.subnet_file(config)?;
        let mut entries = interfaces(config, subnet_file.as_ref()).into_iter();
        Ok(entries.find_map(|entry| {
            let bridge = entry.gateway_bridge()?;
            if must_force && !entry.is_on("forceAddress") {
                return None;
            }
            let ranges = entry.range_sets().concat();
            let range = ranges.into_iter().find(|range| range.gateway.is_ipv4())?;
            Some((bridge.to_owned(), range))
        }))
    };
    let Some((bridge, range)) = gateway_of(new, true)? else {
        return Ok(Vec::new());
    };

    let mut harms = Vec::new();
    for pods in comparison.pods.iter().filter(|pods| pods.is_running) {
        let Some((_, old)) = gateway_of(&pods.config, false)?.filter(|(old, _)| *old == bridge)
        else {
            continue;
        };
        let mut leases = node::leases(snapshot, &pods.config)?.into_iter();
        let strands_a_pod =
            leases.any(|address| old.hands_out(address) && !range.subnet.contains(&address));
        if old.gateway != range.gateway || strands_a_pod {
            let error = refusals::takes_gateway(pods, &bridge, &range);
            harms.push(Harm::new(HarmKind::GatewayLost, pods.config.name(), error));
        }
    }
    Ok(harms)
}
