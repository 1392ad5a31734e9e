//! Feeds generated input to the parser that `FUZZ_TARGET` names. See `fuzz/run`.

#![no_main]

use std::sync::LazyLock;

use cni_installer::fuzz;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("config") => fuzz::config,
        Ok("template") => fuzz::template,
        Ok("lines") => fuzz::lines,
        Ok("tar") => fuzz::tar,
        Ok("zip") => fuzz::zip,
        Ok("elf") => fuzz::elf,
        other => panic!("FUZZ_TARGET is {other:?}; fuzz/run lists the targets"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
