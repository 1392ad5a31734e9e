//! Which config each runtime uses, and what is wrong in the conf dir.

use super::exam::Exam;
use super::finding::{Code, Severity, disable, quoted};
use super::report::{Choice, ConfigView};
use crate::cni::config::NetworkConfig;
use crate::cni::multus::Multus;
use crate::model::generation::Rules;
use crate::model::names::base_name;
use crate::observe::configs;
use crate::observe::observation::{ConfigFile, Reading};
use crate::plan::standing::{Judge, Standing};
use crate::sys::file;
use crate::text;

impl Exam<'_> {
    pub(super) fn check_configs(&mut self) {
        let Some(files) = self.checked("the configs", configs::load_order(self.node, &self.conf_dir)) else { return };
        self.report.configs = files.iter().map(view).collect();
        if let Some(file) = files.iter().find(|file| matches!(file.reading, Reading::Unreadable(_))) {
            return self
                .report
                .not_checked
                .push(format!("the configs and their plugins: {} may not be read; run as root", file.path.display()));
        }
        self.report.runtimes = vec![containerd_choice(&files), self.crio_choice(&files)];
        let Some(first) = files.first() else { return self.find_no_config() };
        let ours = self.ours(&files);
        for file in &files {
            self.check_validity(file, file.path == first.path);
        }

        // Multus and a mesh's copy hand pods on to our config, so its plugins count too.
        let mut in_use: Vec<&NetworkConfig> = files.iter().find_map(|file| file.valid()).into_iter().collect();
        let recorded = self.installed.and_then(|installed| Some((*installed.published_conflist()?.1.network).clone()));
        // While our file is missing, the config in use is not the one that pods should be on.
        let in_use_is_meant = |config: &&&NetworkConfig| recorded.is_none() || Multus::of(config).is_some();
        let mut intended: Vec<&str> =
            in_use.iter().filter(in_use_is_meant).copied().chain(&recorded).map(NetworkConfig::name).collect();
        if let Some((file, config)) = ours {
            let fronts = self.check_order(&files, file, config);
            intended =
                fronts.into_iter().chain([recorded.as_ref().unwrap_or(config)]).map(NetworkConfig::name).collect();
            in_use.extend(Some(config).filter(|config| !in_use.contains(config)));
        }
        for config in in_use {
            let whole = self.with_subdirectory(config);
            self.check_plugins(&whole);
            self.check_subnet_file(&whole);
        }
        if !intended.is_empty() {
            self.check_pods(&intended);
        }
    }

    /// The config that is meant to win: the recorded one or, on a node that we did not install, flannel's.
    fn ours<'f>(&self, files: &'f [ConfigFile]) -> Option<(&'f ConfigFile, &'f NetworkConfig)> {
        let mut valid = files.iter().filter_map(|file| Some((file, file.valid()?)));
        match self.installed.and_then(|installed| installed.published_conflist()) {
            Some((path, _)) => valid.find(|(file, _)| file.name() == base_name(path)),
            None => valid
                .filter(|(file, config)| file.is_list() && config.flannel().is_some())
                .min_by_key(|(file, _)| !file.name().contains("flannel")),
        }
    }

    fn find_no_config(&mut self) {
        let mut evidence =
            format!("{} holds no .conf, .conflist or .json file, so the node is NotReady", self.conf_dir.display());
        let mut remedy = "cni-installer install  # or start your CNI's DaemonSet".to_owned();
        if let Some(file) = self
            .installed
            .and_then(|installed| installed.waits_for.as_ref().filter(|file| !self.node.has_content(file)))
        {
            evidence += &format!("; ours waits for {}", file.display());
            remedy = super::pods::FLANNELD_LOGS.into();
        }
        self.find(Code::NoConfig, evidence, remedy);
    }

    fn check_validity(&mut self, file: &ConfigFile, is_first: bool) {
        let Reading::Invalid(reason) = &file.reading else { return };
        let evidence = format!("{} {reason}", file.path.display());
        let is_misnamed = !file.is_list()
            && file::read(&self.root.follow(&file.path))
                .is_ok_and(|bytes| NetworkConfig::load_foreign(&bytes, true, "").is_ok());
        if is_misnamed {
            let renamed = file.path.with_extension("conflist");
            let remedy = if self.root.entry(&renamed).exists() {
                disable(&file.path)
            } else {
                format!("mv {} {}", quoted(&file.path), quoted(renamed))
            };
            self.find(Code::ListUnderConfName, evidence, remedy);
            if let (Some(finding), false) = (self.report.findings.last_mut(), is_first) {
                finding.severity = Severity::Warning;
            }
        } else if is_first {
            self.find(
                Code::BrokenConfig,
                format!("{evidence}; it sorts first, so containerd loads no network"),
                disable(&file.path),
            );
        }
    }

    /// Returns the configs that stand ahead of ours and lead to it.
    fn check_order<'f>(
        &mut self,
        files: &'f [ConfigFile],
        ours: &ConfigFile,
        config: &NetworkConfig,
    ) -> Vec<&'f NetworkConfig> {
        let rules = Rules {
            keep_chained: self.installed.map(|installed| installed.rules.keep_chained.clone()).unwrap_or_default(),
            ..Rules::default()
        };
        let (own, _) = crate::cni::chain::split(config, None, &rules.keep_chained);
        let judge = Judge {
            name: &ours.name(),
            config: &own,
            rules: &rules,
            is_installed: &|name| self.resolve(name).next().is_some(),
            was_ours: &|_| false,
        };
        let standings = judge.standings(&files.iter().collect::<Vec<_>>());
        let mut fronts = Vec::new();
        for (file, standing) in files.iter().zip(standings) {
            let Some(other) = file.valid() else { continue };
            let path = file.path.display();
            if standing == Standing::Front {
                fronts.push(other);
            } else if file.name() < ours.name()
                && (fronts.is_empty() || fronts.iter().any(|front| Multus::of(front).is_some()))
            {
                let evidence =
                    format!("{path} sorts ahead of {}, so new pods join its network {:?}", ours.name(), other.name());
                self.find(Code::ShadowedConfig, evidence, disable(&file.path));
            } else if file.name() > ours.name() && other.types().any(|name| matches!(name, "bridge" | "ptp")) {
                let evidence = format!(
                    "{path} waits behind {}; whenever that is missing, pods join the node-local network {:?}",
                    ours.name(),
                    other.name()
                );
                self.find(Code::FallbackConfig, evidence, disable(&file.path));
            }
        }
        fronts
    }

    /// The chain with what libcni 1.3 appends from `<conf dir>/<network name>/`.
    fn with_subdirectory(&mut self, config: &NetworkConfig) -> NetworkConfig {
        let mut whole = config.clone();
        let appended = self.checked("the network's subdirectory", configs::appended(self.node, &self.conf_dir, config));
        for (path, plugin) in appended.unwrap_or_default() {
            match plugin {
                Ok(plugin) => whole.plugins.push(plugin),
                Err(reason) => {
                    let evidence =
                        format!("{} {reason}, which fails the config in libcni 1.3 and later", path.display());
                    self.find(Code::BrokenSubdirectory, evidence, disable(&path));
                }
            }
        }
        whole
    }

    fn crio_choice(&self, files: &[ConfigFile]) -> Choice {
        let is_usable = |file: &ConfigFile| {
            file.valid().is_some_and(|config| config.types().all(|name| self.resolve(name).next().is_some()))
        };
        let place = files.iter().position(is_usable);
        let skipped = text::first_few(files.iter().take(place.unwrap_or(files.len())).map(|file| file.name()));
        let reason = match place {
            _ if files.is_empty() => "there is no config".into(),
            Some(0) => "it is the first valid config whose plugins are installed".into(),
            _ => format!("it skips what is invalid or names a missing plugin ({skipped})"),
        };
        Choice { name: "CRI-O", config: place.and_then(|place| files.get(place)).map(|file| file.name()), reason }
    }
}

fn containerd_choice(files: &[ConfigFile]) -> Choice {
    let (config, reason) = match files.first() {
        None => (None, "there is no config".into()),
        Some(first) if first.valid().is_none() => {
            (None, format!("{} sorts first and is invalid, and it tries no other", first.name()))
        }
        Some(first) => (Some(first.name()), "it sorts first, and plugins are not checked".into()),
    };
    Choice { name: "containerd", config, reason }
}

fn view(file: &ConfigFile) -> ConfigView {
    let config = file.valid();
    ConfigView {
        name: file.name(),
        network: config.map(|config| config.name().into()),
        types: config.iter().flat_map(|config| config.types()).map(str::to_owned).collect(),
        error: file.fault(),
    }
}
