//! Reads what each command says of a node into values that can be compared.

use std::collections::BTreeMap;

use super::scene::Runtime;
use crate::support::*;

/// The findings that follow from which config is live, which the watcher must share with `doctor`.
pub const SELECTION_CODES: [&str; 4] = [
    "shadowed-config",
    "broken-config",
    "no-config",
    "plugin-missing",
];

const CRIO_KEY: &str = "cni_default_network in";

pub struct Status {
    pub live: Option<String>,
    pub shadow: Option<String>,
    /// The state of each file that has drifted, by its path.
    pub drift: BTreeMap<String, String>,
}

impl Status {
    pub fn of(node: &Node) -> Self {
        let ran = node.run("status");
        let (paths, states) = (ran.each("files", "path"), ran.each("files", "state"));
        let drift: BTreeMap<String, String> = paths
            .into_iter()
            .zip(states)
            .filter(|(_, state)| *state != "ok")
            .map(|(path, state)| (path.into(), state.into()))
            .collect();
        assert_eq!(ran.json["in_sync"], drift.is_empty(), "{}", ran.stdout);

        // Only the text names the file.
        let shadow = (ran.json["shadowed"] == true).then(|| {
            let text = Ran::of(&mut node.command("status")).stdout;
            shadow_in(&text).expect(&text)
        });
        Self {
            live: ran.json["active_config"].as_str().map(String::from),
            shadow,
            drift,
        }
    }
}

pub struct Doctor(pub Ran);

impl Doctor {
    pub fn of(node: &Node) -> Self {
        Self(node.run("doctor"))
    }

    pub fn evidence(&self, code: &str) -> Vec<&str> {
        let codes = self.0.each("findings", "code").into_iter();
        codes
            .zip(self.0.each("findings", "evidence"))
            .filter(|(found, _)| *found == code)
            .map(|(_, evidence)| evidence)
            .collect()
    }

    pub fn live(&self, runtime: Runtime) -> Option<String> {
        let name = match runtime {
            Runtime::CriO { .. } => "CRI-O",
            _ => "containerd",
        };
        let choices = self.0.json["runtimes"].as_array().unwrap();
        let choice = choices
            .iter()
            .find(|choice| choice["name"] == name)
            .expect(name);
        choice["config"].as_str().map(String::from)
    }

    /// The first file that it blames for keeping pods from ours.
    pub fn shadow(&self, runtime: Runtime) -> Option<String> {
        let mut blamed = self.evidence("shadowed-config");
        // An invalid config that stops containerd has a code of its own.
        if matches!(runtime, Runtime::Containerd | Runtime::NoneFound)
            && self.live(runtime).is_none()
        {
            blamed.extend(self.evidence("broken-config"));
        }
        blamed.into_iter().filter_map(first_config_in).min()
    }
}

/// The file of which a run warns that it shadows ours.
pub fn shadow_of_run(ran: &Ran) -> Option<String> {
    let kinds = ran.each("warnings", "kind").into_iter();
    let (_, message) = kinds
        .zip(ran.each("warnings", "message"))
        .find(|(kind, _)| ["shadowed", "other-default-network"].contains(kind))?;
    Some(first_config_in(message).expect(message))
}

/// The file that the last line about shadowing names, in a log or other text.
pub fn shadow_in(text: &str) -> Option<String> {
    text.lines()
        .rev()
        .filter(|line| {
            line.contains("shadows it") || line.starts_with("Shadowed") || line.contains(CRIO_KEY)
        })
        .find_map(first_config_in)
}

/// The name of the first config that a text mentions, other than ours. It may be CRI-O's settings
/// file.
fn first_config_in(text: &str) -> Option<String> {
    text.split([' ', '/', ',', ';', ':', '"'])
        .find(|word| *word != OURS && (word.ends_with(".conf") || word.ends_with(".conflist")))
        .map(String::from)
}
