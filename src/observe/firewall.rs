//! Asks iptables for its filter table.

use std::process::Command;
use std::time::Duration;

use crate::cni::SEARCH_PATH;
use crate::model::network::Family;
use crate::snapshot::answers::FilterTable;
use crate::sys::process::{self, Ending};

/// The older back end is asked only if it has a table, since asking would make one.
pub fn filter_tables(family: Family) -> Vec<FilterTable> {
    let prefix = match family {
        Family::Ipv4 => "ip",
        Family::Ipv6 => "ip6",
    };
    let has_legacy = std::fs::read_to_string(format!("/proc/net/{prefix}_tables_names"))
        .is_ok_and(|names| names.contains("filter"));
    let back_ends = ["nft"].into_iter().chain(has_legacy.then_some("legacy"));
    back_ends
        .map(|back_end| format!("{prefix}tables-{back_end}"))
        .map(|tool| FilterTable {
            rules: rules(&tool),
            tool,
        })
        .collect()
}

/// The whole filter table or, if that is too long to take in, FORWARD alone.
fn rules(tool: &str) -> Option<String> {
    for arguments in [&["-S"][..], &["-S", "FORWARD"]] {
        let mut command = Command::new(tool);
        command.args(arguments).env_clear().env("PATH", SEARCH_PATH);
        match process::run(&mut command, b"", Duration::from_secs(10)).ok()? {
            Ending::Exited { status, stdout, .. } if status.success() => {
                return Some(String::from_utf8_lossy(&stdout).into());
            }
            Ending::PrintsWithoutEnd => {}
            _ => return None,
        }
    }
    None
}
