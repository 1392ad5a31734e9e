//! The history: one line of JSON for each event. Lines are only appended, so a power cut can cost
//! no more than the last one, and nothing else depends on the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use nix::fcntl::OFlag;

use super::event::{self, Event, EventKind};
use crate::sys::{Context, Result, durable, file, if_present};

const MAX_BYTES: u64 = 256 << 10;
/// What each kind keeps when the file is full. So the repairs of a contest push out no change.
const BYTES_PER_KIND: usize = 32 << 10;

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
                event::add(&mut events, event);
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
