//! What `doctor` reports, as the public JSON and as text.

use serde::Serialize;

use super::finding::{Finding, Note, Severity};
use super::remedy::measure_again;
use crate::install::refusal_line;
use crate::node::{RuntimeSource, RuntimeSummary};
use crate::peers::GateStatus;
use crate::sys::text::list;

/// Everything that `doctor` reports. The fields are the public JSON, unless serde skips them.
#[derive(Default, Serialize)]
pub struct DoctorReport {
    /// True if there is no finding, not even a warning.
    pub healthy: bool,
    /// Why the latest settings are not in force, if they were refused.
    pub refused: Option<String>,
    #[serde(flatten)]
    pub gate: GateStatus,
    pub runtime: RuntimeSummary,
    /// The directory from which the runtime loads configs.
    pub conf_dir: String,
    /// The directories in which the runtime looks for plugins.
    pub bin_dirs: Vec<String>,
    pub configs: Vec<ConfigView>,
    pub runtimes: Vec<RuntimeView>,
    /// The plugins that the active networks need, each listed once.
    pub chain: Vec<PluginView>,
    pub findings: Vec<Finding>,
    pub notes: Vec<Note>,
    pub checked: Vec<&'static str>,
    /// What could not be checked, each with the reason.
    pub not_checked: Vec<String>,
    pub measured: MeasuredTraffic,
    /// Whether the configs could be read and judged.
    #[serde(skip)]
    pub has_checked_configs: bool,
    /// Whether pods' calls failed for a reason that may be no fault.
    #[serde(skip)]
    pub has_unexplained_failure: bool,
    /// The parts of the firewall that could not be read for some address family.
    #[serde(skip)]
    pub unread_firewall_parts: Vec<FirewallPart>,
}

/// A part of the firewall, as the lists of what was and was not checked name it.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum FirewallPart {
    #[strum(serialize = "the firewall's INPUT and OUTPUT rules")]
    InputAndOutput,
    #[strum(serialize = "the firewall's FORWARD policy")]
    Forward,
    #[strum(serialize = "masquerading")]
    Masquerading,
}

/// What real packets showed.
#[derive(Default, Serialize)]
pub struct MeasuredTraffic {
    /// Whether packets were sent from a running pod, and not only from the node.
    pub from_pod: bool,
    /// What the packets reached, in short phrases such as "2 of 2 peers at 1450 bytes".
    pub passed: Vec<String>,
}

/// One file in the runtime's conf dir: its network and plugin types, or why it is not valid.
#[derive(Serialize)]
pub struct ConfigView {
    pub name: String,
    pub network: Option<String>,
    pub types: Vec<String>,
    pub error: Option<String>,
}

/// The config that one runtime would use.
#[derive(Serialize)]
pub struct RuntimeView {
    pub name: String,
    /// The file's name, or `None` if the runtime would load no config.
    pub config: Option<String>,
    /// Why the runtime chooses that config, or none.
    pub reason: String,
    /// Whether this runtime is known to run the node's pods.
    #[serde(skip)]
    pub is_live: bool,
}

/// One plugin that a network needs, as the runtime would find it.
#[derive(Serialize)]
pub struct PluginView {
    pub name: String,
    /// Why the plugin is needed, such as "named in the config".
    pub reason: String,
    /// `None` if the plugin was not found.
    pub path: Option<String>,
    pub version: Option<String>,
    /// The CNI versions that the plugin supports. `None` if it was not asked, or gave no answer.
    pub cni_versions: Option<Vec<String>>,
}

/// Renders the report as text, in the order in which an operator needs it: one line on whether pods
/// work, each cause with its remedy, what follows from those, and then the details. The lists of
/// configs, plugins and checks are shown only if `is_verbose`.
pub fn report_lines(report: &DoctorReport, is_verbose: bool) -> Vec<String> {
    let mut paragraphs = vec![vec![headline(report)]];
    let (effects, causes): (Vec<&Finding>, Vec<&Finding>) = report
        .findings
        .iter()
        .partition(|finding| finding.remedy == measure_again());
    for (number, finding) in (1..).zip(causes) {
        let (severity, code) = (finding.severity, finding.code);
        paragraphs.push(vec![
            format!("{number}. {severity} [{code}] {}", finding.evidence),
            format!("   {}", finding.remedy),
        ]);
    }
    if !effects.is_empty() {
        let describe = |finding: &&Finding| {
            format!(
                "-  {} [{}] {}",
                finding.severity, finding.code, finding.evidence
            )
        };
        let heading =
            "These follow from the above. After the remedies, run `cni-installer doctor` again.";
        paragraphs.push(
            [heading.into()]
                .into_iter()
                .chain(effects.iter().map(describe))
                .collect(),
        );
    }

    let mut remarks = Vec::from_iter(report.refused.as_deref().map(refusal_line));
    remarks.extend(report.gate.line());
    remarks.extend(report.notes.iter().map(|note| ("Note", note.text.clone())));
    paragraphs.push(align_labels(remarks));
    paragraphs.push(align_labels(detail_rows(report, is_verbose)));

    paragraphs.retain(|paragraph| !paragraph.is_empty());
    paragraphs.join(&String::new())
}

