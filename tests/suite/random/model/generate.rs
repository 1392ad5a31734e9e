//! Draws a sequence of operations from a seed. Few names are used, so that operations often meet at
//! one path.

use fastrand::Rng;

use super::operation::*;
use crate::random::{one_in, pick};
use crate::support::*;

pub const PLUGINS: &[&str] = &[
    "bridge", "bridge", "bridge", "portmap", "portmap", "loopback", "vlan", "tap", "extra",
];
pub const CONFIGS: &[&str] = &[
    "05-old.conf",
    "05-old.conf",
    "07-other.conflist",
    OURS,
    OURS,
    "20-mine.conflist",
    OTHER_NAME,
    FURTHER,
];
const CHECKPOINTS: &[&str] = &[
    "downloaded",
    "locked",
    "staged",
    "stored",
    "originals-saved",
    "intent-recorded",
    "rename#1",
    "rename#1",
    "rename#2",
    "rename#2",
    "rename#3",
    "rename#5",
    "renames-synced#1",
    "renames-synced#2",
    "committed",
    "collected",
];

pub fn sequence(seed: u64) -> Vec<Operation> {
    let rng = &mut Rng::with_seed(seed);
    // Faults and damage loosen what can be expected, so many sequences go without.
    let (has_faults, has_damage, has_watcher) = (rng.bool(), one_in(rng, 4), one_in(rng, 15));
    let has_pods = one_in(rng, 3);

    let mut operations = Vec::new();
    for _ in 0..rng.usize(0..4) {
        operations.push(foreign_write(rng));
    }
    operations.push(Operation::Run(
        Command::Install(flags(rng, true)),
        manner(rng, has_faults),
    ));
    for _ in 0..rng.usize(2..5) {
        if has_pods && one_in(rng, 2) {
            operations.push(pod_act(rng));
        }
        if one_in(rng, 4) {
            operations.extend(episode(rng, has_faults));
            continue;
        }
        if one_in(rng, 8) {
            operations.extend(settings_episode(rng, has_faults));
            continue;
        }
        if one_in(rng, 8) {
            operations.extend(network_episode(rng));
            continue;
        }
        operations.push(match rng.usize(0..10) {
            0..3 if has_damage => Operation::Damage(state_file(rng)),
            0..5 => foreign_act(rng),
            _ => Operation::Run(command(rng), manner(rng, has_faults)),
        });
    }
    if has_watcher {
        let place = rng.usize(0..=operations.len());
        operations.insert(place, watch(rng));
    }
    if has_pods {
        operations.push(Operation::Drain);
    }
    operations.push(Operation::Run(
        Command::Uninstall {
            restore: true,
            force: has_damage,
        },
        Manner::Once,
    ));
    operations
}

/// Operations that belong together, and that chance alone would seldom put in a row.
fn episode(rng: &mut Rng, has_faults: bool) -> Vec<Operation> {
    let once = |command| Operation::Run(command, Manner::Once);
    let uninstall = once(Command::Uninstall {
        restore: false,
        force: false,
    });
    match rng.usize(0..11) {
        0 | 1 => vec![
            Operation::Run(command(rng), manner(rng, has_faults)),
            Operation::Run(Command::Rollback, Manner::Twice),
        ],
        2 => vec![
            Operation::MeshJoins,
            once(command(rng)),
            Operation::Run(Command::Rollback, manner(rng, false)),
        ],
        3 => vec![
            foreign_write(rng),
            uninstall.clone(),
            once(Command::Install(flags(rng, true))),
            uninstall,
        ],
        4 => vec![
            foreign_write(rng),
            Operation::Delete(Place::Conf(OURS)),
            once(Command::Install(Vec::new())),
        ],
        5 => vec![
            foreign_write(rng),
            Operation::Run(command(rng), manner(rng, false)),
        ],
        6 => repeated_edits(rng, has_faults),
        8 | 9 => undone_displacement(rng, has_faults),
        7 => vec![
            Operation::Run(Command::Install(flags(rng, false)), fault(rng)),
            once(Command::Rollback),
        ],
        _ => vec![
            Operation::Run(command(rng), Manner::KilledAt(pick(rng, CHECKPOINTS))),
            Operation::Run(command(rng), Manner::AfterDryRun),
        ],
    }
}

