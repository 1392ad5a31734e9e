//! Takes plugins from an archive that was verified and unpacked when the container image was built,
//! so that no node has to decompress it.
//!
//! Unpacked programs cannot be checked against the archive's digest. So they are accepted only from
//! the image's own mirror, which is as trustworthy as the binary beside it. Each program is still
//! hashed as it is copied.
//!
//! An image may leave programs out. It still lists every member, so a node's record is the same
//! whichever image wrote it, and a later image can supply the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::archive::UnpackOptions;
use super::http::FetchFailure;
use crate::settings::Location;
use crate::state::{Trust, Workspace};
use crate::sys::{
    Context, Digest, Error, ErrorKind, Result, file, if_present, is_file_name, parallel, text,
};

/// The directory in which an image carries its releases.
pub const BUNDLED_MIRROR: &str = "/usr/share/cni-installer/mirror";
/// The file that holds the `ArchiveContents` of an unpacked archive. Each program lies beside it,
/// in a file named by its digest.
pub const CONTENTS_FILE: &str = "contents.json";

/// The plugins of one archive, and which of them an image lacks.
#[derive(Deserialize, Serialize)]
pub struct ArchiveContents {
    /// The digest of the archive itself.
    pub sha256: Digest,
    /// The digest of every plugin in the archive, by name.
    pub members: BTreeMap<String, Digest>,
    /// The digests of the programs that the setting `only` kept out of the image.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub left_out: BTreeSet<Digest>,
}

impl ArchiveContents {
    /// Returns the name and digest of each member that was not left out of the image.
    pub fn present_members(&self) -> impl Iterator<Item = (&String, &Digest)> {
        let members = self.members.iter();
        members.filter(|(_, digest)| !self.left_out.contains(digest))
    }

    /// Fails if one of `plugins` was left out of the image. No mirror is asked for such a plugin,
    /// because whoever chose a reduced image does not expect a download.
    pub fn check_not_left_out<'a>(
        &self,
        plugins: impl Iterator<Item = (&'a String, &'a Digest)>,
    ) -> Result<()> {
        let lacking = plugins.filter(|(_, digest)| self.left_out.contains(digest));
        let lacking = text::list(lacking.map(|(name, _)| name));
        if lacking.is_empty() {
            return Ok(());
        }

        let held = text::list(self.present_members().map(|(name, _)| name));
        let held = if held.is_empty() { "nothing" } else { &held };
        let message = format!("this image was built without {lacking}");
        Err(Error::new(ErrorKind::MissingPlugin, message)
            .detail(format!("of that release it holds {held}"))
            .remedy("set `only` to plugins that the image holds, or use the default image"))
    }
}

/// An archive whose wanted programs are in the workspace, except those that an image left out.
pub struct ObtainedArchive {
    pub contents: ArchiveContents,
    /// Where the digest that vouches for the archive came from.
    pub trust: Trust,
    /// Where the archive was found.
    pub location: Location,
}

/// Returns the folder, `ARCHIVE.unpacked`, that takes the place of an archive in an image's mirror.
pub fn unpacked_folder(archive: &Path) -> PathBuf {
    archive.with_added_extension("unpacked")
}

/// Copies the wanted programs of the archive at `location` from the image into the workspace.
/// Returns `None` if the image does not hold that archive unpacked, or if `accepted` lists digests
/// and the archive's is not among them.
pub fn take_from_image(
    location: &Location,
    accepted: Option<&(Vec<Digest>, Trust)>,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<Option<ObtainedArchive>> {
    let Location::Local(archive) = location else {
        return Ok(None);
    };
    let Some(contents) = bundled_contents(archive)? else {
        return Ok(None);
    };
    let trust = match accepted {
        Some((digests, trust)) if digests.contains(&contents.sha256) => trust.clone(),
        Some(_) => return Ok(None),
        None => Trust::LocalChecksum,
    };
    copy_to_workspace(&unpacked_folder(archive), &contents, workspace, options)?;
    Ok(Some(ObtainedArchive {
        contents,
        trust,
        location: location.clone(),
    }))
}

/// Returns the failure to report for a local archive file that does not exist. If an unpacked
/// folder lies in its place, the reason says why that folder was not used.
pub fn explain_absence(archive: &Path, accepted: Option<&(Vec<Digest>, Trust)>) -> FetchFailure {
    if let (Ok(Some(ArchiveContents { sha256, .. })), Some((digests, _))) =
        (bundled_contents(archive), accepted)
        && !digests.contains(&sha256)
    {
        let expected = text::list(digests);
        return FetchFailure::Mismatch(format!(
            "checksum mismatch: it was unpacked from sha256 {sha256}, expected {expected}"
        ));
    }
    if unpacked_folder(archive).is_dir() {
        return FetchFailure::Absent(format!(
            "it is there only unpacked, which serves only an install from {BUNDLED_MIRROR}"
        ));
    }
    FetchFailure::Absent("no such file".into())
}

/// Reads the list of contents of an archive that the image holds unpacked. Returns `None` if there
/// is no such list, or if `archive` lies outside the image's own mirror.
fn bundled_contents(archive: &Path) -> Result<Option<ArchiveContents>> {
    let list = unpacked_folder(archive).join(CONTENTS_FILE);
    let is_in_bundled_mirror = list.starts_with(BUNDLED_MIRROR)
        && !list.components().any(|part| part == Component::ParentDir);
    if !is_in_bundled_mirror {
        return Ok(None);
    }
    let Some(bytes) = if_present(file::read(&list)).doing("read", &list)? else {
        return Ok(None);
    };
    let contents: ArchiveContents =
        serde_json::from_slice(&bytes).map_err(|_| damaged_image(&list))?;
    if contents.members.is_empty() || !contents.members.keys().all(|name| is_file_name(name)) {
        return Err(damaged_image(&list));
    }
    Ok(Some(contents))
}

/// Copies the wanted programs from `folder` into the workspace, in parallel and each only once.
/// Fails if a program is missing or does not have its listed digest.
fn copy_to_workspace(
    folder: &Path,
    contents: &ArchiveContents,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<()> {
    let mut seen = BTreeSet::new();
    let wanted: Vec<_> = contents
        .present_members()
        .filter(|(name, digest)| (options.is_wanted)(name) && seen.insert(**digest))
        .collect();
    let copy = |(name, digest): &(&String, &Digest)| {
        let program = folder.join(digest.to_string());
        if !program.try_exists().doing("inspect", &program)?
            || workspace.import(&program)? != **digest
        {
            return Err(damaged_image(&program));
        }
        (options.on_program)(name, **digest);
        Ok(())
    };
    parallel::map(&wanted, copy).into_iter().collect()
}

/// Returns the error for a file of the image that is missing or has the wrong content.
fn damaged_image(file: &Path) -> Error {
    Error::new(
        ErrorKind::DigestMismatch,
        format!("the image's {} is damaged", file.display()),
    )
    .remedy("remove the image from the node, so that it is pulled again")
}
