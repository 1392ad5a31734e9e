//! Says which archive the settings want of each source of plugins, and where to look for it.
//!
//! A source is an upstream project or a `[source.NAME]`. Both become a `WantedArchive`, which
//! `crate::install::resolve` then finds for an install, and `mirror.rs` for a mirror.

use std::path::Path;

use super::catalog::Release;
use super::fetch::{self, DownloadRequest};
use super::unpacked::BUNDLED_MIRROR;
use crate::cni::{FLANNEL, Project, SourceName, Version};
use crate::settings::{Location, ReleaseChoice, Settings, SourceChoice};
use crate::state::{RecordedArchive, Trust};
use crate::sys::{
    Arch, Digest, Error, ErrorKind, Globs, Result, Warning, WarningKind, base_name, checksum, text,
};

/// One archive, or one bare program, as the settings ask for it.
pub struct WantedArchive {
    pub name: SourceName,
    /// `None` if neither the settings nor the archive's file name tell the version.
    pub version: Option<String>,
    pub arch: Arch,
    pub request: DownloadRequest,
    /// The `only` of a `[source.NAME]`. It is empty for an upstream project.
    pub only: Globs,
    /// The archive's location, if the settings name an upstream archive itself and not its version.
    named_archive: Option<Location>,
}

impl WantedArchive {
    /// Describes the archive of an upstream project: the archive or version that the settings name.
    /// If they name neither, it is the version of `installed`, or else the default version.
    pub fn upstream(
        settings: &Settings,
        project: Project,
        installed: Option<&RecordedArchive>,
    ) -> Self {
        let choice = release_choice(settings, project);
        let Some(location) = &choice.archive else {
            let version = choice
                .version
                .clone()
                .or_else(|| recorded_version(installed?));
            return Self::from_mirrors(
                settings,
                &release_or_default(project, version, settings.arch),
            );
        };
        let file = location.file_name();
        let named = Release::from_file_name(&file);
        Self {
            name: SourceName::Upstream(project),
            version: named.as_ref().map(|release| release.version.to_string()),
            arch: settings.arch,
            request: DownloadRequest {
                pin_setting: format!("--{project}-sha256"),
                description: format!("the {project} archive"),
                mirrors: vec![vec![location.clone()]],
                accepted_digests: accepted_digests(choice, &file, named.as_ref()),
            },
            only: Globs::default(),
            named_archive: Some(location.clone()),
        }
    }

    /// Describes a release of an upstream project, to be looked for in the mirrors.
    pub fn from_mirrors(settings: &Settings, release: &Release) -> Self {
        let (project, paths) = (release.project, release.paths());
        let file = base_name(Path::new(paths.first().map_or("", String::as_str)));
        Self {
            name: SourceName::Upstream(project),
            version: Some(release.version.to_string()),
            arch: release.arch,
            request: DownloadRequest {
                pin_setting: format!("--{project}-sha256"),
                description: format!("{project} {} for {}", release.version, release.arch),
                mirrors: locations_in_mirrors(&settings.downloading.mirrors, &paths),
                accepted_digests: accepted_digests(
                    release_choice(settings, project),
                    &file,
                    Some(release),
                ),
            },
            only: Globs::default(),
            named_archive: None,
        }
    }

    /// Describes the archive of a `[source.NAME]`. Declared mirrors come before the source's own
    /// URLs, so that a node need not be able to reach the source itself.
    pub fn from_source_setting(
        settings: &Settings,
        name: &str,
        choice: &SourceChoice,
        arch: Arch,
    ) -> Result<Self> {
        let own_locations = choice.locations(arch).map_err(|reason| {
            Error::new(ErrorKind::Settings, format!("in [source.{name}], {reason}"))
        })?;
        let file = own_locations
            .first()
            .map(Location::file_name)
            .unwrap_or_default();
        let downloading = &settings.downloading;
        let mirrors = if downloading.declares_mirror {
            &downloading.mirrors[..]
        } else {
            &[]
        };
        let mut sources = locations_in_mirrors(mirrors, &[choice.path_in_mirror(name, arch)]);
        sources.extend(own_locations.into_iter().map(|location| vec![location]));
        Ok(Self {
            name: SourceName::Further(name.into()),
            version: choice.version.clone(),
            arch,
            request: DownloadRequest {
                pin_setting: format!("sha256 in [source.{name}]"),
                description: match &choice.version {
                    Some(version) => format!("the source {name} {version} for {arch}"),
                    None => format!("the source {name} for {arch}"),
                },
                mirrors: sources,
                accepted_digests: Some((checksum::digests_for(&choice.pins, &file), Trust::Pin)),
            },
            only: choice.only.clone(),
            named_archive: None,
        })
    }

    /// Describes exactly the bytes of the recorded archive `known`, to get back plugins that the
    /// store has lost. The archive is looked for first where the settings point, and then where it
    /// came from.
    pub fn from_recorded(
        settings: &Settings,
        name: &SourceName,
        known: &RecordedArchive,
    ) -> Result<Self> {
        let mut wanted = match name {
            SourceName::Further(name) => {
                let declared = settings
                    .sources
                    .as_ref()
                    .and_then(|sources| sources.get(name));
                let choice =
                    SourceChoice::recorded(declared, known.version.as_deref(), &known.location);
                Self::from_source_setting(settings, name, &choice, settings.arch)?
            }
            &SourceName::Upstream(project) => {
                let mut wanted = Self::upstream(settings, project, None);
                let DownloadRequest {
                    description: what,
                    mirrors: sources,
                    ..
                } = &mut wanted.request;
                *what = format!(
                    "the {project} archive again, since the saved copy of a plugin is damaged"
                );
                if wanted.named_archive.is_none() {
                    // Only declared mirrors are asked, since nobody chose the default one.
                    sources.clear();
                    if settings.downloading.declares_mirror
                        && let Some(version) = recorded_version(known)
                    {
                        let paths =
                            release_or_default(project, Some(version), settings.arch).paths();
                        *sources = locations_in_mirrors(&settings.downloading.mirrors, &paths);
                    }
                }
                let recorded = Location::parse(&known.location, Path::new("/"));
                sources.extend(recorded.map(|location| vec![location]));
                sources.dedup_by_key(|names| names.first().map(ToString::to_string));
                wanted
            }
        };
        wanted.request.accepted_digests = Some((vec![known.sha256], Trust::Pin));
        Ok(wanted)
    }

