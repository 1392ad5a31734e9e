//! Tests of mirrors, retries, trust and files that arrive in pieces, against real loopback servers.

use std::io::Write;
use std::time::Duration;

use crate::support::*;

/// Installs the pinned OLD release from these mirrors.
fn always(status: u16, body: &'static [u8]) -> Server {
    Server::new(move |_, out| reply(out, status, "", body))
}

#[test]
fn a_404_a_wrong_digest_or_a_dead_mirror_moves_on_to_the_next() {
    let node = Node::new();
    let servers = [
        always(404, b""),
        always(200, b"other bytes"),
        always(503, b""),
        Server::files(&node.mirror),
        always(200, b""),
    ];
    let urls: Vec<&str> = servers.iter().map(|server| server.url.as_str()).collect();
    node.run(&pinned(&format!("http://127.0.0.1:1,{}", urls.join(","))))
        .ok();
    assert!(node.has(OLD));
    assert_eq!(
        servers.map(|server| server.requests().len()),
        [1, 1, 1, 1, 0]
    );
}

#[test]
fn final_answers_end_the_run_at_once_and_each_is_listed() {
    let node = Node::new();
    let servers = [
        always(404, b""),
        always(403, b""),
        always(200, b"<html>Sign in</html>"),
        always(200, b"other"),
    ];
    let urls: Vec<&str> = servers.iter().map(|server| server.url.as_str()).collect();
    let ran = node.refuses(
        &format!("{} --retry-for 1h", pinned(&urls.join(","))),
        "digest-mismatch",
        &sha256("other"),
    );
    let message = ran.json["error"]["message"].as_str().unwrap();
    for (url, answer) in urls.iter().zip(["404", "403", "HTML", "mismatch"]) {
        assert!(
            message
                .lines()
                .any(|line| line.contains(&format!("{url}/")) && line.contains(answer)),
            "{message}"
        );
    }
}

#[test]
fn passing_faults_are_retried_and_retry_after_is_honoured() {
    let node = Node::new();
    let server = Server::new(|request, out| match request.number {
        0 => reply(out, 429, "Retry-After: 2\r\n", b""),
        1 => reply(out, 408, "", b""),
        2 => {}
        3 => reply(out, 502, "", b""),
        _ => reply(out, 200, "", &archive(OLD)),
    });
    node.run(&format!("{} --retry-for 5m", pinned(&server.url)))
        .ok();
    let requests = server.requests();
    assert!(requests[1].time - requests[0].time >= Duration::from_secs(2));
    assert_eq!(requests.len(), 5);
}

#[test]
fn retry_after_is_capped_and_retry_for_ends_the_run() {
    let node = Node::new();
    node.refuses(
        &format!("{} --retry-for 1s", pinned(&always(500, b"").url)),
        "download",
        "HTTP 500",
    );
    let server = Server::new(|request, out| match request.number {
        0 => reply(
            out,
            503,
            "Retry-After: Fri, 01 Jan 2100 00:00:00 GMT\r\n",
            b"",
        ),
        _ => reply(out, 200, "", &archive(OLD)),
    });
    node.run(&pinned(&server.url)).ok();
}

#[test]
#[ignore = "takes half a minute"]
fn by_default_a_failing_mirror_is_retried_and_then_given_up() {
    let server = always(503, b"");
    Node::new().refuses(&pinned(&server.url), "download", "raise --retry-for");
    // Waits of 0.25, 0.5, 1, 2 and then 4 s at the least allow no more than this in 30 s.
    assert!((2..=12).contains(&server.requests().len()));
}

#[test]
fn a_stall_times_out_but_a_slow_transfer_finishes_and_logs_its_progress() {
    let node = Node::new();
    let stalled = Server::new(|_, out| {
        head(out, 200, "", 1000);
        hang()
    });
    let slow = Server::new(|_, out| {
        let bytes = archive(OLD);
        head(out, 200, "", bytes.len());
        for piece in bytes.chunks(bytes.len() / 24) {
            out.write_all(piece).unwrap();
            std::thread::sleep(Duration::from_millis(500));
        }
    });
    node.run(&format!(
        "{} --retry-for 1s",
        pinned(&format!("{},{}", stalled.url, slow.url))
    ))
    .ok()
    .says("timed out")
    .says("still downloading");
}

