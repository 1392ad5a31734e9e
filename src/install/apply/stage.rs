//! Carries out single steps. The new file is first written whole under a hidden name ("staged"),
//! and then put in place by one rename ("switched"), which can be undone.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::stat::Mode;

use super::preflight;
use super::run::Run;
use crate::node::EntryCache;
use crate::state::{
    self, Action, Backup, BackupKind, Entry, EntryKind, Role, SAVED_BYTES_BUDGET, StagingDir, Step,
};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Context, Digest, Error, ErrorKind, Result, Stamp, Warning, WarningKind, checkpoint, file,
    if_present, parallel, parent, selinux,
};

/// A step with the hidden file that it needs. Dropping it removes that file. If the run is killed,
/// the next run removes it.
pub struct StagedStep {
    pub step: Step,
    /// The step's path as this process reaches it, under the node's root.
    real: PathBuf,
    /// The hidden path. It holds the new file before the switch, and the old file after a swap.
    temp: PathBuf,
    staging_dir: Arc<StagingDir>,
    /// The stamp of the file at the path when the step was staged, or `None` if there was no file.
    /// It reveals a concurrent writer.
    stamp_before: Option<Stamp>,
    progress: StepProgress,
}

/// How far a staged step has come, which decides how it is undone.
#[derive(Clone, Copy, PartialEq)]
enum StepProgress {
    /// The rename has not happened.
    Ready,
    /// The rename has happened, and the old file is at `temp`.
    Swapped,
    /// The rename has happened, and there was no old file or the filesystem could not keep it.
    Switched,
}

/// Writes each step's new file under a hidden name, synced and closed, in parallel. Returns one
/// result for each step, in the same order.
pub fn stage_all(run: Run<'_>, steps: &[Step]) -> Vec<Result<StagedStep>> {
    let named: Vec<Result<StagedStep>> = steps
        .iter()
        .map(|step| StagedStep::new(run, step.clone()))
        .collect();
    let written = parallel::map_io(&named, |staged| {
        staged.as_ref().map_or(Ok(()), |staged| staged.write(run))
    });
    named
        .into_iter()
        .zip(written)
        .map(|(staged, written)| written.and(staged))
        .collect()
}

/// Carries out one step from start to end: stages it, backs up the old file, renames and syncs.
pub fn perform(run: Run<'_>, step: Step) -> Result<()> {
    let mut staged = StagedStep::new(run, step)?;
    staged.write(run)?;
    staged.save_original(run)?;
    staged.switch()?;
    if let Some(warning) = staged.save_late_writes(run) {
        warning.log();
    }
    sync_dirs([&staged])
}

/// Syncs the directories of these steps, which makes their renames durable.
pub fn sync_dirs<'a>(staged: impl IntoIterator<Item = &'a StagedStep>) -> Result<()> {
    let dirs: BTreeSet<&Path> = staged
        .into_iter()
        .map(|staged| parent(&staged.real))
        .collect();
    dirs.into_iter().try_for_each(durable::sync)
}

/// Returns true if the step's path still holds what the plan saw there. A file that cannot be
/// backed up, such as an unreadable one, is not compared and gives true.
pub fn is_as_planned(run: Run<'_>, step: &Step) -> Result<bool> {
    let is_unknown = step
        .before
        .as_ref()
        .is_some_and(|before| !before.can_be_saved());
    Ok(is_unknown || Entry::satisfies(run.node.entry(&step.path)?.as_ref(), step.before.as_ref()))
}

/// Returns a warning if the step displaces a file of which no backup can be made.
pub fn warning_if_unsaved(step: &Step) -> Option<Warning> {
    let before = step
        .before
        .as_ref()
        .filter(|before| !before.can_be_saved())?;
    Some(not_saved_warning(
        &step.path,
        &format!("it was a {}", before.form),
    ))
}

/// Returns the warning that the old file at `path` has no backup.
fn not_saved_warning(path: &Path, reason: &str) -> Warning {
    Warning::new(
        WarningKind::NotSaved,
        format!(
            "no copy was kept of what stood at {}: {reason}",
            path.display()
        ),
    )
}

