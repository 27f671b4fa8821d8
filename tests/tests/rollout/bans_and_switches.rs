//! Tests `ban`, `unban`, `disable` and `enable` with `--fleet`.

use etcd_client::{Txn, TxnOp};
use limiter_fleet::{
    Etcd, encode,
    history::{self, Event},
    keys,
};
use limiter_lab::{Flood, packet::tcp};
use limiter_tests::daemon::{binary, wait_until};
use nix::sys::signal::Signal;

use crate::{
    deny,
    site::{Host, Site},
};

#[track_caller]
fn await_ban(host: &Host, source: &str, banned: bool) {
    wait_until(&format!("{source} is banned: {banned}"), || host.admits(source) != banned);
}

#[test]
fn a_ban_reaches_every_host_even_a_later_one_and_spares_their_own_bans() {
    let site = Site::new();
    let a = site.host("a");
    a.limiter("ban 192.0.2.9 198.51.100.1 --for ever").success();
    site.operate("ban 192.0.2.0/24 198.51.100.1 --for 1h --reason scanner").success();
    let b = site.host("b");
    for host in [&a, &b] {
        await_ban(host, "192.0.2.1", true);
    }
    let ban = &b.limiter("bans --json").json()["bans"][0];
    assert!((3400.0..=3600.0).contains(&ban["seconds_left"].as_f64().unwrap()), "{ban}");
    assert!(ban["reason"] == "scanner" && ban["by"].as_str().unwrap().ends_with("(fleet)"));

    // A local unban holds, whatever else the fleet bans, until it bans that address again.
    b.limiter("unban 198.51.100.1").success();
    let many = Vec::from_iter((0..1200).map(|n| format!("100.64.{}.{}", n / 200, n % 200)));
    site.operate(&format!("ban {} --for ever", many.join(" "))).success();
    await_ban(&b, many.last().unwrap(), true);
    assert!(b.admits("198.51.100.1"));
    site.operate("ban 198.51.100.1").success();
    await_ban(&b, "198.51.100.1", true);
    assert_eq!(site.status()["bans"], 1202);

    site.operate("unban 0.0.0.0/0").success();
    for host in [&a, &b] {
        await_ban(host, "192.0.2.1", false);
    }
    assert_eq!(["192.0.2.9", "198.51.100.1"].map(|source| a.admits(source)), [false; 2]);
    wait_until("b has no ban", || b.limiter("bans").success() == "Nobody is banned\n");
    assert_eq!(site.history("action"), ["ban", "ban", "ban", "unban"]);
}

#[test]
fn a_ban_ends_in_the_kernel_with_the_daemon_and_the_store_dead() {
    let mut site = Site::new();
    let mut host = site.host("a");
    site.operate("ban 192.0.2.1 --for 5s").success();
    host.daemon().await_log("Banned 192.0.2.1");
    site.operate("ban 192.0.2.2 --for 1h").success();
    await_ban(&host, "192.0.2.2", true);
    host.stop(Signal::SIGKILL);
    site.store.kill(0);
    await_ban(&host, "192.0.2.1", false);
    assert!(!host.admits("192.0.2.2"));

    // What was lifted while the daemon was away is lifted when it is back.
    site.store.restart_all().unwrap();
    site.operate("unban 192.0.2.2").success();
    host.start();
    await_ban(&host, "192.0.2.2", false);
}

#[test]
fn a_ban_on_the_operator_or_the_gateway_is_refused_and_nothing_cuts_a_host_off_from_the_store() {
    let site = Site::new();
    let host = site.host("a");
    let mut over_ssh = site.operator.command(binary());
    over_ssh.env("SSH_CONNECTION", "192.0.2.7 50000 198.18.0.1 22");
    let ban = over_ssh.args(["ban", "192.0.2.0/24", "--fleet", &site.access]);
    assert!(site.operator.spawn_command(ban).wait().failure().contains("logged in from 192.0.2.7"));

    let gateway = host.wire.peer.ipv4.to_string();
    site.operate(&format!("ban {gateway} 192.0.2.1")).success();
    let status = site.await_host(&host, "objects", |status| status["problems"][0].is_string());
    assert!(status["problems"][0].as_str().unwrap().contains("would cut off the gateway"));
    assert_eq!([&gateway, "192.0.2.1"].map(|source| host.admits(source)), [true, false]);

    site.operate("ban 0.0.0.0/0 --force").success();
    await_ban(&host, &gateway, true);
    site.operate("unban 0.0.0.0/0").success();
    await_ban(&host, &gateway, false);
    let shut = "[[limit]]\nname = 'shut'\nper = 'total'\nrate = '9/s'\nscope = 'fleet'\nfallback = 'closed'";
    for policy in ["[[deny]]\nname = 'all'\nfrom = '0.0.0.0/0'", shut] {
        site.push(policy, "--force");
        assert_eq!(host.closed(), [1, 2, 3, 4]);
        site.push(&deny(1), "");
        assert_eq!(host.closed(), [1]);
    }
}

