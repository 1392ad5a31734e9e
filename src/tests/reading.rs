//! Fills a snapshot from the node in memory, as the observer does from a real node.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;

use super::memory::Memory;
use crate::node::{
    Build, ConfigContent, ConfigFile, Disk, FileReads, Program, ProgramDefect, ProgramKind,
    ProgramResults, Runtime, Runtimes, Snapshot, SocketState, Stat, StoredState, VersionReply,
};
use crate::state::{Availability, Entry, Verdict, VerdictKind};
use crate::sys::{Digest, Result, default_directories, is_config_name};
use crate::trial::Trials;

const MAX_ROUNDS: usize = 100;

impl Memory {
    /// Repeats `judge` until it has no question left. As on a real node, programs are asked only
    /// once all files have been read.
    pub fn study<T>(&self, judge: impl Fn(&Snapshot) -> T) -> T {
        let stored = StoredState::new(self.record.clone(), self.firsts.clone());
        let (bin_dir, conf_dir) = default_directories();
        let dirs = [bin_dir.into(), conf_dir.into()];
        let mut snapshot = Snapshot::new(stored, ProgramResults::default(), dirs, true);

        for _ in 0..MAX_ROUNDS {
            snapshot.programs.forget_questions();
            let result = judge(&snapshot);
            if snapshot.reads.has_questions() {
                self.fill_reads(Rc::make_mut(&mut snapshot.reads));
            } else if snapshot.programs.has_questions() {
                self.fill_program_results(Rc::make_mut(&mut snapshot.programs));
            } else {
                return result;
            }
        }
        panic!("a kind of question is never answered");
    }

    fn fill_reads(&self, reads: &mut FileReads) {
        reads.real_paths.fill(|path| Ok(path.clone()));
        reads.link_targets.fill(|_| Ok(None));
        reads.entries.fill(|path| Ok(self.entry(path)?.cloned()));
        reads.stats.fill(|path| self.stat(path));
        reads
            .contents
            .fill(|path| Ok(self.content(path)?.map(|text| text.as_bytes().into())));
        reads.names.fill(|dir| self.names(dir));
        reads.empty_files.fill(|dir| {
            let mut names = self.names(dir)?;
            names.retain(|name| self.content(&dir.join(name)) == Ok(Some("")));
            Ok(names)
        });
        reads.creation_times.fill(|_| Ok(None));
        reads.disks.fill(|path| {
            Ok(Disk {
                existing_path: path.clone(),
                ..Disk::default()
            })
        });

        reads.config_paths.fill(|dir| {
            let mut names = self.names(dir)?;
            names.retain(|name| is_config_name(&name.to_string_lossy()));
            Ok(names.iter().map(|name| dir.join(name)).collect())
        });
        reads.configs.fill(|path| Ok(Rc::new(self.config(path))));
        reads.drop_ins.fill(|_| Ok(Vec::new()));
        reads
            .headers
            .fill(|program| Ok(header(self.script(program)?)));

        reads.recent_plugins.fill(|_| Ok(false));
        reads.runtimes.fill(|()| Ok(self.runtimes()));
        reads.attachments.fill(|()| Ok(self.attachments.clone()));
        reads.multus_attachments.fill(|()| Ok(Vec::new()));
        reads.network.fill(|()| Ok(Ok(self.network.clone())));

        reads
            .backup_contents
            .fill(|(_, digest)| Ok(Some(self.text(*digest).as_bytes().into())));
        reads.saved_files.fill(|(path, version)| {
            let mut saved = self.saved();
            let is_saved = saved.any(|(other, entry)| other == path && entry.form == version.form);
            Ok(if is_saved {
                Availability::Intact
            } else {
                Availability::Gone
            })
        });
        reads.mesh_entries.fill(|()| Ok(self.chained.clone()));
        reads.peer_tables.fill(|_| Ok(self.peer_tables.clone()));
        reads.listeners.fill(|_| Ok(true));
        reads.built_releases.fill(|_| Ok(None));
        reads.refusal.fill(|()| Ok(None));
        reads.contests.fill(|()| Ok(Vec::new()));
    }

    fn fill_program_results(&self, results: &mut ProgramResults) {
        results
            .versions
            .fill(|program| Ok(versions(self.script(program)?)));
        results.releases.fill(|_| Ok(None));
        results.runtime_releases.fill(|_| Ok(None));
    }

    /// Gives each trial that has been asked for the node's verdict.
    pub fn try_configs(&self, trials: &mut Trials) {
        let passed = Verdict::new(VerdictKind::Passed, Vec::new());
        let verdict = self.verdict.clone().unwrap_or(passed);
        trials.verdicts.fill(|_| Ok(verdict.clone()));
    }

    fn entry(&self, path: &Path) -> Result<Option<&Entry>> {
        match self.errors.get(path) {
            Some(error) => Err(error.clone()),
            None => Ok(self.disk.get(path)),
        }
    }

    fn content(&self, path: &Path) -> Result<Option<&str>> {
        let digest = self.entry(path)?.and_then(Entry::digest);
        Ok(digest.map(|digest| self.text(digest)))
    }

    fn names(&self, dir: &Path) -> Result<Vec<OsString>> {
        self.entry(dir)?;
        let inside = self
            .disk
            .keys()
            .filter_map(|path| path.strip_prefix(dir).ok());
        let names: BTreeSet<_> = inside.filter_map(|rest| rest.iter().next()).collect();
        Ok(names.into_iter().map(OsString::from).collect())
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let entry = self.entry(path)?;
        if entry.is_none() && self.names(path)?.is_empty() {
            return Ok(None);
        }
        Ok(Some(Stat {
            modified: Default::default(),
            is_file: entry.is_some(),
            is_empty: self.content(path)? == Some(""),
            mode: entry.map_or(0o755, |entry| entry.mode),
            owner: 0,
            stamp: Digest::of(format!("{entry:?}").as_bytes()),
        }))
    }

    fn config(&self, path: &Path) -> ConfigFile {
        match self.content(path) {
            Ok(Some(text)) => ConfigFile::parse(path, text.as_bytes(), ""),
            Ok(None) => ConfigFile::new(path, ConfigContent::Absent),
            Err(error) => ConfigFile::new(path, ConfigContent::Unreadable(error)),
        }
    }

    fn script(&self, program: &Program) -> Result<&str> {
        match program.build {
            Build::Planned(digest) => Ok(self.text(digest)),
            Build::Installed(_) => Ok(self.content(&program.file)?.unwrap()),
        }
    }

    fn runtimes(&self) -> Runtimes {
        let installations = self.runtime.iter().map(|runtime| Runtime {
            socket_state: SocketState::NoUsableAnswer("is not asked".into()),
            ..runtime.clone()
        });
        Runtimes {
            installations: installations.collect(),
            ..Runtimes::default()
        }
    }
}

fn header(script: &str) -> std::result::Result<ProgramKind, ProgramDefect> {
    match script {
        "" => Err(ProgramDefect::Empty),
        _ if script.starts_with("#!") => Ok(ProgramKind::Script),
        _ => Err(ProgramDefect::NotAProgram),
    }
}

/// A script supports the CNI versions that it mentions, and fails if it mentions none.
fn versions(script: &str) -> VersionReply {
    let mentioned = ["1.0.0", "1.1.0"]
        .into_iter()
        .filter(|version| script.contains(version));
    let supported: Vec<String> = mentioned.map(String::from).collect();
    match header(script) {
        Err(defect) => VersionReply::Defective(defect),
        Ok(_) if supported.is_empty() => VersionReply::Failed("exits with status 1".into()),
        Ok(_) => VersionReply::Supports(supported),
    }
}
