//! The earlier releases of this program, as `scripts/build-released` builds them, and the state
//! dirs that they wrote.

use std::path::Path;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Released {
    /// Knows no sources, further networks or variables.
    V0_1_0,
    V0_2_0,
}

impl Released {
    pub const ALL: [Self; 2] = [Self::V0_1_0, Self::V0_2_0];

    pub fn binary(self) -> String {
        let dir = std::env::var("CNI_RELEASES")
            .expect("set CNI_RELEASES to the directory that scripts/build-released prints");
        let version = match self {
            Self::V0_1_0 => "0.1.0",
            Self::V0_2_0 => "0.2.0",
        };
        format!("{dir}/{version}/cni-installer")
    }
}

impl Node {
    /// An offline node with the state dir of a folder in tests/fixtures, whose README says how it
    /// was made. Git keeps no owners, so the fixture's are changed to ours. Its bin and conf dirs
    /// start empty.
    pub fn of_fixture(name: &str) -> Self {
        let node = Self::new();
        node.go_offline();

        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        let state = fixtures.join(name).join("state");
        let uid = format!("\"uid\": {}", nix::unistd::geteuid());
        let gid = format!("\"gid\": {}", nix::unistd::getegid());
        for (path, _) in walk(&state).into_iter().filter(|(_, meta)| meta.is_file()) {
            let text = read(&path)
                .replace("\"uid\": 0", &uid)
                .replace("\"gid\": 0", &gid);
            put(
                node.state("").join(path.strip_prefix(&state).unwrap()),
                text,
            );
        }
        node
    }
}
