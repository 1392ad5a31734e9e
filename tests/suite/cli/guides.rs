//! Runs the `console` blocks of the README and the guides on a node with real plugins, so that the
//! output which they show stays true. In a block, `…` stands for any text. It also checks the
//! manual's links.
//!
//! Stand-ins: `sudo` runs its command, and a mirror on the node takes the place of GitHub. That has
//! real plugins under the names of the releases that the pages show, so their digests are not the
//! built-in ones. A wrapper gives both, and the lines that show them are left out.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::cluster::{Cluster, IPV4, VXLAN};
use crate::support::live::Live;
use crate::support::services::*;
use crate::support::*;

const RELEASES: [&str; 2] = ["v1.9.0", "v1.9.1"];
const FLANNEL_RELEASE: &str = "v1.9.1-flannel3";
const REAL_PLUGINS: [&str; 5] = ["bridge", "firewall", "host-local", "loopback", "portmap"];
const WRAPPER: &str = r#"#!/bin/sh
case $1 in install | fetch | watch)
  export CNI_INSTALLER_MIRROR=/srv/mirror CNI_INSTALLER_PLUGINS_SHA256="$(cat /srv/digests)"
esac
exec /tools/cni-installer "$@"
"#;

fn page(name: &str) -> String {
    read(Path::new(env!("CARGO_MANIFEST_DIR")).join(name))
}

/// Returns the contents of each code block of this language.
fn blocks<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

/// Gives a node the stand-ins, and the config of "Your own network" in root's home.
fn prepare(node: &Live) {
    let mut digests = Vec::new();
    for release in RELEASES {
        let mut builder = tar::Builder::new(Vec::new());
        for name in names(lab("conda/lib/cni")) {
            let content = match REAL_PLUGINS.contains(&&*name) {
                true => [
                    fs::read(lab(&format!("conda/lib/cni/{name}"))).unwrap(),
                    release.into(),
                ]
                .concat(),
                false => plugin(&name, release).into(),
            };
            add_file(&mut builder, &name, content);
        }
        let archive = builder.into_inner().unwrap();
        digests.push(sha256(&archive));
        node.put(
            &format!("srv/mirror/{}", plugins_path(release, ARCH)),
            archive,
        );
    }
    node.put("srv/digests", digests.join(","));

    let mut builder = tar::Builder::new(Vec::new());
    add_file(
        &mut builder,
        &format!("flannel-{ARCH}"),
        fs::read(lab("flannel")).unwrap(),
    );
    let (path, archive) = (
        flannel_path(FLANNEL_RELEASE, ARCH),
        builder.into_inner().unwrap(),
    );
    node.put(&format!("srv/mirror/{path}.sha256"), sha256(&archive));
    node.put(&format!("srv/mirror/{path}"), archive);

    node.put("stand-ins/cni-installer", WRAPPER);
    node.put("stand-ins/sudo", "#!/bin/sh\nexec \"$@\"\n");
    node.put(
        "root/10-mynet.conflist",
        blocks(&page("docs/own-network.md"), "json")[0],
    );
}

/// Runs a command as a reader would, and returns all that it prints about more than the stand-ins.
fn run(node: &Live, command: &str) -> String {
    let output = node.sh(&format!(
        "cd /root; PATH=/stand-ins:$PATH; ({command}) 2>&1 || true"
    ));
    let is_of_stand_in = |line: &str| line.contains("CNI_INSTALLER_");
    let lines = output.lines().filter(|line| !is_of_stand_in(line));
    lines.map(|line| format!("{line}\n")).collect()
}

/// Returns true if `text` is `shown`, apart from the width of its gaps and the parts left out.
fn matches(shown: &str, text: &str) -> bool {
    let squeeze = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let text = format!("<{}>", squeeze(text));
    let mut rest = text.as_str();
    format!("<{}>", squeeze(shown)).split('…').all(|part| {
        let found = rest.split_once(part.trim());
        found.inspect(|(_, after)| rest = after).is_some()
    })
}

/// Runs each command of a block, and compares its output with what the block shows.
fn follow(node: &Live, block: &str) {
    for step in format!("\n{block}").split("\n$ ").skip(1) {
        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
        // The history may be read before the watcher has written to it.
        if command.contains("history") && shown.contains("by watch") {
            eventually("the watcher has repaired", || {
                run(node, command).contains("repair")
            });
        }
        let output = run(node, command);
        assert!(
            matches(shown, &output),
            "$ {command}\nshown:\n{shown}\nprinted:\n{output}"
        );
    }
}

