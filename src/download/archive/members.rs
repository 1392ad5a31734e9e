//! The rules that tar and zip archives share: their limits, which names and links are allowed, and
//! which members are plugins.
//!
//! An error that is a `String` here completes the sentence "the archive is refused: ...".

use std::collections::BTreeMap;
use std::io;

use crate::sys::{Digest, is_file_name};

/// The most that an archive may hold once it is decompressed.
pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
pub const TOO_LARGE: &str = "it unpacks to more than the limit of 2 GiB";
pub const MAX_MEMBERS: usize = 1000;
pub const TOO_MANY: &str = "it has more than the limit of 1,000 members";
/// The longest chain of members that is followed through links. It ends a loop of links.
const MAX_LINK_HOPS: usize = 16;

/// Wraps the reason for refusing an archive in an I/O error, which is what the readers return.
pub fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

/// A path inside the archive, as its components from the archive's top.
type MemberPath = Vec<String>;

/// What an entry of an archive is. Directories are not listed.
pub enum Member {
    /// An ELF binary or a script. The number counts the archive's programs from 0, as they are
    /// read.
    Program(usize),
    /// A symbolic or hard link to this path.
    Link(MemberPath),
    /// A file that is not a program, such as a licence.
    Other,
}

/// The files and links of one archive, by path.
#[derive(Default)]
pub struct Members(BTreeMap<MemberPath, Member>);

impl Members {
    /// Adds a member, and fails if the archive already has one at this path.
    pub fn add(&mut self, path: MemberPath, member: Member) -> Result<(), String> {
        let name = path.join("/");
        if self.0.insert(path, member).is_some() {
            return Err(format!("it has two members named {name}"));
        }
        Ok(())
    }

    /// Returns the digest of each plugin by its base name. A plugin is a program, or a link that
    /// leads to a program, whose name does not start with a dot. `digests` holds the programs'
    /// digests in the order in which they were read.
    ///
    /// Fails if a plugin's name is unusable, if two plugins share a name, or if there is no plugin.
    pub fn plugins(&self, digests: &[Digest]) -> Result<BTreeMap<String, Digest>, String> {
        let mut plugins = BTreeMap::new();
        for (path, member) in &self.0 {
            let (Some(name), Some(digest)) = (
                path.last(),
                self.program_index(member)
                    .and_then(|index| digests.get(index)),
            ) else {
                continue;
            };
            if name.starts_with('.') {
                continue;
            }
            if !is_file_name(name) || name.contains(char::REPLACEMENT_CHARACTER) {
                return Err(format!("{name:?} cannot be the name of a plugin"));
            }
            if plugins.insert(name.clone(), *digest).is_some() {
                return Err(format!(
                    "it has two members named {name}, in different directories"
                ));
            }
        }
        if plugins.is_empty() {
            Err("it holds no plugin: no member is an ELF binary or a #! script".into())
        } else {
            Ok(plugins)
        }
    }

    /// Returns the number of the program that `member` is, or that it leads to through links.
    /// Returns `None` for any other file, a dangling link, or too long a chain of links.
    fn program_index<'a>(&'a self, member: &'a Member) -> Option<usize> {
        let follow = |member: &&'a Member| {
            if let Member::Link(target) = member {
                self.0.get(target)
            } else {
                None
            }
        };
        let last = std::iter::successors(Some(member), follow)
            .take(MAX_LINK_HOPS)
            .last()?;
        if let Member::Program(index) = last {
            Some(*index)
        } else {
            None
        }
    }
}

/// Converts a member's name to text. Each byte that is not UTF-8 becomes U+FFFD and its value in
/// hex, so that names in an old code page stay distinct, and `Members::plugins` can refuse them as
/// names of plugins.
pub fn decode_name(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        text += chunk.valid();
        text.extend(
            chunk
                .invalid()
                .iter()
                .map(|byte| format!("{}{byte:02x}", char::REPLACEMENT_CHARACTER)),
        );
    }
    text
}

/// Splits a member's name into its components. Fails if the name is absolute or contains `..`.
pub fn parse_path(name: &str) -> Result<MemberPath, String> {
    let has_parent_part = name.split(['/', '\\']).any(|part| part == "..");
    match resolve(&[], name) {
        // Some tools list the archive's top directory as `/`.
        None if name == "/" => Ok(MemberPath::new()),
        Some(path) if !has_parent_part => Ok(path),
        _ => Err(format!("the member {name} escapes the archive")),
    }
}

/// Returns the member for the link at `path`, whose `target` is relative to the directory `base`.
/// Fails if the target lies outside the archive.
pub fn parse_link(path: &[String], base: &[String], target: &str) -> Result<Member, String> {
    resolve(base, target).map(Member::Link).ok_or_else(|| {
        format!(
            "the link {} escapes the archive, to {target}",
            path.join("/")
        )
    })
}

/// Joins `name` to the directory `base`, and resolves `.` and `..`. Returns `None` if `name` is
/// absolute or climbs out of the archive. A backslash also separates components, because archives
/// made on Windows may use it.
fn resolve(base: &[String], name: &str) -> Option<MemberPath> {
    if name.starts_with(['/', '\\']) {
        return None;
    }
    let mut parts = base.to_vec();
    for part in name.split(['/', '\\']) {
        match part {
            "" | "." => {}
            ".." => {
                parts.pop()?;
            }
            part => parts.push(part.into()),
        }
    }
    Some(parts)
}
