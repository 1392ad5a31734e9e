//! The names and links of an archive, and which of them are plugins.

use std::collections::BTreeMap;
use std::io;

use crate::sys::{Digest, is_file_name};

pub const MAX_BYTES: u64 = 2 << 30;
pub const TOO_LARGE: &str = "it unpacks to more than the limit of 2 GiB";
pub const MAX_MEMBERS: usize = 1000;
pub const TOO_MANY: &str = "it has more than the limit of 1,000 members";
const MAX_LINK_HOPS: usize = 16;

pub fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

/// A path inside the archive.
type MemberPath = Vec<String>;

pub enum Member {
    /// The nth program that was unpacked.
    Program(usize),
    Link(MemberPath),
    Other,
}

/// Each error completes "the archive is refused: ...".
#[derive(Default)]
pub struct Members(BTreeMap<MemberPath, Member>);

impl Members {
    pub fn add(&mut self, path: MemberPath, member: Member) -> Result<(), String> {
        let name = path.join("/");
        self.0
            .insert(path, member)
            .map_or(Ok(()), |_| Err(format!("it has two members named {name}")))
    }

    /// The programs, and the links that lead to one, by base name.
    pub fn plugins(&self, digests: &[Digest]) -> Result<BTreeMap<String, Digest>, String> {
        let mut plugins = BTreeMap::new();
        for (path, member) in &self.0 {
            let (Some(name), Some(digest)) = (
                path.last(),
                self.program(member).and_then(|index| digests.get(index)),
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

    fn program<'a>(&'a self, member: &'a Member) -> Option<usize> {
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

/// Names in an old code page stay apart from each other, and are never those of plugins.
pub fn decode(name: &[u8]) -> String {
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

/// A member's own name, which may not be absolute or contain `..`.
pub fn path(name: &str) -> Result<MemberPath, String> {
    let climbs = name.split(['/', '\\']).any(|part| part == "..");
    match resolve(&[], name) {
        // Some tools list the top directory so.
        None if name == "/" => Ok(MemberPath::new()),
        Some(path) if !climbs => Ok(path),
        _ => Err(format!("the member {name} escapes the archive")),
    }
}

/// Where a link leads, from the directory `base`.
pub fn link(path: &[String], base: &[String], target: &str) -> Result<Member, String> {
    resolve(base, target).map(Member::Link).ok_or_else(|| {
        format!(
            "the link {} escapes the archive, to {target}",
            path.join("/")
        )
    })
}

/// Archives made on Windows may separate with backslashes.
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
