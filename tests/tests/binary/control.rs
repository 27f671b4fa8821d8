//! Who may use the control socket, and how much of it.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use limiter_lab::packet::udp;
use limiter_tests::daemon::{Instance, KILL_SWITCH_PATIENCE, within};

use crate::TEN_PER_SOURCE;

#[test]
fn the_group_reads_and_only_root_changes() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, "--group 4242");
    let as_member = |group, arguments: &str| host.spawn_as_member(group, arguments).wait();
    host.send(&udp(), 100);
    assert_eq!(as_member(4242, "status --json").json()["dropped"], 90);
    for reading in ["bans", "drops --count 1 --interval 10ms"] {
        as_member(4242, reading).success();
    }
    for change in [
        "disable",
        "enable",
        "ban 192.0.2.1",
        "unban 192.0.2.1",
        "reload",
        "reload --dry-run",
        "confirm",
        "detach",
    ] {
        let complaint = within(KILL_SWITCH_PATIENCE, || as_member(4242, change)).failure();
        assert!(complaint.contains("only root may change"), "{change}");
    }
    assert!(as_member(4243, "status").failure().contains("--group"));
    assert_eq!(host.send(&udp(), 100), 0);
}

#[test]
fn a_request_is_bounded_in_size_and_time_and_stalls_nobody() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    let answer_on = |mut stream: UnixStream| {
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer);
        String::from_utf8(answer).unwrap()
    };
    let sending = |bytes: &[u8]| {
        let mut stream = UnixStream::connect(host.socket()).unwrap();
        let _ = stream.write_all(bytes);
        stream
    };
    let silent: Vec<_> = (0..100).map(|_| sending(b"{")).collect();
    host.limiter("disable ten").success();
    assert!(answer_on(sending(&vec![b' '; 9 << 20])).contains("longer than"));
    assert!(answer_on(sending(b"nonsense\n")).contains("does not know this request"));
    assert!(silent.into_iter().all(|stream| answer_on(stream).contains("did not arrive within")));
}

#[test]
fn a_change_meant_for_other_pins_does_not_reach_this_daemon() {
    let (host, other) = (Instance::new(), Instance::new());
    let _daemons = (host.enforce(TEN_PER_SOURCE), other.enforce(TEN_PER_SOURCE));
    for change in ["detach", "disable"] {
        let arguments = format!("{change} --pin-dir {}", other.pin_dir().display());
        let outcome = within(KILL_SWITCH_PATIENCE, || {
            // An attempt that was too slow has gone to the pins.
            other.limiter("enable").success();
            host.limiter(&arguments)
        });
        assert!(outcome.failure().contains("nothing was changed"));
    }
    assert_eq!([host.send(&udp(), 100), other.send(&udp(), 100)], [10, 10]);

    std::os::unix::fs::symlink(host.pin_dir(), host.directory().join("alias")).unwrap();
    host.limiter("disable --pin-dir alias").success();
}