/// A change takes away another program's file, and is rolled back.
fn undone_displacement(rng: &mut Rng, has_faults: bool) -> Vec<Operation> {
    let (their_config, their_plugin) = (Place::Conf("20-mine.conflist"), Place::Bin("extra"));
    let (place, content, flag) = pick(
        rng,
        &[
            (their_config, Content::Network("bridge"), Flag::Exclusive),
            (
                their_config,
                Content::Network("bridge"),
                Flag::Network(their_config.name(), "bridge"),
            ),
            (their_plugin, Content::Plugin, Flag::Remove("extra")),
            (their_plugin, Content::Plugin, Flag::Plugin("extra")),
        ],
    );
    vec![
        Operation::Write(place, content),
        Operation::Run(Command::Install(vec![flag]), manner(rng, has_faults)),
        Operation::Run(Command::Rollback, manner(rng, has_faults)),
    ]
}

/// Another program writes one of our paths again and again, and each version is displaced.
fn repeated_edits(rng: &mut Rng, has_faults: bool) -> Vec<Operation> {
    let edit = pick(
        rng,
        &[
            (Place::Bin("bridge"), Content::Plugin),
            (Place::Conf(OURS), Content::Flannel),
            (Place::Conf("05-old.conf"), Content::Network("bridge")),
        ],
    );
    let mut operations = Vec::new();
    for _ in 0..3 {
        let manner = if has_faults && rng.bool() {
            fault(rng)
        } else {
            Manner::Once
        };
        operations.push(Operation::Write(edit.0, edit.1));
        operations.push(Operation::Run(Command::Install(Vec::new()), manner));
    }
    operations
}

/// Two runs that each name little, so that the second meets what the first has set.
fn settings_episode(rng: &mut Rng, has_faults: bool) -> Vec<Operation> {
    let (first, second) = match rng.usize(0..7) {
        0 | 1 => (settings_file(rng), settings_file(rng)),
        2 => (settings_file(rng), Flag::EmptyFile(SETTINGS)),
        3 => (
            Flag::Skip("tap"),
            pick(rng, &[Flag::Clear("skip"), Flag::Skip("vlan")]),
        ),
        4 => (Flag::KeepConfig("20-*"), variable(rng)),
        5 => (variable(rng), Flag::WholeTruth),
        _ => (settings_file(rng), Flag::SecondMirror),
    };
    // The mirror lacks the default release, which a node with nothing installed would ask for.
    let version = Flag::Version(pick(rng, &[OLD, NEW]));
    let mut operations = vec![
        Operation::Run(Command::Install(vec![version, first]), Manner::Once),
        Operation::Run(Command::Install(vec![second]), manner(rng, has_faults)),
    ];
    if rng.bool() {
        operations.push(Operation::Run(Command::Rollback, Manner::Once));
    }
    operations
}

fn settings_file(rng: &mut Rng) -> Flag {
    let keys: &[&[(&str, &str)]] = &[
        &[],
        &[("skip", "tap")],
        &[("skip", "tap,vlan"), ("keep-config", "05-*")],
        &[("remove", "vlan"), ("exclusive", "true")],
        &[("if-missing", "bridge"), ("keep-config", "07-*,20-*")],
    ];
    let name = if one_in(rng, 6) {
        "other.toml"
    } else {
        SETTINGS
    };
    match rng.usize(0..8) {
        0 => Flag::EmptyFile(name),
        1..3 => Flag::Source(pick(rng, &["v5.0.0", "v6.0.0"])),
        _ => Flag::File(name, pick(rng, keys)),
    }
}

fn variable(rng: &mut Rng) -> Flag {
    pick(
        rng,
        &[
            Flag::Variable("skip", "vlan"),
            Flag::Variable("remove", "tap"),
            Flag::Variable("keep-config", "05-*"),
            Flag::Variable("keep-config", "07-*,20-*"),
        ],
    )
}

