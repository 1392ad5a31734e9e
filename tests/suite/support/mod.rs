pub mod interface;
pub mod mounts;
mod node;
mod release;
mod scenes;
mod server;
mod watcher;

use std::time::{Duration, Instant};

pub use node::*;
pub use release::*;
pub use scenes::*;
pub use server::*;
pub use watcher::*;

/// Waits for a condition. The limit only ends a test that has failed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A program or file from `.ci/install`.
pub fn lab(path: &str) -> String {
    let lab = std::env::var("CNI_LAB").unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/target/lab").into());
    format!("{lab}/{path}")
}

/// Runs a shell command that must succeed.
#[track_caller]
pub fn sh(command: &str) -> String {
    let output = std::process::Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}
