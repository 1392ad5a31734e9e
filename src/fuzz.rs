//! The fuzz targets, which `fuzz/run` feeds with generated input. Each asserts what must hold for
//! any input, besides that nothing panics, hangs or runs out of memory.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::Value;

use crate::cni::{self, Multus, NetworkConfig, SubnetFile, Version};
use crate::sys::{Globs, checksum, is_file_name};
use crate::{download, node};

/// What we would publish means what was given, and every reader of a config copes with it.
pub fn config(bytes: &[u8]) {
    for as_list in [false, true] {
        if let Ok(foreign) = NetworkConfig::load_foreign(bytes, as_list, "cbr0") {
            let _ = Multus::of(&foreign).map(|multus| (multus.target(), multus.paths().count()));
        }
    }
    let Ok((config, text)) = NetworkConfig::from_input(bytes) else {
        return;
    };
    assert!(NetworkConfig::load(text.as_bytes(), true).is_ok_and(|published| published == config));
    assert!(config.needs().iter().all(|need| is_file_name(&need.name)));

    let _ = cni::interfaces(&config, None);
    let (own, chained) = cni::split_mesh_entries(&config, None, &Globs::default());
    let _ = cni::merge_mesh_entries(&own, &chained).render();
}

/// The first line is a value, and the rest a template. No value changes a config's structure.
pub fn template(bytes: &[u8]) {
    let Some((value, template)) = str::from_utf8(bytes)
        .ok()
        .and_then(|text| text.split_once('\n'))
    else {
        return;
    };
    let fill = |value: &str| {
        let text = cni::substitute(template, |_| Some(value.into())).ok()?;
        serde_json::from_str::<Value>(&text).ok()
    };
    if let (Some(plain), Some(filled)) = (fill("1"), fill(value)) {
        assert!(is_within(&filled, &plain), "{filled} and {plain}");
    }
}

/// Whether `filled` has nothing that `plain` lacks. Keys that are filled in may coincide.
fn is_within(filled: &Value, plain: &Value) -> bool {
    match (filled, plain) {
        (Value::Array(filled), Value::Array(plain)) => {
            filled.len() == plain.len()
                && filled
                    .iter()
                    .zip(plain)
                    .all(|(filled, plain)| is_within(filled, plain))
        }
        (Value::Object(_), Value::Object(_))
        | (Value::String(_), Value::String(_))
        | (Value::Null, Value::Null) => true,
        (Value::Number(_) | Value::Bool(_), Value::Number(_) | Value::Bool(_)) => true,
        _ => false,
    }
}

/// The vars file, flannel's subnet file, checksum files, versions and `NO_PROXY`.
pub fn lines(bytes: &[u8]) {
    if let Ok(found) = cni::parse_vars_file(bytes) {
        assert!(found.keys().all(|name| cni::is_variable_name(name)));
    }
    let _ = checksum::read_file(bytes, "a.tgz");

    let text = String::from_utf8_lossy(bytes);
    let _ = SubnetFile::parse(&text).map(|file| file.stray_subnet());
    let _ = text.parse::<Version>();
    no_proxy(&text);
}

/// Matches a value of `NO_PROXY` against each kind of host.
fn no_proxy(value: &str) {
    for url in [
        "https://mirror.test:8443",
        "http://10.1.2.3",
        "http://[fd00::1]",
    ] {
        download::no_proxy_covers(value, &url.parse().expect("it is a URL"));
    }
}

pub fn tar(bytes: &[u8]) {
    download::fuzz::tar(in_memory(bytes));
}

pub fn zip(bytes: &[u8]) {
    download::fuzz::zip(in_memory(bytes));
}

/// Any content is a program or has a defect. It is never an error of reading.
pub fn elf(bytes: &[u8]) {
    let file = in_memory(bytes);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    assert!(node::read_program_header(path.as_ref()).is_ok());
}

fn in_memory(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("input", MFdFlags::empty()).expect("there is memory"));
    file.write_all(bytes)
        .and_then(|()| file.rewind())
        .expect("there is memory");
    file
}
