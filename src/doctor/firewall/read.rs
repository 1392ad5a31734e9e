//! Reads the firewall: both back ends of iptables, and native nftables.
//!
//! - It runs the node's own tools. Our image has none, and another release may misread the rules.
//! - The kernel says which tables exist, and only those are listed. Listing another would create
//!   it.
//! - A base chain is read once: by iptables if it is one of iptables' own, and otherwise by nft.
//!   One table may have both kinds, and iptables shows only its own.
//! - kube-proxy's rules for Services may be many megabytes. Of `nat` only PREROUTING and
//!   POSTROUTING are read, with the chains that they lead to, and only for the Services that
//!   `doctor` calls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chdir, chroot};

use super::kube_proxy;
use super::ruleset::{self, Firewall, FirewallTable, RuleAction, UnreadRules};
use crate::cni::SEARCH_PATH;
use crate::node::{Netlink, is_node_network};
use crate::sys::process::{self, ProcessEnd, ProcessLimits};
use crate::sys::text::excerpt;
use crate::sys::{Error, ErrorKind, Family, Result, Root, parallel};

const BUILT_IN_CHAINS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// The most chains of a table to list one by one, since each costs a process. A jump to a chain
/// that was not read counts as one that may accept.
const MAX_CHAINS: usize = 400;
/// The chains of `nat` to begin with. kube-proxy's is among them, since the jump to it may be lost.
const NAT_CHAINS: [&str; 3] = ["PREROUTING", "POSTROUTING", kube_proxy::SERVICES_CHAIN];

/// A table that the kernel has.
struct KernelTable {
    back_end: BackEnd,
    name: String,
    /// The names of the table's base chains. It is empty for a legacy table.
    base_chains: Vec<String>,
    /// The names of its other chains that are in use. It is empty for a legacy table.
    used_chains: Vec<String>,
}

/// The part of the kernel that holds a table.
#[derive(Clone, Copy, PartialEq)]
enum BackEnd {
    Legacy,
    /// nftables, with nft's name for the table's family.
    Nft(&'static str),
}

/// Reads every table that applies to `family`. A table that cannot be read is listed in
/// `Firewall::unread`, and the others are still returned.
pub fn read_firewall(root: &Root, family: Family) -> Result<Firewall> {
    let listed = list_kernel_tables(root, family)?;
    if listed.is_empty() {
        return Ok(Firewall::default());
    }

    let read_all = || {
        let mut firewall = Firewall::default();
        for table in &listed {
            let outcome = if table.name == kube_proxy::TABLE {
                kube_proxy::read_table(family, &table.used_chains)
                    .map(|read| firewall.kube_proxy_table = Some(read))
                    .map_err(|cause| format!("kube-proxy's table cannot be read: {cause}"))
            } else {
                read_table(family, table, &mut firewall.tables)
            };
            if let Err(reason) = outcome {
                let table = table.name.clone();
                firewall.unread.push(UnreadRules { table, reason });
            }
        }
        firewall
    };
    with_node_root(root, read_all).map_err(unreadable)
}

/// Returns true if the `iptables` that a plugin would run finds this chain in `nat`.
pub fn has_nat_chain(root: &Root, family: Family, chain: &str) -> Result<bool> {
    let listed = list_kernel_tables(root, family)?;
    let program = family.iptables();
    let ask = || {
        let is_legacy = is_legacy(program)?;
        let is_nat = |table: &KernelTable| {
            table.name == "nat" && (table.back_end == BackEnd::Legacy) == is_legacy
        };
        if !listed.iter().any(is_nat) {
            return Ok(false);
        }
        match run_tool(program, &["-w", "-t", "nat", "-S", chain]) {
            Err(ToolError::NoSuchChain(_)) => Ok(false),
            listing => listing.map(|_| true),
        }
    };
    let answer = with_node_root(root, ask).map_err(unreadable)?;
    answer.map_err(|failure| unreadable(format!("{program} {failure}")))
}

/// Returns the address of every endpoint of kube-proxy in its iptables mode. That takes a listing
/// of the whole `nat` table.
pub fn read_endpoint_addresses(root: &Root, family: Family) -> Result<BTreeSet<IpAddr>> {
    let listed = list_kernel_tables(root, family)?;
    let read_all = || {
        let mut addresses = BTreeSet::new();
        for table in listed.iter().filter(|table| table.name == "nat") {
            addresses.extend(kube_proxy::endpoint_addresses(&list_whole_table(
                family, table,
            )?));
        }
        Ok(addresses)
    };
    let answer = with_node_root(root, read_all).map_err(unreadable)?;
    answer.map_err(|failure: ToolError| unreadable(format!("iptables {failure}")))
}

fn unreadable(reason: String) -> Error {
    Error::new(ErrorKind::Io, reason)
}

/// Asks the kernel which nftables and legacy tables apply to `family`. It fails if this process is
/// not in the node's network namespace.
fn list_kernel_tables(root: &Root, family: Family) -> Result<Vec<KernelTable>> {
    if !is_node_network(root) {
        return Err(unreadable("this network is not the node's".into()));
    }
    let own_family = match family {
        Family::Ipv4 => "ip",
        Family::Ipv6 => "ip6",
    };
    let refused = |cause| unreadable(format!("its tables cannot be listed here: {cause}"));

    let native = match Netlink::nft_tables() {
        // The kernel has no nftables.
        Err(cause)
            if matches!(
                cause.raw_os_error(),
                Some(libc::EINVAL | libc::EPROTONOSUPPORT)
            ) =>
        {
            Vec::new()
        }
        tables => tables.map_err(refused)?,
    };
    let legacy = match std::fs::read_to_string(format!("/proc/net/{own_family}_tables_names")) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => String::new(),
        names => names.map_err(refused)?,
    };