#[test]
fn a_broken_transfer_resumes_whatever_the_server_makes_of_range() {
    for (behaviour, expected_requests) in [
        ("honours", 2),
        ("ignores", 2),
        ("refuses", 3),
        ("replaced the file", 3),
    ] {
        let node = Node::new();
        let server = Server::new(move |request, out| {
            let bytes = archive(OLD);
            match (request.header("range"), behaviour) {
                _ if request.number == 0 => {
                    head(out, 200, "", bytes.len());
                    out.write_all(if behaviour == "replaced the file" {
                        &[7; 100]
                    } else {
                        &bytes[..100]
                    })
                    .unwrap();
                }
                (None, _) | (_, "ignores") => reply(out, 200, "", &bytes),
                (_, "refuses") => reply(out, 416, "", b""),
                _ => reply(
                    out,
                    206,
                    &format!(
                        "Content-Range: bytes 100-{}/{}\r\n",
                        bytes.len() - 1,
                        bytes.len()
                    ),
                    &bytes[100..],
                ),
            }
        });
        node.run(&pinned(&server.url)).ok();
        assert_eq!(
            (
                server.requests()[1].header("range"),
                server.requests().len()
            ),
            (Some("bytes=100-"), expected_requests),
            "{behaviour}"
        );
    }
}

#[test]
fn oversized_answers_are_refused() {
    let node = Node::new();
    node.refuses(
        &pinned(&Server::new(|_, out| head(out, 200, "", (1 << 30) + 1)).url),
        "download",
        "1 GiB",
    );
    let endless = Server::new(|_, out| {
        let _ = out.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
        while out.write_all(&[b'a'; 65536]).is_ok() {}
    });
    Ran::of(&mut node.command_after("ulimit -d 32768", &unpinned(&endless.url)))
        .exits(1)
        .says("1 MiB");
    Ran::of(&mut node.command_after("ulimit -d 32768", &pinned(&endless.url)))
        .exits(1)
        .says("1 GiB");
}

#[test]
fn trust_goes_from_the_flag_to_the_catalog_to_the_checksum_file() {
    let node = Node::new();
    node.publish(&plugins_path("v1.3.0", ARCH), &archive(OLD));
    let install = "install --no-conflist --plugins-version 1.3.0";
    node.refuses(install, "digest-mismatch", "not the upstream archive");
    let named = node.mirror.join(plugins_path("v1.3.0", ARCH));
    node.refuses(
        &format!("install --plugins-archive {}", named.display()),
        "digest-mismatch",
        "not the upstream archive",
    );
    node.refuses(
        &format!("{install} --plugins-sha256 {}", sha256("x")),
        "digest-mismatch",
        &sha256(archive(OLD)),
    );
    node.run(&format!(
        "{install} --plugins-sha256 {},sha256:{}",
        sha256("x"),
        sha256(archive(OLD)).to_uppercase()
    ))
    .ok();
    // A new version with the old pin is a mistake, and not a node that is already right.
    node.refuses(
        &format!(
            "install --plugins-version {NEW} --plugins-sha256 {}",
            sha256(archive(OLD))
        ),
        "digest-mismatch",
        NEW,
    );
}

