//! Carries out single steps: a whole file under a hidden name, then one rename, which can be undone.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode;

use super::{Run, content};
use crate::error::{Context, Error, Kind, Result, if_present};
use crate::model::names::{TEMP_PREFIX, parent};
use crate::model::warning::{Warning, WarningKind};
use crate::state::entry::{Entry, Form, Stamp};
use crate::state::intent::Step;
use crate::state::record::Role;
use crate::sys::durable::{self, NewFile};
use crate::sys::{checkpoint, label, parallel};

/// A step made ready.
pub struct Staged {
    pub step: Step,
    /// The path itself, from this process.
    pub target: PathBuf,
    /// Holds the new file and, after the switch, the old one.
    pub temp: PathBuf,
    /// What stood at the target when we looked, to reveal a concurrent writer.
    seen: Option<Stamp>,
    is_switched: bool,
    holds_old: bool,
}

/// The hidden names of one run. Dropping it removes them; a killed run's are swept by the next.
pub struct Stage<'a> {
    run: &'a Run<'a>,
    temps: BTreeSet<PathBuf>,
    /// Directories that we made, removed again if they stay empty.
    made: Vec<PathBuf>,
    tag: String,
}

impl<'a> Stage<'a> {
    pub fn new(run: &'a Run<'a>) -> Self {
        Self { run, temps: BTreeSet::new(), made: Vec::new(), tag: format!("{TEMP_PREFIX}{:08x}", fastrand::u32(..)) }
    }

    /// Writes each step's new file, synced and closed.
    pub fn prepare(&mut self, steps: Vec<Step>) -> Vec<Result<Staged>> {
        let placed: Vec<Result<Staged>> = steps.into_iter().map(|step| self.place(step)).collect();
        let run = self.run;
        let written = parallel::map_io(&placed, |staged| staged.as_ref().map_or(Ok(()), |staged| staged.write(run)));
        placed.into_iter().zip(written).map(|(staged, written)| written.and(staged)).collect()
    }

    /// Gives each new file the SELinux label of the file of ours that it replaces. Warns of labels
    /// that only the policy can tell: another program's file may have had a wrong one.
    pub fn keep_labels(&self, staged: &[Staged]) -> Option<Warning> {
        let mut doubtful = BTreeSet::new();
        for staged in staged.iter().filter(|staged| staged.step.after.is_some() && !self.run.dry_run) {
            let made = self.made.iter().cloned().chain(self.run.workspace.made_directories());
            let outermost = made.filter(|dir| staged.target.starts_with(dir)).min();
            if let Some(dir) = outermost.filter(|dir| label::of(dir).is_some()) {
                doubtful.insert(dir);
            }

            let Some(old) = label::of(&staged.target) else { continue };
            let is_alike = label::of(&staged.temp).is_some_and(|new| label::is_alike(&old, &new));
            if !is_alike && (staged.step.displaces || !label::set(&staged.temp, &old)) {
                doubtful.insert(parent(&staged.target).into());
            }
        }

        let dirs: Vec<_> = doubtful.iter().map(|dir| self.run.node.root.on_node(dir).display().to_string()).collect();
        let message = format!(
            "new files have their directory's SELinux label, which may not be the policy's; run `restorecon -R {}`",
            dirs.join(" ")
        );
        (!dirs.is_empty()).then(|| Warning::new(WarningKind::SelinuxLabel, message))
    }

    fn place(&mut self, step: Step) -> Result<Staged> {
        let target = self.run.node.root.entry(&step.path);
        check_replaceable(&step, &target)?;
        durable::check_writable(parent(&target))?;
        let dir = if self.run.dry_run { self.run.workspace.dir()? } else { parent(&target).into() };
        self.made.extend(durable::create_dir(&dir, 0o755)?);
        let temp = match step.role {
            // A subdirectory, because Nomad runs every executable that is directly in the bin dir.
            Role::Plugin => {
                let folder = dir.join(&self.tag);
                if !self.temps.contains(&folder) {
                    fs::create_dir(&folder).doing("write to", &dir)?;
                    self.temps.insert(folder.clone());
                }
                folder.join(target.file_name().unwrap_or_default())
            }
            // The conf dir itself, because containerd reloads only on a rename within it.
            Role::Config => {
                let temp = dir.join(format!("{}-{}.tmp", self.tag, self.temps.len()));
                self.temps.insert(temp.clone());
                temp
            }
        };
        Ok(Staged { seen: Stamp::at(&target), step, target, temp, is_switched: false, holds_old: false })
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        self.temps.iter().for_each(|temp| durable::discard(temp));
        durable::remove_if_empty(&self.made);
    }
}