    let mut listed = Vec::new();
    for table in native {
        if [own_family, "inet"].contains(&table.family) {
            listed.push(KernelTable {
                back_end: BackEnd::Nft(table.family),
                name: table.name,
                base_chains: table.base_chains,
                used_chains: table.used_chains,
            });
        }
    }
    listed.extend(legacy.lines().map(|name| KernelTable {
        back_end: BackEnd::Legacy,
        name: name.into(),
        base_chains: Vec::new(),
        used_chains: Vec::new(),
    }));
    Ok(listed)
}

/// Reads one table and appends it to `into`. A table with base chains of both iptables and nft is
/// appended twice, once for each tool's chains. The error says which tool failed, and how.
fn read_table(
    family: Family,
    table: &KernelTable,
    into: &mut Vec<FirewallTable>,
) -> std::result::Result<(), String> {
    let name = &*table.name;
    let BackEnd::Nft(table_family) = table.back_end else {
        let read = read_with_iptables(family, table);
        into.push(read.map_err(|error| format!("for the table {name}, legacy iptables {error}"))?);
        return Ok(());
    };

    let mut left = table.base_chains.clone();
    let has_iptables_chains = table_family != "inet"
        && ruleset::TABLES.contains(&name)
        && left.iter().any(|chain| BUILT_IN_CHAINS.contains(&&**chain));
    if has_iptables_chains && let Ok(read) = read_with_iptables(family, table) {
        into.push(read);
        left.retain(|chain| !BUILT_IN_CHAINS.contains(&&**chain));
    }
    if left.is_empty() {
        return Ok(());
    }

    let mut read = read_with_nft(family, table_family, name)
        .map_err(|failure| format!("for the table {table_family} {name}, nft {failure}"))?;
    read.chains
        .retain(|name, chain| chain.base.is_none() || left.contains(name));
    into.push(read);
    Ok(())
}

