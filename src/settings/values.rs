//! Parsers for single values. Each error says what was expected.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use strum::VariantNames;

use crate::model::arch::Arch;
use crate::model::names::is_file_name;

/// Keeps sums of instants and durations far from overflow.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// An absolute path with no `..`, so that it stays under the root and compares equal to itself.
pub fn node_path(text: &str, base: &Path) -> PathBuf {
    base.join(text).components().fold(PathBuf::new(), |mut path, part| {
        if part == Component::ParentDir {
            path.pop();
        } else {
            path.push(part);
        }
        path
    })
}

pub fn conflist_name(text: &str, _: &Path) -> Result<String, &'static str> {
    if !is_file_name(text) {
        return Err("expected a file name, with no directory");
    }
    if !text.ends_with(".conflist") {
        return Err("the name must end in .conflist, or the runtime will not read it as a list");
    }
    Ok(text.into())
}

pub fn mode(text: &str, _: &Path) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok();
    mode.filter(|mode| *mode <= 0o777 && mode & 0o400 != 0)
        .ok_or("expected an octal mode that its owner can read, such as 0644")
}

pub fn local_plugin(text: &str, base: &Path) -> Result<(String, PathBuf), &'static str> {
    match text.split_once('=').map(|(name, path)| (name.trim(), path.trim())) {
        Some((name, path)) if is_file_name(name) && !path.is_empty() => Ok((name.into(), base.join(path))),
        _ => Err("expected NAME=PATH, such as flannel=/tmp/flannel-amd64"),
    }
}

pub fn duration(text: &str, _: &Path) -> Result<Duration, &'static str> {
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    Ok(parsed.map_err(|_| "expected a duration, such as 30s or 5m")?.min(LONGEST))
}

pub fn interval(text: &str, base: &Path) -> Result<Duration, &'static str> {
    Some(duration(text, base)?)
        .filter(|interval| !interval.is_zero())
        .ok_or("expected a duration above zero, such as 60s")
}

pub fn address(text: &str, _: &Path) -> Result<SocketAddr, &'static str> {
    let on = |prefix: &str, ip: Ipv4Addr| Some(SocketAddr::from((ip, text.strip_prefix(prefix)?.parse().ok()?)));
    let address =
        text.parse().ok().or_else(|| on(":", Ipv4Addr::UNSPECIFIED)).or_else(|| on("localhost:", Ipv4Addr::LOCALHOST));
    address.ok_or("expected an address and port, such as 127.0.0.1:9740, [::]:9740 or :9740")
}

pub fn node_name(text: &str, _: &Path) -> Result<String, &'static str> {
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if is_name { Ok(text.to_lowercase()) } else { Err("expected the name of a Kubernetes Node") }
}

pub fn arch(text: &str, _: &Path) -> Result<Arch, String> {
    text.trim_start_matches("linux/").parse().map_err(|_| format!("expected one of {}", Arch::VARIANTS.join(", ")))
}
