//! The wall clock.

use std::time::{Duration, SystemTime};

use nix::time::ClockId;

/// Returns the seconds since 1970, or 0 if the clock is set earlier than that.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

/// Returns when this machine booted, as the time since 1970. That moment moves when the clock is
/// set, and by the time for which the machine is suspended.
pub fn boot_time() -> nix::Result<Duration> {
    let now = Duration::from(ClockId::CLOCK_REALTIME.now()?);
    Ok(now.saturating_sub(ClockId::CLOCK_MONOTONIC.now()?.into()))
}

/// Formats seconds since 1970 as an RFC 3339 time in UTC.
pub fn format(unix_time: u64) -> String {
    /// The end of the year 9999, which is the last time that RFC 3339 can express.
    const LATEST: u64 = 253_402_300_799;
    humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + Duration::from_secs(unix_time.min(LATEST)),
    )
    .to_string()
}
