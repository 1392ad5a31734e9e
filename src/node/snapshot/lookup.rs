//! One kind of knowledge about the node, which remembers what it was asked and did not know.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use crate::sys::{Error, ErrorKind, Result};

/// A failure to read is kept like any value, and is raised only if something depends on it.
#[derive(Clone, Debug)]
pub struct Lookup<K, V> {
    known: BTreeMap<K, Result<V>>,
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
    /// What was not read is an error, so that nobody takes it for absent.
    pub fn get<Q>(&self, key: &Q) -> Result<&V>
    where
        K: Borrow<Q>,
        Q: Debug + Ord + ToOwned<Owned = K> + ?Sized,
    {
        self.answer(key)
            .unwrap_or_else(|| Err(not_read(&format!("{key:?}"))))
    }

    /// For a caller that can go on for now: `None` until somebody has found out.
    pub fn answer<Q>(&self, key: &Q) -> Option<Result<&V>>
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

    pub fn is_asked(&self) -> bool {
        !self.asked.borrow().is_empty()
    }

    pub fn asked(&self) -> BTreeSet<K>
    where
        K: Clone,
    {
        self.asked.borrow().clone()
    }

    /// The open questions, which are then no longer open.
    pub fn take_asked(&self) -> BTreeSet<K> {
        self.asked.take()
    }

    pub fn retain_asked(&self, keep: impl FnMut(&K) -> bool) {
        self.asked.borrow_mut().retain(keep);
    }

    pub fn insert(&mut self, key: K, value: Result<V>) {
        self.asked.get_mut().remove(&key);
        self.known.insert(key, value);
    }

    /// ProgramResults every open question.
    pub fn fill(&mut self, mut read: impl FnMut(&K) -> Result<V>) {
        for key in self.take_asked() {
            let value = read(&key);
            self.known.insert(key, value);
        }
    }
}

pub fn not_read(what: &str) -> Error {
    Error::new(ErrorKind::Io, format!("{what} was not looked at"))
        .remedy("run again, and report this if it stays")
}
