//! The command line, against a daemon that has request rules.

use std::{fs, os::unix::fs::PermissionsExt};

use limiter_tests::{
    daemon::{Instance, KILL_SWITCH_PATIENCE, wait_until, within},
    requests::ENDPOINT,
};
use nix::sys::signal::Signal;

use crate::{CLIENT, rule};

const THREE: &str = "per = 'source'; rate = '3/day'";

#[test]
fn without_an_interface_neither_the_daemon_nor_its_commands_need_root() {
    let host = Instance::new();
    fs::set_permissions(host.directory(), fs::Permissions::from_mode(0o777)).unwrap();
    let as_nobody = |arguments: &str| host.spawn_as_member(65534, arguments);
    host.write("policy.toml", rule("api", THREE) + "[[deny]]\nname = 'd'\nport = 23");
    let daemon = as_nobody(&format!("run --policy policy.toml --requests {ENDPOINT}")).serving();
    daemon.await_log("there is no --interface");
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/", 5), 3);

    let status = as_nobody("status").wait().success();
    assert!(status.contains("5 requests: 3 passed, 2 refused"), "{status}");
    as_nobody("reload").wait().success();
    assert!(as_nobody("ban 192.0.2.1").wait().failure().contains("guards no interface"));
    as_nobody("detach").wait().success();
    daemon.wait().success();
    assert!(host.pinned().is_empty());
}

/// Runs `test` on a daemon without an interface, and then on one with an interface.
fn with_and_without_interface(policy: &str, arguments: &str, test: impl Fn(&Instance)) {
    let host = Instance::new();
    let daemon = host.serve(policy, arguments);
    test(&host);
    drop(daemon);
    let host = Instance::new();
    let _daemon = host.serve(policy, &format!("{arguments} --interface {}", host.wire.host.name));
    test(&host);
}

#[test]
fn a_reload_shows_its_difference_keeps_what_is_spent_and_can_be_undone() {
    with_and_without_interface(
        &(rule("api", THREE) + &rule("old", "path = '/old'; per = 'total'; rate = '1/s'")),
        "",
        |host| {
            let mut proxy = host.connect(ENDPOINT);
            assert_eq!(proxy.passes(CLIENT, "/", 2), 2);
            host.reload(&rule("api", "per = 'source'"), "").failure();
            let more = rule("api", &THREE.replace('3', "5"));
            let trial = host.reload(&more, "--dry-run").success();
            assert!(trial.contains("0 added, 1 changed, 1 removed, 0 unchanged"), "{trial}");
            assert_eq!(proxy.passes(CLIENT, "/", 9), 1);

            let difference = host.reload(&more, "").success();
            assert!(
                difference
                    .contains("now all requests: each source (/32, /64) may make 5 requests/day")
            );
            assert!(
                difference.contains("- old") && !difference.contains("start full"),
                "{difference}"
            );
            assert_eq!(proxy.passes(CLIENT, "/", 9), 2);
            assert_eq!(host.requests()["rules"][0]["matched"], 20);

            host.limiter("reload --previous").success();
            assert_eq!(proxy.passes("192.0.2.2", "/", 9), 3);
            host.reload(&more, "--confirm-within 1h").success();
            host.limiter("confirm").success();
            host.reload(&rule("trial", THREE), "--confirm-within 100ms").success();
            wait_until("the policy goes back", || host.requests()["rules"][0]["name"] == "api");
            assert_eq!(proxy.passes("192.0.2.3", "/", 9), 5);
        },
    );
}

#[test]
fn a_reload_names_the_tiers_that_start_full_and_no_others() {
    let host = Instance::new();
    let keyed = "per = { header = 'X-Key' }; rate = '3/day'";
    let _daemon = host.serve(&rule("api", keyed), "");
    let reload = |tier: &str| {
        let keys = format!("{keyed}; [[request.tier]]; name = 'pro'; {tier}");
        host.reload(&rule("api", &keys), "").success()
    };
    let added = reload("keys = 'a'; rate = '9/day'");
    assert!(!added.contains("start full"), "{added}");
    let moved = reload("keys = 'b'; rate = '9/day'");
    assert!(moved.starts_with("~ api\n    its keys have changed\nPolicy"), "{moved}");
    let reset = reload("keys = 'b'; quota = '9/day'");
    assert!(reset.contains("\n    buckets start full only for tier \"pro\"\n"), "{reset}");
}

