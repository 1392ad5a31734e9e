//! What the filesystem would refuse, found out without writing. A dry run goes no further.

use std::path::Path;

use super::run::Run;
use crate::install::plan;
use crate::node;
use crate::state::{self, Action, Entry, EntryKind, Generation, Role, Step};
use crate::sys::{Context, Error, ErrorKind, Result, base_name, durable, names_where, parent};

pub fn check_executable(run: Run<'_>, target: &Generation) -> Result<()> {
    let bin_dir = run.node.root.follow(&target.bin_dir);
    if target.plugins().next().is_none() || !durable::is_noexec(&bin_dir) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Noexec,
        format!(
            "{} is on a noexec mount, so no plugin can run there",
            bin_dir.display()
        ),
    )
    .remedy("remount it with exec, or choose another --bin-dir"))
}

/// Fails if the step's path cannot be renamed onto.
pub fn check_path(run: Run<'_>, step: &Step) -> Result<()> {
    let real = run.node.root.entry(&step.path);
    match step.before.as_ref().map(|before| &before.form) {
        Some(EntryKind::Special) => Err(obstructed(&real, "a socket or device")),
        Some(EntryKind::Directory) if !names_where(&real, 1, |_| true)?.is_empty() => {
            Err(obstructed(&real, "a directory that is not empty"))
        }
        _ => durable::check_writable(parent(&real)),
    }
}

/// Fails if there is no good copy of what the step puts in place.
pub fn check_content(run: Run<'_>, step: &Step) -> Result<()> {
    match step.after.as_ref().and_then(Entry::digest) {
        Some(digest)
            if step.text_after.is_none()
                && run.plugin_files().locate(&step.path, digest)?.is_none() =>
        {
            Err(state::no_good_copy(&step.path, digest))
        }
        _ => Ok(()),
    }
}

/// Fails if the step installs a plugin that cannot run here. Its blob has been gathered.
pub fn check_binary(run: Run<'_>, step: &Step) -> Result<()> {
    let installs =
        step.role == Role::Plugin && matches!(step.action, Action::Create | Action::Replace);
    if !installs {
        return Ok(());
    }
    let Some(digest) = step.after.as_ref().and_then(Entry::digest) else {
        return Ok(());
    };

    let blob = run
        .workspace
        .blob(digest)
        .unwrap_or_else(|| run.node.state.store().path(digest));
    match node::program_defect(&blob).doing("read", &blob)? {
        Some(defect) => Err(plan::defective_plugin_error(
            &base_name(&step.path),
            &defect,
        )),
        None => Ok(()),
    }
}

fn obstructed(real: &Path, obstacle: &str) -> Error {
    Error::new(
        ErrorKind::Obstructed,
        format!("{} is {obstacle}", real.display()),
    )
    .remedy("move it away")
}
