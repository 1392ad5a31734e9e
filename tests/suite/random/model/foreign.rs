//! What other programs put on the node, and so what must be kept and what must come back.
//!
//! This is no second planner. It follows what each run did to the disk. Where a kill or damage
//! hides whether a path was taken, it accepts each answer that could be true.

use std::collections::{BTreeMap, BTreeSet};

use super::disk::{Disk, File, MESH};
use crate::support::*;

/// A path that the installer has taken, or may have.
#[derive(Default)]
struct Claim {
    /// What may count as having stood there first. `None` is a vacant path.
    originals: Vec<Option<File>>,
    /// If not, the path may be free, and whatever is written there may become its original.
    is_certain: bool,
}

/// A foreign file that a run took away.
struct Displaced {
    path: String,
    file: File,
    /// If not, it may give way to a later version of its path.
    is_first: bool,
}

impl Displaced {
    fn is_among(&self, saved: &[String]) -> bool {
        match &self.file.link {
            Some(target) => saved
                .iter()
                .any(|description| description.contains(&format!("\"{target}\""))),
            None => saved.contains(&self.file.text),
        }
    }
}

/// The text of each file among the originals, descriptions included.
fn saved_texts(node: &Node) -> Vec<String> {
    let mut saved = Vec::new();
    for (path, meta) in walk(&node.state("originals")) {
        if meta.is_file() && !path.to_string_lossy().contains("/.cni-installer-") {
            saved.push(read(path));
        }
    }
    saved
}

#[derive(Default)]
pub struct Foreign {
    /// Every state in which another program has left a path.
    left: Vec<(String, File)>,
    /// The files of which no second copy exists.
    unique: Vec<File>,
    /// The disk before the first run since the last restore.
    pristine: Option<Disk>,
    /// The paths that others have changed since then.
    touched: BTreeSet<String>,
    claims: BTreeMap<String, Claim>,
    displaced: Vec<Displaced>,
}

impl Foreign {
    pub fn note_change(&mut self, path: &str, file: Option<&File>, is_unique: bool) {
        if let Some(file) = file {
            self.left.push((path.into(), file.clone()));
            if is_unique {
                self.unique.push(file.clone());
            }
        }
        if self.pristine.is_some() {
            self.touched.insert(path.into());
        }
    }

    pub fn wrote(&self, path: &str, file: &File) -> bool {
        self.left
            .iter()
            .any(|(left_at, left)| left_at == path && left == file)
    }

    pub fn is_unique(&self, file: &File) -> bool {
        self.unique.iter().any(|unique| unique.has_content_of(file))
    }

    pub fn has_touched(&self, path: &str) -> bool {
        self.touched.contains(path)
    }

    /// Notes what a run displaced. `taken` holds the paths that it surely made its own.
    pub fn note_run(&mut self, before: &Disk, after: &Disk, taken: &BTreeSet<String>) {
        self.pristine.get_or_insert_with(|| before.clone());
        for (path, file) in &before.0 {
            // Our config with a mesh's entry in it is partly foreign, and may count as a later
            // version.
            if self.wrote(path, file) || self.is_unique(file) || file.text.contains(MESH) {
                self.displaced
                    .retain(|earlier| earlier.is_first || earlier.path != *path);
            }
            // Our copy of an adopted config is no loss while the content stands at another path.
            let is_spare =
                !self.wrote(path, file) && after.0.values().any(|other| other.has_content_of(file));
            if self.is_unique(file)
                && !is_spare
                && !after.get(path).is_some_and(|now| now.has_content_of(file))
            {
                let is_first = !self.has_touched(path)
                    || (taken.contains(path) && !self.claims.contains_key(path));
                self.displaced.push(Displaced {
                    path: path.clone(),
                    file: file.clone(),
                    is_first,
                });
            }
        }
        self.displaced.retain(|gone| {
            !after
                .get(&gone.path)
                .is_some_and(|now| now.has_content_of(&gone.file))
        });

        for path in before.differences(after).union(taken) {
            self.may_have_taken(path, before);
        }
        for path in taken {
            self.claims.get_mut(path).unwrap().is_certain = true;
        }
    }

    pub fn may_have_taken(&mut self, path: &str, before: &Disk) {
        let found = before.get(path);
        let is_ours = found.is_some_and(|file| !self.wrote(path, file));
        let claim = self.claims.entry(path.into()).or_default();
        if !claim.is_certain && !is_ours {
            claim.originals.push(found.cloned());
        }
    }

    /// A path that is not guarded may have been let go, if its original is back or the state dir is
    /// damaged.
    pub fn note_unguarded(&mut self, disk: &Disk, guarded: &BTreeSet<String>, is_damaged: bool) {
        for (path, claim) in &mut self.claims {
            if !guarded.contains(path)
                && (is_damaged || claim.originals.contains(&disk.get(path).cloned()))
            {
                claim.is_certain = false;
            }
        }
    }

    pub fn doubt_all_claims(&mut self) {
        for claim in self.claims.values_mut() {
            claim.is_certain = false;
        }
    }

    /// The test itself has destroyed what was saved of this path.
    pub fn write_off(&mut self, path: &str) {
        self.displaced.retain(|gone| gone.path != path);
        self.claims.entry(path.into()).or_default().is_certain = false;
    }

    /// With no record, the installer's own files pass for later versions.
    pub fn write_off_later_versions(&mut self) {
        self.displaced.retain(|gone| gone.is_first);
    }

    /// Describes each displaced file that the originals lack.
    pub fn lost(&self, node: &Node) -> Vec<String> {
        let saved = saved_texts(node);
        let lost = self.displaced.iter().filter(|gone| !gone.is_among(&saved));
        lost.map(|gone| format!("{}: {:?}", gone.path, gone.file))
            .collect()
    }

    /// The paths that a restore left wrong. After damage, only a false original is wrong.
    pub fn wrongly_restored(&self, before: &Disk, after: &Disk, is_damaged: bool) -> Vec<String> {
        let pristine = self.pristine.as_ref().unwrap_or(before);
        let paths: BTreeSet<&String> = pristine
            .0
            .keys()
            .chain(before.0.keys())
            .chain(after.0.keys())
            .chain(self.claims.keys())
            .collect();
        let mut wrong = Vec::new();
        for path in paths {
            let (found, claim) = (after.get(path), self.claims.get(path));
            let is_original = claim.is_some_and(|claim| claim.originals.contains(&found.cloned()));
            let is_left = found == before.get(path);
            let is_right = if is_damaged {
                is_original || is_left || !found.is_some_and(|file| self.is_unique(file))
            } else if !self.has_touched(path) {
                found == pristine.get(path)
            } else {
                let is_free = !claim.is_some_and(|claim| claim.is_certain);
                is_original
                    || (is_left && is_free && found.is_none_or(|file| self.wrote(path, file)))
            };
            if !is_right {
                wrong.push(path.clone());
            }
        }
        wrong
    }

    /// After an exact restore, the next install starts afresh.
    pub fn start_afresh(&mut self) {
        self.pristine = None;
        self.touched.clear();
        self.claims.clear();
    }
}
