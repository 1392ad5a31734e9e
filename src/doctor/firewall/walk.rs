//! Follows a packet through the firewall's rules, as the kernel would.
//!
//! Every base chain on the packet's way must accept it, whichever table or back end the chain is
//! in. So the walk goes on after a drop, to find the next drop too.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::ruleset::{
    BaseChain, ConntrackState, Firewall, FirewallRule, FirewallTable, Hook, Match, RuleAction,
    RuleCondition, Side,
};

/// A port that stands for any port which no rule singles out.
const SOME_PORT: u16 = 45_678;

/// A packet to follow through the rules. A field that lists several values may have any of them.
#[derive(Clone, Debug)]
pub struct Packet {
    pub source: PacketEnd,
    pub destination: PacketEnd,
    /// The IP protocols that the packet may have.
    pub protocols: &'static [u8],
    pub icmp_type: Option<u8>,
    /// The states of connection tracking that the packet may have.
    pub states: &'static [ConntrackState],
    /// Whether the destination of its connection was changed, as for a Service or a host port.
    pub is_redirected: bool,
}

/// The source or the destination of a packet.
#[derive(Clone, Debug)]
pub struct PacketEnd {
    /// The address is one of this range.
    pub addresses: IpNet,
    /// A part of that range in which the address is not.
    pub except: Option<IpNet>,
    pub port: u16,
    /// The link by which the node reaches this end, or `None` if this end is the node itself.
    pub link: Option<String>,
}

/// What is known of a packet at one base chain.
#[derive(Clone, Copy)]
pub struct HookContext {
    pub hook: Hook,
    /// Whether connection tracking has seen the packet by then.
    pub is_tracked: bool,
    /// The bits of the packet's mark that may be set.
    pub marks: u32,
}

impl PacketEnd {
    /// Returns an end that the node reaches through `link`.
    pub fn behind_link(link: &str, addresses: impl Into<IpNet>) -> Self {
        Self {
            link: Some(link.into()),
            ..Self::on_node(addresses)
        }
    }

    /// Returns an end that is the node itself.
    pub fn on_node(addresses: impl Into<IpNet>) -> Self {
        Self {
            addresses: addresses.into(),
            except: None,
            port: SOME_PORT,
            link: None,
        }
    }

    /// Says whether all, some or none of this end's possible addresses are in `range`.
    fn is_within(&self, range: &RangeInclusive<IpAddr>) -> Match {
        let (first, last) = (self.addresses.network(), self.addresses.broadcast());
        let is_left_out =
            |except: IpNet| except.contains(range.start()) && except.contains(range.end());
        if self.except.is_some_and(is_left_out) {
            Match::No
        } else if range.contains(&first) && range.contains(&last) {
            Match::Yes
        } else if first <= *range.end() && *range.start() <= last {
            Match::Maybe
        } else {
            Match::No
        }
    }
}

impl Packet {
    /// Returns the packet that answers this one, on an established connection.
    pub fn answer(&self) -> Self {
        Self {
            source: self.destination.clone(),
            destination: self.source.clone(),
            states: &[ConntrackState::Established],
            ..*self
        }
    }

    /// Returns the netfilter hooks that the packet passes, in order.
    pub fn hooks(&self) -> &'static [Hook] {
        match (&self.source.link, &self.destination.link) {
            (None, _) => &[Hook::Output, Hook::Postrouting],
            (_, None) => &[Hook::Prerouting, Hook::Input],
            _ => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        }
    }

    /// Says whether `condition` holds for this packet: surely, possibly or not at all.
    pub fn matches(&self, condition: &RuleCondition, context: HookContext) -> Match {
        let matches = |condition| self.matches(condition, context);
        match condition {
            RuleCondition::Fixed(answer) => *answer,
            RuleCondition::Not(inner) => matches(inner).negated(),
            RuleCondition::All(all) => all.iter().map(matches).min().unwrap_or(Match::Yes),
            RuleCondition::Any(any) => any.iter().map(matches).max().unwrap_or(Match::No),
            RuleCondition::Address(end, range) => self.end(*end).is_within(range),
            RuleCondition::IsLocal(end) => Match::from_bool(self.end(*end).link.is_none()),
            RuleCondition::Link(Side::Destination, _) if context.hook == Hook::Prerouting => {
                Match::No
            }
            RuleCondition::Link(end, pattern) => {
                let link = self.end(*end).link.as_deref().unwrap_or_default();
                Match::from_bool(is_link_named(link, pattern))
            }
            RuleCondition::Protocol(protocol) => match_candidates(self.protocols, protocol),
            RuleCondition::Port(end, ports) => {
                Match::from_bool(ports.contains(&self.end(*end).port))
            }
            RuleCondition::IcmpType(kind) => Match::from_bool(self.icmp_type == Some(*kind)),
            RuleCondition::State(_) if !context.is_tracked => Match::Maybe,
            RuleCondition::State(state) => match_candidates(self.states, state),
            RuleCondition::IsRedirected => Match::from_bool(self.is_redirected),
            RuleCondition::Mark { value, .. } if value & !context.marks != 0 => Match::No,
            RuleCondition::Mark { mask, .. } if mask & context.marks == 0 => Match::Yes,
            RuleCondition::Mark { .. } => Match::Maybe,
        }
    }

    fn end(&self, end: Side) -> &PacketEnd {
        match end {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }
}

