//! Sequences that have broken an invariant before, and that a short random run may miss.

use super::operation::Command::*;
use super::operation::Flag::*;
use super::operation::Manner::*;
use super::operation::Operation::*;
use super::operation::Place::*;
use super::operation::{Content, Flag, Operation, StateFile};
use crate::support::{NEW, OLD, OURS};

pub fn sequences() -> Vec<Vec<Operation>> {
    let install = |flags: &[Flag]| Run(Install(flags.to_vec()), Once);
    let uninstall = || {
        Run(
            Uninstall {
                restore: false,
                force: false,
            },
            Once,
        )
    };
    let restore = |manner| {
        Run(
            Uninstall {
                restore: true,
                force: false,
            },
            manner,
        )
    };
    let forced_restore = || {
        Run(
            Uninstall {
                restore: true,
                force: true,
            },
            Once,
        )
    };
    let old = || install(&[Version(OLD)]);
    let old_config = || Write(Conf("05-old.conf"), Content::Network("bridge"));
    let their_bridge = || Write(Bin("bridge"), Content::Plugin);
    vec![
        vec![
            Write(Conf("40-further.conflist"), Content::Flannel),
            Run(Install(vec![Version(OLD)]), KilledAt("renames-synced#2")),
            Damage(StateFile::Original(20)),
            install(&[]),
        ],
        vec![
            old_config(),
            old(),
            uninstall(),
            restore(KilledAt("rename#1")),
            restore(FailingAt("rename#1")),
        ],
        vec![old_config(), old(), restore(Once), Run(Rollback, Twice)],
        vec![
            old(),
            Damage(StateFile::Ledger),
            their_bridge(),
            install(&[]),
            restore(Once),
        ],
        vec![
            their_bridge(),
            old(),
            Damage(StateFile::Original(1)),
            forced_restore(),
        ],
        vec![old(), their_bridge(), uninstall(), old(), uninstall()],
        vec![old(), MeshJoins, uninstall(), Run(Rollback, Once)],
        vec![
            old(),
            MeshJoins,
            Run(Install(vec![Conflist("1.0.0", &["bridge"])]), Twice),
        ],
        vec![
            install(&[
                Version(OLD),
                IfMissing("portmap"),
                Conflist("1.0.0", &["bridge", "portmap"]),
            ]),
            Write(Bin("portmap"), Content::OutdatedPlugin),
            Delete(Conf(OURS)),
            install(&[]),
        ],
        vec![
            old(),
            Write(Conf(OURS), Content::Network("bridge")),
            install(&[]),
            install(&[NoConflist]),
            uninstall(),
            restore(Once),
        ],
        vec![
            install(&[Version(OLD), NoConflist]),
            install(&[Version(NEW)]),
        ],
        vec![old(), Chmod(Conf(OURS), 0o644), install(&[Mode(0o600)])],
        vec![
            Run(Install(vec![Version(OLD)]), KilledAt("rename#2")),
            Run(Rollback, AfterDryRun),
        ],
        vec![
            Run(Install(vec![Version(OLD)]), KilledAt("staged")),
            restore(Once),
        ],
    ]
}
