//! The history, `history.jsonl`, which has one line of JSON for each event on the node.
//!
//! Lines are appended, so a power cut can cost no more than the last line. Nothing else depends on
//! the file. Repeated events are folded into one when the file is read.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

use crate::sys::{Context, Result, durable, file, if_present};

/// The size above which the file is shortened.
const MAX_BYTES: u64 = 256 << 10;
/// How much of each kind of event is kept when the file is shortened. Each kind has its own share,
/// so that many repairs of a contested file cannot push out a change.
const BYTES_PER_KIND: usize = 32 << 10;
/// An event that happens again within this many seconds is counted in the earlier entry.
const REPEAT_WINDOW: u64 = 600;
/// How many seconds an event's time may lie before that of the preceding entry. An event may wait
/// for the lock, and so be written after an event with a later time.
const MAX_DELAY: u64 = 60;

/// One entry of a node's history. It never holds a config's content.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Event {
    /// When the event first happened, in Unix seconds.
    pub time: u64,
    /// When the event last happened, in Unix seconds.
    pub last_time: u64,
    /// How often the event happened between those two times.
    pub count: u64,
    pub kind: EventKind,
    /// The number of the generation that was current after the event, if there was one.
    pub generation: Option<u64>,
    /// The command that was run, or what prompted the watcher to act.
    pub cause: String,
    pub summary: String,
}

/// What kind of thing happened. The variants' names are public, as `events[].kind`.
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
    /// A saved file was deleted for want of room, or could not be saved at all.
    Eviction,
}

impl Event {
    /// Returns true if this event is dated well before `earlier`, although it was written later.
    /// That shows that the clock was set back between the two.
    pub fn is_dated_before(&self, earlier: &Self) -> bool {
        self.time.saturating_add(MAX_DELAY) < earlier.time
    }

    /// Returns true if this event says the same as `earlier`, and follows it within
    /// `REPEAT_WINDOW`.
    pub fn repeats(&self, earlier: &Self) -> bool {
        let is_soon_after = self
            .time
            .checked_sub(earlier.last_time)
            .is_some_and(|gap| gap < REPEAT_WINDOW);
        let is_same_event = (self.kind, self.generation) == (earlier.kind, earlier.generation)
            && (&self.cause, &self.summary) == (&earlier.cause, &earlier.summary);
        is_soon_after && is_same_event
    }
}

/// Appends `event` to `events`, whatever its time. If it repeats an earlier entry, it is counted in
/// that entry instead.
fn add_or_count(events: &mut Vec<Event>, event: Event) {
    match find_repeated(events, &event) {
        Some(index) => {
            let earlier = &mut events[index];
            earlier.count = earlier.count.saturating_add(event.count);
            earlier.last_time = event.last_time;
        }
        None => events.push(event),
    }
}

/// Returns the index of the entry that `event` repeats, searching from the newest entry.
///
/// The search ends at a change. It also ends where the clock was set back, because an old entry
/// from before that point may look recent.
fn find_repeated(events: &[Event], event: &Event) -> Option<usize> {
    let mut next = event;
    for (index, earlier) in events.iter().enumerate().rev() {
        if earlier.kind == EventKind::Change || next.is_dated_before(earlier) {
            return None;
        }
        if event.repeats(earlier) {
            return Some(index);
        }
        next = earlier;
    }
    None
}

/// The history file at this path.
pub struct History(pub(super) PathBuf);

impl History {
    /// Reads all events, oldest first, with repeats folded together. Skips a line that is torn, or
    /// whose kind was added by a later release.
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
                add_or_count(&mut events, event);
            }
        }
        Ok(events)
    }

    /// Appends an event, and shortens the file if it has grown too large. The caller holds the
    /// node's lock.
    pub fn append(&self, event: &Event) -> Result<()> {
        let size = self
            .append_line(&json_line(event))
            .doing("write", &self.0)?;
        if size > MAX_BYTES {
            self.shorten()?;
        }
        Ok(())
    }

    /// Appends `line` and syncs it, and returns the file's new size. A torn last line is ended
    /// first, so that it does not spoil the new line.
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

    /// Rewrites the file with only the newest `BYTES_PER_KIND` of each kind of event.
    fn shorten(&self) -> Result<()> {
        let mut used = BTreeMap::<EventKind, usize>::new();
        let mut kept = Vec::new();
        for event in self.read()?.iter().rev() {
            let (line, used) = (json_line(event), used.entry(event.kind).or_default());
            *used += line.len();
            if *used <= BYTES_PER_KIND {
                kept.push(line);
            }
        }
        kept.reverse();
        durable::replace_with(&self.0, |file| file.write(kept.concat().as_bytes()))
    }
}

fn json_line(event: &Event) -> String {
    format!("{}\n", serde_json::json!(event))
}
