//! A real nginx that asks the endpoint through the shipped snippets.

use limiter_tests::{
    daemon::Instance,
    requests::{Client, Proxy, Reply},
};
use nix::sys::signal::Signal;

use crate::rule;

/// Sends a request from the peer, on a new connection.
fn send(host: &Instance, line: &str, headers: &[&str], body: &str) -> Reply {
    let site = format!("{}:80", host.wire.host.ipv4);
    Client::connect(&host.wire.peer.namespace, &site).unwrap().send(line, headers, body).unwrap()
}

fn get(host: &Instance, target: &str, headers: &[&str]) -> Reply {
    send(host, &format!("GET {target}"), headers, "")
}

#[test]
fn the_client_gets_the_whole_refusal_and_nginx_logs_no_error() {
    let host = Instance::new();
    let keys = "method = 'POST'; path = '/upload'; per = { header = 'X-Api-Key' }; rate = '1/day'";
    let daemon = host.serve(&rule("api", keys), "");
    let proxy = Proxy::start(&host.wire.host.namespace, "closed").unwrap();
    let post = |key, body: &str| send(&host, "POST /upload.html", &[key], body);

    let passed = post("X-Api-Key: a", &"x".repeat(2 << 20));
    assert_eq!((passed.status, &*passed.body), (200, "POST 2097152\n"));
    assert_eq!(passed.header("ratelimit"), "\"api\";r=0;t=86400");
    assert!(!passed.headers.contains_key("retry-after"));

    let refusal = post("X-Api-Key: a", "x");
    let (problem, wait) = (refusal.problem(), refusal.header("retry-after"));
    assert_eq!((refusal.status, problem["retry_after"].to_string()), (429, wait.into()));
    assert_eq!(refusal.header("ratelimit"), format!("\"api\";r=0;t={wait}"));
    assert_eq!(refusal.header("ratelimit-policy"), "\"api\";q=1;w=86400");
    assert_eq!(
        ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|it| refusal.header(it)),
        ["1", "0"]
    );
    assert!(refusal.headers.contains_key("x-ratelimit-reset"));
    assert_eq!(problem["decision"], refusal.header("x-decision-id"));
    daemon.await_log(refusal.header("x-decision-id"));

    assert_eq!(post("X-Api-Key: b", "x").status, 200);
    assert_eq!(get(&host, "/upload", &["X-Api-Key: a"]).status, 200);
    assert!(!proxy.log().contains("[error]"), "{}", proxy.log());
}

#[test]
fn no_trick_gets_a_request_past_a_site_that_fails_open() {
    let host = Instance::new();
    let keys = "method = 'GET'; path = '/api/'; per = { header = 'X-Api-Key' }; rate = '1/day'";
    let _daemon = host.serve(&rule("api", keys), "");
    let _proxy = Proxy::start(&host.wire.host.namespace, "open").unwrap();
    assert_eq!(get(&host, "/api/x", &[]).status, 200);

    for target in ["//api/x", "/%61pi/x", "/x/../api/x", "/x/..%2fapi/x", "http://lab/api/x"] {
        assert_eq!(get(&host, target, &[]).status, 429, "{target}");
    }
    let forged = ["X-Forwarded-For: 198.51.100.1", "X-Forwarded-Uri: /", "X-Forwarded-Method: PUT"];
    assert_eq!(get(&host, "/api/x", &forged).status, 429);
    let wide = format!("Cookie: {}", "x".repeat(8000));
    assert_eq!(get(&host, "/api/x", &[&wide, &wide, &wide]).status, 429);
    for unreadable in [&["X-Api-Key: a", "X-Api-Key: b"][..], &["X: \x01"], &["X: y"; 300]] {
        assert_eq!(get(&host, "/api/x", unreadable).problem()["status"], 400, "{}", unreadable[0]);
    }
    // The daemon gives up on this one with most of it unread, which resets nginx's connection.
    for _ in 0..20 {
        assert_eq!(get(&host, "/api/x", &["X: \x01", &wide, &wide, &wide]).status, 400);
    }
    assert_eq!(get(&host, "/.limiter", &[]).status, 404);
}

#[test]
fn an_internal_redirect_is_charged_once_and_the_sites_own_403_stays_one() {
    let host = Instance::new();
    let _daemon = host.serve(&rule("r", "path = '/pretty/'; per = 'source'; rate = '3/day'"), "");
    let _proxy = Proxy::start(&host.wire.host.namespace, "closed").unwrap();
    for (status, remaining) in [(200, "2"), (200, "1"), (200, "0"), (429, "0")] {
        let reply = get(&host, "/pretty/page", &[]);
        assert_eq!((reply.status, reply.header("x-ratelimit-remaining")), (status, remaining));
    }
    let forbidden = get(&host, "/private/", &[]);
    assert_eq!((forbidden.status, forbidden.header("content-type")), (403, "text/html"));
}

#[test]
fn a_site_fails_open_or_closed_as_chosen_when_the_daemon_hangs_or_is_gone() {
    for (failing, status) in [("open", 200), ("closed", 503)] {
        let host = Instance::new();
        let mut daemon = host.serve(&rule("r", "per = 'source'; rate = '1/day'"), "");
        let _proxy = Proxy::start(&host.wire.host.namespace, failing).unwrap();
        assert_eq!([(); 2].map(|()| get(&host, "/", &[]).status), [200, 429]);
        daemon.signal(Signal::SIGSTOP);
        assert_eq!(get(&host, "/", &[]).status, status);
        daemon.stop(Signal::SIGKILL);
        let reply = get(&host, "/", &[]);
        assert_eq!(reply.status, status);
        if failing == "closed" {
            assert_eq!(
                (reply.header("retry-after"), &reply.problem()["status"]),
                ("1", &503.into())
            );
        }
    }
}
