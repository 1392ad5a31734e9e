//! Tests on hosts that refuse a system call, run out of a resource, or put SELinux labels on files.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::*;

/// Runs the binary, and not its children, with the calls that `injection` names failing.
fn injected(node: &Node, injection: &str, args: &str) -> Ran {
    let (call, trace) = (injection.split(':').next().unwrap(), node.outside("trace"));
    let mut command = node.wrapped("strace", &["-f", "-b", "execve", "-qq", "-o", &trace]);
    command.args([
        "-e",
        &format!("trace={call}"),
        "-e",
        &format!("inject={injection}"),
        BINARY,
    ]);
    let ran = Ran::of(
        command
            .args(args.split_whitespace())
            .args(["--output", "json"]),
    );
    assert!(
        read(trace).contains("INJECTED"),
        "{injection} never happened"
    );
    ran
}

#[test]
#[ignore = "needs strace"]
fn it_locks_where_that_takes_a_file_open_for_writing() {
    let node = Node::new();
    // Every other call fails, so each lock is refused when read-only and granted on the next try.
    injected(
        &node,
        "flock:error=EBADF:when=1+2",
        &format!("install {}", release(OLD)),
    )
    .changed(true);
    assert!(read(node.outside("trace")).contains("= 0"));
    assert!(node.has(OLD) && node.debris().is_empty());
}

#[test]
#[ignore = "needs strace"]
fn without_rename_flags_every_kind_of_original_is_restored() {
    for errno in ["EINVAL", "ENOSYS", "EPERM"] {
        let node = Node::new();
        fs::create_dir_all(node.bin("portmap")).unwrap();
        fs::create_dir_all(node.conf(OURS)).unwrap();
        symlink("gone", node.bin("loopback")).unwrap();
        put(node.bin("bridge"), "theirs");
        let before = node.files();
        for args in [
            format!("install {}", release(OLD)),
            "uninstall --restore".into(),
        ] {
            injected(&node, &format!("renameat2:error={errno}"), &args).changed(true);
        }
        assert_eq!(node.files(), before);
    }
}

#[test]
#[ignore = "needs strace"]
fn a_probe_that_the_machine_refuses_is_not_blamed_on_the_plugin() {
    for (injection, remedy) in [
        ("pipe2:error=EMFILE", "limit on open files"),
        ("pipe2:error=ENFILE", "fs.file-max"),
        ("pipe2:error=ENOMEM", "free memory"),
        ("pipe2:error=EPERM", "seccomp"),
        ("clone,clone3,vfork:error=EAGAIN", "limit on processes"),
    ] {
        let node = Node::installed(OLD);
        let before = node.files();
        let config = node.with_config(conflist("cbr0", "1.0.0", &["bridge"]));
        let ran = injected(&node, injection, &format!("install {config}"))
            .fails("io")
            .says(remedy);
        assert!(!ran.stderr.contains("working build"), "{injection}");
        assert_eq!(node.files(), before);
    }
}

#[test]
fn a_plugin_that_is_killed_is_not_called_broken() {
    let node = Node::installed(OLD);
    for (signal, remedy) in [("KILL", "memory limit"), ("SYS", "seccomp")] {
        let killed = node.input(
            "bridge",
            format!("#!/bin/sh\nulimit -c 0; kill -{signal} $$"),
        );
        node.refuses(
            &format!("install {} --plugin bridge={killed}", release(OLD)),
            "io",
            remedy,
        );
    }
}

#[test]
fn no_limit_on_descriptors_is_blamed_on_an_input() {
    let node = Node::installed(OLD);
    let args = format!(
        "install --output json {} --plugin extra={} {}",
        release(NEW),
        node.input("extra", plugin("extra", NEW)),
        node.with_config(conflist("cbr0", "1.1.0", &["bridge"]))
    );
    let before = node.files();
    for limit in 4..100 {
        let ran = Ran::of(&mut node.command_after(&format!("ulimit -n {limit}"), &args));
        if ran.code == Some(0) {
            return assert!(limit > 4 && node.has(NEW));
        }
        ran.fails("io").says("limit on open files");
        let mut files = node.files();
        files.retain(|path, _| !path.contains("/.cni-installer-"));
        assert_eq!(files, before, "with {limit} descriptors");
    }
    panic!("it never succeeded");
}

#[test]
fn a_plugin_that_is_a_link_to_one_program_is_called_by_the_links_name() {
    let answer = r#"echo '{"supportedVersions":["0.3.1"]}'"#;
    for target in ["../multicall", "/opt/cni/multicall"] {
        let node = Node::new();
        put(
            node.bin("../multicall"),
            format!("#!/bin/sh\ncase $0 in */multicall) exit 1;; esac\n{answer}"),
        );
        fs::create_dir_all(node.bin("")).unwrap();
        for name in ["bridge", "host-local", "loopback"] {
            symlink(target, node.bin(name)).unwrap();
        }
        let config = node.with_config(conflist("n", "0.3.1", &["bridge"]));
        node.install(OLD, &format!("--if-missing * {config}"))
            .changed(true);
        assert!(node.bin("bridge").is_symlink());
        node.run("doctor").ok();
    }
}

#[test]
fn whatever_a_plugin_starts_in_version_is_ended() {
    let node = Node::new();
    let ids = node.outside("ids");
    let script = format!(
        "#!/bin/sh\nsleep 600 & echo $! >>{ids}\n\
         (setsid sh -c 'sleep 600 & echo $! >>{ids}; touch {ids}.done; wait' &)\n\
         until [ -e {ids}.done ]; do sleep 0.01; done\n\
         echo '{{\"supportedVersions\":[\"0.3.1\"]}}'"
    );
    node.install(
        OLD,
        &format!("--plugin bridge={}", node.input("bridge", script)),
    )
    .ok();
    assert_eq!(read(&ids).lines().count(), 2);
    for id in read(&ids).lines() {
        assert!(!fs::exists(format!("/proc/{id}")).unwrap(), "{id} lives on");
    }
}

#[test]
fn no_word_of_a_plugin_can_forge_a_line() {
    let node = Node::installed(OLD);
    for reply in [
        r#"{"msg":"no\nINFO forged\u001b[2J"}'; exit 1; : '"#,
        r#"{"supportedVersions":["1\nINFO forged"]}"#,
    ] {
        let liar = node.input("bridge", format!("#!/bin/sh\nprintf %s '{reply}'"));
        let ran =
            Ran::of(&mut node.command(&format!("install {} --plugin bridge={liar}", release(OLD))))
                .exits(1);
        assert!(
            !ran.stderr.contains("\nINFO forged") && !ran.stderr.contains('\x1b'),
            "{}",
            ran.stderr
        );
        ran.says("\\nINFO forged");
    }
}

/// The attribute stands in for SELinux here. tests/system/vm has the real thing.
#[test]
#[ignore = "needs root, on a kernel without SELinux"]
fn the_label_of_a_file_of_ours_is_kept_and_another_is_warned_of() {
    const LABEL: &[u8] = b"system_u:object_r:container_file_t:s0\0";
    let node = Node::installed(OLD);
    xattr::set(node.bin("bridge"), "security.selinux", LABEL).unwrap();
    assert!(!node.install(NEW, "").ok().stdout.contains("selinux-label"));
    assert_eq!(
        xattr::get(node.bin("bridge"), "security.selinux")
            .unwrap()
            .unwrap(),
        LABEL
    );

    fs::write(node.bin("bridge"), "foreign").unwrap();
    node.run("install")
        .warns("selinux-label")
        .says("restorecon -R /opt/cni/bin");
}