#[test]
fn an_archive_with_nothing_to_vouch_for_it_is_never_installed() {
    let node = Node::new();
    let server = Server::files(&node.mirror);
    node.refuses(
        &format!("{} --require-pin", unpinned(&server.url)),
        "unverified",
        "--require-pin",
    );
    node.refuses(&unpinned("http://mirror.test"), "unverified", "plain HTTP");
    node.refuses(
        &unpinned(&Server::new(|_, out| redirect(out, "http://mirror.test/sum")).url),
        "unverified",
        "plain HTTP",
    );
    node.refuses(
        &unpinned(&always(200, b"<!doctype html>Sign in").url),
        "unverified",
        "HTML",
    );
    node.refuses(
        &format!(
            "install --plugins-archive {}",
            node.input("bare.tgz", archive(OLD))
        ),
        "unverified",
        "--plugins-sha256",
    );
    assert!(server.requests().is_empty());
    node.run(&unpinned(&server.url)).warns("unpinned");
    node.refuses(
        &format!("{} --require-pin", unpinned(&server.url)),
        "unverified",
        "--require-pin",
    );
}

#[test]
fn a_private_ca_is_trusted_from_the_flag_or_the_system() {
    let (node, ca) = (Node::new(), Authority::new());
    let server = Server::on("127.0.0.1", Some(&ca), |_, out| {
        reply(out, 200, "", &archive(OLD))
    });
    let (install, pem) = (pinned(&server.url), node.input("ca.pem", &ca.pem));
    node.refuses(&install, "download", "--ca-file");
    node.refuses(
        &format!("{install} --ca-file {}", node.input("bad.pem", "text")),
        "settings",
        "no PEM certificate",
    );
    Ran::of(
        node.command(&format!("{install} --dry-run"))
            .env("SSL_CERT_FILE", &pem),
    )
    .ok();
    Ran::of(
        node.command(&format!("{install} --ca-file {pem}"))
            .env("SSL_CERT_FILE", "/nowhere")
            .env("SSL_CERT_DIR", "/nowhere"),
    )
    .ok();
}

#[test]
fn a_certificate_from_the_future_hints_at_the_clock() {
    let (node, ca) = (Node::new(), Authority::valid_from(2200));
    let server = Server::on("127.0.0.1", Some(&ca), |_, _| {});
    node.refuses(
        &format!(
            "{} --retry-for 0 --ca-file {}",
            pinned(&server.url),
            node.input("ca.pem", &ca.pem)
        ),
        "download",
        "clock",
    );
}

#[test]
#[ignore = "needs IPv6 on loopback"]
fn an_ipv6_mirror_works() {
    let node = Node::new();
    let dir = node.mirror.clone();
    node.run(&unpinned(
        &Server::on("[::1]", None, move |request, out| {
            serve_file(&dir, request, out)
        })
        .url,
    ))
    .ok();
}

#[test]
#[ignore = "needs script(1)"]
fn a_terminal_gets_a_progress_bar() {
    let node = Node::new();
    let server = Server::files(&node.mirror);
    let command = format!("stty cols 80; {BINARY} {}", pinned(&server.url));
    Ran::of(
        node.wrapped("script", &["-qec", &command, "/dev/null"])
            .env("TERM", "xterm"),
    )
    .ok()
    .says("[====");
}

#[test]
#[ignore = "needs root and tinyproxy"]
fn a_real_proxy_carries_http_and_https_unless_no_proxy_says_otherwise() {
    let (node, ca) = (Node::new(), Authority::new());
    mounts::isolate();
    // A network of our own, so that the proxy's port is free.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    sh(&format!(
        "ip link set lo up; mount --bind {} /etc/hosts",
        node.input("hosts", "127.0.0.1 mirror.test\n")
    ));
    let settings = node.input(
        "proxy.conf",
        "Port 3128\nListen 127.0.0.1\nTimeout 60\nLogLevel Connect\nBasicAuth user hunter2\n",
    );
    let proxy =
        Process::start(std::process::Command::new("tinyproxy").args(["-d", "-c", &settings]));
    eventually("the proxy listens", || {
        std::net::TcpStream::connect("127.0.0.1:3128").is_ok()
    });
    let pem = node.input("ca.pem", &ca.pem);
    for (tls, variable, logged) in [
        (None, "HTTP_PROXY", "GET http://mirror.test"),
        (Some(&ca), "HTTPS_PROXY", "CONNECT mirror.test"),
    ] {
        let server = Server::on("127.0.0.1", tls, |_, out| {
            reply(out, 200, "", &archive(OLD))
        });
        let install = || {
            node.command(&format!(
                "{} --dry-run --retry-for 0 --ca-file {pem}",
                pinned(&server.url.replace("127.0.0.1", "mirror.test"))
            ))
        };
        Ran::of(
            install()
                .env(variable, "http://user:hunter2@127.0.0.1:3128")
                .env("NO_PROXY", "other.test,.test"),
        )
        .ok();
        assert!(!proxy.log().contains(logged));
        Ran::of(install().env(variable, "http://user:hunter2@127.0.0.1:3128")).ok();
        proxy.logs(logged);
        assert!(
            !Ran::of(install().env(variable, "http://user:wrong-secret@127.0.0.1:3128"))
                .exits(1)
                .stderr
                .contains("wrong-secret")
        );
    }
}

