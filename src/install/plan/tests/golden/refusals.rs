//! Plans that are refused, because they would harm pods or depend on a file that cannot be read.

use expect_test::expect;

use super::{check, node_with, usual, with_conflist};
use crate::install::plan::goal::Goal;
use crate::state::Verdict;
use crate::tests::Memory;
use crate::tests::samples::{OURS, conf, conflist, install};

#[test]
fn a_config_needs_its_plugins() {
    let mut node = Memory::new();
    let text = conflist("net", "1.0.0", &["bridge", "portmap"]);
    let plan = expect![[r#"
        refused (missing-plugin): the config needs plugins that are missing from
            /opt/cni/bin: portmap (named in the config)
          correct the config, or supply it with --plugin portmap=PATH
    "#]];
    check(
        &mut node,
        install("new", &["bridge", "loopback"]).conflist(OURS, &text),
        &plan,
    );
}

#[test]
fn a_config_needs_plugins_that_support_its_version() {
    let mut node = Memory::new();
    let plan = expect![[r#"
        refused (unsupported-cni-version): bridge does not support CNI 1.1.0, which the
            template asks for
          it supports 1.0.0
          set "cniVersion" to "1.0.0", or install a release that supports 1.1.0
    "#]];
    check(&mut node, with_conflist("old", OURS, "1.1.0"), &plan);
}

#[test]
fn new_plugins_must_run_the_config_that_stays_in_use() {
    let mut node = node_with(install("new", &["bridge", "loopback"]));
    node.write(
        "10-theirs.conflist",
        &conflist("theirs", "1.1.0", &["bridge"]),
    );
    let plan = expect![[r#"
        refused (unsupported-cni-version): bridge does not support CNI 1.1.0, which
            /etc/cni/net.d/10-theirs.conflist asks for
          it supports 1.0.0
          so every new pod on 10-theirs.conflist would fail
          set "cniVersion" to "1.0.0", or install a release that supports 1.1.0, or pass
            --force
    "#]];
    check(&mut node, install("old", &["bridge", "loopback"]), &plan);
}

#[test]
fn a_config_must_pass_its_trial() {
    let mut node = Memory::new();
    node.verdict = Some(Verdict::failed("ADD failed"));
    let plan = expect![[r#"
        refused (trial-failed): 10-ours.conflist gave a trial pod no network: ADD failed
          correct the template, or pass --force to install it all the same
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn a_network_with_pods_is_uninstalled_only_by_force() {
    let mut node = node_with(usual("new"));
    node.start_pod("net", "10.1.0.2");
    let plan = expect![[r#"
        refused (network-in-use): 1 pod(s) are attached to the network "net"
            (default/pod-0), and could not be torn down without that network's config
          see the runtime's cache, usually /var/lib/cni/results, and
            /var/lib/cni/networks/net
          drain the node first, or pass --force
    "#]];
    check(&mut node, Goal::Uninstall, &plan);

    node.force = true;
    let plan = expect![[r#"
        change
        remove   10-ours.conflist   saved=-        then=foreign
        remove   bridge             saved=-        then=foreign
        remove   loopback           saved=-        then=foreign
        warning (forced): going on because of --force: 1 pod(s) are attached to the network
            "net" (default/pod-0), and could not be torn down without that network's config
    "#]];
    check(&mut node, Goal::Uninstall, &plan);
}

#[test]
fn a_further_network_with_pods_is_not_dropped() {
    let further = conflist("store", "1.0.0", &["bridge"]);
    let mut node = node_with(usual("new").network("50-store.conflist", &further));
    node.start_pod("store", "10.2.0.2");
    let plan = expect![[r#"
        refused (network-in-use): 1 pod(s) are attached to the network "store"
            (default/pod-0), and could not be torn down without that network's config
          see the runtime's cache, usually /var/lib/cni/results, and
            /var/lib/cni/networks/store
          drain the node first, or pass --force
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn a_network_with_leases_keeps_its_name() {
    let mut node = node_with(usual("new"));
    node.start_pod("net", "10.1.0.2");
    let renamed = conflist("other", "1.0.0", &["bridge"]);
    let plan = expect![[r#"
        refused (network-in-use): renaming the network from "net" to "other" would hand out
            the addresses of running pods again
          /var/lib/cni/networks/net holds 1 lease(s)
          keep the name, or drain the node first, or pass --force
    "#]];
    check(
        &mut node,
        install("new", &["bridge", "loopback"]).conflist(OURS, &renamed),
        &plan,
    );
}

#[test]
fn a_restore_takes_no_plugin_from_a_config_that_has_pods() {
    let mut node = node_with(install("new", &["bridge"]));
    node.write(
        "10-theirs.conflist",
        &conflist("theirs", "1.0.0", &["bridge"]),
    );
    node.start_pod("theirs", "10.1.0.2");
    let plan = expect![[r#"
        change
        -        bridge             saved=-        then=unguarded
        warning (plugin-left): left in place, because the node's network needs them:
            bridge; to remove them too, add --force
    "#]];
    check(&mut node, Goal::Restore, &plan);
}

#[test]
fn a_plugin_that_cannot_be_read_stops_a_change_but_not_other_repairs() {
    let mut node = node_with(usual("new"));
    node.fail_to_read("bridge");
    node.delete("loopback");
    let plan = expect![[r#"
        refused (io): cannot read /opt/cni/bin/bridge: Too many open files (os error 24)
          raise this process's limit on open files (`ulimit -n`, LimitNOFILE)
    "#]];
    check(&mut node, usual("newer"), &plan);

    let plan = expect![[r#"
        repair
        create   loopback           saved=-        then=guarded
        cannot repair bridge: cannot read /opt/cni/bin/bridge: Too many open files (os
            error 24)
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

/// It may be Multus's, and name the other.
#[test]
fn nothing_is_retired_behind_a_config_that_cannot_be_read() {
    let mut node = node_with(usual("new"));
    node.write("00-multus.conf", "");
    node.fail_to_read("00-multus.conf");
    node.write("05-old.conf", &conf("old", "bridge"));
    let plan = expect![[r#"
        repair
        warning (shadowed): 00-multus.conf sorts ahead of 10-ours.conflist, and shadows it;
            it could not be read, so it is left alone
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn plugins_are_not_replaced_while_the_conf_dir_cannot_be_listed() {
    let mut node = node_with(install("new", &["bridge"]));
    node.fail_to_read("/etc/cni/net.d");
    let plan = expect![[r#"
        refused (io): cannot read /etc/cni/net.d: Too many open files (os error 24)
          so nobody knows whether this change would harm pods
          raise this process's limit on open files (`ulimit -n`, LimitNOFILE)
    "#]];
    check(&mut node, install("old", &["bridge"]), &plan);
}
