//! Servers that send a file in pieces, or answer as if a range had been asked for.

use std::io::Write;

use crate::support::*;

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
