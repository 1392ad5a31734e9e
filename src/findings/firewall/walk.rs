//! Follows a packet through the rules, as the kernel would.
//!
//! Every base chain on its way must accept it, whichever table or back end that is in. So the walk
//! goes on after a drop, to find the next.

use super::packet::{Moment, Packet};
use crate::model::firewall::{Action, Base, Firewall, Hook, Match, Rule, Table};

/// The kernel's own limit under nftables is 16.
const MAX_DEPTH: usize = 32;
/// Chains that each call the next twice would take for ever.
const MAX_STEPS: usize = 1_000_000;
const CONNTRACK_PRIORITY: i64 = -200;

/// What one base chain does to a packet.
pub struct Passage<'a> {
    pub table: &'a Table,
    pub chain: &'a str,
    pub base: Base,
    pub fate: Fate<'a>,
    /// The index in the base chain of the first rule at which the packet may leave it. A new rule
    /// ahead of that one decides its fate.
    pub exit: Option<usize>,
    /// An earlier rule that may let it pass, so that `fate` is not sure.
    pub doubt: Option<Place<'a>>,
    /// The chain of a network policy that the packet may meet.
    pub policy: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum Fate<'a> {
    Accepted,
    Translated,
    Dropped(Place<'a>),
    /// In a base chain, this leaves it to the policy.
    Undecided,
    /// It goes where it cannot be followed, which is no reason for an alarm.
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub chain: &'a str,
    pub rule: &'a Rule,
}

struct Walk<'a, 'p> {
    table: &'a Table,
    packet: &'p Packet,
    moment: Moment,
    steps: usize,
    exit: Option<usize>,
    doubt: Option<Place<'a>>,
    policy: Option<&'a str>,
}

/// `marks` are the bits of the packet's mark that may be set before any rule has seen it.
pub fn passages<'a>(firewall: &'a Firewall, packet: &Packet, mut marks: u32) -> Vec<Passage<'a>> {
    let mut passages = Vec::new();
    for &hook in packet.hooks() {
        for (table, chain, base) in base_chains(firewall, hook) {
            let mut walk = Walk {
                table,
                packet,
                moment: Moment {
                    hook,
                    is_tracked: base.priority > CONNTRACK_PRIORITY,
                    marks,
                },
                steps: 0,
                exit: None,
                doubt: None,
                policy: None,
            };
            let fate = walk.through(chain, 0);
            marks = walk.moment.marks;
            passages.push(Passage {
                table,
                chain,
                base,
                fate,
                exit: walk.exit,
                doubt: walk.doubt,
                policy: walk.policy,
            });
        }
    }
    passages
}

/// In the order in which they run. Of `nat` only the source's counts: the rest is for Services.
fn base_chains(firewall: &Firewall, hook: Hook) -> Vec<(&Table, &str, Base)> {
    let mut all = Vec::new();
    for table in &firewall.tables {
        for (name, chain) in &table.chains {
            if let Some(base) = chain.base
                && base.hook == hook
                && (!base.is_nat || hook == Hook::Postrouting)
            {
                all.push((table, name.as_str(), base));
            }
        }
    }
    all.sort_by_key(|(_, _, base)| base.priority);
    all
}

/// kube-router, which k3s has built in, gives each policy a chain. Every pod meets its other ones.
fn is_of_a_policy(chain: &str) -> bool {
    let name = chain.strip_prefix("KUBE-NWPLCY-");
    name.is_some_and(|it| !matches!(it, "DEFAULT" | "COMMON" | "TAIL"))
}

impl Passage<'_> {
    pub fn drops(&self) -> bool {
        match self.fate {
            Fate::Dropped(_) => true,
            Fate::Undecided => self.base.drops_by_default,
            Fate::Accepted | Fate::Translated | Fate::Unknown => false,
        }
    }
}

impl<'a> Walk<'a, '_> {
    fn through(&mut self, name: &str, depth: usize) -> Fate<'a> {
        let Some((chain, found)) = self.table.chains.get_key_value(name) else {
            return Fate::Unknown;
        };
        if is_of_a_policy(chain) {
            self.policy.get_or_insert(chain);
        }
        self.steps += found.rules.len();
        if depth > MAX_DEPTH || self.steps > MAX_STEPS {
            return Fate::Unknown;
        }

        let mut may_have_left = false;
        for (index, rule) in found.rules.iter().enumerate() {
            let matched = self.packet.meets(&rule.condition, self.moment);
            if matched == Match::No {
                continue;
            }
            let place = Place { chain, rule };
            let fate = self.apply(place, depth);
            let leaves = matches!(rule.action, Action::Return | Action::Goto(_));
            let is_decided = matched == Match::Yes && !matches!(fate, Fate::Undecided);
            if depth == 0 && (leaves || is_decided) {
                self.exit.get_or_insert(index);
            }

            match (fate, matched) {
                (Fate::Dropped(_), Match::Yes) if may_have_left => return Fate::Undecided,
                (Fate::Undecided, Match::Yes) if !leaves => {}
                (_, Match::Yes) => return fate,
                (Fate::Accepted | Fate::Translated | Fate::Unknown, _) => {
                    self.doubt = self.doubt.or(Some(place))
                }
                (Fate::Dropped(_) | Fate::Undecided, _) => may_have_left |= leaves,
            }
        }
        Fate::Undecided
    }

    fn apply(&mut self, place: Place<'a>, depth: usize) -> Fate<'a> {
        match &place.rule.action {
            Action::Accept => Fate::Accepted,
            Action::Translate => Fate::Translated,
            Action::Drop => Fate::Dropped(place),
            Action::Jump(chain) | Action::Goto(chain) => self.through(chain, depth + 1),
            Action::Mark(bits) => {
                self.moment.marks |= bits;
                Fate::Undecided
            }
            Action::Return | Action::Continue => Fate::Undecided,
        }
    }
}
