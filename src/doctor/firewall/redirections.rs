//! Finds where the node's NAT rules send a new connection, as they do for a Service or a host port.

use std::net::{IpAddr, SocketAddr};

use super::ruleset::{
    BaseChain, DESTINATION_NAT, Firewall, FirewallTable, FirewallTool, Hook, Match, RuleAction,
    unquoted_words,
};
use super::walk::{HookContext, MAX_DEPTH, MAX_STEPS, Packet, RuleLocation};
use crate::doctor::remedy::{Remedy, ShellCommand, sh};

/// A rule that changes a packet's destination, or may do so.
pub struct Redirection<'a> {
    /// `None` if the rule names no address, as one does that leads to the node itself.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// False if the rule, or a jump to it, only may match.
    pub is_sure: bool,
    /// The priority of the base chain. The kernel's order among equal priorities is not known.
    priority: i64,
    table: &'a FirewallTable,
    location: RuleLocation<'a>,
}

/// Every rule that would redirect a packet if no earlier one did, in the order in which they run.
#[derive(Default)]
pub struct Redirections<'a> {
    pub all: Vec<Redirection<'a>>,
    /// True if the packet may meet rules that were not read.
    pub has_unread_rules: bool,
    /// A rule that surely keeps the packet from NAT, in words: it drops the packet first, exempts
    /// it from connection tracking, or ends the NAT chain early.
    pub obstacle: Option<String>,
    /// A rule that ends a NAT chain. It is the obstacle if no other chain redirects the packet.
    early_end: Option<String>,
    steps: usize,
}

impl Redirection<'_> {
    pub fn target(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.port))
    }

    /// Returns true if the kernel surely runs this rule before `later`. Of two tables with the same
    /// priority, either may come first.
    pub fn surely_precedes(&self, later: &Self) -> bool {
        self.priority < later.priority || std::ptr::eq(self.table, later.table)
    }

    /// Returns true if portmap has written the rule.
    pub fn is_of_portmap(&self) -> bool {
        self.location.chain.starts_with("CNI-DN-") || self.table.name == "cni_hostport"
    }

    pub fn describe(&self) -> String {
        super::describe_rule(self.table, self.location)
    }

    pub fn describe_table(&self) -> String {
        super::describe_table(self.table)
    }

    /// Returns the command that deletes the rule.
    pub fn delete_command(&self) -> ShellCommand {
        let (table, RuleLocation { chain, rule }) = (&self.table.name, self.location);
        match &self.table.tool {
            FirewallTool::Iptables { program } => {
                let words = unquoted_words(&rule.name).into_iter().skip(1);
                let rule = ShellCommand::join(words.map(|word| sh!("{word}", word)), " ");
                sh!("{program} -t {table} -D {rule}", program, table, rule)
            }
            FirewallTool::Nft { family } => sh!(
                "nft delete rule {family} {table} {chain} handle {handle}",
                family,
                table,
                chain,
                handle = rule.name
            ),
        }
    }
}

/// Returns the remedy for `Redirections::obstacle`.
pub fn obstacle_remedy() -> Remedy {
    sh!("nft list ruleset 2>/dev/null || iptables-save")
        .comment("only a person can tell whether that rule is meant; if it is not, delete it where it comes from")
}

/// Follows `packet`, which comes into the node, through the NAT chains at PREROUTING and the
/// chains that run before those.
pub fn find_redirections<'a>(firewall: &'a Firewall, packet: &Packet) -> Redirections<'a> {
    let mut found = Redirections {
        has_unread_rules: !firewall.unread.is_empty(),
        ..Redirections::default()
    };
    for table in &firewall.tables {
        for (name, chain) in &table.chains {
            if let Some(base) = chain.base
                && (base.is_nat || base.priority < DESTINATION_NAT)
                && base.hook == Hook::Prerouting
            {
                let search = Search {
                    table,
                    packet,
                    base,
                };
                search.follow(name, Match::Yes, 0, &mut found);
            }
        }
    }
    found.all.sort_by_key(|redirection| redirection.priority);
    if found.all.is_empty() && firewall.kube_proxy_table.is_none() {
        found.obstacle = found.obstacle.or(found.early_end.take());
    }
    found
}

/// The search of one base chain.
struct Search<'a, 'p> {
    table: &'a FirewallTable,
    packet: &'p Packet,
    base: BaseChain,
}

impl<'a> Search<'a, '_> {
    /// Adds the redirections in the chain `name` to `found`. `reached` says how sure it is that the
    /// packet gets there. Returns true if the rest of the base chain need not be searched.
    fn follow(
        &self,
        name: &str,
        reached: Match,
        depth: usize,
        found: &mut Redirections<'a>,
    ) -> bool {
        let within_limits = depth <= MAX_DEPTH && found.steps <= MAX_STEPS;
        let (Some((chain, listed)), true) = (self.table.chains.get_key_value(name), within_limits)
        else {
            found.has_unread_rules |= self.base.is_nat;
            return !self.base.is_nat;
        };
        found.steps += listed.rules.len();

        let context = HookContext {
            hook: Hook::Prerouting,
            is_tracked: true,
            marks: u32::MAX,
        };
        for rule in &listed.rules {
            let matched = self.packet.matches(&rule.condition, context);
            let sureness = matched.min(reached);
            match &rule.action {
                _ if matched == Match::No => {}
                RuleAction::Redirect(address, port) => found.all.push(Redirection {
                    address: *address,
                    port: port.unwrap_or(self.packet.destination.port),
                    is_sure: sureness == Match::Yes,
                    priority: self.base.priority,
                    table: self.table,
                    location: RuleLocation { chain, rule },
                }),
                RuleAction::Jump(next) | RuleAction::Goto(next)
                    if self.follow(next, sureness, depth + 1, found) =>
                {
                    return true;
                }
                RuleAction::Accept | RuleAction::Queue | RuleAction::Return
                    if !self.base.is_nat
                        && (sureness != Match::Yes || rule.action != RuleAction::Return) =>
                {
                    // The packet may get past the later rules, so none of those is a sure obstacle.
                    return true;
                }
                RuleAction::Accept | RuleAction::Drop | RuleAction::Untrack
                    if sureness == Match::Yes =>
                {
                    let slot = if self.base.is_nat {
                        &mut found.early_end
                    } else {
                        &mut found.obstacle
                    };
                    *slot = Some(super::describe_rule(
                        self.table,
                        RuleLocation { chain, rule },
                    ));
                    return true;
                }
                RuleAction::Return | RuleAction::Goto(_) if matched == Match::Yes => break,
                _ => {}
            }
        }
        false
    }
}
