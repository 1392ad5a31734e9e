//! Finds where the node's NAT rules send a new connection, as they do for a Service or a host port.

use std::net::{IpAddr, SocketAddr};

use super::ruleset::{
    Firewall, FirewallTable, FirewallTool, Hook, Match, RuleAction, unquoted_words,
};
use super::walk::{HookContext, MAX_DEPTH, MAX_STEPS, Packet, RuleLocation};
use crate::doctor::remedy::{ShellCommand, sh};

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
    pub has_gaps: bool,
    steps: usize,
}

impl Redirection<'_> {
    pub fn target(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.port))
    }

    /// Returns true unless this rule is listed before `later` only by chance.
    pub fn surely_precedes(&self, later: &Self) -> bool {
        self.priority < later.priority || std::ptr::eq(self.table, later.table)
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

/// Follows `packet`, which comes into the node, through the NAT chains at PREROUTING.
pub fn find_redirections<'a>(firewall: &'a Firewall, packet: &Packet) -> Redirections<'a> {
    let mut found = Redirections {
        has_gaps: !firewall.unread.is_empty(),
        ..Redirections::default()
    };
    for table in &firewall.tables {
        for (name, chain) in &table.chains {
            if let Some(base) = chain.base
                && base.is_nat
                && base.hook == Hook::Prerouting
            {
                let search = Search {
                    table,
                    packet,
                    priority: base.priority,
                };
                search.follow(name, Match::Yes, 0, &mut found);
            }
        }
    }
    found.all.sort_by_key(|redirection| redirection.priority);
    found
}

/// The search of one base chain.
struct Search<'a, 'p> {
    table: &'a FirewallTable,
    packet: &'p Packet,
    priority: i64,
}

impl<'a> Search<'a, '_> {
    /// Adds the redirections in the chain `name` to `found`. `reached` says how sure it is that the
    /// packet gets there. Returns true if the packet surely leaves the base chain as it is.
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
            found.has_gaps = true;
            return false;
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
                    priority: self.priority,
                    table: self.table,
                    location: RuleLocation { chain, rule },
                }),
                RuleAction::Jump(next) | RuleAction::Goto(next)
                    if self.follow(next, sureness, depth + 1, found) =>
                {
                    return true;
                }
                RuleAction::Accept | RuleAction::Drop if sureness == Match::Yes => return true,
                RuleAction::Return | RuleAction::Goto(_) if matched == Match::Yes => break,
                _ => {}
            }
        }
        false
    }
}
