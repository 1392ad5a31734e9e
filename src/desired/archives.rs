//! Finds each archive: in the record if it has been unpacked before, else by download.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::resolver::{Download, Resolver};
use crate::cni::FLANNEL;
use crate::error::{Error, Kind, Result};
use crate::model::arch::Arch;
use crate::model::checksum;
use crate::model::digest::Digest;
use crate::model::generation::{Generation, Source, Unknown};
use crate::model::globs::Globs;
use crate::model::names::{base_name, is_file_name};
use crate::model::origin::{Origin, Project};
use crate::model::trust::Trust;
use crate::model::warning::{Warning, WarningKind};
use crate::settings::location::Location;
use crate::settings::{Downloading, ReleaseChoice, Settings};
use crate::source::archive::{self, UnpackOptions};
use crate::source::catalog::Release;
use crate::source::download::{self, Request, Verified};
use crate::source::unpacked::{self, BUNDLED_MIRROR, Contents, Obtained};
use crate::sys::checkpoint;

pub fn choice(settings: &Settings, project: Project) -> &ReleaseChoice {
    if project == Project::Plugins {
        &settings.plugins
    } else {
        &settings.flannel
    }
}

/// The image's own mirror, and then, if they are wanted, those of the settings.
pub fn mirrors(downloading: &Downloading, wants_others: bool) -> impl Iterator<Item = Location> {
    let bundled = Path::new(BUNDLED_MIRROR)
        .is_dir()
        .then(|| Location::Local(BUNDLED_MIRROR.into()));
    bundled.into_iter().chain(if wants_others {
        downloading.mirrors.clone()
    } else {
        Vec::new()
    })
}

/// The request for a release, from the mirrors.
pub fn from_mirrors(
    release: &Release,
    choice: &ReleaseChoice,
    downloading: &Downloading,
) -> Request {
    let names = |mirror: Location| {
        release
            .paths()
            .iter()
            .map(|path| mirror.join(path))
            .collect()
    };
    let sources: Vec<Vec<Location>> = mirrors(downloading, true).map(names).collect();
    let file = release
        .paths()
        .first()
        .map(|path| base_name(Path::new(path)))
        .unwrap_or_default();
    let Release {
        project,
        version,
        arch,
    } = release;
    Request {
        pin_setting: pin_setting(*project),
        what: format!("{project} {version} for {arch}"),
        sources,
        accepted: accepted(choice, &file, Some(release)),
    }
}

/// The operator's digests, else the catalog's.
fn accepted(
    choice: &ReleaseChoice,
    file: &str,
    release: Option<&Release>,
) -> Option<(Vec<Digest>, Trust)> {
    let pins = (checksum::digests_for(choice.pins(), file), Trust::Pin);
    let catalog = (
        release.map(Release::digests).unwrap_or_default(),
        Trust::Catalog,
    );
    [pins, catalog]
        .into_iter()
        .find(|(digests, _)| !digests.is_empty())
}

pub fn warn_if_unpinned(request: &Request, sha256: Digest, trust: &Trust) -> Option<Warning> {
    let Request {
        pin_setting, what, ..
    } = request;
    let message = format!(
        "{what} was verified only by the .sha256 from the same server; pin it with {pin_setting} {sha256}"
    );
    (*trust == Trust::NetworkChecksum).then(|| Warning::new(WarningKind::Unpinned, message))
}

/// One release, as the settings ask for it.
struct Wanted<'a> {
    request: Request,
    version: Option<String>,
    /// Set if the archive is named directly, rather than by version and mirrors.
    location: Option<&'a Location>,
}

