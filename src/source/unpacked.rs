//! An archive that was verified and unpacked when the image was built, so that no node inflates it.
//!
//! Nothing here can be checked against the archive's digest. So only the image's own mirror is believed,
//! which is as trustworthy as the binary beside it. Each program is still hashed as it is copied.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Trust;
use super::archive::Wishes;
use super::download::Request;
use crate::error::{Context, Error, Kind, Result, if_present};
use crate::model::digest::Digest;
use crate::settings::location::Location;
use crate::state::workspace::Workspace;
use crate::sys::{file, parallel};

/// Where an image carries its releases.
pub const BUNDLED_MIRROR: &str = "/usr/share/cni-installer/mirror";
/// Beside it, each program is a file named by its digest.
pub const CONTENTS: &str = "contents.json";

#[derive(Deserialize, Serialize)]
pub struct Contents {
    /// The archive's.
    pub sha256: Digest,
    pub members: BTreeMap<String, Digest>,
}

/// An archive whose wanted programs are in the workspace.
pub struct Obtained {
    pub contents: Contents,
    pub trust: Trust,
    pub location: Location,
}

/// The folder that stands in for an archive of a mirror.
pub fn folder(archive: &Path) -> PathBuf {
    archive.with_added_extension("unpacked")
}

/// `None` unless the image has an archive that the request accepts.
pub fn take(request: &Request, workspace: &Workspace, wishes: Wishes<'_>) -> Result<Option<Obtained>> {
    for location in request.sources.iter().flatten() {
        let Location::Local(archive) = location else { continue };
        let Some(contents) = bundled_contents(archive)? else { continue };
        let trust = match &request.accepted {
            Some((digests, trust)) if digests.contains(&contents.sha256) => *trust,
            Some(_) => continue,
            None => Trust::LocalChecksum,
        };
        copy_in(&folder(archive), &contents, workspace, wishes)?;
        return Ok(Some(Obtained { contents, trust, location: location.clone() }));
    }
    Ok(None)
}

fn bundled_contents(archive: &Path) -> Result<Option<Contents>> {
    let list = folder(archive).join(CONTENTS);
    if !list.starts_with(BUNDLED_MIRROR) {
        return Ok(None);
    }
    let Some(bytes) = if_present(file::read(&list)).doing("read", &list)? else { return Ok(None) };
    serde_json::from_slice(&bytes).map(Some).map_err(|_| damaged(&list))
}

fn copy_in(folder: &Path, contents: &Contents, workspace: &Workspace, wishes: Wishes<'_>) -> Result<()> {
    let mut seen = BTreeSet::new();
    let wanted: Vec<_> =
        contents.members.iter().filter(|(name, digest)| (wishes.is_wanted)(name) && seen.insert(**digest)).collect();
    let copy = |(name, digest): &(&String, &Digest)| {
        let program = folder.join(digest.to_string());
        if workspace.import(&program)? != **digest {
            return Err(damaged(&program));
        }
        (wishes.on_program)(name, **digest);
        Ok(())
    };
    parallel::map(&wanted, copy).into_iter().collect()
}

fn damaged(file: &Path) -> Error {
    Error::new(Kind::DigestMismatch, format!("the image's {} is damaged", file.display()))
        .remedy("remove the image from the node, so that it is pulled again")
}
