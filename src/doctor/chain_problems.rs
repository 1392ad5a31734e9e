//! Turns the problems of a chain into findings. `node/` finds those problems, for `doctor` and for
//! the check before a change alike, and this file picks each one's code and remedy.

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{disable_file, sh};
use super::{
    bridge, configs, flannel, leases, network_conflicts, plugins, referenced_files, sysctls,
};
use crate::cni::is_vendor_plugin;
use crate::node::{ChainCheck, ChainProblem, ChainProblems, PluginDepth, Program};

/// Reports each problem of the network's chain. Of a config that a remedy takes out of use, only
/// the plugins and the drop-ins matter.
pub fn check_chain(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    let known_before = diagnosis.report.findings.len();
    let ours = diagnosis
        .installed
        .and_then(|ours| ours.files.get(&network.path)?.config());
    let is_further_for_runtime = ours.is_some_and(|config| {
        !config.is_conflist && diagnosis.analysis.is_run_by_runtime(config) == Ok(true)
    });
    let problems = run_check(
        diagnosis,
        network.is_live || is_further_for_runtime,
        |check| check.problems(&network.chain),
    );
    for problem in problems {
        let concerns_files =
            problem.plugin().is_some() || matches!(problem, ChainProblem::BrokenDropIn { .. });
        if concerns_files || !network.is_displaced {
            report(diagnosis, network, &problem);
        }
        if network.is_displaced && problem.plugin().is_some_and(|name| is_vendor_plugin(&name)) {
            let comment = format!(
                "no longer needed once {} is disabled",
                network.path.display()
            );
            if let Some(finding) = diagnosis.report.findings[known_before..].last_mut() {
                finding.remedy = sh!("true").comment(comment);
            }
        }
    }
}

/// Calls `find` with a check that is as thorough as the diagnosis, and returns the problems found.
/// What it could not find out is listed as not checked.
pub fn run_check(
    diagnosis: &mut Diagnosis<'_>,
    is_run_by_runtime: bool,
    find: impl FnOnce(&ChainCheck<'_>) -> ChainProblems,
) -> Vec<ChainProblem> {
    // The watcher starts no program, and already knows the state of our own plugins. It has a
    // `VERSION` reply only from a copy that hides one of ours.
    let depth = |program: &Program| {
        if diagnosis.is_thorough() || plugins::hides_ours(diagnosis, program) {
            PluginDepth::Run
        } else if diagnosis.is_declared(&program.path) {
            PluginDepth::Presence
        } else {
            PluginDepth::File
        }
    };
    let thorough = ChainCheck::thorough(diagnosis.analysis, &diagnosis.runtime.bin_dirs);
    let problems = find(&ChainCheck {
        is_run_by_runtime,
        sees_all_files: thorough.sees_all_files && diagnosis.is_thorough(),
        depth: &depth,
        ..thorough
    });
    for (what, error) in problems.unread {
        diagnosis.mark_not_checked(format!("{what}: {}", error.message));
    }
    for name in problems.unprobed {
        diagnosis.mark_not_checked(format!(
            "the CNI versions of {name}: its interpreter is not available here"
        ));
    }
    problems.found
}

fn report(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork, problem: &ChainProblem) {
    let evidence = problem.to_string();
    match problem {
        ChainProblem::PluginMissing(need) => plugins::report_missing(diagnosis, need),
        ChainProblem::PluginFault(path, fault) => plugins::report_fault(diagnosis, path, fault),
        ChainProblem::RuntimeTooOld { version, evidence } => {
            configs::report_old_libcni(diagnosis, network, version, evidence)
        }
        ChainProblem::BrokenDropIn { file, .. } => diagnosis.add_finding(
            FindingCode::BrokenSubdirectory,
            evidence,
            disable_file(file),
        ),
        ChainProblem::NameTooLong | ChainProblem::QuotedDisableCheck => {
            let path = &network.path;
            let task = match problem {
                ChainProblem::NameTooLong => "shorten the name",
                _ => "remove the quotes",
            };
            let remedy =
                sh!("cat {path}", path).comment(format!("{task} where this file comes from"));
            let evidence = format!("in {}, {evidence}", path.display());
            diagnosis.add_finding(FindingCode::BrokenConfig, evidence, remedy)
        }
        ChainProblem::ReferenceMissing(path) | ChainProblem::ResolvConfMissing(path) => {
            referenced_files::report_missing_file(diagnosis, network, problem, path)
        }
        ChainProblem::SubnetFileMissing(path) => {
            flannel::report_missing_subnet_file(diagnosis, path)
        }
        ChainProblem::SubnetFileBroken(_, error) => {
            flannel::report_broken_subnet_file(diagnosis, error, evidence)
        }
        ChainProblem::FirewallToolMissing { tool, .. } => {
            let package = if *tool == "nft" {
                "nftables"
            } else {
                "iptables"
            };
            let remedy = sh!(
                "apt-get install -y {package} || dnf install -y {package}",
                package
            );
            diagnosis.add_finding(FindingCode::FirewallToolMissing, evidence, remedy)
        }
        ChainProblem::Ipv6Off { bridge } => {
            let remedy = sysctls::enable_ipv6_remedy(diagnosis, bridge.as_deref());
            diagnosis.add_finding(FindingCode::AddressFamilyOff, evidence, remedy)
        }
        ChainProblem::LeaseDirReadOnly(dir) => leases::report_read_only(diagnosis, dir),
        ChainProblem::LeasesExhausted(subnets) => {
            leases::report_exhausted(diagnosis, network, subnets)
        }
        ChainProblem::BridgeClash(clash) => bridge::report_clash(diagnosis, network, clash),
        ChainProblem::Conflict(conflict) => network_conflicts::report(diagnosis, network, conflict),
    }
}
