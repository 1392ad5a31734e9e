//! Sequences that have broken an invariant before, and that a short random run may miss.

use super::operation::Command::*;
use super::operation::Flag::*;
use super::operation::Manner::*;
use super::operation::Operation::*;
use super::operation::Place::*;
use super::operation::{
    Content, FURTHER, Flag, Joins, Manner, OTHER_NAME, Operation, StateFile, Trace,
};
use crate::support::{NEW, OLD, OURS};

pub fn sequences() -> Vec<Vec<Operation>> {
    [
        with_one_network(),
        with_further_networks(),
        with_pods(),
        with_rollbacks(),
    ]
    .concat()
}

fn install(flags: &[Flag]) -> Operation {
    Run(Install(flags.to_vec()), Once)
}

fn old() -> Operation {
    install(&[Version(OLD)])
}

fn uninstall() -> Operation {
    Run(
        Uninstall {
            restore: false,
            force: false,
        },
        Once,
    )
}

fn restore(manner: Manner) -> Operation {
    Run(
        Uninstall {
            restore: true,
            force: false,
        },
        manner,
    )
}

fn forced_restore() -> Operation {
    Run(
        Uninstall {
            restore: true,
            force: true,
        },
        Once,
    )
}

fn with_one_network() -> Vec<Vec<Operation>> {
    let old_config = || Write(Conf("05-old.conf"), Content::Network("bridge"));
    let their_bridge = || Write(Bin("bridge"), Content::Plugin);
    vec![
        vec![
            Write(Conf(FURTHER), Content::Flannel),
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
        vec![
            install(&[Version(NEW), Conflist("1.0.0", &["bridge", "portmap"])]),
            restore(KilledAt("rename#1")),
            Run(Install(vec![Version(NEW)]), AfterDryRun),
        ],
    ]
}

fn with_further_networks() -> Vec<Vec<Operation>> {
    let conflist = || install(&[Conflist("1.0.0", &["bridge"])]);
    let drop_networks = || Run(Install(vec![Clear("network")]), AfterDryRun);
    vec![
        // A network goes with the change that waited, and `status` must say so beforehand.
        vec![
            install(&[Version(OLD), Network("20-mine.conflist", "bridge")]),
            install(&[NetworkTemplate(FURTHER)]),
            FlanneldStarts,
            install(&[]),
        ],
        vec![
            install(&[Version(OLD), Network("20-mine.conflist", "bridge")]),
            install(&[NetworkTemplate(FURTHER)]),
            FlanneldStarts,
            Watch(vec![Version(OLD)], vec![]),
        ],
        // A network waits for its values, on a new node and on one with a published conflist.
        vec![
            install(&[Version(OLD), NetworkTemplate(FURTHER)]),
            conflist(),
            FlanneldStarts,
            install(&[]),
        ],
        vec![
            old(),
            install(&[NetworkTemplate(FURTHER)]),
            conflist(),
            FlanneldStarts,
            install(&[]),
        ],
        // After the rollback the conflist is due again, and its path is not ours until then.
        vec![
            install(&[Version(OLD), Template(None)]),
            FlanneldStarts,
            install(&[]),
            Run(Rollback, Once),
            Write(Conf(OURS), Content::Flannel),
            restore(Once),
        ],
        // A conflist that waits holds up a network that needs no values.
        vec![
            old(),
            install(&[Template(None), Network(FURTHER, "bridge")]),
        ],
        // Networks are picked by name, and the first file is invalid.
        vec![
            install(&[Version(OLD), Network(FURTHER, "bridge")]),
            Write(Conf(OURS), Content::Garbage),
            install(&[NoConflist]),
        ],
        vec![
            Write(Conf("05-old.conf"), Content::Garbage),
            install(&[Version(OLD), NoConflist, Network(FURTHER, "bridge")]),
            install(&[Template(None)]),
        ],
        // What a dropped network displaced is stale, or would shadow our conflist.
        vec![
            Write(Conf(FURTHER), Content::Flannel),
            install(&[Version(OLD), Network(FURTHER, "bridge")]),
            drop_networks(),
            restore(Once),
        ],
        vec![
            Write(Conf("20-mine.conflist"), Content::Network("bridge")),
            install(&[Version(OLD), Network("20-mine.conflist", "bridge")]),
            install(&[Clear("network"), Name(OTHER_NAME)]),
            restore(Once),
        ],
        // A dropped network was never published, and the file at its path is stale.
        vec![
            Write(Conf(FURTHER), Content::Network("bridge")),
            install(&[Version(OLD), Network(FURTHER, "bridge"), ConflistAfter]),
            install(&[WholeTruth, Exclusive]),
        ],
        // What it displaced runs the same network, so the pod holds nothing up.
        vec![
            Write(Conf(FURTHER), Content::Namesake),
            install(&[Version(OLD), Network(FURTHER, "bridge")]),
            PodStarts(Joins::Config(FURTHER), Trace::Both),
            drop_networks(),
        ],
    ]
}

fn with_rollbacks() -> Vec<Vec<Operation>> {
    vec![
        // The conflist comes back with the mesh's entry.
        vec![
            old(),
            MeshJoins,
            install(&[Name(OTHER_NAME)]),
            Run(Rollback, Once),
        ],
        vec![
            old(),
            MeshJoins,
            install(&[Conflist("1.0.0", &["bridge"])]),
            Run(Rollback, Once),
        ],
        // The mesh's entry comes back although the restored conflist equals ours.
        vec![
            Write(Conf(OURS), Content::Network("vlan")),
            install(&[Version(OLD)]),
            MeshJoins,
            Run(
                Uninstall {
                    restore: true,
                    force: true,
                },
                Once,
            ),
            Run(Rollback, Once),
        ],
        // Our plugin comes back although `if-missing` would accept the restored one.
        vec![
            Write(Bin("loopback"), Content::OutdatedPlugin),
            install(&[Version(NEW), Conflist("1.0.0", &["bridge"])]),
            install(&[IfMissing("*")]),
            restore(Once),
            Run(Rollback, Once),
        ],
        // A dry run foresees that a recovery leaves the very file that was there before us.
        vec![
            Write(Bin("portmap"), Content::ReleasedPlugin),
            install(&[Version(NEW)]),
            Run(Install(vec![Version(OLD)]), KilledAt("rename#1")),
            Run(
                Uninstall {
                    restore: false,
                    force: false,
                },
                AfterDryRun,
            ),
        ],
        // Another program's config lacked a plugin before the change, and does so again.
        vec![
            Write(Conf("05-old.conf"), Content::Network("bridge")),
            install(&[Version(OLD), NoConflist, Skip("bridge")]),
            install(&[Clear("skip")]),
            Run(Rollback, Once),
        ],
    ]
}

fn with_pods() -> Vec<Vec<Operation>> {
    let pod = || PodStarts(Joins::LiveConfig, Trace::Lease);
    let their_config = || Write(Conf("07-other.conflist"), Content::Network("bridge"));
    vec![
        vec![old(), pod(), install(&[MovedLeases])],
        vec![
            install(&[Version(OLD), Network(FURTHER, "bridge")]),
            PodStarts(Joins::Config(FURTHER), Trace::Lease),
            install(&[NetworkWithMovedLeases(FURTHER)]),
        ],
        // The live config is another program's, and runs on our plugins.
        vec![their_config(), old(), pod(), restore(Once)],
        vec![
            their_config(),
            old(),
            restore(Once),
            old(),
            pod(),
            Run(Rollback, Once),
        ],
    ]
}