impl Resolver<'_> {
    pub(super) fn release(
        &self,
        project: Project,
        generation: &Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<Source> {
        let (choice, origin) = (choice(self.settings, project), Origin::from(project));
        let installed = self
            .installed()
            .and_then(|installed| installed.sources.get(&origin));
        if let Some(installed) = installed
            && choice.version.is_none()
            && choice.archive.is_none()
            && (choice.pins().is_empty()
                || choice
                    .pins()
                    .iter()
                    .any(|pin| pin.digest == installed.sha256))
        {
            return Ok(installed.clone());
        }

        let wanted = self.wanted(project, installed);
        if let Some(known) = self.known(&origin, &wanted, warnings)? {
            return Ok(known);
        }
        let rules = &generation.rules;
        let copy_ahead = |name: &str, digest| {
            if !rules.if_missing.matches(name) && is_file_name(name) {
                // This only saves time. Staging makes the copy if it is not there, and reports why
                // it cannot.
                let _ = self
                    .workspace
                    .copy_ahead(digest, &generation.bin_dir.join(name));
            }
        };
        let options = match project {
            Project::Plugins => UnpackOptions {
                is_wanted: &|name| rules.selects(name),
                on_program: &copy_ahead,
                bare_name: None,
            },
            Project::Flannel => UnpackOptions::ALL,
        };
        let Obtained {
            contents,
            trust,
            location,
        } = self.obtain(&wanted.request, generation, options)?;
        let sha256 = contents.sha256;
        let members = match project {
            Project::Plugins => contents.members.clone(),
            Project::Flannel => only_flannel(&contents.members, &location, self.settings.arch)?,
        };
        let is_needed = |name: &str| rules.selects(name) && generation.plugin_named(name).is_none();
        contents.require(members.iter().filter(|(name, _)| is_needed(name)))?;

        let warning = warn_if_unpinned(&wanted.request, sha256, &trust);
        warnings.extend(warning.clone());

        let source = Source {
            version: wanted.version,
            arch: self.settings.arch.to_string(),
            location: location.to_string(),
            fingerprint: location.fingerprint(),
            sha256,
            trust,
            members,
            only: Globs::default(),
            unknown: Unknown::new(),
        };
        self.unpacked.list().push(Download {
            origin,
            source: source.clone(),
            warning,
        });
        Ok(source)
    }

    /// For a node that has no record.
    pub(super) fn request(&self, project: Project) -> Request {
        self.wanted(project, None).request
    }

    fn wanted(&self, project: Project, installed: Option<&Source>) -> Wanted<'_> {
        let choice = choice(self.settings, project);
        if let Some(location) = &choice.archive {
            let named = Release::of_file_name(&location.file_name());
            let request = Request {
                pin_setting: pin_setting(project),
                what: format!("the {project} archive"),
                sources: vec![vec![location.clone()]],
                accepted: accepted(choice, &location.file_name(), named.as_ref()),
            };
            return Wanted {
                request,
                version: named.map(|release| release.version.to_string()),
                location: Some(location),
            };
        }

        let version = choice
            .version
            .clone()
            .or_else(|| installed?.version.as_ref()?.parse().ok());
        let release = Release {
            project,
            version: version.unwrap_or(project.default_version()),
            arch: self.settings.arch,
        };
        let request = from_mirrors(&release, choice, &self.settings.downloading);
        Wanted {
            request,
            version: Some(release.version.to_string()),
            location: None,
        }
    }

    /// The wanted archive, if the record has it or this run has unpacked it before.
    fn known(
        &self,
        origin: &Origin,
        wanted: &Wanted<'_>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Source>> {
        let generations = self
            .record
            .into_iter()
            .flat_map(|record| record.generations());
        for known in generations.filter_map(|generation| generation.sources.get(origin)) {
            if !self.is_wanted(known, wanted)? {
                continue;
            }
            // A pin that arrives later vouches for what was taken on the server's word.
            let trust = match &wanted.request.accepted {
                Some((_, trust)) if known.trust == Trust::NetworkChecksum => trust.clone(),
                _ => known.trust.clone(),
            };
            return Ok(Some(Source {
                trust,
                ..known.clone()
            }));
        }

        for download in self
            .unpacked
            .list()
            .iter()
            .filter(|download| download.origin == *origin)
        {
            if self.is_wanted(&download.source, wanted)? {
                warnings.extend(download.warning.clone());
                return Ok(Some(download.source.clone()));
            }
        }
        Ok(None)
    }

    fn is_wanted(&self, known: &Source, wanted: &Wanted<'_>) -> Result<bool> {
        let is_same_source = match wanted.location {
            Some(location) => location.fingerprint() == known.fingerprint,
            None => known.version == wanted.version,
        };
        let is_right = if let Some((digests, _)) = &wanted.request.accepted {
            // One digest names the bytes wherever they come from. A list may span versions.
            digests.contains(&known.sha256)
                && (is_same_source || (wanted.location.is_some() && digests.len() == 1))
        } else if let Some(digests) = wanted
            .location
            .map(download::local_checksum)
            .transpose()?
            .flatten()
        {
            digests.contains(&known.sha256)
        } else {
            is_same_source
                && !(self.settings.downloading.require_pin && known.trust == Trust::NetworkChecksum)
        };
        Ok(is_right && known.arch == self.settings.arch.to_string())
    }

    /// Unpacks a recorded archive once more, from any source that has the very same bytes.
    pub(super) fn fetch_release_again(
        &self,
        project: Project,
        known: &Source,
        generation: &Generation,
        lacking: &BTreeSet<Digest>,
    ) -> Result<()> {
        let (choice, downloading) = (choice(self.settings, project), &self.settings.downloading);
        let version = known
            .version
            .as_ref()
            .and_then(|version| version.parse().ok());

        // Without a declared mirror, the place that it came from is the only one that was ever
        // chosen.
        let mut sources = Vec::new();
        if let Some(location) = &choice.archive {
            sources.push(vec![location.clone()]);
        } else if downloading.declares_mirror
            && let Some(version) = version
        {
            sources.extend(
                from_mirrors(
                    &Release {
                        project,
                        version,
                        arch: self.settings.arch,
                    },
                    choice,
                    downloading,
                )
                .sources,
            );
        }
        sources.extend(
            Location::parse(&known.location, Path::new("/")).map(|recorded| vec![recorded]),
        );
        sources.dedup_by_key(|names| names.first().map(ToString::to_string));

        let request = Request {
            pin_setting: pin_setting(project),
            what: format!("the {project} archive again, to refill the store"),
            sources,
            accepted: Some((vec![known.sha256], Trust::Pin)),
        };
        let obtained = self.obtain(&request, generation, UnpackOptions::ALL)?;
        let members = known.members.iter();
        let needed = members.filter(|(_, digest)| lacking.contains(digest));
        obtained.contents.require(needed)
    }

    /// Brings an archive's programs into the workspace: from the image, or else by download.
    pub(super) fn obtain(
        &self,
        request: &Request,
        generation: &Generation,
        options: UnpackOptions<'_>,
    ) -> Result<Obtained> {
        self.check_access(generation)?;
        for location in request.sources.iter().flatten() {
            match unpacked::take(location, request.accepted.as_ref(), self.workspace, options) {
                Ok(Some(obtained)) => return Ok(obtained),
                Ok(None) => {}
                // Another mirror may make up for a damaged image. If none does, the damage is the
                // cause.
                Err(damage) if damage.kind == Kind::DigestMismatch => {
                    tracing::warn!("{}", damage.line());
                    return self
                        .download(request, options)
                        .map_err(|error| damage.detail(error.line()));
                }
                Err(error) => return Err(error),
            }
        }
        self.download(request, options)
    }

    fn download(&self, request: &Request, options: UnpackOptions<'_>) -> Result<Obtained> {
        let Verified {
            file,
            sha256,
            trust,
            location,
        } = download::get(
            request,
            &self.settings.downloading,
            self.workspace,
            self.hooks,
        )?;
        checkpoint::reach("downloaded")?;
        let members = archive::unpack(file, &location.to_string(), self.workspace, options)?;
        Ok(Obtained {
            contents: Contents {
                sha256,
                members,
                left_out: BTreeSet::new(),
            },
            trust,
            location,
        })
    }
}

fn pin_setting(project: Project) -> String {
    format!("--{project}-sha256")
}

/// flannel's archive names its executable differently from release to release, and from v1.0.1 to
/// v1.1.2 it holds one for every architecture.
fn only_flannel(
    members: &BTreeMap<String, Digest>,
    location: &Location,
    arch: Arch,
) -> Result<BTreeMap<String, Digest>> {
    let ours = format!("{FLANNEL}-{arch}");
    if let Some(digest) = members.get(&ours) {
        return Ok(BTreeMap::from([(FLANNEL.into(), *digest)]));
    }

    let digests: BTreeSet<Digest> = members.values().copied().collect();
    if digests.len() > 1 {
        let message = format!("{location} holds several executables, and none is named {ours}");
        return Err(Error::new(Kind::InvalidArchive, message)
            .detail(format!("it holds {}", crate::text::list(members.keys())))
            .remedy(
                "choose another --flannel-version, or supply the plugin with --plugin flannel=PATH",
            ));
    }
    Ok(digests
        .into_iter()
        .map(|digest| (FLANNEL.into(), digest))
        .collect())
}