/// Returns true if `pattern` is the name `link`, or its start followed by `*`.
pub fn is_link_named(link: &str, pattern: &str) -> bool {
    let prefix = pattern.strip_suffix('*');
    prefix.map_or(link == pattern, |prefix| link.starts_with(prefix))
}

/// Says whether a value that is one of `candidates` equals `wanted`. That is sure only if there is
/// no other candidate.
fn match_candidates<T: PartialEq>(candidates: &[T], wanted: &T) -> Match {
    match candidates {
        [only] => Match::from_bool(only == wanted),
        several if several.contains(wanted) => Match::Maybe,
        _ => Match::No,
    }
}

/// The deepest nesting of chains to follow. The kernel's own limit under nftables is 16.
pub const MAX_DEPTH: usize = 32;
/// The most rules to visit from one base chain. Chains that each call the next twice would
/// otherwise take for ever.
pub const MAX_STEPS: usize = 1_000_000;
/// The priority at which connection tracking runs. Only later chains see a packet's state.
const CONNTRACK_PRIORITY: i64 = -200;

/// What one base chain does to a packet.
pub struct ChainResult<'a> {
    pub table: &'a FirewallTable,
    pub chain: &'a str,
    pub base: BaseChain,
    pub fate: PacketFate<'a>,
    /// The index in the base chain of the first rule at which the packet may leave that chain. A
    /// new rule ahead of this one decides the packet's fate.
    pub exit: Option<usize>,
    /// An earlier rule that may let the packet pass, so that `fate` is not sure.
    pub doubt: Option<RuleLocation<'a>>,
    /// The chain or the table of a network policy that the packet may meet.
    pub policy: Option<&'a str>,
    /// The rule that decides, followed by the jumps that lead to it.
    pub deciding_rules: Vec<&'a FirewallRule>,
}

/// What a chain or a rule does to a packet.
#[derive(Clone, Copy)]
pub enum PacketFate<'a> {
    Accepted,
    /// Its source address is changed, as by masquerading.
    Translated,
    Dropped(RuleLocation<'a>),
    /// No rule decides. In a base chain, the chain's policy then does.
    Undecided,
    /// The packet goes where it cannot be followed, which is never reported as a fault.
    Unknown,
}

/// A rule, and the name of its chain.
#[derive(Clone, Copy)]
pub struct RuleLocation<'a> {
    pub chain: &'a str,
    pub rule: &'a FirewallRule,
}

/// The state of one packet's walk through one base chain. The last four fields end up in the
/// `ChainResult`.
struct RuleWalker<'a, 'p> {
    table: &'a FirewallTable,
    packet: &'p Packet,
    context: HookContext,
    steps: usize,
    exit: Option<usize>,
    doubt: Option<RuleLocation<'a>>,
    policy: Option<&'a str>,
    deciding_rules: Vec<&'a FirewallRule>,
}

/// Follows `packet` through every base chain on its way, and returns what each does to it, in
/// order. `marks` are the bits of the packet's mark that may be set before any rule has seen it.
pub fn walk_packet<'a>(
    firewall: &'a Firewall,
    packet: &Packet,
    mut marks: u32,
) -> Vec<ChainResult<'a>> {
    let mut chain_results = Vec::new();
    for &hook in packet.hooks() {
        for (table, chain, base) in base_chains(firewall, hook) {
            let mut walker = RuleWalker {
                table,
                packet,
                context: HookContext {
                    hook,
                    is_tracked: base.priority > CONNTRACK_PRIORITY,
                    marks,
                },
                steps: 0,
                exit: None,
                doubt: None,
                policy: None,
                deciding_rules: Vec::new(),
            };
            let fate = walker.walk_chain(chain, 0);
            marks = walker.context.marks;
            chain_results.push(ChainResult {
                table,
                chain,
                base,
                fate,
                exit: walker.exit,
                doubt: walker.doubt,
                policy: walker.policy,
                deciding_rules: walker.deciding_rules,
            });
        }
    }
    chain_results
}

