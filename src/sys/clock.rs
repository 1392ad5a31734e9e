//! The wall clock.

use std::time::{Duration, SystemTime};

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

/// In UTC, as RFC 3339 has it.
pub fn format(unix_time: u64) -> String {
    /// The end of the year 9999, past which there is no such form.
    const LATEST: u64 = 253_402_300_799;
    humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + Duration::from_secs(unix_time.min(LATEST)),
    )
    .to_string()
}
