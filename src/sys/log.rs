//! Writes the log to standard error. The watcher writes through a queue, so that a reader who has
//! stopped reading cannot stop the repairs.
//!
//! tracing-appender cannot replace this queue. It panics if its thread cannot start, limits lines
//! rather than bytes, and prints to standard output if it is dropped while its queue is full.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::error::Result;
use super::parallel;

const MAX_QUEUED_BYTES: usize = 256 * 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The log lines that wait to be written to standard error.
struct Queue {
    /// False until `start_queue`. Before that, lines are written directly.
    is_in_use: bool,
    lines: VecDeque<Vec<u8>>,
    /// The size of `lines`, plus that of the line which is being written.
    bytes: usize,
    /// How many lines were lost, because the queue was full or their write failed.
    dropped: u64,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    is_in_use: false,
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
});
/// Is notified whenever a line has been queued or written.
static CHANGED: Condvar = Condvar::new();

/// The log's writer. Each call of `write` must pass one whole line, which is dropped if the queue
/// is full.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = lock_queue();
        if !queue.is_in_use {
            drop(queue);
            return io::stderr().write(line);
        }

        if queue.bytes + line.len() > MAX_QUEUED_BYTES {
            queue.dropped += 1;
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.into());
            CHANGED.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the thread that writes queued lines. From then on, logging never waits for the reader.
pub fn start_queue() -> Result<()> {
    std::thread::Builder::new()
        .spawn(drain)
        .map_err(parallel::spawn_error)?;
    lock_queue().is_in_use = true;
    Ok(())
}

/// Returns how many lines have been lost since the process started.
pub fn dropped_lines() -> u64 {
    lock_queue().dropped
}

/// Waits up to a second for the queued lines to be written.
pub fn flush() {
    drop(CHANGED.wait_timeout_while(lock_queue(), FLUSH_TIMEOUT, |queue| queue.bytes > 0));
}

/// Writes queued lines to standard error, for ever. Whenever it has caught up after a loss, it logs
/// how many lines were dropped.
fn drain() {
    let mut reported = 0;
    loop {
        let waited = CHANGED.wait_while(lock_queue(), |queue| queue.lines.is_empty());
        let line = waited
            .unwrap_or_else(PoisonError::into_inner)
            .lines
            .pop_front()
            .unwrap_or_default();
        let is_written = io::stderr().write_all(&line).is_ok();

        let mut queue = lock_queue();
        queue.bytes -= line.len();
        queue.dropped += u64::from(!is_written);
        let (dropped, has_caught_up) = (queue.dropped, is_written && queue.lines.is_empty());
        drop(queue);
        CHANGED.notify_all();

        if has_caught_up && dropped > reported {
            tracing::warn!(
                lines = dropped - reported,
                "log lines were dropped while nobody read them"
            );
            reported = dropped;
        }
    }
}

fn lock_queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
