//! Feeds generated input to the parser that `FUZZ_TARGET` names. See `fuzz/run`.
//!
//! The product is a binary with no library, so its modules are compiled in here under their own
//! names.

#![no_main]
#![allow(
    dead_code,
    unused_imports,
    reason = "the targets call only the parsers of these modules"
)]

#[path = "../../src/observe/binary.rs"]
mod binary;
#[path = "../../src/cni/mod.rs"]
mod cni;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/model/mod.rs"]
mod model;
#[path = "../../src/source/client/no_proxy.rs"]
mod no_proxy;
#[path = "../../src/public.rs"]
mod public;
#[path = "../../src/source"]
mod source {
    pub mod decompress;
    pub mod members;
    pub mod outlet;
    pub mod tar;
    pub mod zip;
}
#[path = "../../src/sys"]
mod sys {
    pub mod file;
}
mod targets;
#[path = "../../src/text.rs"]
mod text;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("config") => targets::config,
        Ok("template") => targets::template,
        Ok("lines") => targets::lines,
        Ok("tar") => |bytes| targets::archive(bytes, source::tar::read),
        Ok("zip") => |bytes| targets::archive(bytes, source::zip::read),
        Ok("elf") => targets::elf,
        other => panic!("FUZZ_TARGET is {other:?}; fuzz/run lists the targets"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
