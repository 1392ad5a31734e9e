//! Decides which proxy, if any, the environment names for a URL.
//!
//! `NO_PROXY` is read by the rules of Go's `httpproxy`, which the other programs of a node follow.

use std::ffi::OsString;
use std::net::IpAddr;

use ipnet::IpNet;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use url::{Host, Url};

use crate::settings::is_loopback;
use crate::sys::{Error, ErrorKind, Result};

/// Returns the proxy that the environment names for `url`, or `None` to connect directly. A
/// malformed proxy variable is an error only for a URL that would use it.
pub fn proxy_for(url: &Url) -> Result<Option<Url>> {
    proxy_in_environment(url, |name| std::env::var_os(name))
}

/// Does the work of `proxy_for`, and reads the variables through `environment` so that tests can
/// supply them.
fn proxy_in_environment(
    url: &Url,
    environment: impl Fn(&str) -> Option<OsString>,
) -> Result<Option<Url>> {
    // Through a proxy, a loopback address would reach the proxy's machine. Only our own machine is
    // trusted to serve a checksum over plain HTTP.
    if is_loopback(url) {
        return Ok(None);
    }
    if let Some((_, list)) = first_nonblank_variable(&["NO_PROXY", "no_proxy"], &environment)
        && no_proxy_covers(&list.to_string_lossy(), url)
    {
        return Ok(None);
    }

    let names = match url.scheme() {
        "https" => ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"],
        _ => ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"],
    };
    let Some((name, value)) = first_nonblank_variable(&names, &environment) else {
        return Ok(None);
    };

    let proxy = value.to_str().ok_or("it is not UTF-8 text").and_then(parse_proxy_url).map_err(|reason| {
        Error::new(ErrorKind::Settings, format!("the proxy in {name} cannot be used: {reason}"))
            .remedy("write it as http://host:port or http://user:password@host:port, or list the mirror in NO_PROXY")
    })?;
    Ok(Some(proxy))
}

/// Returns the name and value of the first of these variables that is set and not blank.
fn first_nonblank_variable<'a>(
    names: &[&'a str],
    environment: &impl Fn(&str) -> Option<OsString>,
) -> Option<(&'a str, OsString)> {
    for name in names {
        let value = environment(name).unwrap_or_default();
        if !value.to_string_lossy().trim().is_empty() {
            return Some((name, value));
        }
    }
    None
}

/// Parses the value of a proxy variable, whose scheme may be left out. The URL that it returns has
/// only plain characters, because reqwest silently connects directly if it cannot read a proxy's
/// URL. An error repeats nothing of `text`, since any part of it may be a secret.
fn parse_proxy_url(text: &str) -> std::result::Result<Url, &'static str> {
    let text = text.trim();
    let (scheme, rest) = match text.split_once("://") {
        Some((scheme, rest)) if !scheme.contains(':') => (scheme.to_lowercase(), rest),
        _ => ("http".to_owned(), text),
    };
    if scheme != "http" && scheme != "https" {
        return Err("only http:// and https:// proxies are supported");
    }

    // The last `@` ends the credentials, so they may hold any character.
    let (credentials, address) = rest.rsplit_once('@').unwrap_or(("", rest));
    let bad_address = "its host or port is not valid";
    let host_and_port = address.split('/').next().unwrap_or_default();
    // `http:/proxy` would otherwise name the host `http`.
    if host_and_port.ends_with(':') {
        return Err(bad_address);
    }

    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let plain = format!(
        "{scheme}://{}:{}@{host_and_port}",
        percent_encode_once(user),
        percent_encode_once(password)
    );
    let url = Url::parse(&plain).map_err(|_| bad_address)?;
    if let Some(Host::Domain(name)) = url.host()
        && !name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-._".contains(character))
    {
        return Err(bad_address);
    }
    let has_more_than_address =
        url.path() != "/" || url.query().is_some() || url.fragment().is_some();
    if has_more_than_address {
        return Err(bad_address);
    }
    Ok(url)
}

/// Percent-encodes `text`, without encoding twice any part that is encoded already.
fn percent_encode_once(text: &str) -> String {
    let bytes: Vec<u8> = percent_decode_str(text).collect();
    percent_encode(&bytes, NON_ALPHANUMERIC).to_string()
}

/// Returns true if `list`, a comma-separated value of `NO_PROXY`, exempts `url` from the proxy. A
/// malformed entry exempts nothing.
pub fn no_proxy_covers(list: &str, url: &Url) -> bool {
    list.split(',')
        .any(|entry| entry_covers(&entry.trim().to_lowercase(), url))
}

