//! Detects a contest: another program that keeps reverting one of our files.
//!
//! A few accidents are repaired at once. In a contest, the pause between repairs doubles up to a
//! limit, so that the two programs do not keep each other busy.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::install::FileState;
use crate::state::{Contest, MAX_CONTEST_SECONDS};
use crate::sys::clock::unix_time;
use crate::sys::{Digest, Root, base_name};

/// A contest begins with this many repairs of one file within `WINDOW`.
const REPAIRS_FOR_CONTEST: usize = 6;
const WINDOW: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A contest ends once the file has stayed intact for this long after a repair.
const PEACE: Duration = Duration::from_secs(30);

/// The recent repairs and the contest, if any, of each file, by its path on the node.
#[derive(Default)]
pub struct Contests(BTreeMap<PathBuf, RepairLog>);

/// The recent repairs of one file.
#[derive(Default)]
struct RepairLog {
    /// The time of each repair, and the digest of the content that it replaced, if there was any.
    repairs: Vec<(Instant, Option<Digest>)>,
    active: Option<ActiveContest>,
}

/// A contest that is going on.
struct ActiveContest {
    /// The description that is stored for `status` to show.
    description: Contest,
    /// How long after the last repair the next one must wait.
    pause: Duration,
    /// When the file was last repaired.
    repaired_at: Instant,
}

impl Contests {
    /// Records a repair of `path`, and returns the contest if one begins with this repair. If the
    /// file is contested already, its pause doubles.
    ///
    /// `state` and `found` say what was wrong with the file. `rival` names the other writer, and is
    /// called only in a contest.
    pub fn record_repair(
        &mut self,
        path: &Path,
        state: FileState,
        found: Option<Digest>,
        rival: impl FnOnce() -> String,
        now: Instant,
    ) -> Option<Contest> {
        let log = self.0.entry(path.into()).or_default();
        log.repairs
            .retain(|(time, _)| now.duration_since(*time) < WINDOW);
        log.repairs.push((now, found));
        let pause = match &log.active {
            Some(active) => (active.pause * 2).min(LONGEST_PAUSE),
            None if log.repairs.len() >= REPAIRS_FOR_CONTEST => FIRST_PAUSE,
            None => return None,
        };
        let until = unix_time() + MAX_CONTEST_SECONDS.min(2 * (pause + PEACE).as_secs());
        let description = Contest {
            path: path.to_string_lossy().into(),
            difference: describe_difference(state).into(),
            observed: describe_repairs(&log.repairs, now),
            rival: rival(),
            until,
        };
        log.active
            .replace(ActiveContest {
                description: description.clone(),
                pause,
                repaired_at: now,
            })
            .is_none()
            .then_some(description)
    }

    /// Ends the contests whose files are intact and have needed no repair for `PEACE`, and returns
    /// their paths. It also forgets the uncontested files that have had no recent repair.
    pub fn end_quiet_contests(
        &mut self,
        is_drifted: impl Fn(&Path) -> bool,
        now: Instant,
    ) -> Vec<PathBuf> {
        self.0.retain(|_, log| {
            log.active.is_some()
                || log
                    .repairs
                    .last()
                    .is_some_and(|(last, _)| now.duration_since(*last) < WINDOW)
        });
        let is_over = |path: &PathBuf, log: &mut RepairLog| {
            log.active
                .as_ref()
                .is_some_and(|active| now >= active.repaired_at + PEACE && !is_drifted(path))
        };
        self.0
            .extract_if(.., is_over)
            .map(|(path, _)| path)
            .collect()
    }

    /// Returns the contested files whose next repair is not yet due.
    pub fn paused_paths(&self, now: Instant) -> impl Iterator<Item = PathBuf> {
        self.active_contests()
            .filter(move |(_, active)| now < active.repaired_at + active.pause)
            .map(|(path, _)| path.clone())
    }

    /// Returns true if `path` is contested.
    pub fn is_contested(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|log| log.active.is_some())
    }

    /// Returns the next time at which a pause runs out or a contest may end.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.active_contests()
            .flat_map(|(_, active)| {
                [
                    active.repaired_at + active.pause,
                    active.repaired_at + PEACE,
                ]
            })
            .filter(|time| *time > now)
            .min()
    }

    /// Returns the description of each contest that is going on.
    pub fn descriptions(&self) -> Vec<Contest> {
        self.active_contests()
            .map(|(_, active)| active.description.clone())
            .collect()
    }

    fn active_contests(&self) -> impl Iterator<Item = (&PathBuf, &ActiveContest)> {
        self.0
            .iter()
            .filter_map(|(path, log)| Some((path, log.active.as_ref()?)))
    }
}

/// Describes how often a file was repaired, as in "6 time(s) in 3 s", and adds the digest if the
/// same content was found each time.
fn describe_repairs(repairs: &[(Instant, Option<Digest>)], now: Instant) -> String {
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

/// Says what the other writer does to the file, in words that complete "the file keeps being".
fn describe_difference(state: FileState) -> &'static str {
    match state {
        FileState::Missing => "removed",
        FileState::WrongMode => "given another mode",
        FileState::WrongOwner => "given another owner",
        FileState::WrongType => "replaced by another type of file",
        FileState::Stale | FileState::Unwanted => "put back",
        _ => "overwritten with other content",
    }
}

/// Guesses which program keeps changing `path`. Events do not tell who caused them, so a program is
/// named only if it has left a fresh trace at this very path, as Cilium does with its backup.
pub fn guess_rival(root: &Root, path: &Path) -> String {
    let backup = path.with_added_extension("cilium_bak");
    let is_fresh =
        |file: Metadata| unix_time().abs_diff(file.ctime().unsigned_abs()) <= WINDOW.as_secs();
    if root
        .entry_path(&backup)
        .symlink_metadata()
        .is_ok_and(is_fresh)
    {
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
                    .record_repair(path, FileState::Missing, None, String::new, now)
                    .is_none()
            );
        }
        let mut pauses = Vec::new();
        for _ in 0..7 {
            contests.record_repair(path, FileState::Missing, None, String::new, now);
            let next = contests.next_deadline(now).unwrap();
            assert_eq!(
                (
                    contests.paused_paths(now).count(),
                    contests.paused_paths(next).count()
                ),
                (1, 0)
            );
            pauses.push((next - now).as_secs());
            now = next;
        }
        assert_eq!(pauses, [1, 2, 4, 8, 16, 30, 30]);
        assert!(contests.end_quiet_contests(|_| true, now).is_empty());
        assert_eq!(contests.end_quiet_contests(|_| false, now), [path]);
    }
}