#[test]
fn disable_stops_one_request_rule_or_all_and_enable_undoes_it() {
    with_and_without_interface(&rule("api", THREE), "", |host| {
        let through_daemon = |command: &str| within(KILL_SWITCH_PATIENCE, || host.limiter(command));
        let mut proxy = host.connect(ENDPOINT);
        assert_eq!(proxy.passes(CLIENT, "/", 5), 3);
        for (off, on) in
            [("disable api", "enable api"), ("disable", "enable"), ("disable api", "enable")]
        {
            through_daemon(off).success();
            host.limiter("reload").success();
            assert_eq!(proxy.passes(CLIENT, "/", 5), 5, "{off}");
            host.limiter(on).success();
            assert_eq!(proxy.passes(CLIENT, "/", 5), 0, "{on}");
        }
        assert_eq!(host.requests()["rules"][0]["would_drop"], 15);
        assert!(through_daemon("disable nothing").failure().contains("no rule named"));
    });
}

#[test]
fn in_shadow_nothing_is_refused_and_metrics_and_drops_show_what_would_be() {
    with_and_without_interface(&rule("api", THREE), "--shadow --metrics 127.0.0.1:9469", |host| {
        let mut proxy = host.connect(ENDPOINT);
        assert_eq!(proxy.passes(CLIENT, "/", 5), 5);
        assert_eq!(host.connect("127.0.0.1:9469").get("/healthz", &[]).status, 200);
        let page = host.connect("127.0.0.1:9469").get("/metrics", &[]).body;
        let sample = "limiter_rule_requests_total{rule=\"api\",outcome=\"would_drop\"} 2\n";
        assert!(page.contains(sample), "{page}");
        host.write("page", &page);
        let mut lint = host.command("sh");
        host.spawn_command(lint.args(["-c", "promtool check metrics <page"])).wait().success();

        let drops = host.spawn("drops --interval 100ms");
        wait_until("drops names the rule", || {
            proxy.passes(CLIENT, "/", 1);
            drops.stdout().contains("api (requests)")
        });
    });
}

#[test]
fn a_quota_warns_at_80_percent_and_survives_a_crash_and_any_limit_survives_a_stop() {
    let host = Instance::new();
    let policy = rule("month", "path = '/q'; per = 'source'; quota = '10/month'")
        + &rule("day", &format!("path = '/d'; {THREE}"));
    let daemon = host.serve(&policy, "");
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/q", 8), 8);
    daemon.await_log("has used 80% of 10 requests a calendar month");
    let file = host.directory().join("state/requests.json");
    let saved = || fs::read_to_string(&file).unwrap_or_default();
    wait_until("the quota is saved", || saved().contains("8]]"));
    daemon.stop(Signal::SIGKILL);

    let daemon = host.serve(&policy, "");
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/q", 1), 1);
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/d", 2), 2);
    daemon.stop(Signal::SIGTERM).success();
    let daemon = host.serve(&policy, "");
    assert_eq!(["/q", "/d"].map(|path| host.connect(ENDPOINT).passes(CLIENT, path, 9)), [1, 1]);
    daemon.stop(Signal::SIGINT).success();

    let newer = saved().replacen("\"version\":1", "\"version\":2", 1);
    fs::write(&file, &newer).unwrap();
    let error = host.limiter(&format!("run --policy policy.toml --requests {ENDPOINT}")).failure();
    assert!(error.contains("requests.json") && error.contains("version 2"), "{error}");
    assert_eq!(saved(), newer);
}

#[test]
fn check_describes_request_rules_and_a_daemon_says_when_it_cannot_serve_them() {
    let host = Instance::new();
    let policy = rule("api", "path = '/api/'; per = { header = 'X-Api-Key' }; rate = '600/min'");
    let daemon = host.enforce(&policy);
    daemon.await_log("there is no --requests");
    let report = host.limiter("check policy.toml --json").json();
    assert_eq!(
        (&report["rules"][0]["kind"], &report["rules"][0]["line"]),
        (&"request".into(), &1.into())
    );
    assert_eq!(report["warnings"][0]["code"], "invented-keys");

    host.write("policy.toml", policy + &rule("address", THREE));
    assert_eq!(host.limiter("check policy.toml --json").json()["warnings"], serde_json::json!([]));
}

#[test]
fn the_example_does_what_its_comments_say() {
    let host = Instance::new();
    // Rates per minute become rates per day, so that no token comes back on a slow machine.
    let policy = include_str!("../../../examples/api.toml").replace("/min", "/day");
    let _daemon = host.serve(&policy, "");
    let mut proxy = host.connect(ENDPOINT);
    assert_eq!(proxy.passes(CLIENT, "/api/export", 9), 3);
    assert_eq!(["/api/items", "/api/health"].map(|path| proxy.passes(CLIENT, path, 1)), [0, 1]);
    let pro = proxy.check(CLIENT, "/api/items", &["X-Api-Key: abc"]);
    assert!(pro.header("ratelimit").contains("\"api/pro\";r=599;"), "{pro:?}");
    let login = ["X-Forwarded-Method: POST", "X-Forwarded-Uri: /login"];
    assert_eq!((0..9).filter(|_| proxy.get("/check", &login).status == 204).count(), 5);
}
