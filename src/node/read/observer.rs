//! `Observer`, which reads the facts that a judgement has asked a snapshot for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::configs::{self, ConfigAndEntry, ConfigReader};
use super::files::{self, LARGEST_FILE};
use super::{binary, build_info, network, pods, runtime};
use crate::node::access::Node;
use crate::node::cri;
use crate::node::snapshot::SIGNS_OF_A_HOST;
use crate::node::snapshot::{FileReads, NodeChange, ProgramResults, Snapshot, StoredState};
use crate::state::{Claim, Claims, Entry, Generation, SAVED_BYTES_BUDGET};
use crate::sys::{Context, Result, base_name, is_config_name, parallel};

/// Owns a snapshot, and fills it from the real node as questions come up.
///
/// A fact that has been read is kept, so every round of a judgement sees the same node. Make a new
/// observer to see later changes.
pub struct Observer<'a> {
    node: &'a Node,
    snapshot: Snapshot,
    reader: ConfigReader<'a>,
    /// For each path of a config of ours, the longest text that we may have written there.
    our_texts: BTreeMap<PathBuf, Arc<str>>,
}

impl<'a> Observer<'a> {
    /// Makes an observer that has read no file yet. `programs` holds any answers that programs have
    /// given already.
    pub fn new(node: &'a Node, stored: StoredState, programs: ProgramResults) -> Self {
        let mut snapshot = Snapshot::new(
            stored,
            programs,
            node.declared_dirs.clone(),
            node.root.is_host(),
        );
        snapshot.is_in_bare_container =
            !SIGNS_OF_A_HOST.iter().any(|path| Path::new(path).exists());
        let stored = snapshot.stored.clone();
        let mut observer = Self {
            node,
            snapshot,
            reader: ConfigReader::new(node),
            our_texts: BTreeMap::new(),
        };
        if let Some(current) = stored.current() {
            observer.treat_as_ours(current);
        }
        observer
    }

    pub fn stored_state(&self) -> &StoredState {
        &self.snapshot.stored
    }

    /// Marks the configs of `generation` as ours, so that the limits on reading other programs'
    /// configs do not apply to them.
    pub fn treat_as_ours(&mut self, generation: &Generation) {
        for (path, config) in generation.configs() {
            let longest = self.our_texts.entry(path.clone()).or_default();
            if config.text.len() > longest.len() {
                *longest = config.text.clone();
            }
        }
    }

    /// Makes the snapshot show the node as if `change` had been done. Nothing is written.
    pub fn pretend(&mut self, change: &NodeChange) {
        self.snapshot = self.snapshot.after(change);
        if let Some(record) = &change.record {
            self.treat_as_ours(&record.current);
        }
    }

    /// Calls `judge`, reads the facts that it asked for, and repeats until it asks for nothing new.
    /// Returns the last result of `judge`.
    ///
    /// No program is run. What the last round asked about programs is left open in
    /// `program_results`.
    pub fn run_until_read<T>(&mut self, judge: impl Fn(&Snapshot) -> T) -> T {
        loop {
            self.snapshot.programs.forget_questions();
            let result = judge(&self.snapshot);
            if !self.snapshot.reads.has_questions() {
                return result;
            }
            drop(result);

            let mut facts = Rc::unwrap_or_clone(std::mem::take(&mut self.snapshot.reads));
            self.read_asked(&mut facts);
            self.snapshot.reads = Rc::new(facts);
        }
    }

    /// Returns the answers of programs and the open questions to them, for the caller to fill in.
    pub fn program_results(&mut self) -> &mut ProgramResults {
        Rc::make_mut(&mut self.snapshot.programs)
    }