/// Reads a table with the iptables of its back end.
///
/// A table is listed whole if it is not too long for that. `nat` under the nft back end is listed
/// chain by chain, which is quick there, whereas the legacy back end fetches all chains each time.
fn read_with_iptables(
    family: Family,
    table: &KernelTable,
) -> std::result::Result<FirewallTable, ToolError> {
    let (name, is_legacy) = (&*table.name, table.back_end == BackEnd::Legacy);
    let program = iptables_program(family, is_legacy)?;
    let list_chain = |chain: &str| {
        let is_absent = !is_legacy
            && !BUILT_IN_CHAINS.contains(&chain)
            && !table.used_chains.iter().any(|used| used == chain);
        if is_absent {
            return Ok(String::new());
        }
        run_tool(&program, &["-w", "-t", name, "-S", chain])
    };
    if name == "nat" && !is_legacy {
        return read_chain_by_chain(&program, name, &list_chain);
    }

    match list_whole_table(family, table) {
        Err(ToolError::TooLong) => read_chain_by_chain(&program, name, &list_chain),
        Ok(text) if name == "nat" || text.len() > MAX_PARSED => {
            let mut chains = BTreeMap::<&str, Vec<&str>>::new();
            for line in text.lines() {
                let rest = ["-A ", "-P ", "-N ", ":"]
                    .iter()
                    .find_map(|start| line.strip_prefix(start));
                let chain = rest.and_then(|rest| rest.split(' ').next());
                chains
                    .entry(chain.unwrap_or_default())
                    .or_default()
                    .push(line);
            }
            let lines_of = |chain: &str| {
                Ok(chains
                    .get(chain)
                    .map_or(String::new(), |lines| lines.join("\n")))
            };
            read_chain_by_chain(&program, name, &lines_of)
        }
        text => Ok(parse_needed_lines(&program, name, &text?)),
    }
}

/// Lists a whole table of iptables. Under the legacy back end only `-save` takes no lock, and under
/// the other only `-S` fetches no more than the one table.
fn list_whole_table(family: Family, table: &KernelTable) -> std::result::Result<String, ToolError> {
    let is_legacy = table.back_end == BackEnd::Legacy;
    let program = iptables_program(family, is_legacy)?;
    if is_legacy {
        run_tool(&format!("{program}-save"), &["-t", &table.name])
    } else {
        run_tool(&program, &["-t", &table.name, "-S"])
    }
}

/// Parses a listing, without the rules for Services that `doctor` does not call.
fn parse_needed_lines(program: &str, name: &str, text: &str) -> FirewallTable {
    let is_needed =
        |line: &&str| !line.starts_with("-A KUBE-SERVICES ") || kube_proxy::is_needed(line);
    ruleset::parse_iptables(
        program,
        name,
        &Vec::from_iter(text.lines().filter(is_needed)).join("\n"),
    )
}

/// Returns the chains of an iptables table at which pods' traffic enters it.
fn first_chains(table: &str) -> &'static [&'static str] {
    match table {
        "nat" => &NAT_CHAINS,
        "raw" => &["PREROUTING", "OUTPUT"],
        "mangle" => &BUILT_IN_CHAINS,
        _ => &["INPUT", "FORWARD", "OUTPUT"],
    }
}

/// Reads the built-in chains of the table `name`, and then those that they lead to, nearest first.
/// `list_chain` gives the lines of one chain. It stops after `MAX_CHAINS`.
fn read_chain_by_chain(
    program: &str,
    name: &str,
    list_chain: &dyn Fn(&str) -> std::result::Result<String, ToolError>,
) -> std::result::Result<FirewallTable, ToolError> {
    let mut table = ruleset::parse_iptables(program, name, "");
    let mut seen = BTreeSet::from_iter(first_chains(name).iter().map(ToString::to_string));
    let mut waiting = VecDeque::from_iter(seen.clone());
    for _ in 0..MAX_CHAINS {
        let Some(chain) = waiting.pop_front() else {
            break;
        };
        let text = match list_chain(&chain) {
            // Skip a chain that is too long by itself, and a jump to a target that is no chain.
            Err(_) if !BUILT_IN_CHAINS.contains(&&*chain) => continue,
            text => text?,
        };

        let listed = parse_needed_lines(program, name, &text).chains;
        for rule in listed.values().flat_map(|chain| &chain.rules) {
            if let RuleAction::Jump(next) | RuleAction::Goto(next) = &rule.action
                && !kube_proxy::is_for_outside_addresses(next)
                && seen.insert(next.clone())
            {
                waiting.push_back(next.clone());
            }
        }
        table.chains.extend(listed);
    }
    Ok(table)
}

/// Returns the name of the iptables program for one back end. Plain `iptables` is preferred if it
/// has that back end, since some systems have it under no other name.
fn iptables_program(family: Family, wants_legacy: bool) -> std::result::Result<String, ToolError> {
    let plain = family.iptables();
    Ok(match is_legacy(plain) {
        Ok(is_legacy) if is_legacy == wants_legacy => plain.into(),
        _ if wants_legacy => format!("{plain}-legacy"),
        _ => format!("{plain}-nft"),
    })
}

