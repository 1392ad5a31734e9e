//! Writes verified releases into a directory that works as a mirror.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};

use super::archive::{self, UnpackOptions};
use super::fetch::{self, DownloadHooks, DownloadRequest, VerifiedArchive};
use super::sources::{WantedArchive, check_only_names, release, release_choice, warn_if_unpinned};
use super::unpacked::{self, ArchiveContents, CONTENTS};
use crate::cni::{FLANNEL, Project, SourceName};
use crate::settings::Settings;
use crate::state::{Action, Workspace};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Arch, Context, Digest, Globs, Result, Warning, base_name, file, names_in, parent,
};

/// One archive in the mirror.
#[derive(serde::Serialize)]
pub struct MirroredArchive {
    pub project: SourceName,
    pub version: String,
    pub arch: String,
    pub path: String,
    pub sha256: Digest,
}

#[derive(Default)]
pub struct Mirror {
    pub archives: Vec<MirroredArchive>,
    pub written: Vec<(Action, PathBuf)>,
    pub warnings: Vec<Warning>,
}

/// With `unpacks`, it is for an image: each archive is there only [unpacked](unpacked), and with
/// just the plugins that the setting `only` selects.
pub fn write_mirror(
    settings: &Settings,
    architectures: &[Arch],
    dir: &Path,
    unpacks: bool,
    hooks: &DownloadHooks,
) -> Result<Mirror> {
    durable::check_writable(dir)?;
    let workspace = Workspace::new(dir.into(), 0o755);
    Workspace::sweep(dir);
    let skips_flannel = settings
        .selection
        .skip
        .as_ref()
        .is_some_and(|skip| skip.matches(FLANNEL));
    let projects: &[Project] = if skips_flannel {
        &[Project::Plugins]
    } else {
        &[Project::Plugins, Project::Flannel]
    };

    let mut archives = Vec::new();
    for &project in projects {
        for &arch in architectures {
            let release = release(
                project,
                release_choice(settings, project).version.clone(),
                arch,
            );
            let path = dir.join(release.paths().first().map_or("", String::as_str));
            archives.push((WantedArchive::from_mirrors(settings, &release), path));
        }
    }
    for (name, choice) in settings.sources.iter().flatten() {
        for &arch in architectures {
            let path = dir.join(choice.path_in_mirror(name, arch));
            archives.push((WantedArchive::further(settings, name, choice, arch)?, path));
        }
    }

    let only = settings.selection.only.clone().unwrap_or_default();
    let mut offered = BTreeSet::new();
    let mut mirror = Mirror::default();
    for (wanted, path) in archives {
        let request = &wanted.request;
        let download = || fetch::fetch_archive(request, &settings.downloading, &workspace, hooks);
        let (sha256, path) = if unpacks {
            let verified = download()?;
            let warning = warn_if_unpinned(request, verified.sha256, &verified.trust);
            mirror.warnings.extend(warning);

            let contents = unpack(verified, &wanted, &only, &workspace)?;
            let folder = unpacked::folder(&path);
            mirror.put_unpacked(&folder, &contents, &workspace)?;
            offered.extend(contents.members.into_keys());
            (contents.sha256, folder)
        } else {
            (mirror.put_archive(&path, request, download)?, path)
        };
        mirror.archives.push(MirroredArchive {
            project: wanted.name,
            version: wanted.version.unwrap_or_default(),
            arch: wanted.arch.to_string(),
            path: path.display().to_string(),
            sha256,
        });
    }

    if unpacks {
        let local = settings.selection.local.as_ref();
        let is_local = |name: &str| local.is_some_and(|local| local.contains_key(name));
        check_only_names(&only, &Vec::from_iter(&offered), is_local)?;
    }
    Ok(mirror)
}

