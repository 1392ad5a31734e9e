//! Finds each archive: in the record if it has been unpacked before, else by download.

use std::collections::BTreeMap;
use std::path::Path;

use super::Resolver;
use crate::cni::FLANNEL;
use crate::error::{Error, Kind, Result};
use crate::model::arch::Arch;
use crate::model::checksum;
use crate::model::digest::Digest;
use crate::model::names::is_file_name;
use crate::model::warning::{Warning, WarningKind};
use crate::settings::location::Location;
use crate::settings::{Network, ReleaseChoice, Settings};
use crate::source::catalog::{Project, Release};
use crate::source::download::{self, Request, Verified};
use crate::source::{Trust, archive};
use crate::state::record::{Archive, Generation, Unknown};

/// Where an image carries its releases.
const BUNDLED_MIRROR: &str = "/usr/share/cni-installer/mirror";

pub fn choice(settings: &Settings, project: Project) -> &ReleaseChoice {
    if project == Project::Plugins { &settings.plugins } else { &settings.flannel }
}

/// The request for a release, from the mirrors.
pub fn from_mirrors(release: &Release, choice: &ReleaseChoice, network: &Network) -> Request {
    let bundled = Path::new(BUNDLED_MIRROR).is_dir().then(|| Location::Local(BUNDLED_MIRROR.into()));
    let names = |mirror: &Location| release.paths().iter().map(|path| mirror.join(path)).collect();
    let sources: Vec<Vec<Location>> = bundled.iter().chain(&network.mirrors).map(names).collect();
    let file = release.paths().first().map(|path| crate::model::names::base_name(Path::new(path))).unwrap_or_default();
    let Release { project, version, arch } = release;
    Request {
        project: *project,
        what: format!("{project} {version} for {arch}"),
        sources,
        accepted: accepted(choice, &file, Some(release)),
    }
}

/// The operator's digests, else the catalog's.
fn accepted(choice: &ReleaseChoice, file: &str, release: Option<&Release>) -> Option<(Vec<Digest>, Trust)> {
    let pins = (checksum::digests_for(choice.pins(), file), Trust::Pin);
    let catalog = (release.map(Release::digests).unwrap_or_default(), Trust::Catalog);
    [pins, catalog].into_iter().find(|(digests, _)| !digests.is_empty())
}

pub fn warn_if_unpinned(request: &Request, verified: &Verified) -> Option<Warning> {
    let Request { project, what, .. } = request;
    let message = format!(
        "{what} was verified only by the .sha256 from the same server; pin it with --{project}-sha256 {}",
        verified.sha256
    );
    (verified.trust == Trust::NetworkChecksum).then(|| Warning::new(WarningKind::Unpinned, message))
}

