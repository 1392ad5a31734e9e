//! Finds out what would make a step fail, without writing anything. A dry run goes no further than
//! these checks.

use std::path::Path;

use super::run::Run;
use crate::install::plan;
use crate::node;
use crate::state::{self, Action, Entry, EntryKind, Generation, Role, Step};
use crate::sys::{Context, Error, ErrorKind, Result, base_name, durable, names_where, parent};

/// Fails if the target has plugins and its bin dir is on a `noexec` mount.
pub fn check_bin_dir_allows_exec(run: Run<'_>, target: &Generation) -> Result<()> {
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

/// Fails if the step's path cannot be replaced: it holds a socket, a device or a directory that is
/// not empty, or its parent is not writable.
pub fn check_path(run: Run<'_>, step: &Step) -> Result<()> {
    let real = run.node.root.entry_path(&step.path);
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

/// Fails if the step installs a plugin whose header shows that it cannot run on this machine. The
/// plugin must be in the workspace or the store, which `gather_blobs` sees to.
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

/// Returns the error for an `obstacle` at `real` that the operator must move away.
fn obstructed(real: &Path, obstacle: &str) -> Error {
    Error::new(
        ErrorKind::Obstructed,
        format!("{} is {obstacle}", real.display()),
    )
    .remedy("move it away")
}
