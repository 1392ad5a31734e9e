//! Plans for other programs' configs. Each is retired, or left to shadow ours.

use expect_test::expect;

use super::{check, node_with, usual};
use crate::install::plan::goal::Goal;
use crate::node::RuntimeKind;
use crate::tests::Memory;
use crate::tests::samples::{OURS, conf, conflist, path_of};

/// Our files, and a conflist that sorts ahead of ours.
fn node_with_rival(runtime: RuntimeKind, text: &str) -> Memory {
    let mut node = node_with(usual("new"));
    node.use_runtime(runtime);
    node.write("05-rival.conflist", text);
    node
}

#[test]
fn a_stale_config_from_before_our_time_is_owed_back() {
    let mut node = Memory::new();
    node.write("05-old.conf", &conf("old", "bridge"));
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        create   loopback           saved=first    then=guarded
        create   10-ours.conflist   saved=first    then=guarded
        retire   05-old.conf        saved=first    then=vacated
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn a_stale_config_that_comes_later_is_not_owed_back() {
    let mut node = node_with(usual("new"));
    node.write("05-old.conf", &conf("old", "bridge"));
    let plan = expect![[r#"
        repair
        retire   05-old.conf        saved=later    then=foreign
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn a_stale_config_that_came_while_we_were_uninstalled_is_kept_as_retaken() {
    let mut node = node_with(usual("new"));
    node.run(Goal::Uninstall).unwrap();
    node.write("05-old.conf", &conf("old", "bridge"));
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        create   loopback           saved=first    then=guarded
        create   10-ours.conflist   saved=first    then=guarded
        retire   05-old.conf        saved=first    then=vacated
    "#]];
    check(&mut node, usual("new"), &plan);
}

/// Both paths meet their rows, and the repair drops both steps.
#[test]
fn a_stale_config_stays_while_ours_is_held_away() {
    let mut node = node_with(usual("new"));
    node.delete(OURS);
    node.held.insert(path_of(OURS));
    node.write("05-old.conf", &conf("old", "bridge"));
    let plan = expect![[r#"
        repair
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn a_config_behind_ours_stays_unless_we_are_exclusive() {
    let mut node = node_with(usual("new"));
    node.write("90-theirs.conf", &conf("theirs", "bridge"));
    let plan = expect![[r#"
        repair
        warning (configs-behind): waiting behind 10-ours.conflist, to take over if it is
            ever missing: 90-theirs.conf
    "#]];
    check(&mut node, usual("new"), &plan);

    let plan = expect![[r#"
        change
        retire   90-theirs.conf     saved=later    then=foreign
    "#]];
    check(&mut node, usual("new").exclusive(), &plan);
}

#[test]
fn a_working_conflist_ahead_shadows_ours_under_either_runtime() {
    let rival = conflist("rival", "1.0.0", &["bridge"]);
    let mut node = node_with_rival(RuntimeKind::Containerd, &rival);
    let plan = expect![[r#"
        repair
        warning (shadowed): 05-rival.conflist sorts ahead of 10-ours.conflist, and shadows
            it; remove it, or pass --exclusive
    "#]];
    check(&mut node, Goal::Repair, &plan);

    node.use_runtime(RuntimeKind::CriO);
    let plan = expect![[r#"
        repair
        warning (shadowed): 05-rival.conflist sorts ahead of 10-ours.conflist, and shadows
            it; remove it, or pass --exclusive
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn under_containerd_a_conflist_shadows_ours_even_without_its_plugin() {
    let rival = conflist("rival", "1.0.0", &["calico"]);
    let mut node = node_with_rival(RuntimeKind::Containerd, &rival);
    let plan = expect![[r#"
        repair
        warning (shadowed): 05-rival.conflist sorts ahead of 10-ours.conflist, and shadows
            it; remove it, or pass --exclusive
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn under_containerd_a_broken_conflist_shadows_ours() {
    let mut node = node_with_rival(RuntimeKind::Containerd, "{");
    let plan = expect![[r#"
        repair
        warning (shadowed): 05-rival.conflist sorts ahead of 10-ours.conflist, and shadows
            it; it is invalid, so pods get no network at all; remove it, or pass --exclusive
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn crio_passes_over_a_conflist_that_is_broken_or_lacks_its_plugin() {
    let mut node = node_with_rival(RuntimeKind::CriO, "{");
    node.write(
        "07-calico.conflist",
        &conflist("calico", "1.0.0", &["calico"]),
    );
    let plan = expect![[r#"
        repair
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn nothing_shadows_the_default_network_of_crio() {
    let mut node = node_with(usual("new"));
    node.use_runtime(RuntimeKind::CriO).default_network = Some("net".into());
    node.write(
        "05-rival.conflist",
        &conflist("rival", "1.0.0", &["bridge"]),
    );
    let plan = expect![[r#"
        repair
    "#]];
    check(&mut node, Goal::Repair, &plan);
}
