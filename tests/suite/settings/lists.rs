//! Commas in lists: those that separate, and those that belong to an item.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_value_keeps_its_commas_and_spaces_from_every_layer() {
    let node = Node::new();
    let template = r#"{"name": "n", "cniVersion": "1.0.0", "plugins": [{"type": "bridge", "x": ["${V}", "${W}"]}]}"#;
    let install = format!("install {} {}", release(OLD), node.with_config(template));
    for (given, values) in [
        ("V=a, b,,c,W=1", ["a, b,,c", "1"]),
        (",V=1, W=2,", ["1", "2"]),
        ("V=,a,b.c=d,,W={e,f=g}", [",a,b.c=d", "{e,f=g}"]),
    ] {
        let file = node.input("settings.toml", format!("var = '{given}'"));
        let mut commands = [(); 3].map(|()| node.command(&install));
        commands[0].args(["--var", given]);
        commands[1].env("CNI_INSTALLER_VAR", given);
        commands[2].args(["--config", &file]);
        for mut command in commands {
            Ran::of(command.args(["--output", "json"])).ok();
            let published: Value = serde_json::from_str(&read(node.conf(OURS))).unwrap();
            assert_eq!(published["plugins"][0]["x"], json!(values), "{given}");
            node.run("uninstall").ok();
        }
    }
    node.run(&format!("{install} --var V=1 --var W"))
        .fails("settings")
        .says("NAME=VALUE");
}

#[test]
fn a_mirror_url_keeps_its_commas_in_a_list_of_mirrors() {
    let node = Node::new();
    node.input(
        &format!("www/a,b/{}", plugins_path(OLD, ARCH)),
        archive(OLD),
    );
    node.input("b", "a file in the working directory, which is no mirror");
    let server = Server::files(node.outside("www").as_ref());
    let url = &server.url;
    let with_password = url.replace("://", "://me:one,s3cret@");
    for mirrors in [
        format!("{url}/a,b"),
        format!("/absent,{url}/absent,{url}/a,b,/absent,"),
        format!("{with_password}/a,b"),
        format!("{url}/absent,mirror"),
        "/absent,www/a,b".into(),
    ] {
        let ran = node.run(&pinned(&mirrors)).ok();
        assert!(node.has(OLD) && !ran.stderr.contains("s3cret"));
        assert!(!node.run("history").stdout.contains("s3cret"));
        fs::remove_dir_all(&node.root).unwrap();
        fs::create_dir(&node.root).unwrap();
    }
}

#[test]
fn paths_and_globs_keep_their_commas() {
    let node = Node::new();
    node.input("x,y/20-a.conflist", conflist("a", "1.0.0", &["bridge"]));
    node.input("30-b.conflist", conflist("b", "1.0.0", &["bridge"]));
    node.input("x,y/one", plugin("one", NEW));
    node.input("two", plugin("two", NEW));
    let lists = "--network x,y/20-a.conflist,30-b.conflist --plugin one=x,y/one,two=two \
                 --only {bridge,loopback},host[-,]local";
    node.install(OLD, &format!("--no-conflist {lists}")).ok();
    assert_eq!(
        names(node.root.join(CONF)),
        ["20-a.conflist", "30-b.conflist"]
    );
    assert_eq!(
        names(node.root.join(BIN)),
        ["bridge", "host-local", "loopback", "one", "two"]
    );
}
