//! Stand-in plugins, archives and configs.

use std::io::Write;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// Tags that the catalog does not know. `NEW` adds `tap`, drops `vlan`, and supports CNI 1.1.0.
pub const OLD: &str = "v0.1.0";
pub const NEW: &str = "v0.2.0";
pub const FLANNEL: &str = "v0.1.0-flannel1";
pub const ARCH: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn plugin(name: &str, version: &str) -> String {
    let newest = if version == OLD { "" } else { r#","1.1.0""# };
    format!(
        "#!/bin/sh\n[ -n \"$CNI_COMMAND\" ] || {{ echo 'stand-in {name} plugin {version}' >&2; exit; }}\n\
         echo '{{\"supportedVersions\":[\"0.3.1\",\"1.0.0\"{newest}]}}'\n"
    )
}

pub fn plugin_names(version: &str) -> [&'static str; 5] {
    [
        "bridge",
        "host-local",
        "loopback",
        "portmap",
        if version == OLD { "vlan" } else { "tap" },
    ]
}

/// Returns a tar header with the name exactly as given. `tar::Builder` would refuse a hostile name.
pub fn header(name: &str, kind: EntryType, size: u64, link: &str) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o4600);
    header.set_uid(1001);
    header.set_cksum();
    header
}

pub fn add_file(builder: &mut Builder<Vec<u8>>, name: &str, content: impl AsRef<[u8]>) {
    builder
        .append(
            &header(name, EntryType::Regular, content.as_ref().len() as u64, ""),
            content.as_ref(),
        )
        .unwrap();
}

/// Returns an archive laid out like upstream's, plus what `extra` adds.
pub fn tarball(version: &str, extra: impl FnOnce(&mut Builder<Vec<u8>>)) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    builder
        .append(&header("./", EntryType::Directory, 0, ""), &[][..])
        .unwrap();
    add_file(&mut builder, "./LICENSE", "a licence");
    add_file(&mut builder, "./README.md", "# plugins");
    for name in plugin_names(version) {
        add_file(&mut builder, &format!("./{name}"), plugin(name, version));
    }
    extra(&mut builder);
    builder.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn archive(version: &str) -> Vec<u8> {
    gzip(&tarball(version, |_| {}))
}

pub fn archive_of(names: &[&str], version: &str) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for name in names {
        add_file(&mut builder, name, plugin(name, version));
    }
    gzip(&builder.into_inner().unwrap())
}

/// Returns a `[source.NAME]` table for the settings file. `url` must be a TOML value.
pub fn source(name: &str, url: &str, bytes: &[u8], more: &str) -> String {
    format!(
        "[source.{name}]\nurl = {url}\nsha256 = \"{}\"\n{more}\n",
        sha256(bytes)
    )
}

pub fn flannel_archive() -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    add_file(
        &mut builder,
        &format!("flannel-{ARCH}"),
        plugin("flannel", FLANNEL),
    );
    gzip(&builder.into_inner().unwrap())
}

pub fn plugins_path(version: &str, arch: &str) -> String {
    format!(
        "containernetworking/plugins/releases/download/{version}/cni-plugins-linux-{arch}-{version}.tgz"
    )
}

pub fn flannel_path(tag: &str, arch: &str) -> String {
    format!(
        "flannel-io/cni-plugin/releases/download/{tag}/cni-plugin-flannel-linux-{arch}-{}.tgz",
        &tag[..6]
    )
}

/// Returns the header of an executable for another architecture than this machine's.
pub fn foreign_elf() -> Vec<u8> {
    let mut elf = b"\x7fELF\x02\x01\x01".to_vec();
    elf.resize(64, 0);
    elf[18] = 243;
    elf
}

pub fn conflist(network: &str, cni_version: &str, types: &[&str]) -> String {
    let plugins: Vec<Value> = types.iter().map(|name| json!({"type": name})).collect();
    json!({"name": network, "cniVersion": cni_version, "plugins": plugins}).to_string()
}

pub fn single(network: &str, plugin: &str) -> String {
    json!({"name": network, "cniVersion": "0.3.1", "type": plugin}).to_string()
}