    /// Returns true if `known`, an archive of the same source that was unpacked before, is the
    /// wanted archive, so that nothing has to be fetched. It must be for the same architecture,
    /// and:
    ///
    /// 1. If a pin or the catalog gives digests, it must have one of them. It must also have the
    ///    same version or location, unless the settings name an archive that has a single digest.
    /// 2. Otherwise, if the settings name a local archive with a `.sha256`, it must match that
    ///    file.
    /// 3. Otherwise it must have the same version or location. With `require_pin`, it must also
    ///    have been verified by more than a `.sha256` from the server.
    pub fn is_satisfied_by(&self, known: &RecordedArchive, require_pin: bool) -> Result<bool> {
        let named_archive = self.named_archive.as_ref();
        let is_same_source = match named_archive {
            Some(location) => location.fingerprint() == known.fingerprint,
            None => known.version == self.version,
        };
        let has_wanted_content = if let Some((digests, _)) = &self.request.accepted_digests {
            // A named archive with one digest is the same wherever it comes from. Otherwise another
            // version is downloaded, so that a digest that was not updated with the version fails
            // here as it would on a new node.
            let is_named_by_digest = named_archive.is_some() && digests.len() == 1;
            digests.contains(&known.sha256) && (is_same_source || is_named_by_digest)
        } else if let Some(location) = named_archive
            && let Some(digests) = fetch::local_checksum(location)?
        {
            digests.contains(&known.sha256)
        } else {
            let lacks_required_pin = require_pin && known.trust == Trust::NetworkChecksum;
            is_same_source && !lacks_required_pin
        };
        Ok(has_wanted_content && known.arch == self.arch.to_string())
    }

    /// Returns the name that the plugin gets if the file turns out to be a bare program. Returns
    /// `None` for an upstream project, whose file must be an archive.
    pub fn bare_name(&self) -> Option<&str> {
        match &self.name {
            SourceName::Upstream(_) => None,
            SourceName::Further(name) => Some(name),
        }
    }
}

/// Returns the settings that choose the version, archive and digests of an upstream project.
pub fn release_choice(settings: &Settings, project: Project) -> &ReleaseChoice {
    if project == Project::Plugins {
        &settings.plugins
    } else {
        &settings.flannel
    }
}

/// Returns the release of `version`, or of the project's default version if that is `None`.
pub fn release_or_default(project: Project, version: Option<Version>, arch: Arch) -> Release {
    let version = version.unwrap_or(project.default_version());
    Release {
        project,
        version,
        arch,
    }
}

/// Returns the version of a recorded archive, if it has one that parses as an upstream version.
fn recorded_version(source: &RecordedArchive) -> Option<Version> {
    source.version.as_ref()?.parse().ok()
}

/// Returns one list for each mirror, with the locations of `paths` in that mirror. The image's own
/// mirror comes first if it exists, and then each of `mirrors`.
fn locations_in_mirrors(mirrors: &[Location], paths: &[String]) -> Vec<Vec<Location>> {
    let bundled = Path::new(BUNDLED_MIRROR)
        .is_dir()
        .then(|| Location::Local(BUNDLED_MIRROR.into()));
    let names_in = |mirror: &Location| paths.iter().map(|path| mirror.join(path)).collect();
    bundled.iter().chain(mirrors).map(names_in).collect()
}

/// Returns the digests that the operator has pinned for `file`, or else those that the catalog has
/// for `release`, and which of the two they are. Returns `None` if neither has a digest.
fn accepted_digests(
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

/// Returns a warning if an archive was verified only by a `.sha256` from its own server, which
/// proves that the transfer was whole but not who made the archive.
pub fn warn_if_unpinned(
    request: &DownloadRequest,
    sha256: Digest,
    trust: &Trust,
) -> Option<Warning> {
    let DownloadRequest {
        pin_setting,
        description: what,
        ..
    } = request;
    let message = format!(
        "{what} was verified only by the .sha256 from the same server; pin it with {pin_setting} {sha256}"
    );
    (*trust == Trust::NetworkChecksum).then(|| Warning::new(WarningKind::Unpinned, message))
}

/// Fails if `only` names a plugin that nothing supplies, which is probably a typing error. Each
/// name that is not a glob must be `flannel`, be `offered` by an archive, or be a local plugin.
pub fn check_only_names(
    only: &Globs,
    offered: &[&String],
    is_local: impl Fn(&str) -> bool,
) -> Result<()> {
    let is_unknown = |name: &&String| {
        let is_glob = name.contains(['*', '?', '[', '{']);
        !is_glob && *name != FLANNEL && !offered.contains(name) && !is_local(name)
    };
    let names = text::list(only.patterns().iter().filter(is_unknown));
    if names.is_empty() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::MissingPlugin,
        format!("--only names {names}, which the archive does not hold"),
    )
    .detail(format!("it holds {}", text::list(offered)))
    .remedy("correct the name"))
}
