//! One entry of a node's history. It never holds a config's content.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

/// The same thing again within this many seconds is counted in one entry.
pub const REPEAT_WINDOW: u64 = 600;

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

/// Folds each repeat into the entry that it repeats, unless a change lies between them.
pub fn add(events: &mut Vec<Event>, event: Event) {
    let mut since_last_change = events
        .iter_mut()
        .rev()
        .take_while(|earlier| earlier.kind != EventKind::Change);
    match since_last_change.find(|earlier| event.repeats(earlier)) {
        Some(earlier) => {
            earlier.count = earlier.count.saturating_add(event.count);
            earlier.last_time = event.last_time;
        }
        None => events.push(event),
    }
}
