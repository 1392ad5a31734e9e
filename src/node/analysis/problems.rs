//! Lists what is wrong with a chain on this node, as far as that shows without a pod.
//!
//! `doctor` reports each problem as an error, and a change that brings a new one is refused. Both
//! call `ChainCheck::problems`, so they cannot disagree about these.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::chain::{self, Chain};
use super::chain_problem::{ChainProblem, MAX_NETWORK_NAME, PluginFault};
use super::libcni::{self, LibcniSupport};
use super::{Analysis, leases, network_conflicts};
use crate::cni::{
    self, Interface, Multus, MultusTarget, NetworkConfig, RequiredPlugin, SubnetFile, field,
    interfaces,
};
use crate::node::program::{Build, Program, VersionReply};
use crate::node::snapshot::{Libcni, Snapshot};
use crate::sys::{Error, Result, base_name, is_config_name};

/// How closely a plugin is looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum PluginDepth {
    /// It only has to be there.
    Presence,
    /// Its headers and its mode are read too.
    File,
    /// It is also run, to ask for its CNI versions.
    Run,
}

/// The circumstances in which a chain is checked.
#[derive(Clone, Copy)]
pub struct ChainCheck<'a> {
    pub analysis: &'a Analysis,
    /// Where the plugins are looked for.
    pub bin_dirs: &'a [PathBuf],
    /// True if the runtime's own libcni runs the chain, and not that of Multus.
    pub is_run_by_runtime: bool,
    /// True if a file that this process cannot find is taken to be missing from the node.
    pub sees_all_files: bool,
    /// True if a loader that this process cannot find is taken to be missing from the node.
    pub sees_loaders: bool,
    /// True if drop-ins count whenever the runtime may read them, and not only if it surely does.
    pub counts_doubtful_drop_ins: bool,
    /// True if a spelling that an old libcni rejects counts even where the libcni is unknown.
    pub wants_portable_spelling: bool,
    pub depth: &'a dyn Fn(&Program) -> PluginDepth,
}

/// The problems of one chain, and what could not be found out.
#[derive(Clone, Debug, Default)]
pub struct ChainProblems {
    pub found: Vec<ChainProblem>,
    /// The plugins whose loader this process lacks, although the node may have it.
    pub unprobed: Vec<String>,
    /// What could not be read, each with its error.
    pub unread: Vec<(String, Error)>,
    /// True if a plugin has yet to tell its CNI versions.
    pub is_pending: bool,
}

impl ChainProblems {
    /// Returns the problems, or the first error if anything could not be read.
    pub fn if_all_read(self) -> Result<Self> {
        match self.unread.first() {
            Some((_, error)) => Err(error.clone()),
            None => Ok(self),
        }
    }

    /// Adds the problems that a check has found, or notes that it could not read `what`.
    fn add(&mut self, what: &str, found: Result<impl IntoIterator<Item = ChainProblem>>) {
        match found {
            Ok(found) => self.found.extend(found),
            Err(error) => self.unread.push((what.into(), error)),
        }
    }
}

impl<'a> ChainCheck<'a> {
    /// Returns the check that runs every plugin, for a chain that the runtime itself does not load.
    pub fn thorough(analysis: &'a Analysis, bin_dirs: &'a [PathBuf]) -> Self {
        Self {
            analysis,
            bin_dirs,
            is_run_by_runtime: false,
            sees_all_files: !analysis.snapshot.is_in_bare_container,
            sees_loaders: analysis.snapshot.sees_loaders(),
            counts_doubtful_drop_ins: false,
            wants_portable_spelling: false,
            depth: &|_| PluginDepth::Run,
        }
    }

    /// Returns every problem that pods on `chain` would meet.
    pub fn problems(&self, chain: &Chain) -> ChainProblems {
        let (snapshot, config) = (&self.analysis.snapshot, &*chain.config);
        let mut problems = self.plugin_problems(&if self.counts_doubtful_drop_ins {
            self.analysis.plugins_of(chain)
        } else {
            self.analysis.plugins_called_for(config)
        });
        problems.add("the config", self.config_problems(chain));
        problems.found.extend(self.missing_files(config));
        problems.add(
            "flannel's subnet file",
            subnet_file_problem(snapshot, config),
        );
        problems.add("the live network", self.interface_problems(config));
        let clash = snapshot.bridge_clash(config);
        problems.add(
            "the live network",
            clash.map(|clash| clash.map(ChainProblem::BridgeClash)),
        );
        let conflicts = network_conflicts::network_conflicts(snapshot, config);
        problems.add(
            "the pods' MTU and range",
            conflicts.map(|conflicts| conflicts.into_iter().map(ChainProblem::Conflict)),
        );
        problems
    }