/// Gives each staged file the SELinux label of the file of ours that it replaces.
///
/// Returns a warning that advises `restorecon` where only the policy knows the right label: in a
/// directory that we created, where the label could not be set, and in place of another program's
/// file, whose label may have been wrong.
pub fn keep_selinux_labels<'a>(
    run: Run<'_>,
    staged: impl IntoIterator<Item = &'a StagedStep>,
) -> Option<Warning> {
    let mut doubtful = BTreeSet::new();
    for staged in staged
        .into_iter()
        .filter(|staged| staged.step.after.is_some())
    {
        if let Some(outermost) = staged
            .staging_dir
            .created_dirs
            .last()
            .filter(|dir| selinux::label(dir).is_some())
        {
            doubtful.insert(outermost.as_path());
        }

        let Some(old) = selinux::label(&staged.real) else {
            continue;
        };
        let is_alike =
            selinux::label(&staged.temp).is_some_and(|new| selinux::is_alike(&old, &new));
        if is_alike {
            continue;
        }
        let replaces_foreign_file = staged.step.backup.is_some();
        if replaces_foreign_file || !selinux::set(&staged.temp, &old) {
            doubtful.insert(parent(&staged.real));
        }
    }

    let dirs: Vec<_> = doubtful
        .iter()
        .map(|dir| run.node.root.node_path(dir).display().to_string())
        .collect();
    let message = format!(
        "new files have their directory's SELinux label, which may not be the policy's; run `restorecon -R {}`",
        dirs.join(" ")
    );
    (!dirs.is_empty()).then(|| Warning::new(WarningKind::SelinuxLabel, message))
}

/// Returns the stamp of the file at `real`, without following a symlink, or `None` if there is
/// none.
fn stamp_at(real: &Path) -> Result<Option<Stamp>> {
    Ok(if_present(fs::symlink_metadata(real))
        .doing("inspect", real)?
        .map(|found| Stamp::of(&found)))
}

impl StagedStep {
    /// Checks the step's path and chooses the hidden name, without writing the new file yet.
    ///
    /// If another program has changed the path since the plan, a step that takes the file away
    /// fails. A step that replaces the file goes on, and will back up what is there now.
    fn new(run: Run<'_>, mut step: Step) -> Result<Self> {
        let real = run.node.root.entry_path(&step.path);
        let stamp_before = stamp_at(&real)?;
        if !is_as_planned(run, &step)? {
            if step.action == Action::Retire || step.after.is_none() {
                let message = format!(
                    "another program changed {} while we looked at it",
                    real.display()
                );
                return Err(Error::new(ErrorKind::Io, message).remedy("run again"));
            }
            step.before = run.node.entry(&step.path)?;
            step.text_before = None;
            step.backup = step.backup.or(Some(BackupKind::Later));
        }
        preflight::check_path(run, &step)?;

        let staging_dir = run.workspace.staging_dir(parent(&step.path))?;
        let temp = if step.role == Role::Plugin {
            staging_dir.name_inside()
        } else {
            staging_dir.name_beside()
        };
        Ok(Self {
            step,
            real,
            temp,
            staging_dir,
            stamp_before,
            progress: StepProgress::Ready,
        })
    }

    /// Creates what the step puts in place, at the hidden path and with its mode and owner. A
    /// removal creates nothing.
    fn write(&self, run: Run<'_>) -> Result<()> {
        let Some(after) = &self.step.after else {
            return Ok(());
        };
        let temp = &self.temp;
        match &after.form {
            EntryKind::File(digest) => return self.write_file(run, after, *digest),
            EntryKind::Symlink(target) => symlink(target, temp),
            EntryKind::Fifo => nix::unistd::mkfifo(temp, Mode::empty()).map_err(Into::into),
            EntryKind::Directory => fs::create_dir(temp),
            form => Err(std::io::Error::other(format!(
                "a {form} cannot be made again"
            ))),
        }
        .doing("create", temp)?;

        if !matches!(after.form, EntryKind::Symlink(_)) {
            fs::set_permissions(temp, fs::Permissions::from_mode(after.mode))
                .doing("set the mode of", temp)?;
        }
        lchown(temp, Some(after.uid), after.gid).doing("set the owner of", temp)
    }

    /// Writes a regular file at the hidden path, and syncs it. The bytes come from the copy made
    /// during unpacking, or else from the step's text, or else from any file with this digest.
    fn write_file(&self, run: Run<'_>, after: &Entry, digest: Digest) -> Result<()> {
        // The rename fails if no copy was made ahead, or if another step has taken it.
        let has_copy = fs::rename(self.staging_dir.copy_of(digest), &self.temp).is_ok();
        let mut file = if has_copy {
            NewFile::resume(&self.temp)
        } else {
            NewFile::create(&self.temp)
        }?;
        if !has_copy {
            match &self.step.text_after {
                Some(text) => file.write(text.as_bytes())?,
                None => run
                    .plugin_files()
                    .copy_into(&mut file, &self.step.path, digest)?,
            }
        }
        file.set_access(after.mode, after.uid, after.gid)?;
        file.finish()
    }

