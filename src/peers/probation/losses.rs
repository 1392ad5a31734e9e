//! Decides which silent peers the change has cost, and so hold the rollout. Of the two possible
//! mistakes, a false hold is the worse.

use super::progress::{PATIENCE, PeerEvidence, Progress};
use super::{KnownPeer, Probation};
use crate::peers::list::PeerList;
use crate::peers::peer::PeerPath;
use crate::sys::Family;

/// The known peers of one address family, by what has become of them.
#[derive(Default)]
struct Tally<'a> {
    /// How many expected peers answer, and how many of those do so on a changed path.
    kept: usize,
    kept_on_changed_path: usize,
    /// How many peers answer on a changed path, and were not seen to answer before.
    gained: usize,
    /// The peers that fell silent when their path changed.
    lost_on_changed_path: Vec<&'a KnownPeer>,
    /// The peers that fell silent on the same path, while their node is up.
    lost_on_same_path: Vec<&'a KnownPeer>,
    /// The peers that fell silent on the same path, and whose firewall hides whether they are up.
    doubtful: Vec<&'a KnownPeer>,
}

impl Probation {
    /// Returns the silent peers that hold the rollout. Each address family is judged by itself:
    ///
    /// 1. If the path to some peers has changed and none of those answers, they hold, however few
    ///    they are.
    /// 2. Otherwise the lost peers hold if they outnumber those that answer. Two that are up and on
    ///    a changed path are enough, since nodes that take a new port together answer each other.
    ///    That is not so for an attempt to mend a held change, which rebooted nodes may have taken.
    /// 3. Doubtful peers hold only if nobody answers, and there are several. One alone may just
    ///    have been switched off.
    /// 4. Once a peer on a changed path holds, it does so until it answers or leaves. Nodes that
    ///    reboot meanwhile take the change too, and their answers must not end the hold.
    /// 5. Nothing holds a node that has gained as many peers as it has lost. If its earlier config
    ///    was unproven, any gain is enough: it may have joined during the rollout that is undone.
    pub(super) fn lost_peers(&self, progress: &Progress, list: &PeerList) -> Vec<KnownPeer> {
        let mut lost = Vec::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            let tally = self.tally(family, progress, list);
            let mut holding = [&tally.lost_on_changed_path[..], &tally.lost_on_same_path].concat();
            let are_changed_paths_dead =
                !tally.lost_on_changed_path.is_empty() && tally.kept_on_changed_path == 0;
            let is_up = |known: &&&KnownPeer| known.is_up(progress.of(known));
            let surely_lost = tally.lost_on_changed_path.iter().filter(is_up).count();
            let are_many_lost =
                holding.len() > tally.kept || (surely_lost > 1 && !self.is_second_attempt);
            if !are_changed_paths_dead && !are_many_lost {
                holding = tally.lost_on_changed_path;
                holding.retain(|known| self.silent.contains(known));
            }
            if tally.kept == 0 && tally.doubtful.len() > 1 {
                holding.extend(tally.doubtful);
            }

            let gains_needed = if self.was_unproven { 1 } else { holding.len() };
            if tally.gained < gains_needed {
                lost.extend(holding.into_iter().cloned());
            }
        }
        lost
    }

    /// Sorts the known peers of `family` by the evidence. A peer that has left, is switched off or
    /// never answered is counted nowhere.
    fn tally(&self, family: Family, progress: &Progress, list: &PeerList) -> Tally<'_> {
        let mut tally = Tally::default();
        for known in self.known_peers().filter(|known| known.family() == family) {
            let evidence = progress.of(known);
            let is_up = known.is_up(evidence);
            // A peer that is no longer listed may have left, unless its node shows otherwise.
            let has_path_changed = match evidence.path {
                Some(path) => known.path != Some(path),
                None => is_up,
            };
            if known.has_left(list) {
                continue;
            }
            if evidence.has_answered {
                tally.kept += usize::from(known.is_expected());
                tally.kept_on_changed_path += usize::from(known.is_expected() && has_path_changed);
                tally.gained += usize::from(!known.reach.answers() && has_path_changed);
                continue;
            }

            let holds_already = has_path_changed && self.silent.contains(known);
            let is_off = known.reach.node && !is_up && !holds_already;
            if !known.is_expected() || is_off || self.awaits_its_own_undo(known, evidence, list) {
                continue;
            }
            if has_path_changed {
                tally.lost_on_changed_path.push(known);
            } else if is_up {
                tally.lost_on_same_path.push(known);
            } else {
                tally.doubtful.push(known);
            }
        }
        tally
    }

    /// Returns true if the path to `known` is left over from a back end that this node has given up
    /// again. flanneld ignores a peer with another back end, so only that peer's own turn in the
    /// rollout can cure the path, and a hold here would keep it from that.
    ///
    /// Each back end gives pods another MTU, so the return of the earlier MTU shows the way back.
    fn awaits_its_own_undo(
        &self,
        known: &KnownPeer,
        evidence: PeerEvidence,
        list: &PeerList,
    ) -> bool {
        let has_gone_back = self.other_mtu_in_hold.is_some() && self.mtu_before == Some(list.mtu);
        let is_of_other_back_end = evidence.path.is_some_and(|now| {
            let mut before = self.known_peers().filter_map(|peer| peer.path);
            let is_alike = |path: PeerPath| path.port.is_some() == now.port.is_some();
            match known.path {
                Some(path) => !is_alike(path) || !now.is_complete,
                None => !before.any(is_alike) || !now.is_complete,
            }
        });
        has_gone_back && is_of_other_back_end
    }
}

impl KnownPeer {
    /// Returns true if the peer's node gives a sign of life. A node whose address answered before
    /// counts as up until it has been silent for some rounds.
    fn is_up(&self, evidence: PeerEvidence) -> bool {
        evidence.lifeless_rounds == 0 || (self.reach.node && evidence.lifeless_rounds < PATIENCE)
    }

    /// Returns true if flanneld has removed this peer, as it does when a node leaves the cluster.
    ///
    /// Peers also vanish when the tunnel is made anew or set down, and when host-gw cannot add its
    /// routes. So either other peers must remain, or the tunnel that had this peer's entries.
    pub(super) fn has_left(&self, list: &PeerList) -> bool {
        let is_in_fdb = |node| list.only_in_fdb.contains(&node);
        if list.find(self.range).is_some() || self.node.is_some_and(is_in_fdb) {
            return false;
        }
        let link = list.network.link_at(self.path.map(|path| path.link));
        list.count_of(self.family()) > 0 || link.is_some_and(|link| link.vxlan.is_some())
    }
}