    /// Returns the problems of these plugins alone: each must be there, run, and support the CNI
    /// versions that it is called with.
    pub fn plugin_problems(&self, needs: &[RequiredPlugin]) -> ChainProblems {
        let mut problems = ChainProblems::default();
        for need in needs {
            let found = match chain::find_plugin(&self.analysis.snapshot, self.bin_dirs, &need.name)
            {
                Ok(Some(program)) => self
                    .plugin_fault(need, &program, &mut problems)
                    .map(|fault| fault.map(|fault| ChainProblem::PluginFault(program.path, fault))),
                Ok(None) => Ok(Some(ChainProblem::PluginMissing(need.clone()))),
                Err(error) => Err(error),
            };
            problems.add(&need.name, found);
        }
        problems
    }

    /// Returns what is wrong with `program`. Notes in `problems` if that cannot be told here, or
    /// not yet.
    fn plugin_fault(
        &self,
        need: &RequiredPlugin,
        program: &Program,
        problems: &mut ChainProblems,
    ) -> Result<Option<PluginFault>> {
        let (snapshot, depth) = (&self.analysis.snapshot, (self.depth)(program));
        if depth == PluginDepth::Presence {
            return Ok(None);
        }
        let file_fault = file_fault(snapshot, program)?;
        if file_fault.is_some() || depth == PluginDepth::File {
            return Ok(file_fault);
        }

        let Some(reply) = snapshot.programs.versions.get_if_known(program) else {
            problems.is_pending = true;
            return Ok(None);
        };
        let reply = reply?;
        Ok(match reply {
            VersionReply::Supports(supported) => {
                let lacked = reply.first_unsupported(&need.versions);
                lacked.map(|version| PluginFault::LacksVersion {
                    version: version.clone(),
                    supported: supported.clone(),
                })
            }
            VersionReply::NoInterpreter if !self.sees_loaders => {
                problems.unprobed.push(need.name.clone());
                None
            }
            VersionReply::NoInterpreter => Some(PluginFault::Fails(
                "cannot start, because its interpreter is missing".into(),
            )),
            VersionReply::Defective(defect) => Some(PluginFault::Defective(defect.clone())),
            VersionReply::Failed(reason) => Some(PluginFault::Fails(reason.clone())),
        })
    }

    /// Returns the problems for which libcni itself fails the config.
    fn config_problems(&self, chain: &Chain) -> Result<Vec<ChainProblem>> {
        let mut problems = Vec::new();
        if chain.config.name().len() > MAX_NETWORK_NAME {
            problems.push(ChainProblem::NameTooLong);
        }
        if !chain.is_in_doubt {
            for (file, reason) in chain.broken_drop_ins.iter().cloned() {
                problems.push(ChainProblem::BrokenDropIn { file, reason });
            }
        }
        let (snapshot, runtime) = (&self.analysis.snapshot, self.analysis.runtime()?);
        if self.is_run_by_runtime
            && let LibcniSupport::No(evidence) =
                libcni::libcni_support(snapshot, runtime, &chain.config)
        {
            let version = chain.config.effective_cni_version();
            problems.push(ChainProblem::RuntimeTooOld { version, evidence });
        }
        if self.is_run_by_runtime && chain.config.has_quoted_disable_check() {
            let takes_strings = libcni::libcni_range(snapshot, runtime).is_at_least(Libcni::V1_2);
            if !takes_strings.unwrap_or(!self.wants_portable_spelling) {
                problems.push(ChainProblem::QuotedDisableCheck);
            }
        }
        Ok(problems)
    }

    /// Returns a problem for each file that `config` names, and that is surely not on the node.
    fn missing_files(&self, config: &NetworkConfig) -> Vec<ChainProblem> {
        let path_in = |object: Option<&Value>, key: &str| {
            let path = Path::new(field(object?, key)?.as_str()?);
            (path.is_absolute() && self.is_surely_missing(path)).then(|| path.to_path_buf())
        };
        let mut problems = Vec::new();
        for entry in &config.plugins {
            let kubeconfig = path_in(Some(entry), "kubeconfig")
                .or_else(|| path_in(field(entry, "kubernetes"), "kubeconfig"));
            problems.extend(kubeconfig.map(ChainProblem::ReferenceMissing));
            let resolv_conf = path_in(field(entry, "ipam"), "resolvConf");
            problems.extend(resolv_conf.map(ChainProblem::ResolvConfMissing));
        }
        if let Some(MultusTarget::Path(path)) = Multus::of(config).map(|multus| multus.target())
            && is_config_name(&base_name(path))
            && self.is_surely_missing(path)
        {
            problems.push(ChainProblem::ReferenceMissing(path.into()));
        }
        problems
    }

