//! Tells a fight over a file from a few accidents, and backs its repairs off.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::install::FileState;
use crate::state::{Contest, LONGEST_NOTE};
use crate::sys::clock::unix_time;
use crate::sys::{Digest, Root, base_name};

/// This many repairs of one file within the window make a contest.
const REPAIRS: usize = 6;
const WINDOW: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A contest ends once the file has stayed right this long.
const PEACE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Contests(BTreeMap<PathBuf, RepairLog>);

#[derive(Default)]
struct RepairLog {
    /// When, and what content was found.
    repairs: Vec<(Instant, Option<Digest>)>,
    fight: Option<Fight>,
}

struct Fight {
    note: Contest,
    pause: Duration,
    repaired: Instant,
}

impl Contests {
    /// Notes a repair, and returns the contest if it begins with this one.
    pub fn repaired(
        &mut self,
        path: &Path,
        state: FileState,
        found: Option<Digest>,
        rival: impl FnOnce() -> String,
        now: Instant,
    ) -> Option<Contest> {
        let history = self.0.entry(path.into()).or_default();
        history
            .repairs
            .retain(|(time, _)| now.duration_since(*time) < WINDOW);
        history.repairs.push((now, found));
        let pause = match &history.fight {
            Some(fight) => (fight.pause * 2).min(LONGEST_PAUSE),
            None if history.repairs.len() >= REPAIRS => FIRST_PAUSE,
            None => return None,
        };
        let until = unix_time() + LONGEST_NOTE.min(2 * (pause + PEACE).as_secs());
        let note = Contest {
            path: path.to_string_lossy().into(),
            difference: difference(state).into(),
            observed: observed(&history.repairs, now),
            rival: rival(),
            until,
        };
        history
            .fight
            .replace(Fight {
                note: note.clone(),
                pause,
                repaired: now,
            })
            .is_none()
            .then_some(note)
    }

    /// Ends the contests whose files are at peace, and returns those.
    pub fn settle(&mut self, is_drifted: impl Fn(&Path) -> bool, now: Instant) -> Vec<PathBuf> {
        self.0.retain(|_, history| {
            history.fight.is_some()
                || history
                    .repairs
                    .last()
                    .is_some_and(|(last, _)| now.duration_since(*last) < WINDOW)
        });
        let is_over = |path: &PathBuf, history: &mut RepairLog| {
            history
                .fight
                .as_ref()
                .is_some_and(|fight| now >= fight.repaired + PEACE && !is_drifted(path))
        };
        self.0
            .extract_if(.., is_over)
            .map(|(path, _)| path)
            .collect()
    }

    /// The files whose next repair is not yet due.
    pub fn held(&self, now: Instant) -> impl Iterator<Item = PathBuf> {
        self.fights()
            .filter(move |(_, fight)| now < fight.repaired + fight.pause)
            .map(|(path, _)| path.clone())
    }

    pub fn includes(&self, path: &Path) -> bool {
        self.0
            .get(path)
            .is_some_and(|history| history.fight.is_some())
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.fights()
            .flat_map(|(_, fight)| [fight.repaired + fight.pause, fight.repaired + PEACE])
            .filter(|time| *time > now)
            .min()
    }

    pub fn notes(&self) -> Vec<Contest> {
        self.fights().map(|(_, fight)| fight.note.clone()).collect()
    }

    fn fights(&self) -> impl Iterator<Item = (&PathBuf, &Fight)> {
        self.0
            .iter()
            .filter_map(|(path, history)| Some((path, history.fight.as_ref()?)))
    }
}

fn observed(repairs: &[(Instant, Option<Digest>)], now: Instant) -> String {
    let Some((first, found)) = repairs.first() else {
        return String::new();
    };
    let pace = format!(
        "{} time(s) in {} s",
        repairs.len(),
        now.duration_since(*first).as_secs() + 1
    );
    match found {
        Some(digest) if repairs.iter().all(|(_, other)| other == found) => {
            format!("{pace}, each time with sha256 {}", digest.short())
        }
        _ => pace,
    }
}

fn difference(state: FileState) -> &'static str {
    match state {
        FileState::Missing => "removed",
        FileState::WrongMode => "given another mode",
        FileState::WrongOwner => "given another owner",
        FileState::WrongType => "replaced by another type of file",
        FileState::Stale | FileState::Unwanted => "put back",
        _ => "overwritten with other content",
    }
}

/// Names the other writer only by a fresh trace of it at this very path. Events do not tell who
/// caused them.
pub fn rival(root: &Root, path: &Path) -> String {
    let backup = path.with_added_extension("cilium_bak");
    let is_fresh =
        |file: Metadata| unix_time().abs_diff(file.ctime().unsigned_abs()) <= WINDOW.as_secs();
    if root.entry(&backup).symlink_metadata().is_ok_and(is_fresh) {
        return format!(
            "Cilium, going by the new {} (set its cni.exclusive=false)",
            base_name(&backup)
        );
    }
    "an unknown program".into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_to_a_cap_and_spaced_accidents_get_none() {
        let (mut contests, path, mut now) =
            (Contests::default(), Path::new("/bridge"), Instant::now());
        for _ in 0..20 {
            now += WINDOW / 5;
            assert!(
                contests
                    .repaired(path, FileState::Missing, None, String::new, now)
                    .is_none()
            );
        }
        let mut pauses = Vec::new();
        for _ in 0..7 {
            contests.repaired(path, FileState::Missing, None, String::new, now);
            let next = contests.next_deadline(now).unwrap();
            assert_eq!(
                (contests.held(now).count(), contests.held(next).count()),
                (1, 0)
            );
            pauses.push((next - now).as_secs());
            now = next;
        }
        assert_eq!(pauses, [1, 2, 4, 8, 16, 30, 30]);
        assert!(contests.settle(|_| true, now).is_empty());
        assert_eq!(contests.settle(|_| false, now), [path]);
    }
}
