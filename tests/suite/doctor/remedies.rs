//! Tests that following `doctor`'s remedies does no harm and comes to an end.
//!
//! Some run on a scratch network with real plugins. The last checks that the shell never takes a
//! file's name for a command.

use std::fs;
use std::net::SocketAddrV6;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::process::Command;

use nix::net::if_::if_nametoindex;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn6, sendto, setsockopt,
    socket, sockopt,
};
use serde_json::json;

use crate::support::doctor::stock;
use crate::support::live::*;
use crate::support::*;

/// A stand-in for a router: one advertisement on this link of the test's own namespace.
fn advertise(link: &str, lifetime: u16) {
    let (family, flags) = (AddressFamily::Inet6, SockFlag::SOCK_CLOEXEC);
    let router = socket(family, SockType::Raw, flags, SockProtocol::IcmpV6).unwrap();
    setsockopt(&router, sockopt::Ipv6MulticastHops, &255).unwrap();

    let mut packet = [0; 16];
    packet[0] = 134;
    packet[6..8].copy_from_slice(&lifetime.to_be_bytes());
    let scope = if_nametoindex(link).unwrap();
    let all_nodes = SockaddrIn6::from(SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, scope));
    sendto(router.as_raw_fd(), &packet, &all_nodes, MsgFlags::empty()).unwrap();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn switching_ipv6_forwarding_on_keeps_each_advertised_default_route() {
    let live = Live::with_few_plugins();
    let entry = bridge(json!({"ipam": host_local(&["fd00:1::/64"])}));
    live.put("etc/cni/net.d/10-net.conflist", net(&[entry]));
    live.sh("rm -r /var/lib/cni-installer; cd /proc/sys/net/ipv6/conf; pod add first; echo 0 >all/forwarding
        ip link add up0.7 up type veth peer name wire7; ip link add up1 up type veth peer name wire1
        for wire in wire wire7 wire1; do
          echo 0 >$wire/accept_ra; ip link set $wire up; ip address add fe80::1/64 dev $wire nodad
        done
        echo 0 >up1/accept_ra; ip -6 route add default via fe80::1 dev up1 metric 2000");
    let advertised = |lifetime| {
        for wire in ["wire", "wire7", "wire1"] {
            advertise(wire, lifetime);
        }
        live.sh("ip -6 route show default proto ra").lines().count()
    };
    eventually("two links have a route", || advertised(1800) == 2);

    let ran = live.run("doctor").exits(3);
    assert_eq!(ran.each("findings", "code"), ["forwarding-off"]);
    live.sh(ran.each("findings", "remedy")[0]);
    let routes = live.sh("ip -6 route show default proto ra");
    assert_eq!(routes.lines().count(), 2, "{routes}");
    let switches = "cd /proc/sys/net/ipv6/conf; cat all/forwarding up1/accept_ra";
    assert_eq!(live.sh(switches), "1\n0\n");
    live.run("doctor").ok();
    eventually("the router is still heard", || advertised(0) == 0);
}

/// Runs the first remedy until there is none. Returns the codes that it met.
fn follow_advice(live: &Live) -> Vec<String> {
    let mut codes = Vec::new();
    loop {
        let ran = live.run("doctor");
        let Some(code) = ran
            .each("findings", "code")
            .first()
            .map(|code| code.to_string())
        else {
            return codes;
        };
        assert!(!codes.contains(&code), "after {codes:?}: {}", ran.stdout);
        // The stand-in for `kubectl -n NAMESPACE delete pod NAME` forgets the pod.
        live.sh(&format!(
            "kubectl() {{ grep -l \"$5\" /var/lib/cni/results/* | xargs rm; }}; {}",
            ran.each("findings", "remedy")[0]
        ));
        codes.push(code);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_advice_on_crios_sample_config_comes_to_an_end() {
    let entry = bridge(json!({"bridge": "cni0", "ipam": host_local(&["10.85.0.0/16"])}));
    let sample = json!({"cniVersion": "1.0.0", "name": "crio", "plugins": [entry]}).to_string();
    for name in ["10-crio-bridge.conflist", "100-crio-bridge.conflist"] {
        for waits in [false, true] {
            let live = Live::with_few_plugins();
            live.node.use_crio("");
            live.put("var/lib/kubelet/config.yaml", "");
            live.put(&format!("etc/cni/net.d/{name}"), &sample);
            let ours = chain_of("1.0.0", &[flannel(json!({"isDefaultGateway": true}))]);
            let after = if waits {
                "--conflist-after /run/go"
            } else {
                ""
            };
            live.install(&ours, &format!("{FEW_PLUGINS} {after}")).ok();

            // A pod that came early gives cni0 the sample's address.
            live.keep_namespace("run/netns/early");
            live.sh("pod add early crio; echo go >/run/go");
            let codes = follow_advice(&live);
            assert!(codes.contains(&"bridge-clash".into()), "{codes:?}");

            assert_eq!(live.run("status").ok().json["active_config"], OURS);
            live.sh("works late");
        }
    }
}

/// If a shell took one of these for code, it would leave a file in its working directory.
const ODD_NAMES: &[&str] = &[
    "05-a\n>escaped\n#.conflist",
    "05-a\r>escaped\r#.conflist",
    "05-a\\\n>escaped\n#.conflist",
    "05-a'\n>escaped\n'.conflist",
    "05-a;>escaped;#.conflist",
    "05-$(>escaped).conflist",
    "05-`>escaped`.conflist",
    "05-'>escaped'.conflist",
    "05-\">escaped\".conflist",
    "05-%s\\076escaped\n.conflist",
    "05-* ?.conflist",
    "05-\u{1b}[2J\u{2028}>escaped é.conflist",
];

#[test]
fn a_stale_config_with_an_odd_name_is_disabled_and_nothing_else_is_run() {
    in_parallel(ODD_NAMES, |name| {
        for content in [conflist("old", "0.3.1", &["gone"]), "{ not JSON }".into()] {
            check_remedies(name, &content);
        }
    });
}

fn check_remedies(name: &str, content: &str) {
    let node = stock();
    put(node.conf(name), content);
    let ran = node.run("doctor").exits(3);
    let remedies = ran.each("findings", "remedy");
    let text = Ran::of(&mut node.command("doctor")).stdout;
    assert!(!text.contains(['\r', '\u{1b}']), "{text:?}");

    let workdir = node.outside("workdir");
    fs::create_dir(&workdir).unwrap();
    for remedy in remedies {
        assert!(text.contains(remedy), "no {remedy:?} in {text}");
        run_on(&node, remedy, &workdir);
        assert_eq!(names(&workdir), [""; 0], "{remedy}");
    }

    let left = names(node.conf(""));
    assert_eq!(left.len(), 2, "{left:?}");
    assert!(
        left[0].starts_with(&format!("{name}.disabled.")),
        "{left:?}"
    );
    assert_eq!(read(node.conf(&left[0])), content);
    node.run("doctor").ok();
}

/// Runs a remedy on this node's conf dir, with only the programs that moving a file takes.
fn run_on(node: &Node, remedy: &str, workdir: &str) {
    let tools = tempfile::tempdir().unwrap();
    for tool in ["mv", "mktemp"] {
        let program = sh(&format!("command -v {tool}"));
        symlink(program.trim(), tools.path().join(tool)).unwrap();
    }
    let remedy = remedy.replace("/etc/cni", &format!("{}/etc/cni", node.root.display()));

    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-ec", &remedy])
        .env_clear()
        .env("PATH", tools.path());
    Ran::of(shell.current_dir(workdir)).ok();
}
