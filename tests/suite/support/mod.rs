pub mod cluster;
pub mod cri;
pub mod doctor;
pub mod firewalls;
pub mod interface;
pub mod live;
pub mod mounts;
mod node;
mod release;
mod released;
mod runtimes;
mod scenes;
mod server;
pub mod services;
mod situation;
mod watcher;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub use node::*;
pub use release::*;
pub use released::*;
pub use runtimes::*;
pub use scenes::*;
pub use server::*;
pub use situation::*;
pub use watcher::*;

/// Waits until a condition holds. The time limit is generous, since it only serves to end a test
/// that has failed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns the path of a program or file in the lab that `.ci/install` builds.
pub fn lab(path: &str) -> String {
    let lab = std::env::var("CNI_LAB")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/target/lab").into());
    format!("{lab}/{path}")
}

/// Returns the number in an environment variable, if it is set.
pub fn number_from(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{variable} is not a number: {text}")),
    )
}

/// Does `work` on each item, a few at a time. The results are in the items' order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(BTreeMap::new());
    std::thread::scope(|scope| {
        for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    let Some(item) = items.get(index) else { break };
                    let result = work(item);
                    results.lock().unwrap().insert(index, result);
                }
            });
        }
    });
    results.into_inner().unwrap().into_values().collect()
}

/// Runs a shell command that must succeed.
#[track_caller]
pub fn sh(command: &str) -> String {
    let output = std::process::Command::new("sh")
        .args(["-ec", command])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{command}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into()
}