    /// Answers every open question in `facts` by reading the node.
    fn read_asked(&mut self, facts: &mut FileReads) {
        self.read_asked_configs(facts);
        self.read_asked_entries(facts);

        let node = self.node;
        let (root, state) = (&node.root, &node.state);
        facts
            .real_paths
            .fill(|path| Ok(root.node_path(&root.follow(path))));
        facts
            .link_targets
            .fill(|path| Ok(root.link_target(&root.entry_path(path))));
        facts.stats.fill(|path| files::stat(root, path));
        facts
            .contents
            .fill(|path| files::content(&root.follow(path)));
        facts.names.fill(|dir| root.list_dir(dir));
        facts.empty_files.fill(|dir| files::empty_files(root, dir));
        facts
            .creation_times
            .fill(|path| Ok(files::creation_time(root, path)));
        facts.listeners.fill(|path| {
            let real = root.follow(path);
            cri::is_listening(&real).doing("connect to", &real)
        });
        facts.disks.fill(|path| files::disk(root, path));
        facts.config_paths.fill(|dir| configs::list(node, dir));
        facts.drop_ins.fill(|dir| configs::drop_ins(node, dir));
        facts.headers.fill(|program| {
            let real = files::program_file(node, program);
            binary::read_program_header(&real).doing("read", &real)
        });
        facts.built_releases.fill(|program| {
            let real = files::program_file(node, program);
            build_info::read_release(&real).doing("read", &real)
        });
        facts
            .recent_plugins
            .fill(|path| Ok(node.absences.note(path, files::stat(root, path)?.is_some())));
        facts
            .runtimes
            .fill(|()| Ok(runtime::read(root, &node.sockets)));
        facts.attachments.fill(|()| pods::attachments(root));
        facts
            .multus_attachments
            .fill(|()| pods::multus_attachments(root));
        facts.network.fill(|()| network::read(root));
        facts
            .peer_tables
            .fill(|(networks, vxlans)| network::peer_tables(networks, vxlans));
        facts.refusal.fill(|()| state.refusal());
        facts
            .backup_contents
            .fill(|(path, digest)| files::saved_content(node, path, *digest));
        facts
            .saved_files
            .fill(|(path, version)| state.originals().availability(path, version));
        facts.mesh_entries.fill(|()| state.mesh_entries());
        facts.contests.fill(|()| state.contests());
    }

    /// Reads each config that was asked for, or whose directory entry was. A config and its entry
    /// are read together, so that both describe the same bytes.
    fn read_asked_configs(&mut self, facts: &mut FileReads) {
        let mut paths = facts.configs.take_asked();
        paths.extend(
            facts
                .entries
                .asked()
                .into_iter()
                .filter(|path| is_config_name(&base_name(path))),
        );
        for path in paths {
            let is_claimed = *self.snapshot.stored.claims.of(&path) != Claim::Foreign;
            let ConfigAndEntry { file, entry } = match self.our_texts.get(&path) {
                Some(text) => self.reader.read_ours(&path, text),
                None if is_claimed => self.reader.read_ours(&path, ""),
                None => self.reader.read_foreign(&path),
            };
            facts.entries.insert(path.clone(), entry);
            facts.configs.insert(path, Ok(Rc::new(file)));
        }
    }

    /// Reads the directory entries that were asked for, in parallel if two or more need hashing.
    fn read_asked_entries(&self, facts: &mut FileReads) {
        let node = self.node;
        let asked = facts.entries.take_asked().into_iter();
        let paths: Vec<(PathBuf, PathBuf)> = asked
            .map(|path| (node.root.entry_path(&path), path))
            .collect();
        let oversized = oversized_drift(node, &self.snapshot.stored.claims, &paths);
        let read = |(real, path): &(PathBuf, PathBuf)| -> Result<Option<Entry>> {
            node.entries.read_if_small(real, |size| {
                size <= LARGEST_FILE && !oversized.contains(path)
            })
        };

        // An idle watcher has nothing to hash, and threads would be most of its work.
        let mut to_hash = paths
            .iter()
            .filter(|(real, _)| node.entries.must_hash(real));
        let entries = match to_hash.nth(1) {
            Some(_) => parallel::map(&paths, read),
            None => paths.iter().map(read).collect(),
        };
        for ((_, path), entry) in paths.iter().zip(entries) {
            facts.entries.insert(path.clone(), entry);
        }
    }
}

/// Returns the paths of our large files that have drifted and would not fit into the budget for
/// saved files. Those are not worth the time that hashing and saving them take.
///
/// `paths` pairs each real path with the path on the node. Drift is told by a size that differs
/// from the stored copy's. A size that cannot be read here is read again with the file.
fn oversized_drift(
    node: &Node,
    claims: &Claims,
    paths: &[(PathBuf, PathBuf)],
) -> BTreeSet<PathBuf> {
    const LARGE: u64 = 8 << 20;
    let size = |file: &Path| file.symlink_metadata().ok().map(|found| found.len());
    let mut room = SAVED_BYTES_BUDGET;
    let mut oversized = BTreeSet::new();
    for (real, path) in paths {
        let (Claim::Guarded(ours), Some(found @ LARGE..)) = (claims.of(path), size(real)) else {
            continue;
        };
        if size(&node.state.store().path(ours.sha256)).is_none_or(|stored| stored == found) {
            continue;
        }
        match room.checked_sub(found) {
            Some(left) => room = left,
            None => {
                oversized.insert(path.clone());
            }
        }
    }
    oversized
}
