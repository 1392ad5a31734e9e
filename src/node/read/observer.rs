//! Fills a snapshot with what is asked of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::configs::{self, ConfigAndEntry, ConfigReader};
use super::files::LARGEST_FILE;
use super::{binary, files, network, pods, runtime};
use crate::node::access::Node;
use crate::node::snapshot::{FileReads, NodeChange, ProgramResults, Snapshot, StoredState};
use crate::state::{Claim, Claims, Entry, Generation, MAX_LATER_BYTES};
use crate::sys::{Context, Result, base_name, is_config_name, parallel};

/// It reads each fact once, so all that it is asked is about one moment of the node.
pub struct Observer<'a> {
    node: &'a Node,
    snapshot: Snapshot,
    reader: ConfigReader<'a>,
    /// The longest text of ours that may stand at each path.
    our_texts: BTreeMap<PathBuf, Arc<str>>,
}

impl<'a> Observer<'a> {
    pub fn new(node: &'a Node, books: StoredState, answers: ProgramResults) -> Self {
        let snapshot = Snapshot::new(
            books,
            answers,
            node.declared_dirs.clone(),
            node.root.is_host(),
        );
        let books = snapshot.stored.clone();
        let mut observer = Self {
            node,
            snapshot,
            reader: ConfigReader::new(node),
            our_texts: BTreeMap::new(),
        };
        if let Some(current) = books.current() {
            observer.expect(current);
        }
        observer
    }

    pub fn stored_state(&self) -> &StoredState {
        &self.snapshot.stored
    }

    /// The limits on other programs' configs do not hold for those of `generation`.
    pub fn expect(&mut self, generation: &Generation) {
        for (path, config) in generation.configs() {
            let longest = self.our_texts.entry(path.clone()).or_default();
            if config.text.len() > longest.len() {
                *longest = config.text.clone();
            }
        }
    }

    /// From now on, shows the node as if `change` had been done.
    pub fn pretend(&mut self, change: &NodeChange) {
        self.snapshot = self.snapshot.after(change);
        if let Some(record) = &change.record {
            self.expect(&record.current);
        }
    }

    /// Repeats `judge` until it has had every fact that it asks for, and returns its last result.
    /// What it asked of programs is then among the open questions of `answers`.
    pub fn run_until_read<T>(&mut self, judge: impl Fn(&Snapshot) -> T) -> T {
        loop {
            self.snapshot.programs.forget_questions();
            let result = judge(&self.snapshot);
            if !self.snapshot.reads.has_questions() {
                return result;
            }
            drop(result);

            let mut facts = Rc::unwrap_or_clone(std::mem::take(&mut self.snapshot.reads));
            self.fill(&mut facts);
            self.snapshot.reads = Rc::new(facts);
        }
    }

    pub fn program_results(&mut self) -> &mut ProgramResults {
        Rc::make_mut(&mut self.snapshot.programs)
    }

    fn fill(&mut self, facts: &mut FileReads) {
        self.fill_configs(facts);
        self.fill_entries(facts);

        let node = self.node;
        let (root, state) = (&node.root, &node.state);
        facts
            .real_paths
            .fill(|path| Ok(root.on_node(&root.follow(path))));
        facts
            .link_targets
            .fill(|path| Ok(root.link_target(&root.entry(path))));
        facts.stats.fill(|path| files::stat(root, path));
        facts
            .contents
            .fill(|path| files::content(&root.follow(path)));
        facts.names.fill(|dir| root.names(dir));
        facts.empty_files.fill(|dir| files::empty_files(root, dir));
        facts.births.fill(|path| Ok(files::birth(root, path)));
        facts.disks.fill(|path| files::disk(root, path));
        facts.listings.fill(|dir| configs::list(node, dir));
        facts.drop_ins.fill(|dir| configs::drop_ins(node, dir));
        facts.headers.fill(|program| {
            let real = files::bytes_of(node, program);
            binary::read_program_header(&real).doing("read", &real)
        });
        facts.runtimes.fill(|()| Ok(runtime::read(root)));
        facts.attachments.fill(|()| pods::attachments(root));
        facts.network.fill(|()| network::read(root));
        facts
            .peer_tables
            .fill(|(networks, vxlans)| network::peer_tables(networks, vxlans));
        facts.refusal.fill(|()| state.refusal());
        facts
            .saved
            .fill(|(path, digest)| files::saved_content(node, path, *digest));
        facts
            .damage
            .fill(|(path, backup, digest)| state.originals().damage(*backup, path, *digest));
        facts.chained.fill(|()| state.chained());
        facts.contests.fill(|()| state.contests());
    }

    /// A config and its entry are read together, so that both are about the same bytes.
    fn fill_configs(&mut self, facts: &mut FileReads) {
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
                Some(text) => self.reader.ours(&path, text),
                None if is_claimed => self.reader.ours(&path, ""),
                None => self.reader.foreign(&path),
            };
            facts.entries.insert(path.clone(), entry);
            facts.configs.insert(path, Ok(Rc::new(file)));
        }
    }

    fn fill_entries(&self, facts: &mut FileReads) {
        let node = self.node;
        let asked = facts.entries.take_asked().into_iter();
        let paths: Vec<(PathBuf, PathBuf)> =
            asked.map(|path| (node.root.entry(&path), path)).collect();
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

/// Drift that `later/` has no room for is not worth the time that hashing and saving it take.
/// A size that cannot be read here is read again with the file.
fn oversized_drift(
    node: &Node,
    claims: &Claims,
    paths: &[(PathBuf, PathBuf)],
) -> BTreeSet<PathBuf> {
    const SMALL: u64 = 8 << 20;
    let size = |file: &Path| file.symlink_metadata().ok().map(|found| found.len());
    let mut room = MAX_LATER_BYTES;
    let mut oversized = BTreeSet::new();
    for (real, path) in paths {
        let (Claim::Guarded(ours, _), Some(found @ SMALL..)) = (claims.of(path), size(real)) else {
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
