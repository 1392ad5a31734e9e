//! What only a program or a probe can tell. That is too slow to find out under the lock, so a
//! judgement that lacks an answer goes on without it, and is provisional.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::part::Part;
use super::trial::Trial;
use crate::model::digest::Digest;
use crate::model::firewall::Firewall;
use crate::model::network::Family;
use crate::model::peer::{Peer, Sighting};
use crate::model::program::{Answer, Build, Program};
use crate::model::traffic::{Discards, Namespaces, PodAims, PodReplies};
use crate::model::verdict::Verdict;
use crate::model::version::Version;

#[derive(Clone, Debug, Default)]
pub struct Answers {
    pub versions: Part<Program, Answer>,
    /// The release that a plugin names when it is run with no command.
    pub releases: Part<Program, Option<Version>>,
    pub containerd_release: Part<(), Option<Version>>,
    pub firewalls: Part<Family, Firewall>,
    /// Whether the `nat` table of iptables has a chain.
    pub nat_chains: Part<(Family, String), bool>,
    pub sightings: Part<Vec<Peer>, Vec<Sighting>>,
    /// By the peers that are probed again.
    pub discards: Part<Vec<Peer>, Discards>,
    /// By the paths that libcni has noted.
    pub namespaces: Part<Vec<PathBuf>, Namespaces>,
    pub pod_replies: Part<Vec<PodAims>, Vec<Option<PodReplies>>>,
    pub verdicts: Part<Trial, Verdict>,
    /// The verdicts that this process reached itself, by the digest of what it tried.
    pub to_keep: BTreeMap<Digest, Verdict>,
}

impl Answers {
    pub fn has_questions(&self) -> bool {
        self.versions.is_asked()
            || self.releases.is_asked()
            || self.containerd_release.is_asked()
            || self.firewalls.is_asked()
            || self.nat_chains.is_asked()
            || self.sightings.is_asked()
            || self.discards.is_asked()
            || self.namespaces.is_asked()
            || self.pod_replies.is_asked()
            || self.verdicts.is_asked()
    }

    /// Leaves open only what the choice of a runtime and of its config may depend on.
    pub fn narrow_to_runtime(&self) {
        self.versions
            .retain_asked(|program| matches!(program.build, Build::InPlace(_)));
        self.verdicts.take_asked();
    }

    pub fn forget_questions(&self) {
        self.versions.take_asked();
        self.releases.take_asked();
        self.containerd_release.take_asked();
        self.firewalls.take_asked();
        self.nat_chains.take_asked();
        self.sightings.take_asked();
        self.discards.take_asked();
        self.namespaces.take_asked();
        self.pod_replies.take_asked();
        self.verdicts.take_asked();
    }
}