/// A further network comes, perhaps over another program's file, and meets a later run.
fn network_episode(rng: &mut Rng) -> Vec<Operation> {
    let install = |flags: &[Flag]| Operation::Run(Command::Install(flags.to_vec()), Manner::Once);
    let theirs = pick(
        rng,
        &[
            Content::Network("bridge"),
            Content::Flannel,
            Content::Namesake,
        ],
    );
    let mut operations = Vec::new();
    if rng.bool() {
        operations.push(Operation::Write(Place::Conf(FURTHER), theirs));
    }

    if rng.bool() {
        operations.push(install(&[Flag::NetworkTemplate(FURTHER)]));
        if rng.bool() {
            operations.push(install(&[Flag::Conflist("1.0.0", &["bridge", "portmap"])]));
        }
        operations.extend([Operation::FlanneldStarts, install(&[])]);
        return operations;
    }

    operations.push(install(&[Flag::Network(FURTHER, "bridge")]));
    let has_pod = one_in(rng, 3);
    if has_pod {
        operations.push(Operation::PodStarts(Joins::Config(FURTHER), trace(rng)));
    }
    let next = match rng.usize(0..4) {
        0 => Command::Install(vec![pick(rng, &[Flag::Clear("network"), Flag::WholeTruth])]),
        1 => Command::Install(vec![Flag::NetworkWithMovedLeases(FURTHER)]),
        _ => command(rng),
    };
    operations.push(Operation::Run(next, Manner::AfterDryRun));
    if has_pod {
        operations.push(Operation::Drain);
    }
    operations
}

fn pod_act(rng: &mut Rng) -> Operation {
    match rng.usize(0..8) {
        0 => Operation::Drain,
        1 | 2 => Operation::PodStarts(Joins::Config(pick(rng, CONFIGS)), trace(rng)),
        _ => Operation::PodStarts(Joins::LiveConfig, trace(rng)),
    }
}

fn trace(rng: &mut Rng) -> Trace {
    pick(rng, &[Trace::Lease, Trace::CachedResult, Trace::Both])
}

fn command(rng: &mut Rng) -> Command {
    match rng.usize(0..12) {
        0 => Command::Install(Vec::new()),
        1..6 => Command::Install(flags(rng, false)),
        6..9 => Command::Rollback,
        9 | 10 => Command::Uninstall {
            restore: false,
            force: one_in(rng, 5),
        },
        _ => Command::Uninstall {
            restore: true,
            force: one_in(rng, 5),
        },
    }
}

fn manner(rng: &mut Rng, has_faults: bool) -> Manner {
    match rng.usize(if has_faults { 0..11 } else { 0..6 }) {
        0 | 1 => Manner::Once,
        2 | 3 => Manner::AfterDryRun,
        4 | 5 => Manner::Twice,
        _ => fault(rng),
    }
}

fn fault(rng: &mut Rng) -> Manner {
    match rng.usize(0..5) {
        0..3 => Manner::KilledAt(pick(rng, CHECKPOINTS)),
        3 => Manner::FailingAt(pick(rng, CHECKPOINTS)),
        _ => Manner::StuckAt(pick(rng, &["rename#2", "rename#3", "renames-synced#1"])),
    }
}

