//! `run --metrics`, and the alerts and dashboard that read it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Read,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Command,
};

use limiter_lab::{Flood, output_of, packet::udp};
use limiter_tests::{
    daemon::{Hook, Instance, wait_until},
    scraper::{ADDRESS, METRICS, Scraper},
};

use crate::TEN_PER_SOURCE;

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[track_caller]
fn expect(scraper: &Scraper, series: &str, value: u64) {
    wait_until(&format!("{series} is {value}"), || scraper.value(series) == Some(value));
}

#[test]
fn metrics_are_exact_and_promtool_accepts_them_whatever_a_rule_is_called() {
    let host = Instance::new();
    let policy = TEN_PER_SOURCE.replace("\"ten\"", r#"'a"} 1 \n é'"#);
    let _daemon = host.enforce_with(&policy, METRICS);
    host.send(&udp().length(100), 100);
    host.limiter("ban 203.0.113.0/24 --for 1h").success();

    let (scraper, rule) = (Scraper::of(&host), r#"rule="a\"} 1 \\n é""#);
    expect(&scraper, &format!("limiter_rule_matched_packets_total{{{rule}}}"), 100);
    expect(&scraper, &format!("limiter_rule_packets_total{{{rule},outcome=\"dropped\"}}"), 90);
    expect(&scraper, &format!("limiter_rule_bytes_total{{{rule},outcome=\"dropped\"}}"), 9000);
    expect(&scraper, "limiter_packets_total{outcome=\"dropped\"}", 90);
    expect(&scraper, "limiter_table_entries{table=\"sources\"}", 1);
    expect(&scraper, "limiter_bans{origin=\"manual\"}", 1);

    let (_, page) = scraper.get("/metrics");
    host.write("page", &page);
    let saved = File::open(host.directory().join("page")).unwrap();
    output_of(Command::new("promtool").args(["check", "metrics"]).stdin(saved)).unwrap();

    host.send_on(&host.wire, &Flood::of(&udp()).random_sources(1), 1000);
    expect(&scraper, &format!("limiter_rule_matched_packets_total{{{rule}}}"), 1100);
    assert_eq!(scraper.get("/metrics").1.lines().count(), page.lines().count());
}

#[test]
fn metrics_follow_every_change() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, METRICS);
    let scraper = Scraper::of(&host);
    host.write("policy.toml", "[[limit");
    host.limiter("reload").failure();
    expect(&scraper, "limiter_reload_failures_total", 1);
    host.write("policy.toml", TEN_PER_SOURCE.replace("10", "20"));
    for (command, series, value) in [
        ("reload --confirm-within 10m", "limiter_unconfirmed", 1),
        ("confirm", "limiter_policy_version", 2),
        ("disable ten", "limiter_rule_disabled{rule=\"ten\"}", 1),
        ("disable", "limiter_disabled", 1),
    ] {
        host.limiter(command).success();
        expect(&scraper, series, value);
    }
}

#[test]
fn health_fails_while_an_interface_is_unguarded() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, METRICS);
    let scraper = Scraper::of(&host);
    assert_eq!(scraper.get("/healthz"), (200, "ok\n".into()));
    host.wire.host.namespace.ip("link delete host0").unwrap();
    wait_until("the check fails", || scraper.get("/healthz").0 == 503);
    assert!(scraper.get("/healthz").1.contains("host0"));
    expect(&scraper, "limiter_interface_attached{interface=\"host0\",mode=\"native\"}", 0);
}

#[test]
fn an_address_in_use_stops_the_daemon_before_it_attaches() {
    let host = Instance::new();
    let _taken = host.wire.host.namespace.run(|| TcpListener::bind(ADDRESS)).unwrap();
    let complaint = host.spawn_daemon(TEN_PER_SOURCE, METRICS).wait().failure();
    assert!(complaint.contains(ADDRESS) && complaint.contains("--metrics"), "{complaint}");
    assert_eq!((Hook::of(&host.wire.host), host.pinned()), (Hook::Empty, vec![]));
}

#[test]
fn requests_are_bounded_in_size_and_time() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, METRICS);
    let scraper = Scraper::of(&host);
    assert_eq!(scraper.get("/").0, 404);
    assert_eq!(scraper.exchange("POST /metrics HTTP/1.1\r\nContent-Length: 9999\r\n\r\n").0, 405);
    assert_eq!(scraper.exchange(&format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(50_000))).0, 431);

    // More than it has seats for.
    let mut silent: Vec<_> = (0..80).map(|_| scraper.connect()).collect();
    assert_eq!(scraper.get("/healthz").0, 200);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn the_alerts_pass_their_tests() {
    let tests = repository("contrib/prometheus/alerts.test.yml");
    output_of(Command::new("promtool").args(["test", "rules"]).arg(tests)).unwrap();
}

#[test]
fn the_alerts_and_the_dashboard_use_what_is_served_and_the_manual_lists_it_all() {
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("limiter_")).map(String::from).collect()
    };
    let read = |path| fs::read_to_string(repository(path)).unwrap();
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, METRICS);
    let served = names(&Scraper::of(&host).get("/metrics").1);

    let dashboard = read("contrib/grafana/dashboard.json");
    for used in [names(&read("contrib/prometheus/alerts.yml")), names(&dashboard)] {
        assert!(!used.is_empty() && used.is_subset(&served), "{:?}", &used - &served);
    }
    assert_eq!(names(&read("docs/metrics.md")), served);

    // promtool parses the dashboard's queries once they are dressed as rules.
    let dashboard: serde_json::Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let rules = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).map(|target| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        serde_json::json!({"record": "panel", "expr": query})
    });
    let groups = serde_json::json!({"groups": [{"name": "all", "rules": Vec::from_iter(rules)}]});
    host.write("rules.yml", groups.to_string());
    output_of(host.command("promtool").args(["check", "rules", "--lint=none", "rules.yml"]))
        .unwrap();
}
