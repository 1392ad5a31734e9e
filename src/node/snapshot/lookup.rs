//! `Lookup`, which holds one kind of fact about the node and notes the keys that it lacks.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use crate::sys::{Error, ErrorKind, Result};

/// A map of facts that remembers each key which it was asked for and did not have. Such a key is an
/// open question, until a reader answers it with `fill` or `insert`.
///
/// A failure to read is stored like any value, so it is raised only if something depends on it.
#[derive(Clone, Debug)]
pub struct Lookup<K, V> {
    known: BTreeMap<K, Result<V>>,
    /// The open questions. This is a cell because a judgement holds only a shared reference.
    asked: RefCell<BTreeSet<K>>,
}

impl<K, V> Default for Lookup<K, V> {
    fn default() -> Self {
        Self {
            known: BTreeMap::new(),
            asked: RefCell::default(),
        }
    }
}

impl<K: Ord, V> Lookup<K, V> {
    /// Returns the fact for `key`. If it has not been read yet, notes the question and returns an
    /// error, so that nobody mistakes "not read" for "absent".
    pub fn get<Q>(&self, key: &Q) -> Result<&V>
    where
        K: Borrow<Q>,
        Q: Debug + Ord + ToOwned<Owned = K> + ?Sized,
    {
        self.get_if_known(key)
            .unwrap_or_else(|| Err(not_read_error(&format!("{key:?}"))))
    }

    /// Returns the fact for `key`. If it has not been read yet, notes the question and returns
    /// `None`. This suits a caller that can go on without the fact until the next round.
    pub fn get_if_known<Q>(&self, key: &Q) -> Option<Result<&V>>
    where
        K: Borrow<Q>,
        Q: Ord + ToOwned<Owned = K> + ?Sized,
    {
        let known = self.known.get(key);
        if known.is_none() {
            self.asked.borrow_mut().insert(key.to_owned());
        }
        known.map(|known| known.as_ref().map_err(Clone::clone))
    }

    /// Returns true if any question is open.
    pub fn is_asked(&self) -> bool {
        !self.asked.borrow().is_empty()
    }

    /// Returns the open questions, and leaves them open.
    pub fn asked(&self) -> BTreeSet<K>
    where
        K: Clone,
    {
        self.asked.borrow().clone()
    }

    /// Removes the open questions and returns them.
    pub fn take_asked(&self) -> BTreeSet<K> {
        self.asked.take()
    }

    /// Drops each open question for which `keep` returns false.
    pub fn retain_asked(&self, keep: impl FnMut(&K) -> bool) {
        self.asked.borrow_mut().retain(keep);
    }

    /// Stores the fact for `key`, which closes any question about it.
    pub fn insert(&mut self, key: K, value: Result<V>) {
        self.asked.get_mut().remove(&key);
        self.known.insert(key, value);
    }

    /// Answers every open question by calling `read` with its key.
    pub fn fill(&mut self, mut read: impl FnMut(&K) -> Result<V>) {
        for key in self.take_asked() {
            let value = read(&key);
            self.known.insert(key, value);
        }
    }
}

/// Makes the error for a fact that has not been read yet. A user should never see it, since the
/// judgement is repeated once the fact is there.
pub fn not_read_error(what: &str) -> Error {
    Error::new(ErrorKind::Io, format!("{what} was not looked at"))
        .remedy("run again, and report this if it stays")
}