#[test]
fn only_answers_from_the_store_pass_every_rule_and_not_what_is_forged_to_look_like_them() {
    let site = Site::new();
    let mut host = site.host("a");
    site.push("[[deny]]\nname = 'all'\nfrom = '0.0.0.0/0'", "--force");
    let dropped = || host.status().rule("all", "dropped");
    let before = dropped();
    let forged = tcp().from("198.19.0.1").source_port(2379).to(host.wire.host.ipv4).port(9999);
    Flood::of(&forged).send(&host.wire.peer, 100).unwrap();
    assert!(dropped() - before >= 100);

    // At a listener, the forger's own SYN would have made a socket.
    let passes_with_a_socket = |port: u16| {
        let packet = "--from 198.19.0.1 --source-port 2379 --protocol tcp --only replies";
        host.limiter(&format!("explain {packet} --port {port}")).success().contains("fleet (store)")
    };
    assert_eq!([443, 40_000].map(passes_with_a_socket), [false, true]);

    // After a reboot, the host's new connection needs the store's SYN-ACK to get in.
    host.reboot();
    assert_eq!(host.closed(), [1, 2, 3, 4]);
    site.try_push(&deny(1), "").success();
    host.await_closed(&[1]);
}

#[test]
fn the_kill_switch_reaches_every_host_and_outlasts_a_push() {
    let site = Site::new();
    let [a, b] = ["a", "b"].map(|name| site.host(name));
    let policy = [1, 2, 3].map(deny).concat();
    site.push(&policy, "");
    a.limiter("disable port-3").success();
    assert!(site.operate("disable prot-1").failure().contains("no version that is out has a rule"));
    site.operate("disable port-1").success();
    a.await_closed(&[2]);
    b.await_closed(&[2, 3]);

    site.operate("disable").success();
    for host in [&a, &b] {
        host.await_closed(&[]);
        site.await_host(host, "says so", |status| status["disabled"] == true);
    }
    b.limiter("enable").success();
    site.push(&(policy + &deny(4)), "");
    assert_eq!([a.closed(), b.closed()], [vec![], vec![1, 2, 3, 4]]);
    assert!(site.operate("fleet status").success().contains("All dropping is DISABLED"));
    site.operate("disable").success();
    b.await_closed(&[]);

    site.operate("enable").success();
    a.await_closed(&[1, 2, 4]);
    b.await_closed(&[1, 2, 3, 4]);
}

#[test]
fn the_history_forgets_its_oldest_entries_and_keeps_the_stores_order() {
    let site = Site::new();
    let fill = async |etcd: Etcd| {
        let old = history::event("old", String::new(), None);
        for first in (0..history::KEPT + 99).step_by(100) {
            let puts = (first..history::KEPT + 99).take(100).map(|number| {
                let event = Event { what: (number / 100).to_string(), ..old.clone() };
                TxnOp::put(format!("{}{:x}", keys::HISTORY, !number), encode(&event), None)
            });
            etcd.txn(&Txn::new().and_then(Vec::from_iter(puts))).await?;
        }
        Ok(())
    };
    site.store.session(&site.store.access(None), fill).unwrap();
    site.operate("disable").success();
    assert_eq!(site.keys(keys::HISTORY).len(), 10_000);
    let events = site.operate("fleet history --limit 10000 --json").json()["events"].take();
    assert_eq!([&events[0]["what"], &events[9999]["action"]], ["1", "disable"]);
}