const PIECE: usize = 40;

/// Sends the next few bytes, whatever was asked for.
fn send_piece(bytes: &[u8], tells_size: bool, request: &Request, out: &mut dyn Write) {
    let range = request.header("range").unwrap_or("bytes=0-");
    let first: usize = range
        .trim_start_matches("bytes=")
        .trim_end_matches('-')
        .parse()
        .unwrap();
    if first >= bytes.len() {
        return reply(out, 416, "", b"");
    }

    let end = bytes.len().min(first + PIECE);
    let size = if tells_size {
        bytes.len().to_string()
    } else {
        "*".into()
    };
    reply(
        out,
        206,
        &format!("Content-Range: bytes {first}-{}/{size}\r\n", end - 1),
        &bytes[first..end],
    );
}

#[test]
fn an_archive_and_its_checksum_in_short_pieces_need_no_retry() {
    for tells_size in [true, false] {
        let node = Node::new();
        let dir = node.mirror.clone();
        let server = Server::new(move |request, out| {
            send_piece(
                &std::fs::read(dir.join(&request.target[1..])).unwrap(),
                tells_size,
                request,
                out,
            )
        });

        let ran = node
            .run(&format!("{} --retry-for 0", unpinned(&server.url)))
            .ok();

        assert!(node.has(OLD));
        assert!(!ran.stderr.contains("download failed"), "{}", ran.stderr);
    }
}

#[test]
fn a_broken_transfer_is_resumed_in_short_pieces() {
    let node = Node::new();
    let server = Server::new(|request, out| {
        let bytes = archive(OLD);
        if request.number > 0 {
            return send_piece(&bytes, true, request, out);
        }
        head(out, 200, "", bytes.len());
        out.write_all(&bytes[..PIECE]).unwrap();
    });

    node.run(&pinned(&server.url)).ok();

    assert_eq!(server.requests().len(), archive(OLD).len().div_ceil(PIECE));
}

#[test]
fn pieces_that_never_make_the_archive_are_fetched_only_twice() {
    let wrong = Server::new(|request, out| send_piece(&[7; 2 * PIECE], true, request, out));
    let stuck = Server::new(|_, out| reply(out, 206, "Content-Range: bytes 0-2/900\r\n", b"abc"));

    for server in [wrong, stuck] {
        Node::new().refuses(&pinned(&server.url), "digest-mismatch", "mismatch");
        assert_eq!(server.requests().len(), 4);
    }
}

#[test]
fn an_answer_to_a_range_that_nobody_asked_for_is_an_error() {
    let node = Node::new();
    let unsatisfiable = Server::new(|_, out| reply(out, 416, "", &archive(OLD)));
    let middle = Server::new(|_, out| reply(out, 206, "Content-Range: bytes 5-7/900\r\n", b"abc"));

    node.refuses(&pinned(&unsatisfiable.url), "download", "HTTP 416");
    node.refuses(
        &unpinned(&unsatisfiable.url),
        "download",
        ".sha256: HTTP 416",
    );
    node.refuses(
        &pinned(&middle.url),
        "download",
        "not with the start of the file",
    );
}