/// Brings every program into the workspace, and notes those that the image is to leave out.
fn unpack(
    verified: VerifiedArchive,
    wanted: &WantedArchive,
    only: &Globs,
    workspace: &Workspace,
) -> Result<ArchiveContents> {
    let options = UnpackOptions {
        bare_name: wanted.bare_name(),
        ..UnpackOptions::ALL
    };
    let location = verified.location.to_string();
    let members = archive::unpack(verified.file, &location, workspace, options)?;

    // As in an install, `only` chooses among upstream's plugins, and calls flannel's by that name.
    let is_selected = |member: &str| match wanted.name {
        SourceName::Upstream(Project::Plugins) => only.is_empty() || only.matches(member),
        SourceName::Upstream(Project::Flannel) => only.is_empty() || only.matches(FLANNEL),
        SourceName::Further(_) => true,
    };
    // Two names may share one program, which stays if either is selected.
    let mut left_out: BTreeSet<Digest> = members.values().copied().collect();
    for (name, digest) in &members {
        if is_selected(name) {
            left_out.remove(digest);
        }
    }
    Ok(ArchiveContents {
        sha256: verified.sha256,
        members,
        left_out,
    })
}

impl Mirror {
    fn put_archive(
        &mut self,
        path: &Path,
        request: &DownloadRequest,
        download: impl Fn() -> Result<VerifiedArchive>,
    ) -> Result<Digest> {
        // Only a pinned digest vouches for what is there: its checksum file may be of our own
        // making.
        let is_pinned = |present: &Digest| {
            request
                .accepted
                .iter()
                .any(|(digests, _)| digests.contains(present))
        };
        let sha256 = match digest_at(path).filter(is_pinned) {
            Some(present) => present,
            None => {
                let verified = download()?;
                self.warnings
                    .extend(warn_if_unpinned(request, verified.sha256, &verified.trust));
                self.put(path, verified.sha256, |file| {
                    copy_whole(&verified.file, file, path)
                })?;
                verified.sha256
            }
        };
        self.put_text(
            &path.with_added_extension("sha256"),
            &format!("{sha256}  {}\n", base_name(path)),
        )?;
        Ok(sha256)
    }

    fn put_unpacked(
        &mut self,
        folder: &Path,
        contents: &ArchiveContents,
        workspace: &Workspace,
    ) -> Result<()> {
        for (_, digest) in contents.held() {
            let blob = workspace.dir()?.join(digest.to_string());
            self.put(&folder.join(digest.to_string()), *digest, |file| {
                file.copy(&File::open(&blob).doing("read", &blob)?)
            })?;
        }
        self.put_text(
            &folder.join(CONTENTS),
            &format!("{:#}\n", serde_json::json!(contents)),
        )?;

        // The programs of an archive that had this name before, or that are now left out.
        let is_stale = |digest: Digest| !contents.held().any(|(_, held)| *held == digest);
        for name in names_in(folder)? {
            if name
                .to_str()
                .and_then(|name| name.parse().ok())
                .is_some_and(is_stale)
            {
                durable::remove(&folder.join(name))?;
            }
        }
        Ok(())
    }

    fn put_text(&mut self, path: &Path, text: &str) -> Result<()> {
        self.put(path, Digest::of(text.as_bytes()), |file| {
            file.write(text.as_bytes())
        })
    }

    /// Writes a file that any web server can read, unless it is already there.
    fn put(
        &mut self,
        path: &Path,
        sha256: Digest,
        fill: impl FnOnce(&mut NewFile) -> Result<()>,
    ) -> Result<()> {
        let present = digest_at(path);
        if present != Some(sha256) {
            durable::create_dir(parent(path), 0o755)?;
            durable::replace_with(path, |file| fill(file).and_then(|()| file.set_mode(0o644)))?;
            self.written.push((
                if present.is_some() {
                    Action::Replace
                } else {
                    Action::Create
                },
                path.into(),
            ));
        }
        Ok(())
    }
}

fn copy_whole(mut source: &File, file: &mut NewFile, path: &Path) -> Result<()> {
    source.rewind().doing("write", path)?;
    file.copy(source)
}

/// What cannot be read is written again.
fn digest_at(path: &Path) -> Option<Digest> {
    file::digest(path).ok()
}
