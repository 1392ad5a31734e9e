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

/// Parses `bytes` as a network config, and runs the code that reads configs on the result. Asserts
/// that the text that we would publish means the same as the input, and that every plugin that it
/// needs has a plain file name.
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
    assert!(
        config
            .required_plugins()
            .iter()
            .all(|need| is_file_name(&need.name))
    );

    let _ = cni::interfaces(&config, None);
    let (own, mesh_entries) = cni::split_mesh_entries(&config, None, &Globs::default());
    let _ = cni::merge_mesh_entries(&own, &mesh_entries).render();
}

/// Takes the first line of `bytes` as a variable's value and the rest as a config template. Asserts
/// that filling in the value cannot add to the structure of the JSON.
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
        assert!(adds_no_structure(&filled, &plain), "{filled} and {plain}");
    }
}

/// Returns true if `filled` has the same shape as `plain`: the same kind of JSON value and, in
/// arrays, the same shape at each index. Numbers and booleans count as one kind. The members of
/// objects are not compared, because keys that are filled in may coincide.
fn adds_no_structure(filled: &Value, plain: &Value) -> bool {
    match (filled, plain) {
        (Value::Array(filled), Value::Array(plain)) => {
            filled.len() == plain.len()
                && filled
                    .iter()
                    .zip(plain)
                    .all(|(filled, plain)| adds_no_structure(filled, plain))
        }
        (Value::Object(_), Value::Object(_))
        | (Value::String(_), Value::String(_))
        | (Value::Null, Value::Null) => true,
        (Value::Number(_) | Value::Bool(_), Value::Number(_) | Value::Bool(_)) => true,
        _ => false,
    }
}

/// Feeds `bytes` to the parsers of small texts: the vars file, checksum files, flannel's subnet
/// file, versions and `NO_PROXY`. Asserts that a vars file yields only valid variable names.
pub fn lines(bytes: &[u8]) {
    if let Ok(variables) = cni::parse_vars_file(bytes) {
        assert!(variables.keys().all(|name| cni::is_variable_name(name)));
    }
    let _ = checksum::read_file(bytes, "a.tgz");

    let text = String::from_utf8_lossy(bytes);
    let _ = SubnetFile::parse(&text).map(|file| file.stray_subnet());
    let _ = text.parse::<Version>();
    no_proxy(&text);
}

/// Matches a value of `NO_PROXY` against a host name, an IPv4 address and an IPv6 address.
fn no_proxy(value: &str) {
    for url in [
        "https://mirror.test:8443",
        "http://10.1.2.3",
        "http://[fd00::1]",
    ] {
        download::no_proxy_covers(value, &url.parse().expect("it is a URL"));
    }
}

/// Reads `bytes` as a tar archive, and asserts that every accepted plugin has a safe name.
pub fn tar(bytes: &[u8]) {
    download::fuzz::tar(memory_file(bytes));
}

/// Reads `bytes` as a zip archive, and asserts that every accepted plugin has a safe name.
pub fn zip(bytes: &[u8]) {
    download::fuzz::zip(memory_file(bytes));
}

/// Reads `bytes` as the file of a plugin. Asserts that any content counts as a program or as having
/// a defect, and never gives a read error.
pub fn elf(bytes: &[u8]) {
    let file = memory_file(bytes);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    assert!(node::read_program_header(path.as_ref()).is_ok());
}

/// Returns a file in memory that holds `bytes`, positioned at its start.
fn memory_file(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("input", MFdFlags::empty()).expect("there is memory"));
    file.write_all(bytes)
        .and_then(|()| file.rewind())
        .expect("there is memory");
    file
}
