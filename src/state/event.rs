//! One entry of a node's history. It never holds a config's content.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

/// The same thing again within this many seconds is counted in one entry.
pub const REPEAT_WINDOW: u64 = 600;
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
pub fn add(events: &mut Vec<Event>, event: Event) {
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
pub fn repeated(events: &[Event], event: &Event) -> Option<usize> {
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
