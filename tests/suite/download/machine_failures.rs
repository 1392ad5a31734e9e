//! Tests that a failure of this machine during a download is reported as such, and not blamed on a
//! mirror or an archive.

use crate::support::*;

/// Runs the binary under strace, whose `options` make a system call fail.
fn run_failing(node: &Node, options: &str, args: &str) -> Ran {
    let line = format!("-f -o /dev/null {options} {BINARY} {args} --output json");
    let mut command = node.wrapped("strace", &line.split_whitespace().collect::<Vec<_>>());
    Ran::of(
        command
            .env("SSL_CERT_FILE", node.outside("system.pem"))
            .env("NO_PROXY", "mirror.test"),
    )
}

#[test]
fn localhost_is_loopback() {
    let node = Node::new();
    let server = Server::files(&node.mirror);

    node.run(&unpinned(&format!("http://localhost:{}", server.port)))
        .ok();
}

#[test]
fn a_look_up_that_gets_no_thread_is_an_error_of_the_machine() {
    let node = Node::new();
    let mut command = node.command(&format!("{} --output json", pinned("http://mirror.test")));
    // No thread can have a stack of this size, so the name is never looked up.
    command
        .env("RUST_MIN_STACK", (1u64 << 60).to_string())
        .env("NO_PROXY", "mirror.test");

    Ran::of(&mut command)
        .fails("io")
        .says("cannot start a thread to look up mirror.test");
}

#[test]
#[ignore = "needs strace"]
fn a_socket_that_cannot_be_made_is_not_the_mirrors_fault() {
    let node = Node::new();
    let server = Server::files(&node.mirror);

    for mirror in [&server.url, "http://mirror.test"] {
        let ran = run_failing(&node, "-e inject=socket:error=EMFILE", &pinned(mirror));

        assert!(!ran.stderr.contains("download failed"), "{}", ran.stderr);
        ran.fails("io").says("limit on open files");
    }
}

#[test]
#[ignore = "needs strace"]
fn a_file_that_cannot_be_opened_is_not_that_files_fault() {
    let (node, ca) = (Node::new(), Authority::new());
    let server = Server::on("127.0.0.1", Some(&ca), |_, out| {
        reply(out, 200, "", &archive(OLD))
    });
    let archive = node
        .mirror
        .join(plugins_path(OLD, ARCH))
        .display()
        .to_string();
    let (ca_file, auth_file) = (node.input("ca.pem", &ca.pem), node.input("auth.toml", ""));
    let local = unpinned(&node.mirror.display().to_string());
    let remote = format!(
        "{} --ca-file {ca_file} --auth-file {auth_file}",
        pinned(&server.url)
    );

    for (file, args) in [
        (format!("{archive}.sha256"), &local),
        (archive, &local),
        (ca_file, &remote),
        (auth_file, &remote),
        (node.input("system.pem", &ca.pem), &remote),
    ] {
        run_failing(
            &node,
            &format!("-P {file} -e inject=openat:error=EMFILE"),
            args,
        )
        .fails("io")
        .says("limit on open files");
    }
}
