//! The history: one line of JSON for each event. Lines are only appended, so a power cut can cost
//! no more than the last one, and nothing else depends on the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

use crate::sys::{Context, Result, durable, file, if_present};

const MAX_BYTES: u64 = 256 << 10;
/// What each kind keeps when the file is full. So the repairs of a contest push out no change.
const BYTES_PER_KIND: usize = 32 << 10;
/// The same thing again within this many seconds is counted in one entry.
const REPEAT_WINDOW: u64 = 600;
/// An event may wait some seconds for the lock, and so be written after one with a later time.
const MAX_DELAY: u64 = 60;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Event {
    /// When it first and last happened, in Unix seconds.
    pub time: u64,
    pub last_time: u64,
    pub count: u64,
    pub kind: EventKind,
    /// The current one afterwards.
    pub generation: Option<u64>,
    /// The command, or what moved the watcher.
    pub cause: String,
    pub summary: String,
}

/// Its name is public, as `events[].kind`.
#[derive(
    Clone,
    Copy,
    Debug,
    Deserialize,
    Display,
    Eq,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EventKind {
    Change,
    Repair,
    Refusal,
    Recovery,
}

impl Event {
    /// Whether the clock was set back between `earlier` and this one.
    pub fn is_dated_before(&self, earlier: &Self) -> bool {
        self.time.saturating_add(MAX_DELAY) < earlier.time
    }

    pub fn repeats(&self, earlier: &Self) -> bool {
        let is_soon_after = self
            .time
            .checked_sub(earlier.last_time)
            .is_some_and(|gap| gap < REPEAT_WINDOW);
        is_soon_after
            && (self.kind, self.generation) == (earlier.kind, earlier.generation)
            && (&self.cause, &self.summary) == (&earlier.cause, &earlier.summary)
    }
}

/// Folds each repeat into the entry that it repeats. Any other event goes to the end, whatever its
/// time.
fn add(events: &mut Vec<Event>, event: Event) {
    match repeated(events, &event) {
        Some(place) => {
            let earlier = &mut events[place];
            earlier.count = earlier.count.saturating_add(event.count);
            earlier.last_time = event.last_time;
        }
        None => events.push(event),
    }
}

/// The place of the entry that `event` repeats. The search ends at a change, and where the clock
/// was set back: a time from before that may look recent, and is not.
fn repeated(events: &[Event], event: &Event) -> Option<usize> {
    let mut next = event;
    for (place, earlier) in events.iter().enumerate().rev() {
        if earlier.kind == EventKind::Change || next.is_dated_before(earlier) {
            return None;
        }
        if event.repeats(earlier) {
            return Some(place);
        }
        next = earlier;
    }
    None
}

pub struct History(pub(super) PathBuf);

impl History {
    /// Oldest first. A line that is torn, or of a kind that a later release added, is passed over.
    pub fn read(&self) -> Result<Vec<Event>> {
        let mut bytes = Vec::new();
        if let Some(file) = if_present(file::open_regular(&self.0)).doing("read", &self.0)? {
            file.take(2 * MAX_BYTES)
                .read_to_end(&mut bytes)
                .doing("read", &self.0)?;
        }

        let mut events = Vec::new();
        for line in bytes.split(|byte| *byte == b'\n') {
            if let Ok(event) = serde_json::from_slice(line) {
                add(&mut events, event);
            }
        }
        Ok(events)
    }

    /// The caller holds the lock.
    pub fn append(&self, event: &Event) -> Result<()> {
        if self.append_line(&line_of(event)).doing("write", &self.0)? > MAX_BYTES {
            self.shorten()?;
        }
        Ok(())
    }

    /// Returns the new size.
    fn append_line(&self, line: &str) -> std::io::Result<u64> {
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(flags.bits())
            .open(&self.0)?;

        let mut last_byte = *b"\n";
        if let Some(offset) = file.metadata()?.len().checked_sub(1) {
            file.read_exact_at(&mut last_byte, offset)?;
        }
        let end_of_torn_line = if last_byte == *b"\n" { "" } else { "\n" };
        file.write_all(format!("{end_of_torn_line}{line}").as_bytes())?;
        file.sync_data()?;
        Ok(file.metadata()?.len())
    }

    fn shorten(&self) -> Result<()> {
        let mut used = BTreeMap::<EventKind, usize>::new();
        let mut kept = Vec::new();
        for event in self.read()?.iter().rev() {
            let (line, used) = (line_of(event), used.entry(event.kind).or_default());
            *used += line.len();
            if *used <= BYTES_PER_KIND {
                kept.push(line);
            }
        }
        kept.reverse();
        durable::replace_with(&self.0, |file| file.write(kept.concat().as_bytes()))
    }
}

fn line_of(event: &Event) -> String {
    format!("{}\n", serde_json::json!(event))
}
