//! Nodes made from tests/fixtures, which holds what the releases of this program wrote.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::*;

/// What the bin and conf dirs hold: by path, a link's target, or a file's mode and short digest.
pub type Listing = BTreeMap<String, String>;

/// A whole node as a release left it. tests/fixtures/README.md describes the parts.
pub struct FrozenNode {
    pub node: Node,
    pub pristine: Listing,
    pub previous: Option<Listing>,
    pub current: Listing,
}

#[derive(Deserialize)]
struct StoredNode {
    node: BTreeMap<PathBuf, StoredEntry>,
    pristine: Listing,
    previous: Option<Listing>,
    current: Listing,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum StoredEntry {
    Link {
        link: PathBuf,
    },
    File {
        mode: String,
        mtime: u64,
        text: String,
    },
    Dir {
        mode: String,
    },
}

pub fn fixtures_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// Makes the current user the owner in a fixture's text. Root wrote the fixtures, and a test may
/// run as another user.
fn with_our_owner(text: &str) -> String {
    text.replace(
        "\"uid\": 0",
        &format!("\"uid\": {}", nix::unistd::geteuid()),
    )
    .replace(
        "\"gid\": 0",
        &format!("\"gid\": {}", nix::unistd::getegid()),
    )
}

impl FrozenNode {
    /// Unpacks tests/fixtures/NAME.json onto a node that has no mirror.
    pub fn open(name: &str) -> Self {
        let stored = read(fixtures_dir().join(format!("{name}.json")));
        let stored: StoredNode = serde_json::from_str(&stored).unwrap();
        let node = Node::in_memory();
        node.go_offline();

        let octal = |mode: &str| u32::from_str_radix(mode, 8).unwrap();
        for (path, entry) in stored.node {
            let path = node.root.join(path);
            match entry {
                StoredEntry::Link { link } => symlink(link, path).unwrap(),
                StoredEntry::Dir { mode } => {
                    fs::create_dir(&path).unwrap();
                    chmod(path, octal(&mode));
                }
                StoredEntry::File { mode, mtime, text } => {
                    // A node that remembers its mirror would take the test's for a new setting.
                    let text = text.replace("/tmp/fixture/github", node.mirror.to_str().unwrap());
                    fs::write(&path, with_our_owner(&text)).unwrap();
                    let mtime = SystemTime::UNIX_EPOCH + Duration::from_micros(mtime);
                    fs::File::open(&path).unwrap().set_modified(mtime).unwrap();
                    chmod(path, octal(&mode));
                }
            }
        }
        Self {
            node,
            pristine: stored.pristine,
            previous: stored.previous,
            current: stored.current,
        }
    }
}

impl Node {
    /// Creates a node with no mirror, and with the state dir in tests/fixtures/NAME/state. Its bin
    /// and conf dirs start empty.
    pub fn of_fixture(name: &str) -> Self {
        let node = Self::new();
        node.go_offline();

        let state = fixtures_dir().join(name).join("state");
        for (path, _) in walk(&state).into_iter().filter(|(_, meta)| meta.is_file()) {
            put(
                node.state("").join(path.strip_prefix(&state).unwrap()),
                with_our_owner(&read(&path)),
            );
        }
        node
    }

    /// Lists the bin and conf dirs in the form that the fixtures use.
    pub fn listing(&self) -> Listing {
        let mut listing = Listing::new();
        for (path, meta) in [BIN, CONF]
            .iter()
            .flat_map(|dir| walk(&self.root.join(dir)))
        {
            let content = match fs::read_link(&path) {
                Ok(target) => format!("-> {}", target.display()),
                Err(_) if meta.is_dir() => "a directory".into(),
                Err(_) => format!("{:o} {:.16}", meta.mode() & 0o7777, sha256(read(&path))),
            };
            let name = path.strip_prefix(&self.root).unwrap();
            listing.insert(name.display().to_string(), content);
        }
        listing
    }
}
