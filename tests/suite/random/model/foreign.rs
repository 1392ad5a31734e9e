//! What other programs put on the node, and so what must be kept and what must come back.
//!
//! This is no second planner. It follows what each run did to the disk. Where a kill or damage
//! hides whether a path was taken, it accepts each answer that could be true.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::disk::{Disk, File};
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
    /// `originals` has handed out its bytes once. From then on, it need only list them.
    was_fetched: bool,
}

impl Displaced {
    /// Whether the originals hold it. `listing` is the answer of `originals`, and `saved` holds the
    /// texts in its folder.
    fn can_be_got_back(&mut self, node: &Node, listing: &Ran, saved: &[String]) -> bool {
        let digests = listing.each("originals", "sha256");
        let mut versions = listing.each("originals", "path").into_iter().zip(digests);
        if let Some(target) = &self.file.link {
            let quoted = format!("\"{target}\"");
            return versions.any(|version| version == (&self.path, "null"))
                && saved
                    .iter()
                    .any(|description| description.contains(&quoted));
        }

        let digest = sha256(&self.file.text);
        if !self.was_fetched {
            let fetched = node.run(&format!("originals {} --sha256 {digest}", self.path));
            self.was_fetched = fetched.json["content"] == self.file.text;
        }
        self.was_fetched
            && versions.any(|version| version == (&self.path, &digest))
            && saved.contains(&self.file.text)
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
    /// The bytes that other programs have put at each path, unless a release has the same.
    written: Vec<(String, File)>,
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
                self.written.push((path.into(), file.clone()));
            }
        }
        if self.pristine.is_some() {
            self.touched.insert(path.into());
        }
    }

    /// Another program has edited our file, so its bytes must be kept like any others.
    pub fn note_edit(&mut self, path: &str, disk: &Disk) {
        self.written.push((path.into(), disk.0[path].clone()));
    }

    pub fn wrote(&self, path: &str, file: &File) -> bool {
        self.left
            .iter()
            .any(|(left_at, left)| left_at == path && left == file)
    }

    pub fn is_unique(&self, file: &File) -> bool {
        self.unique.iter().any(|unique| unique.has_content_of(file))
    }

    fn has_touched(&self, path: &str) -> bool {
        self.touched.contains(path)
    }

    /// Notes what a run displaced. `taken` holds the paths that it surely made its own.
    pub fn note_run(&mut self, before: &Disk, after: &Disk, taken: &BTreeSet<String>) {
        self.pristine.get_or_insert_with(|| before.clone());
        for (path, file) in &self.written {
            if before
                .get(path)
                .is_some_and(|found| found.has_content_of(file))
            {
                self.displaced.push(Displaced {
                    path: path.clone(),
                    file: file.clone(),
                    was_fetched: false,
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

    /// The test itself has destroyed the saved version that has this description.
    pub fn write_off(&mut self, description: &Value) {
        let (path, text) = (
            description["path"].as_str().unwrap(),
            description.to_string(),
        );
        self.displaced.retain(|gone| {
            let mark = gone.file.link.clone().unwrap_or(sha256(&gone.file.text));
            gone.path != path || !text.contains(&mark)
        });
        self.claims.entry(path.into()).or_default().is_certain = false;
    }

    /// The most versions of one path that the originals must hold now.
    pub fn most_versions(&self) -> usize {
        let versions = |path: &str| {
            self.displaced
                .iter()
                .filter(|gone| gone.path == path)
                .count()
        };
        let counts = self.displaced.iter().map(|gone| versions(&gone.path));
        counts.max().unwrap_or(0)
    }

    /// Describes each displaced file that `originals` cannot give back. No sequence discards a
    /// file or comes near the budget, so nothing excuses a loss.
    pub fn lost(&mut self, node: &Node) -> Vec<String> {
        let (listing, saved) = (node.run("originals"), saved_texts(node));
        let mut lost = Vec::new();
        for gone in &mut self.displaced {
            if !gone.can_be_got_back(node, &listing, &saved) {
                lost.push(format!(
                    "{}: {:?} is not in {}",
                    gone.path, gone.file, listing.json
                ));
            }
        }
        lost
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
