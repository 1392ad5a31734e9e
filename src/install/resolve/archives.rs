//! Finds the archive of any source of plugins.
//!
//! It looks in the record, among the archives that this run has unpacked, and in the image. Only
//! then does it download. A `WantedArchive` from `download/` says what to look for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Resolver;
use crate::cni::{FLANNEL, Origin, Project, SourceName};
use crate::download::{
    self, ArchiveContents, DownloadRequest, ObtainedArchive, UnpackOptions, VerifiedArchive,
    WantedArchive, release_choice, warn_if_unpinned,
};
use crate::settings::{Location, Settings};
use crate::state::{DOWNLOAD_SETTINGS, Generation, RecordedArchive, Trust, UnknownFields};
use crate::sys::{
    Arch, Digest, Error, ErrorKind, Globs, Result, Warning, checkpoint, durable, is_file_name,
};

/// The archives that are in the workspace already, so that a retry downloads none again.
#[derive(Default)]
pub struct UnpackedArchives(Mutex<Vec<UnpackedArchive>>);

/// An archive that this run has unpacked.
struct UnpackedArchive {
    origin: Origin,
    source: RecordedArchive,
    /// The warning that the archive was not pinned, which each later use of the archive repeats.
    warning: Option<Warning>,
}

impl UnpackedArchives {
    fn list(&self) -> MutexGuard<'_, Vec<UnpackedArchive>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Resolver<'_> {
    /// Finds the archive of an upstream project. The installed archive stays, unless the settings
    /// name a version, an archive or another digest.
    pub(super) fn find_release(
        &self,
        project: Project,
        generation: &Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<RecordedArchive> {
        let choice = release_choice(self.settings, project);
        let installed = self
            .installed()
            .and_then(|installed| installed.sources.get(&project.into()));
        let names_no_release = choice.version.is_none() && choice.archive.is_none();
        let pins = choice.pins();
        let pins_allow = |sha256| pins.is_empty() || pins.iter().any(|pin| pin.digest == sha256);
        match installed {
            Some(installed) if names_no_release && pins_allow(installed.sha256) => {
                Ok(installed.clone())
            }
            _ => self.find_archive(
                &WantedArchive::upstream(self.settings, project, installed),
                generation,
                warnings,
            ),
        }
    }

    /// Finds the wanted archive, and returns its description for the record. If the archive is new,
    /// the plugins that `generation` selects from it are in the workspace afterwards.
    pub(super) fn find_archive(
        &self,
        wanted: &WantedArchive,
        generation: &Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<RecordedArchive> {
        let origin = Origin::Declared(wanted.name.clone());
        if let Some(known) = self.find_known(&origin, wanted, warnings)? {
            return Ok(known);
        }
        let source = self.unpack(wanted, generation)?;
        let warning = warn_if_unpinned(&wanted.request, source.sha256, &source.trust);
        warnings.extend(warning.clone());
        self.unpacked.list().push(UnpackedArchive {
            origin,
            source: source.clone(),
            warning,
        });
        Ok(source)
    }

    /// Unpacks a recorded archive once more, to get back the plugins whose digests are `lacking`.
    pub(super) fn unpack_again(
        &self,
        name: &SourceName,
        known: &RecordedArchive,
        generation: &Generation,
        lacking: &BTreeSet<Digest>,
    ) -> Result<()> {
        let wanted = WantedArchive::from_recorded(self.settings, name, known)?;
        let options = UnpackOptions {
            bare_name: wanted.bare_name(),
            ..UnpackOptions::ALL
        };
        let obtained = self.obtain(&wanted.request, generation, options)?;
        let members = known.members.iter();
        let needed = members.filter(|(_, digest)| lacking.contains(digest));
        obtained.contents.check_not_left_out(needed)
    }

    /// Returns the wanted archive, if the record has it or this run has unpacked it before.
    fn find_known(
        &self,
        origin: &Origin,
        wanted: &WantedArchive,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<RecordedArchive>> {
        let require_pin = self.settings.downloading.require_pin;
        let generations = self
            .record
            .into_iter()
            .flat_map(|record| record.generations());
        for known in generations.filter_map(|generation| generation.sources.get(origin)) {
            if wanted.is_satisfied_by(known, require_pin)? {
                // If the archive was accepted on the server's checksum alone and a pin has been
                // given since, record the pin as the reason to trust it.
                let trust = match &wanted.request.accepted_digests {
                    Some((_, trust)) if known.trust == Trust::NetworkChecksum => trust.clone(),
                    _ => known.trust.clone(),
                };
                return Ok(Some(RecordedArchive {
                    trust,
                    ..known.clone()
                }));
            }
        }

        for unpacked in self.unpacked.list().iter() {
            if unpacked.origin == *origin
                && wanted.is_satisfied_by(&unpacked.source, require_pin)?
            {
                warnings.extend(unpacked.warning.clone());
                return Ok(Some(unpacked.source.clone()));
            }
        }
        Ok(None)
    }

    /// Brings the selected plugins into the workspace, and describes the archive for the record.
    fn unpack(&self, wanted: &WantedArchive, generation: &Generation) -> Result<RecordedArchive> {
        let rules = &generation.rules;
        let is_selected = |plugin: &str| selects(&wanted.name, &wanted.only, generation, plugin);
        let copy_ahead = |name: &str, digest| {
            if !rules.if_missing.matches(name) && is_file_name(name) {
                // This only saves time, so an error is ignored. Staging makes the copy if it is
                // missing, and reports any failure.
                let _ = self
                    .workspace
                    .copy_ahead(digest, &generation.bin_dir.join(name));
            }
        };
        let mut options = UnpackOptions {
            is_wanted: &is_selected,
            bare_name: wanted.bare_name(),
            ..UnpackOptions::ALL
        };
        match wanted.name {
            SourceName::Upstream(Project::Plugins) => options.on_program = &copy_ahead,
            // Which of flannel's members is the plugin shows only once all are unpacked.
            SourceName::Upstream(Project::Flannel) => options = UnpackOptions::ALL,
            SourceName::Further(_) => {}
        }

        let ObtainedArchive {
            contents,
            trust,
            location,
        } = self.obtain(&wanted.request, generation, options)?;
        let members = if wanted.name == SourceName::Upstream(Project::Flannel) {
            pick_flannel_plugin(&contents.members, &location, wanted.arch)?
        } else {
            contents.members.clone()
        };
        let is_needed = |name: &str| is_selected(name) && generation.plugin_named(name).is_none();
        contents.check_not_left_out(members.iter().filter(|(name, _)| is_needed(name)))?;
        Ok(RecordedArchive {
            version: wanted.version.clone(),
            arch: wanted.arch.to_string(),
            location: location.to_string(),
            fingerprint: location.fingerprint(),
            sha256: contents.sha256,
            trust,
            members,
            only: wanted.only.clone(),
            unknown: UnknownFields::new(),
        })
    }

    /// Brings an archive's programs into the workspace: from the image, or else by download.
    fn obtain(
        &self,
        request: &DownloadRequest,
        generation: &Generation,
        options: UnpackOptions<'_>,
    ) -> Result<ObtainedArchive> {
        self.check_access(generation)?;
        for location in request.mirrors.iter().flatten() {
            match download::take_from_image(
                location,
                request.accepted_digests.as_ref(),
                self.workspace,
                options,
            ) {
                Ok(Some(obtained)) => return Ok(obtained),
                Ok(None) => {}
                // If the image's copy is damaged, another mirror may have a good one. If none has,
                // report the damage as the cause.
                Err(damage) if damage.kind == ErrorKind::DigestMismatch => {
                    tracing::warn!("{}", damage.one_line());
                    return self
                        .download(request, options)
                        .map_err(|error| damage.detail(error.one_line()));
                }
                Err(error) => return Err(error),
            }
        }
        self.download(request, options)
    }

    /// Returns the settings that may be why `request` fails. An archive that `plugins-archive`
    /// names does not come from the mirror.
    fn settings_behind(&self, request: &DownloadRequest) -> [&'static str; 4] {
        let Settings {
            plugins,
            provenance,
            ..
        } = self.settings;
        let is_named = request.mirrors.iter().flatten().any(|location| {
            plugins.archive.as_ref() == Some(location)
                || provenance.is_remembered("plugins-archive", &location.to_string())
        });
        DOWNLOAD_SETTINGS.map(|name| match name {
            "mirror" if is_named => "plugins-archive",
            _ => name,
        })
    }

    /// Downloads and verifies an archive, and unpacks its programs into the workspace.
    fn download(
        &self,
        request: &DownloadRequest,
        options: UnpackOptions<'_>,
    ) -> Result<ObtainedArchive> {
        let VerifiedArchive {
            file,
            sha256,
            trust,
            location,
        } = download::fetch_archive(
            request,
            &self.settings.downloading,
            self.workspace,
            self.hooks,
        )
        .map_err(|error| {
            self.settings
                .provenance
                .explain(error, &self.settings_behind(request))
        })?;
        checkpoint::reach("downloaded")?;
        let members = download::unpack(file, &location.to_string(), self.workspace, options)?;
        Ok(ObtainedArchive {
            contents: ArchiveContents {
                sha256,
                members,
                left_out: BTreeSet::new(),
            },
            trust,
            location,
        })
    }

    /// Fails if this user may not write to the directories of `generation` or to the state dir.
    /// That spares a download which could not be installed. A read-only mount passes, since the
    /// files on it may be right already.
    fn check_access(&self, generation: &Generation) -> Result<()> {
        let mut dirs = vec![self.node.root.follow(&generation.bin_dir)];
        if generation.has_configs() {
            dirs.push(self.node.root.follow(&generation.conf_dir));
        }
        dirs.push(self.node.state.dir().into());

        for dir in dirs {
            match durable::check_writable(&dir) {
                Err(error) if error.kind == ErrorKind::PermissionDenied => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Returns true if `generation` takes this plugin from the source `name`. `--only` chooses among
/// upstream's plugins, while a `[source.NAME]` has an `only` of its own.
pub fn selects(name: &SourceName, only: &Globs, generation: &Generation, plugin: &str) -> bool {
    let only = match name {
        SourceName::Upstream(_) => &generation.rules.only,
        SourceName::Further(_) => only,
    };
    (only.is_empty() || only.matches(plugin)) && !generation.rules.leaves_out(plugin)
}

/// Picks the plugin for `arch` from the members of flannel's archive, and returns it under the name
/// `flannel`. The archive names its executable differently from release to release, and from v1.0.1
/// to v1.1.2 it holds one for every architecture.
fn pick_flannel_plugin(
    members: &BTreeMap<String, Digest>,
    location: &Location,
    arch: Arch,
) -> Result<BTreeMap<String, Digest>> {
    let expected = format!("{FLANNEL}-{arch}");
    if let Some(digest) = members.get(&expected) {
        return Ok(BTreeMap::from([(FLANNEL.into(), *digest)]));
    }

    let digests: BTreeSet<Digest> = members.values().copied().collect();
    if digests.len() > 1 {
        let message = format!("{location} holds several executables, and none is named {expected}");
        return Err(Error::new(ErrorKind::InvalidArchive, message)
            .detail(format!(
                "it holds {}",
                crate::sys::text::list(members.keys())
            ))
            .remedy(
                "choose another --flannel-version, or supply the plugin with --plugin flannel=PATH",
            ));
    }
    Ok(digests
        .into_iter()
        .map(|digest| (FLANNEL.into(), digest))
        .collect())
}