/// Runs `start` on a new node, and then all the blocks of a page.
fn follow_page(name: &str, start: &str) -> Live {
    let node = Live::new();
    prepare(&node);
    run(&node, start);
    let text = page(name);
    assert!(!blocks(&text, "console").is_empty(), "{name}");
    for block in blocks(&text, "console") {
        follow(&node, block);
    }
    node
}

const OWN_NETWORK: &str =
    "cni-installer install --conflist 10-mynet.conflist --conflist-name 10-mynet.conflist";

#[test]
#[ignore = "needs root and .ci/install"]
fn the_readme_and_the_mirror_guide_give_pods_a_network() {
    for name in ["README.md", "docs/mirrors.md"] {
        follow_page(name, "true").sh("works pod");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_plugins_only_guide_writes_no_config() {
    assert!(
        !follow_page("docs/plugins-only.md", "true")
            .node
            .conf("")
            .exists()
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn each_way_to_install_ones_own_network_gives_pods_one() {
    let text = page("docs/own-network.md");
    for (block, dir) in blocks(&text, "console")
        .into_iter()
        .zip(["/opt/cni/config", "/etc/cni/net.d"])
    {
        let node = Live::new();
        prepare(&node);
        follow(&node, block);
        node.sh(&format!("NETCONFPATH={dir} works pod"));
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_guide_to_changes_ends_with_the_new_plugins_and_the_old_mtu() {
    let node = follow_page(
        "docs/changes.md",
        &format!("{OWN_NETWORK} --plugins-version v1.9.0"),
    );
    assert!(read(node.node.conf("10-mynet.conflist")).contains("1500"));
    assert!(
        fs::read(node.node.bin("bridge"))
            .unwrap()
            .ends_with(b"v1.9.1")
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_removal_guide_leaves_both_directories_empty() {
    let node = follow_page("docs/removal.md", OWN_NETWORK);
    assert_eq!(node.node.listing(), Listing::new());
}

/// `tests/system/systemd` runs the watcher as a real service.
#[test]
#[ignore = "needs root and .ci/install"]
fn the_systemd_guide_shows_a_repair() {
    let node = Live::new();
    prepare(&node);
    run(&node, OWN_NETWORK);
    let _watcher = node.watch("", "").ready();
    follow(&node, blocks(&page("docs/systemd.md"), "console")[0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn troubleshooting_shows_a_healthy_node_and_then_a_broken_one() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    node.put("stand-ins/sudo", "#!/bin/sh\nexec \"$@\"\n");
    node.put("root/.profile", "");
    node.node.use_containerd("2.1.0", "");
    node.add_pod("web");
    cluster[1].add_pod("coredns");
    let _servers = [
        serve_http(&node.network_path(), 6443),
        serve_dns(&pod(&cluster[1], "coredns"), Some(API)),
    ];
    run_kube_proxy(
        node,
        Mode::Iptables,
        &[api(&["192.0.2.10:6443"]), dns(&["10.244.2.2:53"])],
    );
    eventually("DNS answers", || answers(&pod(node, "web"), DNS));
    for block in blocks(&page("docs/troubleshooting.md"), "console") {
        follow(node, block);
    }
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let top = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    let pages = [top.clone(), top.join("docs")]
        .map(|dir| Vec::from_iter(names(&dir).into_iter().map(|name| dir.join(name))));
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-");
        words.replace(
            |letter: char| !letter.is_alphanumeric() && !"-_".contains(letter),
            "",
        )
    };
    let mut broken = Vec::new();
    for path in pages
        .concat()
        .iter()
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
    {
        for link in read(path)
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
        {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let has_heading = || {
                read(&target)
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            if !target.exists() || !(wanted.is_empty() || has_heading()) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn each_of_our_errors_that_heads_a_section_of_troubleshooting_is_in_the_source() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = walk(&src).into_iter().map(|(path, _)| path);
    let source = String::from_iter(files.filter(|path| path.is_file()).map(read));
    let page = page("docs/troubleshooting.md");
    let (_, ours) = page.split_once("## cni-installer refuses").unwrap();
    let headings = ours.lines().filter(|line| line.starts_with("### "));
    let errors = Vec::from_iter(headings.flat_map(|line| line.split('`').skip(1).step_by(2)));
    assert!(!errors.is_empty());
    for error in errors {
        assert!(source.contains(error), "no message says: {error}");
    }
}
