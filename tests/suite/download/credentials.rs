//! Tests that credentials are sent only to their own origin, and appear in no message or file.

use crate::support::*;

#[track_caller]
fn assert_no_secret(node: &Node, ran: &Ran) {
    let files: String = walk(&node.root)
        .iter()
        .filter(|(_, meta)| meta.is_file())
        .map(|(path, _)| read(path))
        .collect();
    assert!(
        ![&ran.stdout, &ran.stderr, &files]
            .iter()
            .any(|text| text.contains("s3cret")),
        "{ran:?}"
    );
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_origin() {
    let node = Node::new();
    let dir = node.mirror.clone();
    // The chain is A, B, B.
    let b = Server::new(
        move |request, out| match request.target.strip_prefix("/hop") {
            Some(rest) => redirect(out, &format!("{rest}&again=s3cret")),
            None => serve_file(&dir, request, out),
        },
    );
    let b_url = b.url.clone();
    let a = Server::new(move |request, out| {
        redirect(
            out,
            &format!(
                "{b_url}/hop{}?sig=s3cret",
                request.target.split('?').next().unwrap()
            ),
        )
    });
    let ran = node
        .run(&unpinned(&format!(
            "{}/?token=s3cret",
            a.url.replace("//", "//me:s3cret%40@")
        )))
        .ok();
    assert_no_secret(&node, &ran);
    assert!(
        a.requests()
            .iter()
            .all(
                |request| request.header("authorization") == Some("Basic bWU6czNjcmV0QA==")
                    && request.target.ends_with("?token=s3cret")
            )
    );
    assert_eq!(b.requests().len(), 4);
    assert!(
        b.requests()
            .iter()
            .all(|request| request.header("authorization").is_none()
                && request.header("referer").is_none())
    );
}

#[test]
fn the_auth_file_gives_each_origin_its_own_credentials() {
    let node = Node::new();
    let b = Server::new(|_, out| reply(out, 200, "", &archive(OLD)));
    let b_url = b.url.clone();
    let a = Server::new(move |_, out| redirect(out, &b_url));
    let auth = format!(
        "[\"{}\"]\ntoken = \"s3cret\"\n[\"{}/\"]\nusername = \"me\"\npassword = \"s3cret@\"\n",
        a.url, b.url
    );
    assert_no_secret(
        &node,
        &node
            .run(&format!(
                "{} --auth-file {}",
                pinned(&a.url),
                node.input("auth.toml", auth)
            ))
            .ok(),
    );
    assert_eq!(
        a.requests()[0].header("authorization"),
        Some("Bearer s3cret")
    );
    assert_eq!(
        b.requests()[0].header("authorization"),
        Some("Basic bWU6czNjcmV0QA==")
    );
}

#[test]
fn no_failure_repeats_a_secret() {
    let node = Node::new();
    let signed = Server::new(|_, out| redirect(out, "http://me:s3cret@127.0.0.1:1/a?sig=s3cret"));
    for args in [
        pinned("http://me:s3cret@127.0.0.1:1/?sig=s3cret"),
        pinned(&signed.url),
        pinned("http://me:s3cret@bad:port"),
        pinned("me:s3cret@mirror.test/path"),
        "install http://me:s3cret@mirror.test".into(),
        format!(
            "install --config {}",
            node.input("config.toml", "mirror = \"http://me:s3cret@host\n")
        ),
        format!(
            "{} --auth-file {}",
            pinned(&signed.url),
            node.input("a.toml", "[\"http://host\"]\ntoken = s3cret")
        ),
        format!(
            "{} --auth-file {}",
            pinned(&signed.url),
            node.input("b.toml", "\"http://me:s3cret@host\" = \"s3cret\"")
        ),
    ] {
        let ran = node.run(&format!("{args} --retry-for 0"));
        assert!(ran.json["error"].is_object(), "{args}");
        assert_no_secret(&node, &ran);
    }
    assert_no_secret(
        &node,
        &Ran::of(
            node.command("install --help")
                .env("CNI_INSTALLER_MIRROR", "http://me:s3cret@host"),
        )
        .ok(),
    );
}

#[test]
fn https_never_redirects_to_http_and_loops_end() {
    let (node, ca) = (Node::new(), Authority::new());
    let plain = Server::files(&node.mirror);
    let plain_url = plain.url.clone();
    let secure = Server::on("127.0.0.1", Some(&ca), move |request, out| {
        redirect(out, &format!("{plain_url}{}", request.target))
    });
    node.refuses(
        &format!(
            "{} --ca-file {}",
            pinned(&secure.url),
            node.input("ca.pem", &ca.pem)
        ),
        "download",
        "from HTTPS to HTTP",
    );
    assert!(plain.requests().is_empty());
    node.refuses(
        &pinned(&Server::new(|_, out| redirect(out, "/again")).url),
        "download",
        "redirects",
    );
}
