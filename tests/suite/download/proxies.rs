//! Tests that the proxy variables decide whether a download goes through a proxy, and which.

use crate::support::*;

/// Serves the archive at any URL, so it stands in for a mirror or for a proxy with a mirror behind
/// it.
fn serving() -> Server {
    Server::new(|_, out| reply(out, 200, "", &archive(OLD)))
}

/// Linux connects 0.0.0.0 to loopback, but as a URL's host it is not exempt from proxies.
fn as_remote(server: &Server) -> String {
    format!("http://0.0.0.0:{}", server.port)
}

fn install(mirror: &str, variables: &[(&str, &str)]) -> Ran {
    let node = Node::new();
    let mut command = node.command(&format!(
        "{} --dry-run --retry-for 0 --output json",
        pinned(mirror)
    ));
    Ran::of(command.envs(variables.iter().copied()))
}

#[test]
fn a_proxy_is_found_behind_an_empty_variable_and_needs_no_scheme() {
    for name in ["http_proxy", "ALL_PROXY"] {
        let (mirror, proxy) = (serving(), serving());

        install(
            &as_remote(&mirror),
            &[
                ("HTTP_PROXY", ""),
                (name, &format!("127.0.0.1:{}", proxy.port)),
            ],
        )
        .ok();

        assert_eq!(
            (mirror.requests().len(), proxy.requests().len()),
            (0, 1),
            "{name}"
        );
    }
}

#[test]
fn no_proxy_exempts_a_mirror_by_address() {
    for (list, is_direct) in [
        ("*", true),
        ("a.test , 0.0.0.0/8", true),
        ("0.0.0.0:PORT", true),
        ("0.0.0.0:1", false),
        ("10.0.0.0/8", false),
    ] {
        let (mirror, proxy) = (serving(), serving());
        let list = list.replace("PORT", &mirror.port.to_string());

        install(
            &as_remote(&mirror),
            &[
                ("HTTP_PROXY", &proxy.url),
                ("NO_PROXY", ""),
                ("no_proxy", &list),
            ],
        )
        .ok();

        assert_eq!(proxy.requests().is_empty(), is_direct, "{list}");
    }
}

#[test]
fn each_hop_of_a_redirect_has_its_own_route() {
    let last = serving();
    let last_url = as_remote(&last);
    let proxy = Server::new(move |_, out| redirect(out, &last_url));
    let first = Server::new(|_, out| redirect(out, "http://corp.test/next"));
    let with_password = proxy.url.replace("//", "//me:s3cret@");

    install(
        &first.url,
        &[
            ("HTTP_PROXY", &with_password),
            ("NO_PROXY", "*.corp.test,0.0.0.0"),
        ],
    )
    .ok();

    let proxied: Vec<String> = proxy
        .requests()
        .into_iter()
        .map(|request| request.target)
        .collect();
    assert_eq!(proxied, ["http://corp.test/next"]);
    assert_eq!(last.requests()[0].header("proxy-authorization"), None);
}

#[test]
fn odd_credentials_reach_the_proxy_as_they_were_meant() {
    for credentials in [
        r"DOM\user:s3cret@#/ é",
        "DOM%5Cuser:s3cret%40%23%2F%20%C3%A9",
    ] {
        for scheme in ["http", "https"] {
            let (mirror, proxy) = (serving(), Server::new(|_, out| reply(out, 407, "", b"")));
            let variable = format!("http://{credentials}@127.0.0.1:{}", proxy.port);

            let ran = install(
                &as_remote(&mirror).replace("http", scheme),
                &[("ALL_PROXY", &variable)],
            )
            .fails("download");

            assert_eq!(
                proxy.requests()[0].header("proxy-authorization"),
                Some("Basic RE9NXHVzZXI6czNjcmV0QCMvIMOp")
            );
            assert!(!format!("{ran:?}").contains("s3cret"), "{ran:?}");
        }
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_an_error_where_it_is_needed() {
    for value in [
        "socks5://me:s3cret@127.0.0.1:1",
        "http://me:s3cret@127.0.0.1:port",
        "me:s3cret",
        "s3cret://",
    ] {
        let mirror = serving();

        let ran = install(&as_remote(&mirror), &[("http_proxy", value)])
            .fails("settings")
            .says("http_proxy");
        assert!(!format!("{ran:?}").contains("s3cret"), "{ran:?}");
        assert!(mirror.requests().is_empty());

        install(
            &as_remote(&mirror),
            &[("http_proxy", value), ("no_proxy", "0.0.0.0")],
        )
        .ok();
    }
}