    /// Backs up the file that the step is about to displace, if the step calls for that.
    pub fn save_original(&self, run: Run<'_>) -> Result<()> {
        match self.step.to_backup() {
            Some(backup) => run.node.state.originals().save(&backup, &self.real),
            None => Ok(()),
        }
    }

    /// Renames the staged file into place or, for a removal, renames the old file to the hidden
    /// path. The caller syncs the directory.
    pub fn switch(&mut self) -> Result<()> {
        checkpoint::reach("rename")?;
        // `remove_dir` removes only an empty directory, so nothing that was put there since is
        // lost.
        if if_present(self.real.symlink_metadata())
            .doing("inspect", &self.real)?
            .is_some_and(|found| found.is_dir())
        {
            fs::remove_dir(&self.real).doing("replace the directory", &self.real)?;
        }
        let holds_old = match self.step.after {
            Some(_) => durable::swap_in(&self.temp, &self.real)?,
            None => if_present(fs::rename(&self.real, &self.temp))
                .doing("remove", &self.real)?
                .is_some(),
        };
        self.progress = if holds_old {
            StepProgress::Swapped
        } else {
            StepProgress::Switched
        };
        Ok(())
    }

    /// Keeps the displaced file beside its path, since the state dir cannot take it for `reason`.
    /// Returns the warning that says where it is, or that it is lost.
    pub fn keep_beside(&self, run: Run<'_>, reason: &str) -> Warning {
        let (source, digest) = match self.progress {
            StepProgress::Swapped => (&self.temp, None),
            _ => (
                &self.real,
                self.step.before.as_ref().and_then(Entry::digest),
            ),
        };
        match state::keep_beside(source, &self.real, digest) {
            Ok(kept) => {
                let (path, kept) = (&self.step.path, run.node.root.node_path(&kept));
                let message = format!(
                    "what stood at {} is kept as {} until the state dir can take it: {reason}",
                    path.display(),
                    kept.display()
                );
                Warning::new(WarningKind::NotSaved, message)
            }
            Err(error) => {
                not_saved_warning(&self.step.path, &format!("{reason}; {}", error.message))
            }
        }
    }

    /// Saves what another program wrote to the displaced file after it was saved, or is yet to
    /// write. That is possible only if the switch kept the old file. Returns a warning if the file
    /// is not in the state dir afterwards.
    pub fn save_late_writes(&self, run: Run<'_>) -> Option<Warning> {
        if self.progress != StepProgress::Swapped {
            return None;
        }
        if file::is_being_written(&self.temp) {
            return Some(self.keep_beside(run, "another program still has it open for writing"));
        }
        let error = self.save_if_changed(run).err()?;
        Some(self.keep_beside(run, &error.message))
    }

    /// Saves the displaced file again if it has changed since the step was staged.
    fn save_if_changed(&self, run: Run<'_>) -> Result<()> {
        let Some(displaced) = stamp_at(&self.temp)? else {
            return Ok(());
        };
        if self
            .stamp_before
            .is_some_and(|stamp_before| stamp_before.is_same_file(&displaced))
        {
            return Ok(());
        }

        let path = self.step.path.clone();
        tracing::warn!(
            path = &*path.to_string_lossy(),
            "another program wrote this file at the same time"
        );
        let found =
            EntryCache::default().read_if_small(&self.temp, |size| size <= SAVED_BYTES_BUDGET)?;
        let reason = "was written by another program while we replaced it".into();
        let backup = Backup {
            path,
            found: found.filter(Entry::can_be_saved),
            kind: BackupKind::Later,
            reason,
        };
        run.node.state.originals().save(&backup, &self.temp)
    }

    /// Reverses the switch, if it happened. The old file is renamed back if we still hold it, which
    /// needs no disk space. Otherwise the reverse step is performed.
    pub fn undo(&self, run: Run<'_>) -> Result<()> {
        if self.progress == StepProgress::Ready {
            return Ok(());
        }
        checkpoint::reach("undo")?;
        if self.progress == StepProgress::Switched {
            return perform(run, self.step.reversed());
        }
        durable::rename_over(&self.temp, &self.real).doing("put back", &self.real)?;
        sync_dirs([self])
    }
}

impl Drop for StagedStep {
    fn drop(&mut self) {
        durable::discard(&self.temp);
    }
}
