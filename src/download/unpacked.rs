//! An archive that was verified and unpacked when the image was built, so that no node inflates it.
//!
//! Nothing here can be checked against the archive's digest. So only the image's own mirror is
//! believed, which is as trustworthy as the binary beside it. Each program is still hashed as it is
//! copied.
//!
//! An image may leave programs out. It still lists every member, so a node's record is the same
//! whichever image wrote it, and a later image can supply the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::archive::UnpackOptions;
use super::http::HttpFailure;
use crate::settings::Location;
use crate::state::{Trust, Workspace};
use crate::sys::{
    Context, Digest, Error, ErrorKind, Result, file, if_present, is_file_name, parallel, text,
};

/// Where an image carries its releases.
pub const BUNDLED_MIRROR: &str = "/usr/share/cni-installer/mirror";
/// Beside it, each program is a file named by its digest.
pub const CONTENTS: &str = "contents.json";

#[derive(Deserialize, Serialize)]
pub struct ArchiveContents {
    /// The archive's.
    pub sha256: Digest,
    pub members: BTreeMap<String, Digest>,
    /// The members that `only` kept out of the image.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub left_out: BTreeSet<Digest>,
}

impl ArchiveContents {
    /// The members whose programs are there.
    pub fn held(&self) -> impl Iterator<Item = (&String, &Digest)> {
        let members = self.members.iter();
        members.filter(|(_, digest)| !self.left_out.contains(digest))
    }

    /// Fails if one of these plugins was left out. No mirror is asked for it: whoever chose such an
    /// image does not expect a download.
    pub fn require<'a>(
        &self,
        plugins: impl Iterator<Item = (&'a String, &'a Digest)>,
    ) -> Result<()> {
        let lacking = plugins.filter(|(_, digest)| self.left_out.contains(digest));
        let lacking = text::list(lacking.map(|(name, _)| name));
        if lacking.is_empty() {
            return Ok(());
        }

        let held = text::list(self.held().map(|(name, _)| name));
        let held = if held.is_empty() { "nothing" } else { &held };
        let message = format!("this image was built without {lacking}");
        Err(Error::new(ErrorKind::MissingPlugin, message)
            .detail(format!("of that release it holds {held}"))
            .remedy("set `only` to plugins that the image holds, or use the default image"))
    }
}

/// An archive whose wanted programs are in the workspace, but for those that an image left out.
pub struct ObtainedArchive {
    pub contents: ArchiveContents,
    pub trust: Trust,
    pub location: Location,
}

/// The folder that stands in for an archive of a mirror.
pub fn folder(archive: &Path) -> PathBuf {
    archive.with_added_extension("unpacked")
}

/// `None` unless the image has the archive unpacked, with a digest that is accepted.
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
    copy_in(&folder(archive), &contents, workspace, options)?;
    Ok(Some(ObtainedArchive {
        contents,
        trust,
        location: location.clone(),
    }))
}

/// What to say of a local archive that is not there, and may be there unpacked.
pub fn explain_absence(archive: &Path, accepted: Option<&(Vec<Digest>, Trust)>) -> HttpFailure {
    if let (Ok(Some(ArchiveContents { sha256, .. })), Some((digests, _))) =
        (bundled_contents(archive), accepted)
        && !digests.contains(&sha256)
    {
        let expected = text::list(digests);
        return HttpFailure::Mismatch(format!(
            "checksum mismatch: it was unpacked from sha256 {sha256}, expected {expected}"
        ));
    }
    if folder(archive).is_dir() {
        return HttpFailure::Absent(format!(
            "it is there only unpacked, which serves only an install from {BUNDLED_MIRROR}"
        ));
    }
    HttpFailure::Absent("no such file".into())
}

fn bundled_contents(archive: &Path) -> Result<Option<ArchiveContents>> {
    let list = folder(archive).join(CONTENTS);
    if !list.starts_with(BUNDLED_MIRROR)
        || list.components().any(|part| part == Component::ParentDir)
    {
        return Ok(None);
    }
    let Some(bytes) = if_present(file::read(&list)).doing("read", &list)? else {
        return Ok(None);
    };
    let contents: ArchiveContents = serde_json::from_slice(&bytes).map_err(|_| damaged(&list))?;
    if contents.members.is_empty() || !contents.members.keys().all(|name| is_file_name(name)) {
        return Err(damaged(&list));
    }
    Ok(Some(contents))
}

fn copy_in(
    folder: &Path,
    contents: &ArchiveContents,
    workspace: &Workspace,
    options: UnpackOptions<'_>,
) -> Result<()> {
    let mut seen = BTreeSet::new();
    let wanted: Vec<_> = contents
        .held()
        .filter(|(name, digest)| (options.is_wanted)(name) && seen.insert(**digest))
        .collect();
    let copy = |(name, digest): &(&String, &Digest)| {
        let program = folder.join(digest.to_string());
        if !program.try_exists().doing("inspect", &program)?
            || workspace.import(&program)? != **digest
        {
            return Err(damaged(&program));
        }
        (options.on_program)(name, **digest);
        Ok(())
    };
    parallel::map(&wanted, copy).into_iter().collect()
}

fn damaged(file: &Path) -> Error {
    Error::new(
        ErrorKind::DigestMismatch,
        format!("the image's {} is damaged", file.display()),
    )
    .remedy("remove the image from the node, so that it is pulled again")
}