impl Resolver<'_> {
    pub(super) fn archive(
        &self,
        project: Project,
        generation: &Generation,
        warnings: &mut Vec<Warning>,
    ) -> Result<Archive> {
        let choice = choice(self.settings, project);
        let key = project.to_string();
        let installed = self.installed().and_then(|installed| installed.archives.get(&key));
        if let Some(installed) = installed.filter(|_| choice.version.is_none() && choice.archive.is_none())
            && (choice.pins().is_empty() || choice.pins().iter().any(|pin| pin.digest == installed.sha256))
        {
            return Ok(installed.clone());
        }
        let (request, version) = match &choice.archive {
            Some(location) => {
                let named = Release::of_file_name(&location.file_name());
                let accepted = accepted(choice, &location.file_name(), named.as_ref());
                let request = Request {
                    project,
                    what: format!("the {project} archive"),
                    sources: vec![vec![location.clone()]],
                    accepted,
                };
                (request, named.map(|release| release.version))
            }
            None => {
                let version = choice.version.clone().or_else(|| installed?.version.as_ref()?.parse().ok());
                let release =
                    Release { project, version: version.unwrap_or(project.default_version()), arch: Arch::HOST };
                (from_mirrors(&release, choice, &self.settings.network), Some(release.version))
            }
        };
        let version = version.map(|version| version.to_string());
        let mut known = self
            .record
            .iter()
            .flat_map(|record| record.generations())
            .filter_map(|generation| generation.archives.get(&key));
        if let Some(known) =
            known.find(|known| self.answers(known, &request, choice.archive.as_ref(), version.as_ref()))
        {
            // A pin that arrives later vouches for what was taken on the server's word.
            let trust = request
                .accepted
                .filter(|_| known.trust == Trust::NetworkChecksum.to_string())
                .map(|(_, trust)| trust.to_string());
            return Ok(Archive { trust: trust.unwrap_or(known.trust.clone()), ..known.clone() });
        }
        let verified = self.download(&request, generation)?;
        warnings.extend(warn_if_unpinned(&request, &verified));
        let Verified { file, sha256, trust, location } = verified;
        let bin_dir = self.settings.layout.root.follow(&generation.bin_dir);
        let add_spare = |name: &str, digest| {
            if project == Project::Plugins
                && generation.rules.selects(name)
                && !generation.rules.if_missing.matches(name)
                && is_file_name(name)
            {
                self.workspace.add_spare(digest, &bin_dir.join(name));
            }
        };
        let members = archive::unpack(file, &location.to_string(), self.workspace, &add_spare)?;
        Ok(Archive {
            version,
            arch: Arch::HOST.to_string(),
            source: location.to_string(),
            source_fingerprint: location.fingerprint(),
            sha256,
            trust: trust.to_string(),
            members: if project == Project::Flannel { only_flannel(members, &location)? } else { members },
            unknown: Unknown::new(),
        })
    }

    /// Whether an archive in the record is the one that is asked for.
    fn answers(
        &self,
        known: &Archive,
        request: &Request,
        location: Option<&Location>,
        version: Option<&String>,
    ) -> bool {
        let is_same_source = match location {
            Some(location) => location.fingerprint() == known.source_fingerprint,
            None => known.version.as_ref() == version,
        };
        let is_right = match (&request.accepted, location.and_then(download::local_checksum)) {
            // One digest names the bytes wherever they come from. A list may span versions.
            (Some((digests, _)), _) => {
                digests.contains(&known.sha256) && (is_same_source || (location.is_some() && digests.len() == 1))
            }
            (None, Some(digests)) => digests.contains(&known.sha256),
            (None, None) => {
                is_same_source
                    && !(self.settings.network.require_pin && known.trust == Trust::NetworkChecksum.to_string())
            }
        };
        is_right && known.arch == Arch::HOST.to_string()
    }

    /// Unpacks a recorded archive once more, from any source that has the very same bytes.
    pub(super) fn fetch_again(&self, key: &str, known: &Archive, generation: &Generation) -> Result<()> {
        let Ok(project) = key.parse() else { return Ok(()) };
        let choice = choice(self.settings, project);
        let release = known.version.as_ref().and_then(|version| version.parse().ok()).map(|version| Release {
            project,
            version,
            arch: Arch::HOST,
        });
        let mut sources: Vec<Vec<Location>> = choice.archive.iter().map(|location| vec![location.clone()]).collect();
        let recorded = Location::parse(&known.source, Path::new("/")).ok().map(|location| vec![location]);
        let mirrored = release
            .filter(|_| choice.archive.is_none())
            .map(|release| from_mirrors(&release, choice, &self.settings.network).sources);
        // Without a declared mirror, the place that it came from is the only one that was ever chosen.
        sources
            .extend(mirrored.filter(|_| self.settings.network.declares_mirror).into_iter().flatten().chain(recorded));
        sources.dedup_by_key(|names| names.first().map(ToString::to_string));
        let request = Request {
            project,
            what: format!("the {project} archive again, to refill the store"),
            sources,
            accepted: Some((vec![known.sha256], Trust::Pin)),
        };
        archive::unpack(self.download(&request, generation)?.file, &known.source, self.workspace, &|_, _| {}).map(drop)
    }

    fn download(&self, request: &Request, generation: &Generation) -> Result<Verified> {
        self.check_access(generation)?;
        let verified = download::get(request, &self.settings.network, self.workspace, self.hooks)?;
        crate::sys::checkpoint::reach("downloaded").map(|()| verified)
    }
}

/// flannel's archive names its executable differently from release to release, and from v1.0.1 to
/// v1.1.2 it holds one for every architecture.
fn only_flannel(members: BTreeMap<String, Digest>, location: &Location) -> Result<BTreeMap<String, Digest>> {
    let ours = format!("{FLANNEL}-{}", Arch::HOST);
    if let Some(digest) = members.get(&ours) {
        return Ok(BTreeMap::from([(FLANNEL.into(), *digest)]));
    }

    let digests: std::collections::BTreeSet<Digest> = members.values().copied().collect();
    if digests.len() > 1 {
        let message = format!("{location} holds several executables, and none is named {ours}");
        return Err(Error::new(Kind::InvalidArchive, message)
            .detail(format!("it holds {}", crate::text::list(members.keys())))
            .remedy("choose another --flannel-version, or supply the plugin with --plugin flannel=PATH"));
    }
    Ok(digests.into_iter().map(|digest| (FLANNEL.into(), digest)).collect())
}
