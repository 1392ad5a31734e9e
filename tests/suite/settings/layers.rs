//! Tests of flags, variables and the settings file: which one wins, which mistakes are refused, and
//! when a comma separates the items of a list.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_flag_wins_over_a_variable_which_wins_over_a_key() {
    let node = Node::new();
    let file = node.input(
        "config.toml",
        format!(
            "plugins-version = \"{}\"\nbin-dir = \"/key\"\nno-conflist = true\n",
            &OLD[1..]
        ),
    );
    let install = |flags: &str, variable: &str| {
        let mut command = node.command(&format!("install --config {file} {flags}"));
        Ran::of(
            command
                .env("CNI_INSTALLER_BIN_DIR", variable)
                .env("CNI_INSTALLER_PORT", "tcp://10.0.0.1:80"),
        )
        .ok();
    };
    install("--bin-dir /flag", "/variable");
    assert_eq!(names(&node.root), ["flag", "var"]);
    install("", "/variable");
    assert_eq!(names(&node.root), ["flag", "var", "variable"]);
    install(
        &format!("--no-conflist=false --flannel-version {FLANNEL}"),
        "",
    );
    assert_eq!(names(&node.root), ["etc", "flag", "key", "var", "variable"]);
}

#[test]
fn a_settings_file_as_editors_save_it_reads_the_same() {
    let text = format!(
        "\u{feff}plugins-version = '{OLD}'\r\nconflist = 'net.json'\r\nconflist-mode = 644\r\nskip = ['vlan']\r\nplugin = {{ flannel = 'fl' }}\r\n"
    );
    let encodings: [Vec<u8>; 2] = [
        text.clone().into(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for bytes in encodings {
        let node = Node::new();
        node.input("etc/net.json", conflist("n", "1.0.0", &["flannel"]));
        node.input("etc/fl", plugin("flannel", NEW));
        node.run(&format!(
            "install --config {}",
            node.input("etc/config.toml", bytes)
        ))
        .ok();
        assert_eq!(
            names(node.bin("")),
            ["bridge", "flannel", "host-local", "loopback", "portmap"]
        );
        assert!(node.files()[&format!("{CONF}/{OURS}")].contains(" 100644 "));
    }
}

#[test]
fn mistakes_exit_2_and_name_the_cause() {
    let node = Node::new();
    for (text, cause) in [
        (
            "plugin_version = 'v1.0.0'",
            "did you mean `plugins-version`?",
        ),
        ("\nbin-dir: /opt\n", "YAML"),
        ("// note\n", "comments in TOML"),
        ("prune = true,\n", "trailing comma"),
        ("```toml\nprune = true\n```", "Markdown"),
        ("prune\u{a0}= true", "no-break space"),
        ("output = 'json'", "give it as a flag"),
        ("prune = 'perhaps'", "true or false"),
        ("\n\nbin-dir = ['/a']", "line 3"),
    ] {
        node.refuses(
            &format!("install --config {}", node.input("config.toml", text)),
            "settings",
            cause,
        );
    }
    for (flags, cause) in [
        ("--config /nowhere.toml", "/nowhere.toml"),
        ("--plugins-version latest", "such as v1.9.1"),
        ("--plugins-sha256 abc", "64 hex digits"),
        ("--conflist-name 10-a.conf", ".conflist"),
        ("--conflist-name ../a.conflist", "no directory"),
        ("--conflist-mode 999", "octal"),
        ("--plugin ../sh=/bin/sh", "NAME=PATH"),
        ("--only [", "--only"),
        ("--mirror ftp://host", "https://"),
        ("--retry-for soon", "duration"),
        ("--root=", "--root"),
        ("--prunes", "--prune"),
        ("--conflist a.json --conflist b.json", "more than once"),
        (
            "--plugins-version v1.0.0 --plugins-version v1.1.1",
            "more than once",
        ),
        ("--plugin a=/bin/sh --plugin a=/bin/true", "two files for a"),
        ("--state-dir /etc/cni/net.d", "overlaps the conf dir"),
        ("--state-dir /opt/cni/bin/", "overlaps the bin dir"),
        ("--state-dir /s --bin-dir /s/store", "overlaps the bin dir"),
    ] {
        node.refuses(&format!("install {flags}"), "settings", cause);
    }
    assert!(node.stamps().is_empty());
}

#[test]
fn json_logs_are_one_object_per_line_even_for_a_failure() {
    let node = Node::new();
    let ran = Ran::of(
        &mut node.command("install --log-format json --mirror http://127.0.0.1:1 --retry-for 0"),
    )
    .exits(1);
    let lines: Vec<serde_json::Value> = ran
        .stderr
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(lines.last().unwrap()["kind"], "download");
}

#[test]
fn keep_last_good_repairs_to_the_record_whatever_is_wrong() {
    let node = Node::new();
    let troubles = [
        format!(
            "--config {}",
            node.input("config.toml", "plugins-version = ")
        ),
        node.with_config("{"),
        format!("{} --mirror http://127.0.0.1:1 --retry-for 0", release(NEW)),
    ];
    node.run(&format!("install --keep-last-good {}", troubles[0]))
        .fails("settings");
    node.install(OLD, "").ok();
    for trouble in troubles {
        std::fs::remove_dir_all(node.bin("")).unwrap();
        node.run(&format!("install --keep-last-good {trouble}"))
            .warns("kept-last-good");
        assert!(node.has(OLD));
    }
}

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
