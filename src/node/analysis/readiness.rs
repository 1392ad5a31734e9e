//! What the running runtime says of its network, and where our knowledge of the runtime comes from.

use std::fmt;
use std::rc::Rc;

use serde::Serialize;
use strum::VariantNames;

use super::Analysis;
use crate::cni::Masks;
use crate::node::snapshot::{ConfigFile, LoadedNetwork, RuntimeKind};
use crate::sys::{Result, text};

/// Whether the runtime would give a new pod a network, by its own word. "Ready" means that it has
/// loaded a config, and not that the config works.
#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    /// The runtime has not answered.
    Unknown,
    Ready,
    /// It is ready, but has loaded something else than the conf dir holds now.
    OutOfDate,
    /// The text is its own reason, with the values of our variables hidden. It may still quote a
    /// config, so it is for root alone.
    NotReady(String),
}

/// Which runtime runs the pods, and how we know. The fields are the public JSON.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RuntimeSummary {
    pub name: Option<String>,
    /// The release, if the runtime has answered.
    pub version: Option<String>,
    pub source: RuntimeSource,
    /// The socket that has answered, or else the settings file.
    pub path: Option<String>,
    /// Why the source is not the socket.
    pub why_not_asked: Option<String>,
    pub ready: Option<bool>,
    /// The runtime's own reason for not being ready.
    pub message: Option<String>,
}

/// Where our knowledge of the runtime comes from. The variants' names are public.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RuntimeSource {
    Socket,
    Settings,
    #[default]
    Unknown,
}

impl Analysis {
    /// Returns what the runtime says of its network. This is about the node as it is, so it means
    /// nothing for the snapshot of a planned change.
    pub fn readiness(&self) -> Result<Readiness> {
        let runtime = self.runtime()?;
        let Some(reply) = runtime.reply() else {
            return Ok(Readiness::Unknown);
        };
        if let Some(complaint) = &reply.complaint {
            let mut masks = Masks::default();
            for generation in self.generation.iter().chain(self.snapshot.stored.current()) {
                generation.add_masks(&mut masks);
            }
            return Ok(Readiness::NotReady(text::excerpt(&masks.apply(complaint))));
        }
        let Some(cni) = &reply.cni else {
            return Ok(Readiness::Ready);
        };
        let files = &self.loaded_configs()?.files;
        let due = &files[..files.len().min(runtime.max_configs)];
        let mut pairs = due.iter().zip(&cni.loaded);
        let is_current = due.len() == cni.loaded.len()
            && pairs.all(|(file, network)| self.may_come_from(network, file));
        Ok(if is_current {
            Readiness::Ready
        } else {
            Readiness::OutOfDate
        })
    }

    /// Returns the config that pods get: the one that the runtime says it has loaded, or else the
    /// one that it should load. The inner error says why there is none.
    pub fn active_config(&self) -> Result<std::result::Result<Rc<ConfigFile>, String>> {
        let (runtime, selection) = (self.runtime()?, self.loaded_configs()?);
        let predicted = selection.loaded.first().cloned();
        let Some(cni) = runtime.reply().and_then(|reply| reply.cni.as_ref()) else {
            return Ok(predicted.ok_or_else(|| selection.reason.clone()));
        };
        Ok(match cni.loaded.first() {
            Some(network) => {
                let mut files = selection.files.iter();
                let file = files.find(|file| self.may_come_from(network, file));
                let reason = "it has loaded one that is no longer in its conf dir";
                file.cloned().ok_or_else(|| reason.into())
            }
            None if predicted.is_some() => Err("it says that it has loaded none".into()),
            None => Err(selection.reason.clone()),
        })
    }

    /// Returns true if the runtime may have loaded `network` from `file` as it is now. What cannot
    /// be compared counts as equal.
    fn may_come_from(&self, network: &LoadedNetwork, file: &ConfigFile) -> bool {
        match (network.digest, self.snapshot.digest(&file.path)) {
            (Some(loaded), Ok(Some(on_disk))) if file.is_list() => loaded == on_disk,
            _ => file
                .valid()
                .is_none_or(|config| config.name() == network.name),
        }
    }

    /// Says which runtime runs the pods, how we know, and whether it is ready.
    pub fn runtime_summary(&self) -> Result<RuntimeSummary> {
        let mut summary = self.runtime_source()?;
        let readiness = self.readiness()?;
        summary.ready = (readiness != Readiness::Unknown).then_some(true);
        if let Readiness::NotReady(words) = readiness {
            (summary.ready, summary.message) = (Some(false), Some(words));
        }
        Ok(summary)
    }

    /// Says which runtime runs the pods and how we know, but not whether it is ready.
    pub fn runtime_source(&self) -> Result<RuntimeSummary> {
        let detected = self.detected_runtime()?;
        let runtime = &detected.runtime;
        let socket = runtime.socket.display();
        let (source, path) = match runtime.reply() {
            Some(_) => (RuntimeSource::Socket, &runtime.socket),
            None if runtime.file.as_os_str().is_empty() => return Ok(RuntimeSummary::default()),
            None => (RuntimeSource::Settings, &runtime.file),
        };
        let problem = match runtime.kind {
            RuntimeKind::Nomad => None,
            _ => runtime.socket_state.problem(),
        };
        Ok(RuntimeSummary {
            name: Some(runtime.kind.to_string()),
            version: runtime.reply().map(|reply| reply.version.clone()),
            source,
            path: Some(path.display().to_string()),
            why_not_asked: problem.map(|problem| format!("{socket} {problem}")),
            ..RuntimeSummary::default()
        })
    }
}

impl fmt::Display for RuntimeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(name), Some(path)) = (&self.name, &self.path) else {
            return f.write_str(
                "unknown, since no socket or settings file shows which one runs the pods",
            );
        };
        match &self.version {
            Some(version) => write!(f, "{name} {version}, asked on {path}")?,
            None => write!(f, "{name}, going by {path}")?,
        }
        if let Some(reason) = &self.why_not_asked {
            write!(f, ", since {reason}")?;
        }
        match (self.ready, &self.message) {
            (_, Some(words)) => write!(f, "; it is not ready: {words}"),
            (Some(true), _) => f.write_str("; it is ready"),
            _ => Ok(()),
        }
    }
}
