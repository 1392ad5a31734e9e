//! Tests of changes after which a pod still gets an address but loses something else, such as its
//! default route. They use real plugins.

use serde_json::{Value, json};

use crate::support::live::*;
use crate::support::*;

const DRY_RUN: &str = "--dry-run";
const NO_ROUTE: &str = "new pods lose their IPv4 default route";

fn stock() -> String {
    net(&[flannel(json!({}))])
}

fn without_default_route() -> String {
    net(&[flannel(json!({"isDefaultGateway": false}))])
}

fn jumbo() -> String {
    net(&[flannel(json!({"mtu": 9000}))])
}

fn on_ranges(subnets: &[&str]) -> String {
    net(&[bridge(json!({"ipam": host_local(subnets)}))])
}

fn running(config: &str) -> Live {
    let live = Live::with_few_plugins();
    is_harmless(live.install(config, ""));
    live
}

#[track_caller]
fn is_harmless(ran: Ran) {
    let ran = ran.ok();
    assert_eq!(ran.each("warnings", "message"), [""; 0]);
    assert_eq!(ran.json["trial"], "passed");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn each_loss_is_refused_and_named() {
    let live = running(&stock());
    let before = live.node.files();
    let no_gateway = flannel(json!({"isGateway": false, "isDefaultGateway": false}));
    let tuned = |mtu: u32| net(&[flannel(json!({"mtu": 1400})), tuning(json!({"mtu": mtu}))]);
    for (config, loss) in [
        (
            jumbo(),
            "an MTU of 9000, and flanneld's path between nodes carries only 1450",
        ),
        (without_default_route(), NO_ROUTE),
        (net(&[no_gateway]), "lose their IPv4 gateway"),
        (net(&[flannel(json!({})), json!({"type": "sbr"})]), NO_ROUTE),
        (tuned(9000), "an MTU of 9000"),
        (tuned(1450), "lose IPv4 packets of their full MTU"),
        (on_ranges(&["fd77::/64"]), "lose their IPv4 address"),
        (
            on_ranges(&["192.0.0.0/16"]),
            "192.0.0.0/16 collides with 192.0.2.0/24 on up0",
        ),
    ] {
        let ran = live.install(&config, "").fails("regression");
        let message = ran.json["error"]["message"].as_str().unwrap();
        assert!(message.contains(loss), "{config}: {message}");
        ran.says("nothing was changed; correct /input/net.conflist; if it is meant, turn refuse-regressions off for this change, or pass --force");
    }
    assert_eq!(live.node.files(), before);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn harmless_changes_draw_no_word() {
    let live = running(&stock());
    let halves = json!({"ipam": {"routes": [{"dst": "0.0.0.0/1"}, {"dst": "128.0.0.0/1"}]}});
    let ptp = with(
        flannel(json!({"type": "ptp"})),
        json!({"ipam": {"routes": [{"dst": "0.0.0.0/0"}]}}),
    );
    for chain in [
        vec![
            flannel(json!({"mtu": 1300, "hairpinMode": false})),
            portmap(json!({})),
        ],
        // `isDefaultGateway` implies it.
        vec![flannel(json!({"isGateway": false}))],
        vec![with(flannel(json!({"isDefaultGateway": false})), halves)],
        vec![flannel(json!({"mtu": 9000})), tuning(json!({"mtu": 1450}))],
        vec![ptp],
    ] {
        is_harmless(live.install(&net(&chain), DRY_RUN));
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn it_is_refused_by_default_and_each_way_out_works() {
    let live = running(&stock());
    let bad = without_default_route();
    live.install(&bad, "--dry-run --refuse-regressions=false")
        .warns("regression")
        .says(NO_ROUTE);
    live.install(&bad, DRY_RUN).fails("regression");
    live.install(&bad, "--keep-last-good")
        .warns("kept-last-good")
        .says(NO_ROUTE)
        .changed(false);
    assert_eq!(read(live.node.conf(OURS)), stock());

    live.install(&bad, "--force").warns("forced").says(NO_ROUTE);
    assert_eq!(read(live.node.conf(OURS)), bad);
    // What is lost already does not stop the next change.
    let next = net(&[flannel(json!({"isDefaultGateway": false, "mtu": 1400}))]);
    is_harmless(live.install(&next, ""));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_first_install_and_the_way_back_are_never_refused() {
    let live = Live::with_few_plugins();
    live.install(&jumbo(), "").warns("regression").says("9000");
    let less_so = net(&[flannel(json!({"mtu": 8000}))]);
    is_harmless(live.install(&less_so, DRY_RUN));

    is_harmless(live.install(&stock(), ""));
    live.install(&less_so, DRY_RUN).fails("regression");
    live.install(&jumbo(), DRY_RUN).warns("regression");
    live.run("rollback").changed(true);
    assert_eq!(read(live.node.conf(OURS)), jumbo());
}

#[test]
#[ignore = "needs root and .ci/install"]
fn anothers_config_is_defended_only_once_it_has_pods() {
    let live = Live::with_few_plugins();
    put(
        live.node.conf("11-sample.conflist"),
        on_ranges(&["10.77.0.0/24", "fd77::/64"]),
    );
    let ours = on_ranges(&["10.77.0.0/24"]);
    live.install(&ours, DRY_RUN)
        .warns("regression")
        .says("lose their IPv6 address");
    live.sh("pod add first");
    live.install(&ours, "")
        .fails("regression")
        .says("lose their IPv6 address");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_further_network_is_compared_with_its_own_live_config() {
    let live = running(&stock());
    let install = |fields: Value| {
        let entry = bridge(with(json!({"bridge": "side0"}), fields));
        let side = json!({"name": "side", "cniVersion": "1.0.0", "plugins": [entry]});
        live.put("input/50-side.conflist", side.to_string());
        live.install(&stock(), "--network /input/50-side.conflist")
    };
    is_harmless(install(json!({})));
    install(json!({"isGateway": false}))
        .fails("regression")
        .says("with the new 50-side.conflist, new pods lose their IPv4 gateway");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn with_the_trial_off_only_the_analysis_objects() {
    let live = running(&stock());
    let args = format!("{DRY_RUN} --trial off");
    live.install(&jumbo(), &args).fails("regression");
    let unseen = live.install(&without_default_route(), &args).ok();
    assert_eq!(unseen.each("warnings", "kind"), [""; 0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn losses_are_found_before_flanneld_has_written_its_file() {
    let live = running(&stock());
    live.sh("rm /run/flannel/subnet.env");
    let args = format!("{DRY_RUN} --conflist-after /run/flannel/subnet.env");
    live.install(&jumbo(), &args)
        .fails("regression")
        .says("carries only 1500");
    live.install(&without_default_route(), &args)
        .fails("regression");
    is_harmless(live.install(&net(&[flannel(json!({"mtu": 1450}))]), &args));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_sidecar_honours_a_kept_regression_whatever_the_links_are_by_then() {
    let live = running(&stock());
    live.put("opt/cni/bin/mine", plugin("mine", NEW));
    let untriable = net(&[flannel(json!({"mtu": 9000})), json!({"type": "mine"})]);
    let refused = [without_default_route(), untriable, jumbo()];
    for config in &refused {
        live.install(config, "--keep-last-good")
            .warns("kept-last-good");
    }

    live.sh("ip link set up0 mtu 9050");
    live.put(
        "run/flannel/subnet.env",
        SUBNET_FILE.replace("1450", "9000"),
    );
    for config in &refused {
        let install = format!("install {}", live.with_config(config));
        live.run_as(WITHOUT_PRIVILEGE, &install).fails("regression");
    }
    let args = format!("{} --keep-last-good", live.with_config(&jumbo()));
    let watcher = live.watch(WITHOUT_PRIVILEGE, &args);
    watcher.reaches("settings_rejected", 1);
    let (status, reason) = watcher.get("/readyz");
    assert!(
        status == 503 && reason.contains("an MTU of 9000"),
        "{reason}"
    );
    watcher.stop();

    // A process that can try goes by the node as it is now.
    is_harmless(live.install(&jumbo(), ""));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_says_why_in_readyz_and_the_nodes_condition() {
    let (live, ca) = (running(&stock()), Authority::new());
    live.put("run/secrets/kubernetes.io/serviceaccount/ca.crt", &ca.pem);
    live.put("run/secrets/kubernetes.io/serviceaccount/token", "token");
    let api = Server::on("127.0.0.1", Some(&ca), |_, out| reply(out, 200, "", b"{}"));
    let watcher = live.watch(
        &format!(
            "env KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT={}",
            api.port
        ),
        &format!(
            "{} --keep-last-good --annotate-node node-1 --node-condition --resync 200ms",
            live.with_config(&without_default_route())
        ),
    );
    eventually("the condition says why", || {
        let says_why = |request: &Request| {
            request.body.contains("ChangeRefused") && request.body.contains(NO_ROUTE)
        };
        api.requests().iter().any(says_why)
    });
    let (status, reason) = watcher.get("/readyz");
    assert!(status == 503 && reason.contains(NO_ROUTE), "{reason}");
    let log = watcher.process.log();
    assert!(
        log.matches("turn refuse-regressions off").count() == 1 && !log.contains("--force"),
        "{log}"
    );
    assert_eq!(read(live.node.conf(OURS)), stock());

    live.with_config(&stock());
    watcher.ready().reaches("settings_rejected", 0);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn stock_dual_stack_flannel_has_no_flaw_and_doctor_finds_those_of_others() {
    let live = Live::with_few_plugins();
    let ipv6 = "FLANNEL_IPV6_NETWORK=fd44::/56\nFLANNEL_IPV6_SUBNET=fd44:0:0:1::1/64\n";
    live.put("run/flannel/subnet.env", format!("{SUBNET_FILE}{ipv6}"));
    live.sh(
        "ip link add flannel.1 up type vxlan id 1 dev up0 dstport 8472
         ip link add flannel-v6.1 up type vxlan id 1 dev up0 local 2001:db8::2 dstport 8472
         ip address add 10.244.1.0/32 dev flannel.1; ip address add fd44:0:0:1::/128 dev flannel-v6.1",
    );
    let finds = |code: &str| live.run("doctor").each("findings", "code").contains(&code);
    is_harmless(live.install(&stock(), ""));
    assert!(!finds("mtu-too-large") && !finds("range-overlap"));

    let tuned = net(&[flannel(json!({})), tuning(json!({"mtu": 1500}))]);
    live.install(&tuned, "--refuse-regressions=false")
        .warns("regression")
        .says("carries only 1450");
    live.sh("ip address add 10.244.200.2/24 dev up0");
    assert!(finds("mtu-too-large") && finds("range-overlap"));
}
