//! The hosts that `NO_PROXY` exempts, by the rules of Go's `httpproxy`, which the rest of a node
//! follows.

use std::net::IpAddr;

use ipnet::IpNet;
use url::{Host, Url};

/// Whether an entry of the comma-separated `list` covers `url`. An entry that makes no sense covers
/// nothing.
pub fn covers(list: &str, url: &Url) -> bool {
    list.split(',')
        .any(|entry| entry_covers(&entry.trim().to_lowercase(), url))
}

fn entry_covers(entry: &str, url: &Url) -> bool {
    if entry == "*" {
        return true;
    }

    let (pattern, port) = split_port(entry);
    if port.is_some_and(|port| port.parse().ok() != url.port_or_known_default()) {
        return false;
    }

    match url.host() {
        Some(Host::Domain(name)) => covers_name(pattern, name),
        Some(Host::Ipv4(address)) => covers_address(pattern, address.into()),
        Some(Host::Ipv6(address)) => covers_address(pattern, address.to_canonical()),
        None => false,
    }
}

/// An IPv6 address has a port only after brackets.
fn split_port(entry: &str) -> (&str, Option<&str>) {
    let (host, port) = match entry.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (entry, None),
    };
    (
        host.trim_matches(['[', ']']),
        port.filter(|port| !port.is_empty()),
    )
}

fn covers_address(pattern: &str, address: IpAddr) -> bool {
    if let Ok(network) = pattern.parse::<IpNet>() {
        return network.contains(&address);
    }
    pattern
        .parse::<IpAddr>()
        .is_ok_and(|listed| listed.to_canonical() == address)
}

fn covers_name(pattern: &str, name: &str) -> bool {
    let only_below = pattern.strip_prefix("*.").or(pattern.strip_prefix('.'));
    // Parsing gives an international name the ASCII form that it has in a URL.
    let Ok(Host::Domain(domain)) = Host::parse(only_below.unwrap_or(pattern)) else {
        return false;
    };

    name.ends_with(&format!(".{domain}")) || (only_below.is_none() && name == domain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_cover_what_they_do_in_go() {
        for (list, host, expected) in [
            ("", "corp.test", false),
            (",, ,.,*.,:443", "corp.test", false),
            ("*", "10.1.2.3", true),
            ("a.test, *", "[fd00::1]", true),
            ("corp.test", "corp.test", true),
            ("corp.test", "a.b.corp.test", true),
            ("corp.test", "notcorp.test", false),
            (".corp.test", "a.corp.test", true),
            (".corp.test", "corp.test", false),
            ("*.corp.test", "a.corp.test", true),
            ("*.corp.test", "corp.test", false),
            ("*corp.test", "a.corp.test", false),
            ("a.test ,  CORP.Test ", "Corp.TEST", true),
            ("bücher.test", "xn--bcher-kva.test", true),
            ("corp.test:443", "corp.test", true),
            ("corp.test:443", "corp.test:8443", false),
            ("*.corp.test:8443", "a.corp.test:8443", true),
            ("corp.test:https", "corp.test", false),
            ("10.1.2.3", "10.1.2.3:8443", true),
            ("10.1.2.3", "[::ffff:10.1.2.3]", true),
            ("10.1.2.3:443", "10.1.2.3", true),
            ("10.1.2.3:80", "10.1.2.3", false),
            (".2.3", "10.1.2.3", false),
            ("10.9.9.9/8", "10.1.2.3", true),
            ("10.0.0.0/16", "10.1.2.3", false),
            ("10.0.0.0/33", "10.0.0.0", false),
            ("0.0.0.0/0", "corp.test", false),
            ("FD00:0::1", "[fd00::1]", true),
            ("fd00::1:443", "[fd00::1]", false),
            ("[fd00::1]:443", "[fd00::1]", true),
            ("[fd00::1]:80", "[fd00::1]", false),
            ("fd00::/8", "[fd12::1]", true),
            ("fd00::/8", "10.1.2.3", false),
        ] {
            let url = Url::parse(&format!("https://{host}/")).unwrap();
            assert_eq!(covers(list, &url), expected, "{list:?} and {host}");
        }
    }
}
