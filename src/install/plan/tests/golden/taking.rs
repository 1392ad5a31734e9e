//! Plans that put our files in place, and that repair them.

use expect_test::expect;

use super::{check, node_with, usual};
use crate::install::plan::goal::Goal;
use crate::tests::Memory;
use crate::tests::samples::{OURS, conflist, install, plugin};

#[test]
fn an_empty_node_gets_every_file_and_a_rerun_does_nothing() {
    let mut node = Memory::new();
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        create   loopback           saved=first    then=guarded
        create   10-ours.conflist   saved=first    then=guarded
    "#]];
    check(&mut node, usual("new"), &plan);

    let plan = expect![[r#"
        repair
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn a_file_that_was_there_first_is_saved_even_if_it_is_right() {
    let mut node = Memory::new();
    node.write("bridge", &plugin("bridge", "theirs"));
    node.write("tap", &plugin("tap", "new"));
    let plan = expect![[r#"
        change
        replace  bridge             saved=first    then=guarded
        -        tap                saved=first    then=guarded
    "#]];
    check(&mut node, install("new", &["bridge", "tap"]), &plan);
}

#[test]
fn an_upgrade_saves_nothing_of_our_own() {
    let mut node = node_with(install("old", &["bridge"]));
    let plan = expect![[r#"
        change
        replace  bridge             saved=-        then=guarded
    "#]];
    check(&mut node, install("new", &["bridge"]), &plan);
}

#[test]
fn drift_is_repaired_and_never_becomes_an_original() {
    let mut node = node_with(usual("new"));
    node.write("bridge", &plugin("bridge", "theirs"));
    node.delete(OURS);
    let plan = expect![[r#"
        repair
        replace  bridge             saved=later    then=guarded
        create   10-ours.conflist   saved=-        then=guarded
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn drift_that_equals_the_next_release_is_accepted() {
    let mut node = node_with(install("old", &["bridge"]));
    node.write("bridge", &plugin("bridge", "new"));
    let plan = expect![[r#"
        change
    "#]];
    check(&mut node, install("new", &["bridge"]), &plan);
}

#[test]
fn a_config_that_was_only_reformatted_is_no_drift() {
    let mut node = node_with(usual("new"));
    node.write(
        OURS,
        &conflist("net", "1.0.0", &["bridge"]).replace(',', ",\n"),
    );
    let plan = expect![[r#"
        repair
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn with_the_record_lost_our_own_files_do_not_become_originals() {
    let mut node = node_with(install("old", &["bridge", "tap"]));
    node.record = None;
    node.write("tap", &plugin("tap", "new"));
    let plan = expect![[r#"
        change
        replace  bridge             saved=later    then=guarded
    "#]];
    check(&mut node, install("new", &["bridge", "tap"]), &plan);
}

#[test]
fn if_missing_leaves_a_working_copy_to_its_installer() {
    let mut node = Memory::new();
    node.write("bridge", &plugin("bridge", "theirs"));
    node.write("tap", &plugin("tap", "new"));
    let goal = install("new", &["bridge", "portmap", "tap"]);
    let goal = goal
        .if_missing("bridge")
        .if_missing("portmap")
        .if_missing("tap");
    let plan = expect![[r#"
        change
        create   portmap            saved=first    then=unguarded
    "#]];
    check(&mut node, goal, &plan);
}

#[test]
fn a_shared_plugin_may_be_taken_over_but_not_broken() {
    let mut node = node_with(install("new", &["tap"]).if_missing("tap"));
    node.write("tap", &plugin("tap", "theirs"));
    let plan = expect![[r#"
        repair
    "#]];
    check(&mut node, Goal::Repair, &plan);

    node.write("tap", "");
    let plan = expect![[r#"
        repair
        replace  tap                saved=later    then=unguarded
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn what_was_written_while_we_did_not_guard_a_path_is_owed_back() {
    let mut node = node_with(install("old", &["bridge", "portmap", "tap"]));
    node.run(install("old", &["bridge"])).unwrap();
    node.write("portmap", &plugin("portmap", "new"));
    node.write("tap", &plugin("tap", "theirs"));
    let plan = expect![[r#"
        change
        replace  bridge             saved=-        then=guarded
        replace  tap                saved=later    then=guarded
        -        portmap            saved=later    then=guarded
    "#]];
    check(
        &mut node,
        install("new", &["bridge", "portmap", "tap"]),
        &plan,
    );

    let plan = expect![[r#"
        change
        restore  tap                saved=-        then=vacated
        remove   bridge             saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Uninstall, &plan);
}

#[test]
fn a_config_returns_to_the_path_that_we_left() {
    let mut node = node_with(usual("new"));
    node.run(Goal::Uninstall).unwrap();
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        create   loopback           saved=first    then=guarded
        create   10-ours.conflist   saved=first    then=guarded
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn a_needed_plugin_stays_guarded_when_the_source_lacks_it() {
    let mut node = node_with(usual("new"));
    node.delete("bridge");
    let goal = install("new", &["tap"]).conflist(OURS, &conflist("net", "1.0.0", &["bridge"]));
    let plan = expect![[r#"
        change
        create   bridge             saved=-        then=guarded
        create   tap                saved=first    then=guarded
    "#]];
    check(&mut node, goal, &plan);
}
