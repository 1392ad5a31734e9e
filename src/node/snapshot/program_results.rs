//! What only a running program can tell about itself. That is too slow to find out under the lock,
//! so a judgement that lacks an answer goes on without it, and is repeated once the answer is there.

use super::lookup::Lookup;
use crate::cni::Version;
use crate::node::program::{Build, Program, VersionReply};

#[derive(Clone, Debug, Default)]
pub struct ProgramResults {
    pub versions: Lookup<Program, VersionReply>,
    /// The release that a plugin names when it is run with no command.
    pub releases: Lookup<Program, Option<Version>>,
    pub containerd_release: Lookup<(), Option<Version>>,
}

impl ProgramResults {
    pub fn has_questions(&self) -> bool {
        self.versions.is_asked() || self.releases.is_asked() || self.containerd_release.is_asked()
    }

    /// Leaves open only what the choice of a runtime and of its config may depend on.
    pub fn narrow_to_runtime(&self) {
        self.versions
            .retain_asked(|program| matches!(program.build, Build::InPlace(_)));
    }

    pub fn forget_questions(&self) {
        self.versions.take_asked();
        self.releases.take_asked();
        self.containerd_release.take_asked();
    }
}