/// Returns the base chains at `hook`, in the order in which they run. Of the NAT chains only those
/// at POSTROUTING count. `redirections.rs` follows the others.
fn base_chains(firewall: &Firewall, hook: Hook) -> Vec<(&FirewallTable, &str, BaseChain)> {
    let counts_at_hook =
        |base: &BaseChain| base.hook == hook && (!base.is_nat || hook == Hook::Postrouting);
    let mut all = Vec::new();
    for table in &firewall.tables {
        for (name, chain) in &table.chains {
            if let Some(base) = chain.base.filter(counts_at_hook) {
                all.push((table, name.as_str(), base));
            }
        }
    }
    all.sort_by_key(|(_, _, base)| base.priority);
    all
}

/// Returns true if `chain` holds one network policy of kube-router, which k3s has built in. Its
/// chains DEFAULT, COMMON and TAIL do not count, since every pod meets them.
fn is_network_policy_chain(chain: &str) -> bool {
    let name = chain.strip_prefix("KUBE-NWPLCY-");
    name.is_some_and(|suffix| !matches!(suffix, "DEFAULT" | "COMMON" | "TAIL"))
}

/// Returns true if the table of this name is that of kube-network-policies, or of a program built
/// on it, such as kindnet.
pub fn is_network_policy_table(table: &str) -> bool {
    table.ends_with("-network-policies")
}

impl ChainResult<'_> {
    /// Returns true if a rule or the chain's policy drops the packet, unless `doubt` accepts it
    /// first.
    pub fn drops(&self) -> bool {
        match self.fate {
            PacketFate::Dropped(_) => true,
            PacketFate::Undecided => self.base.drops_by_default,
            PacketFate::Accepted | PacketFate::Translated | PacketFate::Unknown => false,
        }
    }
}

impl<'a> RuleWalker<'a, '_> {
    /// Follows the packet through the chain `name`, which is `depth` jumps below the base chain.
    ///
    /// 1. A rule that surely matches decides, if its action does.
    /// 2. A rule that only may match never decides. If it would let the packet pass, it is kept as
    ///    a doubt.
    /// 3. Once the packet may have left the chain by a return or a goto, a later drop is not sure,
    ///    and gives `Undecided`.
    fn walk_chain(&mut self, name: &str, depth: usize) -> PacketFate<'a> {
        let Some((chain, found)) = self.table.chains.get_key_value(name) else {
            return PacketFate::Unknown;
        };
        if is_network_policy_chain(chain) {
            self.policy.get_or_insert(chain);
        }
        self.steps += found.rules.len();
        if depth > MAX_DEPTH || self.steps > MAX_STEPS {
            return PacketFate::Unknown;
        }

        let mut may_have_left = false;
        for (index, rule) in found.rules.iter().enumerate() {
            let matched = self.packet.matches(&rule.condition, self.context);
            if matched == Match::No {
                continue;
            }
            let location = RuleLocation { chain, rule };
            self.deciding_rules.clear();
            let fate = self.apply_rule(location, depth);
            let is_verdict_of_policy = rule.action == RuleAction::Queue
                || (rule.action == RuleAction::Drop && is_network_policy_table(&self.table.name));
            if is_verdict_of_policy {
                self.policy.get_or_insert(&self.table.name);
            }
            let leaves = matches!(rule.action, RuleAction::Return | RuleAction::Goto(_));
            let is_decided = matched == Match::Yes && !matches!(fate, PacketFate::Undecided);
            let may_end_base_chain = depth == 0 && (leaves || is_decided);
            if may_end_base_chain {
                self.exit.get_or_insert(index);
            }

            match (fate, matched) {
                (PacketFate::Dropped(_), Match::Yes) if may_have_left => {
                    return PacketFate::Undecided;
                }
                (PacketFate::Undecided, Match::Yes) if !leaves => {}
                (_, Match::Yes) => {
                    self.deciding_rules.push(rule);
                    return fate;
                }
                (PacketFate::Accepted | PacketFate::Translated | PacketFate::Unknown, _) => {
                    self.doubt = self.doubt.or(Some(location))
                }
                (PacketFate::Dropped(_) | PacketFate::Undecided, _) => may_have_left |= leaves,
            }
        }
        PacketFate::Undecided
    }

    /// Carries out a rule's action as if the rule matched, and follows a jump into its chain.
    fn apply_rule(&mut self, location: RuleLocation<'a>, depth: usize) -> PacketFate<'a> {
        match &location.rule.action {
            RuleAction::Accept | RuleAction::Redirect(..) => PacketFate::Accepted,
            RuleAction::Queue => PacketFate::Unknown,
            RuleAction::Translate => PacketFate::Translated,
            RuleAction::Drop => PacketFate::Dropped(location),
            RuleAction::Jump(chain) | RuleAction::Goto(chain) => self.walk_chain(chain, depth + 1),
            RuleAction::Mark(bits) => {
                self.context.marks |= bits;
                PacketFate::Undecided
            }
            RuleAction::Return | RuleAction::Untrack | RuleAction::Continue => {
                PacketFate::Undecided
            }
        }
    }
}
