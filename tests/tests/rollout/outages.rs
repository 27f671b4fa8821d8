//! Tests hosts and operators' commands while the store, or the route to it, fails.

use std::fs;

use limiter_fleet::{Etcd, keys};
use limiter_lab::etcd::Cluster;
use limiter_tests::daemon::{Instance, binary, wait_for, wait_until};
use nix::sys::signal::Signal;

use crate::{
    deny,
    site::{STORE, Site},
};

#[test]
fn a_host_that_reboots_with_the_store_down_has_its_version_bans_and_switches() {
    let mut site = Site::new();
    let machine = site.network.machine();
    machine.write("own.toml", deny(4));
    let mut host = site.host_on(machine, "a --policy own.toml");
    site.operator.write("drop.netset", "192.0.2.1");
    let listed = "[[deny]]\nname = 'listed'\nfrom = { file = 'drop.netset' }\n";
    site.push(&(deny(1) + &deny(2) + listed), "");
    site.operate("ban 192.0.2.2").success();
    site.operate("disable port-2").success();
    host.await_closed(&[1]);
    wait_until("the ban holds", || !host.admits("192.0.2.2"));

    site.store.kill(0);
    host.reboot();
    assert_eq!(["192.0.2.1", "192.0.2.2"].map(|source| host.admits(source)), [false; 2]);
    host.await_closed(&[1]);
    assert!(
        site.operate("fleet status").failure().contains("cannot reach the store at http://198.19")
    );
    host.daemon().await_log("the current policy stays in force");

    site.store.restart_all().unwrap();
    site.operate("enable").success();
    host.await_closed(&[1, 2]);

    // A store that has lost everything takes no policy away, and its version 1 is a new one.
    site.store.kill(0);
    site.store = Cluster::start(&site.network.0, STORE, 1).unwrap();
    site.await_host(&host, "has joined again", |status| status["state"] == "stranded");
    assert_eq!(host.closed(), [1, 2]);
    site.push(&deny(3), "");
    assert_eq!(host.closed(), [3]);

    // A new store's first push takes no policy away either, if it is for other hosts or for later.
    site.store.kill(0);
    site.store = Cluster::start(&site.network.0, STORE, 1).unwrap();
    site.await_host(&host, "has joined again", |status| status["state"] == "stranded");
    site.push(&deny(1), "--cohort elsewhere");
    site.try_push(&deny(1), "--at 1h").success();
    host.daemon().await_log("ready for the fleet's version 2");
    assert_eq!(host.closed(), [3]);
    site.push(&deny(2), "");
    assert_eq!(host.closed(), [2]);

    host.stop(Signal::SIGINT);
    fs::write(host.directory().join("state/fleet-policy"), "{\"version\": 9}").unwrap();
    host.start();
    host.daemon().await_log("starting without the fleet's last version");
    host.await_closed(&[2]);
}

#[test]
fn a_host_catches_up_when_the_history_that_it_missed_has_been_compacted() {
    let site = Site::new();
    let mut host = site.host("a");
    site.push(&deny(1), "");
    site.operate("ban 192.0.2.1").success();
    wait_until("the ban holds", || !host.admits("192.0.2.1"));
    site.store.compact().unwrap();
    site.push(&deny(2), "");

    // etcd cancels only a watch that has fallen behind, so these fill every buffer on the way.
    host.signal(Signal::SIGSTOP);
    let fill = async |etcd: Etcd| {
        for key in [format!("{}filler", keys::BANS), format!("{}live/filler", keys::POLICY)] {
            for _ in 0..300 {
                etcd.put(&key, &[0; 32 << 10]).await?;
            }
        }
        Ok(())
    };
    site.store.session(&site.store.access(None), fill).unwrap();
    site.try_push(&deny(3), "").success();
    site.operate("unban 192.0.2.1").success();
    site.store.compact().unwrap();
    host.signal(Signal::SIGCONT);
    host.await_closed(&[3]);
    wait_until("the ban is lifted", || host.admits("192.0.2.1"));
}

