//! Tests `unpack` on generated tar and zip archives, both whole and damaged.
use std::io::Write;

use ::tar::{Builder, Header};
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;

use super::*;

/// Unpacks an archive, and checks that each plugin is in the workspace under its true digest.
fn unpack_bytes(bytes: &[u8]) -> Result<BTreeMap<String, Digest>> {
    let dir = tempfile::tempdir().unwrap();
    let workspace = Workspace::new(dir.path().into(), 0o700);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let plugins = unpack(file, "it", &workspace, UnpackOptions::ALL)?;
    for digest in plugins.values() {
        assert_eq!(
            Digest::of(&std::fs::read(workspace.blob(*digest).unwrap()).unwrap()),
            *digest
        );
    }
    Ok(plugins)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Packs `files` below `prefix` as plain tar, with PAX headers or else with GNU headers.
fn tar_archive(files: &BTreeMap<String, Vec<u8>>, prefix: &str, pax: bool) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (name, content) in files {
        let path = format!("{prefix}{name}");
        let mut header = if pax {
            Header::new_ustar()
        } else {
            Header::new_gnu()
        };
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        if pax {
            builder
                .append_pax_extensions([("path", path.as_bytes())])
                .unwrap();
        }
        builder
            .append_data(&mut header, if pax { "short" } else { &path }, &content[..])
            .unwrap();
    }
    builder.into_inner().unwrap()
}

/// Generates up to four scripts or ELF-like files, by name.
fn plugins() -> impl Strategy<Value = BTreeMap<String, Vec<u8>>> {
    let content = (
        prop::sample::select(vec![&b"#!"[..], b"\x7fELF"]),
        prop::collection::vec(any::<u8>(), 0..1500),
    );
    prop::collection::btree_map(
        "[a-z][a-z-]{0,9}",
        content.prop_map(|(magic, rest)| [magic, &rest].concat()),
        1..5,
    )
}

fn digests(files: &BTreeMap<String, Vec<u8>>) -> BTreeMap<String, Digest> {
    files
        .iter()
        .map(|(name, content)| (name.clone(), Digest::of(content)))
        .collect()
}

#[test]
fn a_copy_that_cannot_be_read_is_no_fault_of_the_archive() {
    let dir = tempfile::tempdir().unwrap();
    let workspace = Workspace::new(dir.path().into(), 0o700);
    let write_only = File::create(dir.path().join("copy")).unwrap();

    assert_eq!(
        unpack(write_only, "it", &workspace, UnpackOptions::ALL)
            .unwrap_err()
            .kind,
        ErrorKind::Io
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_packing_gives_the_same_plugins(
        plugins in plugins(), prefix in "(|\\./|cni/bin/|d{120}/|bin\\\\)", pax: bool, gzip_members in 0..4usize, padding in 0..2000usize,
    ) {
        let mut files = plugins.clone();
        files.extend([("LICENSE".into(), b"Apache".to_vec()), ("._a".into(), b"\0\x05\x16\x07".to_vec()), ("EMPTY".into(), Vec::new())]);
        let tar = tar_archive(&files, &prefix, pax);
        let mut bytes = tar.len().checked_div(gzip_members).map_or(tar.clone(), |size| tar.chunks(size + 1).flat_map(gzip).collect());
        bytes.resize(bytes.len() + padding, 0);
        prop_assert_eq!(unpack_bytes(&bytes), Ok(digests(&plugins)));
    }

    #[test]
    fn a_cut_archive_is_refused(plugins in plugins(), cut: prop::sample::Index, compressed: bool) {
        let tar = tar_archive(&plugins, "", false);
        // The second block of tar's end marker carries nothing.
        let bytes = if compressed { gzip(&tar) } else { tar[..tar.len() - 512].to_vec() };
        prop_assert_eq!(unpack_bytes(&bytes[..cut.index(bytes.len())]).map_err(|error| error.kind), Err(ErrorKind::InvalidArchive));
    }

    #[test]
    fn a_flipped_bit_never_gives_other_plugins(plugins in plugins(), place: prop::sample::Index, bit in 0..8u8) {
        let mut bytes = gzip(&tar_archive(&plugins, "", false));
        *place.get_mut(&mut bytes) ^= 1u8 << bit;
        prop_assert!(unpack_bytes(&bytes).map_or_else(|error| error.kind == ErrorKind::InvalidArchive, |found| found == digests(&plugins)));
    }
}

/// Packs `files` below `prefix` as a zip archive, deflated or else stored.
fn zip_archive(files: &BTreeMap<String, Vec<u8>>, prefix: &str, deflates: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = rawzip::ZipArchiveWriter::new(&mut bytes);
    for (name, content) in files {
        let method = if deflates {
            rawzip::CompressionMethod::DEFLATE
        } else {
            rawzip::CompressionMethod::STORE
        };
        let (mut entry, config) = writer
            .new_file(format!("{prefix}{name}").as_str())
            .compression_method(method)
            .start()
            .unwrap();
        let descriptor = if deflates {
            let mut data = config.wrap(flate2::write::DeflateEncoder::new(
                &mut entry,
                Compression::fast(),
            ));
            data.write_all(content).unwrap();
            let (encoder, descriptor) = data.finish().unwrap();
            encoder.finish().unwrap();
            descriptor
        } else {
            let mut data = config.wrap(&mut entry);
            data.write_all(content).unwrap();
            data.finish().unwrap().1
        };
        entry.finish(descriptor).unwrap();
    }
    writer.finish().unwrap();
    bytes
}

/// Generates up to four scripts, by name.
fn programs() -> impl Strategy<Value = BTreeMap<String, Vec<u8>>> {
    let program = prop::collection::vec(any::<u8>(), 0..3000)
        .prop_map(|rest| [b"#!".to_vec(), rest].concat());
    prop::collection::btree_map("[a-z][a-z-]{0,12}", program, 1..5)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..crate::seeded() })]

    #[test]
    fn a_zip_gives_the_same_plugins_as_a_tar(files in programs(), prefix in "(|bin/|a/b/)", deflates: bool) {
        prop_assert_eq!(unpack_bytes(&zip_archive(&files, &prefix, deflates)).unwrap(), unpack_bytes(&tar_archive(&files, &prefix, false)).unwrap());
    }

    #[test]
    fn a_damaged_zip_is_refused_or_gives_only_whole_plugins(files in programs(), deflates: bool, place: prop::sample::Index, cuts: bool) {
        let mut bytes = zip_archive(&files, "", deflates);
        let place = place.index(bytes.len());
        if cuts { bytes.truncate(place) } else { bytes[place] ^= 0x55 }
        match unpack_bytes(&bytes) {
            Ok(plugins) => prop_assert!(plugins.values().all(|digest| files.values().any(|file| Digest::of(file) == *digest))),
            Err(error) => prop_assert_eq!(error.kind, ErrorKind::InvalidArchive),
        }
    }
}