/// Asks an iptables program for its version, and returns true if it uses the legacy back end.
fn is_legacy(program: &str) -> std::result::Result<bool, ToolError> {
    Ok(!run_tool(program, &["--version"])?.contains("nf_tables"))
}

/// Reads a table with nft. If the output is too long, reads it again without its sets' elements.
fn read_with_nft(
    family: Family,
    table_family: &str,
    name: &str,
) -> std::result::Result<FirewallTable, ToolError> {
    let arguments = ["--terse", "--json", "list", "table", table_family, name];
    let json = match run_tool("nft", &arguments[1..]) {
        Ok(json) if json.len() <= MAX_PARSED => json,
        Ok(_) | Err(ToolError::TooLong) => run_tool("nft", &arguments)?,
        Err(failure) => return Err(failure),
    };
    ruleset::parse_nft(family, table_family, name, &json)
        .ok_or_else(|| ToolError::CannotRun("it prints no JSON that is known here".into()))
}

const TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes that a tool may print.
const MAX_LISTING: usize = 12 << 20;
/// The most bytes of a listing to parse at once. The rules take several times as much memory.
const MAX_PARSED: usize = 4 << 20;

/// Why a firewall tool gave no output to use. The text completes the sentence "the tool ...".
#[derive(Debug, PartialEq, strum::Display)]
enum ToolError {
    #[strum(to_string = "is not on the node")]
    Missing,
    #[strum(to_string = "prints too much")]
    TooLong,
    #[strum(to_string = "says: {0}")]
    Refused(String),
    /// iptables does not have the chain that it was asked to list.
    #[strum(to_string = "says: {0}")]
    NoSuchChain(String),
    #[strum(to_string = "cannot be run here: {0}")]
    CannotRun(String),
}

impl ToolError {
    /// Classifies a tool's complaint by its words, since one exit status covers many causes.
    fn from_stderr(stderr: &[u8]) -> Self {
        let words = excerpt(String::from_utf8_lossy(stderr).trim());
        // Some releases of the nft back end call a chain that is absent "incompatible".
        if words.contains("No chain") || words.contains("incompatible") {
            Self::NoSuchChain(words)
        } else {
            Self::Refused(words)
        }
    }
}

/// Runs `work` on a thread whose root directory is the node's, so that it starts the node's own
/// tools. The rest of the process keeps its root.
fn with_node_root<T: Send>(
    root: &Root,
    work: impl FnOnce() -> T + Send,
) -> std::result::Result<T, String> {
    if root.is_host() {
        return Ok(work());
    }
    let enter_and_work = || {
        unshare(CloneFlags::CLONE_FS)
            .and_then(|()| chroot(&root.follow(Path::new("/"))))
            .and_then(|()| chdir("/"))
            .map_err(|cause| format!("the node's tools cannot be run under --root: {cause}"))?;
        Ok(work())
    };
    std::thread::scope(|scope| {
        parallel::join(parallel::spawn(scope, enter_and_work).map_err(|error| error.message)?)
    })
}

/// Runs a firewall tool in a clean environment, within limits of time and output, and returns what
/// it prints.
fn run_tool(program: &str, arguments: &[&str]) -> std::result::Result<String, ToolError> {
    let mut command = Command::new(program);
    let path = format!("{SEARCH_PATH}:/run/current-system/sw/bin");
    command.args(arguments).env_clear().env("PATH", path);
    let limits = ProcessLimits {
        output: MAX_LISTING,
        ..ProcessLimits::with_timeout(TIMEOUT)
    };

    match process::run_within(&mut command, b"", &limits) {
        Ok(ProcessEnd::Exited { status, stdout, .. }) if status.success() => {
            Ok(String::from_utf8_lossy(&stdout).into())
        }
        Ok(ProcessEnd::Exited { stderr, .. }) => Err(ToolError::from_stderr(&stderr)),
        Ok(ProcessEnd::PrintsWithoutEnd) => Err(ToolError::TooLong),
        Ok(ProcessEnd::TimedOut | ProcessEnd::Paused | ProcessEnd::Cancelled) => {
            Err(ToolError::CannotRun("it does not end".into()))
        }
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(ToolError::Missing),
        Err(cause) => Err(ToolError::CannotRun(cause.to_string())),
    }
}