/// Returns true if one lower-case entry of `NO_PROXY` matches the host of `url`, and also its port
/// if the entry names one. `*` matches every URL.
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

/// Splits an entry of `NO_PROXY` into its host and its port, if it has one. An IPv6 address has a
/// port only if the address is in brackets.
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

/// Returns true if `pattern` is this IP address, or a CIDR range that contains it.
fn covers_address(pattern: &str, address: IpAddr) -> bool {
    if let Ok(network) = pattern.parse::<IpNet>() {
        return network.contains(&address);
    }
    pattern
        .parse::<IpAddr>()
        .is_ok_and(|listed| listed.to_canonical() == address)
}

/// Returns true if the host `name` is the domain `pattern` or lies below it. A pattern that starts
/// with `.` or `*.` matches only the names below the domain.
fn covers_name(pattern: &str, name: &str) -> bool {
    let subdomains_of = pattern.strip_prefix("*.").or(pattern.strip_prefix('.'));
    // Parsing gives an international name the ASCII form that it has in a URL.
    let Ok(Host::Domain(domain)) = Host::parse(subdomains_of.unwrap_or(pattern)) else {
        return false;
    };

    name.ends_with(&format!(".{domain}")) || (subdomains_of.is_none() && name == domain)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns the host of the proxy for `url`, given variables written as in a shell.
    fn proxy_host(url: &str, variables: &str) -> Option<String> {
        let environment = |name: &str| {
            let prefix = format!("{name}=");
            variables
                .split(' ')
                .find_map(|variable| variable.strip_prefix(&prefix))
                .map(OsString::from)
        };
        let proxy = proxy_in_environment(&Url::parse(url).unwrap(), environment).unwrap()?;
        proxy.host_str().map(str::to_owned)
    }

    #[test]
    fn the_first_variable_that_is_not_empty_decides() {
        for (url, variables, expected) in [
            (
                "https://m.test",
                "HTTPS_PROXY=a https_proxy=b ALL_PROXY=c",
                Some("a"),
            ),
            (
                "https://m.test",
                "HTTPS_PROXY= https_proxy=b ALL_PROXY=c",
                Some("b"),
            ),
            (
                "https://m.test",
                "HTTP_PROXY=a ALL_PROXY= all_proxy=c",
                Some("c"),
            ),
            ("https://m.test", "HTTP_PROXY=a", None),
            ("http://m.test", "HTTPS_PROXY=a http_proxy=b", Some("b")),
            (
                "http://m.test",
                "HTTP_PROXY=a NO_PROXY= no_proxy=m.test",
                None,
            ),
            (
                "http://m.test",
                "HTTP_PROXY=a NO_PROXY=other.test no_proxy=m.test",
                Some("a"),
            ),
            ("http://localhost", "ALL_PROXY=a", None),
            ("http://127.0.0.9", "ALL_PROXY=a", None),
            ("http://[::1]", "ALL_PROXY=a", None),
        ] {
            assert_eq!(
                proxy_host(url, variables).as_deref(),
                expected,
                "{url} with {variables}"
            );
        }
    }

    #[test]
    fn a_proxy_is_read_as_people_write_it() {
        for (text, expected) in [
            ("proxy.test:3128", "http://proxy.test:3128/"),
            (" HTTPS://Proxy.test/path\n", "https://proxy.test/"),
            ("[fd00::1]:3128", "http://[fd00::1]:3128/"),
            (
                r"http://DOM\me:a@b#/?:@proxy:1",
                "http://DOM%5Cme:a%40b%23%2F%3F%3A@proxy:1/",
            ),
            ("me:a://%40%@proxy:1", "http://me:a%3A%2F%2F%40%25@proxy:1/"),
        ] {
            assert_eq!(parse_proxy_url(text).unwrap().as_str(), expected);
        }
        for text in [
            "socks5://p:1",
            "http://",
            "http:/p:1",
            "p:99999",
            "me:secret",
            "p{1}",
            "\"http://p:1\"",
            "a b",
        ] {
            assert!(parse_proxy_url(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_accepted_is_also_a_uri_to_reqwest(text in "(http://)?([ -~é]{0,8}@)?[ -~é]{1,4}(:80)?") {
            if let Ok(url) = parse_proxy_url(&text) {
                prop_assert!(url.as_str().parse::<hyper::Uri>().is_ok(), "{url}");
            }
        }
    }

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
            assert_eq!(no_proxy_covers(list, &url), expected, "{list:?} and {host}");
        }
    }
}
