//! Carries out single steps: a whole file under a hidden name, then one rename, which can be
//! undone.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::stat::Mode;

use super::preflight;
use super::run::Run;
use crate::install::plan::UNFORESEEN;
use crate::node::EntryCache;
use crate::state::{Action, Entry, EntryKind, MAX_LATER_BYTES, Role, StagingDir, Step, Taking};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Context, Digest, Error, ErrorKind, Result, Stamp, Warning, WarningKind, checkpoint, if_present,
    parallel, parent, selinux,
};

/// A step made ready. Dropping it removes its hidden file; a killed run's are swept by the next.
pub struct StagedStep {
    pub step: Step,
    /// The path itself, from this process.
    real: PathBuf,
    /// Holds the new file and, after the switch, the old one.
    temp: PathBuf,
    hidden: Arc<StagingDir>,
    /// What stood at the path when we looked, to reveal a concurrent writer.
    seen: Option<Stamp>,
    progress: StepProgress,
}

#[derive(Clone, Copy, PartialEq)]
enum StepProgress {
    Ready,
    /// With the old file at `temp`.
    Swapped,
    /// With no old file, or on a filesystem that cannot keep it.
    Switched,
}

/// Writes each step's new file, synced and closed.
pub fn prepare(run: Run<'_>, steps: &[Step]) -> Vec<Result<StagedStep>> {
    let named: Vec<Result<StagedStep>> = steps
        .iter()
        .map(|step| StagedStep::name(run, step.clone()))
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

/// Carries one step out by itself, durably.
pub fn perform(run: Run<'_>, step: Step) -> Result<()> {
    let mut staged = StagedStep::name(run, step)?;
    staged.write(run)?;
    staged.save_original(run)?;
    staged.switch()?;
    staged.save_concurrent_write(run)?;
    sync_dirs([&staged])
}

pub fn sync_dirs<'a>(staged: impl IntoIterator<Item = &'a StagedStep>) -> Result<()> {
    let dirs: BTreeSet<&Path> = staged
        .into_iter()
        .map(|staged| parent(&staged.real))
        .collect();
    dirs.into_iter().try_for_each(durable::sync)
}

/// Whether the path still holds what the plan saw there.
pub fn is_as_planned(run: Run<'_>, step: &Step) -> Result<bool> {
    let is_unknown = step
        .before
        .as_ref()
        .is_some_and(|before| !before.can_be_saved());
    Ok(is_unknown || Entry::satisfies(run.node.entry(&step.path)?.as_ref(), step.before.as_ref()))
}

/// The warning for a step that overwrites a file of which no copy can be kept.
pub fn unsaved(step: &Step) -> Option<Warning> {
    let before = step
        .before
        .as_ref()
        .filter(|before| !before.can_be_saved())?;
    Some(not_saved(&step.path, &format!("it was a {}", before.form)))
}

pub fn not_saved(path: &Path, reason: &str) -> Warning {
    Warning::new(
        WarningKind::NotSaved,
        format!(
            "no copy was kept of what stood at {}: {reason}",
            path.display()
        ),
    )
}

/// Gives each new file the SELinux label of the file of ours that it replaces. Warns of labels that
/// only the policy can tell: another program's file may have had a wrong one.
pub fn keep_labels<'a>(
    run: Run<'_>,
    staged: impl IntoIterator<Item = &'a StagedStep>,
) -> Option<Warning> {
    let mut doubtful = BTreeSet::new();
    for staged in staged
        .into_iter()
        .filter(|staged| staged.step.after.is_some())
    {
        if let Some(outermost) = staged
            .hidden
            .made
            .last()
            .filter(|dir| selinux::of(dir).is_some())
        {
            doubtful.insert(outermost.as_path());
        }

        let Some(old) = selinux::of(&staged.real) else {
            continue;
        };
        let is_alike = selinux::of(&staged.temp).is_some_and(|new| selinux::is_alike(&old, &new));
        if !is_alike && (staged.step.backup.is_some() || !selinux::set(&staged.temp, &old)) {
            doubtful.insert(parent(&staged.real));
        }
    }

    let dirs: Vec<_> = doubtful
        .iter()
        .map(|dir| run.node.root.on_node(dir).display().to_string())
        .collect();
    let message = format!(
        "new files have their directory's SELinux label, which may not be the policy's; run `restorecon -R {}`",
        dirs.join(" ")
    );
    (!dirs.is_empty()).then(|| Warning::new(WarningKind::SelinuxLabel, message))
}

