//! Named points where a test build can be stopped, made to fail, or spared a long wait.

use std::time::Duration;

use crate::error::Result;

/// `usual`, unless a test build finds `hurry@NAME` in `CHECKPOINT`.
pub fn period(name: &str, usual: Duration) -> Duration {
    let is_ordered = |orders: String| orders.split(',').any(|order| order.strip_prefix("hurry@") == Some(name));
    let hurries = cfg!(feature = "checkpoints") && std::env::var("CHECKPOINT").is_ok_and(is_ordered);
    if hurries { Duration::from_secs(2) } else { usual }
}

#[cfg(not(feature = "checkpoints"))]
#[inline(always)]
pub fn reach(_name: &str) -> Result<()> {
    Ok(())
}

/// `CHECKPOINT_LOG` names a file that gets a line for each checkpoint. `CHECKPOINT` holds
/// comma-separated `ACTION@NAME` or `ACTION@NAME#N` (the Nth visit), where the action is `kill`,
/// `stop` (SIGSTOP), `hang` (this thread only) or `fail` (EIO).
#[cfg(feature = "checkpoints")]
pub fn reach(name: &str) -> Result<()> {
    use std::collections::BTreeMap;
    use std::io::Write;
    use std::path::Path;
    use std::sync::{Mutex, PoisonError};

    use nix::sys::signal::{Signal, raise};

    use crate::error::Context;

    static VISITS: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());
    let visit = {
        let mut visits = VISITS.lock().unwrap_or_else(PoisonError::into_inner);
        let count = visits.entry(name.into()).or_default();
        *count += 1;
        format!("{name}#{count}")
    };
    let here = Path::new(&visit);
    if let Some(log) = std::env::var_os("CHECKPOINT_LOG") {
        let mut log = std::fs::File::options().create(true).append(true).open(log).doing("log", here)?;
        log.write_all(format!("{visit}\n").as_bytes()).doing("log", here)?;
    }
    let orders = std::env::var("CHECKPOINT").unwrap_or_default();
    let mut orders = orders.split(',').filter_map(|order| order.split_once('@'));
    match orders.find(|(_, at)| *at == name || *at == visit).map(|(action, _)| action) {
        Some("kill") => raise(Signal::SIGKILL),
        Some("stop") => raise(Signal::SIGSTOP),
        Some("fail") => Err(nix::errno::Errno::EIO),
        Some("hang") => loop {
            std::thread::park();
        },
        _ => Ok(()),
    }
    .doing("pass checkpoint", here)
}
