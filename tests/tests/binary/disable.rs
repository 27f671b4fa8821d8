//! `disable` and `enable`, with the daemon running, dead or hung.

use std::os::fd::AsRawFd;

use limiter_lab::packet::udp;
use limiter_tests::{daemon::Instance, scene::rules::deny};
use nix::{
    errno::Errno,
    sys::{
        signal::Signal::{SIGCONT, SIGKILL, SIGSTOP},
        socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket},
    },
};

use crate::{DENY_ALL, TEN_PER_SOURCE};

#[test]
fn a_disabled_rule_passes_and_counts_while_the_others_drop() {
    let host = Instance::new();
    let _daemon = host.enforce(&(deny("nine", "port = 9") + TEN_PER_SOURCE));
    host.limiter("disable nine").success();
    assert_eq!(host.send(&udp(), 100), 10);

    // It stays disabled when a reload moves it.
    host.reload(&(deny("first", "port = 1") + &deny("nine", "port = 9") + TEN_PER_SOURCE), "")
        .success();
    host.limiter("disable ten").success();
    assert_eq!([host.send(&udp(), 100), host.send(&udp().port(1), 1)], [100, 0]);
    assert_eq!(host.status().rule("nine", "would_drop"), 110);
    assert!(host.limiter("status").success().contains("deny (disabled)"));

    host.limiter("enable nine").success();
    assert_eq!([host.send(&udp(), 100), host.send(&udp().port(2), 100)], [0, 100]);
    assert!(host.limiter("disable nein").failure().contains("no rule named \"nein\""));
}

#[test]
fn the_kill_switch_works_with_the_daemon_dead_and_outlasts_a_restart() {
    let host = Instance::new();
    host.enforce(DENY_ALL).stop(SIGKILL);
    host.limiter("ban 198.18.0.0/16").success();
    host.limiter("disable").success();
    assert_eq!(host.send(&udp(), 100), 100);
    assert!(host.limiter("status").success().contains("DISABLED"));

    let daemon = host.enforce(DENY_ALL);
    assert!(daemon.stderr().contains("all dropping is disabled"));
    assert_eq!(host.send(&udp(), 100), 100);
    assert!(host.status().total("would_drop") >= 200);
    host.limiter("enable").success();
    assert_eq!(host.send(&udp(), 100), 0);
}

#[test]
fn the_kill_switch_waits_for_no_hung_daemon() {
    let host = Instance::new();
    let mut daemon = host.enforce(DENY_ALL);
    daemon.signal(SIGSTOP);
    host.limiter("disable everything").success();
    // Monitoring keeps connecting to the daemon, until its socket's queue is full.
    let address = UnixAddr::new(&host.socket()).unwrap();
    let call = || {
        let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_NONBLOCK, None)?;
        connect(fd.as_raw_fd(), &address)
    };
    assert_eq!((0..1 << 20).find_map(|_| call().err()), Some(Errno::EAGAIN));
    host.limiter("disable").success();
    assert_eq!(host.status().0["disabled"], true);
    assert_eq!(host.send(&udp(), 100), 100);
    daemon.signal(SIGCONT);
}