fn check_replaceable(step: &Step, target: &Path) -> Result<()> {
    let obstacle = match step.before.as_ref().map(|before| &before.form) {
        Some(Form::Special) => "a socket or device",
        Some(Form::Directory) if !crate::sys::root::names_in(target)?.is_empty() => "a directory that is not empty",
        _ => return Ok(()),
    };
    Err(Error::new(Kind::Obstructed, format!("{} is {obstacle}", target.display())).remedy("move it away"))
}

impl Staged {
    fn write(&self, run: &Run<'_>) -> Result<()> {
        let Some(Entry { form, mode, uid, gid }) = &self.step.after else { return Ok(()) };
        let temp = &self.temp;
        match form {
            Form::File(digest) => {
                let is_spare = run.workspace.take_spare(*digest, temp);
                let mut file = if is_spare { NewFile::resume(temp) } else { NewFile::create(temp) }?;
                match &self.step.text_after {
                    _ if is_spare => {}
                    Some(text) => file.write(text.as_bytes())?,
                    None => content::fill(run, &mut file, &self.step.path, *digest)?,
                }
                // A dry run may be by a user who cannot give files away.
                file.set_access(
                    *mode,
                    if run.dry_run { nix::unistd::geteuid().as_raw() } else { *uid },
                    gid.filter(|_| !run.dry_run),
                )?;
                return file.finish();
            }
            Form::Symlink(target) => symlink(target, temp),
            Form::Fifo => nix::unistd::mkfifo(temp, Mode::empty()).map_err(Into::into),
            Form::Directory | Form::Special | Form::Oversized => fs::create_dir(temp),
        }
        .doing("create", temp)?;
        if !matches!(form, Form::Symlink(_)) {
            fs::set_permissions(temp, fs::Permissions::from_mode(*mode)).doing("set the mode of", temp)?;
        }
        lchown(temp, Some(*uid), *gid).doing("set the owner of", temp)
    }

    /// Saves what the step displaces. A path that we take for the first time is always saved.
    pub fn save_original(&self, run: &Run<'_>, originals: &crate::state::originals::Originals) -> Result<()> {
        let is_retired = self.step.action == crate::state::intent::Action::Retire;
        let displaced = self.step.before.as_ref().filter(|_| self.step.displaces && !run.dry_run);
        displaced.map_or(Ok(()), |before| originals.save(&self.step.path, &self.target, before, is_retired))
    }

    /// The rename. The caller syncs the directory.
    pub fn switch(&mut self) -> Result<()> {
        checkpoint::reach("rename")?;
        // Only an empty directory goes, whatever has been put in it since we looked.
        if self.target.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            fs::remove_dir(&self.target).doing("replace the directory", &self.target)?;
        }
        self.holds_old = match self.step.after {
            Some(_) => durable::swap_in(&self.temp, &self.target)?,
            None => if_present(fs::rename(&self.target, &self.temp)).doing("remove", &self.target)?.is_some(),
        };
        self.is_switched = true;
        Ok(())
    }

    /// Saves what the switch displaced, if someone wrote it after we had looked.
    pub fn save_latecomer(&self, run: &Run<'_>) -> Result<()> {
        let displaced = Stamp::at(&self.temp).filter(|_| self.holds_old);
        if displaced.is_none_or(|displaced| self.seen.is_some_and(|seen| seen.is_same_file(&displaced))) {
            return Ok(());
        }
        tracing::warn!(path = %self.step.path.display(), "another program wrote this file at the same time");
        let found = crate::state::entry::Observer::default().entry(&self.temp)?;
        found.map_or(Ok(()), |found| run.node.state.originals().save(&self.step.path, &self.temp, &found, false))
    }

    /// Reverses the switch, if it happened: with the old inode if we hold it, which needs no space.
    pub fn undo(&self, run: &Run<'_>) -> Result<()> {
        if !self.is_switched {
            return Ok(());
        }
        checkpoint::reach("undo")?;
        if self.holds_old {
            durable::rename_over(&self.temp, &self.target).doing("put back", &self.target)?;
            return sync_dirs([self]);
        }
        perform(run, self.step.reversed())
    }
}

/// Carries one step out by itself, durably.
pub fn perform(run: &Run<'_>, step: Step) -> Result<()> {
    let mut stage = Stage::new(run);
    let mut staged = stage.place(step)?;
    staged.write(run)?;
    staged.save_original(run, &run.node.state.originals())?;
    staged.switch()?;
    sync_dirs([&staged])
}

pub fn sync_dirs<'a>(staged: impl IntoIterator<Item = &'a Staged>) -> Result<()> {
    let dirs: BTreeSet<&Path> = staged.into_iter().map(|staged| parent(&staged.target)).collect();
    dirs.into_iter().try_for_each(durable::sync)
}
