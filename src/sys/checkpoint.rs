//! Named points where a test build can be stopped, made to fail, or spared a long wait.

use std::time::Duration;

use super::error::Result;

/// Returns how long the wait called `name` lasts. That is `usual`, except that a test build
/// shortens it to two seconds if the variable `CHECKPOINT` holds `hurry@NAME`.
pub fn period(name: &str, usual: Duration) -> Duration {
    let hurries = cfg!(feature = "checkpoints") && action_at(&[name]).as_deref() == Some("hurry");
    if hurries {
        Duration::from_secs(2)
    } else {
        usual
    }
}

/// Returns the first action that the variable `CHECKPOINT` orders at one of these places.
fn action_at(places: &[&str]) -> Option<String> {
    let orders = std::env::var("CHECKPOINT").ok()?;
    let mut orders = orders.split(',').filter_map(|order| order.split_once('@'));
    orders
        .find(|(_, place)| places.contains(place))
        .map(|(action, _)| action.into())
}

/// Marks a point at which a test build can inject a fault. In this build it does nothing.
#[cfg(not(feature = "checkpoints"))]
#[inline(always)]
pub fn reach(_name: &str) -> Result<()> {
    Ok(())
}

/// Marks a point at which a test can inject a fault, and injects the one that is ordered.
///
/// The variable `CHECKPOINT` holds comma-separated `ACTION@NAME` or `ACTION@NAME#N` (the Nth
/// visit), where the action is `kill`, `stop` (SIGSTOP), `hang` (this thread only) or `fail` (EIO).
/// `CHECKPOINT_LOG` names a file that gets a line for each visit.
#[cfg(feature = "checkpoints")]
pub fn reach(name: &str) -> Result<()> {
    use std::collections::BTreeMap;
    use std::io::Write;
    use std::path::Path;
    use std::sync::{Mutex, PoisonError};

    use nix::sys::signal::{Signal, raise};

    use super::error::Context;

    static VISITS: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());
    let visit = {
        let mut visits = VISITS.lock().unwrap_or_else(PoisonError::into_inner);
        let count = visits.entry(name.into()).or_default();
        *count += 1;
        format!("{name}#{count}")
    };
    let visit_name = Path::new(&visit);
    if let Some(log) = std::env::var_os("CHECKPOINT_LOG") {
        let mut log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(log)
            .doing("log", visit_name)?;
        log.write_all(format!("{visit}\n").as_bytes())
            .doing("log", visit_name)?;
    }
    match action_at(&[name, &visit]).as_deref() {
        Some("kill") => raise(Signal::SIGKILL),
        Some("stop") => raise(Signal::SIGSTOP),
        Some("fail") => Err(nix::errno::Errno::EIO),
        Some("hang") => loop {
            std::thread::park();
        },
        _ => Ok(()),
    }
    .doing("pass checkpoint", visit_name)
}
