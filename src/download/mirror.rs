//! Writes verified archives into a directory that works as a mirror, for the `fetch` command.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};

use super::archive::{self, UnpackOptions};
use super::fetch::{self, DownloadHooks, DownloadRequest, VerifiedArchive};
use super::sources::{
    WantedArchive, check_only_names, release_choice, release_or_default, warn_if_unpinned,
};
use super::unpacked::{self, ArchiveContents, CONTENTS_FILE};
use crate::cni::{FLANNEL, Project, SourceName};
use crate::settings::Settings;
use crate::state::{Action, Workspace};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Arch, Context, Digest, Globs, Result, Warning, base_name, file, names_in, parent,
};

/// One archive in the mirror, as `fetch` reports it.
#[derive(serde::Serialize)]
pub struct MirroredArchive {
    pub project: SourceName,
    /// Empty for a `[source.NAME]` that has no version.
    pub version: String,
    pub arch: String,
    /// The archive's file or, in a mirror for an image, the folder that holds it unpacked.
    pub path: String,
    pub sha256: Digest,
}

/// What `write_mirror` did.
#[derive(Default)]
pub struct Mirror {
    /// Every archive that was asked for, whether or not it was in the mirror already.
    pub archives: Vec<MirroredArchive>,
    /// The files that were created or replaced.
    pub written: Vec<(Action, PathBuf)>,
    pub warnings: Vec<Warning>,
}

/// Fetches the archives that the settings name, for each of `architectures`, and writes them into
/// `dir` with a `.sha256` beside each. Files that are already right are left alone.
///
/// With `for_image`, each archive is written only [unpacked](unpacked), and with just the plugins
/// that the setting `only` selects.
pub fn write_mirror(
    settings: &Settings,
    architectures: &[Arch],
    dir: &Path,
    for_image: bool,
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
            let release = release_or_default(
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
            archives.push((
                WantedArchive::from_source_setting(settings, name, choice, arch)?,
                path,
            ));
        }
    }

    let only = settings.selection.only.clone().unwrap_or_default();
    let mut offered = BTreeSet::new();
    let mut mirror = Mirror::default();
    for (wanted, path) in archives {
        let request = &wanted.request;
        let download = || fetch::fetch_archive(request, &settings.downloading, &workspace, hooks);
        let (sha256, path) = if for_image {
            let verified = download()?;
            let warning = warn_if_unpinned(request, verified.sha256, &verified.trust);
            mirror.warnings.extend(warning);

            let contents = unpack_for_image(verified, &wanted, &only, &workspace)?;
            let folder = unpacked::unpacked_folder(&path);
            mirror.write_unpacked(&folder, &contents, &workspace)?;
            offered.extend(contents.members.into_keys());
            (contents.sha256, folder)
        } else {
            (mirror.write_archive(&path, request, download)?, path)
        };
        mirror.archives.push(MirroredArchive {
            project: wanted.name,
            version: wanted.version.unwrap_or_default(),
            arch: wanted.arch.to_string(),
            path: path.display().to_string(),
            sha256,
        });
    }

    if for_image {
        let local = settings.selection.local.as_ref();
        let is_local = |name: &str| local.is_some_and(|local| local.contains_key(name));
        check_only_names(&only, &Vec::from_iter(&offered), is_local)?;
    }
    Ok(mirror)
}

/// Unpacks every program of an archive into the workspace, and returns the list of its contents.
/// The programs that `only` does not select are marked there as left out of the image.
fn unpack_for_image(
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

    // As in an install, `only` chooses among the upstream plugins, and the name `flannel` stands
    // for whatever is in flannel's archive.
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
    /// Makes `path` hold the requested archive, writes its `.sha256`, and returns its digest.
    /// `download` is called unless the file that is there already has an accepted digest.
    fn write_archive(
        &mut self,
        path: &Path,
        request: &DownloadRequest,
        download: impl Fn() -> Result<VerifiedArchive>,
    ) -> Result<Digest> {
        // Only a pin or the catalog vouches for a file that is already there, because we may have
        // written its checksum file ourselves.
        let is_pinned = |present: &Digest| {
            request
                .accepted_digests
                .iter()
                .any(|(digests, _)| digests.contains(present))
        };
        let sha256 = match digest_if_readable(path).filter(is_pinned) {
            Some(present) => present,
            None => {
                let verified = download()?;
                self.warnings
                    .extend(warn_if_unpinned(request, verified.sha256, &verified.trust));
                self.write_if_changed(path, verified.sha256, |file| {
                    copy_from_start(&verified.file, file, path)
                })?;
                verified.sha256
            }
        };
        self.write_text(
            &path.with_added_extension("sha256"),
            &format!("{sha256}  {}\n", base_name(path)),
        )?;
        Ok(sha256)
    }

    /// Makes `folder` hold the programs of an archive, each named by its digest, and the list of
    /// the archive's contents. The programs are copied from `workspace`.
    fn write_unpacked(
        &mut self,
        folder: &Path,
        contents: &ArchiveContents,
        workspace: &Workspace,
    ) -> Result<()> {
        for (_, digest) in contents.present_members() {
            let blob = workspace.dir()?.join(digest.to_string());
            self.write_if_changed(&folder.join(digest.to_string()), *digest, |file| {
                file.copy(&File::open(&blob).doing("read", &blob)?)
            })?;
        }
        self.write_text(
            &folder.join(CONTENTS_FILE),
            &format!("{:#}\n", serde_json::json!(contents)),
        )?;

        // Remove the programs of an earlier archive of the same name, and those that are left out.
        let is_stale =
            |digest: Digest| !contents.present_members().any(|(_, held)| *held == digest);
        for name in names_in(folder)? {
            let digest = name.to_str().and_then(|name| name.parse().ok());
            if digest.is_some_and(is_stale) {
                durable::remove(&folder.join(name))?;
            }
        }
        Ok(())
    }

    /// Writes `text` to `path`, unless the file already holds it.
    fn write_text(&mut self, path: &Path, text: &str) -> Result<()> {
        self.write_if_changed(path, Digest::of(text.as_bytes()), |file| {
            file.write(text.as_bytes())
        })
    }

    /// Replaces `path` with what `fill` writes, unless the file already has the digest `sha256`.
    /// The new file is readable by all, so that any web server can serve it.
    fn write_if_changed(
        &mut self,
        path: &Path,
        sha256: Digest,
        fill: impl FnOnce(&mut NewFile) -> Result<()>,
    ) -> Result<()> {
        let present = digest_if_readable(path);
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

/// Copies the whole of `source` into `file`. `path` names the destination in an error.
fn copy_from_start(mut source: &File, file: &mut NewFile, path: &Path) -> Result<()> {
    source.rewind().doing("write", path)?;
    file.copy(source)
}

/// Returns the digest of the file at `path`. A file that cannot be read gives `None`, as a missing
/// file does, so that it is written again.
fn digest_if_readable(path: &Path) -> Option<Digest> {
    file::digest(path).ok()
}
