//! What every part of resolving the settings works with.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::cni::Origin;
use crate::download::DownloadHooks;
use crate::node::Node;
use crate::settings::Settings;
use crate::state::{Generation, Record, RecordedArchive, Step, Workspace};
use crate::sys::{ErrorKind, Result, Warning, durable};

/// Works out what the settings mean for one node.
pub struct Resolver<'a> {
    pub settings: &'a Settings,
    /// The record, which supplies defaults and spares downloads.
    pub record: Option<&'a Record>,
    pub node: &'a Node,
    /// In a dry run: the steps of an interrupted change, which count as done.
    pub unfinished: &'a [Step],
    pub workspace: &'a Workspace,
    pub unpacked: &'a UnpackedArchives,
    pub hooks: &'a DownloadHooks,
}

/// The archives that are in the workspace already, so that a retry downloads none again.
#[derive(Default)]
pub struct UnpackedArchives(Mutex<Vec<UnpackedArchive>>);

pub struct UnpackedArchive {
    pub origin: Origin,
    pub source: RecordedArchive,
    pub warning: Option<Warning>,
}

impl UnpackedArchives {
    pub fn list(&self) -> MutexGuard<'_, Vec<UnpackedArchive>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Resolver<'_> {
    pub(super) fn installed(&self) -> Option<&Generation> {
        self.record?.installed()
    }

    /// The generation whose rules stand in for those that the run leaves out.
    pub(super) fn reused(&self) -> Option<&Generation> {
        if self.settings.reuses {
            self.installed()
        } else {
            None
        }
    }

    /// Spares a download to a user who could not install it. A read-only mount is left for later,
    /// since it may already be right.
    pub(super) fn check_access(&self, generation: &Generation) -> Result<()> {
        let mut dirs = vec![self.node.root.follow(&generation.bin_dir)];
        if generation.has_configs() {
            dirs.push(self.node.root.follow(&generation.conf_dir));
        }
        dirs.push(self.node.state.dir().into());

        for dir in dirs {
            match durable::check_writable(&dir) {
                Err(error) if error.kind == ErrorKind::PermissionDenied => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
