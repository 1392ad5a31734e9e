//! Adds the plugins of each `[source.NAME]`.

use super::archives::mirrors;
use super::resolver::{Download, Resolver};
use crate::error::{Error, Kind, Result};
use crate::model::arch::Arch;
use crate::model::checksum;
use crate::model::generation::{File, Generation, Source, Unknown};
use crate::model::globs::Globs;
use crate::model::origin::{Origin, SourceName};
use crate::model::trust::Trust;
use crate::settings::Downloading;
use crate::settings::source::SourceChoice;
use crate::source::archive::UnpackOptions;
use crate::source::download::Request;
use crate::source::unpacked::Obtained;
use crate::text;

/// The mirrors come first, so that a node needs no way to the source itself.
pub fn request(
    name: &str,
    choice: &SourceChoice,
    arch: Arch,
    downloading: &Downloading,
) -> Result<Request> {
    let own = choice
        .locations(arch)
        .map_err(|reason| Error::new(Kind::Settings, format!("in [source.{name}], {reason}")))?;
    let file = own
        .first()
        .map(|location| location.file_name())
        .unwrap_or_default();
    let in_mirrors = mirrors(downloading, downloading.declares_mirror)
        .map(|mirror| mirror.join(&choice.path_in_mirror(name, arch)));
    Ok(Request {
        pin_setting: format!("sha256 in [source.{name}]"),
        what: format!(
            "the source {name}{} for {arch}",
            choice
                .version
                .as_ref()
                .map(|version| format!(" {version}"))
                .unwrap_or_default()
        ),
        sources: in_mirrors
            .chain(own)
            .map(|location| vec![location])
            .collect(),
        accepted: Some((checksum::digests_for(&choice.pins, &file), Trust::Pin)),
    })
}

impl Resolver<'_> {
    pub(super) fn choose_sources(&self, generation: &mut Generation) -> Result<()> {
        generation.sources.retain(|origin, _| !origin.is_further());
        generation.files.retain(|_, file| {
            file.plugin()
                .is_none_or(|plugin| !plugin.origin.is_further())
        });

        if let Some(choices) = &self.settings.sources {
            for (name, choice) in choices {
                let source = Source {
                    only: choice.only.clone(),
                    ..self.source(name, choice, generation)?
                };
                add(generation, name, source)?;
            }
        } else if self.settings.keeps_extras()
            && let Some(installed) = self.installed()
        {
            for (origin, source) in &installed.sources {
                if let Origin::Declared(SourceName::Further(name)) = origin {
                    add(generation, name, source.clone())?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn source(
        &self,
        name: &str,
        choice: &SourceChoice,
        generation: &Generation,
    ) -> Result<Source> {
        let request = request(name, choice, self.settings.arch, &self.settings.downloading)?;
        let origin = further(name);
        let pins = request
            .accepted
            .as_ref()
            .map_or(&[][..], |(digests, _)| digests);
        // Another version is downloaded, so that a digest that was not updated with it fails here
        // as on a new node.
        let is_wanted = |known: &&Source| {
            pins.contains(&known.sha256)
                && known.arch == self.settings.arch.to_string()
                && known.version == choice.version
        };
        let recorded = self
            .record
            .into_iter()
            .flat_map(|record| record.generations())
            .filter_map(|it| it.sources.get(&origin));
        let unpacked: Vec<Source> = self
            .unpacked
            .list()
            .iter()
            .filter(|it| it.origin == origin)
            .map(|it| it.source.clone())
            .collect();
        if let Some(known) = recorded.chain(&unpacked).find(is_wanted) {
            return Ok(known.clone());
        }

        let options = UnpackOptions {
            is_wanted: &|plugin| selects(&choice.only, generation, plugin),
            bare_name: Some(name),
            ..UnpackOptions::ALL
        };
        let Obtained {
            contents,
            trust,
            location,
        } = self.obtain(&request, generation, options)?;
        let source = Source {
            members: contents.members,
            version: choice.version.clone(),
            arch: self.settings.arch.to_string(),
            location: location.to_string(),
            fingerprint: location.fingerprint(),
            sha256: contents.sha256,
            trust,
            only: choice.only.clone(),
            unknown: Unknown::new(),
        };
        self.unpacked.list().push(Download {
            origin,
            source: source.clone(),
            warning: None,
        });
        Ok(source)
    }

    /// Unpacks a recorded source once more, from any place that has the very same bytes.
    pub(super) fn fetch_source_again(
        &self,
        name: &str,
        known: &Source,
        generation: &Generation,
    ) -> Result<()> {
        let declared = self
            .settings
            .sources
            .as_ref()
            .and_then(|sources| sources.get(name));
        let choice = SourceChoice::recorded(declared, known);
        let request = request(
            name,
            &choice,
            self.settings.arch,
            &self.settings.downloading,
        )?;
        let request = Request {
            accepted: Some((vec![known.sha256], Trust::Pin)),
            ..request
        };
        self.obtain(
            &request,
            generation,
            UnpackOptions {
                bare_name: Some(name),
                ..UnpackOptions::ALL
            },
        )
        .map(drop)
    }
}

fn further(name: &str) -> Origin {
    Origin::Declared(SourceName::Further(name.into()))
}

/// Whether a source's `only`, `--skip` and `--remove` let this plugin of it through.
fn selects(only: &Globs, generation: &Generation, plugin: &str) -> bool {
    (only.is_empty() || only.matches(plugin)) && !generation.rules.leaves_out(plugin)
}

fn add(generation: &mut Generation, name: &str, source: Source) -> Result<()> {
    let is_plain = |pattern: &&String| !pattern.contains(['*', '?', '[', '{']);
    if let Some(absent) = source
        .only
        .patterns()
        .iter()
        .filter(is_plain)
        .find(|plugin| !source.members.contains_key(*plugin))
    {
        return Err(Error::new(
            Kind::MissingPlugin,
            format!("`only` in [source.{name}] names {absent}, which it does not hold"),
        )
        .detail(format!("it holds {}", text::list(source.members.keys())))
        .remedy("correct the name"));
    }

    for (plugin, digest) in &source.members {
        if !selects(&source.only, generation, plugin) {
            continue;
        }
        match generation
            .plugin_named(plugin)
            .and_then(File::plugin)
            .cloned()
        {
            Some(other) if other.local_file.is_some() => continue,
            // flannel's own release only stands in where nothing else supplies the plugin.
            Some(other) if other.origin == Origin::FLANNEL => {
                generation.sources.remove(&Origin::FLANNEL);
            }
            Some(other) if matches!(other.origin, Origin::Declared(_)) => {
                let message = format!(
                    "two sources supply the plugin {plugin}: {} and {name}",
                    other.origin
                );
                return Err(Error::new(Kind::Settings, message)
                    .remedy("leave it out of one of them with `only`"));
            }
            _ => {}
        }
        generation.add(plugin, File::of_plugin(*digest, further(name), None));
    }
    generation.sources.insert(further(name), source);
    Ok(())
}
