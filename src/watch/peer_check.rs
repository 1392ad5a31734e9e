//! Runs the rounds that probe other nodes: the gate's while a probation is open, and the regular
//! ones that give findings and metrics.
//!
//! A round is a `Job`, so it never delays a repair. Only one runs at a time.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::jobs::Job;
use super::shared::Shared;
use crate::cni::Layout;
use crate::doctor::{self, Finding, FindingCode, Flanneld, peer_findings};
use crate::node::{self, Node};
use crate::peers::{
    self, Gate, NoPeerList, OpenProbation, PeerList, PeerResult, PeerState, PeerSurvey,
};
use crate::settings::{PeerCheck, WatchSettings};
use crate::state::Record;
use crate::sys::{Digest, parent};

/// The time between the gate's rounds.
const GATE_PERIOD: Duration = Duration::from_secs(1);
/// That time during a hold. It lets a peer's kernel, which rations its answers, keep up.
const HOLD_PERIOD: Duration = Duration::from_secs(3);
/// For this long after flanneld or the watcher has started, the regular rounds follow each other
/// after `EAGER_PERIOD`. So a node that is cut off says so within half a minute.
const EAGER_TIME: Duration = Duration::from_secs(20);
const EAGER_PERIOD: Duration = Duration::from_secs(5);
/// How long flanneld gets to add its peers before a regular round.
const TIME_TO_ADD_PEERS: Duration = Duration::from_secs(2);
/// The time between regular rounds while there are findings, so that a cure shows soon.
const RECHECK_PERIOD: Duration = Duration::from_secs(15);

/// Schedules the rounds, and turns their results into findings and input for the gate.
pub struct PeerChecker {
    node: Arc<Node>,
    shared: Arc<Shared>,
    layout: Layout,
    pub gate: Gate,
    /// The problems that two rounds in a row have found.
    pub findings: Vec<Finding>,
    pub coverage: PeerCoverage,
    /// Whether the latest round found nothing wrong, with an answer at full size.
    pub do_all_answer: bool,
    suspected: Suspected,
    /// The pod ranges of the peers that answered the latest round.
    answering: Vec<IpNet>,
    /// The peers that answered before flanneld's latest start, until any peer answers again.
    awaited: Vec<IpNet>,
    /// The path of flanneld's subnet file, as the latest round found it.
    pub subnet_path: Option<PathBuf>,
    /// That file's stamp, which changes each time that flanneld starts.
    pub subnet_stamp: Option<Digest>,
    /// When flanneld was last seen to start, or else when the watcher did.
    last_start: Instant,
    job: Option<Job<Round>>,
    /// When the latest round of each kind began.
    last_gate_round: Option<Instant>,
    last_regular_round: Option<Instant>,
    /// When the loop must wake for the peer check. `None` if it is off or a round is running.
    due: Option<Instant>,
}

/// How much the regular rounds can say about the traffic to other nodes.
#[derive(Clone, Debug, PartialEq)]
pub enum PeerCoverage {
    /// `PeerChecker::findings` holds all that is wrong.
    Checked,
    /// The rounds since flanneld's start have no result yet.
    NotYet,
    /// flanneld's subnet file has been missing since this moment.
    NoFlanneld(Instant),
    /// The peers cannot be checked here, for this reason.
    Impossible(String),
}

/// What a job hands back.
enum Round {
    ForGate(Box<OpenProbation>),
    Regular(Box<PeerSurvey>, Result<Vec<PeerResult>, NoPeerList>),
}

/// What the latest round found wrong. It is reported only if the next round finds it too.
#[derive(Default)]
struct Suspected {
    codes: Vec<FindingCode>,
    /// The pod ranges of the peers that were not reachable.
    peers: Vec<IpNet>,
}

impl Suspected {
    fn from_round(peer_list: &PeerList, results: &[PeerResult]) -> Self {
        let failing = results.iter().filter(|result| !is_reachable(result));
        Self {
            codes: peer_findings(peer_list, results, &Flanneld::Unknown)
                .iter()
                .map(|finding| finding.code)
                .collect(),
            peers: failing.map(|result| result.peer.range).collect(),
        }
    }
}

fn is_reachable(result: &PeerResult) -> bool {
    result.state() == PeerState::Reachable
}