#[test]
fn pushes_get_through_while_any_one_member_is_dead_or_stalled() {
    let mut site = Site::of(3);
    let hosts = ["a", "b", "c"].map(|name| site.host(name));
    let leader = wait_for("etcd has a leader", || site.store.leader().ok());
    let reaches_all = |site: &Site, port| {
        // On a busy machine an election can outlast one command's patience.
        wait_until("the push is taken", || site.try_push(&deny(port), "").status.success());
        hosts.iter().for_each(|host| host.await_closed(&[port]));
    };
    site.store.kill(leader);
    reaches_all(&site, 1);
    site.store.restart_all().unwrap();
    site.store.pause((leader + 1) % 3).unwrap();
    reaches_all(&site, 2);
}

#[test]
fn a_store_that_is_given_by_name_is_let_in_at_its_address() {
    let site = Site::new();
    let machine = site.network.machine();
    machine.write("hosts", "198.19.0.1 store.test\n");
    machine.write("own.toml", "[[deny]]\nname = 'tcp'\nprotocol = 'tcp'");
    // In a mount namespace of its own, the daemon sees the test's names.
    let script = "mount --bind hosts /etc/hosts; exec \"$0\" run --policy own.toml --force \
                  --interface $1 --fleet http://store.test --name a";
    let mut command = machine.command("unshare");
    command.args(["--mount", "sh", "-ec", script]).arg(binary()).arg(&machine.wire.host.name);
    let daemon = machine.spawn_command(&mut command);
    daemon.await_log("in touch with the fleet's store");
    assert!(machine.status().rule("fleet (store)", "matched") > 0);
    let note = machine.directory().join("state/fleet-store.json");
    wait_until("the address is saved", || {
        fs::read_to_string(&note).is_ok_and(|note| note.contains("198.19.0.1:2379"))
    });
}

#[test]
fn whatever_a_host_writes_of_itself_is_shown_as_a_little_text() {
    let site = Site::new();
    let status_with = |problem: &str| {
        let status_with = serde_json::json!({"version": 1, "overridden": false, "disabled": false,
            "shadow": false, "cohorts": vec!["wide"; 2000], "problems": vec![problem; 9]});
        status_with.to_string()
    };
    let values = [
        ("escapes", status_with(&format!("\u{1b}[2J\nNo version is out{}", "!".repeat(2000)))),
        ("garbage", "\0".into()),
        ("huge", status_with(&"x".repeat(100_000))),
        ("\u{1b}[2J", status_with("")),
    ];
    let write = async |etcd: Etcd| {
        for (name, value) in &values {
            etcd.put(&format!("{}{name}", keys::HOSTS), value.as_bytes()).await?;
        }
        Ok(())
    };
    site.store.session(&site.store.access(None), write).unwrap();
    let status = site.operate("fleet status").success();
    assert!(!status.contains('\u{1b}') && status.len() < 6000, "{status}");
    for words in ["\nescapes: No version is out", "garbage: its status", "huge: its status"] {
        assert!(status.contains(words), "{status}");
    }
}

#[test]
fn mistaken_options_are_refused_before_anything_is_asked_of_a_store() {
    let host = Instance::new();
    let url = "--fleet http://198.18.0.2:1";
    for (words, status, message) in [
        ("run --interface host0".into(), 2, "--policy"),
        (format!("run --interface host0 {url}"), 2, "--name"),
        (format!("run --interface host0 {url} --name a/b"), 2, "letters, digits"),
        ("run --interface host0 --policy p --name a".into(), 2, "--fleet"),
        ("fleet status".into(), 2, "--fleet"),
        ("ban 192.0.2.1 --credentials here".into(), 2, "--fleet"),
        (format!("fleet push p {url} --percent 0"), 2, "from 1 to 100"),
        (format!("fleet push p {url} --at 2001-01-01T00:00Z"), 2, "has passed"),
        (format!("fleet push p {url} --at 2999-01-01T00:00"), 2, "with its offset"),
        ("fleet status --fleet 198.18.0.2".into(), 1, "such as https://"),
        (format!("fleet status {url} --credentials here"), 1, "needs https://"),
        ("fleet status --fleet https://198.18.0.2 --credentials here".into(), 1, "here/ca.crt"),
        (format!("fleet setup here {url}"), 1, "need TLS"),
    ] {
        let outcome = host.limiter(&words);
        assert_eq!(outcome.status.code(), Some(status), "{words}: {}", outcome.stderr);
        assert!(outcome.stderr.contains(message), "{words}: {}", outcome.stderr);
    }
}