fn flags(rng: &mut Rng, is_first: bool) -> Vec<Flag> {
    let mut flags = Vec::new();
    if is_first || !one_in(rng, 4) {
        flags.push(Flag::Version(pick(rng, &[OLD, NEW])));
    }

    // Each flag comes with the odds against it.
    let lists = [
        "network",
        "plugin",
        "var",
        "skip",
        "if-missing",
        "remove",
        "keep-config",
    ];
    let mut choices = vec![
        (5, Flag::Clear(pick(rng, &lists))),
        (8, Flag::WholeTruth),
        (8, Flag::SecondMirror),
        (8, variable(rng)),
        (
            12,
            Flag::Only(pick(
                rng,
                &[
                    "bridge,host-local,loopback,portmap,flannel",
                    "loopback,portmap",
                ],
            )),
        ),
        (10, Flag::Skip(pick(rng, PLUGINS))),
        (6, Flag::IfMissing(pick(rng, &["bridge", "portmap", "*"]))),
        (
            5,
            Flag::Remove(pick(rng, &["extra", "vlan,tap", "extra,tap,v*", "portmap"])),
        ),
        (4, Flag::Prune),
        (8, Flag::Plugin(pick(rng, &["bridge", "tap", "extra"]))),
        (20, Flag::Force),
        (3, settings_file(rng)),
        (4, further_network(rng)),
        (10, Flag::Network("20-mine.conflist", "bridge")),
    ];
    if one_in(rng, 6) {
        flags.push(Flag::NoConflist);
    } else {
        let conflists = [
            Flag::Conflist("1.0.0", &["bridge"]),
            Flag::Conflist("1.0.0", &["bridge", "portmap"]),
            Flag::Conflist("0.3.1", &["flannel", "portmap"]),
            Flag::MovedLeases,
            Flag::Template(pick(rng, &[Some(1400), Some(1450), None, None])),
            if flags.contains(&Flag::Version(NEW)) {
                Flag::Conflist("1.1.0", &["bridge", "tap"])
            } else {
                Flag::Conflist("1.0.0", &["bridge", "vlan"])
            },
        ];
        choices.extend([
            (2, pick(rng, &conflists)),
            (6, Flag::Name(pick(rng, &[OURS, OTHER_NAME]))),
            (6, Flag::Mode(pick(rng, &[0o600, 0o644]))),
            (6, Flag::Exclusive),
            (10, Flag::KeepConfig(pick(rng, &["05-*", "20-*"]))),
            (12, Flag::ConflistAfter),
        ]);
    }
    for (odds, flag) in choices {
        if one_in(rng, odds) {
            flags.push(flag);
        }
    }
    flags
}

fn further_network(rng: &mut Rng) -> Flag {
    match rng.usize(0..7) {
        0..3 => Flag::Network(FURTHER, "bridge"),
        3 => Flag::Network(FURTHER, "extra"),
        4 => Flag::NetworkWithMovedLeases(FURTHER),
        _ => Flag::NetworkTemplate(FURTHER),
    }
}

fn place(rng: &mut Rng) -> Place {
    if rng.bool() {
        Place::Bin(pick(rng, PLUGINS))
    } else {
        Place::Conf(pick(rng, CONFIGS))
    }
}

fn foreign_write(rng: &mut Rng) -> Operation {
    use Content::*;
    let place = place(rng);
    let content = match place {
        Place::Bin(_) => pick(
            rng,
            &[
                Plugin,
                Plugin,
                Plugin,
                OutdatedPlugin,
                ReleasedPlugin,
                Garbage,
            ],
        ),
        Place::Conf(_) => pick(
            rng,
            &[
                Network("bridge"),
                Network("bridge"),
                Network("vlan"),
                Flannel,
                Namesake,
                Garbage,
            ],
        ),
    };
    if one_in(rng, 7) {
        Operation::Symlink(place, content)
    } else {
        Operation::Write(place, content)
    }
}

fn foreign_act(rng: &mut Rng) -> Operation {
    match rng.usize(0..14) {
        0..6 => foreign_write(rng),
        6 | 7 => Operation::Delete(place(rng)),
        8 => Operation::Chmod(place(rng), pick(rng, &[0o644, 0o666, 0o700])),
        9 | 10 => Operation::MeshJoins,
        11 | 12 => Operation::FlanneldStarts,
        _ => Operation::FlanneldStops,
    }
}

fn state_file(rng: &mut Rng) -> StateFile {
    use StateFile::*;
    let index = rng.usize(0..100);
    pick(
        rng,
        &[
            Record,
            Ledger,
            Ledger,
            Intent,
            Chained,
            Contests,
            Stored(index),
            Original(index),
            Original(index),
        ],
    )
}

/// Too few operations to start a contest, whose pauses are long.
fn watch(rng: &mut Rng) -> Operation {
    let mut operations = Vec::new();
    for _ in 0..rng.usize(1..5) {
        operations.push(if one_in(rng, 4) {
            Operation::Run(command(rng), Manner::Once)
        } else {
            foreign_act(rng)
        });
    }
    Operation::Watch(
        vec![
            Flag::Version(pick(rng, &[OLD, NEW])),
            Flag::Conflist("1.0.0", &["bridge"]),
        ],
        operations,
    )
}
