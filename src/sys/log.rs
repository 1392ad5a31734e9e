//! Standard error. The watcher writes to it through a queue, so that a reader who has stopped
//! reading cannot stop the repairs.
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

struct Queue {
    is_in_use: bool,
    lines: VecDeque<Vec<u8>>,
    /// Of `lines`, and of the one that is being written.
    bytes: usize,
    dropped: u64,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    is_in_use: false,
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
});
static CHANGED: Condvar = Condvar::new();

/// Takes whole lines, one for each call of `write`.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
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

/// From here on, no write waits for the reader.
pub fn start_queue() -> Result<()> {
    std::thread::Builder::new()
        .spawn(drain)
        .map_err(parallel::no_thread)?;
    queue().is_in_use = true;
    Ok(())
}

/// How many lines have not reached the reader.
pub fn dropped_lines() -> u64 {
    queue().dropped
}

/// Gives the last lines a moment to get out.
pub fn flush() {
    drop(CHANGED.wait_timeout_while(queue(), FLUSH_TIMEOUT, |queue| queue.bytes > 0));
}

fn drain() {
    let mut reported = 0;
    loop {
        let waited = CHANGED.wait_while(queue(), |queue| queue.lines.is_empty());
        let line = waited
            .unwrap_or_else(PoisonError::into_inner)
            .lines
            .pop_front()
            .unwrap_or_default();
        let is_written = io::stderr().write_all(&line).is_ok();

        let mut queue = queue();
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

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
