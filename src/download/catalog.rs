//! Knows the releases of the two upstream projects: the paths of their archives, and the digests
//! that are built into this binary.

use crate::cni::{Project, Version};
use crate::sys::{Arch, Digest};

/// The built-in digests. Each line has a project, a version, an architecture and a digest.
const CATALOG: &str = include_str!("../../data/catalog.txt");

/// One version of an upstream project, built for one architecture.
#[derive(Clone, Debug, PartialEq)]
pub struct Release {
    pub project: Project,
    pub version: Version,
    pub arch: Arch,
}

impl Release {
    /// Returns the release that a name such as `cni-plugins-linux-amd64-v1.6.0.tgz` stands for. Any
    /// other name gives `None`, even that of a flannel archive.
    pub fn from_file_name(name: &str) -> Option<Self> {
        let (arch, version) = name
            .strip_prefix("cni-plugins-linux-")?
            .strip_suffix(".tgz")?
            .split_once('-')?;
        Some(Self {
            project: Project::Plugins,
            version: version.parse().ok()?,
            arch: arch.parse().ok()?,
        })
    }

    /// Returns the paths that the archive may have below a mirror, likeliest first. There may be
    /// several for flannel, whose releases spell the version in their file names differently.
    pub fn paths(&self) -> Vec<String> {
        let Self { version, arch, .. } = self;
        if self.project == Project::Plugins {
            return vec![format!(
                "containernetworking/plugins/releases/download/{version}/cni-plugins-linux-{arch}-{version}.tgz"
            )];
        }
        // Since v1.8.0-flannel2 the file name carries only the first six characters of the tag.
        let tag = version.to_string();
        let mut spellings = vec![
            tag.chars().take(6).collect(),
            version.without_suffix().to_string(),
        ];
        let full_tag_is_likeliest = *version < Version::new([1, 8, 0], "-flannel2");
        if full_tag_is_likeliest {
            spellings.insert(0, tag);
        } else {
            spellings.push(tag);
        }
        spellings.dedup();
        let path = |spelling| {
            format!(
                "flannel-io/cni-plugin/releases/download/{version}/cni-plugin-flannel-linux-{arch}-{spelling}.tgz"
            )
        };
        spellings.into_iter().map(path).collect()
    }

    /// Returns the built-in digests of this release: none if the catalog does not know it, and more
    /// than one if its archive was uploaded again.
    pub fn digests(&self) -> Vec<Digest> {
        catalog_lines()
            .filter_map(parse_line)
            .filter(|(release, _)| release == self)
            .map(|(_, digest)| digest)
            .collect()
    }
}

/// Returns the lines of the catalog that are neither empty nor comments.
fn catalog_lines() -> impl Iterator<Item = &'static str> {
    CATALOG
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Parses one line of the catalog, and returns `None` if it is malformed.
fn parse_line(line: &str) -> Option<(Release, Digest)> {
    let [project, version, arch, digest] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    Some((
        Release {
            project: project.parse().ok()?,
            version: version.parse().ok()?,
            arch: arch.parse().ok()?,
        },
        digest.parse().ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn release(project: Project, tag: &str) -> Release {
        Release {
            project,
            version: tag.parse().unwrap(),
            arch: Arch::Amd64,
        }
    }

    #[test]
    fn every_line_parses_and_has_its_own_digest() {
        let digests: BTreeSet<Digest> = catalog_lines()
            .map(|line| parse_line(line).expect(line).1)
            .collect();
        assert_eq!(digests.len(), catalog_lines().count());
    }

    #[test]
    fn the_default_is_pinned_and_both_uploads_of_v1_4_1_are_known() {
        assert_eq!(
            release(
                Project::Plugins,
                &Project::Plugins.default_version().to_string()
            )
            .digests()
            .len(),
            1
        );
        assert_eq!(release(Project::Plugins, "1.4.1").digests().len(), 2);
    }

    #[test]
    fn flannel_assets_are_tried_under_each_spelling() {
        let spellings = |tag| {
            let paths = release(Project::Flannel, tag).paths();
            paths
                .iter()
                .map(|path| path.split_once("amd64-").unwrap().1.to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            spellings("v1.9.1-flannel3"),
            ["v1.9.1.tgz", "v1.9.1-flannel3.tgz"]
        );
        assert_eq!(
            spellings("v1.7.1-flannel1"),
            ["v1.7.1-flannel1.tgz", "v1.7.1.tgz"]
        );
        assert_eq!(
            spellings("v1.10.0-flannel1"),
            ["v1.10..tgz", "v1.10.0.tgz", "v1.10.0-flannel1.tgz"]
        );
    }
}