/// Returns the first line: whether pods work, the number of findings, and what was measured.
///
/// Only packets from a pod show that pods work. Without them, the line says only that no fault was
/// found.
fn headline(report: &DoctorReport) -> String {
    let count = |severity| {
        let of_severity = report
            .findings
            .iter()
            .filter(|finding| finding.severity == severity);
        match of_severity.count() {
            0 => None,
            1 => Some(format!("1 {severity}")),
            count => Some(format!("{count} {severity}s")),
        }
    };
    let (errors, warnings) = (count(Severity::Error), count(Severity::Warning));
    let measured = &report.measured;

    let verdict = if errors.is_some() {
        "Pod networking is broken here"
    } else if report.has_unexplained_failure {
        "Some calls from pods fail, and no cause was found on this node"
    } else if measured.from_pod && !measured.passed.is_empty() {
        "Pods work here"
    } else if report.has_checked_configs {
        "Nothing was found that stops pods here"
    } else {
        "Too little could be read to tell whether pods work here"
    };
    let tally = match list(errors.iter().chain(&warnings)) {
        counts if counts.is_empty() => counts,
        counts => format!(" ({counts})"),
    };
    let reached = list(&measured.passed);
    let evidence = match (measured.from_pod, reached.is_empty()) {
        (true, false) => format!("Probes from a pod passed: {reached}"),
        (true, true) => "No probe from a pod passed".into(),
        (false, false) => {
            format!("No pod's traffic was measured; probes from the node passed: {reached}")
        }
        (false, true) => "No pod's traffic was measured".into(),
    };
    format!("{verdict}{tally}. {evidence}.")
}

/// Returns the label and text of each row in the last paragraph: the runtime, configs and plugins,
/// and what was and was not checked.
fn detail_rows(report: &DoctorReport, is_verbose: bool) -> Vec<(&'static str, String)> {
    let mut details = Vec::new();
    if report.runtime.source != RuntimeSource::Unknown {
        // A finding has the runtime's words already.
        let source = RuntimeSummary {
            message: None,
            ..report.runtime.clone()
        };
        details.push(("Runtime", source.to_string()));
    }
    details.extend(
        runtime_choices(report)
            .into_iter()
            .map(|choice| ("Runtime", choice)),
    );
    if is_verbose && !report.configs.is_empty() {
        let configs = list(report.configs.iter().map(describe_config));
        details.push(("Configs", format!("in {}: {configs}", report.conf_dir)));
    }
    if is_verbose && !report.chain.is_empty() {
        let (dirs, plugins) = (&report.bin_dirs, report.chain.iter().map(describe_plugin));
        details.push(("Plugins", format!("in {}: {}", list(dirs), list(plugins))));
    }
    if is_verbose && !report.checked.is_empty() {
        details.push(("Checked", list(&report.checked)));
    }
    let skipped = report.not_checked.iter();
    details.extend(skipped.map(|reason| ("Not checked", reason.clone())));
    details
}

/// Says which config the runtime uses. That takes one line, unless the live runtime is unknown and
/// the candidates would choose differently.
fn runtime_choices(report: &DoctorReport) -> Vec<String> {
    let describe = |name: &str, verb: &str, choice: &RuntimeView| match &choice.config {
        Some(config) => format!("{name} {verb} {config}"),
        None => format!("{name} {verb} no config: {}", choice.reason),
    };
    let all = &report.runtimes;
    if let Some(live) = all.iter().find(|runtime| runtime.is_live) {
        return vec![describe(&live.name, "uses", live)];
    }
    match all.first() {
        Some(first) if all.iter().all(|runtime| runtime.config == first.config) => {
            vec![describe("unknown; any", "would use", first)]
        }
        _ => all
            .iter()
            .map(|runtime| describe(&runtime.name, "would use", runtime))
            .collect(),
    }
}

fn describe_config(config: &ConfigView) -> String {
    match (&config.network, &config.error) {
        (Some(network), _) => format!("{} (network {network})", config.name),
        (None, Some(error)) => format!("{} ({error})", config.name),
        (None, None) => config.name.clone(),
    }
}

fn describe_plugin(plugin: &PluginView) -> String {
    match (&plugin.path, &plugin.version) {
        (None, _) => format!("{} (not found)", plugin.name),
        (Some(_), Some(version)) => format!("{} {version}", plugin.name),
        (Some(_), None) => plugin.name.clone(),
    }
}

/// Formats each row as `Label: text`, with the texts in one column.
fn align_labels(rows: Vec<(&str, String)>) -> Vec<String> {
    rows.into_iter()
        .map(|(label, text)| format!("{:12} {text}", format!("{label}:")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::FindingCode;
    use crate::doctor::remedy::install;

    #[test]
    fn the_first_line_claims_no_more_than_was_measured() {
        let say = |codes: &[FindingCode], from_pod, passed: &[&str]| {
            let finding = |code: &FindingCode| Finding::new(*code, String::new(), install().into());
            let passed = passed.iter().map(ToString::to_string).collect();
            headline(&DoctorReport {
                findings: codes.iter().map(finding).collect(),
                has_checked_configs: true,
                measured: MeasuredTraffic { from_pod, passed },
                ..DoctorReport::default()
            })
        };
        assert_eq!(
            [
                say(&[], true, &["pod a reaches its gateway", "2 of 2 peers"]),
                say(&[FindingCode::Drift], true, &["pod a reaches its gateway"]),
                say(&[], false, &["2 of 2 peers"]),
                say(&[], true, &[]),
                say(
                    &[FindingCode::PathMtu, FindingCode::Drift],
                    true,
                    &["pod a reaches its gateway"]
                ),
                headline(&DoctorReport::default()),
            ],
            [
                "Pods work here. Probes from a pod passed: pod a reaches its gateway, 2 of 2 peers.",
                "Pods work here (1 warning). Probes from a pod passed: pod a reaches its gateway.",
                "Nothing was found that stops pods here. No pod's traffic was measured; probes from the node passed: 2 of 2 peers.",
                "Nothing was found that stops pods here. No probe from a pod passed.",
                "Pod networking is broken here (1 error, 1 warning). Probes from a pod passed: pod a reaches its gateway.",
                "Too little could be read to tell whether pods work here. No pod's traffic was measured.",
            ]
        );
    }
}