impl PeerChecker {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>, layout: Layout) -> Self {
        Self {
            gate: Gate::new(node.clone()),
            node,
            shared,
            layout,
            findings: Vec::new(),
            coverage: PeerCoverage::NotYet,
            do_all_answer: false,
            suspected: Suspected::default(),
            answering: Vec::new(),
            awaited: Vec::new(),
            subnet_path: None,
            subnet_stamp: None,
            last_start: Instant::now(),
            job: None,
            last_gate_round: None,
            last_regular_round: None,
            due: None,
        }
    }

    /// Returns when the loop must wake for the peer check. A round that is running needs no
    /// deadline, because it wakes the loop when it ends.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.due
    }

    /// Collects the round that has finished, if any, and starts the next one if it is due.
    pub fn advance(&mut self, watching: &WatchSettings, record: Option<&Record>) {
        if self.gate.reload(watching.peer_check == PeerCheck::Gate) {
            // A round that began under another probation does not count.
            self.job = None;
            self.last_gate_round = None;
            self.last_regular_round = None;
        }
        self.due = None;
        if watching.peer_check == PeerCheck::Off {
            self.job = None;
            self.last_regular_round = None;
            self.coverage = PeerCoverage::Impossible("peer-check is off".into());
            return self.clear_results();
        }

        match Job::take_result(&mut self.job) {
            Some(Ok(Round::ForGate(after))) => {
                self.follow_subnet_file(after.subnet_file.clone());
                self.gate.apply_round(*after);
            }
            Some(Ok(Round::Regular(survey, results))) => self.record_round(*survey, results),
            Some(Err(error)) => self.cannot_check(error.message),
            None if self.job.is_some() => return,
            None => {}
        }
        self.notice_start_of_flanneld();

        let now = Instant::now();
        let (for_gate, regular) = (
            self.gate_round_due(now),
            self.regular_round_due(now, watching),
        );
        self.due = for_gate.into_iter().chain(regular).min();
        if self.due.is_some_and(|due| due <= now) {
            if self.due == for_gate {
                self.start_gate_round(record.cloned());
            } else {
                self.start_regular_round(record.cloned());
            }
            self.due = None;
        }
    }

    /// Takes over the subnet file's path and stamp from a round, if that path is new to us.
    fn follow_subnet_file(&mut self, (path, stamp): (Option<PathBuf>, Option<Digest>)) {
        if self.subnet_path != path {
            self.subnet_path = path;
            self.subnet_stamp = stamp;
        }
    }

    /// Brings the next rounds forward if flanneld has written its subnet file again.
    fn notice_start_of_flanneld(&mut self) {
        let stamp = peers::subnet_file_stamp(&self.node, self.subnet_path.as_ref());
        if std::mem::replace(&mut self.subnet_stamp, stamp) != stamp {
            self.last_start = Instant::now();
            self.awaited.append(&mut self.answering);
            self.last_gate_round = None;
            self.coverage = PeerCoverage::NotYet;
        }
    }

    /// Returns when the gate's next round is due, or `None` if no probation is open.
    fn gate_round_due(&self, now: Instant) -> Option<Instant> {
        self.gate.open()?;
        let period = match self.gate.hold_message() {
            Some(_) => HOLD_PERIOD,
            None => GATE_PERIOD,
        };
        Some(self.last_gate_round.map_or(now, |began| began + period))
    }

    /// Returns when the next regular round is due. There is none while the gate is about to decide,
    /// since it would hold the gate up, and use up answers that a firewall rations.
    fn regular_round_due(&self, now: Instant, watching: &WatchSettings) -> Option<Instant> {
        let is_gate_deciding = self.gate.open().is_some()
            && self.gate.awaits_flanneld_since().is_none()
            && self.gate.hold_message().is_none();
        if is_gate_deciding {
            return None;
        }
        let Some(began) = self.last_regular_round else {
            // flanneld usually starts within moments, and the gate must see that at once.
            let since = self.gate.awaits_flanneld_since();
            return Some(since.map_or(now, |since| since + EAGER_PERIOD));
        };
        let due = if began < self.last_start {
            self.last_start + TIME_TO_ADD_PEERS
        } else if began < self.last_start + EAGER_TIME {
            began + EAGER_PERIOD
        } else if self.findings.is_empty() {
            began + watching.resync
        } else {
            began + RECHECK_PERIOD
        };
        Some(due.min(began + watching.resync))
    }

    fn start_gate_round(&mut self, record: Option<Record>) {
        let Some(open) = self.gate.open().cloned() else {
            return;
        };
        let (node, layout) = (self.node.clone(), self.layout.clone());
        self.last_gate_round = Some(Instant::now());
        self.job = Some(Job::start(&self.shared, move |_| {
            let errors = || doctor::errors_for_gate(&node, record.clone(), &layout);
            let after = open.run_round(&node, record.clone(), &errors);
            Ok(Round::ForGate(Box::new(after)))
        }));
    }

    fn start_regular_round(&mut self, record: Option<Record>) {
        let node = self.node.clone();
        self.last_regular_round = Some(Instant::now());
        self.job = Some(Job::start(&self.shared, move |_| {
            let survey = PeerSurvey::take(&node, record);
            let list = survey.list.as_ref().map_err(Clone::clone);
            let results = list.and_then(|list| Ok(peers::probe_and_ping_peers(&list.to_probe())?));
            Ok(Round::Regular(Box::new(survey), results))
        }));
    }

    /// Updates the metrics, the findings and the coverage from a regular round.
    fn record_round(&mut self, survey: PeerSurvey, results: Result<Vec<PeerResult>, NoPeerList>) {
        self.follow_subnet_file((survey.subnet_path, survey.subnet_stamp));
        let (peer_list, mut results) = match (survey.list, results) {
            (Ok(peer_list), Ok(results)) => (peer_list, results),
            (Err(NoPeerList::NoSubnetFile), _) if self.is_subnet_file_awaited() => {
                self.coverage = PeerCoverage::NoFlanneld(self.last_start);
                return self.clear_results();
            }
            (Err(reason), _) | (_, Err(reason)) => return self.cannot_check(reason.to_string()),
        };
        self.weigh_silence(&mut results);
        let obstacle = doctor::why_probes_prove_nothing(&results);
        if let Some(reason) = obstacle {
            self.cannot_check(reason.into());
        }
        self.do_all_answer = doctor::do_all_peers_answer(&peer_list, &results);
        self.shared.metrics.set_peers(&results);
        if !results.is_empty() && results.iter().all(is_reachable) {
            self.gate.note_all_peers_answer();
        }

        // A peer's failure counts once that same peer has failed in two rounds in a row. A finding,
        // such as one about the kernel's tables, counts once both rounds have its code.
        let suspected = Suspected::from_round(&peer_list, &results);
        let earlier = std::mem::replace(&mut self.suspected, suspected);
        let is_confirmed = |result: &&PeerResult| {
            is_reachable(result) || earlier.peers.contains(&result.peer.range)
        };
        let confirmed = Vec::from_iter(results.iter().filter(is_confirmed).cloned());
        self.findings = peer_findings(&peer_list, &confirmed, &Flanneld::Unknown);
        self.findings
            .retain(|finding| earlier.codes.contains(&finding.code));

        if obstacle.is_none() {
            let is_first_result = self.coverage != PeerCoverage::Checked;
            let is_in_doubt = self.findings.is_empty() && !self.suspected.codes.is_empty();
            self.coverage = if is_first_result && is_in_doubt {
                PeerCoverage::NotYet
            } else {
                PeerCoverage::Checked
            };
        }
    }

    /// Lets silence count in `results` if all peers have fallen silent with flanneld's start. Their
    /// earlier answers show that no firewall is to blame.
    fn weigh_silence(&mut self, results: &mut [PeerResult]) {
        let answering = results.iter().filter(|result| result.reach.answers());
        self.answering = answering.map(|result| result.peer.range).collect();
        if !self.answering.is_empty() {
            self.awaited.clear();
        }
        for result in results {
            result.silence_counts |= self.awaited.contains(&result.peer.range);
        }
    }

    /// Returns true if the subnet file is missing from a directory that we can see.
    fn is_subnet_file_awaited(&self) -> bool {
        let sees = |dir| matches!(node::stat(&self.node.root, dir), Ok(Some(_)));
        let dir = self.subnet_path.as_deref().map(parent);
        self.subnet_stamp.is_none() && dir.is_some_and(sees)
    }

    /// Notes that the peers cannot be checked, and logs each such reason once.
    fn cannot_check(&mut self, reason: String) {
        let coverage = PeerCoverage::Impossible(reason.clone());
        if self.coverage != coverage {
            tracing::info!("other nodes are not checked: {reason}");
            self.coverage = coverage;
        }
        self.clear_results();
    }

    /// Clears the findings and the metrics, for when the peers are not being checked.
    fn clear_results(&mut self) {
        self.findings.clear();
        self.do_all_answer = false;
        self.suspected = Suspected::default();
        self.shared.metrics.set_peers(&[]);
    }
}