fn stamp_at(real: &Path) -> Result<Option<Stamp>> {
    Ok(if_present(fs::symlink_metadata(real))
        .doing("inspect", real)?
        .map(|found| Stamp::of(&found)))
}

impl StagedStep {
    fn name(run: Run<'_>, mut step: Step) -> Result<Self> {
        let real = run.node.root.entry(&step.path);
        let seen = stamp_at(&real)?;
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
            step.backup = step.backup.or(Some(UNFORESEEN));
        }
        preflight::check_path(run, &step)?;

        let hidden = run.workspace.hidden(parent(&step.path))?;
        let temp = if step.role == Role::Plugin {
            hidden.name_inside()
        } else {
            hidden.name_beside()
        };
        Ok(Self {
            step,
            real,
            temp,
            hidden,
            seen,
            progress: StepProgress::Ready,
        })
    }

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

    fn write_file(&self, run: Run<'_>, after: &Entry, digest: Digest) -> Result<()> {
        // There may be no copy, or another step may have taken it.
        let has_copy = fs::rename(self.hidden.copy_of(digest), &self.temp).is_ok();
        let mut file = if has_copy {
            NewFile::resume(&self.temp)
        } else {
            NewFile::create(&self.temp)
        }?;
        match &self.step.text_after {
            _ if has_copy => {}
            Some(text) => file.write(text.as_bytes())?,
            None => run
                .plugin_files()
                .fill(&mut file, &self.step.path, digest)?,
        }
        file.set_access(after.mode, after.uid, after.gid)?;
        file.finish()
    }

    /// What the step displaces, and where that is noted.
    pub fn taking(&self) -> Option<Taking> {
        let Step {
            path,
            before,
            backup,
            ..
        } = &self.step;
        let can_be_saved = before.as_ref().is_none_or(Entry::can_be_saved);
        can_be_saved.then_some(Taking {
            path: path.clone(),
            found: before.clone(),
            backup: (*backup)?,
            reason: self.step.fate(),
        })
    }

    pub fn save_original(&self, run: Run<'_>) -> Result<()> {
        match self.taking() {
            Some(taking) => run.node.state.originals().save(&taking, &self.real),
            None => Ok(()),
        }
    }

    /// The rename. The caller syncs the directory.
    pub fn switch(&mut self) -> Result<()> {
        checkpoint::reach("rename")?;
        // Only an empty directory goes, whatever has been put in it since we looked.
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

    /// Saves what the switch displaced, if someone wrote it after we had looked.
    pub fn save_concurrent_write(&self, run: Run<'_>) -> Result<()> {
        if self.progress != StepProgress::Swapped {
            return Ok(());
        }
        let Some(displaced) = stamp_at(&self.temp)? else {
            return Ok(());
        };
        if self.seen.is_some_and(|seen| seen.is_same_file(&displaced)) {
            return Ok(());
        }

        let path = self.step.path.clone();
        tracing::warn!(
            path = &*path.to_string_lossy(),
            "another program wrote this file at the same time"
        );
        let found =
            EntryCache::default().read_if_small(&self.temp, |size| size <= MAX_LATER_BYTES)?;
        let reason = "was written by another program while we replaced it".into();
        let taking = Taking {
            path,
            found: found.filter(Entry::can_be_saved),
            backup: UNFORESEEN,
            reason,
        };
        run.node.state.originals().save(&taking, &self.temp)
    }

    /// Reverses the switch, if it happened: with the old inode if we hold it, which needs no space.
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
