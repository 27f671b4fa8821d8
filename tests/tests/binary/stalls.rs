//! Nothing outside the process may stop it from enforcing, from obeying `disable` or from exiting.

use std::os::unix::process::ExitStatusExt;

use limiter_host::api::{Caller, Change, Client, Reload, Request};
use limiter_lab::packet::udp;
use limiter_tests::{
    daemon::{
        Hook, Instance, KILL_SWITCH_PATIENCE, PATIENCE, Running, StalledPipe, await_blocked_write,
        wait_until, within,
    },
    requests::ENDPOINT,
    scene::rules::request,
    scraper::{METRICS, Scraper},
};
use nix::{
    sys::{signal::Signal::SIGTERM, stat::Mode},
    unistd::mkfifo,
};

use crate::{DENY_ALL, TEN_PER_SOURCE};

const CLIENT: &str = "192.0.2.1";

fn policy() -> String {
    TEN_PER_SOURCE.to_owned() + &request("api", "per = 'source'; rate = '3/day'")
}

/// Starts a daemon on a stalled pipe, and makes it log until its queue overflows.
fn daemon_with_full_log(host: &Instance) -> (StalledPipe, Running) {
    host.write("policy.toml", policy());
    let run = format!("run --policy policy.toml --interface host0 --requests {ENDPOINT} {METRICS}");
    let started = StalledPipe::spawn(host, &run);
    wait_until("the daemon listens", || matches!(Client::connect(&host.socket()), Ok(Some(_))));
    // There is no previous policy, so each of these logs one error.
    let change = Change::Reload(Reload { previous: true, ..Reload::default() });
    let request = Request::Change { change, caller: Caller::named("test"), pin_dir: None };
    for _ in 0..1100 {
        let client = Client::connect(&host.socket()).unwrap().unwrap();
        let error = client.ask::<()>(&request, PATIENCE).unwrap_err();
        assert!(error.to_string().contains("no previous policy"), "{error}");
    }
    wait_until("status counts dropped lines", || host.status().total("dropped_log_lines") > 0);
    started
}

#[test]
fn a_stalled_log_stops_no_command_no_reattachment_and_no_exit() {
    let host = Instance::new();
    let (_pipe, daemon) = daemon_with_full_log(&host);
    host.limiter("ban 192.0.2.9").success();
    host.limiter("reload").success();
    assert_eq!(host.send(&udp().from("192.0.2.9"), 1), 0);

    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/", 5), 3);
    within(KILL_SWITCH_PATIENCE, || host.limiter("disable")).success();
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/", 5), 5);

    let ip = |arguments| host.wire.host.namespace.ip(arguments).unwrap();
    ip("link delete host0");
    ip("link add host0 type veth peer name spare0");
    wait_until("the new host0 is guarded", || Hook::of(&host.wire.host) == Hook::Native);
    wait_until("it is healthy", || Scraper::of(&host).get("/healthz").0 == 200);
    daemon.stop(SIGTERM).success();
}

#[test]
fn a_log_that_recovers_says_how_many_lines_it_lost() {
    let host = Instance::new();
    let (mut pipe, _daemon) = daemon_with_full_log(&host);
    let mut log = String::new();
    wait_until("the log reports the count that status shows", || {
        log += &pipe.drain();
        let dropped = host.status().total("dropped_log_lines");
        log.contains(&format!("stderr did not accept them: {dropped}\n"))
    });
    assert!(log.contains("enforcing"), "{log}");
}

#[test]
fn a_stalled_log_holds_up_neither_a_failed_start_nor_an_allocator() {
    let host = Instance::new();
    let (_pipe, daemon) = StalledPipe::spawn(&host, "run --interface host0 --policy absent.toml");
    assert_eq!(daemon.wait().status.code(), Some(1));

    // Nothing listens on the loopback of this namespace, which the allocator complains of.
    let (_pipe, allocator) = StalledPipe::spawn(&host, "control --fleet http://127.0.0.1:2379");
    await_blocked_write(allocator.id());
    allocator.stop(SIGTERM).success();
}

#[test]
fn sigterm_ends_every_command_that_streams_to_a_stalled_reader() {
    let host = Instance::new();
    let _daemon = host.enforce(DENY_ALL);
    for command in ["capture --write -", "drops --interval 10ms", "top --interval 10ms"] {
        let (_pipe, streaming) = StalledPipe::spawn(&host, command);
        await_blocked_write(streaming.id());
        assert_eq!(streaming.stop(SIGTERM).status.signal(), Some(SIGTERM as i32), "{command}");
    }
}

#[test]
fn a_stuck_event_loop_fails_the_health_check_and_still_obeys_disable_and_sigterm() {
    let host = Instance::new();
    let daemon = host.serve(&policy(), &format!("--interface host0 {METRICS}"));
    let scraper = Scraper::of(&host);
    wait_until("it is healthy", || scraper.get("/healthz").0 == 200);
    // Opening a FIFO blocks until it has a reader, as any write does on a hung disk.
    mkfifo(&host.directory().join("state/policies.draft"), Mode::S_IRWXU).unwrap();
    host.write("policy.toml", policy() + "# edited");
    let _reload = host.spawn("reload");
    wait_until("the health check fails", || scraper.get("/healthz").0 == 503);
    assert!(scraper.get("/healthz").1.contains("event loop has been stuck"));
    wait_until("status agrees", || host.limiter("status").success().contains("has been stuck"));

    let passing = || {
        // The stack's own count of packets would include this test's HTTP traffic.
        let before = host.status().rule("ten", "dropped");
        host.send(&udp(), 20);
        let packets = 20 - (host.status().rule("ten", "dropped") - before);
        [host.connect(ENDPOINT).passes(CLIENT, "/", 20) as u64, packets]
    };
    assert_eq!(passing(), [3, 10]);
    within(KILL_SWITCH_PATIENCE, || host.limiter("disable api")).success();
    assert_eq!(passing(), [20, 0]);
    within(KILL_SWITCH_PATIENCE, || host.limiter("disable")).success();
    assert_eq!(passing(), [20, 20]);

    assert!(daemon.stop(SIGTERM).failure().contains("exits without waiting"));
    assert_eq!(Hook::of(&host.wire.host), Hook::Native);
}

#[test]
fn an_audit_log_that_nobody_reads_stops_no_change() {
    let host = Instance::new();
    std::fs::create_dir(host.directory().join("state")).unwrap();
    mkfifo(&host.directory().join("state/audit.jsonl"), Mode::S_IRWXU).unwrap();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    assert!(host.limiter("reload").stderr.contains("cannot write to the audit log"));
}