    /// Returns true if `path` is absent from every place on the node that it may stand for. A place
    /// that cannot be read gives false. The runtime's conf dir is always in sight.
    fn is_surely_missing(&self, path: &Path) -> bool {
        let (snapshot, Ok(runtime)) = (&self.analysis.snapshot, self.analysis.runtime()) else {
            return false;
        };
        let places = chain::places_on_node(path, &runtime.conf_dir);
        let is_in_conf_dir = |place: &PathBuf| place.starts_with(&runtime.conf_dir);
        let is_absent =
            |place: &PathBuf| !snapshot.exists(place) && snapshot.reads.stats.get(place).is_ok();
        (self.sees_all_files || places.iter().any(is_in_conf_dir)) && places.iter().all(is_absent)
    }

    /// Returns the problems with what the chain's entries need from the node: firewall tools, IPv6
    /// and free addresses.
    fn interface_problems(&self, config: &NetworkConfig) -> Result<Vec<ChainProblem>> {
        let snapshot = &self.analysis.snapshot;
        let subnet_file = snapshot.subnet_file(config)?;
        let mut problems = Vec::new();
        for interface in interfaces(config, subnet_file.as_ref()) {
            for tool in self.missing_firewall_tools(&interface)? {
                let plugin = interface.plugin.into();
                problems.push(ChainProblem::FirewallToolMissing { plugin, tool });
            }

            let ranges = interface.range_sets().concat();
            let needs_ipv6 =
                interface.is_gateway() && ranges.iter().any(|range| range.gateway.is_ipv6());
            if needs_ipv6 && snapshot.is_ipv6_off(interface.bridge().unwrap_or("default")) {
                let bridge = interface.bridge().map(String::from);
                problems.push(ChainProblem::Ipv6Off { bridge });
            }

            for set in interface.range_sets() {
                let usage = leases::RangeUsage::of(snapshot, config, &set)?;
                if usage.is_exhausted() {
                    problems.push(ChainProblem::LeasesExhausted(usage.subnets));
                }
            }
            let writes_leases = interface.ipam_plugin() == "host-local" && self.sees_all_files;
            if writes_leases && snapshot.is_read_only_on_node(&config.lease_dir()) {
                problems.push(ChainProblem::LeaseDirReadOnly(config.lease_dir()));
            }
        }
        Ok(problems)
    }

    /// Returns the firewall programs, such as iptables, that the plugin of `interface` runs and the
    /// node lacks.
    fn missing_firewall_tools(&self, interface: &Interface<'_>) -> Result<Vec<&'static str>> {
        let mut tools = self.analysis.firewall_tools(interface);
        if !self.analysis.sees_firewall_tools() {
            return Ok(Vec::new());
        }
        let snapshot = &self.analysis.snapshot;
        tools.retain(|tool| !snapshot.has_tool(tool));

        // From v1.6.0 on, masquerading with no back end named takes nft if there is no iptables. A
        // plugin whose release is unknown may be that recent.
        let may_take_nft = tools.contains(&"iptables")
            && interface.masquerades()
            && interface.text("ipMasqBackend").is_none()
            && snapshot.has_tool("nft");
        if may_take_nft {
            let program = chain::find_plugin(snapshot, self.bin_dirs, interface.plugin)?;
            let release = program.and_then(|program| self.analysis.release_of(&program));
            if release.is_none_or(|release| release.numbers >= [1, 6, 0]) {
                tools.retain(|tool| *tool == "nft");
            }
        }
        Ok(tools)
    }
}

/// Returns why the file of `program` cannot be executed. The headers of a planned file are read
/// when it is asked for its versions.
fn file_fault(snapshot: &Snapshot, program: &Program) -> Result<Option<PluginFault>> {
    let is_installed = matches!(program.build, Build::Installed(_));
    if is_installed && let Err(defect) = snapshot.reads.headers.get(program)? {
        return Ok(Some(PluginFault::Defective(defect.clone())));
    }
    if !snapshot.is_executable(program)? {
        return Ok(Some(PluginFault::NotExecutable));
    }
    let is_noexec = || {
        let disk = snapshot.reads.disks.get(&program.path);
        disk.is_ok_and(|disk| disk.is_noexec)
    };
    Ok((is_installed && is_noexec()).then_some(PluginFault::OnNoexecMount))
}

/// Returns the problem with flannel's subnet file, if `config` reads one.
fn subnet_file_problem(
    snapshot: &Snapshot,
    config: &NetworkConfig,
) -> Result<Option<ChainProblem>> {
    let Some(path) = cni::subnet_file_path(config) else {
        return Ok(None);
    };
    let Some(text) = snapshot.text(&path)? else {
        return Ok(Some(ChainProblem::SubnetFileMissing(path)));
    };
    let error = SubnetFile::parse(&text).err();
    Ok(error.map(|error| ChainProblem::SubnetFileBroken(path, error)))
}
